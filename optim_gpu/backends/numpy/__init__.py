"""The NumPy backend: host memory, a program that runs a plan's passes, and the sums of repeated sparse rows."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from ...arrays.descriptors import Array, Descriptors
from ...arrays.layouts import Layout
from ...plan import Plan
from ...plan.passes import COMBINED_SUMS
from ...plan.settings import Values
from ..base import Backend, Bookkeeping, Pause, Program, in_every_part
from .chunks import CHUNK_BYTES
from .passes import Passes

_SUMS_PER_INDEX = 16  #: A table with up to so many sums for each index costs less than a sort.


class NumpyBackend(Backend):
    name = "numpy"

    def active(self, capturable: bool = False) -> AbstractContextManager[object]:
        # inf and NaN propagate silently, as on a GPU. A raised warning would leave half a step.
        return np.errstate(all="ignore")

    def allocate(self, layouts: Sequence[Layout], value: float, beside: Iterable[int] = ()) -> list[Array]:
        made = []
        for shape, strides, dtype, _ in layouts:
            # np.zeros leaves pages untouched, so sparse rows pay only for those that they reach.
            array = np.full(shape, in_every_part(value, dtype), dtype) if value else np.zeros(shape, dtype)
            if array.strides != strides:
                array = np.ndarray(shape, dtype, array.reshape(-1).view(np.uint8), strides=strides)
            made.append(array)
        return made

    def coalesce(self, indices: Array, values: Array, dtype: np.dtype[Any]) -> tuple[Array, Array, tuple[int, int]]:
        """Sum in float64 and in order. The result is sorted only if some index repeats."""
        low, high = int(indices.min()), int(indices.max())
        if low >= 0 and 0 < (high + 1) * values[0].size <= _SUMS_PER_INDEX * len(indices):
            indices, values = _in_table(indices, values, high + 1)
        else:
            indices, values = _by_sorting(indices, values)
        return indices, np.ascontiguousarray(values, dtype), (low, high)

    def program(self, plan: Plan, targets: Descriptors, bookkeeping: Bookkeeping) -> Program:
        return NumpyProgram(plan, targets, bookkeeping)


class NumpyProgram(Program):
    def __init__(self, plan: Plan, targets: Descriptors, bookkeeping: Bookkeeping) -> None:
        self._plan, self._targets, self._bookkeeping = plan, targets, bookkeeping

    def start(self, grads: Descriptors, values: Values) -> Iterator[Pause]:
        passes = Passes(self._plan, self._targets, self._bookkeeping, grads, values)
        for each in self._plan.passes:
            if kind := COMBINED_SUMS.get(each):
                yield kind, passes.sums[kind]
            else:
                getattr(passes, each)()


def _in_table(indices: Array, values: Array, height: int) -> tuple[Array, Array]:
    """Sum into a table that has a row for every index below `height`."""
    reached = np.zeros(height, bool)
    reached[indices] = True
    (distinct,) = reached.nonzero()
    if len(distinct) == len(indices):
        return indices, values
    wide = np.result_type(values, np.float64)
    # Unlike +0, this leaves every number that is added to it as it is.
    sums = np.full((height, *values.shape[1:]), in_every_part(-0.0, wide), wide)
    for part in _parts(len(indices), values):
        _add_at(sums, indices[part], values[part])
    return distinct.astype(indices.dtype), sums[distinct]


def _by_sorting(indices: Array, values: Array) -> tuple[Array, Array]:
    ordered = np.sort(indices)  # ten times as quick as what follows
    if (ordered[1:] != ordered[:-1]).all():
        return indices, values
    distinct, firsts, places = np.unique(indices, return_index=True, return_inverse=True)
    sums = values[firsts].astype(np.result_type(values, np.float64), order="C")
    repeats = np.delete(np.arange(len(indices)), firsts)
    for part in _parts(len(repeats), values):
        _add_at(sums, places[repeats[part]], values[repeats[part]])
    return distinct, sums


def _parts(count: int, values: Array) -> list[slice]:
    """Cut `count` rows like those of `values` into chunks."""
    length = 1 + CHUNK_BYTES // (8 * values[0].size or 1)
    return [slice(at, at + length) for at in range(0, count, length)]


def _add_at(sums: Array, places: Array, values: Array) -> None:
    """Do what `np.add.at` does, in one dimension and one dtype, where it is quick."""
    if (width := sums[0].size) != 1:
        places = places[:, None].astype(np.intp) * width + np.arange(width)
    np.add.at(sums.reshape(-1), places.ravel(), values.astype(sums.dtype).ravel())
