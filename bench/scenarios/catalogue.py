"""Lists the measurements. Each makes its arrays only when it is taken, so that it can fail alone."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

from ..harness.machine import ROOT, Machine, optional
from ..harness.measure import Comparison, Measurement, Results, Unavailable
from ..harness.timing import ON_CPU, ON_GPU, TINY, Step
from ..harness.workloads import NAMES, ROW_WIDTH, ROWS, Shape, elements, random, workloads
from ..solvers import bowl
from . import (
    ceiling,
    checkpoints,
    drop_in,
    fitting,
    formats,
    habits,
    host_time,
    in_backward,
    layouts,
    muon,
    overheads,
    references,
    sparse_rows,
    start,
    sweep,
    torch_habits,
    torch_options,
    whole_step,
)
from .by_hand import CASES
from .contenders import NUMPY, UNBOUND, Unbound, check, contenders

#: For each element: the weights, the gradients, every contender's state, and temporaries.
_BYTES_NEEDED = 120
_ADAM_BYTES = CASES["Adam"].least_bytes


def caveats(machine: Machine, tiny: bool) -> list[str]:
    """What a reader of the figures must know."""
    notes = {
        "The device is simulated, so no timing is reported.": machine.simulated,
        "The arrays are tiny, to try the benchmark itself. The times mean nothing.": tiny and not machine.simulated,
        "The copy, the textbook form and the NumPy backend use one thread.": not machine.on_gpu,
        "torch is not available on this device, so its rows are left out.": not machine.torch,
    }
    return [note for note, holds in notes.items() if holds]


def measurements(
    machine: Machine, tiny: bool, rules: Sequence[str] = (), only: Sequence[str] = ()
) -> Iterator[Measurement]:
    """The measurements of the given rules and workloads, or of all."""
    others = [rule for rule in references.REFERENCES if rule in rules or not rules]
    has_muon = "Muon" in rules or not rules
    rules = [rule for rule in CASES if rule in rules or not rules]
    only, effort = only or NAMES, TINY if tiny else ON_GPU if machine.on_gpu else ON_CPU
    every = workloads(machine.on_gpu, machine.memory // _BYTES_NEEDED, tiny)
    compare = partial(Comparison.take, effort=effort, copied=elements(every["large"]))

    def timed(comparison: Comparison, variant: str = "") -> Measurement:
        return Measurement(f"{comparison.workload} {variant or comparison.rule}", partial(compare, comparison))

    def host(machine: Machine, results: Results) -> None:
        results.host_seconds = host_time.seconds(machine, effort, 20 if tiny else 1000)

    def new_processes(machine: Machine, results: Results) -> None:
        results.start_seconds = start.seconds(machine, tiny)

    def checkpoint(machine: Machine, results: Results) -> None:
        _need("safetensors")
        (ROOT / "build").mkdir(exist_ok=True)  # The usual temporary folder may be in memory.
        with TemporaryDirectory(dir=ROOT / "build") as folder:
            steps = partial(_checkpoint, every["resnet50"], Path(folder))
            compare(Comparison("checkpoint", "Adam", 8 * elements(every["resnet50"]), steps), machine, results)

    def beside_its_reference(name: str, comparison: Comparison, eager: str, machine: Machine, results: Results) -> None:
        most = 3 if "Muon" in eager and not machine.on_gpu else 7  # The references take seconds.
        fewer = effort._replace(rounds=min(effort.rounds, most))
        compare(comparison, machine, results, effort=fewer)
        if library := references.missing_library(machine, eager):
            results.notes.append(f"Left out: {name} beside its reference, which needs {library}.")

    if machine.on_gpu:
        yield Measurement("host time", host)
    if machine.on_gpu and "torch" in only and "AdamW" in rules:
        yield Measurement(f"{in_backward.NAME} AdamW", partial(in_backward.take, tiny, compare))
    if "start" in only:
        yield Measurement("start", new_processes)
    yield from map(timed, _comparisons(machine, every, tiny, rules, only))
    for workload, shapes, variant, names in _sets_of_formats(machine, every) if "formats" in only else ():
        steps = partial(_formats, names, shapes)
        yield timed(Comparison(workload, "AdamW", elements(shapes), steps, _bytes_each), variant)
    for name, layout in layouts.LAYOUTS.items() if "layouts" in only and machine.on_gpu else ():
        least = formats.FORMATS[layout.format].least_bytes * elements(every["resnet50"])
        yield timed(Comparison("layouts", "AdamW", least, partial(_layouts, name, every["resnet50"])), name)
    for comparison in _of_references(machine, every, others, tiny) if "references" in only else ():
        name = f"{comparison.workload} {comparison.rule}"
        eager = references.REFERENCES[comparison.rule].eager
        yield Measurement(name, partial(beside_its_reference, name, comparison, eager))
    for comparison in _of_muon(machine, tiny) if "muon" in only and has_muon else ():
        name = f"{comparison.workload} {comparison.rule}"
        yield Measurement(name, partial(beside_its_reference, name, comparison, "torch.optim:Muon"))
    if "checkpoint" in only:
        yield Measurement("checkpoint Adam", checkpoint)


def _comparisons(
    machine: Machine, every: dict[str, list[Shape]], tiny: bool, rules: Sequence[str], only: Sequence[str]
) -> Iterator[Comparison]:
    for name, shapes in sweep.shapes(every).items() if machine.on_gpu and "sweep" in only else ():
        yield Comparison(f"sweep {name}", "Adam", _ADAM_BYTES * elements(shapes), partial(_sweep, shapes, tiny))
    for name in [name for name in every if name in only]:
        shapes, size, sets = every[name], elements(every[name]), 2 if machine.on_gpu or name == "small" else 1
        for rule in rules:
            yield Comparison(
                name, rule, CASES[rule].least_bytes * size, partial(_plain, rule, shapes, sets), traced=(UNBOUND, NUMPY)
            )
        if "AdamW" in rules:
            yield Comparison(name, whole_step.NAME, whole_step.LEAST_BYTES * size, partial(_whole, shapes))
    for name, sets in (("resnet50", 1), ("small", 2)) if "torch" in only else ():
        for rule in [rule for rule in rules if rule not in drop_in.NOT_IN_TORCH]:
            steps = partial(_drop_in, rule, every[name], sets)
            yield Comparison(f"torch {name}", rule, CASES[rule].least_bytes * elements(every[name]), steps)
    if "torch" in only and "AdamW" in rules and machine.on_gpu:
        yield from (_of_torch_option(variant, every["resnet50"]) for variant in torch_options.VARIANTS)
    if "transposed" in only:
        shapes = layouts.matrices(every["gpt2"]) * (12 if machine.on_gpu else 1)
        yield Comparison("transposed", "Adam", _ADAM_BYTES * elements(shapes), partial(_transposed, shapes))
    yield from _of_rows(machine, tiny) if "rows" in only else ()
    if "fitting" in only:
        shape = (200 if tiny else 10**6, fitting.WIDTH)
        yield Comparison("fitting", "Adam", elements([shape]), partial(_fitting, shape), _fitting_bytes)
    if "solvers" in only and machine.on_gpu:
        size = 2000 if tiny else 2**25
        yield Comparison("solvers", "LBFGS", 4 * bowl.VECTORS * size, partial(bowl.checked_contenders, size))
    many = 20 if tiny else 1000
    for habit in habits.HABITS if "habits" in only else ():
        yield Comparison("habits", habit, 0, partial(_habit, habit, many))
    for habit in torch_habits.HABITS if "habits" in only else ():
        yield Comparison("torch habits", habit, 0, partial(_torch_habit, habit, many))
    for name, changing in overheads.FUNCTION_HABITS.items() if "function" in only and not machine.on_gpu else ():
        for rule in rules:
            least = CASES[rule].least_bytes * overheads.FUNCTION_SIZE
            yield Comparison(name, rule, least, partial(_function, rule, changing))
    for growth in overheads.GROWTHS if "growth" in only and not machine.on_gpu else ():
        yield Comparison("growth", growth, 0, partial(_growth, growth, tiny))


def _of_torch_option(variant: str, shapes: list[Shape]) -> Comparison:
    def steps(machine: Machine) -> dict[str, Step]:
        _need_torch(machine)
        return torch_options.checked_contenders(machine, variant, *_arrays(machine, shapes, 2))

    return Comparison("torch resnet50", variant, torch_options.VARIANTS[variant].least_bytes * elements(shapes), steps)


def _of_references(
    machine: Machine, every: dict[str, list[Shape]], rules: list[str], tiny: bool
) -> Iterator[Comparison]:
    for name in ["gpt2"] if tiny else ["resnet50", "gpt2"]:
        for rule in rules:
            least = references.REFERENCES[rule].least_bytes * elements(every[name])
            yield Comparison(f"references, {name}", rule, least, partial(_references, rule, every[name]))


def _references(rule: str, shapes: list[Shape], machine: Machine) -> dict[str, Step]:
    _arrays(machine, shapes, 0)
    return references.checked_contenders(rule, shapes, machine)


def _of_muon(machine: Machine, tiny: bool) -> Iterator[Comparison]:
    for model, ns_dtype in muon.timed_models(machine.on_gpu, tiny):
        rule = f"Muon, {ns_dtype}" if ns_dtype else "Muon"
        least = muon.LEAST_BYTES["Muon"] * elements(model.shapes)
        yield Comparison(f"muon, {model}", rule, least, partial(_muon, model.shapes, ns_dtype))


def _muon(shapes: list[Shape], ns_dtype: str | None, machine: Machine) -> dict[str, Step]:
    _arrays(machine, shapes, 0)
    return muon.checked_contenders(shapes, ns_dtype, machine)


def _of_rows(machine: Machine, tiny: bool) -> Iterator[Comparison]:
    def rows(name: str, rule: str, shape: Shape, steps: Callable[[Machine, Any], dict[str, Step]]) -> Comparison:
        shape = (min(shape[0], 200), *shape[1:]) if tiny else shape
        least = CASES[rule].least_bytes * elements([shape])
        return Comparison(name, rule, least, lambda machine: steps(machine, *random(machine.xp, [shape])))

    yield rows("rows", "Adam", (ROWS, ROW_WIDTH), partial(sparse_rows.checked_contenders, sparse_rows.TABLES, tiny))
    if machine.on_gpu:
        yield rows(
            "many rows", "Adam", sparse_rows.MANY, partial(sparse_rows.checked_contenders, sparse_rows.ROOMY, tiny)
        )
        yield rows("repeated rows", "Adam", sparse_rows.TEXT, sparse_rows.repeated_contenders)
        return
    for width in sparse_rows.NARROW:
        narrow = rows(f"rows of {width}", "Adam", (10**6, width), sparse_rows.narrow_contenders)
        yield narrow._replace(bytes_each=lambda contender: 1 if contender == sparse_rows.DENSE else 0.1)
    yield rows("repeated rows", "SGD", (10**5,), sparse_rows.scatter_contenders)


def _sets_of_formats(
    machine: Machine, every: dict[str, list[Shape]]
) -> Iterator[tuple[str, list[Shape], str, list[str]]]:
    """A GPU is steady enough to time each by itself. A CPU drifts, so there they share their rounds."""
    if not machine.on_gpu:
        yield "formats", every["resnet50"], "AdamW", list(formats.FORMATS)
        return
    for name in formats.FORMATS:
        yield "formats", every["resnet50"], name, [name]
        yield "formats, large", every["large"], name, [name]
    for name in formats.PEERS:  # torchao would compile once for each of a model's shapes.
        yield "peers, large", every["large"], name, [name]


def _need(library: str) -> None:
    if not optional(library):
        raise Unavailable(f"needs {library}")


def _need_format(name: str) -> None:
    if formats.format_of(name).dtype == "bfloat16":
        _need("ml_dtypes")


def _need_torch(machine: Machine) -> None:
    if not machine.torch:
        raise Unavailable("needs torch on this device")


def _arrays(machine: Machine, shapes: list[Shape], sets: int) -> list[list[Any]]:
    if elements(shapes) * _BYTES_NEEDED > machine.memory:
        raise Unavailable("needs more memory")
    return [random(machine.xp, shapes) for _ in range(sets)]


def _plain(rule: str, shapes: list[Shape], sets: int, machine: Machine) -> dict[str, Step]:
    params, *grad_sets = _arrays(machine, shapes, 1 + sets)
    steps = contenders(machine, rule, params, grad_sets)
    check(machine.xp, steps, params, grad_sets)
    if machine.on_gpu:
        return steps
    # It does not come after torch, whose threads spin for a while.
    return {
        ceiling.NAME: ceiling.read_and_write(cast(Unbound, steps[UNBOUND]).opt, grad_sets[0], CASES[rule].trial),
        **steps,
    }


def _whole(shapes: list[Shape], machine: Machine) -> dict[str, Step]:
    return whole_step.checked_contenders(machine, *_arrays(machine, shapes, 2))


def _sweep(shapes: list[Shape], tiny: bool, machine: Machine) -> dict[str, Step]:
    params, grads = _arrays(machine, shapes, 2)
    return sweep.checked_contenders(machine.xp, params, grads, tiny)


def _drop_in(rule: str, shapes: list[Shape], sets: int, machine: Machine) -> dict[str, Step]:
    _need_torch(machine)
    params, *grad_sets = _arrays(machine, shapes, 1 + sets)
    return drop_in.checked_contenders(machine, rule, params, grad_sets)


def _formats(names: list[str], shapes: list[Shape], machine: Machine) -> dict[str, Step]:
    for name in names:
        _need_format(name)
        if name in formats.PEERS:
            _need_torch(machine)
            _need(name)
    return formats.checked_contenders(machine, names, random(machine.xp, shapes))


def _transposed(shapes: list[Shape], machine: Machine) -> dict[str, Step]:
    return layouts.transposed_contenders(machine.xp, *_arrays(machine, shapes, 2))


def _layouts(name: str, shapes: list[Shape], machine: Machine) -> dict[str, Step]:
    _need_format(layouts.LAYOUTS[name].format)
    return layouts.checked_contenders(machine.xp, name, random(machine.xp, shapes))


def _checkpoint(shapes: list[Shape], folder: Path, machine: Machine) -> dict[str, Step]:
    params, grads = _arrays(machine, shapes, 2)
    return checkpoints.checked_contenders(machine.xp, params, grads, folder)


def _fitting(shape: Shape, machine: Machine) -> dict[str, Step]:
    return fitting.checked_contenders(machine, *_arrays(machine, [shape], 1)[0])


def _fitting_bytes(contender: str) -> float:
    return fitting.KINDS[contender].least_bytes if contender in fitting.KINDS else 0


def _habit(habit: str, arrays: int, machine: Machine) -> dict[str, Step]:
    return habits.contenders(machine.xp, habit, arrays)


def _torch_habit(habit: str, tensors: int, machine: Machine) -> dict[str, Step]:
    _need_torch(machine)
    return torch_habits.checked_contenders(machine, habit, tensors)


def _function(rule: str, changing: str, machine: Machine) -> dict[str, Step]:
    return overheads.function_contenders(rule, changing, *_arrays(machine, [(overheads.FUNCTION_SIZE,)], 2))


def _growth(growth: str, tiny: bool, machine: Machine) -> dict[str, Step]:
    return overheads.growth_contenders(growth, tiny)


def _bytes_each(contender: str) -> float:
    return formats.format_of(contender).least_bytes
