"""Refuses a user's formula that writes ``m = 0.5 * m + grad``, which leaves the state `m` as it was."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from ...plan.planner import Variant
from ...rule import Options, Tick

_SIDE = 4  #: of the matrix that the formula is tried on


def check_formula(variant: Variant, options: Options) -> None:
    """Try each method that may write state, as in a first step and in a later one."""
    for step in (1, 2):
        tick = Tick(0.5, step, step == 1, ndim=2, size=_SIDE**2, rows=_SIDE, columns=_SIDE, dtype=variant.real)
        _check_methods(variant, options, tick)


def _check_methods(variant: Variant, options: Options, tick: Tick) -> None:
    rule, table, rng = variant.rule, variant.operands, np.random.default_rng(0)

    def chunk() -> Any:
        return rng.uniform(0.5, 1, tick.size).astype(variant.real)

    def states(extent: str | None = None) -> list[Any]:
        rows = [k for k in table.states if table[k].read and extent in (None, table[k].extent)]
        return [chunk() if variant.has(k) else None for k in rows]

    scalars = [np.array(0.5) for _ in table.scalars]
    shared = [np.array(0.5) for _ in rule.global_states]
    prepare = rule.formula.prepare if rule.prepares_on_host else rule.formula
    numbers = list(map(float, shared))
    made = prepare(options, tick, *map(np.copy, scalars), *numbers)
    if not all(hasattr(made, name) for name in rule.methods):
        return  # The step says which one is missing.
    _check(prepare, [options, tick, *scalars, *numbers], scalars)

    if variant.sums:
        first = [options] * (variant.sums.over == "all")
        sums = [*first, *[1.0] * variant.sums.number]
        _check(made.adapt, [*sums, *shared], shared)
        made = made.adapt(*sums, *shared) or made  # The step may read what it sets.
    for per in {each.per for each in rule.margins}:
        margins = states(per)
        _check(getattr(made, f"update_{per}"), [chunk(), *margins], margins)

    every = states()
    written = [
        x for x, k in zip(every, (k for k in table.states if table[k].read), strict=True) if k not in table.margins
    ]
    inputs = [chunk() for _ in range(1 + rule.reads_weights)]
    mean = [chunk() for each in rule.margins if each.with_mean]
    if rule.prepares_on_host:
        _check(made.apply, [*inputs, *every, *mean], written, out=chunk(), spare=chunk())
    else:
        _check(made, [*inputs, *every, *mean], written)
    if rule.follows_weights:
        _check(made.follow, [chunk(), *every], written)


def _check(method: Callable[..., Any], arguments: list[Any], states: Sequence[Any], **named: Any) -> None:
    """Raise if it assigns to the name of one of the states among its arguments, and does not write that array."""
    if not callable(method) or not (assigned := _assigned_names(method)):
        return
    bound = inspect.signature(method).bind(*arguments, **named).arguments
    suspects = {
        name: value.copy()
        for name, value in bound.items()
        if name in assigned and value is not None and any(value is state for state in states)
    }
    if suspects:
        method(*arguments, **named)
    for name, before in suspects.items():
        if np.array_equal(bound[name], before):
            raise TypeError(
                f"formula: expected it to update its state in place, as in `{name}[...] = ` or `{name} += `; found "
                f"`{name} = `, which leaves the state as it was. A value that is not to be kept needs another name"
            )


def _assigned_names(method: Any) -> set[str]:
    """Those on the left of a plain `=`."""
    called = "__init__" if isinstance(method, type) else "__call__"
    function = method if inspect.isroutine(method) else getattr(method, called)
    if not hasattr(function, "__code__"):
        return set()
    names: set[str] = set()
    for before, each in pairwise(dis.get_instructions(function)):
        in_place = before.opname == "BINARY_OP" and before.argrepr.endswith("=")
        if each.opname.startswith(("STORE_FAST", "STORE_DEREF")) and not in_place:
            # From Python 3.13 on, one instruction may store two names, or store one and load another.
            both = each.argval if isinstance(each.argval, tuple) else (each.argval,)
            names.update(both[: each.opname.count("STORE")])
    return names
