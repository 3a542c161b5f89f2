"""int8 state, as in kernels/formats/coded.cuh. docs/precision.md gives the code."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..arrays.dtypes import PER_SCALE, Chunk, DType
from .plain import Format
from .stochastic import INFINITY, QUIET, rounded


@dataclass(frozen=True)
class Coded(Format):
    struct = "Coded"

    def decode(self, stored: Chunk, companion: Chunk) -> Chunk:
        has_sign, coarseness, offset = _fields(companion, len(stored))
        bits, all_ones = stored.view(np.uint8).astype(np.int32), 0xFF >> has_sign
        number = bits & all_ones
        cases = [number == all_ones, number == all_ones - 1, number > 0]
        size = np.select(cases, [int(INFINITY | QUIET), int(INFINITY), number + offset << 16 + coarseness])
        return np.asarray((bits ^ number) << 24 | size.astype(np.int32)).view(np.float32)

    def encode(self, values: Chunk, noise: Chunk, dtype: DType) -> tuple[Chunk, Chunk]:
        """The noise's upper half rounds to bfloat16, and its lower half from there to a level."""
        bits = (rounded(values, noise, 16).view(np.uint32) >> 16).astype(np.int32)
        scales = _scales(bits)
        has_sign, coarseness, offset = _fields(scales, len(values))
        size, all_ones = bits & 0x7FFF, 0xFF >> has_sign
        level = np.minimum(size + ((noise & 0xFFFF) >> 16 - coarseness), 0x7F7F) >> coarseness
        cases = [size > 0x7F80, size == 0x7F80, size >= 0x80]
        codes = np.select(cases, [all_ones, all_ones - 1, np.maximum(level - offset, 1 - has_sign)])
        return (codes | (bits >> 15 & has_sign) << 7).astype(dtype), scales


def _fields(scales: Chunk, count: int) -> tuple[Chunk, Chunk, Chunk]:
    """For each element: whether its code has a sign, the coarseness, and the level before that of code 1."""
    each = np.repeat(scales.astype(np.int32), PER_SCALE)[:count]
    coarseness = each >> 12 & 7
    return each >> 15, coarseness, ((each & 0xFFF) << 3 >> coarseness) - 1


def _scales(bits: Chunk) -> Chunk:
    upper = np.zeros((-(-len(bits) // PER_SCALE), PER_SCALE), np.int32)
    upper.reshape(-1)[: len(bits)] = bits
    size, has_sign = upper & 0x7FFF, ((upper >= 0x8080) & (upper <= 0xFF80)).any(1).astype(np.int32)
    normal = (size >= 0x80) & (size < 0x7F80)
    most, steps = (size * normal).max(1), (0xFF >> has_sign) - 3
    start, top = np.minimum(np.where(normal, size, 0x7FFF).min(1), most) & ~7, most + 1
    coarsest = 7 - 2 * has_sign
    coarseness = np.minimum(sum(top - start > steps - 2 << finer for finer in range(7)), coarsest)
    start = np.maximum(start, (most >> coarsest) + 1 - steps << coarsest)
    scales: Chunk = (has_sign << 15 | coarseness << 12 | start >> 3).astype(np.uint16)
    return scales
