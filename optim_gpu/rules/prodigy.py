"""Prodigy."""

from __future__ import annotations

import math

import numpy as np

from ..backends.numpy.step import are_opposed
from ..optimizer import Optimizer
from ..options import Option, none_as_nan
from ..options.checks import fraction, or_none, positive, within
from ..rule import KERNELS, Chunk, Options, Rule, Tick
from ..rule.parts import State, Sums
from .arithmetic import average, average_square, one_minus_power, root


def _beta3(options: Options) -> float:
    return math.sqrt(options.betas[1]) if options.beta3 is None else float(options.beta3)


class Formula:
    def __init__(self, options: Options, tick: Tick, d: float, d_max: float, d_numerator: float, k: float) -> None:
        c1, c2 = (one_minus_power(beta, k + 1) for beta in options.betas)
        self.rate = d * tick.lr * (math.sqrt(c2) / c1 if options.bias_correction else 1)
        self.options, self.d, self.eps = options, d, options.eps
        self.moves = tick.lr != 0  # Otherwise the array keeps its state, and has no say in d.
        self.gain = d / options.d0 * self.rate
        self.s_gain = d / options.d0 * d if options.safeguard_warmup else self.gain
        self.l2: float = 0 if options.decoupled_weight_decay else options.weight_decay
        self.decay: float = options.weight_decay if options.decoupled_weight_decay else 0

    def terms(self, grad: Chunk, weight: Chunk, s: Chunk, p0: Chunk) -> tuple[Chunk, Chunk]:
        grad = grad + self.l2 * weight
        return self.gain * grad * (p0 - weight), self.moves * abs(_beta3(self.options) * s + self.s_gain * grad)

    def adapt(
        self, options: Options, progress: float, s_norm: float, d: Chunk, d_max: Chunk, d_numerator: Chunk, k: Chunk
    ) -> None:
        if s_norm == 0:
            self.rate = 0
        else:
            d_numerator[...] = _beta3(options) * d_numerator + progress
            estimate = options.d_coef * d_numerator / s_norm
            begun = np.maximum(d, estimate) if d == options.d0 else d
            d_max[...] = np.maximum(d_max, estimate)
            d[...] = np.minimum(d_max, begun * options.growth_rate)
            k += 1
        self.eps *= float(d)

    def __call__(self, grad: Chunk, weight: Chunk, exp_avg: Chunk, exp_avg_sq: Chunk, s: Chunk) -> Chunk:
        grad, spare, (beta1, beta2) = grad + self.l2 * weight, np.empty_like(s), self.options.betas
        if self.moves:
            average(exp_avg, beta1, 1 - beta1, scaled := self.d * grad, spare)
            average_square(exp_avg_sq, beta2, 1 - beta2, scaled, spare)
            average(s, _beta3(self.options), self.s_gain, grad, spare)
        step: Chunk = self.rate * (exp_avg / root(exp_avg_sq, 0, self.eps, spare))
        decays = ~are_opposed(step, weight) if self.options.cautious_weight_decay else True
        return np.add(self.rate * self.decay * weight, step, out=step, where=decays)


RULE = Rule(
    "Prodigy",
    lr=1.0,
    options={"betas": (0.9, 0.999), "beta3": Option(None, or_none(fraction), none_as_nan), "eps": 1e-8}
    | {"bias_correction": False, "safeguard_warmup": False, "d0": Option(1e-6, positive, shapes_state="s")}
    | {"d_coef": 1.0, "growth_rate": Option(math.inf, within("a number >= 1, or inf", lambda x: x >= 1))}
    | {"decoupled_weight_decay": True},
    states=[
        *("exp_avg", "exp_avg_sq", "s", State("p0", start="param", only_summed=True)),
        *(State(name, start="d0", per="optimizer") for name in ("d", "d_max")),
        State("d_numerator", per="optimizer", proportional_to="s"),
        State("k", per="optimizer"),
    ],
    cuda=KERNELS / "rules/prodigy.cuh",
    formula=Formula,
    needs_step=False,
    aliases={"use_bias_correction": "bias_correction", "decouple": "decoupled_weight_decay"},
    reads_weights=True,
    owns_weight_decay=True,
    special={"cautious_weight_decay": True},
    sums=Sums(2, reads=["param", "s", "p0"], over="all"),
)


class Prodigy(Optimizer, rule=RULE):
    """Prodigy (Mishchenko and Defazio, 2024): Adam that finds its own learning rate. Leave `lr` at 1.

        γ = d·lr                                With bias_correction: times √(1 − β₂ᵏ) / (1 − β₁ᵏ)
        m ← β₁·m + (1 − β₁)·d·g
        v ← β₂·v + (1 − β₂)·(d·g)²
        s ← β₃·s + (d / d0)·γ·g                 With safeguard_warmup: d for γ
        N ← β₃·N + (d / d0)·γ·Σ g·(p₀ − p)      The sums are over all arrays.
        h = d_coef·N / Σ|s|                     If d is still d0: d ← max(d, h)
        D ← max(D, h)                           d ← min(D, d·growth_rate)
        p ← (1 − γ·weight_decay)·p − γ·m / (√v + d·eps)

    Parameters
    ----------
    betas
        The decay rates of the moving averages, each in [0, 1).
    beta3
        The decay of N and s. None is √β₂.
    eps
        Keeps the denominator above 0.
    bias_correction
        Correct the moments for their start at 0, as Adam does.
    safeguard_warmup
        Keeps a warmup of `lr` from inflating d.
    d0
        The first estimate d.
    d_coef
        Multiplies the estimates. Tune this, and not `lr`.
    growth_rate
        The most that d is multiplied by in one step.

    Notes
    -----
    The state is ``exp_avg`` (m), ``exp_avg_sq`` (v), ``s`` and ``p0``, the first weights. All parameters share the
    numbers ``d``, ``d_max`` (D), ``d_numerator`` (N) and ``k``, which follow the first group's options and stay on
    the device. The formula is prodigyopt's: while Σ|s| is 0 the weights and those numbers stay, and an array with a
    learning rate of 0 keeps its state. At β₁ = 0, prodigyopt puts the new d into m, and this keeps the
    formula. When a part of s is reset or pruned, N shrinks with it. There is no step function, since state is shared.

    References
    ----------
    Prodigy: An Expeditiously Adaptive Parameter-Free Learner.
    <https://arxiv.org/abs/2306.06101>

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> opt = og.Prodigy(w := np.ones(2))
    >>> for _ in range(300):
    ...     opt.step(w - [3, -5])
    >>> w.round(2), bool(opt.state[0]["d"] > 0.1)
    (array([ 3., -5.]), True)
    """
