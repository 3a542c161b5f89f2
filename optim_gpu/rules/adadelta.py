"""Adadelta."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..function import step_function
from ..optimizer import Optimizer
from ..options import Option
from ..options.checks import fraction
from ..rule import KERNELS, Chunk, Options, Rule, Tick
from .arithmetic import average_square, root


class Formula(NamedTuple):
    lr: float
    rho: float
    one_minus_rho: float
    eps: float

    @classmethod
    def prepare(cls, options: Options, tick: Tick) -> Formula:
        return cls(tick.lr, options.rho, 1 - options.rho, options.eps)

    def apply(self, grad: Chunk, square_avg: Chunk, acc_delta: Chunk, out: Chunk, spare: Chunk) -> None:
        average_square(square_avg, self.rho, self.one_minus_rho, grad, spare)
        delta = np.divide(root(acc_delta, self.eps, 0, out), root(square_avg, self.eps, 0, spare), out=out)
        delta *= grad
        average_square(acc_delta, self.rho, self.one_minus_rho, delta, spare)
        if self.lr != 1:
            out *= self.lr


RULE = Rule(
    "Adadelta",
    lr=1.0,
    options={"rho": Option(0.9, fraction), "eps": 1e-6},
    states=["square_avg", "acc_delta"],
    cuda=KERNELS / "rules/adadelta.cuh",
    formula=Formula,
    needs_step=False,
    conventions={
        "torch": {},
        "tensorflow": {"lr": 1e-3, "rho": 0.95, "eps": 1e-8},
        "keras": {"lr": 1e-3, "rho": 0.95, "eps": 1e-7, "decoupled_weight_decay": True},
        "optax": {},
    },
).with_squares("square_avg", "acc_delta")


class Adadelta(Optimizer, rule=RULE):
    """Adadelta (Zeiler, 2012).

        v ← rho·v + (1 − rho)·g²
        d = g·√(u + eps) / √(v + eps)
        u ← rho·u + (1 − rho)·d²
        p ← p − lr·d

    Parameters
    ----------
    rho
        The decay rate of the moving averages, in [0, 1].
    eps
        Keeps the denominator above 0.

    Notes
    -----
    The state is ``square_avg`` (v) and ``acc_delta`` (u). The learning rate stays out of u.
    TensorFlow and Keras have the same formula, but default to a learning rate of 1e-3.

    References
    ----------
    ADADELTA: An Adaptive Learning Rate Method.
    <https://arxiv.org/abs/1212.5701>

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w = np.ones(2)
    >>> og.Adadelta(w).step(np.array([1.0, -2.0]))
    >>> w.round(4)
    array([0.9968, 1.0032])
    """


adadelta_step = step_function(
    RULE,
    """The result does not depend on `step`.

    >>> w, g, v, u = np.ones(2), np.array([1.0, -2.0]), np.zeros(2), np.zeros(2)
    >>> og.adadelta_step(w, g, v, u)
    >>> w.round(4)
    array([0.9968, 1.0032])
    """,
)
