"""Brings an entry of `optimizer.state`, which anyone may have written, into the formats that a step takes."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..arrays.descriptors import Layout
from ..arrays.dtypes import named
from ..arrays.layouts import c_order
from ..engine.state import when_made
from ..formats import convert
from ..options.checks import NUMBER_TYPES, check_count
from ..options.table import Key
from ..plan import operands
from ..rule import AVERAGE, REMAINDER, SCALES, Options, Rule, State
from . import shards
from .tensors import check_readable, device_number, empty, is_plain, layout_of, name_of, numpy_dtype, on_host

_COUNT_TYPES = tuple(each.name for each in NUMBER_TYPES)


class Held(NamedTuple):
    """A parameter of the optimizer."""

    key: Key
    group: int
    param: Tensor
    entry: dict[str, Any]  #: in `optimizer.state`

    @property
    def label(self) -> str:
        return f"parameter {self.key!r}"


class UnsteppedEntry(dict[str, Any]):
    """What `optimizer.state` gives for a parameter without state."""

    def __missing__(self, name: str) -> Any:
        raise KeyError(f"this parameter has no {name!r}: {when_made(name)}")

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class Records:
    """What an optimizer knows of its state beyond the entries. It outlives the engines, and is not saved."""

    def __init__(self) -> None:
        #: By an integer count: the float that `state_dict` gave for it, which steps keep equal to it.
        self.count_copies: Any = WeakIdKeyDictionary()
        self.has_new_copies = False
        #: By a tensor of int8 scales: the shape of the codes that it was made for.
        self.coded_shapes: Any = WeakIdKeyDictionary()
        self._warned: set[str] = set()

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            warnings.warn(message, stacklevel=2)
            self._warned.add(topic)


def conformed(rule: Rule, options: Options, held: Held, own: Mapping[str, Any], records: Records) -> dict[str, Any]:
    """The entry in the formats that the options call for. Other keys stay.

    It shares no memory but with the parameter's `own` entry. If that is the given one, the caller may have resized
    the parameter with the state that torch's optimizer has, and our other state is then made afresh.
    """
    entry = {name: value for name, value in held.entry.items() if value is not None}
    always = [each.name for each in rule.states if not each.needed_by]
    lacking = [name for name in [*always, *["step"] * rule.needs_step(options)] if always and name not in entry]
    if entry and lacking:
        raise ValueError(f"state of {held.label}: expected that of {rule.name}, found {[*entry]} without {lacking}")
    given = {name: entry.pop(name) for name in operands.names(rule) if name in entry}
    converter = _Converter(rule, options, held, own, records)
    for state in rule.states:
        if state.name in given:
            entry |= converter.rule_state(state, given[state.name], given.get(state.name + SCALES))
    if AVERAGE.name in given:
        entry |= converter.average(given[AVERAGE.name])
    if REMAINDER in given:
        entry |= converter.remainder(given[REMAINDER])
    if given or "step" in entry:
        # torch's SGD keeps no count, and makes its buffer in a step.
        entry["step"] = converter.count(entry.get("step", 1))
    return entry


def entered_layouts(rule: Rule, options: Options, param: Tensor) -> dict[str, Layout]:
    return {
        name: paired(each) for name, each in operands.layouts(rule, options, layout_of(shards.local(param))).items()
    }


def paired(layout: Layout) -> Layout:
    """16-bit integers are kept as pairs of bytes along a last axis, since neither gloo nor NCCL can send them."""
    shape, strides, dtype, device = layout
    return ((*shape, 2), (*strides, 1), named("uint8"), device) if dtype.name.endswith("int16") else layout


def as_entered(name: str, tensor: Tensor, param: Tensor, rule: Rule) -> Tensor:
    """State with an element for each weight is sharded as its parameter is."""
    per_array = any(name == each.name + SCALES or (name == each.name and each.scalar) for each in rule.states)
    return tensor if per_array else shards.shard_of(tensor, param)


class _Converter:
    """Converts one parameter's state, a tensor at a time. Changes of format pass through the host."""

    def __init__(self, rule: Rule, options: Options, held: Held, own: Mapping[str, Any], records: Records) -> None:
        self._rule, self._options, self._held, self._own, self._records = rule, options, held, own, records
        self._layouts, self._is_live = entered_layouts(rule, options, held.param), own is held.entry

    def rule_state(self, state: State, value: Any, scales: Any) -> dict[str, Tensor]:
        name, scales_name = state.name, state.name + SCALES
        if state.scalar:
            if (tensor := self._tensor(name, value)).numel() != 1:
                raise ValueError(f"{self._label(name)}: expected one element, found shape {tuple(tensor.shape)}")
            return self._entered(name, tensor)
        values = self._elementwise(name, value)
        if scales is not None or values.dtype == torch.int8:
            values, scales = self._checked_codes(state, values, scales)
        if scales_name not in self._layouts:
            if scales is not None:
                values = torch.from_numpy(convert.decoded(on_host(name, values), on_host(scales_name, scales)))
            return self._entered(name, values)
        if scales is None:
            codes, found = convert.encoded(on_host(name, values))
            values, scales = torch.from_numpy(codes), torch.from_numpy(found.view(np.uint8))
        entered = self._entered(name, values) | self._entered(scales_name, scales)
        self._records.coded_shapes[entered[scales_name]] = values.shape
        return entered

    def _checked_codes(self, state: State, values: Tensor, scales: Any) -> tuple[Tensor, Tensor | None]:
        """Codes and their scales, or else moments and None."""
        name, refusal = state.name, "expected floats, or int8 codes with their " + state.name + SCALES
        if getattr(scales, "dtype", None) != torch.uint8:
            raise ValueError(f"{self._label(name)}: {refusal}")
        # Floats may be new moments, or else codes that were cast, as `torch.cat` does to them.
        if values.is_floating_point() and (not values.any() or (values != values.round()).any()):
            return values, None
        resized = self._records.coded_shapes.get(scales, values.shape) != values.shape
        resized |= scales.numel() != 2 * operands.blocks(values.shape)
        if resized and self._is_live:
            self._warn_of_reset(name)
            return torch.full(values.shape, state.first_value(self._options), device="cpu"), None
        if resized or values.dtype != torch.int8:
            raise ValueError(f"{self._label(name)}: {refusal}")
        return values, self._tensor(name + SCALES, scales).reshape(-1, 2)

    def average(self, value: Any) -> dict[str, Tensor]:
        name = AVERAGE.name
        return {} if self._is_outgrown(name, value) else self._entered(name, self._elementwise(name, value))

    def remainder(self, value: Any) -> dict[str, Tensor]:
        """Pairs of bytes, int8, or the float32 that `state_dict` gives for FSDP1."""
        dtype, param = getattr(value, "dtype", None), self._held.param
        as_floats = dtype == torch.float32 and value.shape == param.shape
        if REMAINDER not in self._layouts or not (as_floats or dtype in (torch.int8, torch.uint8)):
            return {}  # It means nothing beside other weights, nor after a torch optimizer has cast it.
        pair = (2,) if dtype == torch.uint8 else ()
        if self._is_outgrown(REMAINDER, value, pair):
            return {}
        tensor = self._elementwise(REMAINDER, value, pair)
        if name_of(tensor.dtype) != self._layouts[REMAINDER][2].name:
            lost = on_host(REMAINDER, tensor.short() if as_floats else tensor).reshape(-1)
            if (lost.dtype == np.int8) != (self._layouts[REMAINDER][2] == np.int8):
                lost = convert.in_other_width(lost, numpy_dtype(param.dtype))
            tensor = torch.from_numpy(lost.view(self._layouts[REMAINDER][2]))
        return self._entered(REMAINDER, tensor)

    def count(self, value: Any) -> Tensor:
        """The caller's own tensor if a step can advance it in place, as it must in shared memory. Else an int64."""
        label, device = self._label("step"), device_number(shards.local(self._held.param))
        number = self._tensor("step", value) if isinstance(value, Tensor) else value
        number = number.item() if isinstance(number, Tensor) and number.numel() == 1 else number
        count = check_count(label, int(number) if isinstance(number, float) and number.is_integer() else number, 0)
        own = self._own.get("step")
        if value is own and isinstance(own, Tensor) and is_plain(own) and device_number(own) == device:
            alone = own.untyped_storage().nbytes() == own.element_size() and (count < 2**24 or own.element_size() == 8)
            if name_of(own.dtype) in _COUNT_TYPES and (alone or (own.is_cpu and own.is_shared())):
                return own
        made = empty(c_order((), named("int64"), device)).fill_(count)
        if isinstance(own, Tensor) and self._records.count_copies.get(own) is value:  # a load of our own state_dict
            self._records.count_copies[made] = value
        return made

    def _label(self, name: str) -> str:
        return f"{name} of {self._held.label}"

    def _is_outgrown(self, name: str, value: Any, pair: tuple[int, ...] = ()) -> bool:
        outgrown = self._is_live and isinstance(value, Tensor) and value.shape != (*self._held.param.shape, *pair)
        if outgrown:
            self._warn_of_reset(name)
        return outgrown

    def _warn_of_reset(self, name: str) -> None:
        self._records.warn_once(
            "reset",
            f"{self._label(name)} no longer fits the parameter's shape, and is made afresh. So is any remainder, "
            "average or int8 moment of a parameter that is resized, from now on without a warning",
        )

    def _tensor(self, name: str, value: Any) -> Tensor:
        tensor = torch.tensor(value, dtype=torch.float64) if isinstance(value, float) else value
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{self._label(name)}: expected a tensor, found {type(value).__name__}")
        tensor = shards.local(tensor)
        if "dequantize" in vars(type(tensor)) and type(tensor) is not Tensor:  # torchao's low-bit state
            tensor = tensor.dequantize()
        check_readable(tensor, self._label(name))
        return tensor.detach()

    def _elementwise(self, name: str, value: Any, pair: tuple[int, ...] = ()) -> Tensor:
        label, param = self._label(name), self._held.param
        if isinstance(value, Tensor):
            if value.shape != (*param.shape, *pair) or value.is_complex() != param.is_complex():
                expected = f"{param.dtype} of shape {tuple(param.shape)}"
                found = f"{value.dtype} of shape {tuple(value.shape)}"
                raise ValueError(f"{label}: expected it to go with {expected}, found {found}")
            value = shards.placed_like(value, param, label)
        elif param.ndim:
            raise TypeError(f"{label}: expected a tensor, found {type(value).__name__}")
        return self._tensor(name, value).to_dense()

    def _entered(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        layout, own = self._layouts[name], shards.local(self._own.get(name))
        if _lies_as(tensor, layout) and _lies_as(own, layout) and own.data_ptr() == tensor.data_ptr():
            return {name: self._own[name]}
        copy = empty(layout).copy_(tensor.reshape(layout[0]))
        return {name: as_entered(name, copy, self._held.param, self._rule)}


def _lies_as(tensor: object, layout: Layout) -> bool:
    if not (isinstance(tensor, Tensor) and is_plain(tensor)):
        return False
    return name_of(tensor.dtype) == layout[2].name and layout_of(tensor) == layout
