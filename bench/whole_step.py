"""AdamW with a loss scaler, skipping, global clipping, an average and zeroing, here and in torch."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

import optim_gpu as og

from .by_hand import LR
from .contenders import BOUND, UNBOUND, Step, tensor_of
from .machine import Machine

NAME = "whole AdamW"
#: Measuring reads g. Applying reads and writes g, p, both moments and the average.
LEAST_BYTES = 44
REFILL, GRAPH, TORCH_PASSES, TORCH_FOLDED = "refill", "optim_gpu, graph", "torch passes", "torch folded"
_SCALE, _CLIP, _DECAY = 4.0, 1.0, 0.9


def optimizer(params: list[Any], grads: list[Any] | None = None) -> og.AdamW:
    scaler = og.LossScaler(_SCALE)
    return og.AdamW(params, LR, grads=grads, grad_scale=scaler, clip_norm=_CLIP, ema_decay=_DECAY, zero_grad=True)


def contenders(machine: Machine, params: list[Any], values: list[Any]) -> tuple[dict[str, Step], list[Any]]:
    """The steps, and the gradient values that they start from.

    Each step first refills the gradients, since zeros are not real data. `REFILL` does that alone.
    """
    xp = machine.xp
    starts = list(itertools.accumulate((-(-each.size // 128) * 128 for each in values), initial=0))
    source, buffer = xp.zeros((2, starts[-1]), np.float32)
    sources, grads = (
        [flat[at : at + each.size].reshape(each.shape) for at, each in zip(starts, values, strict=False)]
        for flat in (source, buffer)
    )
    for view, each in zip(sources, values, strict=True):
        view[...] = each

    def refilled(step: Step) -> Step:
        return lambda: (xp.copyto(buffer, source), step())

    unbound = optimizer(params)
    steps: dict[str, Step] = {UNBOUND: lambda: unbound.step(grads)}
    if machine.on_gpu:
        steps |= {BOUND: optimizer(params, grads).step, GRAPH: _replayed(xp, optimizer(params, grads))}
    if machine.torch:
        steps |= {
            name: _torch(machine.torch, params, grads, name == TORCH_FOLDED) for name in (TORCH_PASSES, TORCH_FOLDED)
        }
    return {name: refilled(step) for name, step in steps.items()} | {REFILL: refilled(lambda: None)}, sources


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


def _torch(torch: Any, params: list[Any], grads: list[Any], folded: bool) -> Step:
    """torch's fastest call for each pass. Folded, the fused step unscales and clips, which saves two of them."""
    tensors, gradients = ([tensor_of(torch, array) for array in arrays] for arrays in (params, grads))
    for tensor, gradient in zip(tensors, gradients, strict=True):
        tensor.grad = gradient
    opt, averages = torch.optim.AdamW(tensors, LR, fused=True), [tensor.clone() for tensor in tensors]
    scale, streak = tensors[0].new_full((), _SCALE), tensors[0].new_zeros((), dtype=torch.int32)

    def step() -> None:
        if folded:
            norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients))) / scale
            opt.found_inf, opt.grad_scale = (~norm.isfinite()).float(), scale * ((norm + 1e-6) / _CLIP).clamp(min=1)
        else:
            opt.found_inf, opt.grad_scale = scale.new_zeros(()), None
            torch._amp_foreach_non_finite_check_and_unscale_(gradients, opt.found_inf, scale.reciprocal())
            torch.nn.utils.clip_grad_norm_(tensors, _CLIP, foreach=True)
        opt.step()
        torch._amp_update_scale_(scale, streak, opt.found_inf, 2.0, 0.5, 2000)
        torch._foreach_lerp_(averages, tensors, 1 - _DECAY)
        torch._foreach_zero_(gradients)

    return step
