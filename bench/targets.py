"""The speed targets, each a ratio of two figures from one run."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from .harness.measure import Results, Row
from .harness.workloads import DENSE
from .scenarios import (
    ceiling,
    checkpoints,
    drop_in,
    fitting,
    formats,
    habits,
    in_backward,
    layouts,
    muon,
    references,
    sparse_rows,
    start,
    sweep,
    torch_habits,
    whole_step,
)
from .scenarios.contenders import BOUND, NUMPY, TEXTBOOK, TORCH, UNBOUND

_OVER_TORCH = {"Adam": 1.0, "RMSprop": 2.3, "Adadelta": 3.3, "Adamax": 2.3, "NAdam": 2.3, "RAdam": 2.3}
_OVER_TORCH_ON_CPU = {"RMSprop": 2.5, "Adadelta": 3.5, "Adamax": 2.5, "NAdam": 2.5, "RAdam": 2.5}
_OVER_TORCH_ON_CPU |= {"SGD": 1.0, "AdamW": 1.0}  # Both sides run at the speed of memory.


class Target(NamedTuple):
    what: str
    measured: float | None  #: None if ours was timed without its reference
    goal: float
    at_most: bool = False

    @property
    def met(self) -> bool:
        if self.measured is None:
            return False
        return self.measured <= self.goal if self.at_most else self.measured >= self.goal


def targets(results: Results) -> list[Target]:
    """The targets that the results so far can answer. The GPU's are set for an H100 or H200."""
    found = [*_host_targets(results.host_seconds)] if results.host_seconds else []
    if results.start_seconds:
        found.append(Target(f"{start.IMPORT}, ms", results.start_seconds[start.IMPORT] * 1e3, 50, at_most=True))
    for (workload, rule), rows in by_case(results).items():
        if workload.startswith("sweep"):
            found += _sweep_targets(workload, rows)
        elif workload.startswith("references"):
            found += _reference_targets(workload, rule, rows)
        elif workload.startswith("muon"):
            found += _muon_targets(workload, rule, rows, results.on_gpu)
        elif workload == "checkpoint":
            found += _checkpoint_targets(rows)
        elif workload == "fitting":
            speed = rows[fitting.DENSE].seconds / rows[fitting.MASKED].seconds
            found.append(Target(f"Adam, {fitting.MASKED}: speed over the dense step", speed, 3))
        elif workload == in_backward.NAME:
            time = rows[in_backward.IN_BACKWARD].seconds / rows[in_backward.ORDINARY].seconds
            found.append(Target(f"{workload}: time over the ordinary way", time, in_backward.MOST_TIME, at_most=True))
        elif workload == "solvers":
            found += [_share(workload, row, 0.85) for row in rows.values() if row.contender.startswith(rule)]
        elif workload == "habits":
            time = rows[habits.CHANGING].seconds / rows[habits.STEADY].seconds
            found.append(Target(f"{rule}: time over a steady call", time, habits.HABITS[rule].most, at_most=True))
        elif workload == "torch habits":
            speed = rows[torch_habits.FUSED].seconds / rows[drop_in.NAME].seconds
            found.append(Target(f"torch, {rule}: speed over torch fused", speed, torch_habits.HABITS[rule].least))
        elif drop_in.NAME in rows:
            found += _drop_in_targets(workload, rule, rows, results.on_gpu)
        elif workload == "formats":
            found += _format_targets(rows, results.on_gpu)
        elif workload == "formats, large":
            ours = [name for name in rows if name in formats.FORMATS]
            found += [_share(workload, rows[name], 0.8 if "int8" in name else 0.9) for name in ours]
        elif rule == whole_step.NAME:
            found += _whole_targets(workload, rows, results.on_gpu)
        else:
            found += (_gpu_targets if results.on_gpu else _cpu_targets)(workload, rule, rows)
    for name, peak in results.temporary_bytes.items():
        found.append(Target(f"temporaries of {name}, MB", peak / 1e6, 16 if name == NUMPY else 1, at_most=True))
    for name, (ordinary, early, goal) in results.peaks.items():
        found.append(Target(f"{name}: peak bytes a parameter, from {ordinary:.2f}", early, goal, at_most=True))
    return found


def by_case(results: Results) -> dict[tuple[str, str], dict[str, Row]]:
    cases: dict[tuple[str, str], dict[str, Row]] = {}
    for row in results.rows:
        cases.setdefault((row.workload, row.rule), {})[row.contender] = row
    return cases


def fastest_torch(rows: dict[str, Row]) -> Row | None:
    return min((rows[name] for name in TORCH if name in rows), key=lambda row: row.seconds, default=None)


def _speed(what: str, ours: Row, reference: Row | None, goal: float) -> Target:
    if reference is None:
        return Target(f"{what}: speed over its reference", None, goal)
    return Target(f"{what}: speed over {reference.contender}", reference.seconds / ours.seconds, goal)


def _share(what: str, row: Row, goal: float) -> Target:
    return Target(f"{what}, {row.contender}: share of the copy bandwidth", row.share, goal)


def _cpu_targets(workload: str, rule: str, rows: dict[str, Row]) -> Iterator[Target]:
    def speed(over: str, goal: float, ours: str = UNBOUND) -> Target:
        what = f"{workload} {rule}{'' if ours == UNBOUND else ', ' + ours}: speed over {over}"
        return Target(what, rows[over].seconds / rows[ours].seconds, goal)

    def time(ours: str, over: str, most: float) -> Target:
        what = f"{workload} {rule}, {ours}: time over {over}"
        return Target(what, rows[ours].seconds / rows[over].seconds, most, at_most=True)

    torch = fastest_torch(rows)
    if workload == "resnet50":
        if rule not in drop_in.NOT_IN_TORCH:
            yield _speed(f"{workload} {rule}", rows[UNBOUND], torch, _OVER_TORCH_ON_CPU.get(rule, 1.15))
        yield speed(ceiling.NAME, 0.95 if rule in ("SGD", "Adam") else 0.9)
        yield speed(TEXTBOOK, 1 if rule == "LAMB" else 1.8, NUMPY)
    elif workload == "small" and rule == "Adam":
        yield _speed(f"{workload} {rule}", rows[UNBOUND], torch, 20)
    elif workload == "rows" and (sparse := sparse_rows.TALL + sparse_rows.TORCH) in rows:
        yield from (speed(sparse, 3, sparse_rows.TALL + promise) for promise in ("", sparse_rows.UNIQUE))
    elif workload.startswith("rows of"):
        most = sparse_rows.NARROW[int(workload.removeprefix("rows of"))]
        yield from (time(order, sparse_rows.DENSE, most) for order in (sparse_rows.SORTED, sparse_rows.SHUFFLED))
    elif workload == "repeated rows":
        yield time(sparse_rows.OURS, sparse_rows.ADD_AT, 5)
    elif workload == "transposed":
        yield time(layouts.TRANSPOSED, layouts.IN_ORDER, 1.4)
    elif workload.startswith("function"):
        yield speed(TEXTBOOK, 1)
    elif workload == "growth":
        yield Target(f"ten times the {rule}: time", rows["10 ×"].seconds / rows["1 ×"].seconds, 11, at_most=True)


def _gpu_targets(workload: str, rule: str, rows: dict[str, Row]) -> Iterator[Target]:
    if workload == "large":
        yield Target(f"{workload} {rule}: share of the copy bandwidth", rows[BOUND].share, 0.92)
    if workload == "transposed":
        yield _share("gradients", rows[layouts.TRANSPOSED], 0.75)
    if workload == "many rows":
        yield _share("rows of 64", rows[sparse_rows.QUARTER + sparse_rows.UNIQUE], 0.75)
    if workload not in DENSE or rule in drop_in.NOT_IN_TORCH:
        return
    goals = {BOUND: 20.0, UNBOUND: 2.0} if workload == "small" else {UNBOUND: _OVER_TORCH.get(rule, 0)}
    for ours, goal in goals.items():
        if goal:
            yield _speed(f"{workload} {rule}{', bound' * (ours == BOUND)}", rows[ours], fastest_torch(rows), goal)


def _reference_targets(workload: str, rule: str, rows: dict[str, Row]) -> Iterator[Target]:
    reference = references.REFERENCES[rule]
    eager = [row for name, row in rows.items() if name.startswith(references.EAGER)]
    fastest = min(eager, key=lambda row: row.seconds, default=None)
    if reference.eager:
        yield _speed(f"{workload} {rule}, {UNBOUND}", rows[UNBOUND], fastest, reference.least_speed)
    if ceiling.NAME in rows:
        yield Target(
            f"{workload} {rule}: speed over {ceiling.NAME}", rows[ceiling.NAME].seconds / rows[UNBOUND].seconds, 0.9
        )


def _muon_targets(workload: str, rule: str, rows: dict[str, Row], on_gpu: bool) -> Iterator[Target]:
    torch = rows.get(muon.TORCH) or rows.get(muon.FORMULA)
    for ours in (UNBOUND, drop_in.NAME):
        if ours in rows:
            yield _speed(f"{workload} {rule}, {ours}", rows[ours], torch, 1.5 if on_gpu else 1.25)


def _whole_targets(workload: str, rows: dict[str, Row], on_gpu: bool) -> Iterator[Target]:
    if on_gpu or workload == "resnet50":
        for torch in (whole_step.TORCH_PASSES, whole_step.TORCH_FOLDED):
            yield _speed(f"{workload} {whole_step.NAME}", rows[UNBOUND], rows.get(torch), 1.4 if on_gpu else 1.6)


def _sweep_targets(workload: str, rows: dict[str, Row]) -> Iterator[Target]:
    best = min((rows[name] for name in rows if name != "copy"), key=lambda row: row.seconds)
    what = f"{workload}: time over the best ({best.contender})"
    yield Target(what, rows[sweep.USUAL].seconds / best.seconds, 1.02, at_most=True)


def _drop_in_targets(workload: str, rule: str, rows: dict[str, Row], on_gpu: bool) -> Iterator[Target]:
    if torch := fastest_torch(rows):
        goals = (4, 2) if workload.endswith("small") else (1, 1) if "torch fused" in rows else (2.5, 2.3)
        speed = torch.seconds / rows[drop_in.NAME].seconds
        yield Target(f"{workload} {rule}: speed over {torch.contender}", speed, goals[on_gpu])


def _format_targets(rows: dict[str, Row], on_gpu: bool) -> Iterator[Target]:
    if not on_gpu and formats.TORCH in rows:
        speed = rows[formats.TORCH].seconds / rows[formats.ALL_16].seconds
        yield Target(f"{formats.ALL_16}: speed over {formats.TORCH}", speed, 1.1)
    on_cpu = [(name, formats.FLOAT32, 1) for name in (formats.COMPENSATED, formats.FLOAT16)]
    for ours, other, most in [*on_cpu * (not on_gpu), (formats.INT8, formats.FLOAT32, 1 if on_gpu else 1.5)]:
        if ours in rows and other in rows:
            yield Target(f"{ours}: time over {other}", rows[ours].seconds / rows[other].seconds, most, at_most=True)


def _checkpoint_targets(rows: dict[str, Row]) -> Iterator[Target]:
    for ours, plain in checkpoints.YARDSTICKS.items():
        time, most = rows[ours].seconds / rows[plain].seconds, 2 if ours == checkpoints.SAVE else 2.5
        yield Target(f"checkpoint, {ours}: time over {plain}", time, most, at_most=True)


def _host_targets(seconds: dict[str, float]) -> Iterator[Target]:
    def ratio(ours: str, launches: int, other: str, other_launches: int) -> float:
        launch = seconds["bare launch"]
        return (seconds[ours] - launches * launch) / (seconds[other] - other_launches * launch)

    flat = ratio("bound step, many arrays", 2, "bound step, few arrays", 2)
    yield Target("host time, bound step: 1000 arrays over 10", flat, 1.2, at_most=True)
    unbound = ratio("unbound step, many arrays", 2, "reading many gradients", 0)
    yield Target("host time, unbound step: over reading the gradients", unbound, 3, at_most=True)
    for step in ("same step", "new step"):
        function = ratio(f"function, {step}", 0, f"plain kernel, {step}", 0)
        yield Target(f"host time, function, {step}: over a plain kernel call", function, 1.25, at_most=True)
