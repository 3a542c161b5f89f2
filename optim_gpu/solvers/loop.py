"""The loop that evaluates a function and steps a full-batch solver until it is done."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from math import isfinite
from typing import Any, NamedTuple

from ..arrays.descriptors import is_array
from ..frontend.keys import Grads
from ..options.checks import check_count
from .lbfgs import LBFGS

_BETWEEN_LOOKS = 10  #: evaluations on a GPU, where a look at `done` synchronizes


class Result(NamedTuple):
    """How `minimize` ended. The solution is in the parameters."""

    loss: float  #: at the solution
    residual: float  #: the largest magnitude in the projected gradient
    evaluations: int  #: calls of the function
    converged: bool  #: whether the residual fell to `tol` times the first one, at a finite loss


def minimize(
    fun: Callable[[Any], tuple[Any, Grads]],
    params: Any,
    solver: Callable[..., Any] = LBFGS,
    *,
    max_evaluations: int = 1000,
    callback: Callable[[Any], object] | None = None,
    **options: Any,
) -> Result:
    """Minimize a function of some arrays, in place. They end as the solver's solution, also after an exception.

    Parameters
    ----------
    fun
        ``fun(params)`` returns the loss and the gradients, and leaves `params` as they are.
    params
        The start: an array, or a collection of arrays.
    solver
        A class with `step`, `done`, `converged`, `residual` and `finish`, such as `LBFGS`. If its `step` takes no
        `loss`, the last evaluation goes to finding the loss at the solution.
    max_evaluations
        The most calls of `fun`. On a GPU `done` is read after every tenth, so up to nine may be spare.
    callback
        ``callback(opt)`` runs after each step, and ends the run by returning True.
    **options
        For the solver.

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> og.minimize(lambda x: (np.sum(np.exp(x) - 2 * x), np.exp(x) - 2), x := np.zeros(1)).converged
    True
    >>> x.round(4)
    array([0.6931])
    """
    params = list(params) if isinstance(params, Iterator) else params
    max_evaluations = check_count("max_evaluations", max_evaluations, 1)
    if callable(options.get("l1")):
        raise TypeError("l1: expected no schedule, since minimize would stop at the solution for an early value")
    opt, evaluations = solver(params, **options), 0
    if not hasattr(opt, "finish"):
        raise TypeError(f"solver: expected one that knows when it is done, as LBFGS does; found {type(opt).__name__}")
    takes_loss = "loss" in inspect.signature(opt.step).parameters
    period = _BETWEEN_LOOKS if opt.backend == "cuda" else 1
    try:
        for evaluations in range(1, max_evaluations + takes_loss):
            loss, grads = fun(params)
            opt.step(grads, **({"loss": loss} if takes_loss else {}))
            if (callback and callback(opt)) or (evaluations % period == 0 and opt.done):
                break
    finally:
        opt.finish()
    loss = opt.loss if takes_loss else fun(params)[0]
    loss = float(loss.item() if is_array(loss) else loss)
    return Result(loss, float(opt.residual), evaluations + (not takes_loss), bool(opt.converged) and isfinite(loss))
