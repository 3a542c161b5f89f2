"""The ways to step one set of arrays, and the check that they all compute the same."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import optim_gpu as og

from ..harness.machine import Machine
from ..harness.timing import Step
from .by_hand import CASES, LR, plain_kernel

BOUND, UNBOUND, TEXTBOOK, PLAIN = "optim_gpu, bound", "optim_gpu", "textbook", "plain kernels"
NUMPY = "optim_gpu, NumPy"
TORCH = {"torch fused": {"fused": True}, "torch foreach": {"foreach": True}, "torch loop": {"foreach": False}}
_START = 2.0**-6


class Unbound:
    """A framework hands over gradients at new addresses, so this takes equal sets in turn."""

    def __init__(self, opt: og.Optimizer, grad_sets: list[list[Any]]) -> None:
        self.opt, self._turns = opt, itertools.cycle(grad_sets)

    def __call__(self) -> None:
        self.opt.step(next(self._turns))


def contenders(machine: Machine, rule: str, params: list[Any], grad_sets: list[list[Any]]) -> dict[str, Step]:
    """All of them step the same `params`, each with state of its own. The textbook form comes first."""
    xp, case, make, grads = machine.xp, CASES[rule], getattr(og, rule), grad_sets[0]
    steps = {TEXTBOOK: per_array(xp, rule, params, grads, partial(case.expressions, xp))}
    steps[UNBOUND] = Unbound(
        make(params, LR, backend="cuda" if machine.on_gpu else "native", **case.options), grad_sets
    )
    if machine.on_gpu:
        steps[BOUND] = make(params, LR, grads=grads, **case.options).step
    else:
        steps[NUMPY] = Unbound(make(params, LR, backend="numpy", **case.options), grad_sets)
    if machine.on_gpu and case.kernel:
        kernel = plain_kernel(xp, rule)
        steps[PLAIN] = per_array(
            xp, rule, params, grads, lambda t, p, g, *state: kernel(g, LR, 1 - 0.9**t, 1 - 0.999**t, p, *state)[1:]
        )
    in_torch = machine.torch and hasattr(machine.torch.optim, rule)
    return steps | (_torch_variants(machine.torch, rule, params, grads) if in_torch else {})


def check(xp: Any, steps: dict[str, Step], params: list[Any], grad_sets: list[list[Any]], allowance: float = 0) -> None:
    """Raise unless three steps take every contender where they take the first.

    The gradients change between the steps, or the betas would not show. The weights start small
    enough for a step to outweigh their rounding, and large enough for decay to show.
    """
    start, expected = xp.concatenate([grad.ravel() for grad in grad_sets[0]]) * _START, None
    rounding = 4 * float(np.finfo(np.float32).eps) * float(abs(start).max())
    for name, step in steps.items():
        for param, grad in zip(params, grad_sets[0], strict=True):
            xp.multiply(grad, _START, out=param)
        for factor in (-2, -0.25, 2):  # These leave the gradients as they were.
            step()
            for grad in itertools.chain(*grad_sets):
                grad *= factor
        moved = xp.concatenate([param.ravel() for param in params])
        moved -= start
        expected = moved if expected is None else expected
        # 1 − β₂ formed in float32, as some torch kernels have it, makes a relative error of 1e-5.
        error, size = float(abs(moved - expected).max()), float(abs(expected).max())
        if not error < (1e-4 + allowance) * size + rounding:
            raise AssertionError(f"{name} is off by {error:.3g} in steps of {size:.3g}")


def tensor_of(torch: Any, array: Any) -> Any:
    return torch.from_numpy(array) if isinstance(array, np.ndarray) else torch.from_dlpack(array)


def per_array(xp: Any, rule: str, params: list[Any], grads: list[Any], update: Callable[..., Any]) -> Step:
    rows = [[p, g, *(xp.zeros_like(p) for _ in CASES[rule].states)] for p, g in zip(params, grads, strict=True)]
    count = itertools.count(1)

    def step() -> None:
        t = next(count)
        for arrays in rows:
            arrays[2:] = update(t, *arrays)

    return step


def _torch_variants(torch: Any, rule: str, params: list[Any], grads: list[Any]) -> dict[str, Step]:
    tensors = [tensor_of(torch, param) for param in params]
    for tensor, grad in zip(tensors, grads, strict=True):
        tensor.grad = tensor_of(torch, grad)
    return {name: opt.step for name, opt in torch_optimizers(torch, rule, tensors).items()}


def torch_optimizers(torch: Any, rule: str, tensors: list[Any]) -> dict[str, Any]:
    probe = tensors[0].new_ones(1)
    probe.grad = probe.clone()
    make, made = getattr(torch.optim, rule), {}
    for name, switch in TORCH.items():
        try:
            make([probe], lr=LR, **switch).step()
        except (TypeError, RuntimeError):  # torch fuses only some rules, on some devices
            continue
        made[name] = make(tensors, lr=LR, **CASES[rule].options, **switch)
    return made
