"""Packs the rows of kernels/tables.cuh, for the CUDA and the native backend."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..arrays.descriptors import Array, Descriptors, address_of, packed
from ..arrays.layouts import real_size
from ..plan.planner import Plan, Variant
from .base import Bookkeeping
from .matrices import Patches

#: Header, as far as the host writes it, then zeros.
HEADER = struct.Struct("12q 4q 2q2dq 40x")


class Batch(NamedTuple):
    """One variant's tables."""

    slots: Array
    axes: Array
    chunks: Array  #: how many each slot has
    parts: Array


def sparse_params(plan: Plan) -> list[int]:
    """The parameters that have a row among the selections, in that order."""
    sparse = [slots for variant, slots in plan.batches.items() if variant.addressing == "rows"]
    return [param for slots in sparse for param in slots[:, 0].tolist()]


def batch(plan: Plan, variant: Variant, sparse: list[int], chunk: int, part: int, patches: Patches) -> Batch:
    params, groups, identities, first_indices, _, sizes, ranks = plan.batches[variant].T
    # Even an empty array has a part, since the measure pass ends when every array has reported.
    chunks, parts = -(-sizes // chunk), np.maximum(-(-sizes // part), 1)
    if variant.margins:
        chunks = patches.parts(params)
        parts = np.maximum(parts, chunks) if chunk == part else parts  # A CPU has only parts, for all its passes.
    selections = np.arange(len(params)) + (sparse.index(params[0]) if variant.addressing == "rows" else 0)
    columns = [params, groups, sizes, _starts(chunks), _starts(parts), parts, _starts(ranks), ranks, selections]
    axes = [axis for param in params[ranks > 0].tolist() for axis in plan.axes[param]]
    return Batch(np.array([*columns, identities, first_indices]).T.copy(), np.array(axes, np.int64), chunks, parts)


def header(params: int, bookkeeping: Bookkeeping, places: Sequence[int]) -> bytes:
    """`places` has the tables' addresses: by key, selections, squares, arrivals, the rule's sums, matrices and work."""
    counts, skip_nonfinite, grad_norm, skipped, scaling, found_inf, combined, count_places, global_state, *_ = (
        bookkeeping
    )
    scaler = (_address(scaling.scale), _address(scaling.streak), *scaling[2:]) if scaling else (0,) * 5
    guard = (skip_nonfinite, _address(found_inf), _address(grad_norm), _address(skipped), *scaler)
    tables = _address(counts), _address(count_places), *places, _address(global_state)
    return HEADER.pack(params, *tables, combined, *guard)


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
