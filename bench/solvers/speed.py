"""Times L-BFGS's own work for each evaluation on a CPU, beside torch's, SciPy's and a bare loop over its bytes."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np
import scipy.optimize

import optim_gpu as og
from optim_gpu.backends.assembly import inlined
from optim_gpu.backends.native.compiler import library

from ..harness.machine import optional
from ..report import table
from .bowl import PAIRS, WARM_UP, Bowl
from .problems import Function

_TIMED = 7  #: evaluations


class _Enough(Exception):
    """Ends a solver's run."""


def _bare_loops(vector_bytes: int) -> list[Callable[[], object]]:
    """Loops that read runs of several lengths from each vector. The quickest counts."""
    built = library(inlined("host/threads.cuh") + Path(__file__).with_name("bare.cpp").read_text())
    word, count = ctypes.c_int.in_dll(built, "word_bytes").value, 2 * PAIRS + 2
    memory = np.ones(count * vector_bytes + word, np.uint8)
    aligned = memory[-memory.ctypes.data % word :].ctypes
    runs = (256 // word, 8192 // word, 65536 // word)
    return [partial(built.bare, aligned, count, vector_bytes // word, run, og.get_num_threads(), 0) for run in runs]


def _seconds(call: Callable[[], object]) -> float:
    start = perf_counter()
    call()
    return perf_counter() - start


def _own_seconds(solve: Callable[[Function, Any], object], bowl: Bowl, meanwhile: Callable[[], object]) -> float:
    """Return the median time between two evaluations, once the history is full."""
    starts: list[float] = []
    ends: list[float] = []

    def function(x: Any) -> tuple[Any, Any]:
        starts.append(perf_counter())
        if len(starts) > WARM_UP + _TIMED:
            raise _Enough
        if len(starts) > WARM_UP:
            meanwhile()
        result = bowl.evaluate(x)
        ends.append(perf_counter())
        return result

    with suppress(_Enough):
        solve(function, bowl.x.copy())
    return median(start - end for start, end in zip(starts[WARM_UP:], ends[WARM_UP - 1 :], strict=False))


def _by_torch(function: Function, x: Any) -> None:
    torch = optional("torch")
    torch.set_num_threads(og.get_num_threads())
    weights = torch.from_numpy(x)

    def closure() -> float:
        loss, grad = function(x)
        weights.grad = torch.from_numpy(grad)
        return float(loss)

    torch.optim.LBFGS([weights], max_iter=1000, history_size=PAIRS, line_search_fn="strong_wolfe").step(closure)


def report(size: int) -> str:
    """A Markdown table. The bare loop is timed between each contender's steps, so that a drift shows."""
    rows = []
    for dtype in ("float32", "float64"):
        bowl = Bowl(np, size, dtype)
        loops = _bare_loops(bowl.x.nbytes)
        solvers: dict[str, Any] = {"ours": og.minimize, "ours with bounds": partial(og.minimize, bounds=(0, 0.9))}
        if optional("torch"):
            solvers["torch"] = _by_torch
        if dtype == "float64":  # SciPy has no other.
            solvers["SciPy"] = partial(scipy.optimize.minimize, jac=True, method="L-BFGS-B")
        seconds = {}
        for name, solve in solvers.items():
            samples: list[list[float]] = []
            seconds[name] = _own_seconds(solve, bowl, partial(_sample, loops, samples))
            bare = np.median(samples, axis=0).min()
            figures = (
                f"{1e3 * seconds[name]:.1f}",
                f"{seconds[name] / seconds['ours']:.2f}",
                f"{bare / seconds[name]:.0%}",
            )
            rows.append((f"{dtype}, {name}", *figures))
    title = f"The solver's own time for {size:,} unknowns, threads: {og.get_num_threads()}"
    return table(title, ("solver", "ms an evaluation", "times ours", "of the bare loop's speed"), rows)


def _sample(loops: list[Callable[[], object]], samples: list[list[float]]) -> None:
    samples.append([*map(_seconds, loops)])
