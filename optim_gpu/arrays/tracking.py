"""Tracks arrays from step to step, so that only those whose layout has changed are checked again."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Sequence
from itertools import compress, count
from operator import is_not
from typing import Any, TypeAlias

from . import scan
from .descriptors import ABSENT, Array, Descriptors, unpacked
from .layouts import HOST, Layout

#: The addresses and layouts of the arrays that were recognised, and the positions of the others that are not None.
Comparison: TypeAlias = tuple[Sequence[int], list[Layout | None], list[int]]


class Tracker:
    """Remembers the layout that each array of a list last had, without keeping it alive.

    Beside the layout it keeps a *mark*, by which a subclass can tell quickly that another array has the same. This
    class knows no marks.
    """

    def __init__(self, length: int) -> None:
        self._known: tuple[list[Any], list[Layout | None]] = [None] * length, [None] * length

    def describe(self, arrays: Sequence[Any], closely: Callable[[list[Any], list[int]], Descriptors]) -> Descriptors:
        """Describe the arrays. Those whose layouts are not known go to `closely`, with their positions."""
        given = tuple(arrays)  # Another thread may edit the caller's list.
        addresses, layouts, others = self._compare(given, *self._known)
        if not others:
            return Descriptors(given, layouts, addresses)
        found = closely([given[at] for at in others], others)
        owners, addresses, (marks, known) = list(given), list(addresses), map(list, self._known)
        # A mark says nothing of an array that is stepped in another form, such as a copy.
        as_given = [x if x is given[at] else None for at, x in zip(others, found.owners, strict=True)]
        taken = self._marks_of(tuple(as_given))
        for at, owner, layout, address, mark in zip(others, *found[:3], taken, strict=True):
            owners[at], layouts[at], addresses[at], marks[at], known[at] = owner, layout, address, mark, layout
        self._known = marks, known
        return Descriptors(owners, layouts, addresses, {others[n]: rows for n, rows in found.selections.items()})

    def _marks_of(self, arrays: tuple[Any, ...]) -> list[Any]:
        return [None] * len(arrays)

    def _compare(self, arrays: tuple[Any, ...], marks: list[Any], layouts: list[Layout | None]) -> Comparison:
        return [ABSENT] * len(arrays), [None] * len(arrays), [at for at, x in enumerate(arrays) if x is not None]


class _NumpyTracker(Tracker):
    def __init__(self, length: int, scans: scan.Scans) -> None:
        super().__init__(length)
        self._scans = scans

    def _marks_of(self, arrays: tuple[Any, ...]) -> list[Any]:
        return self._scans.marks(arrays)

    def _compare(self, arrays: tuple[Any, ...], marks: list[Any], layouts: list[Layout | None]) -> Comparison:
        addresses, present, others = self._scans.compare(arrays, marks, layouts)
        return unpacked(addresses), present, others


class _CupyTracker(Tracker):
    def _marks_of(self, arrays: tuple[Array, ...]) -> list[Any]:
        """Leave out the strides of a contiguous array, since CuPy's flag is much quicker to read."""
        ndarray = sys.modules["cupy"].ndarray
        return [
            (a.shape, None if a._c_contiguous else a.strides, a.dtype, a.data.device_id) if type(a) is ndarray else None
            for a in arrays
        ]

    def _compare(self, arrays: tuple[Array, ...], marks: list[Any], layouts: list[Layout | None]) -> Comparison:
        addresses: list[int] = []
        present, others, ndarray = layouts.copy(), [], sys.modules["cupy"].ndarray
        for array, mark in zip(arrays, marks, strict=True):
            if mark and type(array) is ndarray:
                (shape, strides, dtype, device), memory = mark, array.data
                alike = array.shape == shape and array.dtype is dtype and memory.device_id == device
                if alike and (array.strides == strides if strides else array._c_contiguous):
                    addresses.append(memory.ptr)
                    continue
            if array is not None:
                others.append(len(addresses))
            present[len(addresses)] = None
            addresses.append(ABSENT)
        return addresses, present, others


def tracker_for(length: int, device: int) -> Tracker:
    if device != HOST:
        return _CupyTracker(length)
    return _NumpyTracker(length, scan.compiled) if scan.compiled else Tracker(length)


def glance(arrays: tuple[Any, ...]) -> tuple[Any, Hashable]:
    """Return a few arrays' addresses, and one mark for all. Both are None unless each is a plain array or None."""
    if scan.compiled and (scanned := scan.compiled.scan(arrays)):
        return scanned
    marks: list[object] = []
    addresses, ndarray = [], getattr(sys.modules.get("cupy"), "ndarray", None)
    for array in arrays:
        if array is None:
            addresses.append(ABSENT)
            marks.append(None)
        elif type(array) is ndarray:
            addresses.append((memory := array.data).ptr)
            marks += array.shape, array._c_contiguous or array.strides, array.dtype, memory.device_id
        else:
            return None, None
    return addresses, tuple(marks)


def differing(new: Sequence[Any], old: Sequence[Any]) -> list[int]:
    """Return the positions at which `new` is not None and differs from `old`."""
    if new == old:
        return []
    return [at for at in compress(count(), map(is_not, new, old)) if new[at] is not None and new[at] != old[at]]
