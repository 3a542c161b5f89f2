"""Changes to an optimizer on arrays between its steps: other weights, and fresh state."""

from __future__ import annotations

from typing import Any

from ..arrays.descriptors import Array, Layout, describe
from ..backends.base import USED
from ..options.naming import key_hint
from ..options.table import Key
from ..plan.checks import check_array, check_match, check_param
from ..rule import AVERAGE, REMAINDER
from .carrying import Carrier, checked_rows
from .engine import Engine

#: A note on an error that has interrupted the carrying of state.
STATE_LOST = "The parameter was not replaced, and its state starts afresh."


def position_of(engine: Engine, key: Key) -> int:
    if key not in (positions := engine.params.positions):
        raise ValueError(f"key: expected a parameter's, found {key!r}{key_hint(key, positions)}")
    return positions[key]


def replace(engine: Engine, key: Key, new: Array, rows: Any, grad: Any) -> None:
    params, store, backend, at = engine.params, engine.state, engine.backend, position_of(engine, key)
    params.edits.check()
    if engine.bound is None and grad is not None:
        raise ValueError("grad: expected None, since the optimizer was made without grads=")
    with store.lock, backend.active():
        engine.prepare_to_change("replace")
        old, label = params.arrays.layouts[at], [f"the new parameter {key!r}"].__getitem__
        (weights,), (layout,), (address,), _ = describe([new], label, lambda _: True)
        if layout is None or old is None:
            raise TypeError(f"{label(0)}: expected a NumPy or CuPy array, found None")
        check_array(layout, backend.device, True, label, 0)
        check_match(layout, (layout[0], *old[1:]), label, 0)
        check_param(engine.rule, layout[0], layout[2].kind == "c", label(0))
        rows = None if rows is None else checked_rows(rows, old[0], weights, sources=True)
        bound = engine.bound and [grad if n == at and grad is not None else x for n, x in enumerate(engine.bound)]
        with params.replacing(at, new, weights, layout, address):
            engine.check_replacement(at, bound)
            fresh = rows is None and layout[0] != old[0]
            _carry(engine, at, weights, layout, rows, fresh, keeps_remainder=layout[2] == old[2])
        engine.bound = bound
        if fresh and store.counts is not None and at < len(store.counts):
            store.counts[at, USED] = 0
            store.unstarted.update([at] * (at in store.arrays[AVERAGE.name]))


def _carry(
    engine: Engine, at: int, weights: Array, layout: Layout, rows: Array | None, fresh: bool, keeps_remainder: bool
) -> None:
    params, store = engine.params, engine.state
    engine.restart(params)  # Its programs would keep the old arrays alive.
    kept = {name: arrays.pop(at) for name, arrays in store.arrays.items() if at in arrays}
    made = 0

    def allocate(name: str, layout: Layout) -> Array:
        nonlocal made
        array = store.allocate(name, {at: layout}, 0, params.arrays)[at]
        made += 1
        return array

    try:
        Carrier(store.backend, params.group_at(at).settings, weights, layout, kept).carry(rows, fresh, allocate)
        if not keeps_remainder and REMAINDER in kept:
            kept[REMAINDER].fill(0)
    except BaseException as error:
        if made:
            kept.clear()
            store.grow_counts()[at] = 0
            error.add_note(STATE_LOST)
        raise
    finally:
        for name, array in kept.items():
            store.arrays[name][at] = array
        store.reset = {(name, n) for name, n in store.reset if n in store.arrays[name]}
        store.unstarted &= store.arrays[AVERAGE.name].keys()


def reset(engine: Engine, key: Key | None, rows: Any) -> None:
    params, store = engine.params, engine.state
    if key is None and rows is not None:
        raise ValueError("key: expected the parameter that the rows belong to, found None")
    positions = range(len(params.keys)) if key is None else [position_of(engine, key)]
    with store.lock, store.backend.active():
        engine.prepare_to_change("reset")
        for at in positions:
            weights, layout, settings = (
                params.arrays.owners[at],
                params.arrays.layouts[at],
                params.group_at(at).settings,
            )
            assert layout is not None
            kept = {name: arrays[at] for name, arrays in store.arrays.items() if at in arrays}
            if rows is not None:
                Carrier(store.backend, settings, weights, layout, kept).restart(
                    checked_rows(rows, layout[0], weights, sources=False)
                )
                return
            for name in kept:
                store.start_again(name, at, settings, weights)
            store.unstarted.update([at] * (AVERAGE.name in kept))
        if store.counts is not None and positions:
            store.counts[positions[0] : positions[-1] + 1] = 0
        if key is None and store.global_state is not None:
            store.start_global_state(params.groups[0].options)
