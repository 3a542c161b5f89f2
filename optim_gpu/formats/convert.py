"""Converts whole host arrays between formats, a run at a time, so that temporaries stay small."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..arrays.descriptors import Array
from ..arrays.dtypes import PER_SCALE, DType, is_float
from .noise import MIDDLE
from .plain import Format

_RUN = 2048 * PER_SCALE


def companion_length(format: Format, size: int) -> int:
    return -(-size // PER_SCALE) if format.scaled else size


def _runs(format: Format, size: int) -> Iterator[tuple[slice, slice]]:
    """Each run's elements, and their place in the companion."""
    for start in range(0, size, _RUN):
        yield slice(start, start + _RUN), slice(companion_length(format, start), companion_length(format, start + _RUN))


def encoded(format: Format, values: Array, dtype: DType) -> tuple[Array, Array | None]:
    """What is stored for the nearest values, in their shape, and its 1-d companion."""
    if not format.companion and is_float(dtype):
        return values.astype(dtype), None
    flat, stored = values.reshape(-1), np.empty(values.size, dtype)
    companion = np.empty(companion_length(format, flat.size), format.companion) if format.companion else None
    for run, beside in _runs(format, flat.size):
        stored[run], more = format.encode(np.ascontiguousarray(flat[run], np.float32), MIDDLE, dtype)
        if companion is not None:
            companion[beside] = more
    return stored.reshape(values.shape), companion


def decoded(format: Format, stored: Array, companion: Array | None) -> Array:
    """As float32."""
    flat, values = stored.reshape(-1), np.empty(stored.size, np.float32)
    companion = None if companion is None else companion.reshape(-1)
    for run, beside in _runs(format, flat.size):
        values[run] = format.decode(flat[run], None if companion is None else companion[beside])
    return values.reshape(stored.shape)
