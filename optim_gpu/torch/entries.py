"""The entries of `optimizer.state`: brings what anyone has written into a step's formats."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..arrays.dtypes import is_float, named
from ..arrays.layouts import HOST, Layout, c_order
from ..engine.entry import Entry, always_kept, kept_layouts, needed_names, reformatted, when_made
from ..formats import Format, companion_length, in_other_width, stored_as
from ..options import Key
from ..options.checks import NUMBER_TYPES, check_count
from ..plan.operands import format_of, operands_of
from ..plan.settings import Settings
from ..plan.walk import factored_shape
from ..rule import AVERAGE, REMAINDER, SCALES, State
from . import codes, shards
from .codes import without_wrapper
from .counts import HostCounts
from .in_place import first_moment
from .memory import entry_of, paired, sharded_like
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
    torch_dtype,
)

_COUNT_TYPES = tuple(each.name for each in NUMBER_TYPES)


class UnsteppedEntry(dict[str, Any]):
    """What `optimizer.state` gives for a parameter without state."""

    def __missing__(self, name: str) -> Any:
        raise KeyError(f"this parameter has no {name!r}: {when_made(name)}")

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


@dataclass(eq=False)
class Param:
    """One of an optimizer's tensors, with its entry and its options. It converts state into the formats of those."""

    key: Key
    group: int
    tensor: Tensor
    entry: dict[str, Any]  #: in `optimizer.state`
    settings: Settings  #: its group's
    records: Records  #: its optimizer's

    def __post_init__(self) -> None:
        self.settings = codes.settings_for(self.tensor, self.settings)

    @property
    def label(self) -> str:
        return f"parameter {self.key!r}"

    @cached_property
    def _layouts(self) -> dict[str, Layout]:
        """By name, the layouts of all the state that the options allow."""
        layouts = kept_layouts(self.settings, layout_of(shards.local(self.tensor)))
        return {name: paired(layout) for name, layout in layouts.items()}

    def for_engine(self) -> Entry:
        return entry_of(self.settings.rule, self.tensor, self.entry)

    def is_offloaded(self) -> bool:
        """Whether the memory of the tensor or of its state was taken away for a while."""
        tensors = [shards.local(each) for each in (self.tensor, *self.entry.values()) if isinstance(each, Tensor)]
        return not (self.tensor.numel() and all(map(is_plain, tensors)))

    def step_on_meta(self) -> None:
        """Make the state and count a step, which is all that torch does for a tensor without values."""
        rule = self.settings.rule
        for name, layout in self._layouts.items():
            if name in needed_names(rule, self.settings.switches.states) and name not in self.entry:
                tensor = torch.empty(layout.shape, dtype=torch_dtype(layout.dtype), device="meta")
                self.entry[name] = sharded_like(name, tensor, self.tensor, rule)
        self.entry["step"] = self.entry.get("step", torch.tensor(0, device="cpu")) + 1

    def follow_resizing(self) -> None:
        self.records.resizing.follow(self.tensor, self.entry, self.label)

    def check_loaded(self, given: Mapping[str, Any]) -> None:
        """Refuse an entry that still has this one's moments, if a checkpoint was loaded into its count alone."""
        name = first_moment(self.settings.rule, self.entry)
        if name and name in needed_names(self.settings.rule, self.settings.switches.states):
            moment = without_wrapper(given.get(name))
            if isinstance(moment, Tensor):
                self.records.in_place.check_loaded(self.entry[name], moment, self._label(name))

    def conform(self, counts: HostCounts) -> None:
        """Bring the entry into the formats that a step takes, in place."""
        self.follow_resizing()
        converted = self.converted(self.entry, counts)
        self.entry.update(converted)
        for name in self.entry.keys() - converted.keys():
            del self.entry[name]

    def converted(self, given: Mapping[str, Any], counts: HostCounts) -> dict[str, Any]:
        """Return an entry in the formats that a step takes. It shares memory only with this one's. Other keys stay."""
        rule, entry = self.settings.rule, {name: value for name, value in given.items() if value is not None}
        required = always_kept(rule, self.tensor.shape)
        if required and self.settings.needs_step:
            required.append("step")
        lacking = [name for name in required if name not in entry]
        if lacking and type(given) is UnsteppedEntry and entry and "step" not in entry:
            entry["step"] = 0  # It was assigned before the first step, which makes the rest.
        elif entry and lacking:
            raise ValueError(f"state of {self.label}: expected that of {rule.name}, found {[*entry]} without {lacking}")
        ours = {name: entry.pop(name) for name in operands_of(rule).kept if name in entry}
        for state in rule.states:
            if state.name in ours:
                entry |= self._rule_state(state, ours[state.name], ours.get(state.name + SCALES))
        if AVERAGE.name in ours:
            entry |= self._entered(AVERAGE.name, self._elementwise(AVERAGE.name, ours[AVERAGE.name]))
        if REMAINDER in ours:
            entry |= self._remainder(ours[REMAINDER])
        if ours or "step" in entry:
            # torch's SGD keeps no count, and makes its buffer in a step.
            entry["step"] = self._count(entry.get("step", 1), counts)
        self.records.resizing.note(self.tensor, entry)
        return entry

    def _rule_state(self, state: State, value: Any, scales: Any) -> dict[str, Tensor]:
        """Convert some of the rule's state, with its scales. A change of format passes through the host."""
        if state.is_factored:
            return self._factored(state, value)
        name, scales_name, dtype = state.name, state.name + SCALES, self._layouts[state.name].dtype
        if state.scalar:
            if (tensor := self._tensor(name, value)).numel() != 1:
                raise ValueError(f"{self._label(name)}: expected one element, found shape {tuple(tensor.shape)}")
            return self._entered(name, tensor)
        values, scales = self._own_codes_or_floats(name, value, scales)
        found, format = stored_as(name_of(values.dtype)), format_of(name, self.settings.switches)
        are_floats = (values.is_floating_point() or values.is_complex()) and is_float(dtype)  # which torch converts
        if found != format and not are_floats:
            beside = None if scales is None else on_host(scales_name, scales)
            stored, beside = reformatted(on_host(name, values), beside, named("float32") if is_float(dtype) else dtype)
            values = torch.from_numpy(stored)
            scales = None if beside is None else torch.from_numpy(beside.view(np.uint8))
        return self._entered(name, values) | ({} if scales is None else self._entered(scales_name, scales))

    def _own_codes_or_floats(self, name: str, value: Any, beside: Any) -> tuple[Tensor, Tensor | None]:
        """Check some saved state, and return this rank's part: codes with a list of their scales, or floats."""
        values = self._elementwise(name, without_wrapper(value))
        scales = codes.scales_of(value, beside, self.tensor, self._label(name))
        if values.is_floating_point():
            values, scales = self._wide_or_codes(value, values, scales)
        if (scales := self._checked_scales(name, stored_as(name_of(values.dtype)), values, scales)) is None:
            return values, None
        if shards.sharded_axes(self.tensor) and not shards.is_distributed(scales):
            return codes.for_shard(values, scales, self.tensor, self.label)
        return values, shards.local(scales).reshape(-1, 2)

    def _wide_or_codes(self, given: Any, floats: Tensor, scales: Any) -> tuple[Tensor, Any]:
        """Tell floats from int8 codes that a checkpoint has loaded into them, and which come with scales."""
        if isinstance(given, Tensor) and scales is None:  # It may have been loaded in place.
            scales = self.records.unused_scales.get(given)
            if scales is None or not scales._version:
                return floats, None
        elif given is without_wrapper(given) or getattr(scales, "dtype", None) != torch.uint8:
            return floats, scales
        return (floats.to(torch.int8), scales) if scales.any() else (floats, None)

    def _factored(self, state: State, value: Any) -> dict[str, Tensor]:
        label, param = self._label(state.name), self.tensor
        tensor = self._tensor(state.name, value)
        shape = factored_shape(self.settings.rule, state.per, param.shape, self.settings.switches.flatten)
        if not state.is_kept(param.shape) or getattr(value, "shape", ()) != shape or not tensor.is_floating_point():
            expected = f"floats of shape {shape}" if state.is_kept(param.shape) else "none"
            found = f"{tensor.dtype} of shape {tuple(getattr(value, 'shape', ()))}"
            raise ValueError(
                f"{label}: expected {expected} beside weights of shape {tuple(param.shape)}, found {found}"
            )
        return self._entered(state.name, self._tensor(state.name, shards.placed_like(value, param, label)))

    def _checked_scales(self, name: str, found: Format, values: Tensor, scales: Any) -> Tensor | None:
        """Check the scales of codes. Floats beside scales may be cast codes, unless they are the zeros of a reset."""
        if not found.scaled and (scales is None or not values.any()):
            return None
        length = 2 * companion_length(found, self.tensor.numel())
        if not found.scaled or getattr(scales, "dtype", None) != torch.uint8 or scales.numel() != length:
            expected = f"floats, or int8 codes with their {name + SCALES}, which must be deleted beside floats"
            raise ValueError(f"{self._label(name)}: expected {expected}")
        check_readable(shards.local(scales), self._label(name + SCALES))
        return scales.detach()

    def _remainder(self, value: Any) -> dict[str, Tensor]:
        """Convert a remainder: pairs of bytes, int8, or the float32 that `state_dict` gives for FSDP1."""
        dtype, param = getattr(value, "dtype", None), self.tensor
        as_floats = dtype == torch.float32 and value.shape == param.shape
        if REMAINDER not in self._layouts or not (as_floats or dtype in (torch.int8, torch.uint8)):
            return {}  # It means nothing beside other weights, nor after a torch optimizer has cast it.
        tensor = self._elementwise(REMAINDER, value, (2,) if dtype == torch.uint8 else ())
        if name_of(tensor.dtype) != self._layouts[REMAINDER].dtype.name:
            lost = on_host(REMAINDER, tensor.short() if as_floats else tensor).reshape(-1)
            if (lost.dtype == np.int8) != (self._layouts[REMAINDER].dtype == np.int8):
                lost = in_other_width(lost, numpy_dtype(param.dtype))
            tensor = torch.from_numpy(lost.view(self._layouts[REMAINDER].dtype))
        return self._entered(REMAINDER, tensor)

    def _count(self, value: Any, counts: HostCounts) -> Tensor:
        """Convert a count to int64. The entry's own tensor stays if steps can advance it, as in shared memory."""
        label, device = self._label("step"), device_number(shards.local(self.tensor))
        if isinstance(value, Tensor):
            check_readable(shards.local(value), label)
        number = counts[value]
        count = check_count(label, int(number) if isinstance(number, float) and number.is_integer() else number, 0)
        own: Any = self.entry.get("step")
        is_copy = self.records.count_copies.is_copy(value, own)  # in our own state_dict
        is_usable = (value is own or is_copy) and _can_advance(own, count, device)
        if is_usable and (value is own or counts[own] == count):
            return own
        made = empty(c_order((), named("int64"), device)).fill_(count)
        if is_copy:
            self.records.count_copies.hand_over(own, made)
        return made

    def _label(self, name: str) -> str:
        return f"{name} of {self.label}"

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
        label, param = self._label(name), self.tensor
        if isinstance(value, Tensor):
            if value.shape != (*param.shape, *pair) or value.is_complex() != (self._layouts[name].dtype.kind == "c"):
                expected = f"{param.dtype} of shape {tuple(param.shape)}{' and its complex_mode' * param.is_complex()}"
                found = f"{value.dtype} of shape {tuple(value.shape)}"
                raise ValueError(f"{label}: expected it to go with {expected}, found {found}")
            value = shards.placed_like(value, param, label)
        elif param.ndim:
            raise TypeError(f"{label}: expected a tensor, found {type(value).__name__}")
        return self._tensor(name, value).to_dense()

    def _entered(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        """Copy state into its layout, unless it is the entry's own tensor and already has that."""
        layout, own = self._layouts[name], shards.local(self.entry.get(name))
        if name.endswith(SCALES) and isinstance(own, Tensor) and own.ndim == 3:  # A shard's have its rows.
            own = own.flatten(0, 1)
        if _lies_as(tensor, layout) and _lies_as(own, layout) and own.data_ptr() == tensor.data_ptr():
            return {name: self.entry[name]}
        # CUDA has read pageable memory when the call returns, so only a pinned source needs the wait.
        unwaited = layout.device != HOST and tensor.is_cpu and not tensor.is_pinned()
        copy = empty(layout).copy_(tensor.reshape(layout.shape), non_blocking=unwaited)
        return {name: sharded_like(name, copy, self.tensor, self.settings.rule)}


def _can_advance(count: Any, number: int, device: int) -> bool:
    """Whether steps on a device can go on counting in this tensor."""
    if not (isinstance(count, Tensor) and is_plain(count) and device_number(count) == device):
        return False
    is_alone = count.untyped_storage().nbytes() == count.element_size()
    is_exact = number < 2**24 or count.element_size() == 8
    return name_of(count.dtype) in _COUNT_TYPES and ((is_alone and is_exact) or (count.is_cpu and count.is_shared()))


def _lies_as(tensor: object, layout: Layout) -> bool:
    if not (isinstance(tensor, Tensor) and is_plain(tensor)):
        return False
    return name_of(tensor.dtype) == layout.dtype.name and layout_of(tensor) == layout


def conform_all(params: Sequence[Param]) -> None:
    """Make some parameters' entries ready for an engine, in place."""
    counts, addresses = HostCounts.of(each.entry for each in params), set[int]()
    for each in params:
        each.check_loaded(each.entry)
        each.conform(counts)
        if "step" in each.entry:
            if each.entry["step"].data_ptr() in addresses:  # Each parameter advances its own.
                each.entry["step"] = each.entry["step"].clone()
            addresses.add(each.entry["step"].data_ptr())
        each.records.copies.start_average(each.tensor, each.entry)
