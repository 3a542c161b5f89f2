"""Counts the work of warm steps on a simulated device, which can count but not time."""

from __future__ import annotations

from typing import Any

import numpy as np

import optim_gpu as og
from optim_gpu.arrays.dtypes import named

from .harness.machine import Machine, optional
from .harness.timing import Step
from .harness.workloads import ROW_WIDTH, ROWS, elements, workloads
from .report import table
from .scenarios import whole_step
from .scenarios.by_hand import CASES
from .scenarios.formats import FORMATS
from .scenarios.sparse_rows import TABLES


def count(cudasim: Any, name: str, step: Step, size: int, least: float) -> tuple[str, ...]:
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


def counts(machine: Machine, tiny: bool) -> str:
    """A Markdown table, over the shapes of ResNet-50."""
    shapes = workloads(True, 1, tiny)["resnet50"]
    cupy, cudasim, size = machine.xp, optional("cudasim"), elements(shapes)
    params, grads = ([cupy.ones(shape, np.float32) for shape in shapes] for _ in range(2))
    rows = [
        count(cudasim, rule, getattr(og, rule)(params, grads=grads, **case.options).step, size, case.least_bytes)
        for rule, case in CASES.items()
    ]
    rows.append(count(cudasim, whole_step.NAME, whole_step.optimizer(params, grads).step, size, whole_step.LEAST_BYTES))
    for name, (dtype, options, least) in FORMATS.items() if optional("ml_dtypes") and not tiny else ():
        narrow, gradients = ([array.astype(named(dtype)) for array in arrays] for arrays in (params, grads))
        rows.append(count(cudasim, f"AdamW, {name}", og.AdamW(narrow, grads=gradients, **options).step, size, least))
    for name, height in TABLES.items():
        height = ROWS if tiny else height
        grad = og.Rows(cupy.arange(ROWS) * (height // ROWS), cupy.ones((ROWS, ROW_WIDTH), np.float32), unique=True)
        opt = og.Adam(cupy.ones((height, ROW_WIDTH), np.float32), grads=grad)
        rows.append(count(cudasim, f"Adam, {name}", opt.step, ROWS * ROW_WIDTH, CASES["Adam"].least_bytes))
    columns = ("step", "launches, waits, uploads", "bytes an element", "in 16-byte accesses", "PTX an element")
    return table(f"Bound steps on {machine.name}", (*columns, "registers, spilled"), rows)
