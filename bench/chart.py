"""Draws the README's chart from a GPU's report: ``python -m bench.chart bench/results/<report>.md``."""

from __future__ import annotations

import argparse
from pathlib import Path

from .scenarios.contenders import PLAIN, TEXTBOOK, TORCH, UNBOUND

RULES = ("SGD", "RMSprop", "Adam", "AdamW", "Adadelta", "Adagrad")
#: Each bar is the fastest of some contenders.
BARS = {
    "CuPy expressions": [TEXTBOOK],
    "an ElementwiseKernel for each array": [PLAIN],
    "torch's fastest variant": list(TORCH),
    "optim_gpu": [UNBOUND],
}


def read(report: str) -> tuple[dict[str, str], dict[str, list[float]]]:
    """The facts about the machine, and each bar's milliseconds for the rules."""
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in report.splitlines() if line.startswith("|")]
    times = {(row[1], row[2]): float(row[3]) for row in rows if row[0] == "resnet50"}
    bars = {
        bar: [min(times[rule, name] for name in names if (rule, name) in times) for rule in RULES]
        for bar, names in BARS.items()
    }
    return {row[0]: row[1] for row in rows if len(row) == 2}, bars


def draw(report: Path) -> None:
    from matplotlib.figure import Figure

    facts, bars = read(report.read_text(encoding="utf-8"))
    axes = (figure := Figure(figsize=(9, 3.4), layout="constrained")).subplots()
    for number, (name, times) in enumerate(bars.items()):
        places = [at + 0.21 * (number - 1.5) for at in range(len(RULES))]
        drawn = axes.bar(places, times, 0.21, label=name, color=("#ccc", "#999", "#e69f00", "#0072b2")[number])
        axes.bar_label(drawn, [f"{time:.2g}" for time in times], fontsize=8)
    axes.set_xticks(range(len(RULES)), RULES)
    axes.set(yscale="log", ylim=(0.1, 70), ylabel="ms a step, log scale (lower is faster)")
    axes.set_title(f"ResNet-50's 161 float32 arrays on an {facts['device']}, source {facts['source hash']}", size=11)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(report.with_suffix(".png"), dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m bench.chart", description=__doc__)
    parser.add_argument("report", type=Path)
    draw(parser.parse_args().report)
