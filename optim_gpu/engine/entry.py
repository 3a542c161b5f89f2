"""One parameter's state: which arrays it has, their formats and first values, and the memory that holds them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ..arrays.descriptors import Array, describe, describe_one
from ..arrays.dtypes import DType, computed, is_float, named, real_type
from ..arrays.layouts import Layout, c_order, packed_like
from ..backends.base import Backend, in_every_part
from ..errors import shown
from ..formats import PLAIN, Compensated, companion_length, decoded, encoded, stored_as
from ..options import Switches
from ..plan.operands import KEPT, format_of, formats_of, operands_of
from ..plan.settings import Settings
from ..plan.walk import factored_shape
from ..rule import SCALES, Rule
from ..rule.parts import AVERAGE


class Memory:
    """Makes, copies and views what an optimizer keeps. Here those are the backend's arrays, and in torch tensors."""

    exposed = True  #: whether the caller holds the very arrays that are stepped, and so could reshape them

    def __init__(self, rule: Rule, backend: Backend) -> None:
        self.rule, self.backend = rule, backend
        self.names = operands_of(rule).kept.keys()  #: of all the state that a parameter may have

    def allocate(self, name: str, wanted: Sequence[tuple[Any, Layout]], value: float) -> list[Any]:
        """Make some state for each pair of weights and a layout, filled with a value."""
        return self.backend.allocate([layout for _, layout in wanted], value, _matching_addresses(wanted))

    def enter(self, state: dict[str, Any], made: Mapping[str, Any]) -> None:
        """Add new arrays to a parameter's state, when it is about to take a step."""
        state.update(made)

    def view(self, name: str, kept: Any) -> Array:
        """The state of this name, or with "" the weights, as an array of the backend."""
        return kept

    def copy(self, target: Any, source: Any) -> None:
        self.backend.copy(target, source)

    def fill(self, kept: Any, value: float) -> None:
        kept.fill(in_every_part(value, kept.dtype))

    def copies(self, kept: Sequence[Any]) -> list[Any]:
        layouts = filter(None, describe(kept, str, lambda _: False).layouts)
        copies = self.backend.allocate([packed_like(layout, layout.dtype) for layout in layouts], 0)
        for copy, array in zip(copies, kept, strict=True):
            self.copy(copy, array)
        return copies

    def converted(self, kept: Any, dtype: DType) -> Any:
        """A copy of another dtype, in C order."""
        (copy,) = self.backend.allocate([c_order(kept.shape, dtype, self.backend.device)], 0)
        self.copy(copy, kept)
        return copy

    def download(self, name: str, kept: Any) -> Array:
        return self.backend.download(kept)

    @staticmethod
    def settings_for(param: Any, settings: Settings) -> Settings:
        """A group's settings as they hold for these weights, whose state may have to be wider than the others'."""
        return settings

    @staticmethod
    def for_transform(array: Array) -> Any:
        """An array as one of the caller's library, whose products a rule's transform is to use."""
        return array


def _matching_addresses(wanted: Sequence[tuple[Array, Layout]]) -> Iterator[int]:
    """Yield addresses at which arrays would reach a 16-byte boundary at the same element as their weights."""
    weights = describe([each for each, _ in wanted], str, lambda _: False)
    for (_, layout), param, address in zip(wanted, weights.layouts, weights.addresses, strict=True):
        coded = layout.dtype.type in (np.int8, np.uint16)  # A step with scales takes its words from the first element.
        yield 0 if coded or param is None else address // param.dtype.itemsize * layout.dtype.itemsize


class Entry(NamedTuple):
    """One parameter's weights and state, as their memory keeps them."""

    memory: Memory
    weights: Any
    state: dict[str, Any]  #: by name. In torch it is the dict in `optimizer.state`, and has other keys too

    @property
    def names(self) -> list[str]:
        """The state that it has, in the order of the rule's operands."""
        return [name for name in self.memory.names if name in self.state]

    @property
    def layout(self) -> Layout:
        return describe_one(self.array(""), "the weights")[1]

    def array(self, name: str) -> Array:
        """Some state, or with "" the weights, as an array of the backend."""
        return self.memory.view(name, self.state[name] if name else self.weights)

    def companion_of(self, name: str) -> str | None:
        """The name of the scales of some state, or with "" of the weights' remainder, if there is that array."""
        companion = operands_of(self.memory.rule).companion_of(name or None)
        return companion if companion in self.state else None

    def start(self, name: str, settings: Settings) -> None:
        """Give some state its first value, in place."""
        if name in settings.rule.copies:
            self.memory.copy(self.state[name], self.weights)
        else:
            self.memory.fill(self.state[name], first_values(self.memory.settings_for(self.weights, settings))[name])

    def restart(self, settings: Settings) -> None:
        """Give all state its first values, in place, so that a CUDA graph that reads it follows."""
        for name in self.names:
            self.start(name, settings)

    def copy_weights(self, rows: Any = ...) -> None:
        """Take the state that starts as the weights from them again, since they may have been edited."""
        for name in self.memory.rule.copies & self.state.keys():
            self.array(name)[rows] = self.memory.backend.aligned(self.array(""))[rows]

    def full_precision(self, name: str | None, with_remainder: bool = True) -> Any:
        """A copy of some state, or with None of the weights, with the values that a step would read."""
        made = [each.name for each in self.memory.rule.all_states if each.name in self.state]
        if name is not None and name not in made:
            raise ValueError(f"name: expected one of {made}, found {shown(name)}; {when_made(name)}")
        memory, name = self.memory, name or ""
        dtype, companion = self.array(name).dtype, self.companion_of(name) if name or with_remainder else None
        is_coded = companion is not None or (name != "" and not is_float(dtype))
        wide = named("float32") if is_coded else computed(dtype)
        result = memory.converted(self.state[name] if name else self.weights, wide)
        if is_coded:
            stored = memory.download("", result).astype(dtype)
            beside = memory.download(companion, self.state[companion]) if companion else None
            values = decoded(stored_as(dtype.name) if name else Compensated(), stored, beside)
            memory.backend.upload(memory.view("", result), values)
        return result


def when_made(name: object) -> str:
    """Say why a parameter may lack some state."""
    needs = ", and only with ema_decay" if name == AVERAGE.name else ""
    return f"state is made at a parameter's first gradient{needs}"


def reformatted(stored: Array, scales: Array | None, dtype: DType) -> tuple[Array, Array | None]:
    """Convert state on the host, with its scales if it has any, to the format that is stored as `dtype`."""
    values = stored if is_float(stored.dtype) else decoded(stored_as(stored.dtype.name), stored, scales)
    return (values, None) if values.dtype == dtype else encoded(stored_as(dtype.name), values, dtype)


def kept_layouts(settings: Settings, param: Layout | None) -> Mapping[str, Layout]:
    """By name, the layouts of all the state that these options allow."""
    return state_layouts(settings.rule, settings.switches, param)


@lru_cache(maxsize=4096)
def state_layouts(rule: Rule, switches: Switches, param: Layout) -> Mapping[str, Layout]:
    (shape, _, dtype, device), operands = param, operands_of(rule)
    formats, found = formats_of(operands, switches, dtype), {}
    for k, row in enumerate(operands):
        format = formats.get(k, PLAIN)
        if k in operands.factored:
            if rule.states[k - KEPT].is_kept(shape):
                own_shape = factored_shape(rule, row.extent, shape, switches.flatten)
                found[row.name] = c_order(own_shape, computed(dtype), device)
        elif row.role in ("state", "average"):
            stored = named(format.dtype) if format.dtype else computed(dtype)
            if switches.modulus and row.name in rule.squares:
                stored = real_type(stored)
            elements = c_order(shape, stored, device) if format.scaled else packed_like(param, stored)
            found[row.name] = elements if row.extent == "element" else c_order((), named("float64"), device)
        if format.companion and row.companion:
            scales = c_order((companion_length(format, math.prod(shape)),), named(format.companion), device)
            found[operands[row.companion].name] = scales if format.scaled else packed_like(param, scales[2])
    return found


@lru_cache(maxsize=64)
def first_values(settings: Settings) -> Mapping[str, float]:
    """By name, what each array is filled with. Those in `Rule.copies` then take the weights."""
    found = dict.fromkeys(operands_of(settings.rule).kept, 0.0)
    for state in settings.rule.states:
        found[state.name] = value = state.first_value(settings.options)
        format = format_of(state.name, settings.switches)
        if format.dtype and state.name in settings.rule.compactable and not is_float(named(format.dtype)):
            code, scale = encoded(format, np.array([value], np.float32), named(format.dtype))
            found |= {state.name: code.item(), state.name + SCALES: 0 if scale is None else scale.item()}
    return found


@lru_cache(maxsize=64)
def needed_names(rule: Rule, needs: tuple[bool, ...]) -> frozenset[str]:
    """The names of the arrays that a step uses, as far as their formats have them."""
    states = [state.name for state, on in zip(rule.all_states, needs, strict=True) if on]
    return frozenset([*states, *filter(None, map(operands_of(rule).companion_of, [None, *states]))])


def always_kept(rule: Rule, shape: tuple[int, ...]) -> list[str]:
    """The rule's states that a stepped parameter has under any options."""
    return [each.name for each in rule.states if not each.needed_by and each.is_kept(shape)]
