"""Refuses arrays, rates and counts that a step cannot take. Overlap has a module of its own."""

from __future__ import annotations

import math
import numbers
from typing import Any

import numpy as np

from .arrays import HOST, Array, Label, Layout, describe, device_name, is_array
from .geometry import REAL_TYPES
from .options import Rate, non_negative
from .overlap import overlaps_itself

_RATE_TYPES = (np.dtype(np.float32), np.dtype(np.float64))
#: The dtypes of one-element arrays, in the order of Number::Kind in kernels/tables.cuh.
NUMBER_TYPES = (*_RATE_TYPES, np.dtype(np.int32), np.dtype(np.int64))
MAX_COUNT = 2**63 - 1


def check_array(layout: Layout, device: int, written: bool, label: Label, at: int) -> None:
    """Check what concerns one array alone."""
    shape, strides, dtype, found = layout
    if dtype not in REAL_TYPES:
        order = "" if dtype.isnative else " in non-native byte order"
        raise TypeError(f"{label(at)}: expected float32, float64, complex64 or complex128, found {dtype.name}{order}")
    if found != device:
        raise ValueError(f"{label(at)}: expected an array on {device_name(device)}, found one on {device_name(found)}")
    if written and overlaps_itself(layout):
        raise ValueError(
            f"{label(at)}: expected each element to have its own memory, since it is written, "
            f"but shape {shape} with strides {strides} overlaps itself"
        )


def check_match(layout: Layout, lead: Layout, same_dtype: bool, label: Label, at: int) -> None:
    """Check an array against the parameter that it belongs to."""
    (shape, _, dtype, _), (lead_shape, _, lead_dtype, _) = layout, lead
    if shape != lead_shape:
        raise ValueError(f"{label(at)}: expected shape {lead_shape}, found {shape}")
    if same_dtype and dtype != lead_dtype:
        raise TypeError(f"{label(at)}: expected dtype {lead_dtype}, found {dtype}")
    if dtype.kind != lead_dtype.kind:
        kind = "complex" if lead_dtype.kind == "c" else "real"
        raise TypeError(f"{label(at)}: expected a {kind} dtype to go with {lead_dtype}, found {dtype}")


def check_rate(lr: Any, device: int) -> Rate:
    """Return a float, or a one-element array that is read when the step runs."""
    if type(lr) is float and 0 <= lr < math.inf:
        return lr
    if not is_array(lr):
        return non_negative("lr", lr)
    array = _one_element("lr", lr, device, _RATE_TYPES)
    if device == HOST:
        non_negative("lr", array.item())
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
        raise ValueError(f"{name}: expected an integer from {least} to 2**63 - 1, found {count}")
    return int(count)


def _one_element(name: str, given: Array, device: int, dtypes: tuple[np.dtype[Any], ...]) -> Array:
    (array,), (layout,), _ = describe([given], lambda _: name, lambda _: False)
    assert layout is not None
    if array.size != 1:
        raise ValueError(f"{name}: expected a number or an array of one element, found shape {array.shape}")
    if array.dtype not in dtypes:
        raise TypeError(f"{name}: expected an array of {' or '.join(map(str, dtypes))}, found {array.dtype}")
    if layout[3] != device:
        raise ValueError(
            f"{name}: expected a number or an array on {device_name(device)}, found one on {device_name(layout[3])}"
        )
    return array
