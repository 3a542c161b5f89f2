"""Cuts a step's arrays into 1-d chunks of real numbers, so that temporaries stay in the cache."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from ...arrays.descriptors import Array, Selection
from ...arrays.dtypes import PER_SCALE
from ...formats import PLAIN, noise
from ...plan import Variant
from ...plan.operands import GRAD, PARAM, UPDATE

CHUNK_BYTES = 1 << 19
_COPIED = 1 << 15  #: elements at a time, where they are copied

#: For each chunk, the operands' parts. What is written to them reaches the arrays.
Chunks: TypeAlias = Iterable[list[Any]]


def sliced(operands: list[Array], real: np.dtype[Any], length: int, zero_grad: bool) -> Chunks:
    """Cut dense arrays of one precision into views."""
    flat = [None if array is None else array.ravel("K") for array in operands]
    if operands[GRAD].dtype != real:
        flat = [None if array is None else array.view(real) for array in flat]
    size = operands[GRAD].nbytes // real.itemsize
    if size <= length:
        return [flat]
    return ([None if array is None else array[at : at + length] for array in flat] for at in range(0, size, length))


def buffered(
    operands: list[Array],
    real: np.dtype[Any],
    length: int,
    zero_grad: bool,
    unwritten: Collection[int] = (),
    whole: bool = False,
) -> Chunks:
    """Cut any arrays into chunks. NumPy gathers, converts and scatters what needs it.

    The arrays at `unwritten` are only read. With `whole`, complex numbers stay so, and are not cut into their parts.
    """
    present = [k for k, array in enumerate(operands) if array is not None]
    modes: dict[int, Any] = {GRAD: "readwrite" if zero_grad else "readonly", UPDATE: "writeonly"}
    modes |= dict.fromkeys(unwritten, "readonly")
    paired = operands[GRAD].dtype.kind == "c" and not whole
    arrays = [_as_reals(operands[k]) if paired else operands[k] for k in present]
    with np.nditer(
        arrays,
        ["external_loop", "buffered"],
        [[modes.get(k, "readwrite")] for k in present],
        [np.result_type(real, np.complex64) if array.dtype.kind == "c" else real for array in arrays],
        casting="same_kind",
        buffersize=length,
    ) as iterator:
        for views in iterator:
            chunks = dict(zip(present, views if len(present) > 1 else [views], strict=True))
            yield [chunks.get(k) for k in range(len(operands))]


def converted(variant: Variant, operands: list[Array], length: int, key: int | None, rows: Array = None) -> Chunks:
    """Decode chunks in C order, and encode them again after use. Nothing is written back without the noise's `key`.

    If they are some rows of larger ones, `rows` has their indices.
    """
    table, size, length = variant.operands, operands[GRAD].size, length // PER_SCALE * PER_SCALE or PER_SCALE
    own = [k for k in variant.walked if table[k].role != "companion" and operands[k] is not None]
    for start in range(0, size, length):
        stop = min(start + length, size)
        cuts = {"element": slice(start, stop), "scale": slice(start // PER_SCALE, -(-stop // PER_SCALE))}
        chunks: list[Any] = [None] * len(operands)
        for k in [k for k in (*variant.factored, *range(len(table), len(operands))) if operands[k] is not None]:
            chunks[k] = _flat(operands[k])[cuts["element"]]
        for k in own:
            format, second = table[k].format, table[k].companion
            beside = _flat(operands[second])[cuts[table[second].extent]] if format.companion and second else None
            chunks[k] = format.decode(_flat(operands[k])[cuts["element"]], beside)
        yield chunks
        if key is None:
            continue
        index = np.arange(start, stop)
        if rows is not None:
            width = size // len(rows)
            index = rows[index // width].astype(np.int64) * width + index % width
        for k in [k for k in own if table[k].written]:
            format, second = table[k].format, table[k].companion
            stored, beside = format.encode(chunks[k], noise(key, index, k) if format.noisy else None, operands[k].dtype)
            _flat(operands[k])[cuts["element"]] = stored
            if format.companion and second:
                _flat(operands[second])[cuts[table[second].extent]] = beside


def _flat(array: Array) -> Array:
    return array.reshape(-1) if array.flags.c_contiguous else array.flat


def selected(
    variant: Variant,
    selection: Selection,
    operands: list[Array],
    length: int,
    split: Callable[[list[Array], Array], Chunks],
) -> Chunks:
    """Yield chunks of the rows that a gradient selects. `split` cuts copies of some rows, given their indices."""
    grad, *targets = operands
    leading = operands[PARAM].shape[: selection.indices.ndim]
    for k in {*variant.operands.rows(extent="scale")} & {*variant.present}:
        scales_in_row = math.prod(operands[PARAM].shape[len(leading) :]) // PER_SCALE
        targets[k - PARAM] = operands[k].reshape(*leading, scales_in_row)
    for rows, there, taken in valid_rows(selection, grad, leading, length):
        parts = [None if array is None else array[there] for array in targets]
        yield from split([grad[taken], *parts], rows)
        for row, array, part in zip(variant.operands[PARAM:], targets, parts, strict=True):
            if array is not None and row.written:
                array[there] = part
        if variant.zero_grad:
            grad[taken] = 0
    if variant.zero_grad and selection.masks:
        grad.fill(0)


def valid_rows(
    selection: Selection, values: Array, leading: tuple[int, ...], length: int
) -> Iterator[tuple[Array, Any, Any]]:
    """Yield about a chunk's worth of rows at a time: their numbers, their index in the weights, and in the values."""
    indices = np.flatnonzero(selection.indices) if selection.masks else selection.indices
    width = math.prod(values.shape[len(leading) :]) * (2 if values.dtype.kind == "c" else 1)
    count = max(1, length // max(width, 1))
    for start in range(0, len(indices), count):
        rows = indices[start : start + count].astype(np.int64, copy=False)
        if selection.masks:
            there = np.unravel_index(rows, leading) if leading else None
            yield rows, there, there
        elif (places := np.flatnonzero((rows >= 0) & (rows < leading[0]))).size:
            yield rows[places], rows[places], start + places


def _as_reals(array: Array) -> Array:
    """View complex numbers as pairs along a new axis. A real array is broadcast along it."""
    return array[..., None].view(array.real.dtype)


class Splitter:
    """Cuts a variant's operands into chunks in the cheapest way. `largest` is the size of the largest parameter."""

    def __init__(self, variant: Variant, largest: int) -> None:
        self._variant, self._real = variant, np.dtype(variant.real)
        self.length = min(CHUNK_BYTES // self._real.itemsize, max(PER_SCALE, largest))
        dtype = np.result_type(self._real, np.complex64) if variant.modulus else self._real
        self.scratch = np.empty((3, self.length), dtype)
        self._converts = any(each.format != PLAIN for each in variant.operands)
        alike = variant.addressing == "dense" and {variant.operands[k].dtype for k in variant.walked} == {variant.real}
        table = variant.operands
        unwritten = [k for k in range(PARAM, len(table) + 1) if k == len(table) or not table[k].written]
        general = partial(buffered, unwritten=unwritten, whole=variant.modulus)
        self._plain: Callable[..., Chunks] = sliced if alike and not (variant.modulus or variant.factored) else general

    def __call__(self, key: int | None, operands: list[Array], rows: Array = None) -> Chunks:
        """Yield chunks. Without the noise's `key`, no gradient is zeroed, and only plain chunks are written back."""
        length = min(self.length, _COPIED) if self._converts or key is None else self.length
        if self._converts:
            return converted(self._variant, operands, length, key, rows)
        return self._plain(operands, self._real, length, key is not None and self._variant.zero_grad)
