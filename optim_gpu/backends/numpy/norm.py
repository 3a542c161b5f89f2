"""The gradients' norm and what follows from it: the NumPy counterpart of kernels/norm.cuh and verdict.cuh."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ...arrays.dtypes import Chunk
from ..base import LEAST_SCALE, MOST_SCALE, Bookkeeping, Scaling

#: Sums of squares in three ranges: tiny, usual and huge.
Squares: TypeAlias = NDArray[np.float64]

_UP, _DOWN = 2.0**600, 2.0**-600


def squares_of(chunk: Chunk, scale: float, bookkeeping: Bookkeeping) -> Squares:
    if bookkeeping.skip_nonfinite and scale < 1 and abs(chunk).max() > float(np.finfo(chunk.dtype).max) * scale:
        return np.array([0, np.inf, 0])  # as it would be once it is unscaled
    wide = chunk.astype(np.float64, copy=False)  # A ufunc's own cast is slower.
    usual = np.add.reduce(np.square(wide, out=None if wide is chunk else wide))
    # In this range nothing overflowed, and what underflowed is too small to count.
    if chunk.dtype == np.float32 or 2.0**-700 < usual < 2.0**800:
        return np.array([0, usual, 0])
    tiny, huge = abs(chunk) < 2.0**-400, abs(chunk) > 2.0**400
    return np.array([np.square(part).sum() for part in (chunk[tiny] * _UP, chunk[~(tiny | huge)], chunk[huge] * _DOWN)])


class Norm(NamedTuple):
    """The norm is root · unit, a product that may itself be too large for a double."""

    root: Any  #: a NumPy scalar, which divides by zero without raising
    unit: float

    @classmethod
    def of(cls, squares: Squares) -> Norm:
        tiny, usual, huge = squares
        if huge != 0:
            return cls(np.sqrt(huge + usual * _DOWN * _DOWN), _UP)
        if usual != 0:
            return cls(np.sqrt(usual + tiny * _DOWN * _DOWN), 1)
        return cls(np.sqrt(tiny), _DOWN)

    def clip_factor(self, limit: float, scale: float) -> float:
        """What a gradient of this norm is multiplied by, to unscale it and then hold it to `limit`."""
        ratio = limit * (scale / self.unit) / (self.root + 1e-6 * (scale / self.unit))
        return float((1 if ratio > 1 else ratio) / scale)


def conclude(norm: Norm, scale: float, bookkeeping: Bookkeeping) -> bool:
    """Record the norm, adapt the loss scale, and return whether the step is skipped."""
    skipped = bool(bookkeeping.found_inf) or (bookkeeping.skip_nonfinite and not np.isfinite(norm.root))
    if bookkeeping.grad_norm is not None and bookkeeping.skipped is not None:
        bookkeeping.grad_norm[...], bookkeeping.skipped[...] = norm.root / scale * norm.unit, skipped
    if bookkeeping.scaling:
        _adapt(bookkeeping.scaling, skipped)
    return skipped


def _adapt(scaling: Scaling, skipped: bool) -> None:
    streak = int(scaling.streak) + 1
    grow = not skipped and streak >= scaling.interval
    scaling.streak[...] = 0 if skipped or grow else streak
    scale = float(scaling.scale) * (scaling.backoff if skipped else scaling.growth if grow else 1)
    if LEAST_SCALE <= scale <= MOST_SCALE:
        scaling.scale[...] = scale
