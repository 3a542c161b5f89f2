"""Takes one measurement, and adds its figures, or why there are none, to the results."""

from __future__ import annotations

import gc
import traceback
import tracemalloc
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

from .machine import Machine
from .timing import Effort, Step, Timing, interleave
from .workloads import random

_COPY = "copy"
#: The contender that only renews the gradients, as each of the others does. Its time is taken off theirs.
REFILL = "refill"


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
    #: Peak bytes a parameter: with an ordinary step, with `step_in_backward`, and the latter's target.
    peaks: dict[str, tuple[float, float, float]] = field(default_factory=dict)


class Unavailable(Exception):
    """The machine lacks what a measurement needs."""


class Measurement(NamedTuple):
    name: str
    take: Callable[[Machine, Results], None]


def attempt(measurement: Measurement, machine: Machine, results: Results) -> None:
    """An error becomes a line of the results, since the other measurements are still worth taking."""
    try:
        gc.collect()
        machine.release()
        measurement.take(machine, results)
        return
    except Unavailable as reason:
        results.notes.append(f"Left out: {measurement.name} {reason}.")
        return
    except Exception as error:
        traceback.print_exc()
        results.failures.append(f"FAILED: {measurement.name}: {type(error).__name__}: {error}")
    if machine.torch:  # The error may be in torch's contenders alone.
        attempt(measurement._replace(name=f"{measurement.name}, without torch"), replace(machine, torch=None), results)


class Comparison(NamedTuple):
    """Contenders that are timed side by side, and beside a copy."""

    workload: str
    rule: str
    least_bytes: float  #: for formats, the number of elements
    contenders: Callable[[Machine], dict[str, Step]]  #: makes their arrays, and checks their results
    bytes_each: Callable[[str], float] = lambda contender: 1  #: multiplies `least_bytes`
    traced: tuple[str, ...] = ()  #: the contenders whose temporaries are measured

    def take(self, machine: Machine, results: Results, effort: Effort, copied: int) -> None:
        steps = self.contenders(machine)
        for name in self.traced if steps.keys() >= set(self.traced) else ():
            results.temporary_bytes[name] = max(results.temporary_bytes.get(name, 0), peak_bytes(steps[name]))
        source, target = _copied_arrays(machine.xp, copied)
        timings = interleave(machine, {**steps, _COPY: lambda: machine.xp.copyto(target, source)}, effort)
        results.rows += self._rows(timings, 2 * source.nbytes)

    def _rows(self, timings: dict[str, Timing], copied: int) -> Iterator[Row]:
        ceiling, refill = copied / timings[_COPY].seconds, timings.pop(REFILL, None)
        for name, timing in timings.items():
            if refill and name != _COPY:
                seconds, host = timing.seconds - refill.seconds, timing.host_seconds - refill.host_seconds
                timing = Timing(seconds, timing.spread * timing.seconds / seconds, host)
            each = self.bytes_each(name)
            rate = ceiling if name == _COPY else each * self.least_bytes / timing.seconds
            yield Row(self.workload, self.rule, name, *timing, rate / 1e9, rate / ceiling)


@lru_cache(maxsize=1)
def _copied_arrays(xp: Any, size: int) -> tuple[Any, Any]:
    (source,) = random(xp, [(size,)])
    return source, source.copy()


def peak_bytes(step: Step) -> int:
    """The most that NumPy and Python allocate meanwhile."""
    tracemalloc.start()
    try:
        step()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
