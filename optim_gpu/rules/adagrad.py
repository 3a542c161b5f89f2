"""Adagrad."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..function import step_function
from ..optimizer import Optimizer
from ..rule import KERNELS, Chunk, Options, Rule, Tick
from ..rule.parts import State
from .arithmetic import root, square


class Formula(NamedTuple):
    lr: float
    eps_inside: float
    eps_outside: float

    @classmethod
    def prepare(cls, options: Options, tick: Tick) -> Formula:
        eps = (options.eps, 0.0) if options.eps_in_sqrt else (0.0, options.eps)
        return cls(tick.lr / (1 + (tick.step - 1) * options.lr_decay), *eps)

    def apply(self, grad: Chunk, sum: Chunk, out: Chunk, spare: Chunk) -> None:
        sum += square(grad, out)
        np.divide(grad, root(sum, self.eps_inside, self.eps_outside, out), out=out)
        out *= self.lr


OPTIONS = {"eps": 1e-10, "lr_decay": 0.0, "eps_in_sqrt": False, "initial_accumulator_value": 0.0}
_OPTAX = {"eps": 1e-7, "eps_in_sqrt": True, "initial_accumulator_value": 0.1}
RULE = Rule(
    "Adagrad",
    lr=1e-2,
    options=OPTIONS,
    states=(State("sum", start="initial_accumulator_value"),),
    cuda=KERNELS / "rules/adagrad.cuh",
    formula=Formula,
    needs_step=lambda options: bool(options.lr_decay),
    conventions={
        "torch": {},
        "singa": {"eps": 1e-8, "eps_in_sqrt": True},
        "tensorflow": {"eps": 0, "initial_accumulator_value": 0.1},
        "keras": {**_OPTAX, "lr": 1e-3, "decoupled_weight_decay": True},
        "optax": _OPTAX,
    },
).with_squares("sum")


class Adagrad(Optimizer, rule=RULE):
    """Adagrad (Duchi et al., 2011).

        s ← s + g²
        p ← p − lr / (1 + (t − 1)·lr_decay) · g / (√s + eps)

    Parameters
    ----------
    eps
        Keeps the denominator above 0.
    lr_decay
        How quickly the learning rate falls with the steps.
    eps_in_sqrt
        Divide by ``√(s + eps)``.
    initial_accumulator_value
        The first value of s.

    Notes
    -----
    The state is ``sum`` (s). The default formula is torch's. Keras and optax have `eps_in_sqrt`, and start
    s at 0.1.

    References
    ----------
    Adaptive Subgradient Methods for Online Learning and Stochastic Optimization.
    <https://jmlr.org/papers/v12/duchi11a.html>

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w = np.ones(2)
    >>> og.Adagrad(w, lr=0.1).step(np.array([1.0, -2.0]))
    >>> w.round(4)
    array([0.9, 1.1])
    """


adagrad_step = step_function(
    RULE,
    """`lr_decay` requires `step`. So does `initial_accumulator_value`, which zeros in `sum` take at step 1.

    >>> w, g, s = np.ones(2), np.array([1.0, -2.0]), np.zeros(2)
    >>> og.adagrad_step(w, g, s, lr=0.1)
    >>> w.round(4)
    array([0.9, 1.1])
    """,
)
