"""Device tables that are updated in stream order, without the host waiting."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Hashable, Mapping
from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

from ...arrays.descriptors import Array
from .kernels import WRITTEN_WORDS, write_kernel

_WORDS = np.dtype([("word", np.int64, WRITTEN_WORDS)])
_in_use: deque[tuple[Any, object]] = deque()
_in_use_lock = threading.Lock()


class Tables:
    """int64 tables in one allocation that never moves, so that one upload carries every change."""

    def __init__(self, lengths: Mapping[Hashable, int]) -> None:
        self._places: dict[Hashable, slice] = {}
        end = 0
        for key, length in lengths.items():
            self._places[key] = slice(end, end + length)
            end += length + length % 2  # keeps each aligned to 16 bytes
        self._host = np.zeros(end, np.int64)
        self._device = cupy.empty(end, np.int64)
        self._home = cupy.cuda.get_current_stream().ptr
        self._low, self._high = end, 0

    def view(self, table: Hashable) -> Array:
        return self._device[self._places[table]]

    def address(self, table: Hashable) -> int:
        return int(self._device.data.ptr + 8 * self._places[table].start)

    def write(self, table: Hashable, words: bytes | bytearray | NDArray[np.int64], offset: int = 0) -> None:
        """Stage words for the next `upload`. It also sends whatever lies between the staged runs."""
        flat = words.ravel() if isinstance(words, np.ndarray) else np.frombuffer(words, np.int64)
        start = self._places[table].start + offset
        self._host[start : start + flat.size] = flat
        self._low, self._high = min(self._low, start), max(self._high, start + flat.size)

    def upload(self, stream: Any) -> None:
        if self._low < self._high:
            changed = self._host[self._low : self._high]
            pinned = cupy.cuda.alloc_pinned_memory(changed.nbytes)
            np.frombuffer(pinned, np.int64, changed.size)[:] = changed
            (self._device.data + 8 * self._low).copy_from_host_async(pinned.ptr, changed.nbytes, stream)
            _keep_until_done(stream, pinned)
            self._low, self._high = len(self._host), 0

    def record(self) -> None:
        """In place of `upload`, during a capture. Each replay then writes the staged words again."""
        for start in range(self._low, self._high, WRITTEN_WORDS):
            changed, words = self._host[start : self._high][:WRITTEN_WORDS], np.zeros(1, _WORDS)
            words["word"][0, : len(changed)] = changed
            write_kernel()((1,), (WRITTEN_WORDS,), (self._device[start:], np.int32(len(changed)), words))
        self._low, self._high = len(self._host), 0

    def used_on(self, stream: Any, beside: object) -> None:
        """A pool orders the reuse of freed memory only on the stream that allocated it, so other streams hold on."""
        if stream.ptr != self._home and not (stream.ptr and stream.is_capturing()):
            _keep_until_done(stream, (self._device, beside))


def _keep_until_done(stream: Any, memory: object) -> None:
    done = cupy.cuda.Event(disable_timing=True)
    done.record(stream)
    with _in_use_lock:
        while _in_use and _in_use[0][0].done:
            _in_use.popleft()
        _in_use.append((done, memory))
