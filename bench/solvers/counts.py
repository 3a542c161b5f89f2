"""Counts the work of L-BFGS's steps on a simulated device, which can count but not time."""

from __future__ import annotations

import math
import re
from importlib import import_module
from typing import Any

from ..report import table
from .bowl import Bowl


def loop_over_pairs(launch: Any) -> Any:
    """Count the loop that reads the history. `main_loop` prefers loops that store, so it is shown no stores."""
    return import_module("cudasim.sass").main_loop(re.sub(r"\bSTG?\.E\S*", "NOP", launch.machine_code))


def counted_step(opt: Any, loss: Any) -> Any:
    with import_module("cudasim").trace() as work:
        opt.step(loss=loss)
    return work


def report(cupy: Any, size: int) -> str:
    """A Markdown table, with the most that any of three steps did."""
    rows = []
    for dtype in ("float32", "float64"):
        kinds = {"none": None, "numbers": (0, 0.9), "arrays": (cupy.zeros(size), cupy.full(size, 0.9))}
        for name, bounds in kinds.items():
            bowl = Bowl(cupy, size, dtype)
            opt = bowl.warm(bounds=bounds)
            steps = [counted_step(opt, bowl.evaluate(bowl.x)[0]) for _ in range(3)]
            work, rejected = max(steps, key=lambda work: work.bytes_moved), counted_step(opt, math.inf)
            passes = work.launches[0], work.launches[-1]
            rows.append(
                (
                    f"{dtype}, {name}",
                    f"{len(work.launches)}, {work.syncs}, {work.allocated_bytes}",
                    f"{work.bytes_moved / bowl.x.nbytes:.1f}, {rejected.bytes_moved / bowl.x.nbytes:.1f}",
                    ", ".join(f"{launch.main_loop.load:.2f}" for launch in work.launches),
                    ", ".join(f"{loop_over_pairs(launch).load:.2f}" for launch in passes),
                    ", ".join(f"{launch.registers} ({launch.spilled_bytes})" for launch in passes),
                )
            )
    columns = ("dtype, bounds", "launches, waits, bytes allocated", "vectors moved: accepted, rejected")
    loads = ("each launch's main_loop.load", "load of the two loops over the pairs", "their registers (spilled)")
    return table(f"L-BFGS with 10 pairs and {size:,} unknowns, counted on a simulated device", columns + loads, rows)
