"""Rprop."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..function import step_function
from ..optimizer import Optimizer
from ..rule import KERNELS, Chunk, Options, Rule, Tick


class Formula(NamedTuple):
    lr: float
    shrink: float
    grow: float
    least: float
    most: float

    @classmethod
    def prepare(cls, options: Options, tick: Tick) -> Formula:
        (shrink, grow), (least, most) = options.etas, options.step_sizes
        return cls(tick.lr, shrink, grow, max(least, float(np.finfo(tick.dtype).tiny)), most)

    def apply(self, grad: Chunk, prev: Chunk, step_size: Chunk, out: Chunk, spare: Chunk) -> None:
        agreement = np.multiply(np.sign(grad, out=spare), prev, out=spare)
        step_size[step_size == 0] = self.lr
        np.multiply(step_size, self.grow, out=step_size, where=agreement > 0)
        np.multiply(step_size, self.shrink, out=step_size, where=agreement < 0)
        np.clip(step_size, self.least, self.most, out=step_size, where=True if self.lr else step_size != 0)
        prev[...] = np.where(agreement < 0, 0, grad)
        np.multiply(step_size, np.sign(prev, out=out), out=out)


def _check(options: Options) -> None:
    if not 0 < options.etas[0] < 1 < options.etas[1]:
        raise ValueError(f"etas: expected 0 < etas[0] < 1 < etas[1], found {options.etas}")
    if options.step_sizes[0] > options.step_sizes[1] or not options.step_sizes[1]:
        raise ValueError(f"step_sizes: expected the least, and then a greatest above 0; found {options.step_sizes}")


RULE = Rule(
    "Rprop",
    lr=1e-2,
    options={"etas": (0.5, 1.2), "step_sizes": (1e-6, 50.0)},
    states=["prev", "step_size"],
    cuda=KERNELS / "rules/rprop.cuh",
    formula=Formula,
    check=_check,
    needs_step=False,
    conventions={"torch": {}},
    stops_at_bounds=True,
).with_rate_as_start_of("step_size")


class Rprop(Optimizer, rule=RULE):
    """Rprop (Riedmiller and Braun, 1993): a step size for each weight, which grows while its gradient keeps its sign.

        Δ ← clamp(Δ·η, *step_sizes)             η is etas[1] if g·prev > 0, etas[0] if g·prev < 0, else 1
        prev ← 0 if g·prev < 0, else g
        p ← p − Δ·sign(prev)

    Parameters
    ----------
    etas
        The factors by which a step size shrinks and grows.
    step_sizes
        The least and the greatest step size.

    Notes
    -----
    The state is ``prev`` and ``step_size`` (Δ). The formula is torch's. A step size of 0 has not begun, and takes
    the first learning rate that is not 0. So a schedule is refused, and so is another `lr` before a `reset`. A gradient
    that pushes a weight against its bound counts as 0. Rprop is meant for full batches.

    References
    ----------
    A Direct Adaptive Method for Faster Backpropagation Learning: The RPROP Algorithm.

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w = np.ones(2)
    >>> og.Rprop(w, lr=0.1).step(np.array([1.0, -2.0]))
    >>> w.round(4)
    array([0.9, 1.1])
    """


rprop_step = step_function(
    RULE,
    """Start `step_size` as zeros, which take `lr`, or fill it yourself.

    >>> w, g = np.ones(2), np.array([1.0, -2.0])
    >>> og.rprop_step(w, g, np.zeros(2), np.zeros(2), lr=0.1)
    >>> w.round(4)
    array([0.9, 1.1])
    """,
)
