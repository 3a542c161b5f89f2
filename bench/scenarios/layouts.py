"""Arrays that do not lie alike: transposed gradients, views of a flat buffer, and channels-last weights."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import optim_gpu as og
from optim_gpu.arrays.dtypes import named

from ..harness.timing import Step
from ..harness.workloads import Shape
from .by_hand import LR
from .contenders import check
from .formats import ALL_16, FLOAT32, FORMATS, INT8

IN_ORDER, TRANSPOSED = "in the weights' order", "transposed"
#: Copies of some arrays, which lie otherwise.
Placing: TypeAlias = Callable[[Any, list[Any]], list[Any]]


def matrices(gpt2: list[Shape]) -> list[Shape]:
    """The shapes of one layer's matrices."""
    return [shape for shape in gpt2[:14] if shape[1:]][-4:]


def _apart(xp: Any, arrays: list[Any]) -> list[Any]:
    return [array.copy() for array in arrays]


def transposed(xp: Any, arrays: list[Any]) -> list[Any]:
    return [array.T.copy().T for array in arrays]


def _flat(xp: Any, arrays: list[Any]) -> list[Any]:
    """One element at the buffer's start puts all the others off a 16-byte boundary."""
    buffer = xp.concatenate([arrays[0].ravel()[:1], *(array.ravel() for array in arrays)])
    ends = itertools.accumulate(array.size for array in arrays)
    return [buffer[1 + end - each.size : 1 + end].reshape(each.shape) for each, end in zip(arrays, ends, strict=True)]


def _channels_last(xp: Any, arrays: list[Any]) -> list[Any]:
    return [
        each.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2) if each.ndim == 4 else each.copy() for each in arrays
    ]


class Layout(NamedTuple):
    format: str
    weights: Placing = _apart
    grads: Placing = _apart

    def step(self, xp: Any, values: list[Any]) -> tuple[Step, list[Any]]:
        """A bound AdamW's, and its weights."""
        dtype, options, _ = FORMATS[self.format]
        narrow = [each.astype(named(dtype)) for each in values]
        params = self.weights(xp, narrow)
        return og.AdamW(params, LR, grads=self.grads(xp, narrow), **options).step, params


LAYOUTS = {
    f"{name}, {format}": Layout(format, weights, grads)
    for name, weights, grads, formats in [
        ("flat buffers", _flat, _flat, (FLOAT32, INT8)),
        ("flat gradients", _apart, _flat, (FLOAT32, ALL_16, INT8)),
        ("channels last", _channels_last, _channels_last, (ALL_16, INT8)),
        ("channels-last gradients", _apart, _channels_last, (FLOAT32,)),
    ]
    for format in formats
}


def checked_contenders(xp: Any, name: str, values: list[Any]) -> dict[str, Step]:
    """A contender whose first step must give the same bits as contiguous arrays do."""
    layout = LAYOUTS[name]
    (step, found), (plain, expected) = (each.step(xp, values) for each in (layout, Layout(layout.format)))
    step(), plain()
    if not all(map(xp.array_equal, found, expected)):
        raise AssertionError(f"{name} got a wrong step")
    return {name: step}


def transposed_contenders(xp: Any, params: list[Any], grads: list[Any]) -> dict[str, Step]:
    turned, copies = transposed(xp, grads), _apart(xp, grads)
    copied = og.Adam(params, LR, grads=copies)

    def copy_first() -> None:
        for copy, grad in zip(copies, turned, strict=True):
            copy[...] = grad
        copied.step()

    steps: dict[str, Step] = {
        IN_ORDER: og.Adam(params, LR, grads=grads).step,
        TRANSPOSED: og.Adam(params, LR, grads=turned).step,
        "transposed, copied first": copy_first,
    }
    check(xp, steps, params, [grads, turned])
    return steps
