"""The entries of `optimizer.state`: makes their tensors, and brings what anyone has written into a step's formats."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import backends
from ..arrays.descriptors import HOST, Array, DType, Layout, c_order, is_float, named
from ..backends.base import in_every_part
from ..engine.entry import Entry, Memory, always_kept, kept_layouts, needed_names, reformatted, when_made
from ..formats import Format, companion_length, in_other_width, stored_as
from ..options import Key
from ..options.checks import NUMBER_TYPES, check_count
from ..plan.operands import format_of, operands_of
from ..plan.settings import Settings
from ..plan.walk import factored_shape
from ..rule import AVERAGE, REMAINDER, SCALES, Rule, State
from . import shards
from .counts import HostCounts
from .in_place import first_moment
from .records import Records
from .tensors import (
    check_readable,
    device_number,
    empty,
    is_plain,
    layout_of,
    name_of,
    numpy_dtype,
    on_host,
    state_view,
    tensor_over,
    torch_dtype,
)

#: In a `state_dict`, codes stand in a dict under this key. As a tensor, torch's optimizers would take them for moments.
CODES = "int8_codes"
_COUNT_TYPES = tuple(each.name for each in NUMBER_TYPES)


class ParamInfo(NamedTuple):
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


def follow_resizing(rule: Rule, info: ParamInfo, records: Records) -> None:
    records.resizing.follow(rule, info.param, info.entry, info.label)


def check_loaded(settings: Settings, info: ParamInfo, own: Mapping[str, Any], records: Records) -> None:
    """Refuse an entry that still has the parameter's `own` moments, if a checkpoint was loaded into its count alone."""
    name = first_moment(settings.rule, own)
    if name and name in needed_names(settings.rule, settings.switches.states):
        given = _without_wrapper(info.entry.get(name))
        if isinstance(given, Tensor):
            records.in_place.check_loaded(own[name], given, f"{name} of {info.label}")


def _without_wrapper(value: Any) -> Any:
    return value[CODES] if isinstance(value, Mapping) and CODES in value else value


def conformed(
    settings: Settings, info: ParamInfo, own: Mapping[str, Any], records: Records, counts: HostCounts
) -> dict[str, Any]:
    """The entry in the formats that the options call for. It shares no memory but with the parameter's `own` entry.

    Other keys stay.
    """
    rule, entry = settings.rule, {name: value for name, value in info.entry.items() if value is not None}
    always = always_kept(rule, info.param.shape)
    lacking = [name for name in [*always, *["step"] * settings.needs_step] if always and name not in entry]
    if lacking and type(info.entry) is UnsteppedEntry and entry and "step" not in entry:
        entry["step"] = 0  # It was assigned before the first step, which makes the rest.
    elif entry and lacking:
        raise ValueError(f"state of {info.label}: expected that of {rule.name}, found {[*entry]} without {lacking}")
    given = {name: entry.pop(name) for name in operands_of(rule).kept if name in entry}
    converter = _Converter(settings, info, own, records)
    for state in rule.states:
        if state.name in given:
            entry |= converter.rule_state(state, given[state.name], given.get(state.name + SCALES))
    if AVERAGE.name in given:
        entry |= converter.average(given[AVERAGE.name])
    if REMAINDER in given:
        entry |= converter.remainder(given[REMAINDER])
    if given or "step" in entry:
        # torch's SGD keeps no count, and makes its buffer in a step.
        entry["step"] = converter.count(entry.get("step", 1), counts)
    records.resizing.note(rule, info.param, entry)
    return entry


class _Converter:
    """Converts one parameter's state, a tensor at a time. Changes of format pass through the host."""

    def __init__(self, settings: Settings, info: ParamInfo, own: Mapping[str, Any], records: Records) -> None:
        self._rule, self._info, self._own, self._records = settings.rule, info, own, records
        self._switches, self._layouts = settings.switches, entered_layouts(settings, info.param)

    def rule_state(self, state: State, value: Any, scales: Any) -> dict[str, Tensor]:
        if state.is_factored:
            return self._factored(state, value)
        name, scales_name, dtype = state.name, state.name + SCALES, self._layouts[state.name][2]
        if state.scalar:
            if (tensor := self._tensor(name, value)).numel() != 1:
                raise ValueError(f"{self._label(name)}: expected one element, found shape {tuple(tensor.shape)}")
            return self._entered(name, tensor)
        values, format = self._elementwise(name, _without_wrapper(value)), format_of(name, self._switches)
        if values.is_floating_point():
            values, scales = self._wide_or_codes(value, values, scales)
        found = stored_as(name_of(values.dtype))
        scales = self._checked_scales(name, found, values, scales)
        are_floats = (values.is_floating_point() or values.is_complex()) and is_float(dtype)  # which torch converts
        if found != format and not are_floats:
            beside = None if scales is None else on_host(scales_name, scales)
            stored, beside = reformatted(on_host(name, values), beside, named("float32") if is_float(dtype) else dtype)
            values, scales = (
                torch.from_numpy(stored),
                None if beside is None else torch.from_numpy(beside.view(np.uint8)),
            )
        return self._entered(name, values) | ({} if scales is None else self._entered(scales_name, scales))

    def _wide_or_codes(self, given: Any, floats: Tensor, scales: Any) -> tuple[Tensor, Any]:
        """Floats that a `state_dict` gave as codes are such, if a checkpoint was loaded into their scales too."""
        if isinstance(given, Tensor) and scales is None:  # It may have been loaded in place.
            scales = self._records.unused_scales.get(given)
            if scales is None or not scales._version:
                return floats, None
        elif given is _without_wrapper(given) or getattr(scales, "dtype", None) != torch.uint8:
            return floats, scales
        return (floats.to(torch.int8), scales) if scales.any() else (floats, None)

    def _factored(self, state: State, value: Any) -> dict[str, Tensor]:
        label, param = self._label(state.name), self._info.param
        tensor, shape = self._tensor(state.name, value), factored_shape(self._rule, state.per, param.shape)
        if not state.is_kept(param.shape) or getattr(value, "shape", ()) != shape or not tensor.is_floating_point():
            expected = f"floats of shape {shape}" if state.is_kept(param.shape) else "none"
            found = f"{tensor.dtype} of shape {tuple(getattr(value, 'shape', ()))}"
            raise ValueError(
                f"{label}: expected {expected} beside weights of shape {tuple(param.shape)}, found {found}"
            )
        return self._entered(state.name, self._tensor(state.name, shards.placed_like(value, param, label)))

    def _checked_scales(self, name: str, found: Format, values: Tensor, scales: Any) -> Tensor | None:
        """Floats beside scales may be codes that were cast, unless they are zeros, which reset the state."""
        if not found.scaled and (scales is None or not values.any()):
            return None
        length = 2 * companion_length(found, values.numel())
        if not found.scaled or getattr(scales, "dtype", None) != torch.uint8 or scales.numel() != length:
            expected = f"floats, or int8 codes with their {name + SCALES}, which must be deleted beside floats"
            raise ValueError(f"{self._label(name)}: expected {expected}")
        return self._tensor(name + SCALES, scales).reshape(-1, 2)

    def average(self, value: Any) -> dict[str, Tensor]:
        return self._entered(AVERAGE.name, self._elementwise(AVERAGE.name, value))

    def remainder(self, value: Any) -> dict[str, Tensor]:
        """Pairs of bytes, int8, or the float32 that `state_dict` gives for FSDP1."""
        dtype, param = getattr(value, "dtype", None), self._info.param
        as_floats = dtype == torch.float32 and value.shape == param.shape
        if REMAINDER not in self._layouts or not (as_floats or dtype in (torch.int8, torch.uint8)):
            return {}  # It means nothing beside other weights, nor after a torch optimizer has cast it.
        tensor = self._elementwise(REMAINDER, value, (2,) if dtype == torch.uint8 else ())
        if name_of(tensor.dtype) != self._layouts[REMAINDER][2].name:
            lost = on_host(REMAINDER, tensor.short() if as_floats else tensor).reshape(-1)
            if (lost.dtype == np.int8) != (self._layouts[REMAINDER][2] == np.int8):
                lost = in_other_width(lost, numpy_dtype(param.dtype))
            tensor = torch.from_numpy(lost.view(self._layouts[REMAINDER][2]))
        return self._entered(REMAINDER, tensor)

    def count(self, value: Any, counts: HostCounts) -> Tensor:
        """The caller's own tensor if a step can advance it in place, as it must in shared memory. Else an int64."""
        label, device = self._label("step"), device_number(shards.local(self._info.param))
        if isinstance(value, Tensor):
            check_readable(shards.local(value), label)
        number = counts[value]
        count = check_count(label, int(number) if isinstance(number, float) and number.is_integer() else number, 0)
        own: Any = self._own.get("step")
        is_copy = self._records.count_copies.is_copy(value, own)  # in our own state_dict
        if (value is own or is_copy) and isinstance(own, Tensor) and is_plain(own) and device_number(own) == device:
            alone = own.untyped_storage().nbytes() == own.element_size() and (count < 2**24 or own.element_size() == 8)
            if (
                name_of(own.dtype) in _COUNT_TYPES
                and (value is own or counts[own] == count)
                and (alone or (own.is_cpu and own.is_shared()))
            ):
                return own
        made = empty(c_order((), named("int64"), device)).fill_(count)
        if is_copy:
            self._records.count_copies.hand_over(own, made)
        return made

    def _label(self, name: str) -> str:
        return f"{name} of {self._info.label}"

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
        label, param = self._label(name), self._info.param
        if isinstance(value, Tensor):
            if value.shape != (*param.shape, *pair) or value.is_complex() != (self._layouts[name][2].kind == "c"):
                expected = f"{param.dtype} of shape {tuple(param.shape)}{' and its complex_mode' * param.is_complex()}"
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
        # CUDA has read pageable memory when the call returns, so only a pinned source needs the wait.
        unwaited = layout[3] != HOST and tensor.is_cpu and not tensor.is_pinned()
        copy = empty(layout).copy_(tensor.reshape(layout[0]), non_blocking=unwaited)
        return {name: as_entered(name, copy, self._info.param, self._rule)}


def _lies_as(tensor: object, layout: Layout) -> bool:
    if not (isinstance(tensor, Tensor) and is_plain(tensor)):
        return False
    return name_of(tensor.dtype) == layout[2].name and layout_of(tensor) == layout


def conform_all(infos: Sequence[ParamInfo], settings: Sequence[Settings], records: Records) -> None:
    """Bring entries into the formats that a step takes, in place. `settings` go by group."""
    numbers, steps = HostCounts.of(each.entry for each in infos), set[int]()
    for each in infos:
        follow_resizing(settings[each.group].rule, each, records)
        check_loaded(settings[each.group], each, each.entry, records)
        entry = conformed(settings[each.group], each, each.entry, records, numbers)
        if "step" in entry:
            if entry["step"].data_ptr() in steps:  # Each parameter advances its own.
                entry["step"] = entry["step"].clone()
            steps.add(entry["step"].data_ptr())
        each.entry.update(entry)
        for name in each.entry.keys() - entry.keys():
            del each.entry[name]
        records.copies.start_average(each.param, each.entry)


class TensorMemory(Memory):
    """State is torch's tensors, sharded as their parameters are. The engine steps views of them."""

    exposed = False

    def allocate(self, name: str, wanted: Sequence[tuple[Any, Layout]], value: float) -> list[Any]:
        made = []
        for param, layout in wanted:
            tensor = empty(paired(layout))
            state_view(name, tensor).fill(in_every_part(value, layout.dtype))
            made.append(as_entered(name, tensor, param, self.rule))
        return made

    def enter(self, state: dict[str, Any], made: Mapping[str, Any]) -> None:
        """Each parameter has its own count, which joins in the same update, so that nothing leaves half a state."""
        count = {} if "step" in state else {"step": empty(c_order((), named("int64"), self.backend.device)).zero_()}
        state.update({**count, **made})

    def view(self, name: str, kept: Any) -> Array:
        return state_view(name, shards.local(kept))

    def copy(self, target: Any, source: Any) -> None:
        target.detach().copy_(source.detach())

    def fill(self, kept: Any, value: float) -> None:
        tensor = shards.local(kept)
        if tensor.dtype == torch.uint8:  # pairs of bytes
            tensor[..., 0], tensor[..., 1] = int(value) & 0xFF, int(value) >> 8
        else:
            tensor.fill_(complex(value, value) if tensor.is_complex() else value)

    def copies(self, kept: Sequence[Any]) -> list[Any]:
        return [tensor.detach().clone() for tensor in kept]

    def converted(self, kept: Any, dtype: DType) -> Any:
        return kept.detach().to(torch_dtype(dtype), copy=True)

    def download(self, name: str, kept: Any) -> Array:
        return on_host(name, shards.local(kept))

    @staticmethod
    def for_transform(array: Array) -> Tensor:
        """It goes by the bits, since not every library hands over bfloat16."""
        with torch.inference_mode(False):  # The stack outlives the mode of the step that made it.
            return tensor_over(array.view(f"int{8 * array.itemsize}")).view(torch_dtype(array.dtype))


def entry_of(rule: Rule, param: Tensor, state: dict[str, Any]) -> Entry:
    """A parameter and its dict in `optimizer.state`, for an edit between steps."""
    return Entry(TensorMemory(rule, backends.for_copies(device_number(shards.local(param)))), param, state)


def entered_layouts(settings: Settings, param: Tensor) -> dict[str, Layout]:
    return {name: paired(each) for name, each in kept_layouts(settings, layout_of(shards.local(param))).items()}


def paired(layout: Layout) -> Layout:
    """16-bit integers are kept as pairs of bytes along a last axis, since neither gloo nor NCCL can send them."""
    shape, strides, dtype, device = layout
    return Layout((*shape, 2), (*strides, 1), named("uint8"), device) if dtype.name.endswith("int16") else layout


def as_entered(name: str, tensor: Tensor, param: Tensor, rule: Rule) -> Tensor:
    """State with a number for each weight, row or column is sharded as its parameter is."""
    if (extent := operands_of(rule).kept[name].extent) in ("row", "column"):
        return shards.shard_of(tensor, param, factored_shape(rule, extent, param.shape))
    return shards.shard_of(tensor, param) if extent == "element" else tensor
