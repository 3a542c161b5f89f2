"""Stochastic gradient descent, with momentum."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..function import step_function
from ..optimizer import Optimizer
from ..options import Option
from ..options.checks import flag, fraction
from ..rule import KERNELS, Chunk, Options, Rule, Tick
from ..rule.parts import State


class Formula(NamedTuple):
    lr_inside: float
    lr_outside: float
    momentum: float
    gain: float
    first: bool
    nesterov: bool

    @classmethod
    def prepare(cls, options: Options, tick: Tick) -> Formula:
        rates = (tick.lr, 1.0) if options.lr_in_momentum else (1.0, tick.lr)
        return cls(*rates, options.momentum, 1 - options.dampening, tick.first, options.nesterov)

    def apply(self, grad: Chunk, momentum_buffer: Chunk | None, out: Chunk, spare: Chunk) -> None:
        direction = grad if self.lr_inside == 1 else np.multiply(grad, self.lr_inside, out=out)
        if momentum_buffer is not None:
            if self.first:
                momentum_buffer[...] = direction
            else:
                momentum_buffer *= self.momentum
                momentum_buffer += direction if self.gain == 1 else np.multiply(direction, self.gain, out=spare)
            if self.nesterov:
                direction = np.add(np.multiply(momentum_buffer, self.momentum, out=spare), direction, out=out)
            else:
                direction = momentum_buffer
        np.multiply(direction, self.lr_outside, out=out)


def _check(options: Options) -> None:
    if options.dampening and (options.nesterov or options.lr_in_momentum):
        raise ValueError(f"dampening: expected 0 with nesterov or lr_in_momentum, found {options.dampening}")


RULE = Rule(
    "SGD",
    lr=1e-3,
    options={
        "momentum": 0.0,
        "dampening": Option(0.0, fraction),
        "nesterov": False,
        "lr_in_momentum": Option(False, flag, shapes_state="momentum_buffer"),
    },
    states=(State("momentum_buffer", needed_by="momentum"),),
    cuda=KERNELS / "rules/sgd.cuh",
    formula=Formula,
    check=_check,
    needs_step=lambda options: bool(options.momentum and options.dampening),
    conventions={
        "torch": {},
        "caffe2": {"lr_in_momentum": True},
        "singa": {"lr_in_momentum": True},
        "nntrainer": {"lr": 1e-4},
        "tensorflow": {},
        "keras": {"lr": 1e-2, "lr_in_momentum": True, "decoupled_weight_decay": True},
        "optax": {},
    },
).with_squares()


class SGD(Optimizer, rule=RULE):
    """Stochastic gradient descent, with momentum (Polyak, 1964; Sutskever et al., 2013).

        b ← momentum·b + (1 − dampening)·g      but b ← g on the buffer's first use
        p ← p − lr·b

    Parameters
    ----------
    momentum
        At 0 the step is ``lr·g``, and a buffer is neither made nor changed.
    dampening
        In [0, 1]. Refused with `nesterov` or `lr_in_momentum`.
    nesterov
        Step by ``lr·(g + momentum·b)``.
    lr_in_momentum
        Use ``b ← momentum·b + lr·g`` and ``p ← p − b``.

    Notes
    -----
    The state is ``momentum_buffer``. The default formula is torch's. Keras, Caffe2 and SINGA keep the
    learning rate in the buffer, which gives other results only when it changes.

    References
    ----------
    On the importance of initialization and momentum in deep learning.
    <https://proceedings.mlr.press/v28/sutskever13.pdf>

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w = np.ones(2)
    >>> og.SGD(w, lr=0.1, momentum=0.9).step(np.array([1.0, -2.0]))
    >>> w.round(4)
    array([0.9, 1.2])
    """


sgd_step = step_function(
    RULE,
    """``step=1`` marks the buffer's first use, which overwrites it. Dampening requires `step`.

    >>> w, g, b = np.ones(2), np.array([1.0, -2.0]), np.zeros(2)
    >>> og.sgd_step(w, g, b, lr=0.1, momentum=0.9)
    >>> w.round(4)
    array([0.9, 1.2])
    """,
)
