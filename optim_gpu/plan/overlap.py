"""Refuses written arrays that share memory with themselves or with any other array of the step.

Byte intervals settle almost every case. Where they meet, NumPy's exact test runs on stand-ins that
have the same addresses and are never read, so GPU arrays cost no launch and no wait.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..arrays.descriptors import ABSENT, Descriptors, Label, Layout, host_view, packed
from ..arrays.layouts import reach

#: The first byte, one past the last, and the array's position.
Interval: TypeAlias = tuple[int, int, int]

_MAX_WORK = 10**7  # The exact test is NP-complete. Only contrived strides get this far.


def reaches(layouts: Sequence[Layout | None]) -> list[Interval]:
    """Each array's interval, counted from its own address. Empty and absent arrays have none."""
    return [(*span, position) for position, layout in enumerate(layouts) if layout and (span := reach(layout))[1]]


def check_disjoint(arrays: Descriptors, spans: Sequence[Interval], written: Sequence[bool], label: Label) -> None:
    """Raise if a written array shares a byte with another. `spans` is `reaches(arrays.layouts)`."""
    if arrays.selections:
        arrays, spans, written, label = _with_indices(arrays, spans, written, label)
    addresses, intervals = arrays.addresses, []
    for low, high, at in spans:
        intervals.append((addresses[at] + low, addresses[at] + high, at))
    intervals.sort()
    reached = 0
    for start, end, _ in intervals:
        if start < reached:
            return _check_exactly(intervals, arrays, written, label)
        reached = end


def _check_exactly(intervals: list[Interval], arrays: Descriptors, written: Sequence[bool], label: Label) -> None:
    for cluster in _clusters(intervals):
        if any(written[at] for _, _, at in cluster):
            for part in _clusters(_folded(cluster, arrays)):
                _check_pairs([at for _, _, at in part], arrays, written, label)


def _with_indices(
    arrays: Descriptors, spans: Sequence[Interval], written: Sequence[bool], label: Label
) -> tuple[Descriptors, Sequence[Interval], Sequence[bool], Label]:
    """The indices of sparse gradients are read too."""
    count, owners, indices = len(arrays.layouts), list(arrays.selections), arrays.indices()
    return (
        arrays.followed_by(indices)._replace(selections={}),
        [*spans, *((low, high, count + at) for low, high, at in reaches(indices.layouts))],
        [*written, *[False] * len(owners)],
        lambda at: label(at) if at < count else f"indices of {label(owners[at - count])}",
    )


@lru_cache(maxsize=4096)
def overlaps_itself(layout: Layout) -> bool:
    view = host_view(1 << 60, *layout[:3])
    if view.size == 0 or view.flags.c_contiguous or view.flags.f_contiguous:
        return False
    # If two elements collide, so do two whose indices are 0 up to the first axis where they differ.
    for axis in range(view.ndim):
        rest = view[(0,) * axis]
        if _share(rest[:1], rest[1:]):
            return True
    return False


class OverlapIndex:
    """Clears new gradients of overlap in a few NumPy calls, while their layouts stay the same."""

    def __init__(self, targets: Descriptors, grads: Sequence[Layout | None], written: bool) -> None:
        fixed = np.array(reaches(targets.layouts), np.int64).reshape(-1, 3)
        fixed = fixed[:, :2] + np.array(targets.addresses, np.int64)[fixed[:, 2:]]
        fixed = fixed[np.argsort(fixed[:, 0])]
        self._starts = np.ascontiguousarray(fixed[:, 0])
        self._furthest = np.maximum.accumulate(np.append(0, fixed[:, 1]))  # of the first i targets
        self._low, self._high = np.array([reach(each) if each else (0, 0) for each in grads], np.int64).T.copy()
        self._written = written

    def clears(self, grads: Descriptors) -> bool:
        """True if nothing overlaps. False only means that `check_disjoint` has to decide."""
        return self._clears_few(grads) if len(grads.layouts) <= 4 else self._clears_many(grads)

    def _clears_few(self, grads: Descriptors) -> bool:
        """Each NumPy call would cost more than an array does here."""
        arrays = grads.followed_by(grads.indices()) if grads.selections else grads
        at, reached = arrays.addresses, 0
        for start, end in sorted([(at[i] + low, at[i] + high) for low, high, i in reaches(arrays.layouts)]):
            if self._furthest[bisect_left(self._starts, end)] > start or (self._written and start < reached):
                return False
            reached = end
        return True

    def _clears_many(self, grads: Descriptors) -> bool:
        at = np.frombuffer(packed(grads.addresses), np.int64)
        starts, ends = at + self._low, at + self._high
        if grads.selections:  # Their rows differ in number from step to step.
            values = [(grads.layouts[i], grads.addresses[i]) for i in grads.selections]
            parts = [*values, *((each.layout, each.address) for each in grads.selections.values())]
            more = np.array([(address, *reach(layout)) for layout, address in parts if layout], np.int64)
            at = np.append(at, more[:, 0])
            at[list(grads.selections)] = ABSENT
            starts, ends = np.append(starts, more[:, 0] + more[:, 1]), np.append(ends, more[:, 0] + more[:, 2])
        if (self._furthest[self._starts.searchsorted(ends)] > starts)[at != ABSENT].any():
            return False
        if self._written:
            present = (at != ABSENT) & (starts < ends)
            return not (np.sort(starts[present])[1:] < np.sort(ends[present])[:-1]).any()
        return True


def _clusters(intervals: list[Interval]) -> Iterator[list[Interval]]:
    """The runs of two or more sorted intervals that are chained by overlaps."""
    cluster: list[Interval] = []
    end = 0
    for interval in intervals:
        if interval[0] >= end:
            if len(cluster) > 1:
                yield cluster
            cluster = []
        cluster.append(interval)
        end = max(end, interval[1])
    if len(cluster) > 1:
        yield cluster


def _folded(cluster: list[Interval], arrays: Descriptors) -> list[Interval]:
    """The intervals modulo the common outer stride, which parts a matrix's columns without pairing them."""
    layouts = {at: layout for _, _, at in cluster if (layout := arrays.layouts[at])}
    outer = [max((abs(s) for n, s in zip(*each[:2], strict=True) if n > 1), default=0) for each in layouts.values()]
    period = math.gcd(*outer)
    if period == 0:
        return cluster
    folded = []
    for at, (shape, strides, dtype, device) in layouts.items():
        low, high = reach((shape, tuple(s if s % period else 0 for s in strides), dtype, device))
        start = (arrays.addresses[at] + low - cluster[0][0]) % period
        if start + high - low > period:
            return cluster
        folded.append((start, start + high - low, at))
    return sorted(folded)


def _check_pairs(positions: list[int], arrays: Descriptors, written: Sequence[bool], label: Label) -> None:
    views = {at: host_view(arrays.addresses[at], *x[:3]) for at in sorted(positions) if (x := arrays.layouts[at])}
    for target in [at for at in views if written[at]]:
        view = views.pop(target)
        for other, other_view in views.items():
            if _share(view, other_view):
                raise ValueError(
                    f"{label(target)}: expected memory of its own, since it is written, but it overlaps {label(other)}"
                )


def _share(a: NDArray[Any], b: NDArray[Any]) -> bool:
    try:
        return np.shares_memory(a, b, max_work=_MAX_WORK)  # type: ignore[call-arg,arg-type,unused-ignore]
    except np.exceptions.TooHardError:
        return True
