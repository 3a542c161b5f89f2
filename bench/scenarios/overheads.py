"""What a step costs beside its elements: one small function call, and growth with the model."""

from __future__ import annotations

import itertools
from functools import partial
from typing import Any

import numpy as np

import optim_gpu as og

from ..harness.timing import Step
from .by_hand import CASES, LR
from .contenders import TEXTBOOK, UNBOUND, check, per_array

FUNCTION_SIZE = 1000
#: A name for each pair of models, with their numbers of arrays and of elements in each.
GROWTHS = {"arrays": [(1000, 256), (10_000, 256)], "elements": [(10, 2**20), (10, 10 * 2**20)]}


def function_contenders(rule: str, params: list[Any], grads: list[Any]) -> dict[str, Step]:
    case, function, count = CASES[rule], getattr(og, f"{rule.lower()}_step"), itertools.count(1)
    arrays = (*params, *grads, *(np.zeros_like(params[0]) for _ in case.states), *[np.ones(1)] * (rule == "NAdam"))
    steps: dict[str, Step] = {
        TEXTBOOK: per_array(np, rule, params, grads, partial(case.expressions, np)),
        UNBOUND: lambda: function(*arrays, step=next(count), lr=LR, **case.options),
    }
    check(np, steps, params, [grads])
    return steps


def growth_contenders(growth: str, tiny: bool) -> dict[str, Step]:
    """Each makes an Adam and takes two steps."""
    steps: dict[str, Step] = {}
    for name, (arrays, size) in zip(("1 ×", "10 ×"), GROWTHS[growth], strict=True):
        shapes = [min(size, 9)] * min(arrays, 9) if tiny else [size] * arrays
        params, grads = ([np.full(shape, 0.5, np.float32) for shape in shapes] for _ in range(2))

        def run(params: list[Any] = params, grads: list[Any] = grads) -> None:
            opt = og.Adam(params)
            opt.step(grads)
            opt.step(grads)

        steps[name] = run
    return steps
