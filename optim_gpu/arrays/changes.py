"""Describes gradients that are laid out like the last ones, more quickly than `describe` can."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import TypeAlias

from . import scan
from .descriptors import HOST, Array, Descriptors, unpacked

#: Gives None for arrays that it does not recognise.
Recogniser: TypeAlias = Callable[[Sequence[Array]], Descriptors | None]


def recogniser(earlier: Descriptors, device: int) -> Recogniser | None:
    if earlier.selections:
        return None
    if device == HOST:
        return _OnHost(earlier)
    return _OnGpu(earlier) if all(earlier.layouts) else None


class _OnHost:
    """Unchanged addresses come back as the same list, which spares later steps their comparisons."""

    def __init__(self, earlier: Descriptors) -> None:
        self._layouts, self._addresses = earlier.layouts, earlier.addresses
        self._scanned = scan.scan(tuple(earlier.owners))
        self._shapes = self._scanned[8 * len(earlier.owners) :]

    def __call__(self, arrays: Sequence[Array]) -> Descriptors | None:
        scanned = scan.scan(owners := tuple(arrays))
        if not scanned or len(scanned) != len(self._scanned) or not scanned.endswith(self._shapes):
            return None
        if scanned != self._scanned:
            self._scanned, self._addresses = scanned, unpacked(scanned, len(owners))
        return Descriptors(owners, self._layouts, self._addresses)


class _OnGpu:
    def __init__(self, earlier: Descriptors) -> None:
        self._layouts = earlier.layouts
        # CuPy's flag is much quicker to read than its strides.
        self._expected = [
            (a.shape, None if a._c_contiguous else a.strides, a.dtype, a.data.device_id) for a in earlier.owners
        ]

    def __call__(self, arrays: Sequence[Array]) -> Descriptors | None:
        addresses, ndarray = [], sys.modules["cupy"].ndarray
        for array, (shape, strides, dtype, device) in zip(arrays, self._expected, strict=True):
            if type(array) is not ndarray or array.shape != shape or array.dtype is not dtype:
                return None
            memory = array.data
            if memory.device_id != device or not (array.strides == strides if strides else array._c_contiguous):
                return None
            addresses.append(memory.ptr)
        return Descriptors(arrays, self._layouts, addresses)
