"""`optim_gpu.torch` beside torch's own optimizers, on the same tensors."""

from __future__ import annotations

import itertools
from functools import partial
from typing import Any

from ..harness.machine import Machine
from ..harness.measure import REFILL
from ..harness.timing import Step
from .by_hand import CASES, LR
from .contenders import check, tensor_of, torch_optimizers

NAME = "optim_gpu.torch"
NOT_IN_TORCH = ("Lion", "LAMB")


def checked_contenders(machine: Machine, rule: str, params: list[Any], grad_sets: list[list[Any]]) -> dict[str, Step]:
    """With several sets of gradients, each step gets the next, and the time to hand them over is subtracted."""
    import optim_gpu.torch

    tensors, *sets = ([tensor_of(machine.torch, each) for each in arrays] for arrays in (params, *grad_sets))
    turns = itertools.cycle(sets)

    def hand_over() -> None:
        for tensor, grad in zip(tensors, next(turns), strict=True):
            tensor.grad = grad

    hand_over()
    optimizers = {NAME: getattr(optim_gpu.torch, rule)(tensors, LR, **CASES[rule].options)}
    steps = {name: opt.step for name, opt in (optimizers | torch_optimizers(machine.torch, rule, tensors)).items()}
    if len(sets) > 1:
        steps = {name: partial(_after, hand_over, step) for name, step in steps.items()}
    check(machine.xp, steps, params, grad_sets)
    return steps | ({REFILL: hand_over} if len(sets) > 1 else {})


def _after(first: Step, step: Step) -> None:
    first()
    step()
