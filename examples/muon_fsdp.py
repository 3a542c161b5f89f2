"""Trains a small GPT under FSDP2 with MuonAdamW and with AdamW, and plots their losses: python examples/muon_fsdp.py

The text is Python's own reference manual, byte by byte. Muon's run stops halfway, and resumes from a distributed
checkpoint on another number of ranks. The ranks take a GPU each if there are enough, and otherwise the CPU.
"""

from __future__ import annotations

import argparse
import json
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

from optim_gpu.torch import AdamW, MuonAdamW

WIDTH, LAYERS, HEADS, CONTEXT = 96, 3, 4, 64
BATCH = 24  # on all ranks together
STEPS, EVERY = 400, 10
RATES = {"MuonAdamW": 0.01, "AdamW": 0.0025}


class Block(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.02)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, rows: Tensor) -> Tensor:
        """Return the loss of predicting each byte from those before it."""
        logits = self.head(self.blocks(self.tokens(rows[:, :-1]) + self.positions.weight))
        return nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


def shuffled_rows() -> Tensor:
    paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))  # Several topics repeat others.
    rows = torch.tensor(list("\n\n".join(paragraphs).encode())).unfold(0, CONTEXT + 1, CONTEXT + 1)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]


def train(rank: int, ranks: int, folder: Path, name: str, steps: range, total: int) -> None:
    """One rank's part in some of a run's steps. It starts from the folder's checkpoint, and ends by writing one."""
    device = "cuda" if torch.cuda.device_count() >= ranks else "cpu"
    if device == "cuda":
        torch.cuda.set_device(rank)
    torch.set_num_threads(max(torch.get_num_threads() // ranks, 1))
    meeting = (folder / f"meeting-{steps.start}").as_uri()
    dist.init_process_group("nccl" if device == "cuda" else "gloo", meeting, rank=rank, world_size=ranks)

    torch.manual_seed(0)
    model, mesh = GPT(), dist.init_device_mesh(device, (ranks,))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    options: dict[str, Any] = {"lr": RATES[name], "weight_decay": 0.1, "betas": (0.9, 0.95), "clip_norm": 1.0}
    # Given the model, MuonAdamW finds the embeddings and the output layer, and leaves them to AdamW.
    opt = MuonAdamW(model, **options) if name == "MuonAdamW" else AdamW(model.parameters(), **options)

    def state() -> dict[str, Any]:
        return dict(zip(("model_state_dict", "optim_state_dict"), get_state_dict(model, opt), strict=True))

    if steps.start:
        dcp.load(saved := state(), checkpoint_id=folder / f"step-{steps.start}")
        set_state_dict(model, opt, **saved)

    held_out, rows = shuffled_rows().to(device).tensor_split([4 * BATCH])
    losses = {}
    for step in steps:
        for group in opt.param_groups:  # It warms up for a tenth of the run, and falls to 0 over the second half.
            group["lr"] = RATES[name] * min(10 * (step + 1) / total, 1, 2 * (1 - step / total))
        batch = rows[(step * BATCH + torch.arange(BATCH)) % len(rows)]
        model(batch[rank::ranks]).backward()
        opt.step()
        opt.zero_grad()
        if (step + 1) % EVERY == 0:
            with torch.no_grad():
                dist.all_reduce(loss := model(held_out[rank::ranks]) / ranks)
            model.reshard()  # Only a backward pass does that for the outermost module.
            losses[step + 1] = loss.item()

    dcp.save(state(), checkpoint_id=folder / f"step-{steps.stop}")
    if rank == 0:
        (folder / "losses.json").write_text(json.dumps(list(losses.items())))
    dist.destroy_process_group()


def run(ranks: int, folder: Path, name: str, steps: range, total: int) -> dict[int, float]:
    """Start the ranks, and return the held-out loss by step."""
    folder.mkdir(exist_ok=True)
    torch.multiprocessing.spawn(train, (ranks, folder, name, steps, total), nprocs=ranks)
    return dict(json.loads((folder / "losses.json").read_text()))


def plot(curves: dict[str, dict[int, float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for label, losses in curves.items():
        axes.plot([*losses], [*losses.values()], ".-", label=label)
    axes.set(xlabel="step", ylabel="held-out loss, nats a byte", title="A small GPT under FSDP2")
    axes.legend()
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    divisors = [ranks for ranks in range(1, BATCH + 1) if BATCH % ranks == 0]
    parser.add_argument("--ranks", nargs=2, type=int, choices=divisors, default=(2, 3), help="before and after")
    parser.add_argument("--plot", type=Path, default="muon_fsdp.png")
    arguments = parser.parse_args()
    (before, after), half = arguments.ranks, STEPS // 2
    with tempfile.TemporaryDirectory() as temporary:
        muon, adamw = Path(temporary, "muon"), Path(temporary, "adamw")
        curves = {
            f"AdamW, {before} ranks": run(before, adamw, "AdamW", range(STEPS), STEPS),
            f"MuonAdamW, {before} ranks": run(before, muon, "MuonAdamW", range(half), STEPS),
            f"MuonAdamW, resumed on {after} ranks": run(after, muon, "MuonAdamW", range(half, STEPS), STEPS),
        }
    for label, losses in curves.items():
        print(f"{label}: loss {losses[max(losses)]:.3f} at step {max(losses)}")
    plot(curves, arguments.plot)
