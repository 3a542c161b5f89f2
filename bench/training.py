"""Trains the demo's digit classifier in every format, at a rate at which rounding to nearest stalls."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

import numpy as np

import optim_gpu as og
from optim_gpu.arrays.dtypes import named

from . import report
from .harness.machine import ROOT
from .scenarios.formats import FLOAT32, FORMATS, Format

SEEDS, STEPS, BATCH, LR, HIDDEN, EVERY = (0, 1, 2), 5000, 64, 1e-4, 128, 100


def train(form: Format, seed: int, steps: int) -> tuple[list[float], float, float]:
    """The held-out loss as it falls, the last accuracy, and the bytes that a parameter takes with its gradient.

    The network sees the weights as they are stored, and its gradients are rounded to their type.
    """
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    from digits import forward, loss_and_grads

    images, labels = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(np.float32(images / 16), labels, stratify=labels, random_state=0)
    rng, dtype, one_hot = np.random.default_rng(seed), named(form.dtype), np.eye(10, dtype=np.float32)[y]
    params = {"b1": np.zeros(HIDDEN, dtype), "b2": np.zeros(10, dtype)}
    for name, shape in (("w1", (64, HIDDEN)), ("w2", (HIDDEN, 10))):
        params[name] = rng.normal(0, (2 / shape[0]) ** 0.5, shape).astype(dtype)
    opt, losses = og.AdamW(params, LR, seed=seed, **form.options), []
    for step in range(steps + 1):
        seen = {name: param.astype(np.float32) for name, param in params.items()}
        if step % EVERY == 0:
            log_p = forward(np, seen, x_test)[1]
            losses.append(float(-log_p[np.arange(len(y_test)), y_test].mean()))
        batch = rng.choice(len(x), BATCH)
        opt.step(
            {name: grad.astype(dtype) for name, grad in loss_and_grads(np, seen, x[batch], one_hot[batch])[1].items()}
        )
    state = sum(array.nbytes for name, array in opt.state["w1"].items() if name != "step")
    return losses, float((log_p.argmax(1) == y_test).mean()), 2 * dtype.itemsize + state / params["w1"].size


def draw(curves: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    steps = EVERY * np.arange(curves[FLOAT32].shape[1])
    axes.fill_between(steps, curves[FLOAT32].min(0), curves[FLOAT32].max(0), color="0.8", label="float32, all seeds")
    for name, losses in curves.items():
        axes.plot(steps, losses.mean(0), linewidth=1, label=name)
    axes.set(yscale="log", xlabel="step", ylabel="held-out loss", title=f"Digits with AdamW at {LR}: means of 3 seeds")
    axes.legend(frameon=False, fontsize="small")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.training", description=__doc__)
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "bench", help="the folder for the chart")
    arguments = parser.parse_args()
    sys.path.insert(0, str(ROOT / "examples"))

    curves, rows = {}, []
    for name, form in FORMATS.items():
        losses, accuracies, sizes = zip(*(train(form, seed, arguments.steps) for seed in SEEDS), strict=True)
        curves[name] = np.array(losses)
        last = ", ".join(f"{each[-1]:.4f}" for each in losses)
        rows.append((name, f"{sizes[0]:g}", last, f"{np.mean(accuracies):.1%}"))
    print(report.table("Training", ("format", "bytes a parameter", "held-out loss, by seed", "accuracy"), rows))
    arguments.out.mkdir(parents=True, exist_ok=True)
    draw(curves, arguments.out / "training.png")


if __name__ == "__main__":
    main()
