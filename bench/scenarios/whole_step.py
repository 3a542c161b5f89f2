"""AdamW with a loss scaler, skipping, global clipping, an average and zeroing, here and in torch."""

from __future__ import annotations

import itertools
import math
from functools import partial
from typing import Any, cast

import numpy as np

import optim_gpu as og

from ..harness.machine import Machine
from ..harness.measure import REFILL
from ..harness.timing import Step
from .by_hand import LR
from .contenders import BOUND, UNBOUND, check, tensor_of

NAME = "whole AdamW"
#: Measuring reads g. Applying reads and writes g, p, both moments and the average.
LEAST_BYTES = 44
GRAPH, TORCH_PASSES, TORCH_FOLDED = "optim_gpu, graph", "torch passes", "torch folded"
_SCALE, _CLIP, _DECAY = 4.0, 1.0, 0.9
#: On a CPU, torch's float32 norm of 38 million elements is off by 0.3%.
_TORCH_NORM_ERROR = 0.01


def optimizer(params: list[Any], grads: list[Any] | None = None) -> og.AdamW:
    scaler = og.LossScaler(_SCALE)
    return og.AdamW(params, LR, grads=grads, grad_scale=scaler, clip_norm=_CLIP, ema_decay=_DECAY, zero_grad=True)


def checked_contenders(machine: Machine, params: list[Any], values: list[Any]) -> dict[str, Step]:
    """Each step first refills its gradients, since zeros are not real data. `REFILL` does that alone."""
    xp = machine.xp
    starts = list(itertools.accumulate((-(-each.size // 128) * 128 for each in values), initial=0))
    source, *buffers = flats = xp.zeros((3, starts[-1]), np.float32)
    sources, *grad_sets = (
        [flat[at : at + each.size].reshape(each.shape) for at, each in zip(starts, values, strict=False)]
        for flat in flats
    )
    for view, each in zip(sources, values, strict=True):
        view[...] = each
    grads, turns, unbound = grad_sets[0], itertools.cycle([1, 0]), optimizer(params)

    def refilled(step: Step) -> Step:
        return lambda: (xp.copyto(buffers[0], source), step())

    def at_new_addresses() -> None:
        xp.copyto(buffers[turn := next(turns)], source)
        unbound.step(grad_sets[turn])

    steps: dict[str, Step] = {UNBOUND: at_new_addresses}
    outcomes = {UNBOUND: partial(_outcome, unbound)}
    if machine.on_gpu:
        bound, captured = optimizer(params, grads), optimizer(params, grads)
        steps |= {BOUND: refilled(bound.step), GRAPH: refilled(_replayed(xp, captured))}
        outcomes |= {BOUND: partial(_outcome, bound), GRAPH: partial(_outcome, captured)}
    for name in (TORCH_PASSES, TORCH_FOLDED) if machine.torch else ():
        step, outcomes[name] = _torch(machine.torch, params, grads, folded=name == TORCH_FOLDED)
        steps[name] = refilled(step)

    # An element near eps passes on up to a quarter of an error in the norm.
    check(xp, steps, params, [sources], allowance=0 if machine.on_gpu else _TORCH_NORM_ERROR / 4)
    # The weights show neither the scale, which clipping hides, nor the average, nor the zeroing.
    norm = (
        float(xp.square(source, dtype=np.float64).sum() ** 0.5) / 2 / _SCALE
    )  # The check's last gradients were halved.
    found = {name: outcome() for name, outcome in outcomes.items()}
    for name, (own_norm, average) in found.items():
        steps[name]()
        right_norm = math.isclose(own_norm, norm, rel_tol=_TORCH_NORM_ERROR if name.startswith("torch") else 1e-9)
        if not right_norm or not math.isclose(average, found[UNBOUND][1], rel_tol=1e-4) or flats[1:].any():
            raise AssertionError(f"{name} has the norm {own_norm} and the average {average}, or left a gradient")
    return steps | {REFILL: refilled(lambda: None)}


def _outcome(opt: og.AdamW) -> tuple[float, float]:
    """The last gradient norm, and the first element of the average."""
    return float(cast(Any, opt.grad_norm)), float(opt.state[0]["ema"].flat[0])


def _replayed(cupy: Any, opt: og.AdamW) -> Step:
    """The first call is the ordinary step that a capture needs."""
    graphs: list[Any] = []

    def step() -> None:
        if graphs:
            graphs[0].launch()
            return
        opt.step()
        with cupy.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            opt.step()
            graphs.append(stream.end_capture())

    return step


def _torch(torch: Any, params: list[Any], grads: list[Any], folded: bool) -> tuple[Step, Any]:
    """torch's fastest call for each pass. Folded, the fused step unscales and clips, which saves two passes."""
    tensors, gradients = ([tensor_of(torch, array) for array in arrays] for arrays in (params, grads))
    for tensor, gradient in zip(tensors, gradients, strict=True):
        tensor.grad = gradient
    opt, averages = torch.optim.AdamW(tensors, LR, fused=True), [tensor.clone() for tensor in tensors]
    scale, streak = tensors[0].new_full((), _SCALE), tensors[0].new_zeros((), dtype=torch.int32)
    norm: Any = None

    def step() -> None:
        nonlocal norm
        first = norm is None
        if folded:
            norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients))) / scale
            opt.found_inf, opt.grad_scale = (~norm.isfinite()).float(), scale * ((norm + 1e-6) / _CLIP).clamp(min=1)
        else:
            opt.found_inf, opt.grad_scale = scale.new_zeros(()), None
            torch._amp_foreach_non_finite_check_and_unscale_(gradients, opt.found_inf, scale.reciprocal())
            norm = torch.nn.utils.clip_grad_norm_(tensors, _CLIP, foreach=True)
        opt.step()
        torch._amp_update_scale_(scale, streak, opt.found_inf, 2.0, 0.5, 2000)
        torch._foreach_lerp_(averages, tensors, 1.0 if first else 1 - _DECAY)
        torch._foreach_zero_(gradients)

    return step, lambda: (float(norm), float(averages[0].flatten()[0]))
