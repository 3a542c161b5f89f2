"""Counts the evaluations that bring the loss within 1e-6 of its first gap, beside SciPy's L-BFGS-B."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from statistics import median
from typing import Any

import numpy as np
import scipy.optimize

import optim_gpu as og

from ..report import table
from .problems import Function, Problem, Random

MOST = 3000


def _recording(problem: Problem, losses: list[float]) -> Function:
    def function(x: Any) -> tuple[Any, Any]:
        loss, grad = problem.function(x)
        losses.append(loss)
        return loss, grad

    return function


def by_scipy(problem: Problem, most: int = MOST) -> list[float]:
    """Return the loss of each evaluation, until no progress is possible."""
    losses: list[float] = []
    low, high = problem.bounds or (None, None)
    bounds = scipy.optimize.Bounds(-np.inf if low is None else low, np.inf if high is None else high)
    options = {"ftol": 0, "gtol": 0, "maxfun": most}
    function = _recording(problem, losses)
    scipy.optimize.minimize(function, problem.start, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
    return losses


def by_ours(problem: Problem, most: int = MOST, **options: Any) -> list[float]:
    """As `by_scipy`. The options are those of `og.minimize`."""
    losses: list[float] = []
    function = _recording(problem, losses)
    og.minimize(function, problem.start.copy(), max_evaluations=most, bounds=problem.bounds, tol=0, **options)
    return losses


def needed(problem: Problem, most: int = MOST, **options: Any) -> tuple[float, float]:
    """Return our count and SciPy's. The gap ends at the lower of their minima, and a run that misses it counts inf."""
    runs = by_ours(problem, most, **options), by_scipy(problem, most)
    least = min(map(np.nanmin, runs))
    goal = least + 1e-6 * (runs[1][0] - least)
    ours, theirs = (next((at for at, loss in enumerate(run, 1) if loss <= goal), math.inf) for run in runs)
    return ours, theirs


def is_within_target(ours: float, theirs: float) -> bool:
    return ours <= max(1.5 * theirs, theirs + 30)


def report(title: str, problems: Mapping[str, Callable[[Random], Problem]], seeds: int) -> str:
    """A Markdown table with each seed's counts."""
    counts = {name: [needed(make(np.random.default_rng(seed))) for seed in range(seeds)] for name, make in problems.items()}
    rows = [(name, *(f"{ours} / {theirs}" for ours, theirs in pairs)) for name, pairs in counts.items()]
    every = [pair for pairs in counts.values() for pair in pairs]
    ratios = [ours / theirs for ours, theirs in every]
    within = sum(is_within_target(*pair) for pair in every)
    columns = ("problem", *(f"seed {seed}" for seed in range(seeds)))
    summary = f"Median ratio {median(ratios):.2f}; {within} of {len(every)} within 1.5 times or 30 evaluations."
    return f"{table(f'Evaluations, ours / SciPy: {title}', columns, rows)}\n\n{summary}"
