"""Counts the evaluations that bring the loss within 1e-6 of its first gap, beside SciPy's L-BFGS-B."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from statistics import median
from typing import Any, NamedTuple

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


def by_ours(problem: Problem, most: int = MOST, **options: Any) -> tuple[list[float], Any]:
    """As `by_scipy`, and return the solution too. The options are those of `og.minimize`."""
    losses: list[float] = []
    x = problem.start.copy()
    og.minimize(_recording(problem, losses), x, max_evaluations=most, bounds=problem.bounds, tol=0, **options)
    return losses, x


class Counts(NamedTuple):
    ours: float
    theirs: float
    apart: bool  #: whether the two end in different local minima, so that each is counted to its own

    def __str__(self) -> str:
        return f"{self.ours} / {self.theirs}{' *' * self.apart}{' !' * (not self.meet_the_target)}"

    @property
    def meet_the_target(self) -> bool:
        return self.ours <= max(1.5 * self.theirs, self.theirs + 30)


def _count(losses: list[float], least: float) -> float:
    goal = least + 1e-6 * (losses[0] - least)
    return next((count for count, loss in enumerate(losses, 1) if loss <= goal), math.inf)


def needed(problem: Problem, most: int = MOST, **options: Any) -> Counts:
    """Count both solvers' evaluations. Ours are counted to the lowest loss that SciPy finds from our solution."""
    (ours, solution), theirs = by_ours(problem, most, **options), by_scipy(problem, most)
    polished, their_least = min(by_scipy(problem._replace(start=solution), most)), min(theirs)
    apart = bool(abs(polished - their_least) > 1e-6 * (theirs[0] - their_least))
    ends = (polished, their_least) if apart else (min(polished, their_least),) * 2
    return Counts(_count(ours, ends[0]), _count(theirs, ends[1]), apart)


def report(title: str, problems: Mapping[str, Callable[[Random], Problem]], seeds: int) -> str:
    """A Markdown table with each seed's counts."""
    counts = {name: [needed(make(np.random.default_rng(n))) for n in range(seeds)] for name, make in problems.items()}
    rows = [(name, *map(str, row)) for name, row in counts.items()]
    every = [each for row in counts.values() for each in row]
    ratio, met = median(each.ours / each.theirs for each in every), sum(each.meet_the_target for each in every)
    columns = ("problem", *(f"seed {seed}" for seed in range(seeds)))
    summary = (
        f"Median ratio {ratio:.2f}. {met} of {len(every)} are within 1.5 times or 30 evaluations; ! marks the rest."
    )
    summary += f" {sum(each.apart for each in every)} end in different local minima, and are marked *."
    return f"{table(f'Evaluations, ours / SciPy: {title}', columns, rows)}\n\n{summary}"
