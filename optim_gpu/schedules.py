"""Ready-made schedules for a class's `lr`, or any other number among its options.

A schedule is any function of the number of earlier `step` calls, skipped ones included.

Examples
--------
>>> import optim_gpu as og
>>> lr = og.schedules.warmup(og.schedules.linear(1, 0, steps=4), steps=2)
>>> [lr(i) for i in range(8)]
[0.0, 0.5, 1.0, 0.75, 0.5, 0.25, 0.0, 0.0]
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .errors import shown
from .options import Schedule
from .options.checks import check_whole, flag, non_negative

__all__ = ["constant", "cosine", "exponential", "linear", "piecewise", "table", "warmup"]
_steps, _steps_or_zero = partial(check_whole, least=1), partial(check_whole, least=0)


def _each(check: Callable[[str, Any], Any]) -> Callable[[str, Any], tuple[Any, ...]]:
    def check_all(name: str, values: Any) -> tuple[Any, ...]:
        if not isinstance(values, Iterable):
            raise TypeError(f"{name}: expected a sequence, found {type(values).__name__} {shown(values)}")
        return tuple(check(f"{name}[{at}]", value) for at, value in enumerate(values))

    return check_all


def _settle(schedule: object, /, **checks: Callable[[str, Any], Any]) -> None:
    for name, check in checks.items():
        object.__setattr__(schedule, name, check(name, getattr(schedule, name)))


def _between(start: float, end: float, share: float) -> float:
    """Exact at both ends."""
    return (1 - share) * start + share * end


@dataclass(frozen=True)
class constant:
    """Always `value`."""

    value: float

    def __post_init__(self) -> None:
        _settle(self, value=non_negative)

    def __call__(self, step: int) -> float:
        return self.value


@dataclass(frozen=True)
class exponential:
    """``start · rate ** (step / steps)``. With `staircase`, the exponent is rounded down."""

    start: float
    rate: float
    steps: int
    staircase: bool = False

    def __post_init__(self) -> None:
        _settle(self, start=non_negative, rate=non_negative, steps=_steps, staircase=flag)

    def __call__(self, step: int) -> float:
        try:
            return self.start * math.pow(self.rate, step // self.steps if self.staircase else step / self.steps)
        except OverflowError:
            return math.inf


@dataclass(frozen=True)
class piecewise:
    """``values[0]`` at first. Each later value applies from its boundary on."""

    boundaries: Sequence[int]
    values: Sequence[float]

    def __post_init__(self) -> None:
        _settle(self, boundaries=_each(_steps_or_zero), values=_each(non_negative))
        if any(a >= b for a, b in pairwise(self.boundaries)):
            raise ValueError(f"boundaries: expected rising numbers, found {shown(self.boundaries)}")
        if len(self.values) != len(self.boundaries) + 1:
            raise ValueError(
                f"values: expected {len(self.boundaries) + 1}, one more than boundaries; found {shown(self.values)}"
            )

    def __call__(self, step: int) -> float:
        return self.values[bisect_right(self.boundaries, step)]


@dataclass(frozen=True)
class linear:
    """A straight line from `start` to `end`, which it reaches after `steps` and keeps."""

    start: float
    end: float
    steps: int

    def __post_init__(self) -> None:
        _settle(self, start=non_negative, end=non_negative, steps=_steps)

    def __call__(self, step: int) -> float:
        return _between(self.start, self.end, min(step / self.steps, 1))


@dataclass(frozen=True)
class cosine:
    """Half a cosine wave from `start` to `end`, which it reaches after `steps` and keeps."""

    start: float
    steps: int
    end: float = 0

    def __post_init__(self) -> None:
        _settle(self, start=non_negative, steps=_steps, end=non_negative)

    def __call__(self, step: int) -> float:
        return _between(self.start, self.end, (1 - math.cos(math.pi * min(step / self.steps, 1))) / 2)


@dataclass(frozen=True)
class warmup:
    """Rises from 0 to ``schedule(0)`` over `steps`, then runs the schedule from its beginning."""

    schedule: Schedule | float
    steps: int

    def __post_init__(self) -> None:
        _settle(self, steps=_steps_or_zero)
        if not callable(self.schedule):
            _settle(self, schedule=non_negative)

    def __call__(self, step: int) -> float:
        value = self.schedule(max(step - self.steps, 0)) if callable(self.schedule) else self.schedule
        return value * (step / self.steps) if step < self.steps else value


@dataclass(frozen=True)
class table:
    """Holds a schedule's first `steps` values, and keeps the last. As `lr`, it can be captured in a CUDA graph.

    The values are computed and checked at once. An optimizer with bound gradients keeps them on its GPU, where
    replays advance them as steps do.

    Each value takes 8 bytes there, and each step or replay one more small launch. After a capture, reading ``opt.lr``
    synchronizes. In a `Combined`, one optimizer's table makes the replays count for all. A graph without a table
    advances the step counts, but not the position that a later schedule would start from.
    """

    schedule: Schedule
    steps: int
    _values: NDArray[np.float64] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        _settle(self, steps=_steps)
        if not callable(self.schedule):
            raise TypeError(f"schedule: expected a function of the step's number, found {shown(self.schedule)}")
        object.__setattr__(self, "_values", np.fromiter(map(self._checked, range(self.steps)), float, self.steps))

    def _checked(self, step: int) -> float:
        value: Any = self.schedule(step)
        is_0d = isinstance(value, np.ndarray) and value.ndim == 0
        return non_negative(f"schedule at {step}", value.item() if is_0d else value)

    def __call__(self, step: int) -> float:
        return float(self._values[min(step, self.steps - 1)])
