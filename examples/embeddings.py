"""Learns word vectors from Python's own documentation. Stop it at any time, and run it again to resume."""

from __future__ import annotations

import argparse
import re
import tomllib
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

import optim_gpu as og
from device import array_module

CONFIG = Path(__file__).with_suffix(".toml")
WIDTH, BATCH, WINDOW, SAVE_EVERY = 24, 512, 3, 200
WORDS, TEXT = np.unique(re.findall("[a-z]+", " ".join(topics.values()).lower()), return_inverse=True)


def loss_and_gradient(xp: Any, table: Any, step: int) -> tuple[float, og.Rows]:
    """Skip-gram: tell a word's neighbours from random words. Contexts are the table's second half."""
    rng = np.random.default_rng(step)  # A batch depends on the step alone, so it needs no saving.
    at, near = rng.integers(len(TEXT) - WINDOW, size=BATCH), np.arange(BATCH) % 2 == 0
    others = np.where(near, TEXT[at + rng.integers(1, WINDOW + 1, BATCH)], rng.integers(len(WORDS), size=BATCH))
    rows, sign = xp.asarray(np.stack([TEXT[at], len(WORDS) + others])), xp.asarray(2 * near - 1, np.float32)
    vectors = table[rows]
    margins = sign * (vectors[0] * vectors[1]).sum(axis=1)
    slopes = -sign * (1 - xp.tanh(margins / 2)) / 2
    gradient = og.Rows(rows.ravel(), (slopes[:, None] * vectors[::-1]).reshape(-1, WIDTH))
    return float(xp.logaddexp(0, -margins).mean()), gradient


def train(xp: Any, config: Path, folder: Path, stop: int) -> tuple[Any, list[float]]:
    table = xp.asarray(np.random.default_rng(0).normal(0, 0.1, (2 * len(WORDS), WIDTH)), np.float32)
    opt = og.from_config(tomllib.loads(config.read_text(encoding="utf-8")), {"table": table})
    folder.mkdir(parents=True, exist_ok=True)
    if (checkpoint := folder / "optimizer.safetensors").exists():
        opt.load(checkpoint)
        table[...] = xp.load(folder / f"table-{opt.state['table']['step']}.npy")

    losses = []
    for step in range(opt.state["table"]["step"] + 1, stop + 1):
        loss, gradient = loss_and_gradient(xp, table, step)
        opt.step(gradient)
        losses.append(loss)
        if step % SAVE_EVERY == 0 or step == stop:
            # The optimizer's file is replaced last and names the weights by its count, so the two always match.
            xp.save(weights := folder / f"table-{step}.npy", table)
            opt.save(checkpoint)
            for older in set(folder.glob("table-*.npy")) - {weights}:
                older.unlink()
            print(f"step {step}  loss {loss:.3f}  saved in {folder}")
    return table, losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", type=Path, default=CONFIG, help="the optimizer's options, in TOML")
    parser.add_argument("--folder", type=Path, default=Path("build/embeddings"), help="for the checkpoint")
    parser.add_argument("--stop", type=int, default=2000, help="the last step")
    parser.add_argument("--cpu", action="store_true", help="use NumPy even if there is a GPU")
    arguments = parser.parse_args()
    if not train(np if arguments.cpu else array_module(), arguments.config, arguments.folder, arguments.stop)[1]:
        print(f"The run in {arguments.folder} has already reached step {arguments.stop}.")
