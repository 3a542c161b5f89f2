"""Checks sparse gradients, and brings them into the form that a plan steps: distinct rows, at least one."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from copy import copy
from typing import Any, TypeAlias

import numpy as np

from ..arrays.descriptors import ABSENT, HOST, Array, Descriptors, Label, Layout, Selection, describe_one, device_name
from ..arrays.dtypes import PER_SCALE, DType, computed
from ..arrays.layouts import is_aligned
from ..rule import Rule
from .checks import check_array, check_match
from .planner import RowsLayout

#: `Backend.coalesce`.
Coalesce: TypeAlias = Callable[[Array, Array, DType], tuple[Array, Array, tuple[int, int]]]

_INDEX_TYPES = (np.dtype(np.int64), np.dtype(np.int32))
_CHEAP_ROOM = 1 << 24  #: elements whose idle blocks cost far less than a new plan


def check_rows(
    rule: Rule, grads: Descriptors, params: Sequence[Layout | None], written: Sequence[bool], label: Label
) -> None:
    """Check each sparse gradient against its parameter, without reading either."""
    for at, selection in grads.selections.items():
        values, param, name = grads.layouts[at], params[at], label(at)
        shape, _, dtype, device = selection.layout
        if rule.trial:
            raise ValueError(
                f"{name}: expected a dense gradient, since {rule.name} takes whole arrays' norms; found Rows"
            )
        if values is None or param is None or not param[0]:
            raise ValueError(f"{name}: expected Rows only for weights that have rows, found no weights or 0-d ones")
        if dtype not in _INDEX_TYPES:
            raise TypeError(f"{name}: expected indices of int32 or int64, found {dtype}")
        if len(shape) != 1:
            raise ValueError(f"{name}: expected indices of one dimension, found shape {shape}")
        if device != param[3]:
            raise ValueError(
                f"{name}: expected indices on {device_name(param[3])}, found them on {device_name(device)}"
            )
        check_array(values, device, written[at], label, at)
        check_match(values, ((*shape, *param[0][1:]), *param[1:]), label, at)
        # CuPy's own kernels sort and copy them.
        for layout, address in ((values, grads.addresses[at]), (selection.layout, selection.address)):
            if device != HOST and not is_aligned(address, layout[1], layout[2].itemsize):
                raise ValueError(f"{name}: expected Rows that are aligned to their dtypes, found misaligned ones")


def check_scaled(param: Layout, name: str) -> None:
    """For a parameter whose state shares scales."""
    if (width := math.prod(param[0][1:])) % PER_SCALE:
        raise ValueError(f"{name}: expected Rows of a multiple of {PER_SCALE} elements with int8 state, found {width}")


def distinct(grads: Descriptors, params: Sequence[Layout | None], coalesce: Coalesce, label: Label) -> Descriptors:
    """Check the indices' range and sum repeated rows. A gradient without rows becomes absent."""
    owners: Any  # torch's make their views only when they are read.
    owners, layouts, addresses, selections = copy(grads.owners), list(grads.layouts), list(grads.addresses), {}
    for at, selection in grads.selections.items():
        if not selection.indices.size:
            owners[at], layouts[at], addresses[at] = None, None, ABSENT
            continue
        if not selection.unique:
            param = params[at]
            assert param is not None
            rows = param[0][0]
            indices, values, extremes = coalesce(selection.indices, owners[at], computed(param[2]))
            for index in extremes:
                if not 0 <= index < rows:
                    raise IndexError(f"{label(at)}: expected indices from 0 to {rows - 1}, found {index}")
            if values is not owners[at] or indices is not selection.indices:
                owners[at], layouts[at], addresses[at] = describe_one(values, label(at))
                selection = Selection(*describe_one(indices, label(at)), unique=True)
        selections[at] = selection
    return Descriptors(owners, layouts, addresses, selections)


def zero_originals(grads: Descriptors, written: Sequence[bool]) -> None:
    """Under `zero_grad`, a step zeroes only the sums that `distinct` gave it."""
    for at, selection in grads.selections.items():
        if written[at] and not selection.unique:
            grads.owners[at].fill(0)


def planned_layouts(
    grads: Descriptors, earlier: Sequence[Layout | RowsLayout | None] | None = None
) -> list[Layout | RowsLayout | None]:
    """What a plan needs to know of gradients. Rows get room to spare, so that one plan serves many steps."""
    layouts: list[Layout | RowsLayout | None] = [*grads.layouts]
    for at in grads.selections:
        values = grads.layouts[at]
        assert values is not None
        rows, *row_shape = values[0]
        room = max(64, 1 << rows.bit_length())
        if earlier and isinstance(old := earlier[at], RowsLayout):
            had = old.values[0][0]
            if rows <= had and (had <= 8 * room or math.prod(old.values[0]) <= _CHEAP_ROOM):
                room = had
        layouts[at] = RowsLayout(((room, *row_shape), *values[1:]))
    return layouts
