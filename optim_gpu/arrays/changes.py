"""The one answer to "are these the arrays of the last step?", which also says what changed."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from enum import IntEnum
from typing import Any

from . import scan
from .descriptors import HOST, Array, Descriptors, unpacked


class Change(IntEnum):
    """In the order of what its repair costs."""

    NOTHING = 0
    VALUES = 1  #: of options, which are written into a table
    ADDRESSES = 2  #: are checked for overlap, and written into a table
    PRESENCE = 3  #: an array has gone, or come back in the layout that it had. That is one more address
    LAYOUT = 4  #: or a dtype, a device or a switch: everything is checked and planned again


class Tracker:
    """Remembers where some arrays lie, without keeping them alive. Subclasses know a quick way to read one kind."""

    def __init__(self, first: Descriptors, layouts: Sequence[Any] | None = None) -> None:
        """`layouts` may have one for an absent array too, or stand for those of `Rows`."""
        self.layouts = first.layouts if layouts is None else layouts
        self._first, self._addresses = first.layouts, first.addresses
        self._last: Sequence[Any] = first.layouts

    def recognise(self, arrays: Sequence[Any]) -> Descriptors | None:
        """Describes them more quickly than `describe` can, if they are laid out like the first ones."""
        addresses = self._addresses_if_alike(owners := tuple(arrays))  # Another thread may edit the caller's list.
        return None if addresses is None else Descriptors(owners, self._first, addresses)

    def finds_unchanged(self, arrays: Sequence[Any]) -> bool:
        """A shortcut for `change(recognise(arrays))` where only the first arrays were ever accepted."""
        return (found := self._addresses_if_alike(arrays)) is self._addresses or found == self._addresses

    def _addresses_if_alike(self, arrays: Sequence[Any]) -> list[int] | None:
        return None

    def change(self, now: Descriptors | None, layouts: Sequence[Any] | None = None) -> Change:
        """Since the last that were accepted. None stands for arrays that were not recognised."""
        if now is None:
            return Change.LAYOUT
        layouts = now.layouts if layouts is None else layouts
        if layouts is not self._last and layouts != self._last:
            unknown = any(new and new != old for new, old in zip(layouts, self.layouts, strict=True))
            return Change.LAYOUT if unknown else Change.PRESENCE
        same = now.addresses is self._addresses or now.addresses == self._addresses
        return Change.NOTHING if same and not now.selections else Change.ADDRESSES

    def accept(self, now: Descriptors, layouts: Sequence[Any]) -> None:
        self._last, self._addresses = layouts, now.addresses


def tracker_of(first: Descriptors, device: int, layouts: Sequence[Any] | None = None) -> Tracker:
    if first.selections or not (device == HOST or all(first.layouts)):
        return Tracker(first, layouts)
    return (_NumpyTracker if device == HOST else _CupyTracker)(first, layouts)


class _NumpyTracker(Tracker):
    def __init__(self, first: Descriptors, layouts: Sequence[Any] | None) -> None:
        super().__init__(first, layouts)
        self._scanned, self._found = scan.scan(tuple(first.owners)), first.addresses
        self._shapes = self._scanned[8 * len(first.owners) :]

    def _addresses_if_alike(self, arrays: Sequence[Array]) -> list[int] | None:
        """Unchanged addresses come back as the same list, which spares their comparison."""
        scanned = scan.scan(tuple(arrays))
        if not scanned or len(scanned) != len(self._scanned) or not scanned.endswith(self._shapes):
            return None
        if scanned != self._scanned:
            self._scanned, self._found = scanned, unpacked(scanned, len(arrays))
        return self._found


class _CupyTracker(Tracker):
    def __init__(self, first: Descriptors, layouts: Sequence[Any] | None) -> None:
        super().__init__(first, layouts)
        # CuPy's flag is much quicker to read than its strides.
        self._expected = [
            (a.shape, None if a._c_contiguous else a.strides, a.dtype, a.data.device_id) for a in first.owners
        ]

    def _addresses_if_alike(self, arrays: Sequence[Array]) -> list[int] | None:
        addresses, ndarray = [], sys.modules["cupy"].ndarray
        for array, (shape, strides, dtype, device) in zip(arrays, self._expected, strict=True):
            if type(array) is not ndarray or array.shape != shape or array.dtype is not dtype:
                return None
            memory = array.data
            if memory.device_id != device or not (array.strides == strides if strides else array._c_contiguous):
                return None
            addresses.append(memory.ptr)
        return addresses
