"""L-BFGS's decisions in NumPy: the line search, the end, and the direction. kernels/lbfgs/search.cuh explains them."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ..arrays.descriptors import Array
from ..arrays.dtypes import DType

STAY, RETURN, RESCALE, AIM, ACCEPT = range(5)
DECREASE, CURVATURE, NOISE, REACH, SHORTER = 1e-4, 0.9, 32, 1 / 16, 0.35
PATIENCE, MOST_BENDS, MOST_TRIALS, MOST_STALLS = 10, 8, 40, 30
NUMBERS = ["done", "converged", "loss", "residual", "steps", "first_residual", "least_loss", "least_residual", "stalls"]
NUMBERS += ["unit", "gamma", "reach", "slot", "fresh", "action", "paused", "trials", "length", "ratio"]


def record_type(history: int) -> DType:
    """Return the layout of a run's numbers: Search in kernels/lbfgs/job.cuh, and the arrays that follow it."""
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(NUMBERS, ())
    shapes |= {"best": (3,), "far": (3,), "curvatures": (history,), "factors": (2 * history,)}
    shapes |= {"products": (2 * history, 2 * history)}
    return np.dtype((np.record, [(name, np.float64, shape) for name, shape in shapes.items()]))


class Sums(NamedTuple):
    """What a pass over the elements finds, as in kernels/lbfgs/job.cuh."""

    residual: float
    steepest: float
    widest: float
    moved: float
    promised: float
    slope: float
    ahead: float
    sy: float
    yy: float
    norm: float
    dots: Array
    flips: Array


def decide(run: Any, sums: Sums, loss: float, tol: float, eps: float, tiny: float) -> None:
    """Judge an evaluation, and note in the record what the pass that moves the weights is to do."""
    run.steps += 1
    run.fresh = False
    if not run.unit:
        run.action = _start(run, sums, loss, eps, tiny)
    elif run.paused:
        run.action = AIM
    else:
        run.action = _search(run, sums, loss, eps)
        if run.action == ACCEPT:
            _learn(run, sums, eps)
            _arrive(run, loss, sums.residual / run.unit, tol)
    run.paused = False


def _start(run: Any, sums: Sums, loss: float, eps: float, tiny: float) -> int:
    if sums.moved > 0:
        return RETURN
    run.loss = run.least_loss = loss
    run.residual = run.first_residual = run.least_residual = sums.residual if np.isfinite(sums.slope) else np.nan
    is_finite = np.isfinite(loss) and np.isfinite(sums.slope)
    if not is_finite or sums.residual == 0:
        run.done, run.converged = True, is_finite and sums.steepest > 0
        return STAY
    run.unit = 1 / np.clip(np.ldexp(0.5, np.frexp(sums.residual)[1]), tiny, 1 / tiny)
    least = np.sqrt(eps) * sums.widest / (sums.residual * run.unit)
    run.gamma = max(1 / (sums.norm * run.unit), least)
    _begin_search(run)
    return ACCEPT


def _begin_search(run: Any) -> None:
    run.trials, run.length, run.best, run.far = 0, 1, 0, 0


def _search(run: Any, sums: Sums, loss: float, eps: float) -> int:
    run.trials += 1
    change, noise = (loss - run.loss) * run.unit, NOISE * eps * abs(run.loss) * run.unit
    is_finite, is_clear = np.isfinite(change) and np.isfinite(sums.slope), change < -noise
    if abs(change) <= noise and -sums.promised <= noise:
        change = (sums.promised + sums.slope) / 2
    descends = sums.promised < 0
    is_better = is_finite and descends and change <= DECREASE * sums.promised and change < run.best[1]
    is_level = sums.ahead >= CURVATURE * sums.promised and sums.slope <= -CURVATURE * sums.promised
    is_cornered = run.far.any() and (run.trials > PATIENCE or run.far[1] == np.inf)
    if is_better and (is_level or (is_cornered and is_clear)):
        return ACCEPT
    if run.trials >= MOST_TRIALS or sums.moved == 0:
        run.done = not run.curvatures.any() or (is_better and not run.far.any())
        run.curvatures = run.factors = 0
        _begin_search(run)
        return RETURN if run.done else AIM
    if not descends:
        return _aim_shorter(run)
    if not run.best[0]:
        run.best[2] = sums.promised / run.length
    trial = run.length, change if is_finite else np.inf, sums.slope / run.length
    length = _next_length(run, trial, is_better)
    is_spoiled = is_finite and not is_better and sums.ahead != sums.slope and length < SHORTER * run.length
    if is_spoiled and run.trials <= MOST_BENDS:
        return _aim_shorter(run)
    run.length, run.ratio = length, length / run.length
    return RESCALE


def _aim_shorter(run: Any) -> int:
    run.length, run.best, run.far = SHORTER * run.length, 0, (run.length, np.inf, 0)
    return AIM


def _next_length(run: Any, trial: tuple[float, float, float], is_better: bool) -> Any:
    last = run.best[0]
    if not is_better:
        run.far = trial
    elif trial[2] * (trial[0] - last) > 0:
        run.far, run.best = run.best, trial
    else:
        run.best = trial
    if not run.far.any():
        return trial[0] + 4 * (trial[0] - last)
    width, rise = run.far[0] - run.best[0], run.far[1] - run.best[1]
    near, far = run.best[2] * width, run.far[2] * width
    bend = near + far - 3 * rise
    root = np.sqrt(bend * bend - near * far)
    share = (root + bend - near) / (2 * root + far - near)
    by_parabola = near / (2 * (near - rise))
    if not is_better and by_parabola < share:
        share = (share + by_parabola) / 2
    return run.best[0] + width * (np.clip(share, 1e-3, 0.9) if np.isfinite(share) else 0.1)


def _learn(run: Any, sums: Sums, eps: float) -> None:
    history = len(run.curvatures)
    slot, gamma = int(run.slot + 1) % history, sums.sy / sums.yy
    run.reach = REACH * run.gamma
    run.fresh = sums.sy > -eps * sums.promised and 0 < gamma < np.inf
    run.curvatures[slot] = sums.sy if run.fresh else 0
    run.slot, run.gamma = (slot, gamma) if run.fresh else (run.slot, run.gamma * run.length)
    products, y, s = run.products, slot, history + slot
    products += sums.flips
    products[s] = products[:, s] = sums.dots[2]
    products[y] = products[:, y] = -sums.dots[1]

    (live,) = np.tile(run.curvatures, 2).nonzero()
    is_y = live < history
    scales = np.where(is_y, run.gamma, 1)
    matrix = products[np.ix_(live, live)] * np.outer(scales, scales) / run.gamma
    matrix -= np.diag(run.curvatures[live % history] * is_y)
    system = np.column_stack([matrix, scales * sums.dots[0, live]])
    for at, row in enumerate(system):
        multiples = system[:, at] / row[at]
        multiples[at] = 0
        system[:, at + 1 :] -= np.outer(multiples, row[at + 1 :])
    factors = scales * system[:, -1] / system.diagonal()
    run.factors = 0
    if np.isfinite(factors).all() and ((system.diagonal() < 0) == is_y).all():
        run.factors[live] = factors
    else:
        run.curvatures = 0


def _arrive(run: Any, loss: float, residual: float, tol: float) -> None:
    run.loss, run.residual, run.stalls = loss, residual, run.stalls + 1
    is_creeping = not run.fresh and run.far[1] == np.inf
    if loss < run.least_loss and not is_creeping:
        run.least_loss, run.stalls = loss, 0
    if residual < CURVATURE * run.least_residual:
        run.least_residual, run.stalls = residual, 0
    run.converged = residual <= tol * run.first_residual
    run.done = run.converged or run.stalls >= MOST_STALLS
    _begin_search(run)
