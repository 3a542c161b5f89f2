"""A CPU's limit: a loop that only reads and writes a step's own arrays."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

import optim_gpu as og
from optim_gpu.backends.assembly import inlined
from optim_gpu.backends.native.compiler import library

from ..harness.timing import Step

NAME = "read and write"
_PART = 1 << 16


def read_and_write(opt: og.Optimizer, grads: list[Any], trial: bool) -> Step:
    """For an optimizer of float32 arrays that has made up to three state arrays. A trial reads all first."""
    loop = library(inlined("host/threads.cuh") + Path(__file__).with_suffix(".cpp").read_text()).ceiling
    rows = []
    for grad, param, state in zip(grads, opt.param_groups[0]["params"], opt.state.values(), strict=True):
        addresses = [
            array.ctypes.data for array in (grad, param, *(state[name] for name in state if np.ndim(state[name])))
        ]
        rows += [
            [min(_PART, grad.size - at), *(each + 4 * at for each in addresses)] for at in range(0, grad.size, _PART)
        ]
    parts, threads = np.array(rows, np.int64), og.get_num_threads() if sum(row[0] for row in rows) > 2**19 else 1
    table = parts.tobytes()
    return lambda: (opt, loop(table, len(parts), parts.shape[1] - 2, trial, threads, 0))
