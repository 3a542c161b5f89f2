"""Prints the exit statuses of ranks that end right after a collective over gloo. test_launch.py runs it."""

import gc
import os
import sys

import torch
import torch._dynamo  # An optimizer imports it, which would take each rank seconds.
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from optim_gpu.torch import AdamW

gc.freeze()  # The ranks exit sooner.
sys.setswitchinterval(1)  # A thread that asks for the GIL waits longer, so more runs race.
for run in range(20):
    for rank in range(2):
        if not os.fork():
            dist.init_process_group("gloo", f"file://{os.environ['SHARED_FOLDER']}/{run}", rank=rank, world_size=2)
            model = fully_shard(torch.nn.Linear(8, 64), mesh=dist.init_device_mesh("cpu", (2,)))
            opt = AdamW(model.parameters(), clip_norm=1 if run % 2 else None)
            for _ in range(3):
                (loss := model(torch.ones(64, 8)).sum()).backward()
                opt.step()
            if not opt.clip_norm:
                dist.all_reduce(loss.detach())
            dist.destroy_process_group()
            sys.exit()
    print(f"exits: {os.wait()[1]} {os.wait()[1]}", flush=True)
