"""int8 state under FSDP2, on two processes over gloo: its size, and how it trains."""

from __future__ import annotations

import statistics
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import optim_gpu as og
from optim_gpu.torch import AdamW

from ..report import table
from .model import GPT2, Size

RANKS = 2
#: The model that is trained. It predicts the next byte of Python's own help text.
_READER, _ROWS = Size(width=64, vocabulary=256, positions=32, layers=2), 4
#: Without a warm-up the first steps are unstable, and chance then decides which run is ahead.
_LR, _WARM_UP = 1e-3, 50


def measure(size: Size, steps: int) -> None:
    with TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_on_each_rank, (Path(folder, "meeting").as_uri(), size, steps), RANKS)


def _on_each_rank(rank: int, meeting: str, size: Size, steps: int) -> None:
    torch.set_num_threads(1)
    og.set_num_threads(1)
    dist.init_process_group("gloo", meeting, rank=rank, world_size=RANKS)
    largest = torch.tensor(_state_bytes(_sharded(GPT2(size))))
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    wide, narrow = (_losses(state_dtype, steps) for state_dtype in (None, "int8"))
    dist.destroy_process_group()
    if rank:
        return
    whole, shard = _state_bytes(GPT2(size)), largest.item()
    sizes = [(f"{whole / 1e6:.2f}", f"{shard / 1e6:.2f}", f"{shard / whole:.4f}", "0.5, within 5%")]
    print(table("int8 state under FSDP2", ("MB in one process", "MB on the fuller rank", "share", "target"), sizes))
    curve, span = [], max(steps // 6, 1)
    for start in range(0, steps, span):
        means = [statistics.mean(each[start : start + span]) for each in (wide, narrow)]
        curve.append((f"{start + 1} to {min(start + span, steps)}", *(f"{each:.4f}" for each in means)))
    print(f"\n{table('Mean loss under FSDP2', ('steps', 'float32 state', 'int8 state'), curve)}\n", flush=True)


def _sharded(model: GPT2) -> Any:
    mesh = dist.init_device_mesh("cpu", (RANKS,))
    for layer in model.layers:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def _state_bytes(model: GPT2) -> int:
    """What this process holds after a step."""
    opt = AdamW(model.parameters(), state_dtype="int8")
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    opt.step()
    tensors = [each for entry in opt.state.values() for each in entry.values()]
    return sum((each.to_local() if hasattr(each, "to_local") else each).nbytes for each in tensors)


def _losses(state_dtype: Any, steps: int) -> list[float]:
    """The mean over the ranks, each of which draws its own rows."""
    text = torch.tensor([*"".join(topics.values()).encode()]).unfold(0, _READER.positions + 1, 1)
    model, random = _sharded(GPT2(_READER)), torch.Generator().manual_seed(dist.get_rank())
    opt, losses = AdamW(model.parameters(), _LR, state_dtype=state_dtype), torch.zeros(steps)
    for step in range(steps):
        opt.param_groups[0]["lr"] = _LR * min(1, (step + 1) / _WARM_UP)
        loss = model(text[torch.randint(len(text), (_ROWS,), generator=random)])
        loss.backward()
        opt.step()
        opt.zero_grad()
        losses[step] = loss.item() / RANKS
    dist.all_reduce(losses)
    return [*losses.tolist()]
