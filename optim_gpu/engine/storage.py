"""The arrays that an optimizer keeps for a parameter: their formats and layouts, and what they start as."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from ..arrays.descriptors import Array, Layout, c_order, computed, is_float, named, packed_like, real_type
from ..formats import PLAIN, companion_length, encoded
from ..options.table import Switches
from ..plan.operands import KEPT, format_of, formats_of, operands_of
from ..plan.settings import Settings
from ..plan.walk import factored_shape
from ..rule import SCALES, Rule


def kept_layouts(settings: Settings, param: Layout | None) -> Mapping[str, Layout]:
    """By name: all that these options allow."""
    return _layouts(settings.rule, settings.switches, param)


@lru_cache(maxsize=4096)
def _layouts(rule: Rule, switches: Switches, param: Layout) -> Mapping[str, Layout]:
    (shape, _, dtype, device), operands = param, operands_of(rule)
    formats, found = formats_of(operands, switches, dtype), {}
    for k, row in enumerate(operands):
        format = formats.get(k, PLAIN)
        if k in operands.factored:
            if rule.states[k - KEPT].is_kept(shape):
                found[row.name] = c_order(factored_shape(rule, row.extent, shape), computed(dtype), device)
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
    """What each array is filled with. Those in `Rule.copies` then take the weights."""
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
    """What a step uses, as far as it exists."""
    states = [state.name for state, on in zip(rule.all_states, needs, strict=True) if on]
    return frozenset([*states, *filter(None, map(operands_of(rule).companion_of, [None, *states]))])


def always_kept(rule: Rule, shape: tuple[int, ...]) -> list[str]:
    """The rule's states that a stepped parameter has under any options."""
    return [each.name for each in rule.states if not each.needed_by and each.is_kept(shape)]


def magnitude(values: Array) -> float:
    """Σ|x|, in which a complex number counts as two real ones."""
    parts = (values.real, values.imag) if values.dtype.kind == "c" else (values,)
    return sum(float(abs(part).sum(dtype=np.float64)) for part in parts)


def matching_address(layout: Layout, address: int, param: Layout | None) -> int:
    """An address at which an array would reach a 16-byte boundary at the same element as its weights at `address`."""
    coded = layout[2].type in (np.int8, np.uint16)  # A step with scales takes its words from the first element on.
    return 0 if coded or param is None else address // param[2].itemsize * layout[2].itemsize
