"""Cuts a step's arrays into 1-d blocks of real numbers, so that temporaries stay in the cache."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np

from ..arrays import Array
from ..geometry import REAL_TYPES
from ..rule import GRAD, PARAM, UPDATE

BLOCK_BYTES = 1 << 19

#: For each block, the operands' parts. What is written to them reaches the arrays.
Blocks: TypeAlias = Iterable[list[Any]]


def sliced(operands: list[Array], real: np.dtype[Any], length: int, zero_grad: bool) -> Blocks:
    """Dense arrays of one precision."""
    flat = [None if array is None else array.ravel("K") for array in operands]
    if operands[GRAD].dtype != real:
        flat = [None if array is None else array.view(real) for array in flat]
    size = operands[GRAD].nbytes // real.itemsize
    if size <= length:
        return [flat]
    return ([None if array is None else array[at : at + length] for array in flat] for at in range(0, size, length))


def buffered(operands: list[Array], real: np.dtype[Any], length: int, zero_grad: bool) -> Blocks:
    """Any arrays. NumPy gathers, converts and scatters what needs it."""
    present = [k for k, array in enumerate(operands) if array is not None]
    modes: dict[int, Any] = {GRAD: "readwrite" if zero_grad else "readonly", UPDATE: "writeonly"}
    with np.nditer(
        [_as_reals(operands[k]) for k in present],
        ["external_loop", "buffered"],
        [[modes.get(k, "readwrite")] for k in present],
        [real] * len(present),
        casting="same_kind",
        buffersize=length,
    ) as iterator:
        for views in iterator:
            blocks = dict(zip(present, views if len(present) > 1 else [views], strict=True))
            yield [blocks.get(k) for k in range(len(operands))]


def selected(indices: Array, operands: list[Array], real: np.dtype[Any], length: int, zero_grad: bool) -> Blocks:
    """The rows that a sparse gradient has."""
    grad, *targets = operands
    for rows, taken in valid_rows(indices, grad, len(operands[PARAM]), length):
        parts = [None if array is None else array[rows] for array in targets]
        yield from buffered([grad[taken], *parts], real, length, zero_grad)
        for array, part in zip(targets, parts, strict=True):
            if array is not None:
                array[rows] = part
        if zero_grad:
            grad[taken] = 0


def valid_rows(indices: Array, values: Array, extent: int, length: int) -> Iterator[tuple[Array, Array]]:
    """About a block's worth at a time: the indices that lie in the table, and their places among the values."""
    count = max(1, length * REAL_TYPES[values.dtype].itemsize // values[:1].nbytes)
    for start in range(0, len(indices), count):
        rows = indices[start : start + count]
        (places,) = np.nonzero((rows >= 0) & (rows < extent))
        if places.size:
            yield rows[places], start + places


def _as_reals(array: Array) -> Array:
    return array[..., None].view(array.real.dtype) if array.dtype.kind == "c" else array
