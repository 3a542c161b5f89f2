"""Adam on the same number of rows in a short and in a tall table, here and in torch."""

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
MANY, ROOMY = (2**17, 128), {"a quarter of the rows": 2**19}
_EPS = 1e-20


def checked_contenders(machine: Machine, tables: dict[str, int], values: Any, tiny: bool) -> dict[str, Step]:
    """Each is checked by its first step."""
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
        for contender, step in own.items():
            table.fill(0)
            step()
            if not xp.allclose(table[indices], -LR * xp.sign(values)) or xp.count_nonzero(table) != values.size:
                raise AssertionError(f"{contender} got a wrong step")
        steps |= own
    return steps


def _torch(torch: Any, *arrays: Any) -> Step:
    """The gradient is not coalesced, like an embedding's."""
    table, indices, values = (tensor_of(torch, array) for array in arrays)
    table.grad = torch.sparse_coo_tensor(indices[None], values, table.shape, check_invariants=False)
    step: Step = torch.optim.SparseAdam([table], LR, eps=_EPS).step
    return step
