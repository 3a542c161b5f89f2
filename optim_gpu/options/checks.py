"""Checks options' values.

A check takes the option's name and the value. It returns the value in its plain form, or raises.
"""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from itertools import repeat
from typing import Any, TypeAlias

import numpy as np

from ..arrays.descriptors import Array, describe_one, is_array
from ..arrays.dtypes import DType
from ..arrays.layouts import HOST, Layout, device_name
from ..errors import shown
from .names import hint

#: A learning rate: a number, or a one-element array on the parameters' device.
Rate: TypeAlias = float | Array
_SCALARS = (float, int, str, type(None), np.number, np.bool_, np.dtype, type)


def within(expected: str, accepts: Callable[[float], bool]) -> Callable[[str, Any], float]:
    def check(name: str, value: Any) -> float:
        if not isinstance(value, float) and (isinstance(value, bool) or not isinstance(value, numbers.Real)):
            raise TypeError(f"{name}: expected {expected}, found {type(value).__name__} {shown(value)}")
        try:
            number = float(value)
        except OverflowError:
            number = math.nan
        if not accepts(number):
            raise ValueError(f"{name}: expected {expected}, found {shown(value)}")
        return number

    return check


non_negative = within("a finite number >= 0", lambda x: 0 <= x < math.inf)
positive = within("a finite number > 0", lambda x: 0 < x < math.inf)
non_positive = within("a finite number <= 0", lambda x: -math.inf < x <= 0)
at_least_one = within("a finite number >= 1", lambda x: 1 <= x < math.inf)
fraction = within("a number in [0, 1]", lambda x: 0 <= x <= 1)
finite = within("a finite number", math.isfinite)
below_one = within("a number in [0, 1)", lambda x: 0 <= x < 1)
limit = within("a number > 0, or None", lambda x: x > 0)
bound = within("a number or None", lambda x: not math.isnan(x))


def items_of(value: Any) -> list[Any] | None:
    """Return the items of any sequence or 1-d array, and None for anything else, including text."""
    if getattr(value, "ndim", None) == 1 and hasattr(value, "tolist"):
        return list(value.tolist())
    if not isinstance(value, Sequence) or isinstance(value, str | bytes | bytearray):
        return None
    return [each.item() if is_array(each) and each.ndim == 0 else each for each in value]


def is_immutable(value: object) -> bool:
    """Whether the same object is sure to have the same value later."""
    return all(map(isinstance, value, repeat(_SCALARS))) if type(value) is tuple else isinstance(value, _SCALARS)


def or_none(check: Callable[[str, Any], Any]) -> Callable[[str, Any], Any]:
    return lambda name, value: None if value is None else check(name, value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name}: expected True or False, found {type(value).__name__} {shown(value)}")
    return bool(value)


def one_of(*words: str | None) -> Callable[[str, Any], Any]:
    def check(name: str, value: Any) -> Any:
        if not isinstance(value, str | None) or value not in words:
            expected = f"{', '.join(map(repr, words[:-1]))} or {words[-1]!r}"
            message = f"{name}: expected {expected}, found {shown(value)}{hint(value, [*filter(None, words)])}"
            raise (ValueError if isinstance(value, str) else TypeError)(message)
        return value and str(value)

    return check


def check_pair_of_bounds(name: str, value: Any) -> tuple[float | None, float | None] | None:
    if value is None:
        return None
    if (sides := items_of(value)) is None:
        advice = '. Dicts go inside the pair, as in ({"w": 0}, None)' if isinstance(value, Mapping) else ""
        raise TypeError(f"{name}: expected (low, high), found {type(value).__name__} {shown(value)}{advice}")
    if len(sides) != 2:
        raise ValueError(f"{name}: expected (low, high), found {shown(value)}")
    low, high = (or_none(bound)(f"{name}[{side}]", sides[side]) for side in (0, 1))
    if not holds_finite((low, high), "float64"):
        raise ValueError(f"{name}: expected low <= high, with a finite number between them; found {shown(value)}")
    return low, high


def holds_finite(bounds: tuple[float | None, float | None], real: str) -> bool:
    """Whether a finite number of a type lies within bounds."""
    low, high = inward(bounds, real)
    return low <= high and low != math.inf and high != -math.inf


@lru_cache(maxsize=256)
def inward(bounds: tuple[float | None, float | None] | None, real: str) -> tuple[float, float]:
    """Round bounds inwards, to the least and the greatest number of a dtype that lie within them."""

    def up(bound: float | None) -> float:
        if bound is None:
            return -math.inf
        tiny = float(np.finfo("float64" if real == "float64" else "float32").tiny)
        if 0 < abs(bound) < tiny:  # Kernels would flush a subnormal bound to zero.
            bound = tiny if bound > 0 else 0.0
        with np.errstate(all="ignore"):
            near = np.dtype("float32" if real == "bfloat16" else real).type(bound)
            near = near if float(near) >= bound else np.nextafter(near, type(near)(math.inf))
        if real == "bfloat16":  # by its bits, which needs no ml_dtypes
            near = (near.view(np.uint32) + np.uint32(0xFFFF * (near > 0)) & np.uint32(0xFFFF0000)).view(np.float32)
        return float(near)

    low, high = bounds or (None, None)
    return up(low), 0.0 - up(None if high is None else -high)


def number_like(name: str, default: Any) -> Callable[[str, Any], Any]:
    """Return the check that suits a default. Only one that is None, infinite or negative allows such values."""
    if default is None:
        return or_none(within("a finite number >= 0, or None", lambda x: 0 <= x < math.inf))
    if default == math.inf:
        return within("a number >= 0, or inf", lambda x: x >= 0)
    if default == -math.inf:
        return within("a finite number, or -inf", lambda x: x < math.inf)
    return finite if math.copysign(1, finite(name, default)) < 0 else non_negative


def several(checks: list[Callable[[str, Any], float]], name: str, value: Any) -> tuple[float, ...]:
    if type(value) is tuple and len(value) == len(checks):
        try:
            return tuple(map(operator.call, checks, repeat(name), value))
        except (TypeError, ValueError):  # The lines below name the item, or take it from a 0-d array.
            pass
    if (items := items_of(value)) is None or len(items) != len(checks):
        kind = TypeError if items is None else ValueError
        raise kind(f"{name}: expected {'a pair of' if len(checks) == 2 else len(checks)} numbers, found {shown(value)}")
    return tuple(check(f"{name}[{at}]", items[at]) for at, check in enumerate(checks))


RATE_TYPES = (np.dtype(np.float32), np.dtype(np.float64))
#: The dtypes of one-element arrays, in the order of Number::Kind in kernels/tables.cuh.
NUMBER_TYPES = (*RATE_TYPES, np.dtype(np.int32), np.dtype(np.int64))
MAX_COUNT = 2**62  #: which leaves room to count on


def check_rate(lr: Any, device: int, check: Callable[[str, Any], float] = non_negative) -> Rate:
    """Return a float, or a one-element array that is read when the step runs."""
    if type(lr) is float and 0 <= lr < math.inf:
        return lr
    return _number_or_array("lr", lr, device, check)


def check_scale(scale: Any, device: int) -> float | Array:
    return _number_or_array("grad_scale", scale, device, positive)


def check_step(step: Any, device: int) -> int | Array:
    """Return a function's step: an int, or a one-element array that is read when the step runs."""
    if type(step) is int or not is_array(step):
        return check_count("step", step, 1)
    return _number_or_array("step", step, device, partial(check_whole, least=1), NUMBER_TYPES)


def _number_or_array(
    name: str, given: Any, device: int, check: Callable[[str, Any], float], dtypes: tuple[DType, ...] = RATE_TYPES
) -> float | Array:
    if not is_array(given):
        return check(name, given)
    array, layout, _ = describe_one(given, name)
    check_one_element(name, layout, dtypes)
    if layout.device != device:
        expected = f"a number or an array on {device_name(device)}"
        raise ValueError(f"{name}: expected {expected}, found one on {device_name(layout.device)}")
    if device == HOST:
        check(name, array.item())
    return array


def check_whole(name: str, value: Any, least: int) -> int:
    """As `check_count`, but it also takes a float that is a whole number."""
    return check_count(name, int(value) if isinstance(value, float) and value.is_integer() else value, least)


def check_count(name: str, count: Any, least: int, most: int = MAX_COUNT) -> int:
    if type(count) is not int and (isinstance(count, bool) or not isinstance(count, numbers.Integral)):
        raise TypeError(f"{name}: expected an integer >= {least}, found {type(count).__name__} {shown(count)}")
    if not least <= int(count) <= most:
        greatest = "2**62" if most == MAX_COUNT else most
        raise ValueError(f"{name}: expected an integer from {least} to {greatest}, found {shown(int(count))}")
    return int(count)


def check_parts(name: str, parts: Any) -> int | tuple[int, ...]:
    """Check a number of equal parts, or their sizes."""
    if sizes := items_of(parts):
        return tuple(check_count(f"{name}[{at}]", size, 1) for at, size in enumerate(sizes))
    if isinstance(parts, bool) or not isinstance(parts, numbers.Integral):
        raise TypeError(f"{name}: expected a number of equal parts, or a list of their sizes; found {shown(parts)}")
    return check_count(name, parts, 1)


def check_one_element(name: str, layout: Layout, dtypes: tuple[DType, ...]) -> None:
    if math.prod(layout.shape) != 1:
        raise ValueError(f"{name}: expected an array of one element, found shape {layout.shape}")
    if layout.dtype not in dtypes:
        raise TypeError(f"{name}: expected {' or '.join(map(str, dtypes))}, found {layout.dtype}")
