"""Writes results as Markdown tables, as JSON and as a chart."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from .harness.measure import Results
from .harness.workloads import DENSE
from .scenarios import ceiling
from .scenarios.by_hand import CASES
from .scenarios.contenders import BOUND, NUMPY, PLAIN, TEXTBOOK, UNBOUND
from .targets import Target, by_case, fastest_torch, targets


def markdown(results: Results, title: str, preface: str = "") -> str:
    host = [(name, _number(seconds * 1e6, ".1f")) for name, seconds in results.host_seconds.items()]
    first = [(name, _number(seconds * 1e3, ".0f")) for name, seconds in results.start_seconds.items()]
    steps = [
        (
            *row[:3],
            _number(row.seconds * 1e3, ".4f" if row.seconds < 1e-4 else ".3f"),
            _number(row.spread, ".1%"),
            _number(row.gb_per_s, ".1f"),
            _number(row.share, ".1%"),
            _number(row.host_seconds * 1e3, ".3f"),
        )
        for row in results.rows
    ]
    columns = ("workload", "rule", "contender", "median ms", "spread", "GB/s", "of copy", "host ms")
    parts = [
        f"# {title}",
        *results.notes,
        *results.failures,
        table("Machine", ("item", "value"), results.facts.items()),
        preface,
        table_of_targets(results),
        table("Host time of Adam, launches included", ("call", "µs"), host),
        table("In a new process", ("work", "median ms"), first),
        table("Steps, in float32 unless named", columns, steps),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def table_of_targets(results: Results) -> str:
    return table("Targets", ("ratio", "target", "measured", "met"), map(_cells, targets(results)))


def _cells(target: Target) -> tuple[str, ...]:
    goal = f"{'≤' if target.at_most else '≥'} {target.goal:g}"
    if target.measured is None:
        return target.what, goal, "no reference", "**no**"
    if math.isnan(target.measured):
        return target.what, goal, "–", "–"
    measured = format(target.measured, ".3f" if target.goal < 1.1 else ".2f")
    return target.what, goal, measured, "yes" if target.met else "**no**"


def as_json(results: Results) -> str:
    document = {
        **vars(results),
        "rows": [row._asdict() for row in results.rows],
        "targets": [{**target._asdict(), "met": target.met} for target in targets(results)],
    }
    # JSON has no NaN, which stands for a withheld timing.
    return json.dumps(json.loads(json.dumps(document), parse_constant=lambda _: None), indent=1) + "\n"


def draw(results: Results, path: Path) -> None:
    """A panel for each workload, with a group of bars for each rule."""
    from matplotlib.figure import Figure

    panels: dict[str, dict[str, dict[str, float]]] = {}
    for (workload, rule), rows in by_case(results).items():
        shown = {name: rows.get(name) for name in (ceiling.NAME, BOUND, UNBOUND)} | {"torch": fastest_torch(rows)}
        shown |= {name: rows.get(name) for name in (NUMPY, PLAIN, TEXTBOOK)}
        for name, row in shown.items():
            if row and rule in CASES and workload in DENSE:
                panels.setdefault(workload, {}).setdefault(name, {})[rule] = row.gb_per_s
    figure = Figure(figsize=(11, 1 + 2.2 * len(panels)), layout="constrained")
    axes: Any
    for axes, (workload, bars) in zip(figure.subplots(len(panels), squeeze=False).flat, panels.items(), strict=True):
        width, rules = 0.8 / len(bars), list(bars[UNBOUND])
        for number, (name, shares) in enumerate(bars.items()):
            places = [rules.index(rule) - 0.4 + (number + 0.5) * width for rule in shares]
            axes.bar(places, shares.values(), width, label=name)
        axes.set_xticks(range(len(rules)), rules)
        axes.set(title=workload, ylabel="GB/s")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    figure.suptitle(f"{results.facts['device']}: float32 steps, higher is faster")
    figure.savefig(path, dpi=110)


def write(path: Path, text: str) -> None:
    """A kill leaves either the old text or the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(path.name + ".part")
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)


def table(heading: str, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    cells = [columns, *rows]
    if len(cells) == 1:
        return ""
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    lines = ("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)
    return f"## {heading}\n\n" + "\n".join(lines)


def _number(value: float, spec: str) -> str:
    return "–" if math.isnan(value) else format(value, spec)
