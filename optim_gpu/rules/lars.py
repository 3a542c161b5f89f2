"""LARS."""

from __future__ import annotations

import math

from ..function import step_function
from ..optimizer import Optimizer
from ..rule import KERNELS, Chunk, Options, Rule, Tick
from ..rule.parts import Sums


class Formula:
    def __init__(self, options: Options, tick: Tick) -> None:
        self.options, self.lift, self.rate = options, 1.0, tick.lr

    def terms(self, grad: Chunk, weight: Chunk) -> tuple[Chunk, Chunk]:
        return weight, grad

    def adapt(self, weights_norm: float, grad_norm: float) -> None:
        if self.options.trust_ratio and weights_norm != 0 and grad_norm != 0:
            grad_norm += self.options.eps
            # A tiny gradient can take a rate that its type cannot hold.
            self.lift = 1 / math.sqrt(grad_norm) if grad_norm < 1e-15 else 1
            self.rate = self.rate * self.options.trust_coefficient * weights_norm / (grad_norm * self.lift)

    def __call__(self, grad: Chunk, momentum_buffer: Chunk) -> Chunk:
        scaled, momentum = grad * self.lift * self.rate, self.options.momentum
        momentum_buffer *= momentum
        momentum_buffer += scaled
        return momentum * momentum_buffer + scaled if self.options.nesterov else momentum_buffer


RULE = Rule(
    "LARS",
    lr=1.0,
    options={"momentum": 0.9, "nesterov": False, "trust_coefficient": 1e-3, "eps": 0.0, "trust_ratio": True},
    states=["momentum_buffer"],
    cuda=KERNELS / "rules/lars.cuh",
    formula=Formula,
    needs_step=False,
    conventions={"optax": {}},
    sums=Sums(2, reads=["param"], norms=True),
)


class LARS(Optimizer, rule=RULE):
    """LARS (You et al., 2017): SGD with momentum, with each array's gradient scaled to its weights' norm.

        u = lr·g·trust_coefficient·‖p‖ / (‖g‖ + eps)        u = lr·g if either norm is 0.
        b ← momentum·b + u
        p ← p − b                                           With Nesterov's momentum: p − momentum·b − u

    Parameters
    ----------
    momentum
        How much of the buffer is kept.
    nesterov
        Use Nesterov's momentum.
    trust_coefficient
        The step's norm as a share of the weights', at a learning rate of 1.
    eps
        Is added to the gradient's norm.
    trust_ratio
        With False, u = lr·g, without `trust_coefficient`. It is for a group of biases and gains.

    Notes
    -----
    The state is ``momentum_buffer`` (b). The formula is optax's, which has no default learning rate. g includes
    `weight_decay`.

    References
    ----------
    Large Batch Training of Convolutional Networks.
    <https://arxiv.org/abs/1708.03888>

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w = np.ones(2)
    >>> og.LARS(w, trust_coefficient=0.1).step(np.array([1.0, -2.0]))
    >>> w.round(4)
    array([0.9368, 1.1265])
    """


lars_step = step_function(
    RULE,
    """Each array has its own norms.

    >>> w, g = np.ones(2), np.array([1.0, -2.0])
    >>> og.lars_step(w, g, np.zeros(2), trust_coefficient=0.1)
    >>> w.round(4)
    array([0.9368, 1.1265])
    """,
)
