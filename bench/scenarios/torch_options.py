"""The torch AdamW on a GPU with int8 state, with clipping and in a CUDA graph, beside torch's fused one."""

from __future__ import annotations

from typing import Any, NamedTuple

import optim_gpu as og

from ..harness.machine import Machine
from ..harness.timing import Step
from .by_hand import LR
from .contenders import UNBOUND, check, tensor_of
from .drop_in import NAME

FUSED = "torch fused"


class Variant(NamedTuple):
    options: dict[str, Any]
    least_bytes: float  #: that our step moves for each element


INT8, CLIPPED, REPLAYED = "AdamW, int8 state", "AdamW, clipped", "AdamW, in a graph"
VARIANTS = {
    INT8: Variant({"state_dtype": "int8"}, 16.5),
    CLIPPED: Variant({"clip_norm": 1.0}, 32),
    REPLAYED: Variant({}, 28),
}


def checked_contenders(machine: Machine, variant: str, params: list[Any], grads: list[Any]) -> dict[str, Step]:
    """Each must step like the array class with the same options. torch has no int8 state, and keeps float32."""
    import optim_gpu.torch

    torch, options = machine.torch, VARIANTS[variant].options
    given = [tensor_of(torch, grad) for grad in grads]
    copies = [grad.clone() for grad in given]  # torch clips its gradients in place.
    our_tensors, their_tensors = (_with_gradients(torch, params, each) for each in (given, copies))
    fused = torch.optim.AdamW(their_tensors, LR, fused=True, capturable=variant == REPLAYED)
    steps: dict[str, Step] = {NAME: optim_gpu.torch.AdamW(our_tensors, LR, **options).step, FUSED: fused.step}
    if variant == CLIPPED:
        steps[FUSED] = lambda: (torch.nn.utils.clip_grad_norm_(their_tensors, 1.0, foreach=True), fused.step())
    if variant == REPLAYED:
        steps = {name: _replayed(torch, step) for name, step in steps.items()}

    checked: dict[str, Step] = {UNBOUND: og.AdamW(params, LR, grads=grads, **options).step, NAME: steps[NAME]}
    if variant != INT8:
        checked[FUSED] = lambda: (torch._foreach_copy_(copies, given), steps[FUSED]())
    check(machine.xp, checked, params, [grads])
    return steps


def _with_gradients(torch: Any, params: list[Any], grads: list[Any]) -> list[Any]:
    tensors = [tensor_of(torch, param) for param in params]
    for tensor, grad in zip(tensors, grads, strict=True):
        tensor.grad = grad
    return tensors


def _replayed(torch: Any, step: Step) -> Step:
    """The first call is the ordinary step that a capture needs."""
    graphs: list[Any] = []

    def replay() -> None:
        if graphs:
            graphs[0].replay()
            return
        step()
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[0]):
            step()

    return replay
