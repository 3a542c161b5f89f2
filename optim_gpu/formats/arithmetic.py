"""Rounding to 16 bits, its noise, and the int8 code: the NumPy twin of kernels/formats/. Values are 1-d float32."""

from __future__ import annotations

import numpy as np

from ..arrays.dtypes import PER_SCALE, Chunk, DType

_SIZE, _INFINITY, _QUIET = map(np.uint32, (0x7FFFFFFF, 0x7F800000, 0x400000))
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


def _lost(dtype: DType) -> int:
    """How many of a float32's bits it lacks."""
    return 13 if dtype == np.float16 else 16


def stochastic(x: Chunk, noise: Chunk, dtype: DType) -> Chunk:
    return _rounded(x, noise, _lost(dtype)).astype(dtype)


def _rounded(x: Chunk, noise: Chunk, lost: int) -> Chunk:
    size, is_half = abs(x), lost == 13
    # Lifted into the lowest binade, float16's subnormals keep their spacing.
    lift = (size < 2.0**-14) * np.float32(2.0**-14 if is_half else 0)
    bits = ((size + lift).view(np.uint32) + (noise >> 32 - lost)) >> lost << lost
    size = np.minimum(bits, 0x477FE000 if is_half else 0x7F7F0000).view(np.float32) - lift
    return np.where(np.isfinite(x), np.copysign(size, x), x)


def _counts(weights: Chunk) -> Chunk:
    """An offset to the bits of zero, inf or NaN would mean nothing."""
    return (weights.view(np.uint32) & _SIZE) - 1 < _INFINITY - 1


def dropped_bits(dtype: DType, remainder: DType) -> int:
    """How many of the lowest lost bits a remainder has no room for."""
    return _lost(dtype) - 8 if remainder.itemsize == 1 else 0


def split(x: Chunk, noise: Chunk, dtype: DType, remainder: DType) -> tuple[Chunk, Chunk]:
    """Compensated weights and their remainders."""
    lost = _lost(dtype)
    full: Chunk = x.view(np.uint32)
    half, dropped = 1 << lost - 1, dropped_bits(dtype, remainder)
    if dropped:
        full = (full + (noise >> 32 - dropped)) >> dropped << dropped
    weights = np.where(np.isfinite(x), (full + half >> lost << lost).view(np.float32), x).astype(dtype)
    wide = weights.astype(np.float32)
    offsets = (full - wide.view(np.uint32)).view(np.int32).clip(-half, half - 1) >> dropped
    return weights, (offsets * _counts(wide)).astype(remainder)


def join(weights: Chunk, remainders: Chunk) -> Chunk:
    wide, dropped = weights.astype(np.float32), dropped_bits(weights.dtype, remainders.dtype)
    offsets = (remainders.astype(np.int32) << dropped) * _counts(wide)
    return np.asarray(wide.view(np.int32) + offsets).view(np.float32)


def _fields(scales: Chunk, count: int) -> tuple[Chunk, Chunk, Chunk]:
    """For each element: whether its code has a sign, the coarseness, and the level before that of code 1."""
    each = np.repeat(scales.astype(np.int32), PER_SCALE)[:count]
    coarseness = each >> 12 & 7
    return each >> 15, coarseness, ((each & 0xFFF) << 3 >> coarseness) - 1


def decode(codes: Chunk, scales: Chunk) -> Chunk:
    has_sign, coarseness, offset = _fields(scales, len(codes))
    bits, all_ones = codes.view(np.uint8).astype(np.int32), 0xFF >> has_sign
    number = bits & all_ones
    cases = [number == all_ones, number == all_ones - 1, number > 0]
    size = np.select(cases, [int(_INFINITY | _QUIET), int(_INFINITY), number + offset << 16 + coarseness])
    return np.asarray((bits ^ number) << 24 | size.astype(np.int32)).view(np.float32)


def encode(x: Chunk, noise: Chunk) -> tuple[Chunk, Chunk]:
    """Codes and scales. The noise's upper half rounds to bfloat16, and its lower half from there to a level."""
    bits = (_rounded(x, noise, 16).view(np.uint32) >> 16).astype(np.int32)
    scales = _scales(bits)
    has_sign, coarseness, offset = _fields(scales, len(x))
    size, all_ones = bits & 0x7FFF, 0xFF >> has_sign
    level = np.minimum(size + ((noise & 0xFFFF) >> 16 - coarseness), 0x7F7F) >> coarseness
    cases = [size > 0x7F80, size == 0x7F80, size >= 0x80]
    codes = np.select(cases, [all_ones, all_ones - 1, np.maximum(level - offset, 1 - has_sign)])
    return (codes | (bits >> 15 & has_sign) << 7).astype(np.int8), scales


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
