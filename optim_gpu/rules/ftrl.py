"""FTRL."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..function import step_function
from ..optimizer import Optimizer
from ..options import Option
from ..options.checks import non_negative, non_positive
from ..rule import KERNELS, Chunk, Options, Rule, Tick
from ..rule.parts import State


class Formula(NamedTuple):
    moves: float
    per_lr: float
    exponent: float
    shrinkage: float
    l1: float
    offset: float

    @classmethod
    def prepare(cls, options: Options, tick: Tick) -> Formula:
        moves, per_lr = (1, 1 / tick.lr) if tick.lr else (0, 0)
        offset = max(options.beta * per_lr + 2 * options.l2, float(np.finfo(tick.dtype).tiny))
        kind = _Retroactive if options.retroactive_lr else cls
        return kind(moves, per_lr, -options.lr_power, 2 * options.l2_shrinkage * moves, options.l1, offset)

    def apply(self, grad: Chunk, weight: Chunk, accumulator: Chunk, linear: Chunk, out: Chunk, spare: Chunk) -> None:
        out[...] = self.new_weight(grad, weight, accumulator, linear) if self.moves else weight

    def new_weight(self, grad: Chunk, weight: Chunk, accumulator: Chunk, linear: Chunk) -> Chunk:
        accumulator += grad * grad
        stiffness, l1 = accumulator**self.exponent * self.per_lr + self.offset, self.l1
        penalty = np.where(weight == 0, np.clip(linear, -l1, l1), -l1 * np.sign(weight))
        pull = self.shrinkage * weight + grad
        linear[...] = penalty + pull - stiffness * weight
        return np.where(abs(linear) < l1, 0, weight + (np.clip(linear, -l1, l1) - penalty - pull) / stiffness)


class _Retroactive(Formula):
    def new_weight(self, grad: Chunk, weight: Chunk, accumulator: Chunk, linear: Chunk) -> Chunk:
        before = accumulator**self.exponent
        accumulator += grad * grad
        after = accumulator**self.exponent
        linear += ((before - after) * self.per_lr + self.shrinkage) * weight + grad
        new: Chunk = (np.clip(linear, -self.l1, self.l1) - linear) / (after * self.per_lr + self.offset)
        return new


_PENALTY = Option(0.0, non_negative, shapes_state="linear", free_under="retroactive_lr")


def _rule(retroactive_lr: bool) -> Rule:
    return Rule(
        "FTRL",
        lr=1e-3,
        options={"lr_power": Option(-0.5, non_positive, shapes_state="linear"), "initial_accumulator_value": 0.1}
        | {"l1": _PENALTY, "l2": _PENALTY, "l2_shrinkage": 0.0}
        | {"beta": 0.0, "retroactive_lr": retroactive_lr, "decoupled_weight_decay": True},
        states=[State("accumulator", start="initial_accumulator_value"), "linear"],
        cuda=KERNELS / "rules/ftrl.cuh",
        formula=Formula,
        needs_step=False,
        conventions={"keras": {"retroactive_lr": True}},
        aliases={"learning_rate_power": "lr_power"}
        | {f"{name}_regularization_strength": name for name in ("l1", "l2", "l2_shrinkage")},
        reads_weights=True,
        sets_weights=True,
        special={"lr_power": -0.5, "retroactive_lr": True},
        narrowest=lambda options: {"linear": "float32"},  # It never forgets, and so would add up all rounding noise.
    )


RULE = _rule(retroactive_lr=False)


class FTRL(Optimizer, rule=RULE):
    """FTRL-Proximal (McMahan et al., 2013): an Adagrad for sparse models, whose L1 penalty gives exact zeros.

        n ← n + g²
        q = (nᵏ + beta) / lr + 2·l2             k = −lr_power
        r = −l1·sign(p)                         Where p is 0: r = clamp(z, −l1, l1)
        z ← r + g + 2·l2_shrinkage·p − q·p
        p ← (clamp(z, −l1, l1) − z) / q

    Parameters
    ----------
    lr_power
        How the learning rate falls with the accumulator: at most 0. Any other than -0.5 is slower.
    initial_accumulator_value
        The first value of n.
    l1, l2
        The strengths of the two penalties. They can change during a run only with `retroactive_lr`.
    l2_shrinkage
        An L2 penalty that acts only on the weights that have a gradient.
    beta
        Is added to the denominator, as in the paper.
    retroactive_lr
        Use Keras's ``z ← z + g + 2·l2_shrinkage·p − (n′ᵏ − nᵏ)·p / lr``, where n′ is the new n. The weights then
        follow from z alone: a new learning rate rescales them, and their starting values are forgotten.

    Notes
    -----
    The state is ``accumulator`` (n) and ``linear`` (z). This is the paper's ``z ← z + g − σ·p``, in which σ is
    the rise in q since the weight's last step, written so that the last q need not be kept. It goes on from trained
    weights, which `l1` and `l2` do not shrink by themselves. A step at a learning rate of 0 changes nothing,
    and `lr_mult` cannot be an array.

    References
    ----------
    Ad Click Prediction: a View from the Trenches.
    <https://research.google.com/pubs/archive/41159.pdf>

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w = np.zeros(2)
    >>> og.FTRL(w, lr=0.1, l1=1.5).step(np.array([1.0, -2.0]))
    >>> w.round(4)
    array([0.    , 0.0247])
    """


ftrl_step = step_function(
    _rule(retroactive_lr=True),
    """By default it is Keras's.

    Zeros in `accumulator` take `initial_accumulator_value` at ``step=1``. Without `step`, fill it yourself.

    >>> w, g = np.zeros(2), np.array([1.0, -2.0])
    >>> og.ftrl_step(w, g, np.full(2, 0.1), np.zeros(2), lr=0.1, l1=1.5)
    >>> w.round(4)
    array([0.    , 0.0247])
    """,
)
