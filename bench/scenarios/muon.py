"""Muon beside torch's, on the hidden matrices of GPT-2 and of a Llama-like model. bench/muon.py counts its work."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import optim_gpu as og

from ..harness.machine import Machine, optional
from ..harness.timing import Step
from ..harness.workloads import Shape, gpt2, random
from . import drop_in, references
from .contenders import UNBOUND, tensor_of

TORCH, FORMULA = "torch.optim.Muon", "torch's formula in float32"
#: With 16-bit products: 8 for the norm, which must be known before rounding, 14 for momentum, and 10 for the weights.
LEAST_BYTES = {"Muon": 32, "NorMuon": 34}
#: One layer of each. The second has the sizes of Llama 3 8B.
LAYERS: dict[str, list[Shape]] = {
    "gpt2": [shape for shape in gpt2()[2:14] if len(shape) == 2],
    "llama": [(4096, 4096), (1024, 4096), (1024, 4096), (4096, 4096), (14336, 4096), (14336, 4096), (4096, 14336)],
}
#: The decay is small, so that it does not hide a wrong direction from the check.
_LR, _DECAY, _MOMENTUM = 0.02, 1e-3, 0.95


class Model(NamedTuple):
    name: str
    layers: int = 1
    shrink: int = 1  #: divides each side of its matrices

    @property
    def shapes(self) -> list[Shape]:
        return [tuple(side // self.shrink for side in shape) for shape in LAYERS[self.name]] * self.layers

    def __str__(self) -> str:
        return f"{self.name} × {self.layers}" + f" at 1/{self.shrink} width" * (self.shrink > 1)


def timed_models(on_gpu: bool, tiny: bool) -> Iterator[tuple[Model, str | None]]:
    """Each with its `ns_dtype`. On a CPU, torch's bfloat16 products are too slow for the whole width."""
    if tiny:
        yield from ((Model("gpt2", 1, 96), dtype) for dtype in ([None] if on_gpu else ["float32", "bfloat16"]))
    elif on_gpu:
        yield from ((Model("gpt2", 12), None), (Model("llama"), None))
    else:
        yield from ((Model("gpt2"), "float32"), (Model("llama", 1, 8), "float32"))
        yield Model("gpt2", 1, 4), "bfloat16"


def checked_contenders(shapes: list[Shape], ns_dtype: Any, machine: Machine) -> dict[str, Step]:
    """Our two classes, and torch's. That has only bfloat16 products, so a CPU also times its formula in float32."""
    xp, torch = machine.xp, machine.torch
    options: dict[str, Any] = {"lr": _LR, "weight_decay": _DECAY, "momentum": _MOMENTUM}
    params = random(xp, shapes)
    opt = og.Muon(params, ns_dtype=ns_dtype, **options)
    steps: dict[str, Step] = {UNBOUND: partial(opt.step, references.gradients(xp, shapes))}
    steps[UNBOUND]()
    if not torch:
        return steps
    classes: dict[str, Any] = {drop_in.NAME: partial(optional("optim_gpu.torch").Muon, ns_dtype=ns_dtype, **options)}
    if ns_dtype != "float32":
        classes[TORCH] = partial(torch.optim.Muon, **options)
    if not machine.on_gpu:
        classes[FORMULA] = _InFloat32
    start = [tensor_of(torch, each) for each in random(xp, shapes)]
    for name, make in classes.items():
        tensors = references.tensors_with_gradients(machine, "Muon", shapes)
        steps[name] = make(tensors).step
        steps[name]()
        references.check_step(name, 1e-3 if ns_dtype == "float32" else 0.1, start, tensors, params, machine)
    return steps


def plain_iteration(matrix: Any) -> Any:
    """Orthogonalise a tensor with the same products as torch's Muon, but in its own dtype."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix.T if is_tall else matrix) / matrix.norm()
    for _ in range(5):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.T if is_tall else x


class _InFloat32:
    def __init__(self, params: list[Any]) -> None:
        self.params, self.momenta = params, [param.new_zeros(param.shape) for param in params]

    def step(self) -> None:
        for param, momentum in zip(self.params, self.momenta, strict=True):
            momentum.lerp_(param.grad, 1 - _MOMENTUM)
            direction = plain_iteration(param.grad.lerp(momentum, _MOMENTUM))
            rate = _LR * math.sqrt(max(1, param.shape[0] / param.shape[1]))
            param.mul_(1 - _LR * _DECAY).sub_(direction, alpha=rate)
