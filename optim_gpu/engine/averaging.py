"""Puts the weights' average in their place for a while: that of `ema_decay`, or else the rule's own."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from ..arrays.descriptors import Array, packed_like
from ..backends.base import AVERAGE_USED, MOVED, RULE_STATE_USED, USED
from ..rule import AVERAGE, Rule
from ..signals import Uninterrupted
from .engine import Engine


def check_averaging(rules: Iterable[Rule], any_ema: bool) -> None:
    if not any_ema and not any(rule.average for rule in rules):
        raise ValueError("averaged: expected an optimizer that keeps an average, found one without ema_decay")


def has_ema(engine: Engine) -> bool:
    engine.refresh()
    return any(group.switches.states[-1] for group in engine.params.groups)


@contextmanager
def averaged(engine: Engine) -> Iterator[None]:
    """Parameters without an average stay as they are."""
    params, store, backend = engine.params, engine.state, engine.backend
    with store.lock, backend.active():
        engine.prepare_to_change("averaged")
        engine.settle_copies()
        positions = _with_an_average(engine)
        weights = [params.arrays.owners[at] for at in positions]
        layouts = filter(None, map(params.arrays.layouts.__getitem__, positions))
        copies = backend.allocate([packed_like(layout, layout[2]) for layout in layouts], 0)
        for copy, array in zip(copies, weights, strict=True):
            backend.copy(copy, array)
    try:
        with store.lock, backend.active():
            engine.averaging = True
            for at, array, copy in zip(positions, weights, copies, strict=True):
                backend.copy(array, _average(engine, at, copy))
        yield
    finally:
        with store.lock, backend.active(), Uninterrupted():
            for array, copy in zip(weights, copies, strict=True):
                backend.copy(array, copy)
            engine.averaging = False


def _with_an_average(engine: Engine) -> list[int]:
    """The positions of the parameters whose average a step has begun. That of any other is its weights."""
    params, store = engine.params, engine.state
    used = [] if store.counts is None else store.backend.download(store.counts)[:, USED].tolist()
    found = []
    for at, bits in enumerate(used):
        by_ema = params.group_at(at).switches.states[-1]
        needed = MOVED | (AVERAGE_USED if by_ema else RULE_STATE_USED)
        if (by_ema or engine.rule.average) and bits & needed == needed:
            found.append(at)
    return found


def _average(engine: Engine, at: int, weights: Array) -> Array:
    group, arrays = engine.params.group_at(at), engine.state.arrays
    if group.switches.states[-1] or not engine.rule.average:
        return arrays[AVERAGE.name][at]
    return engine.rule.average(group.options, weights, {name: each[at] for name, each in arrays.items() if at in each})
