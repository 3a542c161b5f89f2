"""The bytes of AdamW, Muon and Adafactor in each format, beside those of torch, bitsandbytes and torchao."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch

from optim_gpu.backends import transforming

from ..harness.machine import optional
from .footprint import footprint
from .model import GPT2, Size

OURS = "optim_gpu.torch"
_BFLOAT16, _INT8, _STOCHASTIC = {"state_dtype": "bfloat16"}, {"state_dtype": "int8"}, {"rounding": "stochastic"}
#: By the weights' dtype. Rounding to nearest takes what stochastic rounding does, and float16 what bfloat16 does.
_FORMATS: dict[str, list[dict[str, str]]] = {
    "float32": [{}, _BFLOAT16, _INT8],
    "bfloat16": [{}, _BFLOAT16, _INT8, _STOCHASTIC, _STOCHASTIC | _BFLOAT16, _STOCHASTIC | _INT8],
}
_PEERS = [("bitsandbytes.optim", "AdamW8bit"), ("torchao.optim", "AdamW8bit"), ("torchao.optim", "AdamW4bit")]
#: Further iterations of Muon take time, and no more memory.
_SHARED: dict[str, dict[str, Any]] = {"AdamW": {}, "Muon": {"ns_steps": 2}, "Adafactor": {}}
RULES = tuple(_SHARED)


class Contender(NamedTuple):
    module: str
    kind: str
    options: dict[str, Any]

    def __str__(self) -> str:
        name = "ours" if self.module == OURS else f"{self.module.partition('.')[0]} {self.kind}"
        return ", ".join([name, *(f"{key}={value}" for key, value in self.options.items())])


def contenders(rule: str, dtype: str) -> Iterator[Contender]:
    yield Contender("torch.optim", rule, {"fused": True} if rule == "AdamW" else {})
    for options in _FORMATS[dtype]:
        if rule != "Adafactor" or "state_dtype" not in options:
            yield Contender(OURS, rule, options)
    if rule == "AdamW":
        yield from (Contender(module, kind, {}) for module, kind in _PEERS)


def rows(rule: str, size: Size, device: str) -> Iterator[tuple[str, ...]]:
    """Each contender's state, held bytes, peak, and peak with `step_in_backward`."""
    muons_limits = {name: size.scaled(getattr(transforming, name)) for name in ("CPU_MEMORY", "GPU_MEMORY")}
    for dtype in _FORMATS:
        model = GPT2(size).to(device, getattr(torch, dtype))
        if rule == "Muon":
            for name, param in model.named_parameters():
                param.requires_grad_(name.startswith("layers") and param.ndim == 2)
        for contender in contenders(rule, dtype):
            with mock.patch.dict(vars(transforming), muons_limits):
                cells = _cells(model, size, contender, _SHARED[rule])
            yield rule, dtype, str(contender), *cells


def _cells(model: GPT2, size: Size, contender: Contender, shared: dict[str, Any]) -> list[str]:
    if (kind := getattr(optional(contender.module), contender.kind, None)) is None:
        return ["not installed", "", "", ""]
    make = partial(kind, **contender.options, **shared)
    # On a CPU the peers do not run their GPU kernels, so their temporaries there would mislead.
    has_peak = model.embedding.is_cuda or contender[:2] not in _PEERS
    with torch.compiler.set_stance("default" if has_peak else "force_eager"):
        state, held, peak = footprint(model, size, make, in_backward=False)
    early = f"{footprint(model, size, make, in_backward=True).peak:.2f}" if contender.module == OURS else ""
    return [f"{state:.2f}", f"{held:.2f}", f"{peak:.2f}" if has_peak else "", early]
