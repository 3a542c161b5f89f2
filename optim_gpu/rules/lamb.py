"""LAMB."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ..function import step_function
from ..optimizer import Optimizer
from ..rule import KERNELS, Chunk, Options, Rule, Tick
from .arithmetic import average, average_square, one_minus_power, root


class Formula(NamedTuple):
    lr: float
    lift: float
    rate: float
    correction: float
    beta1: float
    one_minus_beta1: float
    beta2: float
    one_minus_beta2: float
    eps: float
    weight_decay: float
    trust_ratio: bool

    @classmethod
    def prepare(cls, options: Options, tick: Tick) -> Formula:
        beta1, beta2 = options.betas
        root_c2 = math.sqrt(one_minus_power(beta2, tick.step))
        correction, eps = root_c2 / one_minus_power(beta1, tick.step), options.eps * root_c2
        averaging = beta1, 1 - beta1, beta2, 1 - beta2
        return cls(tick.lr, 1, 1, correction, *averaging, eps, options.weight_decay, options.trust_ratio)

    def adapt(self, weights_norm: float, direction_norm: float) -> Formula:
        if not self.trust_ratio or weights_norm == 0 or direction_norm == 0:
            weights_norm = direction_norm = 1
        # A direction that has all but decayed can take a rate that its type cannot hold.
        lift = 1 / math.sqrt(direction_norm) if direction_norm < 1e-15 else 1
        return self._replace(lift=lift, rate=self.lr * weights_norm / (direction_norm * lift))

    def apply(self, grad: Chunk, weight: Chunk, exp_avg: Chunk, exp_avg_sq: Chunk, out: Chunk, spare: Chunk) -> None:
        average(exp_avg, self.beta1, self.one_minus_beta1, grad, out)
        average_square(exp_avg_sq, self.beta2, self.one_minus_beta2, grad, out)
        self.step_from_state(weight, exp_avg, exp_avg_sq, out, spare)

    def step_from_state(self, weight: Chunk, exp_avg: Chunk, exp_avg_sq: Chunk, out: Chunk, spare: Chunk) -> None:
        """The rest of `apply`. After a trial that has advanced the state, the NumPy backend calls only this."""
        np.divide(exp_avg, root(exp_avg_sq, 0, self.eps, out), out=out)
        out *= self.correction
        if self.weight_decay:
            out += np.multiply(weight, self.weight_decay, out=spare)
        for factor in (self.lift, self.rate):
            if factor != 1:
                out *= factor


RULE = Rule(
    "LAMB",
    lr=1e-3,
    options={"betas": (0.9, 0.999), "eps": 1e-6, "trust_ratio": True},
    states=["exp_avg", "exp_avg_sq"],
    cuda=KERNELS / "rules/lamb.cuh",
    formula=Formula,
    conventions={"optax": {}},
    reads_weights=True,
    owns_weight_decay=True,
    trial=True,
)


class LAMB(Optimizer, rule=RULE):
    """LAMB (You et al., 2020): Adam, with each array's step scaled to its weights' norm.

        m ← β₁·m + (1 − β₁)·g                   c₁ = 1 − β₁ᵗ
        v ← β₂·v + (1 − β₂)·g²                  c₂ = 1 − β₂ᵗ
        u = (m / c₁) / (√(v / c₂) + eps) + weight_decay·p
        p ← p − lr·u·‖p‖ / ‖u‖                  The ratio is 1 if either norm is 0.

    Parameters
    ----------
    betas
        The decay rates of the moving averages, each in [0, 1).
    eps
        Keeps the denominator above 0.
    trust_ratio
        With False, the ratio ‖p‖ / ‖u‖ is 1, and the step is AdamW's. It is for a group of biases and gains.

    Notes
    -----
    The state is ``exp_avg`` (m) and ``exp_avg_sq`` (v). The formula is optax's. LAMB refuses
    `decoupled_weight_decay`, `Rows` and `Masked`.

    References
    ----------
    Large Batch Optimization for Deep Learning: Training BERT in 76 minutes.
    <https://arxiv.org/abs/1904.00962>

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w = np.ones(2)
    >>> og.LAMB(w, lr=0.1).step(np.array([1.0, -2.0]))
    >>> w.round(4)
    array([0.9, 1.1])
    """


lamb_step = step_function(
    RULE,
    """`step` counts from 1, and is required.

    >>> w, g, m, v = np.ones(2), np.array([1.0, -2.0]), np.zeros(2), np.zeros(2)
    >>> og.lamb_step(w, g, m, v, step=1, lr=0.1)
    >>> w.round(4)
    array([0.9, 1.1])
    """,
)
