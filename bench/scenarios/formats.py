"""AdamW in each of our formats, beside torch's fused bfloat16 one, and the 8-bit ones of bitsandbytes and torchao."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

import optim_gpu as og
from optim_gpu.arrays.dtypes import named

from ..harness.machine import Machine
from ..harness.timing import Step
from .contenders import tensor_of


class Format(NamedTuple):
    dtype: str  #: of the weights and the gradients
    options: dict[str, Any]
    least_bytes: float  #: that an AdamW step moves for each element


FLOAT32, NEAREST, COMPENSATED, FLOAT16 = "float32", "nearest", "compensated", "compensated float16"
ALL_16, INT8, TORCH = "stochastic, bfloat16 state", "compensated, int8 state", "torch fused, bfloat16"
FORMATS = {
    FLOAT32: Format("float32", {}, 28),
    NEAREST: Format("bfloat16", {"rounding": "nearest"}, 22),
    COMPENSATED: Format("bfloat16", {}, 26),
    FLOAT16: Format("float16", {}, 26),
    "stochastic": Format("bfloat16", {"rounding": "stochastic"}, 22),
    ALL_16: Format("bfloat16", {"rounding": "stochastic", "state_dtype": "bfloat16"}, 14),
    INT8: Format("bfloat16", {"state_dtype": "int8"}, 12.5),
    "stochastic, int8 state": Format("bfloat16", {"rounding": "stochastic", "state_dtype": "int8"}, 10.5),
}
#: Each library's module with an AdamW8bit. Neither keeps a remainder, and each has 4 bytes of scales for 256 codes.
PEERS = {"bitsandbytes": "bitsandbytes.optim", "torchao": "torchao.optim"}
_OTHERS = {TORCH: FORMATS[ALL_16]} | dict.fromkeys(PEERS, Format("bfloat16", {}, 10 + 16 / 256))
_LR = 2.0**-10


def format_of(contender: str) -> Format:
    return (FORMATS | _OTHERS).get(contender, FORMATS[FLOAT32])


def checked_contenders(machine: Machine, names: Sequence[str], values: list[Any]) -> dict[str, Step]:
    """From zero weights, each one's first step must be the rate, which every format holds."""
    xp = machine.xp
    steps: dict[str, Step] = {}
    for name in (*names, *[TORCH] * bool(machine.torch and ALL_16 in names)):
        dtype, options, _ = format_of(name)
        grads = [(each + xp.sign(each)).astype(named(dtype)) for each in values]
        params = [xp.zeros_like(grad) for grad in grads]
        if name in _OTHERS:
            steps[name] = _torch(machine.torch, name, params, grads)
        else:
            steps[name] = og.AdamW(params, _LR, grads=grads, **options).step
        steps[name]()
        for param, each in zip(params, values, strict=True):
            if not xp.allclose(param.astype(np.float32), -_LR * xp.sign(each), rtol=2.0**-6):
                raise AssertionError(f"{name} got a wrong step")
    return steps


def _torch(torch: Any, name: str, params: list[Any], grads: list[Any]) -> Step:
    tensors, gradients = (
        [tensor_of(torch, x.view(np.int16)).view(torch.bfloat16) for x in xs] for xs in (params, grads)
    )
    for tensor, gradient in zip(tensors, gradients, strict=True):
        tensor.grad = gradient
    make = import_module(PEERS[name]).AdamW8bit if name in PEERS else partial(torch.optim.AdamW, fused=True)
    step: Step = make(tensors, _LR).step
    return step
