"""How weights and state are stored: as they are, rounded stochastically, compensated, or in int8.

Each format is the NumPy counterpart of a file in kernels/formats/, and the noise that of noise.cuh.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from .arrays.descriptors import Array
from .arrays.dtypes import PER_SCALE, Chunk, DType, is_float, named


@dataclass(frozen=True)
class Format:
    """How one operand lies in memory. This plain one stores values in their dtype, rounded to nearest.

    A format may keep a second array, its *companion*. Its arithmetic takes and gives 1-d chunks of float32.
    """

    dtype: str | None = None  #: of state. None is the type that a step computes in
    companion: str | None = None  #: its dtype
    remainder: str = "int16"  #: the dtype for the remainders of compensated weights beside such state
    noisy: bool = False  #: whether it is rounded stochastically
    #: Whether the companion has a scale for every PER_SCALE elements in C order, and not a number for each element.
    scaled: bool = False
    #: A template in kernels/formats/, in the file of its name. It takes the stored type, and then the companion's.
    struct: ClassVar[str] = "Plain"

    def decode(self, stored: Chunk, companion: Any) -> Chunk:
        return stored.astype(np.float32)

    def encode(self, values: Chunk, noise: Any, dtype: DType) -> tuple[Chunk, Any]:
        """Return the values to store, and those of the companion."""
        return values.astype(dtype), None


PLAIN = Format()


_STRIDE = 0x9E3779B1
#: The noise under which stochastic rounding rounds to nearest.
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


SIZE, INFINITY, QUIET = map(np.uint32, (0x7FFFFFFF, 0x7F800000, 0x400000))


@dataclass(frozen=True)
class Stochastic(Format):
    """16-bit floats that are rounded stochastically."""

    noisy: bool = True
    struct = "Stochastic"

    def encode(self, values: Chunk, noise: Chunk, dtype: DType) -> tuple[Chunk, None]:
        return rounded(values, noise, lost_bits(dtype)).astype(dtype), None


def lost_bits(dtype: DType) -> int:
    """Return how many of a float32's mantissa bits a 16-bit dtype lacks."""
    return 13 if dtype == np.float16 else 16


def rounded(x: Chunk, noise: Chunk, lost: int) -> Chunk:
    size, is_half = abs(x), lost == 13
    # Lifted into the lowest binade, float16's subnormals keep their spacing.
    lift = (size < 2.0**-14) * np.float32(2.0**-14 if is_half else 0)
    bits = ((size + lift).view(np.uint32) + (noise >> 32 - lost)) >> lost << lost
    size = np.minimum(bits, 0x477FE000 if is_half else 0x7F7F0000).view(np.float32) - lift
    return np.where(np.isfinite(x), np.copysign(size, x), x)


@dataclass(frozen=True)
class Compensated(Format):
    """16-bit weights, with what rounding lost as their companion."""

    struct = "Compensated"

    def decode(self, stored: Chunk, companion: Chunk) -> Chunk:
        wide, dropped = stored.astype(np.float32), _dropped_bits(stored.dtype, companion.dtype)
        offsets = (companion.astype(np.int32) << dropped) * _takes_offset(wide)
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
        kept = _takes_offset(wide) if dtype == np.float16 else ~np.isnan(wide)  # A bfloat16 keeps its lower bits.
        return weights, (offsets * kept).astype(remainder)


def in_other_width(remainders: Array, weights: DType) -> Array:
    """Convert remainders from 8 to 16 bits, or back. An 8-bit one lacks the lowest bits."""
    dropped = _dropped_bits(weights, named("int8"))
    if remainders.dtype == np.int8:
        return np.asarray(remainders.astype(np.int16) << dropped)
    return np.asarray(remainders >> dropped).astype(np.int8)


def _takes_offset(weights: Chunk) -> Chunk:
    """Whether each weight is finite and not zero. An offset to the bits of any other would mean nothing."""
    return (weights.view(np.uint32) & SIZE) - 1 < INFINITY - 1


def _dropped_bits(dtype: DType, remainder: DType) -> int:
    """Return how many of the lowest lost bits a remainder has no room for."""
    return lost_bits(dtype) - 8 if remainder.itemsize == 1 else 0


@dataclass(frozen=True)
class Coded(Format):
    """int8 state. docs/reference.md gives the code."""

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
    """Unpack the scales for each element: whether its code has a sign, the coarseness, and the level before code 1."""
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


#: From the widest to the narrowest.
STATE_FORMATS: dict[str, Format] = {
    "float32": PLAIN,
    "bfloat16": Stochastic("bfloat16"),
    "int8": Coded("int8", companion="uint16", remainder="int8", noisy=True, scaled=True),
}

#: The format of 16-bit weights, given that of their state.
WEIGHT_FORMATS: dict[str, Callable[[Format], Format]] = {
    "compensated": lambda state: Compensated(companion=state.remainder, noisy=state.remainder == "int8"),
    "stochastic": lambda state: Stochastic(),
    "nearest": lambda state: PLAIN,
}


def state_format(state_dtype: str | None, narrowest: str | None = None) -> Format:
    if state_dtype and narrowest:
        state_dtype = min(state_dtype, narrowest, key=list(STATE_FORMATS).index)
    return STATE_FORMATS[state_dtype] if state_dtype else PLAIN


def stored_as(dtype: str) -> Format:
    """Return the format of state that has this dtype, for arrays that come without their options."""
    return next((each for each in STATE_FORMATS.values() if each.dtype == dtype), PLAIN)


_RUN = 2048 * PER_SCALE


def companion_length(format: Format, size: int) -> int:
    return -(-size // PER_SCALE) if format.scaled else size


def _runs(format: Format, size: int) -> Iterator[tuple[slice, slice]]:
    """Cut an array into slices, so that temporaries stay small. Each comes with the companion's slice."""
    for start in range(0, size, _RUN):
        yield slice(start, start + _RUN), slice(companion_length(format, start), companion_length(format, start + _RUN))


def encoded(format: Format, values: Array, dtype: DType) -> tuple[Array, Array | None]:
    """Convert a host array to a format, rounding to nearest. Return what is stored, and its 1-d companion."""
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
    """Convert a stored host array to float32."""
    flat, values = stored.reshape(-1), np.empty(stored.size, np.float32)
    companion = None if companion is None else companion.reshape(-1)
    for run, beside in _runs(format, flat.size):
        values[run] = format.decode(flat[run], None if companion is None else companion[beside])
    return values.reshape(stored.shape)
