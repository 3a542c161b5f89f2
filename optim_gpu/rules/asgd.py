"""Averaged SGD."""

from __future__ import annotations

from ..function import step_function
from ..optimizer import Optimizer
from ..rule import KERNELS, Chunk, Options, Rule, Tick
from ..rule.parts import State
from .arithmetic import power


class Formula:
    def __init__(self, options: Options, tick: Tick, eta: Chunk, mu: Chunk) -> None:
        self.rate, self.take = (tick.lr, 1.0) if tick.step == 1 else (float(eta), float(mu))
        self.lambd = options.lambd
        eta[...] = tick.lr / power(1 + options.lambd * tick.lr * tick.step, options.alpha)
        mu[...] = 1 / max(1, tick.step - options.t0)

    def __call__(self, grad: Chunk, weight: Chunk, ax: Chunk) -> Chunk:
        return self.rate * (self.lambd * weight + grad if self.lambd else grad)

    def follow(self, weight: Chunk, ax: Chunk) -> None:
        ax[...] = weight if self.take == 1 else ax + self.take * (weight - ax)


RULE = Rule(
    "ASGD",
    lr=1e-2,
    options={"lambd": 1e-4, "alpha": 0.75, "t0": 1e6},
    states=[State("ax", start="param"), State("eta", per="array"), State("mu", start=1, per="array")],
    cuda=KERNELS / "rules/asgd.cuh",
    formula=Formula,
    conventions={"torch": {}},
    reads_weights=True,
    follows_weights=True,
    average=lambda options, weights, state: state["ax"],
)


class ASGD(Optimizer, rule=RULE):
    """Averaged SGD (Polyak and Juditsky, 1992): SGD with a falling learning rate, and the mean of its weights.

        p ← (1 − lambd·η)·p − η·g               η starts as lr, and w as 1
        a ← a + w·(p − a)
        η ← lr / (1 + lambd·lr·t)^alpha         w ← 1 / max(1, t − t0)

    Parameters
    ----------
    lambd
        Decays the weights, and the learning rate.
    alpha
        The power by which the learning rate falls.
    t0
        The step at which averaging begins.

    Notes
    -----
    The state is ``ax`` (a), and the numbers ``eta`` (η) and ``mu`` (w). The formula is torch's, so a new
    learning rate takes effect one step later. ``with opt.averaged():`` puts ``ax`` into the weights.

    References
    ----------
    Acceleration of Stochastic Approximation by Averaging.

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w = np.ones(2)
    >>> og.ASGD(w, lr=0.1).step(np.array([1.0, -2.0]))
    >>> w.round(4)
    array([0.9, 1.2])
    """


asgd_step = step_function(
    RULE,
    """`step` counts from 1, and is required. `eta` and `mu` are float32 or float64 arrays of one element for each
    parameter. The first step sets them.

    >>> w, g = np.ones(2), np.array([1.0, -2.0])
    >>> og.asgd_step(w, g, w.copy(), np.zeros(1), np.ones(1), step=1, lr=0.1)
    >>> w.round(4)
    array([0.9, 1.2])
    """,
)
