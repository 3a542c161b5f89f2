"""Muon and NorMuon."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from ..function import step_function
from ..optimizer import Optimizer
from ..options import Option
from ..options.checks import below_one, within
from ..rule import KERNELS, Chunk, Options, Rule, Tick
from ..rule.parts import State, Sums, Transform
from .arithmetic import average, root
from .newton_schulz import COEFFICIENTS, orthogonalise


class Formula:
    def __init__(self, options: Options, tick: Tick) -> None:
        self.options, self.least_norm = options, max(options.eps, float(np.finfo(tick.dtype).tiny))
        if options.adjust_lr_fn == "match_rms_adamw":
            self.rate = tick.lr * 0.2 * math.sqrt(max(tick.rows, tick.columns))
        else:
            least = 0 if options.adjust_lr_fn == "spectral_unclamped" else 1
            self.rate = tick.lr * math.sqrt(max(least, tick.rows / max(tick.columns, 1)))

    def direction(self, grad: Chunk, momentum_buffer: Chunk) -> Chunk:
        momentum = self.options.momentum
        average(momentum_buffer, momentum, 1 - momentum, grad, taken := np.empty_like(momentum_buffer))
        return np.add(taken, momentum * momentum_buffer, out=taken) if self.options.nesterov else momentum_buffer

    def terms(self, grad: Chunk, momentum_buffer: Chunk) -> tuple[Chunk]:
        return (self.direction(grad, momentum_buffer),)

    def adapt(self, norm: float) -> None:
        self.scale = 1 / max(norm, self.least_norm)

    def __call__(self, grad: Chunk, momentum_buffer: Chunk) -> Chunk:
        return self.scale * self.direction(grad, momentum_buffer)

    def finish(self, orthogonal: Chunk) -> Chunk:
        return self.rate * orthogonal


class RowsFormula(Formula):
    def margin_term(self, orthogonal: Chunk) -> Chunk:
        return np.square(orthogonal)

    def update_row(self, mean: Chunk, second_momentum_buffer: Chunk) -> None:
        average(second_momentum_buffer, self.options.beta2, 1 - self.options.beta2, mean, np.empty_like(mean))

    @staticmethod
    def normalised(orthogonal: Chunk, second_momentum_buffer: Chunk) -> Chunk:
        step: Chunk = 1 / root(second_momentum_buffer, 0, 1e-10, np.empty_like(orthogonal)) * orthogonal
        return step

    def result_terms(self, orthogonal: Chunk, second_momentum_buffer: Chunk) -> tuple[Chunk, Chunk]:
        return np.square(orthogonal), np.square(self.normalised(orthogonal, second_momentum_buffer))

    def adapt_result(self, squares: float, normalised_squares: float) -> None:
        if normalised_squares != 0:
            self.rate *= math.sqrt(squares / normalised_squares)

    def finish(self, orthogonal: Chunk, *rows: Chunk) -> Chunk:
        return self.rate * self.normalised(orthogonal, *rows)


_OPTIONS = {
    "momentum": 0.95,
    "nesterov": True,
    "ns_coefficients": COEFFICIENTS,
    "ns_steps": Option(5.0, within("a whole number below 100", lambda x: x in range(100))),
    "eps": 1e-7,
    "adjust_lr_fn": (None, "original", "match_rms_adamw", "spectral_unclamped"),
    "ns_dtype": (None, "float16", "bfloat16", "float32", "float64"),
    "weight_decay": 0.1,
    "decoupled_weight_decay": True,
}
_TRANSFORM = Transform(orthogonalise, options=["ns_coefficients", "ns_steps"], dtype="ns_dtype")
_rule = partial(
    Rule, lr=1e-3, cuda=KERNELS / "rules/muon.cuh", needs_step=False, sums=Sums(1, ["momentum_buffer"], norms=True)
)
MUON = _rule(
    "Muon",
    options=_OPTIONS,
    states=["momentum_buffer"],
    formula=Formula,
    conventions={"torch": {}},
    transform=_TRANSFORM,
)
NORMUON = _rule(
    "NorMuon",
    options=_OPTIONS | {"beta2": Option(0.95, below_one)},
    states=["momentum_buffer", State("second_momentum_buffer", per="row")],
    formula=RowsFormula,
    transform=_TRANSFORM._replace(sums=Sums(2, ["second_momentum_buffer"])),
)


class Muon(Optimizer, rule=MUON):
    """Muon (Jordan et al., 2024): momentum whose matrices are orthogonalised. It is for a model's hidden matrices.

    Embeddings, biases and gains need another rule. `MuonAdamW` gives them to `AdamW`, and `Combined` to any other.

        m ← μ·m + (1 − μ)·g
        X = (1 − μ)·g + μ·m, or m without Nesterov's momentum       X ← X / max(‖X‖, eps)
        ns_steps times: A = X·Xᵀ, and X ← a·X + (b·A + c·A²)·X
        p ← (1 − lr·weight_decay)·p − lr·k·X

    Parameters
    ----------
    momentum, nesterov
        μ, and whether to use Nesterov's momentum.
    ns_coefficients, ns_steps
        a, b and c of the Newton-Schulz iteration, and its number of steps. A list has a triple for each step, and its
        last one repeats. ``"jordan"`` is the default, and ``"you"`` and ``"polar_express"`` are such lists.
    eps
        Keeps the denominator above 0.
    adjust_lr_fn
        For a matrix of r rows and c columns, k is √max(1, r / c) with None or ``"original"``. With
        ``"match_rms_adamw"`` it is 0.2·√max(r, c), which lets Muon take AdamW's learning rate. With
        ``"spectral_unclamped"`` it is √(r / c).
    ns_dtype
        The dtype of the matrix products. None is float16 on a GPU, and the type that the step computes in on a CPU.
    flatten
        For more than two axes. True makes one matrix of ``shape[0]`` rows, as for a convolution. False makes a stack
        of matrices in the last two axes, as for experts. None flattens four or more axes, and refuses three.
    split
        A number of equal parts, or their sizes, along the rows. Each is a matrix of its own, as in a fused QKV.

    Notes
    -----
    The state is ``momentum_buffer`` (m). The formula is torch's, with a decoupled `weight_decay` of 0.1. A matrix's
    rows are its layer's outputs. CuPy needs cuBLAS for the products, and cannot capture that in a CUDA graph.

    References
    ----------
    Muon: An optimizer for hidden layers in neural networks.
    <https://kellerjordan.github.io/posts/muon/>

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w = np.zeros((2, 2))
    >>> og.Muon(w, lr=1).step(np.diag([1.0, -20.0]))
    >>> w.diagonal().round(1)
    array([-0.8,  0.7])
    """


class NorMuon(Optimizer, rule=NORMUON):
    """NorMuon (Li et al., 2025): `Muon` that evens out the sizes of its rows' steps.

    With O for Muon's orthogonalised matrix X:

        v ← β₂·v + (1 − β₂)·(each row's mean of O²)
        N = O / (√v + 1e-10)
        p ← (1 − lr·weight_decay)·p − lr·k·N·‖O‖ / ‖N‖

    Parameters
    ----------
    beta2
        β₂.
    momentum, nesterov, ns_coefficients, ns_steps, eps, adjust_lr_fn, ns_dtype, flatten, split
        As for `Muon`.

    Notes
    -----
    The state is ``momentum_buffer``, and ``second_momentum_buffer`` (v) with a number for each row.

    References
    ----------
    NorMuon: Making Muon more efficient and scalable. <https://arxiv.org/abs/2510.05491>

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w = np.zeros((2, 2))
    >>> og.NorMuon(w, lr=1).step(np.diag([1.0, -20.0]))
    >>> w.diagonal().round(2)
    array([-0.73,  0.73])
    """


muon_step = step_function(
    MUON,
    """Pass all matrices in one call, so that those of one shape share their products.

    >>> w = np.zeros((2, 2))
    >>> og.muon_step(w, np.diag([1.0, -20.0]), np.zeros((2, 2)), lr=1)
    >>> w.diagonal().round(1)
    array([-0.8,  0.7])
    """,
)
normuon_step = step_function(
    NORMUON,
    """`second_momentum_buffer` has the weights' shape, with 1 for the axes of the columns.

    >>> w = np.zeros((2, 2))
    >>> og.normuon_step(w, np.diag([1.0, -20.0]), np.zeros((2, 2)), np.zeros((2, 1)), lr=1)
    >>> w.diagonal().round(2)
    array([-0.73,  0.73])
    """,
)
