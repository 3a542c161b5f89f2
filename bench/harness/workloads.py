"""The shapes of the arrays that the benchmarks step."""

from __future__ import annotations

import math
from typing import Any, TypeAlias

import numpy as np

Shape: TypeAlias = tuple[int, ...]


def resnet50() -> list[Shape]:
    """161 arrays with 25,557,032 elements."""
    shapes: list[Shape] = []

    def convolution(outputs: int, inputs: int, size: int) -> None:
        shapes.extend([(outputs, inputs, size, size), (outputs,), (outputs,)])  # with its batch norm

    convolution(64, 3, 7)
    inputs = 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            convolution(width, inputs, 1)
            convolution(width, width, 3)
            convolution(4 * width, width, 1)
            if block == 0:
                convolution(4 * width, inputs, 1)
            inputs = 4 * width
    return [*shapes, (1000, inputs), (1000,)]


def gpt2() -> list[Shape]:
    """148 arrays with 124,439,808 elements."""
    d = 768
    norm: list[Shape] = [(d,), (d,)]
    attention: list[Shape] = [(d, 3 * d), (3 * d,), (d, d), (d,)]
    mlp: list[Shape] = [(d, 4 * d), (4 * d,), (4 * d, d), (d,)]
    return [(50257, d), (1024, d), *(norm + attention + norm + mlp) * 12, *norm]


DENSE = ("large", "resnet50", "gpt2", "small")
NAMES: tuple[str, ...] = (*DENSE, "sweep", "torch", "formats", "transposed", "layouts", "rows")
NAMES += ("checkpoint", "fitting", "solvers", "references", "muon", "habits", "function", "growth", "start")

#: The sparse gradient's size.
ROWS, ROW_WIDTH = 1000, 16


def workloads(on_gpu: bool, room: int, tiny: bool) -> dict[str, list[Shape]]:
    """The large array shrinks to `room` elements. Tiny workloads only try the benchmark's path."""
    full: dict[str, list[Shape]] = {
        "large": [(min(2**28 if on_gpu else 2**25, 2 ** (room.bit_length() - 1)),)],
        "resnet50": resnet50(),
        "gpt2": gpt2(),
        "small": [(256,)] * 1000,
    }
    if tiny:
        return {name: [tuple(min(n, 9) for n in shape) for shape in shapes[:4]] for name, shapes in full.items()}
    return full


def elements(shapes: list[Shape]) -> int:
    return sum(map(math.prod, shapes))


def random(xp: Any, shapes: list[Shape]) -> list[Any]:
    """Zeros could be faster than real data. One random tile, repeated, is quick to make at any size."""
    tile = xp.asarray(np.random.default_rng(0).standard_normal(min(elements(shapes), 1_000_003), np.float32))
    return [xp.resize(tile[: elements([shape])], shape).copy() for shape in shapes]
