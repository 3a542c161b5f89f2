"""What follows from shapes and strides alone: gapless layouts, alignment, and the bytes that an array spans."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache

from .descriptors import Layout
from .dtypes import DType


def is_aligned(address: int, strides: Sequence[int], itemsize: int) -> bool:
    """Whether every element starts at a multiple of its size. CuPy's own kernels fault otherwise."""
    return not any(offset % itemsize for offset in (address, *strides))


def real_size(layout: Layout) -> int:
    """How many real numbers an array holds."""
    return math.prod(layout[0]) * (2 if layout[2].kind == "c" else 1)


@lru_cache(maxsize=4096)
def packed_like(layout: Layout, dtype: DType) -> Layout:
    """The gapless layout with the same order of axes, so that state is dense beside its weights."""
    shape, _, _, device = layout
    strides, stride = [0] * len(shape), dtype.itemsize
    for axis in inner_to_outer(layout):
        strides[axis] = stride
        stride *= max(shape[axis], 1)
    return Layout(shape, tuple(strides), dtype, device)


def c_order(shape: tuple[int, ...], dtype: DType, device: int) -> Layout:
    return packed_like(Layout(shape, (0,) * len(shape), dtype, device), dtype)


@lru_cache(maxsize=4096)
def reach(layout: Layout) -> tuple[int, int]:
    """The first byte and one past the last, counted from the array's address. (0, 0) if empty."""
    shape, strides, dtype, _ = layout
    if 0 in shape:
        return 0, 0
    ends = [(extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)]
    return sum(end for end in ends if end < 0), sum(end for end in ends if end > 0) + dtype.itemsize


def inner_to_outer(layout: Layout) -> list[int]:
    strides = layout[1]
    return sorted(range(len(strides)), key=lambda axis: (abs(strides[axis]), -axis))


def spread(layout: Layout, shape: tuple[int, ...], leading: bool = False) -> Layout:
    """The layout broadcast to a shape. Its axes are the last of that shape, or else the `leading` ones."""
    strides, lacking = [s * (n > 1) for n, s in zip(*layout[:2], strict=True)], [0] * (len(shape) - len(layout[0]))
    return layout._replace(shape=shape, strides=tuple(strides + lacking if leading else lacking + strides))
