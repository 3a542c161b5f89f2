"""Bound Adam on a GPU with other block and chunk sizes than those of backends/cuda/kernels.py."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest import mock

import optim_gpu as og

from ..harness.timing import Step
from ..harness.workloads import Shape
from .by_hand import LR
from .contenders import check

USUAL = "as shipped"
_SIZES = [(block, block * each) for block in (64, 128, 256, 512) for each in (4, 16, 64)]
_OTHERS = [{"BLOCK": block, "CHUNK": chunk} for block, chunk in _SIZES]


def shapes(every: Mapping[str, list[Shape]]) -> dict[str, list[Shape]]:
    """Each contender has its own state, so the large array is a quarter of the usual one."""
    return {"large": [(max(every["large"][0][0] // 4, 1),)], "resnet50": every["resnet50"]}


def checked_contenders(xp: Any, params: list[Any], grads: list[Any], tiny: bool) -> dict[str, Step]:
    steps: dict[str, Step] = {}
    for constants in [{}, _OTHERS[0], _OTHERS[-1]] if tiny else [{}, *_OTHERS]:
        with _built_with(constants):
            (opt := og.Adam(params, LR, grads=grads)).step()
        steps[", ".join(f"{name} {value}" for name, value in constants.items()) or USUAL] = opt.step
    check(xp, steps, params, [grads])
    return steps


@contextmanager
def _built_with(constants: Mapping[str, int]) -> Iterator[None]:
    """An optimizer keeps the kernels and tables of its first step."""
    from optim_gpu.backends.cuda import kernels

    with mock.patch.dict(vars(kernels), {**constants, "kernel_for": kernels.kernel_for.__wrapped__}):
        yield
