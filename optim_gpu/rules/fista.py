"""FISTA. In its formula, z is the extrapolated point, which the weights hold."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..arrays.descriptors import Array
from ..frontend.state import keep_own_average
from ..optimizer import Optimizer
from ..options import Option
from ..options.checks import below_one
from ..rule import KERNELS, Chunk, Options, Rule, Tick
from ..rule.parts import State, Sums


def _after(t: float) -> float:
    return (1 + math.sqrt(1 + 4 * t * t)) / 2


class Formula:
    def __init__(self, options: Options, tick: Tick, t: float, *others: float) -> None:
        self.lr = tick.lr
        self.per_lr, self.momentum = (1 / tick.lr, (t - 1) / _after(t)) if tick.lr else (0.0, 0.0)

    def proximal(self, v: Any, grad: Any, z: Any, l1: Any, low: Any, high: Any) -> tuple[Chunk, Chunk]:
        """Return the new point, and (z − point) / lr in a form that has no cancellation."""
        if v.dtype.kind != "c":
            shrunk = v - np.clip(v, -self.lr * l1, self.lr * l1)
            unbounded = np.clip(z * self.per_lr, grad - l1, grad + l1)
            return np.clip(shrunk, low, high), np.clip(unbounded, (z - high) * self.per_lr, (z - low) * self.per_lr)
        size = abs(v)
        radius, pull = self.proximal(size, 0, size, l1, low, high)
        phase = np.where(size == 0, 1, v / size)
        point = np.where(radius == size, v, radius * phase + 0)  # The sum turns −0 into 0.
        return point, np.where(radius == 0, z * self.per_lr, pull * phase + grad)

    def __call__(self, grad: Chunk, z: Chunk, penalty: tuple[Any, Any, Any], tallies: list[Any], x: Chunk) -> Chunk:
        v = z - self.lr * grad
        point, gradient = self.proximal(v, grad, z, *penalty)
        change = point - x
        ahead = point + self.momentum * change
        is_finite = np.isfinite(v) & np.isfinite(ahead)
        moved = (point != x).any() or (point != z).any()
        if self.lr:
            uphill = ((z - point).conj() * change).real.sum(dtype=np.float64)
            largest = abs(gradient).max() if is_finite.all() else math.inf
            steepest = (abs(grad.real) + abs(grad.imag) + penalty[0]).max()
            tallies.append((uphill, largest, steepest, moved, 1))
        else:  # A frozen array has no say.
            tallies.append((0, 0, 0, moved, 0))
        np.copyto(x, point, where=is_finite)
        return np.where(is_finite, ahead, x)

    def adapt(
        self, options: Options, uphill: float, largest: float, steepest: float, moved: float, counts: float, *state: Any
    ) -> None:
        if not counts:
            return
        t, k, residual, first_residual, least_residual, least_k, converged, done = state
        t[...] = 1 if options.restart and uphill > 0 else _after(t)
        k += 1
        residual[...] = largest
        if math.isfinite(residual) and first_residual == 0:
            first_residual[...] = min(largest, steepest)
        if residual < least_residual:
            least_residual[...], least_k[...] = residual, k
        converged[...] = residual <= options.tol * first_residual and (first_residual > 0 or steepest > 0)
        done[...] = converged or not math.isfinite(residual) or not moved or k > 2 * least_k + 1000


def _check(options: Options) -> None:
    if options.decoupled_weight_decay:
        raise ValueError("decoupled_weight_decay: expected False, since FISTA takes the same step without; found True")


#: The numbers of the whole optimizer, with their first values.
_SHARED = {"t": 1.0, "k": 0.0, "residual": math.inf, "first_residual": 0.0, "least_residual": math.inf, "least_k": 0.0}
_SHARED |= {"converged": 0.0, "done": 0.0}

RULE = Rule(
    "FISTA",
    lr=1e-3,
    options={"l1": 0.0, "restart": True, "tol": Option(1e-6, below_one)},
    states=[State("x", start="param"), *(State(name, start=x, per="optimizer") for name, x in _SHARED.items())],
    cuda=KERNELS / "rules/fista.cuh",
    formula=Formula,
    check=_check,
    needs_step=False,
    reads_weights=True,
    sets_weights=True,
    sums=Sums(5, over="all"),
    average=lambda options, weights, state: state["x"],
).with_proximal_step()


class FISTA(Optimizer, rule=RULE):
    """FISTA (Beck and Teboulle, 2009): accelerated proximal gradient descent, for full batches with L1 or bounds.

    It minimizes f(x) + Σ l1·|x| within `bounds`, from the gradients of f alone. Set `lr` to 1 / L, where L is the
    largest curvature of f. Between steps the weights p are extrapolated, and may lie outside the bounds. `finish` puts
    the solution x there, with its exact zeros.

        x⁺ = clamp(soft(p − lr·g, lr·l1), bounds)       soft shrinks towards 0
        residual = max |p − x⁺| / lr
        t⁺ = (1 + √(1 + 4t²)) / 2                       t starts as 1
        p ← x⁺ + (t − 1) / t⁺·(x⁺ − x)

    Parameters
    ----------
    l1
        The factor of the L1 penalty: a number, an array, or a dict of those by key. With
        ``complex_mode="modulus"``, it and the bounds act on a complex number's modulus.
    restart
        Return t to 1 after a step in which Σ (p − x⁺)·(x⁺ − x) > 0, over all arrays (O'Donoghue and Candès, 2015).
    tol
        The run has `converged` when `residual` has fallen to `tol` times the first one.

    Notes
    -----
    The state is ``x``. All parameters share ``t``, the count ``k`` and the numbers behind `done`, which follow the
    first group's `restart` and `tol`. `done` only reports the last step, and later ones go on. It is true without
    `converged` if no weight moved, if the residual is not finite, or if its least value came at step n and more than
    2n + 1000 have been taken. A weight whose step is not finite returns to its x. After changing the loss, call
    `reset`. It refuses `decoupled_weight_decay`, `state_dtype`, an array as `lr_mult`, `Rows`, `Masked` and shards,
    and has no step function.

    References
    ----------
    A Fast Iterative Shrinkage-Thresholding Algorithm for Linear Inverse Problems.
    <https://doi.org/10.1137/080716542>

    Adaptive Restart for Accelerated Gradient Schemes.
    <https://arxiv.org/abs/1204.3982>

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> opt = og.FISTA(w := np.ones(2), lr=0.5, l1=1)
    >>> while not opt.done:
    ...     opt.step(w - [4, -0.5])
    >>> opt.finish()
    >>> w.round(4), bool(opt.converged)
    (array([3., 0.]), True)
    """

    def finish(self) -> None:
        """Put the solution x into the weights. Later steps go on from there. Synchronizes with the GPU."""
        keep_own_average(self._controller, "finish")

    @property
    def done(self) -> Array:
        """Whether the run has converged or can make no progress. A 0-d array, like `converged` and `residual`.

        Each is a copy on the weights' device. Reading it does not synchronize, but taking its value does.
        """
        return self._number("done", bool)

    @property
    def converged(self) -> Array:
        """Whether `residual` has fallen to `tol` times the first one."""
        return self._number("converged", bool)

    @property
    def residual(self) -> Array:
        """The largest magnitude in the last step's proximal gradient. NaN before the first step, or if not finite."""
        residual = self._number("residual", float)
        with self._controller.engine.backend.active():
            residual += 0 * residual  # The state has inf where it is not known, and this makes that NaN.
        return residual

    def _number(self, name: str, dtype: type) -> Array:
        store = self._controller.engine.state
        with self._controller.lock, store.backend.active():
            views = store.global_views() or {name: store.backend.new((), "float64", _SHARED[name])}
            return views[name].astype(dtype)
