"""NAdam."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ..function import step_function
from ..optimizer import Optimizer
from ..rule import KERNELS, Chunk, Options, Rule, Tick
from ..rule.parts import State
from .arithmetic import average, average_square, one_minus_power, root


class Formula(NamedTuple):
    grad_size: float
    momentum_size: float
    beta1: float
    one_minus_beta1: float
    beta2: float
    one_minus_beta2: float
    eps: float

    @classmethod
    def prepare(cls, options: Options, tick: Tick, mu_product: Chunk) -> Formula:
        beta1, beta2 = options.betas
        mu, next_mu = (
            beta1 * (1 + one_minus_power(0.96, t * options.momentum_decay)) / 2 for t in (tick.step, tick.step + 1)
        )
        root_c2 = math.sqrt(one_minus_power(beta2, tick.step))
        mu_product *= mu
        grad_size = float(tick.lr * root_c2 * (1 - mu) / (1 - mu_product))
        momentum_size = float(tick.lr * root_c2 * next_mu / (1 - mu_product * next_mu))
        return cls(grad_size, momentum_size, beta1, 1 - beta1, beta2, 1 - beta2, options.eps * root_c2)

    def apply(self, grad: Chunk, exp_avg: Chunk, exp_avg_sq: Chunk, out: Chunk, spare: Chunk) -> None:
        average(exp_avg, self.beta1, self.one_minus_beta1, grad, out)
        average_square(exp_avg_sq, self.beta2, self.one_minus_beta2, grad, out)
        np.multiply(exp_avg, self.momentum_size, out=out)
        out += np.multiply(grad, self.grad_size, out=spare)
        out /= root(exp_avg_sq, 0, self.eps, spare)


RULE = Rule(
    "NAdam",
    lr=2e-3,
    options={"betas": (0.9, 0.999), "eps": 1e-8, "momentum_decay": 4e-3},
    states=["exp_avg", "exp_avg_sq", State("mu_product", start=1, scalar=True)],
    cuda=KERNELS / "rules/nadam.cuh",
    formula=Formula,
    conventions={"torch": {}},
)


class NAdam(Optimizer, rule=RULE):
    """NAdam (Dozat, 2016): Adam with Nesterov's momentum.

        m ← β₁·m + (1 − β₁)·g                   μₜ = β₁·(1 − 0.96^(t·momentum_decay) / 2)
        v ← β₂·v + (1 − β₂)·g²                  c₂ = 1 − β₂ᵗ
        P ← P·μₜ
        p ← p − lr·[(1 − μₜ)·g / (1 − P) + μₜ₊₁·m / (1 − P·μₜ₊₁)] / (√(v / c₂) + eps)

    Parameters
    ----------
    betas
        The decay rates of the moving averages, each in [0, 1).
    eps
        Keeps the denominator above 0.
    momentum_decay
        How quickly μ rises from β₁ / 2 to β₁.

    Notes
    -----
    The state is ``exp_avg`` (m), ``exp_avg_sq`` (v) and ``mu_product`` (P), which is one number and starts
    at 1. The formula is torch's, but P is kept in float64, where torch has float32.

    References
    ----------
    Incorporating Nesterov Momentum into Adam.
    <https://openreview.net/forum?id=OM0jvwB8jIp57ZJjtNEZ>

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w = np.ones(2)
    >>> og.NAdam(w, lr=0.1).step(np.array([1.0, -2.0]))
    >>> w.round(4)
    array([0.8944, 1.1056])
    """


nadam_step = step_function(
    RULE,
    """`step` counts from 1, and is required. `mu_product` is a float32 or float64 array of one element for each
    parameter, which starts as 0 or 1.

    >>> w, g, m, v, product = np.ones(2), np.array([1.0, -2.0]), np.zeros(2), np.zeros(2), np.ones(1)
    >>> og.nadam_step(w, g, m, v, product, step=1, lr=0.1)
    >>> w.round(4)
    array([0.8944, 1.1056])
    """,
)
