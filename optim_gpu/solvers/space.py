"""Treats a collection of arrays as one vector of real numbers, and checks their gradients and bounds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from ..arrays.descriptors import Array, Descriptors, describe
from ..arrays.dtypes import real_type
from ..arrays.layouts import HOST, Layout, is_aligned, real_size
from ..backends import for_copies
from ..engine.per_parameter import ByKey, PerParameter
from ..frontend.keys import Grads, Keys
from ..options import Key
from ..options.checks import check_pair_of_bounds
from ..plan.checks import check_array, check_disjoint, check_match, reaches

_PADDING = 16  #: elements. Each array's part of a vector is whole words of any processor.
_SIDES = {"low": np.inf, "high": -np.inf}  #: and the way inwards from each


class Bounds(NamedTuple):
    """Bounds on the host, rounded inwards to each parameter's dtype."""

    limits: Array  #: two numbers for each parameter
    sides: list[Array | None]  #: a whole vector in their place, for a side on which any parameter has an array


class Space(Keys):
    """The weights, with a place for each in the solver's vectors.

    Kernels take arrays in C order and of the widest precision. Any other array passes through a buffer of that kind.
    """

    def __init__(self, named: Sequence[tuple[Key, Array]]) -> None:
        super().__init__()
        self.add_keys([key for key, _ in named])
        if len({*self.keys}) != len(named) or not named:
            raise ValueError("params: expected at least one array, and each name once")
        self.weights = describe([array for _, array in named], self._label, lambda _: True)
        self.layouts = self._checked_layouts(self.weights)
        self.device = self.layouts[0].device
        for at, layout in enumerate(self.layouts):
            check_array(layout, self.device, True, self._label, at)
            if layout.dtype.itemsize == 2:
                raise TypeError(f"{self._label(at)}: expected 32 or 64 bits for a line search, found {layout.dtype}")
        check_disjoint(self.weights, reaches(self.layouts), [True] * len(named), self._label)
        self.memory = for_copies(self.device)
        reals = sorted(real_type(layout.dtype) for layout in self.layouts)
        self.narrowest, self.real = np.finfo(reals[0]), reals[-1]
        self.length, self.parts = 0, {}  # of a vector, and each parameter's slice of it
        for key, size in zip(self.keys, map(real_size, self.layouts), strict=True):
            self.parts[key] = slice(self.length, self.length + size)
            self.length += size + -size % _PADDING
        self._buffers: dict[int, Array] = {}
        self._accepted: object = None

    def _label(self, at: int) -> str:
        """Name an array. The gradients are counted after the weights."""
        return f"{'gradient of ' * (at >= len(self.keys))}parameter {self.keys[at % len(self.keys)]!r}"

    def _checked_layouts(self, arrays: Descriptors) -> list[Layout]:
        for at, (layout, address) in enumerate(zip(arrays.layouts, arrays.addresses, strict=True)):
            if layout is None:
                raise TypeError(f"{self._label(at)}: expected an array, since all are solved for together; found None")
            if layout.device != HOST and not is_aligned(address, layout.strides, layout.dtype.itemsize):
                raise ValueError(f"{self._label(at)}: expected an array that is aligned to its dtype")
        return [*filter(None, arrays.layouts)]

    def checked(self, grads: Grads | None, written: bool = False) -> list[Array]:
        """Return the weights and then any gradients. Raise if those do not fit, or the weights have been reshaped."""
        count, given = len(self.keys), [] if grads is None else self.in_order(grads)
        arrays = describe([*self.weights.owners, *given], self._label, lambda at: written or at < count)
        seen = arrays.layouts, list(arrays.addresses)
        if seen != self._accepted:
            for at, layout in enumerate(self._checked_layouts(arrays)):
                lead = self.layouts[at % count]
                check_array(layout, self.device, False, self._label, at)
                check_match(layout, lead, self._label, at)
                if at < count and layout != lead:
                    raise ValueError(f"{self._label(at)}: expected it to keep its dtype and strides")
            check_disjoint(arrays, reaches(arrays.layouts), [True] * count + [False] * len(given), self._label)
            self._accepted = seen
        return list(arrays.owners)

    def staged(self, arrays: Sequence[Array]) -> list[Array]:
        """Return the result of `checked`, with a copy in place of each array that kernels cannot take."""
        staged = list(arrays)
        for at, array in enumerate(arrays):
            is_plain = array.flags.c_contiguous and (self.device != HOST or array.flags.aligned)
            if not is_plain or real_type(array.dtype) != self.real:
                if at not in self._buffers:
                    dtype = np.result_type(self.real, np.complex64) if array.dtype.kind == "c" else self.real
                    self._buffers[at] = self.memory.new(array.shape, dtype.name)
                staged[at] = self._buffers[at]
                self.memory.copy(staged[at], array)
        return staged

    def write_back(self, staged: Sequence[Array]) -> None:
        for weights, copy in zip(self.weights.owners, staged, strict=False):
            if copy is not weights:
                self.memory.copy(weights, copy)

    def tiles(self, length: int) -> Array:
        """Cut the arrays into rows of Tile in kernels/lbfgs/job.cuh."""
        rows = []
        for at, part in enumerate(self.parts.values()):
            start = np.arange(part.start, part.stop, length, dtype=np.int64)
            rows.append([np.full_like(start, at), start - part.start, np.minimum(part.stop - start, length), start])
        return np.ascontiguousarray(np.hstack(rows).T)

    def read_bounds(self, groups: Sequence[Mapping[str, Any]], shared: Any) -> Bounds:
        """Check and copy the bounds of groups, which have `"keys"` and `"bounds"`. Any may have the `shared` ones."""
        tables = [self._checked_bounds(group["bounds"], group["keys"], shared) for group in groups]
        by_key = {key: pair for table in tables for key, pair in table.limits.items()}
        arrays = {place: array for table in tables for place, (_, array) in table.arrays.items()}
        limits = np.array([by_key.get(key, (-np.inf, np.inf)) for key in self.keys])
        vectors = [np.zeros(self.length, self.real) if any(side == x for x, _ in arrays) else None for side in _SIDES]
        for at, (key, layout) in enumerate(zip(self.keys, self.layouts, strict=True)):
            ends = list(limits[at])
            for side, (name, inwards) in enumerate(_SIDES.items()):
                if (name, key) in arrays:
                    ends[side] = _rounded(self.memory.download(arrays[name, key].copy()), layout, inwards)
                if (vector := vectors[side]) is not None:
                    vector[self.parts[key]] = ends[side]
            if np.any(ends[0] > ends[1]):
                raise ValueError(f"bounds of {self._label(at)}: expected a {layout.dtype} between them in each element")
        return Bounds(limits, vectors)

    def _checked_bounds(self, bounds: Any, keys: Sequence[Key], shared: Any) -> ByKey:
        found = PerParameter.among({"bounds": bounds})
        found = found or PerParameter.among({"bounds": check_pair_of_bounds("bounds", bounds)})
        layouts = dict(zip(self.keys, self.layouts, strict=True))
        for option, key in product(found, keys):
            own = [part.get(key) if isinstance(part, Mapping) else part for part in option.parts]
            if layouts[key].dtype.kind == "c" and any(bound is not None for bound in own):
                raise TypeError(f"bounds: expected them only for real parameters, but {key!r} is complex")
        known, whose = (self.keys, "this optimizer") if bounds is shared else (keys, "this group")
        return ByKey.of([each.checked(known, whose) for each in found], {key: layouts[key] for key in keys}, False)


@np.errstate(all="ignore")
def _rounded(bound: Array, param: Layout, inwards: float) -> Array:
    """Return a bound for each element, as the nearest number of the parameter's dtype on its inner side."""
    near = np.broadcast_to(bound.astype(param.dtype), param.shape)
    return np.where((near - bound) * inwards < 0, np.nextafter(near, inwards), near).ravel()
