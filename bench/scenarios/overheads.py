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
#: The option that takes a new value in each call of a function, by the workload's name.
FUNCTION_HABITS = {"function": "", "function, new lr": "lr", "function, new ema_decay": "ema_decay"}
#: A name for each pair of models, with their numbers of arrays and of elements in each.
GROWTHS = {
    "arrays": [(1000, 256), (10_000, 256)],
    "elements": [(10, 2**20), (10, 10 * 2**20)],
    "groups added": [(1000, 256), (10_000, 256)],
}


def function_contenders(rule: str, changing: str, params: list[Any], grads: list[Any]) -> dict[str, Step]:
    """Each call of ours has the next step's number. A new `lr` differs too little to show in the result."""
    case, function, count = CASES[rule], getattr(og, f"{rule.lower()}_step"), itertools.count(1)
    arrays = (*params, *grads, *(np.zeros_like(params[0]) for _ in case.states), *[np.ones(1)] * (rule == "NAdam"))
    ema, options = np.zeros_like(params[0]), case.options

    def averaged(t: int, p: Any, g: Any, *state: Any) -> list[Any]:
        stepped, decay = case.expressions(np, t, p, g, *state), t / (t + 9)
        np.add(decay * ema, (1 - decay) * p, out=ema)
        return stepped

    ours: dict[str, Step] = {
        "": lambda: function(*arrays, step=next(count), lr=LR, **options),
        "lr": lambda: function(*arrays, step=(t := next(count)), lr=LR + t * 1e-15, **options),
        "ema_decay": lambda: function(
            *arrays, step=(t := next(count)), lr=LR, ema=ema, ema_decay=t / (t + 9), **options
        ),
    }
    textbook = averaged if changing == "ema_decay" else partial(case.expressions, np)
    steps = {TEXTBOOK: per_array(np, rule, params, grads, textbook), UNBOUND: ours[changing]}
    check(np, steps, params, [grads])
    return steps


def growth_contenders(growth: str, tiny: bool) -> dict[str, Step]:
    """Each makes an Adam and takes two steps."""
    steps: dict[str, Step] = {}
    for name, (arrays, size) in zip(("1 ×", "10 ×"), GROWTHS[growth], strict=True):
        shapes = [min(size, 9)] * min(arrays, 9) if tiny else [size] * arrays
        params, grads = ([np.full(shape, 0.5, np.float32) for shape in shapes] for _ in range(2))

        def run(params: list[Any] = params, grads: list[Any] = grads) -> None:
            first = 1 if growth == "groups added" else len(params)
            opt = og.Adam(params[:first])
            for param in params[first:]:
                opt.add_param_group({"params": param})
            opt.step(grads)
            opt.step(grads)

        steps[name] = run
    return steps
