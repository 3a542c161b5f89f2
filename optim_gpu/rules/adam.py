"""Adam, with AMSGrad, and AdamW, which differs only in two defaults."""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from ..function import step_function
from ..optimizer import Optimizer
from ..rule import KERNELS, Chunk, Options, Rule, Tick
from ..rule.parts import State
from .arithmetic import average, average_square, one_minus_power, root


class Formula(NamedTuple):
    step_size: float
    beta1: float
    one_minus_beta1: float
    beta2: float
    one_minus_beta2: float
    eps: float

    @classmethod
    def prepare(cls, options: Options, tick: Tick) -> Formula:
        """Both bias corrections are folded into step_size and eps, as in section 2 of the paper."""
        beta1, beta2 = options.betas
        c1 = root_c2 = 1.0
        if options.bias_correction:
            c1, root_c2 = one_minus_power(beta1, tick.step), math.sqrt(one_minus_power(beta2, tick.step))
        eps = options.eps if options.eps_hat else options.eps * root_c2
        return cls(tick.lr * root_c2 / c1, beta1, 1 - beta1, beta2, 1 - beta2, eps)

    def apply(
        self, grad: Chunk, exp_avg: Chunk, exp_avg_sq: Chunk, max_exp_avg_sq: Chunk | None, out: Chunk, spare: Chunk
    ) -> None:
        average(exp_avg, self.beta1, self.one_minus_beta1, grad, out)
        average_square(exp_avg_sq, self.beta2, self.one_minus_beta2, grad, out)
        if max_exp_avg_sq is not None:
            exp_avg_sq = np.maximum(max_exp_avg_sq, exp_avg_sq, out=max_exp_avg_sq)
        np.divide(exp_avg, root(exp_avg_sq, 0, self.eps, out), out=out)
        out *= self.step_size


def _check(options: Options) -> None:
    if options.amsgrad and options.convention == "optax":
        raise ValueError("amsgrad: expected False with convention 'optax', whose maximum is of v / c₂; found True")


_OPTIONS = {"betas": (0.9, 0.999), "eps": 1e-8, "amsgrad": False, "eps_hat": False, "bias_correction": True}
_adam = partial(
    Rule,
    lr=1e-3,
    states=["exp_avg", "exp_avg_sq", State("max_exp_avg_sq", needed_by="amsgrad")],
    cuda=KERNELS / "rules/adam.cuh",
    struct="Adam",
    formula=Formula,
    check=_check,
    needs_step=lambda options: options.bias_correction,
)
ADAM = _adam(
    "Adam",
    options=_OPTIONS,
    conventions={
        "torch": {},
        "nntrainer": {"eps": 1e-7, "eps_hat": True},
        "tensorflow": {"eps_hat": True},
        "keras": {"eps": 1e-7, "eps_hat": True, "decoupled_weight_decay": True},
        "optax": {},
    },
).with_squares("exp_avg_sq", "max_exp_avg_sq")
ADAMW = _adam(
    "AdamW",
    options={**_OPTIONS, "weight_decay": 0.01, "decoupled_weight_decay": True},
    conventions={
        "torch": {},
        "keras": {**ADAM.conventions["keras"], "weight_decay": 0.004},
        "optax": {"weight_decay": 1e-4},
    },
).with_squares("exp_avg_sq", "max_exp_avg_sq")


class Adam(Optimizer, rule=ADAM):
    """Adam (Kingma and Ba, 2015), and AMSGrad (Reddi et al., 2018).

        m ← β₁·m + (1 − β₁)·g                   c₁ = 1 − β₁ᵗ
        v ← β₂·v + (1 − β₂)·g²                  c₂ = 1 − β₂ᵗ
        p ← p − (lr / c₁)·m / (√v / √c₂ + eps)

    Parameters
    ----------
    betas
        The decay rates of the moving averages, each in [0, 1).
    eps
        Keeps the denominator above 0.
    amsgrad
        Use the running maximum of v.
    eps_hat
        Use ``eps / √c₂`` for eps.
    bias_correction
        If False, c₁ = c₂ = 1.

    Notes
    -----
    The state is ``exp_avg`` (m), ``exp_avg_sq`` (v) and ``max_exp_avg_sq``. The default formula is that of
    torch and optax. TensorFlow and Keras have `eps_hat`.

    References
    ----------
    Adam: A Method for Stochastic Optimization.
    <https://arxiv.org/abs/1412.6980>

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w = np.ones(2)
    >>> og.Adam(w, lr=0.1).step(np.array([1.0, -2.0]))
    >>> w.round(4)
    array([0.9, 1.1])
    """


adam_step = step_function(
    ADAM,
    """`step` counts from 1, and is required unless ``bias_correction=False``.

    >>> w, g, m, v = np.ones(2), np.array([1.0, -2.0]), np.zeros(2), np.zeros(2)
    >>> og.adam_step(w, g, m, v, step=1, lr=0.1)
    >>> w.round(4)
    array([0.9, 1.1])
    """,
)


class AdamW(Optimizer, rule=ADAMW):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019).

        m ← β₁·m + (1 − β₁)·g                   c₁ = 1 − β₁ᵗ
        v ← β₂·v + (1 − β₂)·g²                  c₂ = 1 − β₂ᵗ
        p ← p − (lr·weight_decay)·p
        p ← p − (lr / c₁)·m / (√v / √c₂ + eps)

    Parameters
    ----------
    betas
        The decay rates of the moving averages, each in [0, 1).
    eps
        Keeps the denominator above 0.
    amsgrad
        Use the running maximum of v.
    eps_hat
        Use ``eps / √c₂`` for eps.
    bias_correction
        If False, c₁ = c₂ = 1.

    Notes
    -----
    This is `Adam`, with its state, but `weight_decay` defaults to 0.01 and `decoupled_weight_decay` to True.

    References
    ----------
    Decoupled Weight Decay Regularization.
    <https://arxiv.org/abs/1711.05101>

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w = np.ones(2)
    >>> og.AdamW(w, lr=0.1).step(np.array([1.0, -2.0]))
    >>> w.round(4)
    array([0.899, 1.099])
    """


adamw_step = step_function(
    ADAMW,
    """`step` counts from 1, and is required unless ``bias_correction=False``.

    >>> w, g, m, v = np.ones(2), np.array([1.0, -2.0]), np.zeros(2), np.zeros(2)
    >>> og.adamw_step(w, g, m, v, step=1, lr=0.1)
    >>> w.round(4)
    array([0.899, 1.099])
    """,
)
