"""Lion."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..function import step_function
from ..optimizer import Optimizer
from ..rule import KERNELS, Chunk, Options, Rule, Tick
from .arithmetic import average


class Formula(NamedTuple):
    lr: float
    beta1: float
    one_minus_beta1: float
    beta2: float
    one_minus_beta2: float

    @classmethod
    def prepare(cls, options: Options, tick: Tick) -> Formula:
        beta1, beta2 = options.betas
        return cls(tick.lr, beta1, 1 - beta1, beta2, 1 - beta2)

    def apply(self, grad: Chunk, exp_avg: Chunk, out: Chunk, spare: Chunk) -> None:
        np.multiply(exp_avg, self.beta1, out=spare)
        spare += np.multiply(grad, self.one_minus_beta1, out=out)
        np.sign(spare, out=out)
        out *= self.lr
        average(exp_avg, self.beta2, self.one_minus_beta2, grad, spare)


RULE = Rule(
    "Lion",
    lr=1e-4,
    options={"betas": (0.9, 0.99), "weight_decay": 1e-3, "decoupled_weight_decay": True},
    states=["exp_avg"],
    cuda=KERNELS / "rules/lion.cuh",
    formula=Formula,
    needs_step=False,
    conventions={"optax": {}},
)


class Lion(Optimizer, rule=RULE):
    """Lion (Chen et al., 2023): steps by the sign of the momentum.

        p ← p − lr·(sign(β₁·m + (1 − β₁)·g) + weight_decay·p)
        m ← β₂·m + (1 − β₂)·g

    Parameters
    ----------
    betas
        The decay rates of the moving averages, each in [0, 1).

    Notes
    -----
    The state is ``exp_avg`` (m). As in optax, `weight_decay` defaults to 1e-3 and is decoupled. The sign of 0
    is 0, and that of NaN is NaN.

    References
    ----------
    Symbolic Discovery of Optimization Algorithms.
    <https://arxiv.org/abs/2302.06675>

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w = np.ones(2)
    >>> og.Lion(w, lr=0.1).step(np.array([1.0, -2.0]))
    >>> w.round(4)
    array([0.8999, 1.0999])
    """


lion_step = step_function(
    RULE,
    """
    >>> w, g, m = np.ones(2), np.array([1.0, -2.0]), np.zeros(2)
    >>> og.lion_step(w, g, m, lr=0.1)
    >>> w.round(4)
    array([0.8999, 1.0999])
    """,
)
