"""What the NumPy formulas are written with. They work in place, to allocate nothing."""

from __future__ import annotations

import math

import numpy as np

from ..arrays.dtypes import Chunk


def average(mean: Chunk, keep: float, take: float, x: Chunk, spare: Chunk) -> None:
    """mean ← keep·mean + take·x. Both weights are formed in double, so float32 cannot skew 1 − keep."""
    mean *= keep
    mean += np.multiply(x, take, out=spare)


def average_square(mean: Chunk, keep: float, take: float, x: Chunk, spare: Chunk) -> None:
    """mean ← keep·mean + (take·x)·x̄, an order that overflows later than take·|x|²."""
    np.multiply(x, take, out=spare)
    spare *= x.conj()
    mean *= keep
    mean += spare.real


def square(x: Chunk, out: Chunk) -> Chunk:
    """|x|², in the real part of `out`."""
    return np.multiply(x, x.conj(), out=out).real


def root(x: Chunk, eps_inside: float, eps_outside: float, out: Chunk) -> Chunk:
    """out ← √(x + eps_inside) + eps_outside."""
    np.sqrt(np.add(x, eps_inside, out=out) if eps_inside else x, out=out)
    if eps_outside:
        out += eps_outside
    return out


def one_minus_power(base: float, exponent: float) -> float:
    """1 − base^exponent, without the cancellation that costs hundreds of ulps when base is near 1."""
    return -math.expm1(exponent * math.log(base)) if base else 1.0


def power(base: float, exponent: float) -> float:
    """As in C, it gives inf or NaN where Python's would raise."""
    return float(np.float64(base) ** exponent)
