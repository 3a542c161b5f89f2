"""Changes to an optimizer on arrays between its steps: other weights, and fresh state."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..arrays.descriptors import Array, copy_beside, describe
from ..backends.base import USED
from ..options.checks import key_hint
from ..options.table import Key
from ..plan.checks import check_array, check_match, check_param
from ..rule import REMAINDER
from ..signals import Uninterrupted
from .by_key import PARTS, parts_of
from .carrying import Carrier, checked_rows
from .engine import Engine
from .groups import Group
from .state import StateStore
from .storage import magnitude


def position_of(engine: Engine, key: Key) -> int:
    if key not in (positions := engine.params.positions):
        raise ValueError(f"key: expected a parameter's, found {key!r}{key_hint(key, positions)}")
    return positions[key]


def replace(engine: Engine, key: Key, new: Array, rows: Any, grad: Any) -> None:
    params, store, backend, at = engine.params, engine.state, engine.backend, position_of(engine, key)
    params.edits.check()
    if engine.bound is None and grad is not None:
        raise ValueError("grad: expected None, since the optimizer was made without grads=")
    with store.lock, backend.active(), Uninterrupted():
        engine.prepare_to_change("replace")
        old, label = params.arrays.layouts[at], [f"the new parameter {key!r}"].__getitem__
        (weights,), (layout,), (address,), _ = describe([new], label, lambda _: True)
        if layout is None or old is None:
            raise TypeError(f"{label(0)}: expected a NumPy or CuPy array, found None")
        check_array(layout, backend.device, True, label, 0)
        check_match(layout, old._replace(shape=layout.shape), label, 0)
        check_param(engine.rule, layout[0], layout[2].kind == "c", label(0))
        rows = None if rows is None else checked_rows(rows, old[0], weights, sources=True)
        bound = engine.bound and [grad if n == at and grad is not None else x for n, x in enumerate(engine.bound)]
        fresh, group = rows is None and layout[0] != old[0], params.group_at(at)
        options = {} if rows is None else _options_for_rows(group, key, rows, weights.ndim, old[0][0])
        kept, before = _kept(store, at), _magnitudes(engine)
        with params.replacing(at, new, weights, layout, address):
            engine.check_replacement(at, bound)
            Carrier(backend, group.settings, weights, layout, kept).carry(
                rows, fresh, lambda name, layout: store.allocate(name, {at: layout}, 0, params.arrays)[at]
            )
            fresh_rows = fresh_after(store.fresh_rows.get(at), rows, fresh)

        # Nothing has changed so far, and nothing takes memory from here on.
        engine.bound = bound
        engine.restart(params)
        group.view.update(options)
        for name, arrays in store.arrays.items():
            arrays.pop(at, None)
            arrays.update({at: kept[name]} if name in kept else {})
        if REMAINDER in kept and layout[2] != old[2]:
            kept[REMAINDER].fill(0)
        if fresh and store.counts is not None and at < len(store.counts):
            store.counts[at, USED] = 0
        store.reset = {(name, n) for name, n in store.reset if n in store.arrays[name]}
        _note_fresh_rows(engine, at, fresh_rows)
        _keep_proportions(engine, before)


def _options_for_rows(group: Group, key: Key, rows: Array, ndim: int, height: int) -> dict[str, Any]:
    """A group's `lr_mult` and `bounds`, where their arrays for this parameter have to follow its rows."""
    found = {}
    for name, operands in PARTS.items():
        parts = list(parts_of(name, group.view[name]))
        for side, operand in enumerate(operands):
            _, array = group.own.arrays.get((operand, key), (None, None))
            if array is None or array.ndim < ndim or len(array) == 1:
                continue
            if len(array) == height and not (rows < 0).any():
                by_key = parts[side] if isinstance(parts[side], Mapping) else dict.fromkeys(group.keys, parts[side])
                parts[side] = {**by_key, key: array[rows]}
                found[name] = tuple(parts) if name == "bounds" else parts[0]
            elif len(array) == len(rows):  # Any other is refused by the next step, unless the caller replaces it.
                raise ValueError(
                    f"{name}: its array for parameter {key!r} has no values for the new rows. Take it out of the "
                    "option before replace, and assign the new one afterwards"
                )
    return found


def fresh_after(earlier: Array | None, rows: Array | None, fresh: bool) -> Array | None:
    """The mask in `StateStore.fresh_rows`, after these rows were taken."""
    if rows is None:
        return None if fresh else earlier
    return rows < 0 if earlier is None or not len(earlier) else (rows < 0) | earlier[rows]


def reset(engine: Engine, key: Key | None, rows: Any) -> None:
    params, store = engine.params, engine.state
    if key is None and rows is not None:
        raise ValueError("key: expected the parameter that the rows belong to, found None")
    positions = range(len(params.keys)) if key is None else [position_of(engine, key)]
    with store.lock, store.backend.active(), Uninterrupted():
        engine.prepare_to_change("reset")
        before = _magnitudes(engine)
        for at in positions:
            if rows is None:
                _reset_all_rows(engine, at)
            else:
                _reset_rows(engine, at, rows)
        if rows is None and store.counts is not None and positions:
            store.counts[positions[0] : positions[-1] + 1] = 0
        _keep_proportions(engine, before)
        if key is None and store.global_state is not None:
            store.start_global_state(params.groups[0].options)


def _reset_all_rows(engine: Engine, at: int) -> None:
    params, store = engine.params, engine.state
    for name in _kept(store, at):
        store.start_again(name, at, params.group_at(at).settings, params.arrays.owners[at])
    _note_fresh_rows(engine, at, None)


def _reset_rows(engine: Engine, at: int, rows: Any) -> None:
    params, store = engine.params, engine.state
    weights, layout = params.arrays.owners[at], params.arrays.layouts[at]
    assert layout is not None
    rows = checked_rows(rows, layout[0], weights, sources=False)
    Carrier(store.backend, params.group_at(at).settings, weights, layout, _kept(store, at)).restart(rows)
    mask = store.fresh_rows[at] if at in store.fresh_rows else copy_beside(weights, np.zeros(len(weights), bool))
    mask[rows] = True
    _note_fresh_rows(engine, at, mask)


def _kept(store: StateStore, at: int) -> dict[str, Array]:
    return {name: arrays[at] for name, arrays in store.arrays.items() if at in arrays}


def _note_fresh_rows(engine: Engine, at: int, mask: Array | None) -> None:
    """Not under a CUDA graph, whose replays move them unseen."""
    store = engine.state
    store.fresh_rows.pop(at, None)
    store.moved.discard(at)
    if mask is not None and not engine.params.edits.locked and not engine.rule.copies.isdisjoint(_kept(store, at)):
        store.fresh_rows[at] = mask


def _magnitudes(engine: Engine) -> dict[str, float]:
    """For each of the optimizer's numbers that is proportional to some state: Σ|x| of that state."""
    store, weights, found = engine.state, engine.params.arrays.owners, {}
    for each in engine.rule.global_states:
        if name := each.proportional_to:
            found[each.name] = sum(magnitude(store.full_precision(at, weights[at], name)) for at in store.arrays[name])
    return found


def _keep_proportions(engine: Engine, before: Mapping[str, float]) -> None:
    for name, after in _magnitudes(engine).items():
        if before[name]:
            engine.state.global_views()[name][...] *= after / before[name]
