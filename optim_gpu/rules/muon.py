"""Muon."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from ..function import step_function
from ..optimizer import Optimizer
from ..options import Option
from ..options.checks import finite, several, within
from ..rule import KERNELS, Chunk, Options, Rule, Tick
from ..rule.parts import Sums, Transform
from .arithmetic import average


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


def _orthogonalised(x: Any, coefficients: tuple[float, float, float], steps: float) -> Any:
    """The Newton-Schulz iteration, on a stack of NumPy's, CuPy's or torch's. The Gram matrix has the short side."""
    (a, b, c), tall = coefficients, x.shape[1] > x.shape[2]
    for _ in range(int(steps)):
        gram = _product(x.swapaxes(1, 2), x) if tall else _product(x, x.swapaxes(1, 2))
        polynomial = _product(gram, gram, c, gram, b)
        x = _product(x, polynomial, 1, x, a) if tall else _product(polynomial, x, 1, x, a)
    return x


def _product(left: Any, right: Any, factor: float = 1, added: Any = None, share: float = 0) -> Any:
    """factor·left·right + share·added."""
    if hasattr(left, "baddbmm"):
        return left @ right if added is None else added.baddbmm(left, right, beta=share, alpha=factor)
    dtype = left.dtype
    # NumPy has no quick product in 16 bits, and CuPy none of stacks in bfloat16.
    if dtype.name == "bfloat16" or (dtype.name == "float16" and isinstance(left, np.ndarray)):
        left, right = left.astype(np.float32), right.astype(np.float32)
    product = left @ right
    if factor != 1:
        product *= factor
    if added is not None:
        product += share * added.astype(product.dtype, copy=False)
    return product.astype(dtype, copy=False)


RULE = Rule(
    "Muon",
    lr=1e-3,
    options={
        "momentum": 0.95,
        "nesterov": True,
        "ns_coefficients": Option((3.4445, -4.775, 2.0315), partial(several, [finite] * 3)),  # of any sign
        "ns_steps": Option(5.0, within("a whole number below 100", lambda x: x in range(100))),
        "eps": 1e-7,
        "adjust_lr_fn": (None, "original", "match_rms_adamw", "spectral_unclamped"),
        "ns_dtype": (None, "float16", "bfloat16", "float32", "float64"),
        "weight_decay": 0.1,
        "decoupled_weight_decay": True,
    },
    states=["momentum_buffer"],
    cuda=KERNELS / "rules/muon.cuh",
    formula=Formula,
    needs_step=False,
    conventions={"torch": {}},
    sums=Sums(1, reads=["momentum_buffer"], norms=True),
    transform=Transform(_orthogonalised, options=["ns_coefficients", "ns_steps"], dtype="ns_dtype"),
)


class Muon(Optimizer, rule=RULE):
    """Muon (Jordan et al., 2024): momentum whose matrices are orthogonalised. It is for a model's hidden matrices.

    Give embeddings, biases and gains to another rule, such as `AdamW`, and join the two with `Combined`.

        m ← μ·m + (1 − μ)·g
        X = (1 − μ)·g + μ·m, or m without Nesterov's momentum       X ← X / max(‖X‖, eps)
        ns_steps times: A = X·Xᵀ, and X ← a·X + (b·A + c·A²)·X
        p ← (1 − lr·weight_decay)·p − lr·k·X

    Parameters
    ----------
    momentum, nesterov
        μ, and whether to use Nesterov's momentum.
    ns_coefficients, ns_steps
        a, b and c of the Newton-Schulz iteration, and its number of steps.
    eps
        Keeps the denominator above 0.
    adjust_lr_fn
        For a matrix of r rows and c columns, k is √max(1, r / c) with None or ``"original"``. With
        ``"match_rms_adamw"`` it is 0.2·√max(r, c), which lets Muon take AdamW's learning rate. With
        ``"spectral_unclamped"`` it is √(r / c).
    ns_dtype
        The dtype of the matrix products. None is float16 on a GPU, and the type that the step computes in on a CPU.

    Notes
    -----
    The state is ``momentum_buffer`` (m). The formula is torch's, with a decoupled `weight_decay` of 0.1. Parameters
    have two axes. The products are the array library's, one for all matrices of a shape, and a step keeps room for
    each matrix in `ns_dtype`. CuPy needs cuBLAS for them, and a CUDA graph cannot capture that.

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


muon_step = step_function(
    RULE,
    """Pass all matrices in one call, so that those of one shape share their products.

    >>> w = np.zeros((2, 2))
    >>> og.muon_step(w, np.diag([1.0, -20.0]), np.zeros((2, 2)), lr=1)
    >>> w.diagonal().round(1)
    array([-0.8,  0.7])
    """,
)
