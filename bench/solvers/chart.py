"""Draws how the loss falls on the problem of docs/solvers.md, by running that page's own code."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ..harness.machine import ROOT
from .evaluations import by_ours, by_scipy
from .problems import Problem

_SHOWN = 200  #: evaluations


def draw(path: Path) -> None:
    page: dict[str, Any] = {}
    exec(re.findall(r"```python\n(.*?)```", (ROOT / "docs/solvers.md").read_text("utf-8"), re.DOTALL)[0], page)
    blurred = page["blurred"]

    def function(x: Any) -> tuple[Any, Any]:
        loss, grad = page["evaluate"](x.reshape(blurred.shape))
        return loss, grad.ravel()

    problem = Problem(function, blurred.ravel(), (0, 1))
    runs = {"og.LBFGS": by_ours(problem)[0], "SciPy's L-BFGS-B": by_scipy(problem)}
    least = min(map(min, runs.values()))
    figure = Figure(figsize=(11, 3.2), layout="constrained")
    *pictures, plot = figure.subplots(1, 3, width_ratios=[1, 1, 1.7])
    for axes, (name, title) in zip(pictures, {"blurred": "blurred", "image": "recovered"}.items(), strict=True):
        axes.imshow(page[name], cmap="gray", vmin=0, vmax=1)
        axes.set(title=title, xticks=[], yticks=[])
    for name, losses in runs.items():
        gaps = (np.minimum.accumulate(losses[:_SHOWN]) - least) / (losses[0] - least)
        plot.semilogy(np.arange(1, len(gaps) + 1), gaps, label=name)
    plot.set(xlabel="evaluations", ylabel="relative distance from the least loss")
    plot.grid(alpha=0.3)
    plot.legend()
    figure.savefig(path, dpi=80)
