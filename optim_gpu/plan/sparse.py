"""Checks `Rows` and `Masked`, and sums repeated rows, since kernels step each row once."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from copy import copy
from typing import Any, TypeAlias

import numpy as np

from ..arrays.descriptors import ABSENT, Array, Descriptors, Label, Selection, describe_one
from ..arrays.dtypes import PER_SCALE, DType, computed
from ..arrays.layouts import HOST, Layout, device_name, is_aligned
from ..rule import Rule
from . import RowsLayout
from .checks import check_array, check_match

#: `Backend.coalesce`.
Coalesce: TypeAlias = Callable[[Array, Array, DType], tuple[Array, Array, tuple[int, int]]]

_CHEAP_ROOM = 1 << 24  #: elements whose idle blocks cost far less than a new plan


def check_rows(
    rule: Rule, grads: Descriptors, params: Sequence[Layout | None], written: Sequence[bool], label: Label
) -> None:
    """Check each sparse gradient against its parameter, without reading either."""
    for at, selection in grads.selections.items():
        values, param, name = grads.layouts[at], params[at], label(at)
        shape, _, dtype, device = selection.layout
        kind, part = ("Masked", "a mask") if selection.masks else ("Rows", "indices")
        if not rule.steps_rows_apart:
            raise ValueError(f"{name}: expected a dense gradient, since {rule.name} takes whole arrays; found {kind}")
        if values is None or param is None or not (param.shape or selection.masks):
            raise ValueError(f"{name}: expected {kind} only for weights that have rows, found no weights or 0-d ones")
        if dtype.kind not in ("b" if selection.masks else "iu") or not dtype.isnative:
            raise TypeError(f"{name}: expected {part} of {'bool' if selection.masks else 'integers'}, found {dtype}")
        if device != param.device:
            raise ValueError(
                f"{name}: expected {part} on {device_name(param.device)}, found them on {device_name(device)}"
            )
        check_array(values, device, written[at], label, at)
        if selection.masks:
            check_match(values, param, label, at)
            if shape != param.shape[: len(shape)]:
                raise ValueError(f"{name}: expected a mask over the leading axes of {param.shape}, found shape {shape}")
            if rule.factored and len(shape) != 1:
                raise ValueError(f"{name}: expected a mask of whole rows for {rule.name}, found one of shape {shape}")
            continue
        check_match(values, Layout(shape + param.shape[1:], param.strides, param.dtype, device), label, at)
        # CuPy's own kernels sort and copy them.
        for layout, address in ((values, grads.addresses[at]), (selection.layout, selection.address)):
            if device != HOST and not is_aligned(address, layout.strides, layout.dtype.itemsize):
                raise ValueError(f"{name}: expected Rows that are aligned to their dtypes, found misaligned ones")


def check_scaled(param: Layout, selection: Selection, name: str) -> None:
    """Check that sparse rows split no block of int8 state that shares a scale."""
    kind, rank = ("masked rows", len(selection.layout.shape)) if selection.masks else ("Rows", 1)
    width = math.prod(param.shape[rank:])
    if width % PER_SCALE:
        expected = f"{kind} of a multiple of {PER_SCALE} elements with int8 state"
        raise ValueError(f"{name}: expected {expected}, found {width}")


def distinct(grads: Descriptors, params: Sequence[Layout | None], coalesce: Coalesce, label: Label) -> Descriptors:
    """Check the indices' range and sum repeated rows. A gradient without rows becomes absent."""
    owners: Any  # torch's make their views only when they are read.
    owners, layouts, addresses, selections = copy(grads.owners), list(grads.layouts), list(grads.addresses), {}
    for at, selection in grads.selections.items():
        if selection.masks:
            selections[at] = selection
            continue
        if not selection.indices.size:
            owners[at], layouts[at], addresses[at] = None, None, ABSENT
            continue
        param = params[at]
        assert param is not None
        if selection.indices.ndim != 1:
            flat = owners[at].reshape(selection.indices.size, *param.shape[1:])
            owners[at], layouts[at], addresses[at] = describe_one(flat, label(at))
            selection = Selection(*describe_one(selection.indices.reshape(-1), label(at)), selection.unique)
        if not selection.unique:
            rows, given = param.shape[0], selection.indices
            wide = given if given.dtype in (np.int32, np.int64) else given.astype(np.int64)
            indices, values, extremes = coalesce(wide, owners[at], computed(param.dtype))
            for index in extremes:
                if not 0 <= index < rows:
                    raise IndexError(f"{label(at)}: expected indices from 0 to {rows - 1}, found {index}")
            if values is not owners[at] or indices is not selection.indices:
                owners[at], layouts[at], addresses[at] = describe_one(values, label(at))
                selection = Selection(*describe_one(indices, label(at)), unique=True)
        selections[at] = selection
    return Descriptors(owners, layouts, addresses, selections)


def zero_originals(grads: Descriptors, written: Sequence[bool]) -> None:
    """Zero the caller's `Rows` under `zero_grad`, where the step has zeroed only the sums that `distinct` made."""
    for at, selection in grads.selections.items():
        if written[at] and not selection.unique:
            grads.owners[at].fill(0)


def planned_layouts(
    grads: Descriptors, earlier: Sequence[Layout | RowsLayout | None] | None = None
) -> list[Layout | RowsLayout | None]:
    """Return the gradients' layouts for a plan. `Rows` get room to spare, so that one plan serves many steps."""
    layouts: list[Layout | RowsLayout | None] = [*grads.layouts]
    for at, selection in grads.selections.items():
        values = grads.layouts[at]
        assert values is not None
        if selection.masks:
            layouts[at] = RowsLayout(values, selection.layout)
            continue
        rows, *row_shape = values.shape
        room = max(64, 1 << rows.bit_length())
        if earlier and isinstance(old := earlier[at], RowsLayout) and not old.mask:
            had = old.values.shape[0]
            if rows <= had and (had <= 8 * room or math.prod(old.values.shape) <= _CHEAP_ROOM):
                room = had
        layouts[at] = RowsLayout(Layout((room, *row_shape), values.strides, values.dtype, values.device))
    return layouts
