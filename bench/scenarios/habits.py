"""What a training loop may change between steps, on arrays so small that the host's work is all that counts."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import optim_gpu as og

from ..harness.timing import Step
from ..harness.workloads import random
from .by_hand import LR

STEADY, CHANGING = "steady", "changing"
SHAPE = (16, 16)


class Habit(NamedTuple):
    #: Takes the array module, weights and gradients. Returns a steady call, and one with the habit.
    calls: Callable[[Any, list[Any], list[Any]], tuple[Step, Step]]
    most: float  #: the target for the time of the second over that of the first


def with_gaps(grads: list[Any]) -> Iterator[list[Any]]:
    """Another tenth is None each time. There are more sets than a cache of plans would hold."""
    rng = np.random.default_rng(0)
    tenths = [set(rng.permutation(len(grads))[: len(grads) // 10].tolist()) for _ in range(101)]
    return itertools.cycle([[None if at in tenth else grad for at, grad in enumerate(grads)] for tenth in tenths])


def _steady(params: list[Any], grads: list[Any]) -> Step:
    return partial(og.AdamW(params).step, grads)


def _written(name: str, xp: Any, params: list[Any], grads: list[Any]) -> tuple[Step, Step]:
    opt, count = og.AdamW([{"params": each} for each in params]), itertools.count(1)
    starts = [LR / (1 + number) for number in range(len(params))]

    def step() -> None:
        share = 1 / next(count)
        for group, start in zip(opt.param_groups, starts, strict=True):
            group[name] = start * share
        opt.step(grads)

    return _steady(params, grads), step


def _factor(xp: Any, params: list[Any], grads: list[Any]) -> tuple[Step, Step]:
    opt, count = og.AdamW(params, lr_mult=dict.fromkeys(range(len(params)), 0.5)), itertools.count(1)

    def step() -> None:
        turn = next(count)
        opt.param_groups[0]["lr_mult"][turn % len(params)] = 1 / turn
        opt.step(grads)

    return _steady(params, grads), step


def _alternating(
    other: Callable[[Any, Any], Any], xp: Any, params: list[Any], grads: list[Any], many: int = 1
) -> tuple[Step, Step]:
    """One gradient takes another form in every second step. It is one of `many` in turn."""
    sets = [[*grads[:at], other(xp, grads[at]), *grads[at + 1 :]] for at in range(min(many, len(grads)))]
    opt, turns = og.AdamW(params), itertools.cycle([each for odd in sets for each in (odd, grads)])
    return _steady(params, grads), lambda: opt.step(next(turns))


def _fortran(xp: Any, grad: Any) -> Any:
    return grad.copy("F")


def _rows(xp: Any, grad: Any) -> og.Rows:
    return og.Rows(xp.arange(0, len(grad), 2), grad[::2].copy(), unique=True)


def _zeroed(xp: Any, params: list[Any], grads: list[Any]) -> tuple[Step, Step]:
    opt, turns = og.AdamW(params), with_gaps(grads)
    return partial(og.AdamW(params).zero_grad, grads), lambda: opt.zero_grad(next(turns))


def _on_lists(xp: Any, params: list[Any], grads: list[Any]) -> tuple[Step, Step]:
    state, turns = [[xp.zeros_like(each) for each in params] for _ in range(2)], with_gaps(grads)
    return (
        lambda: og.adamw_step(params, grads, *state, step=5),
        lambda: og.adamw_step(params, next(turns), *state, step=5),
    )


HABITS = {
    "each group's lr": Habit(partial(_written, "lr"), 5),
    "each group's weight_decay": Habit(partial(_written, "weight_decay"), 5),
    "one entry of lr_mult": Habit(_factor, 2),
    "one gradient's order": Habit(partial(_alternating, _fortran), 3),
    "one gradient's dtype": Habit(partial(_alternating, lambda xp, grad: grad.astype("float16")), 3),
    "one gradient, dense or Rows": Habit(partial(_alternating, _rows), 3),
    "another gradient's order each time": Habit(partial(_alternating, _fortran, many=50), 3),
    "zero_grad without a tenth": Habit(_zeroed, 2),
    "function on lists without a tenth": Habit(_on_lists, 2),
}


def contenders(xp: Any, habit: str, arrays: int) -> dict[str, Step]:
    steady, changing = HABITS[habit].calls(xp, random(xp, [SHAPE] * arrays), random(xp, [SHAPE] * arrays))
    for _ in range(5):  # until every parameter has had a gradient, and every variant is compiled
        changing()
    return {STEADY: steady, CHANGING: changing}
