"""A large, ill-conditioned bowl, on which a solver's steps are timed and counted."""

from __future__ import annotations

from typing import Any

import numpy as np

import optim_gpu as og

from ..harness.machine import Machine
from ..harness.measure import REFILL
from ..harness.timing import Step

PAIRS = 10
VECTORS = 4 * PAIRS + 9  #: read or written by a step that accepts its trial
WARM_UP = PAIRS + 5  #: evaluations that fill the history


class Bowl:
    """It has its weights, which start at 0, and a buffer for their gradient."""

    def __init__(self, xp: Any, size: int, dtype: str) -> None:
        rng = np.random.default_rng(0)
        self._steepness, self._centre = xp.asarray(1e6 ** rng.random(size), dtype), xp.asarray(rng.random(size), dtype)
        self.x, self.grad, self._xp = xp.zeros(size, dtype), xp.zeros(size, dtype), xp

    def evaluate(self, x: Any) -> tuple[Any, Any]:
        offset = x - self._centre
        self._xp.multiply(self._steepness, offset, out=self.grad)
        offset *= self.grad
        return offset.sum() / 2, self.grad

    def warm(self, steps: int = WARM_UP, **options: Any) -> og.LBFGS:
        """Return an optimizer with bound gradients that has taken some steps, and is checked by their loss."""
        opt, first = og.LBFGS(self.x, history_size=PAIRS, tol=0, grads=self.grad, **options), self.evaluate(self.x)[0]
        for _ in range(steps):
            opt.step(loss=self.evaluate(self.x)[0])
        if opt.done or not opt.loss < first / 10:
            raise AssertionError(f"LBFGS took the loss only from {first} to {opt.loss}")
        return opt


def checked_contenders(size: int, machine: Machine) -> dict[str, Step]:
    """Whole iterations in float32, and the evaluation alone, whose time is taken off theirs."""

    def iteration(bounds: Any) -> Step:
        bowl = Bowl(machine.xp, size, "float32")
        opt = bowl.warm(bounds=bounds)
        return lambda: opt.step(loss=bowl.evaluate(bowl.x)[0])

    alone = Bowl(machine.xp, size, "float32")
    return {"LBFGS": iteration(None), "LBFGS with bounds": iteration((0, 0.9)), REFILL: lambda: alone.evaluate(alone.x)}
