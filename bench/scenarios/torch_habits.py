"""What a torch training loop may change between steps: our AdamW beside torch's fused one, in the same loop."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from ..harness.machine import Machine
from ..harness.measure import REFILL
from ..harness.timing import Step
from ..harness.workloads import random
from .contenders import tensor_of
from .drop_in import NAME
from .habits import with_gaps

FUSED = "torch fused"


class Habit(NamedTuple):
    #: Takes torch, what makes an optimizer, and the weights. Returns what follows each backward pass.
    loop: Callable[[Any, Callable[..., Any], list[Any]], Step]
    least: float  #: the target for our speed over torch's
    tensors: int = 1000
    gaps: bool = False  #: whether another tenth of the gradients is None each time


def _steady(torch: Any, make: Callable[..., Any], params: list[Any]) -> Step:
    step: Step = make(params).step
    return step


def _rebound(many: int, torch: Any, make: Callable[..., Any], params: list[Any]) -> Step:
    opt = make(params)

    def step() -> None:
        for param in params[:many]:
            param.data = param.data.clamp(-9, 9)
        opt.step()

    return step


def _scheduled(scheduler: str, torch: Any, make: Callable[..., Any], params: list[Any], **options: Any) -> Step:
    opt = make([{"params": [each]} for each in params])
    schedule = getattr(torch.optim.lr_scheduler, scheduler)(opt, **options)

    def step() -> None:
        opt.step()
        schedule.step()

    return step


def _apart(torch: Any, make: Callable[..., Any], params: list[Any]) -> Step:
    optimizers = [make([each]) for each in params]
    return lambda: [opt.step() for opt in optimizers]


HABITS = {
    "new gradients": Habit(_steady, 4),
    "one p.data rebound": Habit(partial(_rebound, 1), 1.5),
    "every p.data rebound": Habit(partial(_rebound, 1000), 1),
    "a tenth without gradients": Habit(_steady, 2.5, gaps=True),
    "200 groups, ExponentialLR": Habit(partial(_scheduled, "ExponentialLR", gamma=0.9999), 3, 200),
    "200 groups, OneCycleLR": Habit(partial(_scheduled, "OneCycleLR", max_lr=1e-3, total_steps=10**6), 3, 200),
    "an optimizer for each tensor": Habit(_apart, 1),
}


def checked_contenders(machine: Machine, name: str, most: int) -> dict[str, Step]:
    """Each step gets other gradient tensors, and the time to hand them over is subtracted."""
    import optim_gpu.torch

    habit, torch = HABITS[name], machine.torch

    def tensors() -> list[Any]:
        return [tensor_of(torch, each).clone() for each in random(machine.xp, [(256,)] * min(habit.tensors, most))]

    def contender(make: Callable[..., Any] | None) -> tuple[list[Any], Step]:
        params = list(map(torch.nn.Parameter, tensors()))
        turns = with_gaps(tensors()) if habit.gaps else itertools.cycle([tensors(), tensors()])
        rest = habit.loop(torch, make, params) if make else lambda: None

        def step() -> None:
            for param, grad in zip(params, next(turns), strict=True):
                param.grad = grad
            rest()

        for _ in range(5):
            step()
        return params, step

    ours, our_step = contender(optim_gpu.torch.AdamW)
    theirs, their_step = contender(partial(torch.optim.AdamW, fused=True))
    torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=1e-6)
    return {NAME: our_step, FUSED: their_step, REFILL: contender(None)[1]}
