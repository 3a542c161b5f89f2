"""Keeps the engine's state in the tensors of torch's `optimizer.state`, which stays the truth about it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import kept
from ..arrays import Array, Descriptors, Layout
from ..backends.base import STEPS, USED, Backend, in_every_part
from ..backends.numpy_formats import MIDDLE, decode, dropped_bits, encode
from ..checks import check_count
from ..dtypes import named
from ..geometry import c_order
from ..options import Key
from ..rule import REMAINDER, SCALES, Options, Rule
from ..settings import Settings
from ..state import StateStore, used_bit
from . import shards
from .tensors import empty, is_plain, layout_of, name_of, numpy_dtype, view


class Held(NamedTuple):
    """A parameter of the optimizer."""

    key: Key
    group: int
    param: Tensor
    entry: dict[str, Any]  #: in `optimizer.state`

    @property
    def label(self) -> str:
        return f"parameter {self.key!r}"


def conformed(rule: Rule, options: Options, held: Held, own: Mapping[str, Any]) -> dict[str, Any]:
    """An entry that anyone may have written, in the formats that the options call for. Other keys stay.

    It shares no memory but with the parameter's `own` entry.
    """
    entry = {name: value for name, value in held.entry.items() if value is not None}
    always = [each.name for each in rule.states if not each.needed_by]
    lacking = [name for name in [*always, "step"] if always and name not in entry]
    if entry and lacking:
        raise ValueError(f"state of {held.label}: expected that of {rule.name}, found {[*entry]} without {lacking}")
    layouts = {name: _paired(x) for name, x in kept.layouts(rule, options, layout_of(shards.local(held.param))).items()}
    if REMAINDER not in layouts or getattr(entry.get(REMAINDER), "dtype", None) not in (torch.int8, torch.uint8):
        entry.pop(REMAINDER, None)  # It means nothing beside other weights, nor after a torch optimizer has cast it.
    arrays = {name: _local(name, entry.pop(name), held, rule) for name in kept.names(rule) if name in entry}
    for name in [each.name for each in rule.states if each.name in arrays and not each.scalar]:
        _recode(arrays, name, name + SCALES in layouts, f"{name} of {held.label}")
    if REMAINDER in arrays and not _has_dtype(arrays[REMAINDER], layouts[REMAINDER]):
        arrays[REMAINDER] = _in_other_width(arrays[REMAINDER].reshape(-1).contiguous(), held.param)
    for name, tensor in arrays.items():
        if _lies_as(tensor, layouts[name]) and _is_in(tensor, own.get(name)):
            entry[name] = own[name]
        else:
            tensor = empty(layouts[name]).copy_(tensor.reshape(layouts[name][0]))
            entry[name] = _as_entered(name, tensor, held.param, rule)
    if arrays or "step" in entry:
        # torch's SGD keeps no count, and makes its buffer in a step.
        entry["step"] = _count(f"step of {held.label}", entry.get("step", 1))
    return entry


def _paired(layout: Layout) -> Layout:
    """16-bit integers are kept as pairs of bytes along a last axis, since neither gloo nor NCCL can send them."""
    shape, strides, dtype, device = layout
    return ((*shape, 2), (*strides, 1), named("uint8"), device) if dtype.name.endswith("int16") else layout


def state_view(name: str, tensor: Tensor) -> Array:
    array = view(tensor)
    return array.view(np.int16 if name == REMAINDER else np.uint16)[..., 0] if tensor.dtype == torch.uint8 else array


def _is_elementwise(name: str, rule: Rule) -> bool:
    return not any(name == each.name + SCALES or (name == each.name and each.scalar) for each in rule.states)


def _as_entered(name: str, tensor: Tensor, param: Tensor, rule: Rule) -> Tensor:
    """State with an element for each weight is sharded as its parameter is."""
    return shards.shard_of(tensor, param) if _is_elementwise(name, rule) else tensor


def _has_dtype(tensor: Tensor, layout: Layout) -> bool:
    return name_of(tensor.dtype) == layout[2].name


def _lies_as(tensor: Tensor, layout: Layout) -> bool:
    return is_plain(tensor) and _has_dtype(tensor, layout) and layout_of(tensor) == layout


def _is_in(tensor: Tensor, other: object) -> bool:
    other = shards.local(other)
    return isinstance(other, Tensor) and _lies_as(other, layout_of(tensor)) and other.data_ptr() == tensor.data_ptr()


def _local(name: str, value: Any, held: Held, rule: Rule) -> Tensor:
    label, param = f"{name} of {held.label}", held.param
    tensor = torch.tensor(value, dtype=torch.float64) if isinstance(value, float) else value
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{label}: expected a tensor, found {type(value).__name__}")
    if not _is_elementwise(name, rule):
        if not name.endswith(SCALES) and tensor.numel() != 1:
            raise ValueError(f"{label}: expected one element, found shape {tuple(tensor.shape)}")
        return tensor.detach()
    pair = (2,) if name == REMAINDER and tensor.dtype == torch.uint8 else ()
    if tensor.shape != (*param.shape, *pair) or tensor.is_complex() != param.is_complex():
        found = f"{tensor.dtype} of shape {tuple(tensor.shape)}"
        raise ValueError(f"{label}: expected it to go with {param.dtype} of shape {tuple(param.shape)}, found {found}")
    return shards.local(shards.placed_like(tensor, param, label)).detach().to_dense()


def _recode(arrays: dict[str, Tensor], name: str, coded: bool, label: str) -> None:
    """Into or out of int8, by way of the host."""
    values, scales = arrays[name], arrays.get(name + SCALES)
    if values.dtype == torch.int8 or scales is not None:
        expected = (torch.int8, torch.uint8, 2 * kept.blocks(values.shape))
        if scales is None or (values.dtype, scales.dtype, scales.numel()) != expected:
            raise ValueError(f"{label}: expected floats, or int8 codes with their {name + SCALES}")
    if coded and scales is None:
        codes, found = encode(values.float().cpu().numpy().reshape(-1), MIDDLE)
        arrays[name], arrays[name + SCALES] = torch.from_numpy(codes), torch.from_numpy(found.view(np.uint8))
    elif not coded and scales is not None:
        codes, found = (each.cpu().numpy().reshape(-1) for each in (values, scales))
        arrays[name] = torch.from_numpy(decode(codes, found.view(np.uint16)))
        del arrays[name + SCALES]


def _in_other_width(remainder: Tensor, param: Tensor) -> Tensor:
    """An 8-bit remainder lacks the lowest bits of a 16-bit one."""
    dropped = dropped_bits(numpy_dtype(param.dtype), named("int8"))
    if remainder.dtype == torch.int8:
        return (remainder.short() << dropped).view(torch.uint8)
    return (remainder.view(torch.int16) >> dropped).to(torch.int8)


def _count(label: str, step: Any) -> Tensor:
    number = step.item() if isinstance(step, Tensor) and step.numel() == 1 else step
    whole = int(number) if isinstance(number, float) and number.is_integer() else number
    return torch.tensor(check_count(label, whole, 0), device="cpu")


class TensorStore(StateStore):
    """Its arrays are views of the entries' tensors. It enters those that it makes."""

    exposed = False

    def __init__(self, rule: Rule, backend: Backend, held: Sequence[Held], options: Sequence[Options]) -> None:
        super().__init__(rule, backend, None)
        self._held, self._made = held, dict[tuple[str, int], Tensor]()
        self.entered = True  #: since its owner last looked
        counts = np.zeros((len(held), 2), np.int64)
        for at, each in enumerate(held):
            entry = conformed(rule, options[each.group], each, each.entry)
            each.entry.update(entry)
            for name in each.entry.keys() - entry.keys():
                del each.entry[name]
            counts[at, STEPS] = int(entry.get("step", 0))
            for name in entry.keys() & self.arrays.keys():
                self.arrays[name][at] = state_view(name, shards.local(entry[name]))
                counts[at, USED] |= used_bit(name) if counts[at, STEPS] else 0
        self._counts = self.new(counts.shape, "int64").zero_()
        if counts.any():  # The copy waits for a GPU.
            self._counts.copy_(torch.from_numpy(counts))
        for each, step in zip(held, self._counts[:, STEPS], strict=True):
            if each.entry:
                each.entry["step"] = step
        self.grad_norm, self.skipped = self.new((), "float64").zero_(), self.new((), "bool").zero_()
        self.counts, self.outcome = view(self._counts), (view(self.grad_norm), view(self.skipped))
        self.first_indices = {at: shards.first_index(each.param) for at, each in enumerate(held)}

    def new(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        return empty(c_order(shape, named(dtype), self.backend.device))

    def allocate(
        self, layouts: Mapping[tuple[str, int], Layout], value: float, params: Descriptors
    ) -> dict[tuple[str, int], Array]:
        made = {}
        for (name, at), layout in layouts.items():
            self._made[name, at] = empty(_paired(layout))
            made[name, at] = state_view(name, self._made[name, at])
            made[name, at].fill(in_every_part(value, layout[2]))
        return made

    def provide(self, params: Descriptors, stepped: Mapping[int, Settings]) -> Descriptors:
        operands = super().provide(params, stepped)
        for at in stepped:
            *_, param, entry = self._held[at]
            new = {} if "step" in entry else {"step": self._counts[at, STEPS]}
            for name in [name for name in self.arrays if (name, at) in self._made]:
                new[name] = _as_entered(name, self._made.pop((name, at)), param, self.rule)
            entry.update(new)  # at once, so that Ctrl-C leaves no half of a state
        self.entered = True
        return operands
