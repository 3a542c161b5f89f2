"""What a step on a GPU costs the host."""

from __future__ import annotations

import itertools

import numpy as np

import optim_gpu as og

from ..harness.machine import Machine
from ..harness.timing import Effort, Step, interleave
from ..harness.workloads import random
from .by_hand import LR, plain_kernel


def seconds(machine: Machine, effort: Effort, many: int) -> dict[str, float]:
    """Adam on arrays so small that only the host's time counts."""
    cupy = machine.xp
    params, grads, others = (random(cupy, [(256,)] * many) for _ in range(3))
    p, g, m, v = params[0], grads[0], cupy.zeros(256, np.float32), cupy.zeros(256, np.float32)
    unbound, turns, plain = og.Adam(params), itertools.cycle([grads, others]), plain_kernel(cupy, "Adam")
    empty = cupy.RawKernel('extern "C" __global__ void empty() {}', "empty")
    function, count = empty.kernel.ptr, itertools.count(1)
    steps: dict[str, Step] = {
        "bare launch": lambda: cupy.cuda.driver.launchKernel(function, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0),
        "bound step, few arrays": og.Adam(params[:10], grads=grads[:10]).step,
        "bound step, many arrays": og.Adam(params, grads=grads).step,
        "unbound step, many arrays": lambda: unbound.step(next(turns)),
        "reading many gradients": lambda: [(grad.data.ptr, grad.shape, grad.dtype) for grad in next(turns)],
        # A loop over a model's arrays repeats its step, and so can reuse the scalars.
        "function, same step": lambda: og.adam_step(p, g, m, v, step=5, lr=LR),
        "function, new step": lambda: og.adam_step(p, g, m, v, step=next(count), lr=LR),
        "plain kernel, same step": lambda: plain(g, LR, 0.4, 0.005, p, m, v),
        "plain kernel, new step": lambda: plain(g, LR, 1 - 0.9 ** (t := next(count)), 1 - 0.999**t, p, m, v),
    }
    timings = interleave(machine, steps, effort._replace(rounds=3 * effort.rounds))
    return {name: timing.host_seconds for name, timing in timings.items()}
