"""Works out one pass over the elements of arrays that have the same shape and any strides."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..arrays.descriptors import Layout
from ..arrays.dtypes import real_type
from ..arrays.layouts import inner_to_outer, real_size


class Walk(NamedTuple):
    """One pass over the real numbers of equally shaped arrays."""

    size: int
    #: Innermost first: an extent, then each array's stride. Empty if the arrays are dense, which
    #: means that they all fill their memory in one order.
    axes: tuple[tuple[int, ...], ...]


def walk(layouts: Sequence[Layout | None], lead: Layout) -> Walk:
    size, axes = _merged_axes(layouts, lead)
    if size == 0 or len(axes) == 1:
        return Walk(size, ())
    return Walk(size, tuple(tuple(axis) for axis in axes if axis[0] > 1))


def walk_rows(layouts: Sequence[Layout | None], lead: Layout, rows: int) -> Walk:
    """A pass over some rows of the arrays. The last axis is theirs, with the extent of `lead`."""

    def one_row(layout: Layout) -> Layout:
        return layout[0][1:], layout[1][1:], layout[2], layout[3]

    width, axes = _merged_axes([each and one_row(each) for each in layouts], one_row(lead))
    outermost = (lead[0][0], *(each[1][0] if each else 0 for each in layouts))
    return Walk(rows * width, (*(tuple(axis) for axis in axes if axis[0] > 1), outermost))


def _merged_axes(layouts: Sequence[Layout | None], lead: Layout) -> tuple[int, list[list[int]]]:
    """Order the axes as `lead` lies in memory, and merge those that every array allows."""
    shape, _, dtype, _ = lead
    items = [real_type(each[2]).itemsize if each else 0 for each in layouts]
    axes = [[2 if dtype.kind == "c" else 1, *items]]
    for axis in inner_to_outer(lead):
        if shape[axis] > 1:
            strides = [each[1][axis] if each else 0 for each in layouts]
            extent, *inner = axes[-1]
            if strides == [extent * stride for stride in inner]:
                axes[-1][0] *= shape[axis]
            else:
                axes.append([shape[axis], *strides])
    return real_size(lead), axes
