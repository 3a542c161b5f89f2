"""RAdam."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ..function import step_function
from ..optimizer import Optimizer
from ..rule import KERNELS, Chunk, Options, Rule, Tick
from .arithmetic import average, average_square, one_minus_power, root


class Formula(NamedTuple):
    step_size: float
    beta1: float
    one_minus_beta1: float
    beta2: float
    one_minus_beta2: float
    eps: float
    rectified: bool

    @classmethod
    def prepare(cls, options: Options, tick: Tick) -> Formula:
        beta1, beta2 = options.betas
        c2, most = one_minus_power(beta2, tick.step), 2 / (1 - beta2) - 1
        r = most - 2 * tick.step * (1 - c2) / c2
        factor = math.sqrt(c2 * (r - 4) * (r - 2) * most / ((most - 4) * (most - 2) * r)) if r > 5 else 1
        step_size = tick.lr * factor / one_minus_power(beta1, tick.step)
        return cls(step_size, beta1, 1 - beta1, beta2, 1 - beta2, options.eps, r > 5)

    def apply(self, grad: Chunk, exp_avg: Chunk, exp_avg_sq: Chunk, out: Chunk, spare: Chunk) -> None:
        average(exp_avg, self.beta1, self.one_minus_beta1, grad, out)
        average_square(exp_avg_sq, self.beta2, self.one_minus_beta2, grad, out)
        direction = np.divide(exp_avg, root(exp_avg_sq, 0, self.eps, out), out=out) if self.rectified else exp_avg
        np.multiply(direction, self.step_size, out=out)


RULE = Rule(
    "RAdam",
    lr=1e-3,
    options={"betas": (0.9, 0.999), "eps": 1e-8},
    states=["exp_avg", "exp_avg_sq"],
    cuda=KERNELS / "rules/radam.cuh",
    formula=Formula,
    conventions={"torch": {}},
)


class RAdam(Optimizer, rule=RULE):
    """RAdam (Liu et al., 2020): Adam that damps its early steps, in place of a warm-up.

        m ← β₁·m + (1 − β₁)·g                   c₁ = 1 − β₁ᵗ
        v ← β₂·v + (1 − β₂)·g²                  c₂ = 1 − β₂ᵗ
        R = 2 / (1 − β₂) − 1                    r = R − 2t·β₂ᵗ / c₂
        k = √[(r − 4)(r − 2)·R / ((R − 4)(R − 2)·r)] · √c₂ / (√v + eps) if r > 5, else 1
        p ← p − (lr / c₁)·m·k

    Parameters
    ----------
    betas
        The decay rates of the moving averages, each in [0, 1).
    eps
        Keeps the denominator above 0.

    Notes
    -----
    The state is ``exp_avg`` (m) and ``exp_avg_sq`` (v). The formula is torch's.

    References
    ----------
    On the Variance of the Adaptive Learning Rate and Beyond.
    <https://arxiv.org/abs/1908.03265>

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w = np.ones(2)
    >>> og.RAdam(w, lr=0.1).step(np.array([1.0, -2.0]))
    >>> w.round(4)
    array([0.9, 1.2])
    """


radam_step = step_function(
    RULE,
    """`step` counts from 1, and is required.

    >>> w, g, m, v = np.ones(2), np.array([1.0, -2.0]), np.zeros(2), np.zeros(2)
    >>> og.radam_step(w, g, m, v, step=1, lr=0.1)
    >>> w.round(4)
    array([0.9, 1.2])
    """,
)
