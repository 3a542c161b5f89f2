"""Adamax."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..function import step_function
from ..optimizer import Optimizer
from ..rule import KERNELS, Chunk, Options, Rule, Tick
from .arithmetic import average, one_minus_power


class Formula(NamedTuple):
    step_size: float
    beta1: float
    one_minus_beta1: float
    beta2: float
    eps: float

    @classmethod
    def prepare(cls, options: Options, tick: Tick) -> Formula:
        beta1, beta2 = options.betas
        return cls(tick.lr / one_minus_power(beta1, tick.step), beta1, 1 - beta1, beta2, options.eps)

    def apply(self, grad: Chunk, exp_avg: Chunk, exp_inf: Chunk, out: Chunk, spare: Chunk) -> None:
        average(exp_avg, self.beta1, self.one_minus_beta1, grad, out)
        exp_inf *= self.beta2
        np.maximum(exp_inf, np.add(np.abs(grad, out=out), self.eps, out=out), out=exp_inf)
        np.divide(exp_avg, exp_inf, out=out)
        out *= self.step_size


RULE = Rule(
    "Adamax",
    lr=2e-3,
    options={"betas": (0.9, 0.999), "eps": 1e-8},
    states=["exp_avg", "exp_inf"],
    cuda=KERNELS / "rules/adamax.cuh",
    formula=Formula,
    conventions={"torch": {}},
)


class Adamax(Optimizer, rule=RULE):
    """Adamax (Kingma and Ba, 2015): Adam with a decaying maximum for the second moment.

        m ← β₁·m + (1 − β₁)·g
        u ← max(β₂·u, |g| + eps)
        p ← p − lr / (1 − β₁ᵗ) · m / u

    Parameters
    ----------
    betas
        The decay rates of the moving averages, each in [0, 1).
    eps
        Keeps the denominator above 0.

    Notes
    -----
    The state is ``exp_avg`` (m) and ``exp_inf`` (u). The formula is torch's.

    References
    ----------
    Adam: A Method for Stochastic Optimization, section 7.
    <https://arxiv.org/abs/1412.6980>

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w = np.ones(2)
    >>> og.Adamax(w, lr=0.1).step(np.array([1.0, -2.0]))
    >>> w.round(4)
    array([0.9, 1.1])
    """


adamax_step = step_function(
    RULE,
    """`step` counts from 1, and is required.

    >>> w, g, m, u = np.ones(2), np.array([1.0, -2.0]), np.zeros(2), np.zeros(2)
    >>> og.adamax_step(w, g, m, u, step=1, lr=0.1)
    >>> w.round(4)
    array([0.9, 1.1])
    """,
)
