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
from .targets import Target

_ROWS = (2**14, 64)
_INSTRUCTIONS, _FLOAT64, _COALESCING = "PTX an element", "of those in float64", "coalescing"
#: The most instructions, and the least coalescing. A quarter of a float64 instruction is one for each run.
_TARGETS: dict[str, dict[str, float]] = {
    whole_step.NAME: {_FLOAT64: 0.25},
    "Adafactor": {_INSTRUCTIONS: 120},
    "Adafactor, a block of GPT-2": {_FLOAT64: 0.25},
    **{
        f"Adam on rows of {width}, {kind}": {_INSTRUCTIONS: 45, _COALESCING: 0.9}
        for width in (3, fitting.WIDTH)
        for kind in (fitting.MASKED, fitting.ROW_RATES)
    },
    f"Adam on rows of {fitting.WIDTH}, {fitting.MODULUS}": {_COALESCING: 0.95},
}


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

    for width, names in {fitting.WIDTH: [*fitting.KINDS], 3: [fitting.MASKED, fitting.ROW_RATES]}.items():
        (values,) = random(cupy, [((9000 if tiny else 900_000) // width, width)])
        for name in names:
            checked = fitting.checked_step(cupy, name, values)
            yield Counted(f"Adam on rows of {width}, {name}", checked, values.size, fitting.KINDS[name].least_bytes)


def _count(cudasim: Any, name: str, step: Step, size: int, least: float) -> dict[str, str]:
    step()
    with cudasim.trace() as work:
        step()
    apply = max(work.launches, key=lambda launch: launch.bytes_written)
    wide = sum(launch.bytes_in_16_byte_accesses for launch in work.launches)
    return {
        "step": name,
        "launches, downloads, uploads": f"{len(work.launches)}, {work.downloads}, {work.uploads}",
        "bytes an element": f"{work.bytes_moved / (least * size):.3f} × {least}",
        "in 16-byte accesses": f"{wide / work.bytes_moved:.1%}",
        _COALESCING: f"{apply.coalescing:.2f}",
        _INSTRUCTIONS: f"{sum(launch.instructions for launch in work.launches) / size:.1f}",
        _FLOAT64: f"{sum(launch.float64_instructions for launch in work.launches) / size:.2f}",
        # Other loops also read tables, whose bytes would flatter them.
        "load": f"{apply.main_loop.load:.2f}" if apply.name.endswith(("dense", "margins")) else "",
        "registers, spilled": f"{apply.registers}, {apply.spilled_bytes}",
    }


def _judged(row: dict[str, str]) -> Iterator[tuple[str, ...]]:
    for column, goal in _TARGETS.get(row["step"], {}).items():
        target = Target(f"{row['step']}: {column}", float(row[column]), goal, at_most=column != _COALESCING)
        yield target.what, f"{'≤' if target.at_most else '≥'} {goal}", row[column], "yes" if target.met else "**no**"


def counts(machine: Machine, tiny: bool) -> str:
    """Markdown tables of the counts and their targets. Arrays have the shapes of ResNet-50, unless others are named."""
    rows = [_count(optional("cudasim"), *each) for each in _steps(machine.xp, tiny)]
    counted = table(f"Bound steps on {machine.name}", tuple(rows[0]), [tuple(row.values()) for row in rows])
    judged = [each for row in rows for each in _judged(row)]
    return f"{counted}\n\n{table('Targets', ('count', 'target', 'measured', 'met'), judged)}"
