"""Works out how kernels loop over arrays of one shape: element by element, by rows, or as stacks of matrices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..arrays.layouts import Layout, inner_to_outer, real_size
from ..rule import Rule


class Walk(NamedTuple):
    """One pass over the real numbers of equally shaped arrays."""

    size: int
    #: Innermost first: an extent, then each array's stride. Empty if the arrays are dense, which
    #: means that they all fill their memory in one order.
    axes: tuple[tuple[int, ...], ...]


def walk(layouts: Sequence[Layout | None], lead: Layout, items: Sequence[int], order: list[int]) -> Walk:
    """Plan a loop. `items` has each array's stride between real numbers, and `order` the axes from the innermost."""
    size, axes = _merged_axes(layouts, lead, items, order)
    broadcast = any(layout and not item for layout, item in zip(layouts, items, strict=True))
    if size == 0 or (len(axes) == 1 and not broadcast):
        return Walk(size, ())
    return Walk(size, tuple(tuple(axis) for axis in axes if axis[0] > 1))


def walk_rows(layouts: Sequence[Layout | None], lead: Layout, items: Sequence[int], rows: int) -> Walk:
    """Plan a loop over some rows of the arrays. The rows' axis comes last, with the extent of `lead`."""

    def one_row(layout: Layout) -> Layout:
        return Layout(layout.shape[1:], layout.strides[1:], layout.dtype, layout.device)

    row = one_row(lead)
    width, axes = _merged_axes([each and one_row(each) for each in layouts], row, items, inner_to_outer(row))
    outermost = (lead.shape[0], *(each.strides[0] if each else 0 for each in layouts))
    return Walk(rows * width, (*(tuple(axis) for axis in axes if axis[0] > 1), outermost))


def walk_masked(layouts: Sequence[Layout | None], lead: Layout, items: Sequence[int], mask: int, rank: int) -> Walk:
    """Plan a loop in which array `mask` varies along `rank` leading axes. Those come last, after at least one other."""
    size, axes = _merged_axes(layouts, lead, items, sorted(inner_to_outer(lead), key=lambda axis: axis < rank))
    if axes[0][0] == 1 and len(axes) > 1 and not axes[1][1 + mask]:
        del axes[0]
    if len(axes) == 1:
        axes.append([1] + [0] * len(layouts))
    return Walk(size, tuple(map(tuple, axes)))


def _merged_axes(
    layouts: Sequence[Layout | None], lead: Layout, items: Sequence[int], order: list[int]
) -> tuple[int, list[list[int]]]:
    """Take the axes in this order, and merge those that every array allows."""
    shape, _, dtype, _ = lead
    axes = [[2 if dtype.kind == "c" else 1, *items]]
    for axis in order:
        if shape[axis] > 1:
            strides = [each.strides[axis] if each else 0 for each in layouts]
            extent, *inner = axes[-1]
            if strides == [extent * stride for stride in inner]:
                axes[-1][0] *= shape[axis]
            else:
                axes.append([shape[axis], *strides])
    return real_size(lead), axes


def _axes(rule: Rule, ndim: int) -> tuple[range, range]:
    """Return the axes that count rows, and those that count columns. Any before them count matrices."""
    first = min(1, ndim) if rule.row_axis == 0 else max(ndim - 1, 0)
    return range(max(first - 1, 0), first), range(first, ndim)


def stack_of(rule: Rule, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return how many matrices a parameter has, and their numbers of rows and of columns."""
    rows, columns = _axes(rule, len(shape))
    return tuple(map(math.prod, (shape[: rows.start], shape[rows.start : rows.stop], shape[columns.start :])))


def averaged_axes(rule: Rule, per: str, ndim: int) -> range:
    """Return the axes over which row or column state is averaged."""
    return _axes(rule, ndim)[per == "row"]


def factored_shape(rule: Rule, per: str, shape: tuple[int, ...], flatten: bool | None) -> tuple[int, ...]:
    """Return the shape of row or column state, which broadcasts to the parameter's."""
    if flatten is False:
        return (*shape[:-1], 1)
    return tuple(1 if axis in averaged_axes(rule, per, len(shape)) else n for axis, n in enumerate(shape))
