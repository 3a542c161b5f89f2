"""Counts the work of warm steps on a simulated device, which can count but not time."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

import optim_gpu as og

from . import whole_step
from .by_hand import CASES
from .contenders import Step
from .machine import find_gpu, optional
from .report import table
from .workloads import ROW_WIDTH, ROWS, TABLES, elements, resnet50


def count(cudasim: Any, name: str, step: Step, size: int, least: int) -> tuple[str, ...]:
    step()
    with cudasim.trace() as work:
        step()
    apply = work.launches[-1]
    wide = sum(launch.bytes_in_16_byte_accesses for launch in work.launches)
    return (
        name,
        f"{len(work.launches)}, {work.syncs}, {work.uploads}",
        f"{work.bytes_moved / (least * size):.3f} × {least}",
        f"{wide / work.bytes_moved:.1%}",
        f"{apply.instructions / size:.1f}",
        f"{apply.registers}, {apply.spilled_bytes}",
    )


def main() -> None:
    machine = find_gpu()
    if machine is None or not machine.simulated:
        sys.exit("Only a simulated device counts its work.")
    cupy, cudasim, size = machine.xp, optional("cudasim"), elements(resnet50())
    params, grads = ([cupy.ones(shape, np.float32) for shape in resnet50()] for _ in range(2))
    rows = [
        count(cudasim, rule, getattr(og, rule)(params, grads=grads, **case.options).step, size, case.least_bytes)
        for rule, case in CASES.items()
    ]
    rows.append(count(cudasim, whole_step.NAME, whole_step.optimizer(params, grads).step, size, whole_step.LEAST_BYTES))
    for name, height in TABLES.items():
        grad = og.Rows(cupy.arange(ROWS) * (height // ROWS), cupy.ones((ROWS, ROW_WIDTH), np.float32), unique=True)
        opt = og.Adam(cupy.ones((height, ROW_WIDTH), np.float32), grads=grad)
        rows.append(count(cudasim, f"Adam, {name}", opt.step, ROWS * ROW_WIDTH, CASES["Adam"].least_bytes))
    columns = ("step", "launches, waits, uploads", "bytes an element", "in 16-byte accesses", "PTX an element")
    print(table(f"Bound steps on {machine.name}", (*columns, "registers, spilled"), rows))


if __name__ == "__main__":
    main()
