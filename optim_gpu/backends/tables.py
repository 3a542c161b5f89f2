"""Packs the rows of kernels/tables.cuh, for the CUDA and the native backend."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..arrays.descriptors import Array, Descriptors, address_of, packed
from ..arrays.layouts import real_size
from ..options.checks import NUMBER_TYPES
from ..plan.planner import Plan, Slot, Variant
from ..plan.settings import StepValues
from .base import Bookkeeping

#: Header, as far as the host writes it, then zeros.
HEADER = struct.Struct("8q 4q 2q2dq 40x")
_VALUES = struct.Struct("qd" * 3)


class Batch(NamedTuple):
    """One variant's tables."""

    slots: Array
    axes: Array
    chunks: Array  #: how many each slot has
    parts: Array


def sparse_params(plan: Plan) -> list[int]:
    """The parameters that have a row among the selections, in that order."""
    return [slot.param for variant, slots in plan.batches.items() if variant.addressing == "rows" for slot in slots]


def batch(variant: Variant, slots: Sequence[Slot], sparse: list[int], chunk: int, part: int) -> Batch:
    columns = [(s.param, s.group, s.walk.size, len(s.walk.axes), s.identity, s.first_index) for s in slots]
    params, groups, sizes, ranks, identities, first_indices = np.array(columns, np.int64).T
    # Even an empty array has a part, since the measure pass ends when every array has reported.
    chunks, parts = -(-sizes // chunk), np.maximum(-(-sizes // part), 1)
    selections = np.arange(len(slots)) + (sparse.index(slots[0].param) if variant.addressing == "rows" else 0)
    lr_mults = np.array([s.lr_mult for s in slots], np.float64).view(np.int64)
    rows = [params, groups, sizes, _starts(chunks), _starts(parts), parts, _starts(ranks), ranks, selections]
    rows += lr_mults, identities, first_indices
    return Batch(np.stack(rows, 1), np.array([axis for s in slots for axis in s.walk.axes], np.int64), chunks, parts)


def header(params: int, bookkeeping: Bookkeeping, places: Sequence[int] = (0, 0, 0, 0)) -> bytes:
    """`places` has the addresses of the selections, the squares, the arrivals and the trial's sums."""
    counts, skip_nonfinite, grad_norm, skipped, scaling, found_inf, combine, count_places = bookkeeping
    scaler = (_address(scaling.scale), _address(scaling.streak), *scaling[2:]) if scaling else (0,) * 5
    guard = (skip_nonfinite, _address(found_inf), _address(grad_norm), _address(skipped), *scaler)
    return HEADER.pack(params, _address(counts), _address(count_places), *places, combine is not None, *guard)


def group_row(group: StepValues) -> bytes:
    settings, lr, scale, step = group
    if type(lr) is float and type(scale) is float and type(step) is int:
        return _VALUES.pack(0, lr, 0, scale, 0, step) + settings.numbers
    return b"".join(map(_number, (lr, scale, step))) + settings.numbers


def selection_rows(grads: Descriptors, params: list[int]) -> bytes:
    words: list[int] = []
    for param in params:
        rows, values = grads.selections.get(param), grads.layouts[param]
        words += (
            (real_size(values), rows.address, *rows.layout[1], rows.layout[2].itemsize) if rows and values else [0] * 4
        )
    return packed(words)


def _number(number: float | Array) -> bytes:
    """A host array is read now, and a GPU's when the step runs."""
    if isinstance(number, float | int | np.ndarray):
        return struct.pack("qd", 0, number.item() if isinstance(number, np.ndarray) else number)
    return struct.pack("qq", 1 + NUMBER_TYPES.index(number.dtype), number.data.ptr)


def _starts(lengths: Array) -> Array:
    return lengths.cumsum() - lengths


def _address(array: Array | None) -> int:
    return 0 if array is None else address_of(array)
