"""What follows from shapes and strides alone: how to walk arrays together, and the bytes they span."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from .arrays import Layout
from .dtypes import DType, real_type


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


def is_aligned(address: int, strides: Sequence[int], itemsize: int) -> bool:
    """Whether every element starts at a multiple of its size. CuPy's own kernels fault otherwise."""
    return not any(offset % itemsize for offset in (address, *strides))


def real_size(layout: Layout) -> int:
    """How many real numbers an array holds."""
    return math.prod(layout[0]) * (2 if layout[2].kind == "c" else 1)


def _merged_axes(layouts: Sequence[Layout | None], lead: Layout) -> tuple[int, list[list[int]]]:
    """Order the axes as `lead` lies in memory, and merge those that every array allows."""
    shape, _, dtype, _ = lead
    items = [real_type(each[2]).itemsize if each else 0 for each in layouts]
    axes = [[2 if dtype.kind == "c" else 1, *items]]
    for axis in _inner_to_outer(lead):
        if shape[axis] > 1:
            strides = [each[1][axis] if each else 0 for each in layouts]
            extent, *inner = axes[-1]
            if strides == [extent * stride for stride in inner]:
                axes[-1][0] *= shape[axis]
            else:
                axes.append([shape[axis], *strides])
    return real_size(lead), axes


@lru_cache(maxsize=4096)
def packed_like(layout: Layout, dtype: DType) -> Layout:
    """The gapless layout with the same order of axes, so that state is dense beside its weights."""
    shape, _, _, device = layout
    strides, stride = [0] * len(shape), dtype.itemsize
    for axis in _inner_to_outer(layout):
        strides[axis] = stride
        stride *= max(shape[axis], 1)
    return shape, tuple(strides), dtype, device


def c_order(shape: tuple[int, ...], dtype: DType, device: int) -> Layout:
    return packed_like((shape, (0,) * len(shape), dtype, device), dtype)


@lru_cache(maxsize=4096)
def reach(layout: Layout) -> tuple[int, int]:
    """The first byte and one past the last, counted from the array's address. (0, 0) if empty."""
    shape, strides, dtype, _ = layout
    if 0 in shape:
        return 0, 0
    ends = [(extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)]
    return sum(end for end in ends if end < 0), sum(end for end in ends if end > 0) + dtype.itemsize


def _inner_to_outer(layout: Layout) -> list[int]:
    strides = layout[1]
    return sorted(range(len(strides)), key=lambda axis: (abs(strides[axis]), -axis))
