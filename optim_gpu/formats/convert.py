"""Converts whole host arrays between the formats of state, a run at a time, so that temporaries stay small."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..arrays.descriptors import Array
from ..arrays.dtypes import PER_SCALE, DType, named
from .arithmetic import MIDDLE, decode, dropped_bits, encode, join

_RUN = 2048 * PER_SCALE


def _runs(size: int) -> Iterator[tuple[slice, slice]]:
    """Each run's elements, and its int8 scales."""
    return ((slice(at, at + _RUN), slice(at // PER_SCALE, (at + _RUN) // PER_SCALE)) for at in range(0, size, _RUN))


def encoded(values: Array) -> tuple[Array, Array]:
    """The nearest int8 codes, in the values' shape, and their scales."""
    flat = values.reshape(-1)
    codes, scales = np.empty(flat.size, np.int8), np.empty(-(-flat.size // PER_SCALE), np.uint16)
    for run, blocks in _runs(flat.size):
        codes[run], scales[blocks] = encode(np.ascontiguousarray(flat[run], np.float32), MIDDLE)
    return codes.reshape(values.shape), scales


def decoded(codes: Array, scales: Array) -> Array:
    flat, values = codes.reshape(-1), np.empty(codes.size, np.float32)
    for run, blocks in _runs(flat.size):
        values[run] = decode(flat[run], scales[blocks])
    return values.reshape(codes.shape)


def joined(weights: Array, remainders: Array) -> Array:
    """Compensated weights in float32."""
    flat, lost, values = weights.reshape(-1), remainders.reshape(-1), np.empty(weights.size, np.float32)
    for run, _ in _runs(flat.size):
        values[run] = join(flat[run], lost[run])
    return values.reshape(weights.shape)


def in_other_width(remainders: Array, weights: DType) -> Array:
    """An 8-bit remainder lacks the lowest bits of a 16-bit one."""
    dropped = dropped_bits(weights, named("int8"))
    if remainders.dtype == np.int8:
        return np.asarray(remainders.astype(np.int16) << dropped)
    return np.asarray(remainders >> dropped).astype(np.int8)
