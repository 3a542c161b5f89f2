"""AdEMAMix."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ..function import step_function
from ..optimizer import Optimizer
from ..options import Option
from ..options.checks import non_negative, or_none
from ..rule import KERNELS, Chunk, Options, Rule, Tick
from .arithmetic import average, average_square, one_minus_power, root


class Formula(NamedTuple):
    fast_size: float
    slow_size: float
    beta1: float
    one_minus_beta1: float
    beta2: float
    one_minus_beta2: float
    one_minus_beta3: float
    eps: float

    @classmethod
    def prepare(cls, options: Options, tick: Tick) -> Formula:
        (beta1, beta2, beta3), step = options.betas, tick.step
        root_c2, take = math.sqrt(one_minus_power(beta2, step)), 1 - beta3
        alpha = options.alpha * (step / options.t_alpha if step < (options.t_alpha or 0) else 1)
        if step < (options.t_beta3 or 0):  # The half-life grows linearly, from that of beta1.
            part = step / options.t_beta3
            memory = sum(-share / math.log(beta) for share, beta in ((1 - part, beta1), (part, beta3)) if beta)
            take = -math.expm1(-1 / memory) if memory else 1
        sizes = tick.lr * root_c2 / one_minus_power(beta1, step), tick.lr * root_c2 * alpha
        return cls(*sizes, beta1, 1 - beta1, beta2, 1 - beta2, take, options.eps * root_c2)

    def apply(
        self, grad: Chunk, exp_avg: Chunk, exp_avg_sq: Chunk, exp_avg_slow: Chunk, out: Chunk, spare: Chunk
    ) -> None:
        average(exp_avg, self.beta1, self.one_minus_beta1, grad, out)
        average_square(exp_avg_sq, self.beta2, self.one_minus_beta2, grad, out)
        exp_avg_slow += np.multiply(np.subtract(grad, exp_avg_slow, out=out), self.one_minus_beta3, out=out)
        np.multiply(exp_avg, self.fast_size, out=out)
        out += np.multiply(exp_avg_slow, self.slow_size, out=spare)
        out /= root(exp_avg_sq, 0, self.eps, spare)


_WARMUP = Option(0.0, or_none(non_negative))
RULE = Rule(
    "AdEMAMix",
    lr=1e-3,
    options={"betas": (0.9, 0.999, 0.9999), "alpha": 5.0, "t_alpha": _WARMUP, "t_beta3": _WARMUP, "eps": 1e-8}
    | {"decoupled_weight_decay": True},
    states=["exp_avg", "exp_avg_sq", "exp_avg_slow"],
    cuda=KERNELS / "rules/ademamix.cuh",
    formula=Formula,
    conventions={"optax": {}},
    narrowest=lambda options: {"exp_avg_slow": "bfloat16"},  # int8's noise would add up over its 10,000 steps.
)


class AdEMAMix(Optimizer, rule=RULE):
    """AdEMAMix (Pagliardini et al., 2024): AdamW with a second, much slower momentum.

        m ← β₁·m + (1 − β₁)·g                   c₁ = 1 − β₁ᵗ
        v ← β₂·v + (1 − β₂)·g²                  c₂ = 1 − β₂ᵗ
        s ← β₃·s + (1 − β₃)·g
        p ← p − lr·(m / c₁ + alpha·s) / (√(v / c₂) + eps)

    Parameters
    ----------
    betas
        Three numbers, each in [0, 1).
    alpha
        The weight of the slow momentum.
    t_alpha
        The steps over which `alpha` rises linearly from 0. With 0 or None there is no warmup.
    t_beta3
        The steps over which the half-life of β₃ rises linearly from that of β₁. With 0 or None there is no warmup.
    eps
        Keeps the denominator above 0.

    Notes
    -----
    The state is ``exp_avg`` (m), ``exp_avg_sq`` (v) and ``exp_avg_slow`` (s). The formula is optax's, and the
    warmups are the paper's. `weight_decay` is decoupled by default.

    References
    ----------
    The AdEMAMix Optimizer: Better, Faster, Older.
    <https://arxiv.org/abs/2409.03137>

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w = np.ones(2)
    >>> og.AdEMAMix(w, lr=0.2).step(np.array([1.0, -2.0]))
    >>> w.round(4)
    array([0.7999, 1.2001])
    """


ademamix_step = step_function(
    RULE,
    """`step` counts from 1, and is required.

    >>> w, g = np.ones(2), np.array([1.0, -2.0])
    >>> og.ademamix_step(w, g, *np.zeros((3, 2)), step=1, lr=0.2)
    >>> w.round(4)
    array([0.7999, 1.2001])
    """,
)
