"""16-bit weights with a remainder for what rounding lost, as in kernels/formats/compensated.cuh."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..arrays.descriptors import Array
from ..arrays.dtypes import Chunk, DType, named
from .plain import Format
from .stochastic import INFINITY, SIZE, lost_bits


@dataclass(frozen=True)
class Compensated(Format):
    struct = "Compensated"

    def decode(self, stored: Chunk, companion: Chunk) -> Chunk:
        wide, dropped = stored.astype(np.float32), _dropped_bits(stored.dtype, companion.dtype)
        offsets = (companion.astype(np.int32) << dropped) * _counts(wide)
        return np.asarray(wide.view(np.int32) + offsets).view(np.float32)

    def encode(self, values: Chunk, noise: Chunk, dtype: DType) -> tuple[Chunk, Chunk]:
        lost, remainder = lost_bits(dtype), np.dtype(self.companion)
        full: Chunk = values.view(np.uint32)
        half, dropped = 1 << lost - 1, _dropped_bits(dtype, remainder)
        if dropped:
            full = (full + (noise >> 32 - dropped)) >> dropped << dropped
        weights = np.where(np.isfinite(values), (full + half >> lost << lost).view(np.float32), values).astype(dtype)
        wide = weights.astype(np.float32)
        offsets = (full - wide.view(np.uint32)).view(np.int32).clip(-half, half - 1) >> dropped
        kept = _counts(wide) if dtype == np.float16 else ~np.isnan(wide)  # A bfloat16 keeps its lower bits as they are.
        return weights, (offsets * kept).astype(remainder)


def in_other_width(remainders: Array, weights: DType) -> Array:
    """An 8-bit remainder lacks the lowest bits of a 16-bit one."""
    dropped = _dropped_bits(weights, named("int8"))
    if remainders.dtype == np.int8:
        return np.asarray(remainders.astype(np.int16) << dropped)
    return np.asarray(remainders >> dropped).astype(np.int8)


def _counts(weights: Chunk) -> Chunk:
    """An offset to the bits of zero, inf or NaN would mean nothing."""
    return (weights.view(np.uint32) & SIZE) - 1 < INFINITY - 1


def _dropped_bits(dtype: DType, remainder: DType) -> int:
    """How many of the lowest lost bits a remainder has no room for."""
    return lost_bits(dtype) - 8 if remainder.itemsize == 1 else 0
