"""Refuses arrays, rates and counts that a step cannot take. Overlap has a module of its own."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .arrays import HOST, Array, Label, Layout, describe_one, device_name, is_array
from .dtypes import FLOATS, computed, is_float
from .options import Rate, holds_finite, non_negative, within
from .overlap import overlaps_itself

_RATE_TYPES = (np.dtype(np.float32), np.dtype(np.float64))
#: The dtypes of one-element arrays, in the order of Number::Kind in kernels/tables.cuh.
NUMBER_TYPES = (*_RATE_TYPES, np.dtype(np.int32), np.dtype(np.int64))
MAX_COUNT = 2**62  #: which leaves room to count on
_positive = within("a finite number > 0", lambda x: 0 < x < math.inf)


def check_array(layout: Layout, device: int, written: bool, label: Label, at: int) -> None:
    """Check what concerns one array alone."""
    shape, strides, dtype, found = layout
    if not is_float(dtype):
        order = "" if dtype.isnative else " in non-native byte order"
        raise TypeError(f"{label(at)}: expected {', '.join(FLOATS[:-1])} or {FLOATS[-1]}, found {dtype.name}{order}")
    if found != device:
        raise ValueError(f"{label(at)}: expected an array on {device_name(device)}, found one on {device_name(found)}")
    if written and overlaps_itself(layout):
        raise ValueError(
            f"{label(at)}: expected each element to have its own memory, since it is written, "
            f"but shape {shape} with strides {strides} overlaps itself"
        )


def check_match(layout: Layout, lead: Layout, label: Label, at: int) -> None:
    """Check an array against the parameter that it belongs to."""
    (shape, _, dtype, _), (lead_shape, _, lead_dtype, _) = layout, lead
    if shape != lead_shape:
        raise ValueError(f"{label(at)}: expected shape {lead_shape}, found {shape}")
    if (dtype.kind == "c") != (lead_dtype.kind == "c"):
        kind = "complex" if lead_dtype.kind == "c" else "real"
        raise TypeError(f"{label(at)}: expected a {kind} dtype to go with {lead_dtype}, found {dtype}")


def check_scalar(layout: Layout, label: Label, at: int) -> None:
    if math.prod(layout[0]) != 1:
        raise ValueError(f"{label(at)}: expected an array of one element, found shape {layout[0]}")
    if layout[2] not in _RATE_TYPES:
        raise TypeError(f"{label(at)}: expected float32 or float64, found {layout[2]}")


def check_state_dtype(state_dtype: str, params: Sequence[Layout | None], label: Label, first: int = 0) -> None:
    for dtype, at in {layout[2]: at for at, layout in enumerate(params, first) if layout}.items():
        if computed(dtype) != np.float32:
            raise TypeError(f"state_dtype: expected None beside {label(at)}, which is {dtype}; found {state_dtype!r}")


def check_bounds(bounds: Any, params: Sequence[Layout | None], label: Label, first: int = 0) -> None:
    """Check that bounds leave each parameter a value to take."""
    for dtype, at in {layout[2]: at for at, layout in enumerate(params, first) if layout}.items():
        if dtype.kind == "c":
            raise TypeError(f"bounds: expected real parameters, but {label(at)} is {dtype}")
        if not holds_finite(bounds, dtype.name):
            raise ValueError(f"bounds: expected them to hold a finite {dtype}, for {label(at)}; found {bounds}")


def check_rate(lr: Any, device: int, check: Callable[[str, Any], float] = non_negative) -> Rate:
    """Return a float, or a one-element array that is read when the step runs."""
    if type(lr) is float and 0 <= lr < math.inf:
        return lr
    return _number_or_array("lr", lr, device, check)


def check_scale(scale: Any, device: int) -> float | Array:
    return _number_or_array("grad_scale", scale, device, _positive)


def _number_or_array(name: str, given: Any, device: int, check: Callable[[str, Any], float]) -> float | Array:
    if not is_array(given):
        return check(name, given)
    array = _one_element(name, given, device, _RATE_TYPES)
    if device == HOST:
        check(name, array.item())
    return array


def check_step(step: Any, device: int) -> int | Array:
    """Return a function's step: an int, or a one-element array that is read when the step runs."""
    if type(step) is int and 1 <= step <= MAX_COUNT:
        return step
    if not is_array(step):
        return check_count("step", step, 1)
    array = _one_element("step", step, device, NUMBER_TYPES)
    if device == HOST:
        value = array.item()
        check_count("step", int(value) if float(value).is_integer() else value, 1)
    return array


def check_count(name: str, count: Any, least: int) -> int:
    if type(count) is not int and (isinstance(count, bool) or not isinstance(count, numbers.Integral)):
        raise TypeError(f"{name}: expected an integer >= {least}, found {type(count).__name__} {count!r}")
    if not least <= int(count) <= MAX_COUNT:
        raise ValueError(f"{name}: expected an integer from {least} to 2**62, found {count}")
    return int(count)


def _one_element(name: str, given: Array, device: int, dtypes: tuple[np.dtype[Any], ...]) -> Array:
    array, layout, _ = describe_one(given, name)
    if array.size != 1:
        raise ValueError(f"{name}: expected a number or an array of one element, found shape {array.shape}")
    if array.dtype not in dtypes:
        raise TypeError(f"{name}: expected an array of {' or '.join(map(str, dtypes))}, found {array.dtype}")
    if layout[3] != device:
        raise ValueError(
            f"{name}: expected a number or an array on {device_name(device)}, found one on {device_name(layout[3])}"
        )
    return array
