"""Measures L-BFGS: its evaluations beside SciPy's, its own time on a CPU, or its work on a simulated device."""

from __future__ import annotations

import argparse
from pathlib import Path

from ..harness.machine import ROOT, find_gpu
from . import chart, counts, evaluations, speed
from .problems import HELD_OUT, TUNING


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.solvers", description=__doc__)
    parser.add_argument("part", choices=["evaluations", "speed", "counts", "chart"])
    parser.add_argument("--seeds", type=int, default=5, help="instances of each problem, for evaluations")
    parser.add_argument("--size", type=int, help="unknowns, for speed and counts")
    parser.add_argument("--out", type=Path, default=ROOT / "bench/results/solvers.png", help="where the chart goes")
    arguments = parser.parse_args()
    if arguments.part == "evaluations":
        for title, problems in {"the tuning set": TUNING, "held out": HELD_OUT}.items():
            print(evaluations.report(title, problems, arguments.seeds), end="\n\n", flush=True)
    elif arguments.part == "speed":
        print(speed.report(arguments.size or 10**7))
    elif arguments.part == "chart":
        chart.draw(arguments.out)
    elif (machine := find_gpu()) and machine.simulated:
        print(counts.report(machine.xp, arguments.size or 2**17))
    else:
        parser.error("counts needs a simulated device. `python -m bench --workloads solvers` times a real one")


if __name__ == "__main__":
    main()
