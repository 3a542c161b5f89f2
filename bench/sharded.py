"""Sharded AdamW beside an all-reduce and a full step, on the ResNet-50 shapes: mpiexec -n 2 python -m bench.sharded"""

from __future__ import annotations

import argparse
from typing import Any

import numpy as np
from mpi4py import MPI

import optim_gpu as og
from optim_gpu.distributed import Sharded

from . import report
from .harness.machine import find_cpu, find_gpu
from .harness.timing import ON_CPU, TINY, interleave
from .harness.workloads import elements, workloads

COMM = MPI.COMM_WORLD


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.sharded", description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="time the CPU even if there is a GPU")
    parser.add_argument("--tiny", action="store_true", help="only try the path, on tiny arrays")
    arguments = parser.parse_args()
    neighbours = COMM.Split_type(MPI.COMM_TYPE_SHARED)
    og.set_num_threads(max(og.get_num_threads() // neighbours.size, 1))
    machine = (None if arguments.cpu else find_gpu()) or find_cpu()
    xp, shapes = machine.xp, workloads(False, 2, arguments.tiny)["resnet50"]
    if machine.on_gpu:
        xp.cuda.Device(neighbours.rank % xp.cuda.runtime.getDeviceCount()).use()

    def split(flat: Any) -> list[Any]:
        parts = xp.split(flat, np.cumsum([elements([shape]) for shape in shapes])[:-1].tolist())
        return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]

    own = xp.asarray(np.random.default_rng(COMM.rank).standard_normal(elements(shapes), np.float32))
    summed, *weights = (xp.zeros_like(own) for _ in range(3))
    sharded = Sharded(og.AdamW, split(weights[0]), grads=split(own))
    plain = og.AdamW(split(weights[1]), grads=split(summed), grad_scale=COMM.size)

    def unsharded() -> None:
        """At its best: the gradients lie in one buffer already, and the step divides them."""
        if machine.on_gpu:
            COMM.Allreduce(MPI.IN_PLACE, here := own.get())
            summed.set(here)
        else:
            COMM.Allreduce(own, summed)
        plain.step()

    steps = {"Sharded": sharded.step, "all-reduce, then a full step": unsharded}
    # One call a sample, since all ranks must make equally many.
    timings = interleave(machine, steps, (TINY if arguments.tiny else ON_CPU)._replace(sample_seconds=0))
    if not xp.allclose(*weights, rtol=1e-3, atol=1e-5):
        raise AssertionError("the two ways disagree")
    rows = []
    for (name, timing), state in zip(timings.items(), (sharded.state, plain.state), strict=True):
        held = sum(array.nbytes for each in state.values() for key, array in each.items() if key != "step")
        rows.append(
            (name, f"{COMM.allreduce(held, MPI.MAX) / 1e6:.1f}", f"{timing.seconds * 1e3:.1f}", f"{timing.spread:.0%}")
        )
    if COMM.rank == 0:
        print(
            report.table(
                f"{COMM.size} ranks on {machine.name}", ("way", "MB of state a rank", "median ms", "spread"), rows
            )
        )


if __name__ == "__main__":
    main()
