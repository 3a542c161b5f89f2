"""Fits a linear map on several MPI ranks, each with its own data: mpiexec -n 4 python examples/sharded.py"""

from __future__ import annotations

import numpy as np
from mpi4py import MPI

import optim_gpu as og
from device import array_module
from optim_gpu.distributed import Sharded

xp, rank = array_module(), MPI.COMM_WORLD.rank
if xp is not np:  # One GPU for each rank of this machine.
    neighbours = MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED)
    xp.cuda.Device(neighbours.rank % xp.cuda.runtime.getDeviceCount()).use()

truth = xp.asarray(np.random.default_rng(0).standard_normal((32, 8), np.float32))
weights, data = xp.zeros_like(truth), np.random.default_rng([1, rank])
opt = Sharded(og.AdamW, {"weights": weights}, lr=og.schedules.cosine(0.1, 200), weight_decay=0, clip_norm=5)
for _ in range(200):
    x = xp.asarray(data.standard_normal((64, 32), np.float32))
    opt.step({"weights": x.T @ (x @ (weights - truth)) / len(x)})

if rank == 0:
    print(f"{opt.state['weights']['exp_avg'].size} of {weights.size} moments are on rank 0")
    print(f"largest error {float(abs(weights - truth).max()):.5f}")
