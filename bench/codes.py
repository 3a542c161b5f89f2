"""Compares int8 codes by what they do to Adam's steps. All round stochastically, in blocks of the same size."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from optim_gpu.arrays.dtypes import PER_SCALE
from optim_gpu.formats import STATE_FORMATS

from . import report

#: The deviations of the logarithm of the gradients' sizes within a block.
SPREADS, SIZE = (0.3, 1, 3), 4096


def _companded(power: float, x: Any, rng: np.random.Generator) -> Any:
    """Levels at (i / n)^power of the block's greatest size. Second moments have no sign, and twice the power."""
    levels, power = (127, power) if (x < 0).any() else (255, 2 * power if power > 1 else 1)
    blocks = abs(x).reshape(-1, PER_SCALE)
    scale = blocks.max(1, keepdims=True)
    below = np.floor((blocks / scale) ** (1 / power) * levels)
    low, high = (scale * (each / levels) ** power for each in (below, below + 1))
    return np.copysign(np.where(rng.random(blocks.shape) * (high - low) < blocks - low, high, low).ravel(), x)


def _small_float(x: Any, rng: np.random.Generator) -> Any:
    """Three bits of mantissa, below a power of two: 15 binades with a sign, and 31 without."""
    exponents = np.frexp(x)[1].reshape(-1, PER_SCALE)
    least = exponents.max(1, keepdims=True) - (14 if (x < 0).any() else 30)
    unit = 2.0 ** (np.maximum(exponents, least).ravel() - 4)
    return np.floor(x / unit + rng.random(len(x))) * unit


def _ours(x: Any, rng: np.random.Generator) -> Any:
    code, noise = STATE_FORMATS["int8"], rng.integers(2**32, size=len(x), dtype=np.uint32)
    return code.decode(*code.encode(x.astype(np.float32), noise, np.dtype("int8"))).astype(float)


CODES: dict[str, Callable[[Any, np.random.Generator], Any]] = {
    "linear": partial(_companded, 1),
    "square for m, fourth power for v": partial(_companded, 2),
    "8-bit float": _small_float,
    "ours": _ours,
}


def error(code: Callable[[Any, np.random.Generator], Any], spread: float, steps: int) -> float:
    """The root mean square of the steps' errors over that of the exact steps, in the second half of a run."""
    rng, sums = np.random.default_rng(0), np.zeros(2)
    sizes, exact, coded = 1e-2 * rng.lognormal(0, spread, SIZE), np.zeros((2, SIZE)), np.zeros((2, SIZE))
    for step in range(steps):
        grad = sizes * rng.normal(0.1, 1, SIZE)
        for moments in (exact, coded):
            moments += np.array([[0.1], [0.001]]) * (np.array([grad, grad * grad]) - moments)
        right, found = (m / (np.sqrt(v) + 1e-8) for m, v in (exact, coded))
        sums += np.square([found - right, right]).sum(1) * (2 * step >= steps)
        coded[...] = [code(moment, rng) for moment in coded]
    return float(np.sqrt(sums[0] / sums[1]))


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.codes", description=__doc__)
    parser.add_argument("--steps", type=int, default=3000)
    steps = parser.parse_args().steps
    rows = [(name, *(f"{error(code, spread, steps):.1%}" for spread in SPREADS)) for name, code in CODES.items()]
    print(report.table("Error of Adam's steps", ("code", *(f"spread {spread}" for spread in SPREADS)), rows))


if __name__ == "__main__":
    main()
