"""The noise of stochastic rounding, as in kernels/formats/noise.cuh."""

from __future__ import annotations

import numpy as np

from ..arrays.dtypes import Chunk

_STRIDE = 0x9E3779B1
#: As noise, it rounds to nearest.
MIDDLE = np.full(1, 0x80008000, np.uint32)


def _mix(x: int) -> int:
    x = (x + 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def noise_key(seed: int, parameter: int, step: float, first_index: int = 0) -> int:
    key = _mix(_mix(_mix(seed) ^ parameter) ^ int(float(step)))
    return key >> 32 << 32 | (key + first_index * _STRIDE) % 2**32


def noise(key: int, index: Chunk, operand: int) -> Chunk:
    x = index.astype(np.uint32) * _STRIDE + key % 2**32
    x = (x ^ x >> 16) * 0x85EBCA6B + (key >> 32)
    result: Chunk = (x ^ x >> 15) * (_mix(operand) % 2**32 | 1)
    return result
