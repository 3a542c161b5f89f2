"""Row-wise Adagrad."""

from __future__ import annotations

import numpy as np

from ..function import step_function
from ..optimizer import Optimizer
from ..rule import KERNELS, Chunk, Options, Rule, Tick
from ..rule.parts import State
from . import adagrad
from .arithmetic import root


class Formula:
    def __init__(self, options: Options, tick: Tick) -> None:
        self.lr, self.eps_inside, self.eps_outside = adagrad.Formula.prepare(options, tick)

    def margin_term(self, grad: Chunk) -> Chunk:
        return np.square(grad)

    def update_row(self, mean: Chunk, sum: Chunk) -> None:
        sum += mean

    def __call__(self, grad: Chunk, sum: Chunk) -> Chunk:
        step: Chunk = self.lr / root(sum, self.eps_inside, self.eps_outside, np.empty_like(grad)) * grad
        return step


RULE = Rule(
    "RowwiseAdagrad",
    lr=1e-2,
    options=adagrad.OPTIONS,
    states=[State("sum", start="initial_accumulator_value", per="row")],
    cuda=KERNELS / "rules/rowwiseadagrad.cuh",
    formula=Formula,
    needs_step=adagrad.RULE.needs_step,
)


class RowwiseAdagrad(Optimizer, rule=RULE):
    """Adagrad with one accumulator for each row, as FBGEMM and TorchRec use for embedding tables.

        s ← s + the row's mean of g²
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
    The state is ``sum`` (s), of shape (rows, 1). A row is all that lies under one index of the first axis, as for
    `Rows`, and ``sum`` has as many axes as its parameter. Coupled and decoupled `weight_decay` are FBGEMM's modes L2
    and DECOUPLE.

    References
    ----------
    Software-Hardware Co-design for Fast and Scalable Training of Deep Learning Recommendation Models.

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> opt = og.RowwiseAdagrad(table := np.zeros((3, 2)), lr=0.1)
    >>> opt.step(og.Rows(np.array([1]), np.array([[1.0, -7.0]])))
    >>> table[1].round(4), opt.state[0]["sum"].ravel()
    (array([-0.02,  0.14]), array([ 0., 25.,  0.]))
    """


rowwiseadagrad_step = step_function(
    RULE,
    """`lr_decay` requires `step`. So does `initial_accumulator_value`, which zeros in `sum` take at step 1.
    `sum` is C-contiguous.

    >>> w, g = np.zeros((1, 2)), np.array([[1.0, -7.0]])
    >>> og.rowwiseadagrad_step(w, g, np.zeros((1, 1)), lr=0.1)
    >>> w.round(4)
    array([[-0.02,  0.14]])
    """,
)
