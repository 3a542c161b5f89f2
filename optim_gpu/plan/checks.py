"""Checks that a step can take its arrays: their dtypes, shapes and devices, and that written ones overlap nothing.

Byte intervals settle almost every question of overlap. Where they meet, NumPy's exact test runs on stand-ins that
have the same addresses and are never read, so GPU arrays cost no launch and no wait.
"""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache, partial
from itertools import chain, combinations
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..arrays import scan
from ..arrays.descriptors import ABSENT, Array, Descriptors, Label, describe_one, host_view, packed
from ..arrays.dtypes import FLOATS, computed, is_float, real_type
from ..arrays.layouts import HOST, Layout, device_name, is_aligned, reach
from ..errors import ComplexError
from ..options.checks import holds_finite
from ..rule import Rule


def check_array(layout: Layout, device: int, written: bool, label: Label, at: int) -> None:
    """Check an array's dtype and device, and that a written one does not overlap itself."""
    shape, strides, dtype, found = layout
    if not is_float(dtype):
        order = "" if dtype.isnative else " in non-native byte order"
        raise TypeError(f"{label(at)}: expected {', '.join(FLOATS[:-1])} or {FLOATS[-1]}, found {dtype.name}{order}")
    if found != device:
        raise ValueError(f"{label(at)}: expected an array on {device_name(device)}, found one on {device_name(found)}")
    if written and overlaps_itself(layout):
        raise ValueError(
            f"{label(at)}: expected each element to have its own memory, since it is written, "
            f"but shape {shape} with strides {strides} overlaps itself"
        )


def check_real(rule: Rule, layout: Layout, name: str) -> None:
    """Refuse a complex parameter for a rule that takes matrices."""
    if rule.takes_matrices and layout.dtype.kind == "c":
        raise ComplexError(f"{name}: expected a real dtype, since {rule.name} does not support complex parameters")


def check_rates_by_element(rule: Rule) -> None:
    """Refuse an array as `lr_mult` for a rule that returns no step for it to multiply."""
    if rule.sets_weights:
        raise ValueError(f"lr_mult: expected numbers, since {rule.name} sets the weights itself; found an array")


def check_match(layout: Layout, lead: Layout, label: Label, at: int) -> None:
    """Check an array against the parameter that it belongs to."""
    if layout.shape != lead.shape:
        raise ValueError(f"{label(at)}: expected shape {lead.shape}, found {layout.shape}")
    if (layout.dtype.kind == "c") != (lead.dtype.kind == "c"):
        kind = "complex" if lead.dtype.kind == "c" else "real"
        raise TypeError(f"{label(at)}: expected a {kind} dtype to go with {lead.dtype}, found {layout.dtype}")


def check_state_dtype(state_dtype: str, params: Sequence[Layout | None], label: Label, first: int = 0) -> None:
    for dtype, at in {layout.dtype: at for at, layout in enumerate(params, first) if layout}.items():
        if computed(dtype) != np.float32:
            raise TypeError(f"state_dtype: expected None beside {label(at)}, which is {dtype}; found {state_dtype!r}")


def check_bounds(
    bounds: Any, params: Sequence[Layout | None], label: Label, first: int = 0, modulus: bool = False
) -> None:
    """Check that bounds leave each parameter a value to take."""
    for dtype, at in {layout.dtype: at for at, layout in enumerate(params, first) if layout}.items():
        if dtype.kind == "c" and not modulus:
            advice = "Some rules, such as SGD and Adam, bound its modulus under complex_mode='modulus'"
            raise TypeError(f"bounds: expected real parameters, but {label(at)} is {dtype}. {advice}")
        if not holds_finite(bounds, real_type(dtype).name) or (dtype.kind == "c" and (bounds[1] or 0) < 0):
            raise ValueError(f"bounds: expected them to hold a finite {dtype}, for {label(at)}; found {bounds}")


def check_spread(array: Array, param: Any, name: str) -> None:
    """Check the layout of an array that has a learning rate or a bound for each of a parameter's elements."""
    _, layout, address = describe_one(array, name)
    shape, strides, dtype, device = layout
    if dtype.kind == "c" or not is_float(dtype):
        raise TypeError(f"{name}: expected a real dtype, such as float32; found {dtype}")
    check_array(layout, param.device, False, [name].__getitem__, 0)
    if len(shape) > len(param.shape) or any(
        n not in (1, m) for n, m in zip(shape[::-1], param.shape[::-1], strict=False)
    ):
        raise ValueError(f"{name}: expected a shape that broadcasts to {param.shape}, found {shape}")
    if device != HOST and not is_aligned(address, strides, dtype.itemsize):  # CuPy's own kernels check its values.
        raise ValueError(f"{name}: expected an array that is aligned to its dtype, found a misaligned one")


def check_spread_values(name: str, parts: Sequence[Any], of_moduli: bool) -> None:
    """Check the values of an `lr_mult`, an `l1` or two bounds, of which at least one is an array. It synchronizes."""
    device = next(part.device for part in parts if getattr(part, "ndim", 0) or len(parts) == 1)
    with np.errstate(all="ignore") if device == "cpu" else device:
        if len(parts) == 1:
            expected, fits = "finite numbers >= 0", (parts[0] >= 0) & (parts[0] < math.inf)
        else:
            low, high = (side if x is None else x for x, side in zip(parts, (-math.inf, math.inf), strict=True))
            expected = f"{'0 <= high and ' if of_moduli else ''}low <= high in every element"
            expected += ", with a finite number between them"
            fits = (low <= high) & (low < math.inf) & (high >= 0 if of_moduli else high > -math.inf)
        if not fits.all():
            raise ValueError(f"{name}: expected {expected}; found {fits.size - int(fits.sum())} that are not")


#: The first byte, one past the last, and the array's position.
Interval: TypeAlias = tuple[int, int, int]
#: For each of some arrays, counted from its address: the first byte, and in a second row one past the last, or 0.
Spans: TypeAlias = NDArray[np.int64]

_MAX_WORK = 10**7  # The exact test is NP-complete. Only contrived strides get this far.


def reaches(layouts: Sequence[Layout | None]) -> list[Interval]:
    """Return each array's interval, counted from its own address. Empty and absent arrays have none."""
    every = (reach(layout) if layout else (0, 0) for layout in layouts)
    return [(low, high, position) for position, (low, high) in enumerate(every) if high]


def check_disjoint(arrays: Descriptors, spans: Sequence[Interval], written: Sequence[bool], label: Label) -> None:
    """Raise if a written array shares a byte with another. `spans` is `reaches(arrays.layouts)`."""
    if arrays.selections:
        arrays, spans, written, label = _with_indices(arrays, spans, written, label)
    addresses, reached = arrays.addresses, 0
    intervals = sorted([(addresses[at] + low, addresses[at] + high, at) for low, high, at in spans])
    for start, end, _ in intervals:
        if start < reached:
            break
        reached = end
    else:  # No two meet. This loop tells that more quickly than `_clusters`.
        return
    for cluster in _clusters(intervals):
        if any(written[at] for _, _, at in cluster):
            for part in _clusters(_folded(cluster, arrays)):
                _check_pairs([at for _, _, at in part], arrays, written, label)


def apartness(spans: Sequence[Interval], device: int) -> Callable[[Any], bool]:
    """Make a quick test that a few arrays do not overlap, given `glance`'s addresses. False may be a false alarm."""
    if device == HOST and scan.compiled:
        return partial(scan.compiled.apart, packed([word for span in spans for word in span]))
    pairs = [(a, b, low - end, high - start) for (low, high, a), (start, end, b) in combinations(spans, 2)]

    def are_apart(addresses: Sequence[int]) -> bool:
        for a, b, least, most in pairs:  # noqa: SIM110
            if least < addresses[b] - addresses[a] < most:
                return False
        return True

    return are_apart


def _with_indices(
    arrays: Descriptors, spans: Sequence[Interval], written: Sequence[bool], label: Label
) -> tuple[Descriptors, Sequence[Interval], Sequence[bool], Label]:
    """Add the indices and masks of sparse gradients to the arrays, since a step reads them too."""
    count, owners, indices = len(arrays.layouts), list(arrays.selections), arrays.indices()
    kinds = ["mask" if each.masks else "indices" for each in arrays.selections.values()]
    return (
        arrays.followed_by(indices)._replace(selections={}),
        [*spans, *((low, high, count + at) for low, high, at in reaches(indices.layouts))],
        [*written, *[False] * len(owners)],
        lambda at: label(at) if at < count else f"{kinds[at - count]} of {label(owners[at - count])}",
    )


@lru_cache(maxsize=4096)
def overlaps_itself(layout: Layout) -> bool:
    view = host_view(1 << 60, layout.shape, layout.strides, layout.dtype)
    if view.size == 0 or view.flags.c_contiguous or view.flags.f_contiguous:
        return False
    # If two elements collide, so do two whose indices are 0 up to the first axis where they differ.
    for axis in range(view.ndim):
        rest = view[(0,) * axis]
        if _share(rest[:1], rest[1:]):
            return True
    return False


def spans_of(layouts: Sequence[Layout | None]) -> Spans:
    ends = chain.from_iterable([reach(each) if each else (0, 0) for each in layouts])
    return np.fromiter(ends, np.int64, 2 * len(layouts)).reshape(-1, 2).T.copy()


class OverlapIndex:
    """A sorted index of the weights' and state's memory, which tests gradients for overlap in a few NumPy calls."""

    def __init__(self, spans: Spans, addresses: Sequence[int]) -> None:
        starts, ends = (spans + np.frombuffer(packed(addresses), np.int64))[:, spans[1] > 0]
        order = starts.argsort(kind="stable")
        self._starts = starts[order]
        self._furthest = np.maximum.accumulate(np.append(0, ends[order]))  # of the first i targets
        #: Whether they are known not to overlap each other. Interleaved ones take `check_disjoint` to tell.
        self.disjoint = not (self._starts < self._furthest[:-1]).any()

    @cached_property
    def _as_lists(self) -> tuple[list[int], list[int]]:
        return self._starts.tolist(), self._furthest.tolist()

    def clears(self, grads: Descriptors, spans: Spans, written: bool) -> bool:
        """True if no gradient overlaps. False only means that `check_disjoint` has to decide."""
        clears = self._clears_few if len(grads.layouts) <= 4 and not grads.selections else self._clears_many
        return clears(grads, spans, written)

    def _clears_few(self, grads: Descriptors, spans: Spans, written: bool) -> bool:
        """As `clears`, in plain Python, which is quicker than NumPy for a few arrays."""
        starts, furthest = self._as_lists
        seen: list[tuple[int, int]] = []
        for address, low, high in zip(grads.addresses, *spans.tolist(), strict=True):
            if address != ABSENT and high:
                start, end = address + low, address + high
                hits_target = furthest[bisect_left(starts, end)] > start
                if hits_target or (written and any(a < end and start < b for a, b in seen)):
                    return False
                seen.append((start, end))
        return True

    def _clears_many(self, grads: Descriptors, spans: Spans, written: bool) -> bool:
        at = np.frombuffer(packed(grads.addresses), np.int64)
        starts, ends = (spans + at).compress((at != ABSENT) & (spans[1] > 0), 1)
        if grads.selections:  # Their rows differ in number from step to step.
            sparse = grads.selections
            values = Descriptors((), [grads.layouts[i] for i in sparse], [grads.addresses[i] for i in sparse])
            more = np.array([*_intervals(values), *_intervals(grads.indices())], np.int64).reshape(-1, 2)
            starts, ends = np.append(starts, more[:, 0]), np.append(ends, more[:, 1])
        if (self._furthest[self._starts.searchsorted(ends)] > starts).any():
            return False
        return not written or not (np.sort(starts)[1:] < np.sort(ends)[:-1]).any()


class Occupied:
    """The bytes that some arrays occupy. More arrays can be added without testing all the others again."""

    def __init__(self, arrays: Descriptors) -> None:
        self._edges: list[int] = []  #: where each stretch begins and ends, in order
        for start, end in sorted(_intervals(arrays)):
            self._claim(start, end)

    def claims(self, arrays: Descriptors) -> bool:
        """Add arrays. True if each had its bytes to itself. False only means that `check_disjoint` has to decide."""
        return all([self._claim(start, end) for start, end in _intervals(arrays)])  # noqa: C419

    def _claim(self, start: int, end: int) -> bool:
        low, high = bisect_right(self._edges, start), bisect_left(self._edges, end)
        # An even position lies between stretches. An edge that falls inside one is left out.
        self._edges[low:high] = ([] if low % 2 else [start]) + ([] if high % 2 else [end])
        return low == high and low % 2 == 0


def _intervals(arrays: Descriptors) -> list[tuple[int, int]]:
    return [(arrays.addresses[at] + low, arrays.addresses[at] + high) for low, high, at in reaches(arrays.layouts)]


def _clusters(intervals: list[Interval]) -> Iterator[list[Interval]]:
    """Sort intervals, and yield the runs of two or more that are chained by overlaps."""
    ordered, first, reached = sorted(intervals), 0, 0
    for at, (start, end, _) in enumerate(ordered):
        if start >= reached:
            if at - first > 1:
                yield ordered[first:at]
            first = at
        if end > reached:
            reached = end
    if len(ordered) - first > 1:
        yield ordered[first:]


def _folded(cluster: list[Interval], arrays: Descriptors) -> list[Interval]:
    """Take the intervals modulo their common outer stride, which separates a matrix's columns without an exact test."""
    layouts = {at: layout for _, _, at in cluster if (layout := arrays.layouts[at])}
    strides_of = [[abs(s) for n, s in zip(x.shape, x.strides, strict=True) if n > 1] for x in layouts.values()]
    period = math.gcd(*(max(each, default=0) for each in strides_of))
    if period == 0:
        return cluster
    folded = []
    for at, (shape, strides, dtype, device) in layouts.items():
        low, high = reach(Layout(shape, tuple(s if s % period else 0 for s in strides), dtype, device))
        start = (arrays.addresses[at] + low - cluster[0][0]) % period
        if start + high - low > period:
            return cluster
        folded.append((start, start + high - low, at))
    return folded


def _check_pairs(positions: list[int], arrays: Descriptors, written: Sequence[bool], label: Label) -> None:
    layouts = {at: layout for at in sorted(positions) if (layout := arrays.layouts[at])}
    views = {at: host_view(arrays.addresses[at], x.shape, x.strides, x.dtype) for at, x in layouts.items()}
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
