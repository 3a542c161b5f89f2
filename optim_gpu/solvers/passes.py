"""L-BFGS's state, and its passes over the elements in NumPy. kernels/lbfgs/formulas.cuh explains them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

import numpy as np

from ..arrays.descriptors import Array
from ..errors import FixedOptionError
from .search import ACCEPT, AIM, REACH, RESCALE, RETURN, STAY, Sums, decide, record_type
from .space import Bounds, Space

#: How the tiles' values of each field of `Sums` are combined.
_JOINS = [np.maximum] * 4 + [np.add] * 5 + [np.hypot] + [np.add] * 2


class Passes:
    """Owns the memory of a run, which never moves. The compiled backends override `step`."""

    name = "numpy"

    def __init__(self, space: Space, history: int, tol: float, bounds: Bounds, tile: int = 1 << 14) -> None:
        self.space, self.history, self.tol, self.limits = space, history, tol, bounds.limits
        self.layout, self.tiles = record_type(history), space.tiles(tile)
        self.record = space.memory.new((self.layout.itemsize // 8,), "float64")
        #: Each pair's y, each pair's s, and the weights and the gradient of the accepted point.
        self.vectors = space.memory.new((2 * history + 2, space.length), space.real.name)
        self.sides = [None if side is None else space.memory.new(side.shape, space.real.name) for side in bounds.sides]
        self.put_bounds(bounds)

    def put_bounds(self, bounds: Bounds) -> None:
        """Copy new values of the arrays of bounds."""
        is_alike = [side is None for side in self.sides] == [side is None for side in bounds.sides]
        if not is_alike or (self.limits != bounds.limits).any():
            raise FixedOptionError.of("bounds", "only the values within its arrays may change")
        for side, values in zip(self.sides, bounds.sides, strict=True):
            if side is not None:
                self.space.memory.upload(side, values)

    def bind(self, arrays: Sequence[Array]) -> None:
        """Get ready for a capture of a step with these staged weights and bound gradients."""

    def step(self, arrays: Sequence[Array], loss: Any, bound: bool) -> None:
        """Measure, decide and move, given the staged weights and gradients. If the loss is None, only finish."""
        run = self.record.view(self.layout)[0]
        if loss is None:
            run.paused, run.action = True, RETURN
        elif run.done:
            return
        else:
            parts = [_measure(run, *piece) for piece in self._pieces(arrays)]
            sums = [reduce(join, [part[at] for part in parts], np.float64(0)) for at, join in enumerate(_JOINS)]
            eps, tiny = float(self.space.narrowest.eps), float(np.finfo(self.space.real).tiny)
            decide(run, Sums(*sums), np.float64(loss), self.tol, eps, tiny)
        if run.action != STAY:
            for piece in self._pieces(arrays):
                _move(run, self.space.narrowest.max, *piece)

    def _pieces(self, arrays: Sequence[Array]) -> Iterator[tuple[Array, ...]]:
        """Yield each tile's weights, gradient, state and two bounds."""
        flat = [array.reshape(-1).view(self.space.real) for array in arrays]
        limits = self.limits.astype(self.space.real)
        grads = flat[len(limits) :] or flat  # `finish` has none, and reads none.
        for at, first, count, start in self.tiles.tolist():
            own, kept = slice(first, first + count), slice(start, start + count)
            bounds = [limit if side is None else side[kept] for limit, side in zip(limits[at], self.sides, strict=True)]
            yield flat[at][own], grads[at][own], self.vectors[:, kept], *bounds


def _is_held(x: Array, g: Array, reach: float, low: Array, high: Array) -> Any:
    push = float(reach) * g
    return (g > 0) & (x - low <= push) | (g < 0) & (high - x <= -push)


def _pair(x: Array, g: Array, x0: Array, g0: Array, low: Array, high: Array) -> tuple[Array, Array]:
    return np.where((x == x0) & ((x <= low) | (x >= high)), 0, g - g0), x - x0


def _measure(run: Any, x: Array, g: Array, state: Array, low: Array, high: Array) -> list[Any]:
    """Return one tile's part of each field of `Sums`."""
    history = len(run.curvatures)
    g = g * float(run.unit or 1)
    x0, g0 = state[-2:] if run.unit else (x.clip(low, high), np.zeros_like(x))
    y, s = _pair(x, g, x0, g0, low, high)
    held, was_held = _is_held(x, g, REACH * run.gamma, low, high), _is_held(x0, g0, run.reach, low, high)
    projected = np.where(_is_held(x, g, 0, low, high), 0, g)
    largest = [abs(each).max() for each in (projected, g, x, s)]
    norm = 0 if run.unit or not largest[0] else float(largest[0]) * float(np.linalg.norm(projected / largest[0]))
    ahead = np.where((x <= low) | (x >= high), 0, g)
    probes = np.stack([np.where(held, 0, g), np.where(held, 0, y), np.where(held, s, 0)])
    dots, slot = probes @ state[:-2].T, int(run.slot + 1) % history
    dots[:, slot], dots[:, history + slot] = probes @ y, probes @ s
    flipped = state[:-2, held != was_held].astype(np.float64)
    flips = flipped * np.where(held[held != was_held], 1, -1) @ flipped.T
    return [*largest, g0 @ s, g @ s, ahead @ s, s @ y, y @ y, norm, dots.astype(np.float64), flips]


def _move(run: Any, largest: float, x: Array, g: Array, state: Array, low: Array, high: Array) -> None:
    history, (x0, g0) = len(run.curvatures), state[-2:]
    if run.action == ACCEPT:
        g = g * float(run.unit)
        if run.fresh:
            state[int(run.slot)], state[history + int(run.slot)] = _pair(x, g, x0, g0, low, high)
        x0[...], g0[...] = x, g
    if run.action == RESCALE:
        target = x0 + float(run.ratio) * (x - x0)
    elif run.action in (ACCEPT, AIM) and not run.done:
        free = float(run.gamma) * g0
        for at in run.factors.nonzero()[0]:
            free += float(run.factors[at]) * state[at]
        downhill = np.where(_is_held(x0, g0, run.reach, low, high), 2 * float(run.reach) * g0, free)
        target = x0 - float(run.length) * downhill
    else:
        x0 = target = x0 if run.unit else x
    target = target.clip(low, high)
    x[...] = np.where(abs(target) <= largest, target, x0)
