"""Counts the work of warm steps on a simulated device, which can count but not time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

import optim_gpu as og

from .harness.machine import Machine, optional
from .harness.timing import Step
from .harness.workloads import Shape, elements, random, workloads
from .report import table
from .scenarios import fitting, layouts, sparse_rows, whole_step
from .scenarios.by_hand import CASES
from .scenarios.formats import FLOAT32, FORMATS
from .scenarios.references import REFERENCES

_ROWS = (2**14, 64)


class Counted(NamedTuple):
    name: str
    step: Step
    size: int
    least: float  #: bytes for each element


def _steps(cupy: Any, tiny: bool) -> Iterator[Counted]:
    every = workloads(True, 1, tiny)
    params, grads = (random(cupy, every["resnet50"]) for _ in range(2))
    size = elements(every["resnet50"])
    for rule, case in CASES.items():
        yield Counted(rule, getattr(og, rule)(params, grads=grads, **case.options).step, size, case.least_bytes)
    for rule, reference in REFERENCES.items():
        yield Counted(rule, getattr(og, rule)(params, grads=grads).step, size, reference.least_bytes)
    block = every["gpt2"][1:14]
    step = og.Adafactor(random(cupy, block), grads=random(cupy, block)).step
    yield Counted("Adafactor, a block of GPT-2", step, elements(block), REFERENCES["Adafactor"].least_bytes)
    yield Counted(whole_step.NAME, whole_step.optimizer(params, grads).step, size, whole_step.LEAST_BYTES)

    def placed(name: str, layout: layouts.Layout, shapes: list[Shape]) -> Counted:
        step, _ = layout.step(cupy, random(cupy, shapes))
        return Counted(f"AdamW, {name}", step, elements(shapes), FORMATS[layout.format].least_bytes)

    plain = {name: layouts.Layout(name) for name in FORMATS if name != FLOAT32}
    for name, layout in (plain | layouts.LAYOUTS).items() if optional("ml_dtypes") and not tiny else ():
        yield placed(name, layout, every["resnet50"])
    yield placed(layouts.TRANSPOSED, layouts.Layout(FLOAT32, grads=layouts.transposed), layouts.matrices(every["gpt2"]))

    (values,), least = random(cupy, [(9, 64) if tiny else _ROWS]), CASES["Adam"].least_bytes
    height = 4 * len(values)
    for name, rows in {"unique": np.arange(0, height, 4), "Zipf": sparse_rows.zipf(len(values), height)}.items():
        grad = og.Rows(cupy.asarray(rows), values, unique=name == "unique")
        step = og.Adam(cupy.ones((height, 64), np.float32), grads=grad).step
        yield Counted(f"Adam, {name} rows of 64", step, values.size, least)

    (values,) = random(cupy, [(200 if tiny else 20_000, fitting.WIDTH)])
    for name, kind in fitting.KINDS.items():
        yield Counted(
            f"Adam on rows of 45, {name}", fitting.checked_step(cupy, name, values), values.size, kind.least_bytes
        )


def _count(cudasim: Any, name: str, step: Step, size: int, least: float) -> tuple[str, ...]:
    step()
    with cudasim.trace() as work:
        step()
    apply = max(work.launches, key=lambda launch: launch.bytes_written)
    wide = sum(launch.bytes_in_16_byte_accesses for launch in work.launches)
    return (
        name,
        f"{len(work.launches)}, {work.downloads}, {work.uploads}",
        f"{work.bytes_moved / (least * size):.3f} × {least}",
        f"{wide / work.bytes_moved:.1%}",
        f"{apply.coalescing:.2f}",
        f"{sum(launch.instructions for launch in work.launches) / size:.1f}",
        # Other loops also read tables, whose bytes would flatter them.
        f"{apply.main_loop.load:.2f}" if apply.name.endswith(("dense", "margins")) else "",
        f"{apply.registers}, {apply.spilled_bytes}",
    )


def counts(machine: Machine, tiny: bool) -> str:
    """A Markdown table. The arrays have the shapes of ResNet-50, but for transposed gradients and rows."""
    rows = [_count(optional("cudasim"), *each) for each in _steps(machine.xp, tiny)]
    columns = ("step", "launches, downloads, uploads", "bytes an element", "in 16-byte accesses", "coalescing")
    return table(f"Bound steps on {machine.name}", (*columns, "PTX an element", "load", "registers, spilled"), rows)
