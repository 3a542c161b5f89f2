"""Which arrays an optimizer keeps for a parameter, in which formats, and what they start as."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from ..arrays.descriptors import Layout
from ..arrays.dtypes import PER_SCALE, computed, named
from ..arrays.layouts import c_order, packed_like
from ..formats.arithmetic import MIDDLE, encode
from ..rule import AVERAGE, REMAINDER, SCALES, Options, Rule
from .settings import Settings


@lru_cache(maxsize=64)
def names(rule: Rule) -> tuple[str, ...]:
    """All that it may keep, in the order of a step's operands."""
    scales = [state.name + SCALES for state in rule.states if not state.scalar]
    return (*(state.name for state in rule.all_states), REMAINDER, *scales)


def layouts(rule: Rule, options: Options, param: Layout | None) -> Mapping[str, Layout]:
    """Those that these options allow."""
    return _layouts(rule, options.rounding, options.state_dtype, param)


@lru_cache(maxsize=4096)
def _layouts(rule: Rule, rounding: str, state_dtype: str | None, param: Layout) -> Mapping[str, Layout]:
    shape, _, dtype, device = param
    found = {AVERAGE.name: packed_like(param, computed(dtype))}
    if dtype.itemsize == 2 and rounding == "compensated":
        found[REMAINDER] = packed_like(param, named("int8" if state_dtype == "int8" else "int16"))
    for state in rule.states:
        if state.scalar:
            found[state.name] = c_order((), named("float64"), device)
        elif state_dtype == "int8":
            found[state.name] = c_order(shape, named("int8"), device)
            found[state.name + SCALES] = c_order((blocks(shape),), named("uint16"), device)
        else:
            found[state.name] = packed_like(param, named(state_dtype) if state_dtype else computed(dtype))
    return found


def blocks(shape: tuple[int, ...]) -> int:
    """How many scales int8 state has."""
    return -(-math.prod(shape) // PER_SCALE)


@lru_cache(maxsize=64)
def first_values(rule: Rule, settings: Settings) -> Mapping[str, float]:
    """What each array is filled with. The average then takes the weights."""
    found = dict.fromkeys(names(rule), 0.0)
    for state in rule.states:
        found[state.name] = value = state.first_value(settings.options)
        if settings.options.state_dtype == "int8" and not state.scalar:
            found[state.name], found[state.name + SCALES] = (
                x.item() for x in encode(np.array([value], np.float32), MIDDLE)
            )
    return found


@lru_cache(maxsize=64)
def needed(rule: Rule, needs: tuple[bool, ...]) -> frozenset[str]:
    """What a step uses, as far as it exists."""
    states = [state.name for state, on in zip(rule.all_states, needs, strict=True) if on]
    return frozenset([*states, REMAINDER, *(name + SCALES for name in states)])


def phase(name: str, layout: Layout, address: int, param: Layout | None) -> int:
    """An address at which an array would reach a 16-byte boundary at the same element as its weights at `address`."""
    coded = layout[2].kind in "iu" and name != REMAINDER  # Its blocks can only begin at a boundary.
    return 0 if coded or param is None else address // param[2].itemsize * layout[2].itemsize
