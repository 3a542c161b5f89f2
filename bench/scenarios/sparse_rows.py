"""Adam on some rows of a table, here and in torch: distinct rows, and rows that repeat as words do."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

import optim_gpu as og

from ..harness.machine import Machine
from ..harness.timing import Step
from .by_hand import LR
from .contenders import tensor_of

TALL, UNIQUE, TORCH = "rows of 10^7", ", unique", ", torch SparseAdam"
TABLES = {"rows of 10^4": 10**4, TALL: 10**7}
#: A gradient, and its table, large enough to show a GPU's bandwidth and not its latency.
QUARTER = "a quarter of the rows"
MANY, ROOMY = (2**19, 64), {QUARTER: 2**21}
TEXT = (2**17, 64)  #: the gradient with repeats
#: On a CPU: each width of narrow rows, and the most time that a tenth of them may take, over the dense step's.
NARROW = {1: 3.0, 3: 1.0, 45: 0.4}
DENSE, SORTED, SHUFFLED, OURS, ADD_AT = "dense", "a tenth, sorted", "a tenth, shuffled", "optim_gpu", "numpy.add.at"
_EPS = 1e-20


def checked_contenders(tables: dict[str, int], tiny: bool, machine: Machine, values: Any) -> dict[str, Step]:
    """The contenders, each of which is checked by its first step."""
    xp = machine.xp
    steps: dict[str, Step] = {}
    for name, height in tables.items():
        table = xp.zeros((2 * len(values) if tiny else height, values.shape[1]), np.float32)
        indices = xp.asarray(np.random.default_rng(0).choice(len(table), len(values), replace=False))
        own: dict[str, Step] = {
            name + UNIQUE * unique: partial(og.Adam(table, LR, eps=_EPS).step, og.Rows(indices, values, unique=unique))
            for unique in (True, False)
        }
        if machine.torch:
            own[name + TORCH] = _torch(machine.torch, table, indices, values)
        _check(xp, own, table, indices, -LR * xp.sign(values))
        steps |= own
    return steps


def zipf(count: int, height: int) -> Any:
    """Indices as of words in a text. The commonest is about a tenth of them."""
    return (np.random.default_rng(0).zipf(1.1, count) - 1) % height


def repeated_contenders(machine: Machine, values: Any) -> dict[str, Step]:
    """The same number of rows, with and without repeats. The values are positive, so no sum is zero."""
    xp, values, height = machine.xp, 1 + abs(values), 4 * len(values)
    steps: dict[str, Step] = {}
    distinct = np.random.default_rng(0).choice(height, len(values), replace=False)
    for name, rows in {"no repeats": distinct, "Zipf": zipf(len(values), height)}.items():
        table, indices = xp.zeros((height, values.shape[1]), np.float32), xp.asarray(rows)
        own: dict[str, Step] = {name: partial(og.Adam(table, LR, eps=_EPS).step, og.Rows(indices, values))}
        if machine.torch:
            own[name + TORCH] = _torch(machine.torch, table, indices, values)
        _check(xp, own, table, xp.asarray(np.unique(rows)), -LR)
        steps |= own
    return steps


def narrow_contenders(machine: Machine, values: Any) -> dict[str, Step]:
    table, count = np.zeros_like(values), len(values) // 10
    shuffled, some = np.random.default_rng(0).choice(len(values), count, replace=False), values[:count].copy()
    steps: dict[str, Step] = {DENSE: partial(og.Adam(table, LR, eps=_EPS).step, values)}
    _check(np, steps, table, ..., -LR * np.sign(values))
    for name, indices in {SORTED: np.sort(shuffled), SHUFFLED: shuffled}.items():
        steps[name] = partial(og.Adam(table, LR, eps=_EPS).step, og.Rows(indices, some, unique=True))
        _check(np, {name: steps[name]}, table, indices, -LR * np.sign(some))
    return steps


def scatter_contenders(machine: Machine, values: Any) -> dict[str, Step]:
    """SGD on a hundred times as many indices as there are elements."""
    table, values = np.zeros(len(values) // 100, np.float32), 1 + abs(values)
    indices = np.random.default_rng(0).integers(len(table), size=len(values))
    steps: dict[str, Step] = {
        OURS: partial(og.SGD(table, 1, maximize=True).step, og.Rows(indices, values)),
        ADD_AT: partial(np.add.at, table, indices, values),
    }
    _check(np, steps, table, ..., np.bincount(indices, values))
    return steps


def _check(xp: Any, steps: dict[str, Step], table: Any, indices: Any, expected: Any) -> None:
    for name, step in steps.items():
        table.fill(0)
        step()
        if not xp.allclose(table[indices], expected) or xp.count_nonzero(table) != table[indices].size:
            raise AssertionError(f"{name} got a wrong step")


def _torch(torch: Any, *arrays: Any) -> Step:
    """The gradient is not coalesced, like an embedding's."""
    table, indices, values = (tensor_of(torch, array) for array in arrays)
    table.grad = torch.sparse_coo_tensor(indices[None], values, table.shape, check_invariants=False)
    step: Step = torch.optim.SparseAdam([table], LR, eps=_EPS).step
    return step
