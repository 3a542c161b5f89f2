"""16-bit floats that are rounded stochastically, as in kernels/formats/stochastic.cuh."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..arrays.dtypes import Chunk, DType
from .plain import Format

SIZE, INFINITY, QUIET = map(np.uint32, (0x7FFFFFFF, 0x7F800000, 0x400000))


@dataclass(frozen=True)
class Stochastic(Format):
    noisy: bool = True
    struct = "Stochastic"

    def encode(self, values: Chunk, noise: Chunk, dtype: DType) -> tuple[Chunk, None]:
        return rounded(values, noise, lost_bits(dtype)).astype(dtype), None


def lost_bits(dtype: DType) -> int:
    """How many of a float32's bits it lacks."""
    return 13 if dtype == np.float16 else 16


def rounded(x: Chunk, noise: Chunk, lost: int) -> Chunk:
    size, is_half = abs(x), lost == 13
    # Lifted into the lowest binade, float16's subnormals keep their spacing.
    lift = (size < 2.0**-14) * np.float32(2.0**-14 if is_half else 0)
    bits = ((size + lift).view(np.uint32) + (noise >> 32 - lost)) >> lost << lost
    size = np.minimum(bits, 0x477FE000 if is_half else 0x7F7F0000).view(np.float32) - lift
    return np.where(np.isfinite(x), np.copysign(size, x), x)
