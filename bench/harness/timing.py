"""Times calls side by side, so that a drifting machine affects them all alike."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

from .machine import Machine

#: One call of a contender.
Step: TypeAlias = Callable[[], object]


class Timing(NamedTuple):
    """Medians for one call."""

    seconds: float  #: until the device has finished
    spread: float  #: the range between the quartiles, as a share of `seconds`
    host_seconds: float  #: until the call returns


class Effort(NamedTuple):
    rounds: int
    sample_seconds: float  #: a sample repeats its call for about this long


#: A CPU is shared with other work, and so takes more rounds.
ON_GPU, ON_CPU, TINY = Effort(7, 0.02), Effort(15, 0.02), Effort(2, 0.0)
#: `--cpu-time` replaces it.
clock = time.perf_counter
_MAX_CALLS = 200  # More launches would fill the driver's queue, and the host would wait.


def interleave(machine: Machine, steps: Mapping[str, Step], effort: Effort) -> dict[str, Timing]:
    """Warm up, then take one sample of each in every round. A simulated device gives NaN."""
    calls = {}
    for name, step in steps.items():
        step()
        calls[name] = max(1, min(_MAX_CALLS, round(effort.sample_seconds / _sample(machine, step, 1)[0])))
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in steps}
    for _ in range(effort.rounds):
        for name, step in steps.items():
            samples[name].append(_sample(machine, step, calls[name]))
    if machine.simulated:
        return dict.fromkeys(steps, Timing(math.nan, math.nan, math.nan))
    return {name: _summarise(found) for name, found in samples.items()}


def _sample(machine: Machine, step: Step, calls: int) -> tuple[float, float]:
    machine.wait()
    start = clock()
    for _ in range(calls):
        step()
    returned = clock()
    machine.wait()
    return (clock() - start) / calls, (returned - start) / calls


def _summarise(samples: list[tuple[float, float]]) -> Timing:
    totals, hosts = zip(*samples, strict=True)
    low, median, high = statistics.quantiles(totals, method="inclusive")
    return Timing(median, (high - low) / median, statistics.median(hosts))
