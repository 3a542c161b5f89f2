"""Packs the tables of kernels/tables.cuh and kernels/matrices.cuh, for the CUDA and the native backend."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ..arrays.descriptors import Array, Descriptors, address_of, packed
from ..arrays.dtypes import named
from ..arrays.layouts import real_size
from ..plan import Plan, RowsLayout, Variant
from ..plan.operands import PARAM
from ..plan.walk import stack_of
from .base import Bookkeeping

#: Header, as far as the host writes it, then zeros.
HEADER = struct.Struct("14q 4q 2q2dq 40x")


class Batch(NamedTuple):
    """One variant's tables."""

    slots: Array
    axes: Array
    chunks: Array  #: how many each slot has
    parts: Array


def ceil_div(a: Any, b: Any) -> Any:
    return -(-a // b)


def batch(plan: Plan, variant: Variant, chunk: int, part: int, patches: Patches) -> Batch:
    params, groups, identities, first_indices, _, sizes, ranks = plan.batches[variant].T
    # Even an empty array has a part, since the measure pass ends when every array has reported.
    chunks, parts = ceil_div(sizes, chunk), np.maximum(ceil_div(sizes, part), 1)
    if variant.factored:
        chunks = patches.parts(params)
        parts = np.maximum(parts, chunks) if chunk == part else parts  # A CPU has only parts, for all its passes.
    selections = np.arange(len(params)) + (plan.sparse.index(params[0]) if variant.addressing == "rows" else 0)
    columns = [params, groups, sizes, _starts(chunks), _starts(parts), parts, _starts(ranks), ranks, selections]
    axes = [axis for param in params[ranks > 0].tolist() for axis in plan.axes[param]]
    return Batch(np.array([*columns, identities, first_indices]).T.copy(), np.array(axes, np.int64), chunks, parts)


def header(params: int, bookkeeping: Bookkeeping, places: Sequence[int]) -> bytes:
    """Pack the Header. `places` has the addresses of: by key, selections, squares, arrivals, sums, matrices, work."""
    book, scaling = bookkeeping, bookkeeping.scaling
    scaler = (_address(scaling.scale), _address(scaling.streak), *scaling[2:]) if scaling else (0,) * 5
    guard = book.skip_nonfinite, *map(_address, (book.found_inf, book.grad_norm, book.skipped)), *scaler
    shared = map(_address, (book.global_state, book.turns, book.handed))
    tables = _address(book.counts), _address(book.count_places), *places, *shared
    return HEADER.pack(params, *tables, book.combined, *guard)


def selection_rows(grads: Descriptors, params: list[int]) -> bytes:
    words: list[int] = []
    for param in params:
        rows, values = grads.selections.get(param), grads.layouts[param]
        if rows and values:
            _, strides, dtype, _ = rows.layout
            item = -dtype.itemsize if dtype.kind == "u" and dtype.itemsize < 8 else dtype.itemsize
            words += real_size(values), rows.address, 0 if rows.masks else strides[0], item
        else:
            words += [0] * 4
    return packed(words)


def _starts(lengths: Array) -> Array:
    return lengths.cumsum() - lengths


def _address(array: Array | None) -> int:
    return 0 if array is None else address_of(array)


_STRIP = 8192  #: the most columns of a patch: kStrip in kernels/host/margins.cuh
_WARP = 32
#: The fewest rows of a patch with column state. Each patch writes its columns' sums, which are then read again.
_CPU_BAND, _GPU_BAND = 64, 32
_LEAST_RUNS = 8  #: for each of a GPU's threads, to pay for finding its task
#: A GPU takes matrices of up to so many elements whole, and enough of them that each thread has about half as many.
_SMALL = 128


class Cut(NamedTuple):
    band: int
    strip: int
    turns: int
    lanes: int = 1
    teams: int = 1  #: in a block
    small: bool = False


class Matrices(NamedTuple):
    """One parameter's row of the table. kernels/matrices.cuh describes the fields."""

    ndim: int
    matrices: int
    rows: int
    columns: int
    owner: int
    whole_rows: int
    whole_columns: int
    height: int = 0
    has_rows: int = 0
    has_columns: int = 0
    band: int = 0
    strip: int = 0
    bands: int = 0
    strips: int = 0
    turns: int = 0
    lanes: int = 0
    small: int = 0
    parts: int = 0
    first_byte: int = 0
    row_parts: int = 0
    column_parts: int = 0
    means: int = 0
    row_team: int = 0
    column_team: int = 0
    mean_team: int = 0
    row_blocks: int = 0


class Patches:
    """The table that cuts each parameter's matrices into patches, for rules with factored state or a transform."""

    def __init__(self, plan: Plan, unit: int, on_gpu: bool) -> None:
        """`unit` is the threads in a GPU's block, or the elements in a CPU's part."""
        weighted = plan.rule.takes_matrices and any(variant.has(PARAM) for variant in plan.batches)
        self.table = np.zeros((plan.params if weighted else 0, len(Matrices._fields)), np.int64)
        #: For each parameter: a GPU's blocks that finish its rows and columns, and those that find its means.
        self.finishing = np.zeros((len(self.table), 2), np.int64)
        self.work_bytes = 0
        if not weighted:
            return
        for variant, slots in plan.batches.items():
            for param in slots[:, 0].tolist():
                shape, grad = plan.weights(param).shape, plan.grads[param]
                height = grad.values.shape[0] if isinstance(grad, RowsLayout) else None
                row, self.finishing[param], size = _cut_matrices(variant, shape, height, unit, on_gpu)
                if plan.pieces:
                    owner, (rows, columns) = plan.pieces[param].owner, plan.pieces[param].matrix.extents
                    row = row._replace(owner=owner, whole_rows=rows, whole_columns=columns)
                self.table[param] = row._replace(first_byte=self.work_bytes)
                self.work_bytes += ceil_div(size, 64) * 64

    def parts(self, params: Array) -> Array:
        return self.table[params, Matrices._fields.index("parts")]


def _cut_for_cpu(part: int, variant: Variant, rows: int, columns: int) -> Cut:
    """Cut for a CPU, which takes small matrices many at a time, and others in patches of about `part` elements."""
    if rows * columns <= min(_STRIP, part // 2):
        return Cut(rows, columns, part // (rows * columns))
    strip = ceil_div(columns, ceil_div(columns, _STRIP))
    return Cut(max(part // strip, _CPU_BAND if _has_columns(variant) else 1), strip, 1)


def _cut_for_gpu(block: int, variant: Variant, rows: int, columns: int) -> Cut:
    """Cut for a GPU, as kernels/gpu/patches.cuh and small.cuh explain."""
    run = 16 // max(named(variant.operands[k].dtype or variant.real).itemsize for k in variant.walked)
    if _has_columns(variant) and columns % run and rows * columns <= _SMALL:
        return Cut(rows, columns, ceil_div(_SMALL // 2, rows * columns), teams=block, small=True)
    runs = ceil_div(columns, run)
    lanes = min(1 << (runs - 1).bit_length(), _WARP)
    band, strip = (min(rows, _GPU_BAND), lanes * run) if _has_columns(variant) else (1, _STRIP)
    each = band * ceil_div(min(runs, strip // run), lanes)
    return Cut(band, strip, max(_LEAST_RUNS // each, 1), lanes, block // lanes)


def _has_columns(variant: Variant) -> bool:
    return any(each.per == "column" for each in variant.rule.factored)


@lru_cache(maxsize=4096)
def _cut_matrices(
    variant: Variant, shape: tuple[int, ...], height: int | None, unit: int, on_gpu: bool
) -> tuple[Matrices, tuple[int, int], int]:
    """Return a parameter's row of the table, the blocks that finish its sums, and its bytes of scratch memory."""
    count, rows, columns = stack_of(variant.rule, shape)
    height = rows if height is None else height
    extents = len(shape), count, rows, columns, -1, rows, columns
    if not (variant.factored and count * height * columns and rows):
        return Matrices(*extents), (0, 0), 0
    kept = [each for each in variant.rule.factored if each.is_kept(shape)]
    has_rows, has_columns = (any(each.per == per for each in kept) for per in ("row", "column"))
    cutter, block = (_cut_for_gpu, unit) if on_gpu else (_cut_for_cpu, 1)
    band, strip, turns, lanes, teams, small = cutter(unit, variant, height, columns)
    bands, strips = ceil_div(height, band), ceil_div(columns, strip)
    parts = ceil_div(count * bands * strips, turns * teams)
    # How many sums are left to finish, and of how many terms each is.
    row_sums, column_sums = count * height * (has_rows and strips > 1), count * columns * (has_columns and bands > 1)
    means = count * (rows > 1 and any(each.with_mean for each in kept))
    sizes = [1 if terms <= _WARP else _WARP if terms <= _WARP**2 else block for terms in (strips, bands, rows)]
    blocks = [ceil_div(sums * size, block) for sums, size in zip((row_sums, column_sums, means), sizes, strict=True)]
    places = 0, row_sums * strips, row_sums * strips + column_sums * bands
    cut = height, has_rows, has_columns, band, strip, bands, strips, turns, lanes, small, parts
    row = Matrices._make((*extents, *cut, 0, *places, *sizes, blocks[0]))
    finishing = (0, 0) if small else (blocks[0] + blocks[1], blocks[2])
    return row, finishing, (places[2] + means) * named(variant.real).itemsize
