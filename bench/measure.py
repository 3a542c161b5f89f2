"""The measurements: each rule on each workload, and what a step costs the host."""

from __future__ import annotations

import gc
import itertools
import traceback
import tracemalloc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, cast

import numpy as np

import optim_gpu as og

from . import ceiling, checkpoints, drop_in, formats, overheads, sparse_rows, start, sweep, whole_step
from .by_hand import CASES, LR, plain_kernel
from .contenders import NUMPY, UNBOUND, Step, Unbound, check, contenders
from .machine import ROOT, Machine, optional
from .timing import ON_CPU, ON_GPU, TINY, Effort, Timing, interleave
from .workloads import NAMES, ROW_WIDTH, ROWS, Shape, elements, workloads

_COPY = "copy"
#: For each element: the weights, the gradients, every contender's state, and temporaries.
_BYTES_NEEDED = 120


class Row(NamedTuple):
    workload: str
    rule: str
    contender: str
    seconds: float
    spread: float
    host_seconds: float
    gb_per_s: float  #: the least bytes that the rule must move, over the time
    share: float  #: of the copy's rate in the same rounds


@dataclass
class Results:
    facts: dict[str, str]
    on_gpu: bool
    notes: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    host_seconds: dict[str, float] = field(default_factory=dict)
    start_seconds: dict[str, float] = field(default_factory=dict)
    temporary_bytes: dict[str, int] = field(default_factory=dict)  #: each CPU backend's peak in a step


def measure(
    machine: Machine, results: Results, tiny: bool, rules: Sequence[str] = (), only: Sequence[str] = ()
) -> Iterator[str]:
    """Fill `results`, and name each part as it is finished."""
    effort = TINY if tiny else ON_GPU if machine.on_gpu else ON_CPU
    if machine.simulated:
        results.notes.append("The device is simulated, so no timing is reported.")
    elif tiny:
        results.notes.append("The arrays are tiny, to try the benchmark itself. The times mean nothing.")
    if machine.on_gpu:
        results.host_seconds = _host_costs(machine, effort, 20 if tiny else 1000)
        yield "host time"
    if "start" in (only or NAMES):
        results.start_seconds = start.seconds(machine, tiny)
        yield "start"
    every = workloads(machine.on_gpu, machine.memory // _BYTES_NEEDED, tiny)
    if not machine.on_gpu:
        results.notes.append("The copy, the textbook form and the NumPy backend use one thread.")
    source = _random(machine.xp, every["large"])[0]
    target = source.copy()
    for workload, rule, least_bytes, checked_steps in _cases(machine, results, every, tiny, rules, only):
        try:
            steps = checked_steps()
            for name in (UNBOUND, NUMPY) if NUMPY in steps else ():
                results.temporary_bytes[name] = max(results.temporary_bytes.get(name, 0), _peak_bytes(steps[name]))
            timings = interleave(machine, {**steps, _COPY: lambda: machine.xp.copyto(target, source)}, effort)
            results.rows += _rows(workload, rule, timings, least_bytes, 2 * source.nbytes)
            steps.clear()
        except Exception as error:  # The other cases are still worth a borrowed card's time.
            traceback.print_exc()
            results.failures.append(f"FAILED: {workload} {rule}: {type(error).__name__}: {error}")
        gc.collect()
        machine.release()
        yield f"{workload} {rule}"


def _cases(
    machine: Machine,
    results: Results,
    every: dict[str, list[Shape]],
    tiny: bool,
    rules: Sequence[str],
    only: Sequence[str],
) -> Iterator[tuple[str, str, int, Callable[[], dict[str, Step]]]]:
    """Each case's workload, rule and least bytes (for formats, elements), and what makes and checks its contenders."""
    for workload, shapes in sweep.shapes(every).items() if machine.on_gpu and "sweep" in (only or NAMES) else ():
        params, grads = (_random(machine.xp, shapes) for _ in range(2))
        steps = partial(sweep.checked_contenders, machine.xp, params, grads, tiny)
        yield f"sweep {workload}", "Adam", CASES["Adam"].least_bytes * elements(shapes), steps
    for workload, shapes in every.items():
        if only and workload not in only:
            continue
        if (size := elements(shapes)) * _BYTES_NEEDED > machine.memory:
            results.notes.append(f"The workload {workload} is left out for lack of memory.")
            continue
        params, *grad_sets = (
            _random(machine.xp, shapes) for _ in range(3 if machine.on_gpu or workload == "small" else 2)
        )
        for rule in rules or CASES:
            yield (
                workload,
                rule,
                CASES[rule].least_bytes * size,
                partial(_plain_steps, machine, rule, params, grad_sets),
            )
        if "AdamW" in (rules or CASES):
            whole = partial(whole_step.checked_contenders, machine, params, grad_sets[0])
            yield workload, whole_step.NAME, whole_step.LEAST_BYTES * size, whole
    for workload in ("resnet50", "small") if "torch" in (only or NAMES) and machine.torch else ():
        params, *grad_sets = (_random(machine.xp, every[workload]) for _ in range(3 if workload == "small" else 2))
        for rule in [rule for rule in rules or CASES if hasattr(machine.torch.optim, rule)]:
            steps = partial(drop_in.checked_contenders, machine, rule, params, grad_sets)
            yield f"torch {workload}", rule, CASES[rule].least_bytes * elements(every[workload]), steps
    if "formats" in (only or NAMES) and optional("ml_dtypes"):
        steps = partial(formats.checked_contenders, machine, _random(machine.xp, every["resnet50"]))
        yield "formats", "AdamW", elements(every["resnet50"]), steps
    if "transposed" in (only or NAMES):
        shapes = [shape for shape in every["gpt2"][:14] if shape[1:]][-4:]
        steps = partial(overheads.transposed_contenders, machine.xp, *(_random(machine.xp, shapes) for _ in range(2)))
        yield "transposed", "Adam", CASES["Adam"].least_bytes * elements(shapes), steps
    if "checkpoint" in (only or NAMES) and optional("safetensors"):
        params, grads = (_random(machine.xp, every["resnet50"]) for _ in range(2))
        (ROOT / "build").mkdir(exist_ok=True)  # The usual temporary folder may be in memory.
        with TemporaryDirectory(dir=ROOT / "build") as folder:
            steps = partial(checkpoints.checked_contenders, machine.xp, params, grads, Path(folder))
            yield "checkpoint", "Adam", 8 * elements(every["resnet50"]), steps
    if "rows" in (only or NAMES):
        (values,) = _random(machine.xp, [(ROWS, ROW_WIDTH)])
        steps = partial(sparse_rows.checked_contenders, machine, values, tiny)
        yield "rows", "Adam", CASES["Adam"].least_bytes * values.size, steps
    if "function" in (only or NAMES) and not machine.on_gpu:
        for rule in rules or CASES:
            params, grads = (_random(np, [(overheads.FUNCTION_SIZE,)]) for _ in range(2))
            steps = partial(overheads.function_contenders, rule, params, grads)
            yield "function", rule, CASES[rule].least_bytes * overheads.FUNCTION_SIZE, steps
    if "growth" in (only or NAMES) and not machine.on_gpu:
        for growth in overheads.GROWTHS:
            yield "growth", growth, 0, partial(overheads.growth_contenders, growth, tiny)


def _rows(workload: str, rule: str, timings: dict[str, Timing], least_bytes: int, copied: int) -> Iterator[Row]:
    ceiling, refill = copied / timings[_COPY].seconds, timings.pop(whole_step.REFILL, None)
    for name, timing in timings.items():
        if refill and name != _COPY:
            seconds, host = timing.seconds - refill.seconds, timing.host_seconds - refill.host_seconds
            timing = Timing(seconds, timing.spread * timing.seconds / seconds, host)
        each = formats.FORMATS.get(name, formats.FORMATS[formats.ALL_16]).least_bytes if workload == "formats" else 1
        rate = ceiling if name == _COPY else each * least_bytes / timing.seconds
        yield Row(workload, rule, name, *timing, rate / 1e9, rate / ceiling)


def _plain_steps(machine: Machine, rule: str, params: list[Any], grad_sets: list[list[Any]]) -> dict[str, Step]:
    steps = contenders(machine, rule, params, grad_sets)
    check(machine.xp, steps, params, grad_sets)
    if machine.on_gpu:
        return steps
    # It does not come after torch, whose threads spin for a while.
    return {
        ceiling.NAME: ceiling.read_and_write(cast(Unbound, steps[UNBOUND]).opt, grad_sets[0], CASES[rule].trial),
        **steps,
    }


def _host_costs(machine: Machine, effort: Effort, many: int) -> dict[str, float]:
    """Adam on arrays so small that only the host's time counts."""
    cupy = machine.xp
    params, grads, others = (_random(cupy, [(256,)] * many) for _ in range(3))
    p, g, m, v = params[0], grads[0], cupy.zeros(256, np.float32), cupy.zeros(256, np.float32)
    unbound, turns, plain = og.Adam(params), itertools.cycle([grads, others]), plain_kernel(cupy, "Adam")
    empty = cupy.RawKernel('extern "C" __global__ void empty() {}', "empty")
    function, count = empty.kernel.ptr, itertools.count(1)
    steps: dict[str, Step] = {
        "bare launch": lambda: cupy.cuda.driver.launchKernel(function, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0),
        "bound step, few arrays": og.Adam(params[:10], grads=grads[:10]).step,
        "bound step, many arrays": og.Adam(params, grads=grads).step,
        "unbound step, many arrays": lambda: unbound.step(next(turns)),
        "reading many gradients": lambda: [(grad.data.ptr, grad.shape, grad.dtype) for grad in next(turns)],
        # A loop over a model's arrays repeats its step, and so can reuse the scalars.
        "function, same step": lambda: og.adam_step(p, g, m, v, step=5, lr=LR),
        "function, new step": lambda: og.adam_step(p, g, m, v, step=next(count), lr=LR),
        "plain kernel, same step": lambda: plain(g, LR, 0.4, 0.005, p, m, v),
        "plain kernel, new step": lambda: plain(g, LR, 1 - 0.9 ** (t := next(count)), 1 - 0.999**t, p, m, v),
    }
    timings = interleave(machine, steps, effort._replace(rounds=3 * effort.rounds))
    return {name: timing.host_seconds for name, timing in timings.items()}


def _random(xp: Any, shapes: list[Shape]) -> list[Any]:
    """Zeros could be faster than real data. One random tile, repeated, is quick to make at any size."""
    tile = xp.asarray(np.random.default_rng(0).standard_normal(min(elements(shapes), 1_000_003), np.float32))
    return [xp.resize(tile[: elements([shape])], shape).copy() for shape in shapes]


def _peak_bytes(step: Step) -> int:
    tracemalloc.start()
    try:
        step()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
