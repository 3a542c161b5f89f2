"""Schedule-Free AdamW."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..function import step_function
from ..optimizer import Optimizer
from ..rule import KERNELS, Chunk, Options, Rule, Tick
from ..rule.parts import State
from .arithmetic import average_square, one_minus_power, power, root


class Formula:
    def __init__(self, options: Options, tick: Tick, lr_max: Chunk, weight_sum: Chunk) -> None:
        self.z_rate = lr = tick.lr * (tick.step / options.warmup_steps if tick.step < options.warmup_steps else 1)
        lr_max[...] = max(float(lr_max), lr)
        weight = power(tick.step, options.r) * power(float(lr_max), options.weight_lr_power)
        weight_sum += weight
        self.take = weight / float(weight_sum) if weight_sum else 0.0
        self.weight_rate = lr * (1 - options.betas[0] * (1 - self.take))
        self.beta2, self.weight_decay = options.betas[1], options.weight_decay
        self.root_c2 = math.sqrt(one_minus_power(self.beta2, tick.step))
        self.eps = options.eps * self.root_c2

    def __call__(self, grad: Chunk, weight: Chunk, z: Chunk, exp_avg_sq: Chunk) -> Chunk:
        average_square(exp_avg_sq, self.beta2, 1 - self.beta2, grad, spare := np.empty_like(exp_avg_sq))
        direction = self.root_c2 * (grad / root(exp_avg_sq, 0, self.eps, spare)) + self.weight_decay * weight
        change: Chunk = self.take * (z - weight) - self.weight_rate * direction
        z -= self.z_rate * direction
        return np.add(weight, change, out=change)


def _check(options: Options) -> None:
    if options.bounds is not None:
        raise ValueError("bounds: expected None, since the average of ScheduleFreeAdamW would not keep within them")


def _average(options: Options, weights: Any, state: Mapping[str, Any]) -> Any:
    if not options.betas[0]:
        raise ValueError("betas: expected betas[0] > 0, since at 0 the weights hold nothing of the average")
    return state["z"] + (weights - state["z"]) / options.betas[0]


RULE = Rule(
    "ScheduleFreeAdamW",
    lr=2.5e-3,
    options={"betas": (0.9, 0.999), "eps": 1e-8, "warmup_steps": 0.0, "r": 0.0, "weight_lr_power": 2.0},
    states=[State("z", start="param"), "exp_avg_sq", State("lr_max", per="array"), State("weight_sum", per="array")],
    cuda=KERNELS / "rules/schedulefree.cuh",
    formula=Formula,
    check=_check,
    reads_weights=True,
    sets_weights=True,
    owns_weight_decay=True,
    average=_average,
)


class ScheduleFreeAdamW(Optimizer, rule=RULE):
    """Schedule-Free AdamW (Defazio et al., 2024): an average of the weights takes the place of a falling learning rate.

    Evaluate and export the model inside ``with opt.averaged():``. Outside, the weights are where gradients are taken.

        γ = lr·min(1, t / warmup_steps)         L ← max(L, γ)
        w = tʳ·L^weight_lr_power                W ← W + w, and c = w / W
        v ← β₂·v + (1 − β₂)·g²                  c₂ = 1 − β₂ᵗ
        u = g / (√(v / c₂) + eps) + weight_decay·p
        p ← p + c·(z − p) − γ·(1 − β₁·(1 − c))·u
        z ← z − γ·u                             The average is (p − (1 − β₁)·z) / β₁.

    Parameters
    ----------
    betas
        The decay rates of the moving averages, each in [0, 1).
    eps
        Keeps the denominator above 0.
    warmup_steps
        The steps over which the learning rate rises linearly.
    r, weight_lr_power
        The powers of the step's number and of the learning rate, by which a step counts in the average.

    Notes
    -----
    The state is ``z``, which starts as the weights, ``exp_avg_sq`` (v), and the numbers ``lr_max`` (L) and
    ``weight_sum`` (W). The formula is that of the schedulefree package. It refuses `decoupled_weight_decay`, since its
    decay is its own, `bounds`, an array as `lr_mult`, `Rows` and `Masked`.

    References
    ----------
    The Road Less Scheduled.
    <https://arxiv.org/abs/2405.15682>

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> opt = og.ScheduleFreeAdamW(w := np.ones(1), lr=0.1)
    >>> for _ in range(2):
    ...     opt.step(np.ones(1))
    >>> with opt.averaged():
    ...     w.round(4)
    array([0.85])
    >>> w.round(4)
    array([0.845])
    """


schedulefreeadamw_step = step_function(
    RULE,
    """`step` counts from 1, and is required. `z` starts as a copy of the weights. `lr_max` and `weight_sum` are float64
    arrays of one element for each parameter, and start as 0.

    >>> w, g = np.ones(2), np.array([1.0, -2.0])
    >>> og.schedulefreeadamw_step(w, g, w.copy(), np.zeros(2), np.zeros(1), np.zeros(1), step=1, lr=0.1)
    >>> w.round(4)
    array([0.9, 1.1])
    """,
)
