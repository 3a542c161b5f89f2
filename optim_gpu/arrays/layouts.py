"""Shapes and strides on a device, and the arithmetic on them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from .dtypes import DType

HOST = -1  #: The device of a NumPy array. GPUs count from 0.


class Layout(NamedTuple):
    """How an array is laid out in memory, apart from its address."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]  #: in bytes
    dtype: np.dtype[Any]
    device: int  #: a GPU's number, or HOST


def device_name(device: int) -> str:
    return "the host (NumPy)" if device == HOST else f"GPU {device}"


def is_aligned(address: int, strides: Sequence[int], itemsize: int) -> bool:
    """Whether every element starts at a multiple of its size. CuPy's own kernels fault otherwise."""
    return not any(offset % itemsize for offset in (address, *strides))


def real_size(layout: Layout) -> int:
    """Count the real numbers in an array. A complex one has two for each element."""
    return math.prod(layout.shape) * (2 if layout.dtype.kind == "c" else 1)


@lru_cache(maxsize=4096)
def packed_like(layout: Layout, dtype: DType) -> Layout:
    """Return the gapless layout with the same order of axes, so that state and weights are walked alike."""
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
    """Return the offsets of an array's first byte and of one past its last, or (0, 0) if it is empty."""
    shape, strides, dtype, _ = layout
    if 0 in shape:
        return 0, 0
    ends = [(extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)]
    return sum(end for end in ends if end < 0), sum(end for end in ends if end > 0) + dtype.itemsize


def inner_to_outer(layout: Layout) -> list[int]:
    strides = layout.strides
    return sorted(range(len(strides)), key=lambda axis: (abs(strides[axis]), -axis))


def spread(layout: Layout, shape: tuple[int, ...], leading: bool = False) -> Layout:
    """Broadcast a layout to a shape. Its axes become the last of that shape, or the first if `leading`."""
    strides = [stride if n > 1 else 0 for n, stride in zip(layout.shape, layout.strides, strict=True)]
    lacking = [0] * (len(shape) - len(layout.shape))
    return layout._replace(shape=shape, strides=tuple(strides + lacking if leading else lacking + strides))
