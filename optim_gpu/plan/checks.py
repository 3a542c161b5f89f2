"""Refuses arrays that a step cannot take. Overlap has a module of its own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..arrays.descriptors import HOST, Array, Label, Layout, describe_one, device_name
from ..arrays.dtypes import FLOATS, computed, is_float, real_type
from ..arrays.layouts import is_aligned
from ..errors import ComplexError
from ..options.checks import RATE_TYPES, holds_finite
from ..rule import Rule
from .overlap import overlaps_itself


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


def check_param(rule: Rule, shape: tuple[int, ...], is_complex: bool, name: str) -> None:
    """Check that a rule has a meaning for a parameter."""
    if rule.takes_matrices and is_complex:
        raise ComplexError(f"{name}: expected a real dtype, since {rule.name} does not support complex parameters")
    if rule.transform and len(shape) != 2:
        raise ValueError(
            f"{name}: expected a matrix, since {rule.name} only supports 2D parameters; found shape {tuple(shape)}. "
            "Give the others to another rule, such as AdamW, and join the two with Combined"
        )


def check_rates_by_element(rule: Rule) -> None:
    """Such rates multiply the rule's step."""
    if rule.sets_weights:
        raise ValueError(f"lr_mult: expected numbers, since {rule.name} sets the weights itself; found an array")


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
    if layout[2] not in RATE_TYPES:
        raise TypeError(f"{label(at)}: expected float32 or float64, found {layout[2]}")


def check_state_dtype(state_dtype: str, params: Sequence[Layout | None], label: Label, first: int = 0) -> None:
    for dtype, at in {layout[2]: at for at, layout in enumerate(params, first) if layout}.items():
        if computed(dtype) != np.float32:
            raise TypeError(f"state_dtype: expected None beside {label(at)}, which is {dtype}; found {state_dtype!r}")


def check_bounds(
    bounds: Any, params: Sequence[Layout | None], label: Label, first: int = 0, modulus: bool = False
) -> None:
    """Check that bounds leave each parameter a value to take."""
    for dtype, at in {layout[2]: at for at, layout in enumerate(params, first) if layout}.items():
        if dtype.kind == "c" and not modulus:
            raise TypeError(f"bounds: expected real parameters, or complex_mode='modulus', but {label(at)} is {dtype}")
        if not holds_finite(bounds, real_type(dtype).name) or (dtype.kind == "c" and (bounds[1] or 0) < 0):
            raise ValueError(f"bounds: expected them to hold a finite {dtype}, for {label(at)}; found {bounds}")


def check_spread(array: Array, param: Any, name: str) -> None:
    """For an array with a rate or a bound for each of a parameter's elements."""
    _, layout, address = describe_one(array, name)
    shape, strides, dtype, device = layout
    if dtype.kind == "c" or not is_float(dtype):
        raise TypeError(f"{name}: expected a real dtype, such as float32; found {dtype}")
    check_array(layout, param[3], False, [name].__getitem__, 0)
    if len(shape) > len(param[0]) or any(n not in (1, m) for n, m in zip(shape[::-1], param[0][::-1], strict=False)):
        raise ValueError(f"{name}: expected a shape that broadcasts to {param[0]}, found {shape}")
    if device != HOST and not is_aligned(address, strides, dtype.itemsize):  # CuPy's own kernels check its values.
        raise ValueError(f"{name}: expected an array that is aligned to its dtype, found a misaligned one")


def check_spread_values(name: str, parts: Sequence[Any], of_moduli: bool) -> None:
    """For an `lr_mult`, or a low and a high bound, of which at least one is an array. It waits for the device."""
    device = next(part.device for part in parts if getattr(part, "ndim", 0) or len(parts) == 1)
    with np.errstate(all="ignore") if device == "cpu" else device:
        if len(parts) == 1:
            expected, fits = "finite numbers >= 0", (parts[0] >= 0) & (parts[0] < math.inf)
        else:
            low, high = (side if x is None else x for x, side in zip(parts, (-math.inf, math.inf), strict=True))
            expected = f"{'0 <= high and ' * of_moduli}low <= high in every element, with a finite number between them"
            fits = (low <= high) & (low < math.inf) & (high >= 0 if of_moduli else high > -math.inf)
        if not fits.all():
            raise ValueError(f"{name}: expected {expected}; found {fits.size - int(fits.sum())} that are not")
