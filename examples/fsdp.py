"""Trains a small network under FSDP2, clipped by the norm of all shards: torchrun --nproc-per-node 2 examples/fsdp.py

An argument names another rendezvous than torchrun's, such as file:///path.
"""

from __future__ import annotations

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from optim_gpu.torch import AdamW

rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
device = "cuda" if torch.cuda.is_available() else "cpu"
dist.init_process_group("nccl" if device == "cuda" else "gloo", *sys.argv[1:2], rank=rank, world_size=ranks)

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.GELU(), torch.nn.Linear(64, 1))
fully_shard(model, mesh=dist.init_device_mesh(device, (ranks,)))
opt = AdamW(model.parameters(), lr=0.01, clip_norm=1.0)

torch.manual_seed(1 + rank)
for _ in range(150):
    x = torch.randn(64, 8, device=device)
    loss = (model(x) - x[:, :1] * x[:, 1:2]).square().mean()
    loss.backward()
    opt.step()
    opt.zero_grad()

if rank == 0:
    print(f"loss {loss.item():.4f}")
dist.destroy_process_group()
