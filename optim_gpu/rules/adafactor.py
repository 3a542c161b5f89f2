"""Adafactor."""

from __future__ import annotations

import math

import numpy as np

from ..function import step_function
from ..optimizer import Optimizer
from ..options import Option
from ..options.checks import at_least_one, non_positive
from ..rule import KERNELS, Chunk, Options, Rule, Tick
from ..rule.parts import State, Sums
from .arithmetic import average, power


class Formula:
    def __init__(self, options: Options, tick: Tick) -> None:
        limits = np.finfo(tick.dtype)
        eps = float(limits.eps) if options.eps[0] is None else options.eps[0]
        self.eps, self.least_variance = max(eps, float(limits.tiny)), max(eps * eps, float(limits.tiny))
        self.options, self.root_size, self.take = options, math.sqrt(tick.size), power(tick.step, options.beta2_decay)
        self.rate = min(tick.lr, 1 / math.sqrt(tick.step)) if options.relative_step else tick.lr

    def margin_term(self, grad: Chunk) -> Chunk:
        return np.square(grad)

    def update_row(self, mean: Chunk, row_var: Chunk) -> None:
        average(row_var, 1 - self.take, self.take, mean, mean)

    def update_column(self, mean: Chunk, col_var: Chunk | None, variance: Chunk) -> None:
        average(variance if col_var is None else col_var, 1 - self.take, self.take, mean, mean)

    def direction(self, grad: Chunk, row_var: Chunk, col_var: Chunk, variance: Chunk | None, row_mean: Chunk) -> Chunk:
        estimate = row_var / np.maximum(row_mean, self.eps) * col_var if variance is None else variance
        direction: Chunk = grad / np.sqrt(np.maximum(estimate, self.least_variance))
        return direction

    def terms(self, grad: Chunk, weight: Chunk, *state: Chunk) -> tuple[Chunk, Chunk]:
        return weight, self.direction(grad, *state)

    def adapt(self, weights_norm: float, direction_norm: float) -> None:
        if self.root_size:
            scale = np.maximum(self.options.eps[1], weights_norm / self.root_size) if self.options.relative_step else 1
            self.rate = float(self.rate * scale / np.maximum(direction_norm / (self.root_size * self.options.d), 1))

    def __call__(self, grad: Chunk, *state: Chunk) -> Chunk:
        return self.rate * self.direction(grad, *state)


RULE = Rule(
    "Adafactor",
    lr=1e-2,
    options={"beta2_decay": Option(-0.8, non_positive), "eps": (None, 1e-3), "d": Option(1.0, at_least_one)}
    | {"relative_step": True, "decoupled_weight_decay": True},
    states=[
        State("row_var", per="row", kept_for=lambda shape: len(shape) > 1, with_mean=True),
        State("col_var", per="column", kept_for=lambda shape: len(shape) > 1),
        State("variance", per="column", kept_for=lambda shape: len(shape) < 2),
    ],
    cuda=KERNELS / "rules/adafactor.cuh",
    formula=Formula,
    conventions={"torch": {}},
    aliases={"clip_threshold": "d"},
    sums=Sums(2, reads=["param", "row_var", "col_var", "variance"], norms=True),
    row_axis=-2,
)


class Adafactor(Optimizer, rule=RULE):
    """Adafactor (Shazeer and Stern, 2018): an adaptive rule that keeps only a row and a column for each matrix.

        R ← ρ·R + (1 − ρ)·the row's mean of g²              ρ = 1 − t^beta2_decay
        C ← ρ·C + (1 − ρ)·the column's mean of g²
        V = R·C / max(mean R, ε₁)                           Below two axes: V ← ρ·V + (1 − ρ)·g²
        u = g / √max(V, ε₁²)
        α = max(ε₂, rms p)·min(lr, 1 / √t)
        p ← (1 − lr·weight_decay)·p − α·u / max(1, rms u / d)

    Parameters
    ----------
    beta2_decay
        How quickly ρ approaches 1: at most 0.
    eps
        ε₁ and ε₂. None as the first is the machine epsilon of the type that the step computes in.
    d
        The limit for the step's root mean square: at least 1.
    relative_step
        With False, α is `lr`. With ``eps=(1e-15, 0)`` too, this is the Adafactor of Hugging Face's Trainer.

    Notes
    -----
    The state is ``row_var`` (R) and ``col_var`` (C) for the last two axes, or ``variance`` (V) below two axes. The
    form is torch's.

    References
    ----------
    Adafactor: Adaptive Learning Rates with Sublinear Memory Cost.
    <https://arxiv.org/abs/1804.04235>

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w, g = np.ones((2, 2)), np.array([[1.0, -2.0], [3.0, 1.0]])
    >>> og.Adafactor(w, lr=0.1).step(g)
    >>> w.round(2)
    array([[0.95, 1.15],
           [0.89, 0.95]])
    """


adafactor_step = step_function(
    RULE,
    """`step` counts from 1, and is required. Weights of shape (…, r, c) take `row_var` of shape (…, r, 1) and `col_var`
    of shape (…, 1, c), and others take `variance`. All are C-contiguous. In lists, None fills the gaps.

    >>> w, g = np.ones((2, 2)), np.array([[1.0, -2.0], [3.0, 1.0]])
    >>> og.adafactor_step(w, g, np.zeros((2, 1)), np.zeros((1, 2)), step=1, lr=0.1)
    >>> w.round(2)
    array([[0.95, 1.15],
           [0.89, 0.95]])
    """,
)
