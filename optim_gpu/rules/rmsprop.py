"""RMSprop, plain or centered, with momentum."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..function import step_function
from ..optimizer import Optimizer
from ..options import Option
from ..options.checks import flag, fraction
from ..rule import KERNELS, Chunk, Options, Rule, Tick
from ..rule.parts import State
from .arithmetic import average, average_square, root, square


class Formula(NamedTuple):
    lr_inside: float
    lr_outside: float
    rho: float
    one_minus_rho: float
    eps_inside: float
    eps_outside: float
    momentum: float

    @classmethod
    def prepare(cls, options: Options, tick: Tick) -> Formula:
        rates = (tick.lr, 1.0) if options.lr_in_momentum else (1.0, tick.lr)
        eps_inside, eps_outside = (options.eps, 0.0) if options.eps_in_sqrt else (0.0, options.eps)
        return cls(*rates, options.rho, 1 - options.rho, eps_inside, eps_outside, options.momentum)

    def apply(
        self,
        grad: Chunk,
        square_avg: Chunk,
        momentum_buffer: Chunk | None,
        grad_avg: Chunk | None,
        out: Chunk,
        spare: Chunk,
    ) -> None:
        average_square(square_avg, self.rho, self.one_minus_rho, grad, spare)
        variance = square_avg
        if grad_avg is not None:
            average(grad_avg, self.rho, self.one_minus_rho, grad, spare)
            # Rounding can take the difference below zero when the gradient is steady.
            variance = np.maximum(np.subtract(square_avg, square(grad_avg, out), out=out), 0, out=out)
        direction = np.divide(grad, root(variance, self.eps_inside, self.eps_outside, out), out=out)
        if self.lr_inside != 1:
            direction *= self.lr_inside
        if momentum_buffer is not None:
            momentum_buffer *= self.momentum
            momentum_buffer += direction
            direction = momentum_buffer
        np.multiply(direction, self.lr_outside, out=out)


_INSIDE = {"rho": 0.9, "eps_in_sqrt": True, "lr_in_momentum": True}
RULE = Rule(
    "RMSprop",
    lr=1e-2,
    options={
        "rho": Option(0.99, fraction),
        "eps": 1e-8,
        "momentum": 0.0,
        "centered": False,
        "eps_in_sqrt": False,
        "lr_in_momentum": Option(False, flag, shapes_state="momentum_buffer"),
        "initial_accumulator_value": 0.0,
    },
    states=(
        State("square_avg", start="initial_accumulator_value"),
        State("momentum_buffer", needed_by="momentum", kept_if_passed=True),
        State("grad_avg", needed_by="centered"),
    ),
    cuda=KERNELS / "rules/rmsprop.cuh",
    formula=Formula,
    needs_step=False,
    conventions={
        "torch": {},
        "caffe2": {**_INSIDE, "eps": 1e-5},
        "singa": {"rho": 0.95, "eps_in_sqrt": True},
        "nntrainer": {"lr": 1e-3, "rho": 0.9, "eps": 1e-7},
        "tensorflow": {**_INSIDE, "eps": 1e-10, "initial_accumulator_value": 1},
        "keras": {**_INSIDE, "lr": 1e-3, "eps": 1e-7, "decoupled_weight_decay": True},
        "optax": _INSIDE,
    },
    aliases={"alpha": "rho"},
    # The centered form subtracts these two, which are nearly equal on steady gradients.
    narrowest=lambda options: dict.fromkeys(("square_avg", "grad_avg"), "float32") if options.centered else {},
).with_squares("square_avg")


class RMSprop(Optimizer, rule=RULE):
    """RMSprop (Tieleman and Hinton, 2012), and its centered form (Graves, 2013).

        v ← rho·v + (1 − rho)·g²
        b ← momentum·b + g / (√v + eps)
        p ← p − lr·b

    Parameters
    ----------
    rho
        The decay rate of the moving averages, in [0, 1].
    eps
        Keeps the denominator above 0.
    momentum
        At 0 there is no buffer, and b is the last term alone.
    centered
        Keep ``a ← rho·a + (1 − rho)·g``, and use ``max(v − a², 0)`` for v.
    eps_in_sqrt
        Divide by ``√(v + eps)``.
    lr_in_momentum
        Use ``b ← momentum·b + lr·g / (√v + eps)`` and ``p ← p − b``.
    initial_accumulator_value
        The first value of v.

    Notes
    -----
    The state is ``square_avg`` (v), ``momentum_buffer`` (b) and ``grad_avg`` (a). The default formula is
    torch's. TensorFlow, Keras, optax and Caffe2 have both `eps_in_sqrt` and `lr_in_momentum`.
    torch's name for `rho` is ``alpha``.

    References
    ----------
    Neural Networks for Machine Learning, lecture 6.
    <https://www.cs.toronto.edu/~tijmen/csc321/slides/lecture_slides_lec6.pdf>

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w = np.ones(2)
    >>> og.RMSprop(w, lr=0.01).step(np.array([1.0, -2.0]))
    >>> w.round(4)
    array([0.9, 1.1])
    """


rmsprop_step = step_function(
    RULE,
    """A `momentum_buffer` that is passed is updated even at momentum 0, as in Caffe2. Zeros in `square_avg`
    take `initial_accumulator_value` at ``step=1``.

    >>> w, g, v = np.ones(2), np.array([1.0, -2.0]), np.zeros(2)
    >>> og.rmsprop_step(w, g, v, lr=0.01)
    >>> w.round(4)
    array([0.9, 1.1])
    """,
)
