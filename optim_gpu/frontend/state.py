"""An array optimizer's state between steps: `opt.state`, and the calls that edit it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from ..arrays.descriptors import Array, describe, describe_one
from ..arrays.dtypes import is_float, named
from ..arrays.layouts import Layout
from ..backends.base import AVERAGE_USED, MOVED, RULE_STATE_USED, STEPS, USED
from ..engine import Engine
from ..engine.editing import (
    averaged,
    check_replacement,
    checked_rows,
    keep_average,
    keeping_proportions,
    magnitude,
    replaced,
    restart_rows,
)
from ..engine.entry import Entry, kept_layouts, needed_names, reformatted, when_made
from ..engine.per_parameter import varying
from ..engine.state import used_bit
from ..errors import AveragedError
from ..options import Key
from ..options.checks import check_count
from ..plan.checks import check_array, check_match
from ..plan.operands import operands_of
from ..rule.parts import SCALES, Options
from ..signals import Uninterrupted

if TYPE_CHECKING:
    from . import Controller


class States(Mapping[Key, "ParamState"]):
    """`opt.state`: each parameter's state by its key."""

    def __init__(self, controller: Controller) -> None:
        self._controller = controller

    def __getitem__(self, key: Key) -> ParamState:
        return ParamState(self._controller, self._controller.groups.params.positions[key])

    def __iter__(self) -> Iterator[Key]:
        return iter(self._controller.groups.params.keys)

    def __len__(self) -> int:
        return len(self._controller.groups.params.keys)

    def __repr__(self) -> str:
        return f"<state of {len(self)} parameters>"


class ParamState(Mapping[str, Any]):
    """One parameter's live state arrays by name, and its count under "step". State that all share comes as a copy.

    Assigning a count or an array writes its value through; before the first gradient, that makes the state.
    """

    def __init__(self, controller: Controller, position: int) -> None:
        self._controller, self._store, self._at = controller, controller.engine.state, position
        self._key = controller.groups.params.keys[position]

    def __getitem__(self, name: str) -> Any:
        store = self._store
        if name in (own := store.entries[self._at].state):
            return own[name]
        if name != "step":
            if name not in self:
                raise KeyError(f"parameter {self._key!r} has no {name!r}: {when_made(name)}")
            return copy_of(self._controller, store.global_views()[name])
        if store.counts is None or self._at >= len(store.counts):
            return 0
        with store.backend.active():
            store.backend.wait()
            return int(store.counts[self._at, STEPS])

    def __setitem__(self, name: str, value: Any) -> None:
        store, backend, at, label = self._store, self._store.backend, self._at, f"state[{self._key!r}][{name!r}]"
        if name == "step":
            count = check_count(label, value, 0)
            with backend.active():
                backend.wait()  # on both sides, since steps may run on other streams
                store.grow_counts()[at, STEPS] = count
                backend.wait()
            return
        given, is_coded = self._checked(name, value, label)
        with backend.active():
            if name not in self:
                _prepare_to_edit(self._controller, "state")
                self._controller.engine.drop_cache()
                store.make(self._controller.groups.params, [at])
            if is_copy := name in store.rule.copies:
                store.fresh_rows.pop(at, None)
            entry = store.entries[at]
            live = entry.state[name] if name in entry.state else store.global_views()[name]
            if is_coded:
                values = backend.download(store.memory.converted(given, named("float32")))
                for each, array in zip((name, name + SCALES), reformatted(values, None, live.dtype), strict=True):
                    backend.upload(entry.state[each], array)
            else:
                backend.copy(live, given)
            # Otherwise a first step, after skipped ones, would overwrite it.
            store.grow_counts()[at, USED] |= used_bit(name) | (MOVED if is_copy else 0)
        store.unloaded -= {(each, at) for each in self if used_bit(each) == used_bit(name)}

    def _checked(self, name: str, value: Any, label: str) -> tuple[Array, bool]:
        """Check an array that is assigned. Return it, and whether it has to be encoded as int8."""
        expected = describe_one(self[name], label)[1] if name in self else self._layout_due(name, label)
        beside = self._controller.groups.params.arrays.owners[:1]
        (given,), (layout,), *_ = describe([value], lambda _: label, lambda _: False, beside)
        if layout is None:
            raise TypeError(f"{label}: expected an array, found None")
        is_coded = layout.dtype != expected.dtype and not is_float(expected.dtype)
        if is_coded and operands_of(self._store.rule).kept[name].role == "companion":
            raise TypeError(f"{label}: expected dtype {expected.dtype}, found {layout.dtype}")
        as_floats = layout._replace(dtype=named("float32")) if layout.dtype == expected.dtype else layout
        check_array(as_floats, self._store.backend.device, False, lambda _: label, 0)
        check_match(layout, expected, lambda _: label, 0)
        return given, is_coded

    def _layout_due(self, name: str, label: str) -> Layout:
        """The layout of state that the parameter's next step would make."""
        self._controller.take_edits()
        params = self._controller.groups.params
        settings = params.group_at(self._at).settings
        needed = needed_names(settings.rule, settings.switches.states)
        due = {
            x: layout for x, layout in kept_layouts(settings, params.arrays.layouts[self._at]).items() if x in needed
        }
        if name not in due:
            known = list(dict.fromkeys([*self, *due]))
            raise ValueError(f"{label}: expected one of {known}; the options call for no other")
        return due[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names()

    def __iter__(self) -> Iterator[str]:
        return iter(self._names())

    def __len__(self) -> int:
        return len(self._names())

    def __repr__(self) -> str:
        return repr(dict(self))

    def _names(self) -> Sequence[str]:
        own = self._store.entries[self._at].names
        return ["step", *own, *(self._store.global_views() if own else ())]


def copy_of(controller: Controller, number: Array) -> Array:
    """Copy a 0-d array that later steps overwrite, without a wait. A graph being captured reads it in place."""
    backend = controller.engine.backend
    if backend.capturing():
        return number
    with controller.lock, backend.active():
        return number.copy()


def _prepare_to_edit(controller: Controller, call: str) -> None:
    """Apply pending edits to the options, and raise if the weights are swapped for their average."""
    if controller.averaging:
        raise AveragedError.of(call)
    controller.take_edits()
    controller.engine.recheck_host_arrays()


@contextmanager
def _editing(controller: Controller, call: str, add_up: Callable[[float], float] | None = float) -> Iterator[None]:
    """A block that drops some state. `add_up` adds other ranks' shares to a sum, or is None if all state is dropped."""
    store = controller.engine.state

    def total(name: str) -> float:
        sizes = (magnitude(each.full_precision(name)) for each in store.entries if name in each.state)
        return add_up(sum(sizes)) if add_up else 0

    def scale(name: str, factor: float) -> None:
        store.global_views()[name][...] *= factor

    with controller.lock, store.backend.active(), Uninterrupted():
        _prepare_to_edit(controller, call)
        with keeping_proportions(store.rule, total, scale):
            yield


def replace_parameter(controller: Controller, key: Key, new: Array, rows: Any, grad: Any) -> None:
    """Do the work of `Optimizer.replace`."""
    groups, engine, store = controller.groups, controller.engine, controller.engine.state
    at, label = groups.params.position_of(key), f"the new parameter {key!r}"
    groups.edits.check()
    if engine.bound is None and grad is not None:
        raise ValueError("grad: expected None, since the optimizer was made without grads=")
    with _editing(controller, "replace"):
        (weights,), (layout,), (address,), _ = describe([new], [label].__getitem__, lambda _: True)
        if layout is None:
            raise TypeError(f"{label}: expected a NumPy or CuPy array, found None")
        group, old, options = groups[groups.params.group_of[at]], store.entries[at].layout, dict[str, Any]()
        check_array(layout, store.backend.device, True, [label].__getitem__, 0)
        check_replacement(controller.groups.params.group_at(at).settings, old, layout, label)
        if rows is not None:
            rows = checked_rows(rows, old.shape, weights, sources=True)
            for each in varying(group.view):
                options |= each.after_rows([key], group.checked.keys, old.shape, rows, lambda x: describe_one(x, "")[0])
        bound = engine.bound and [grad if n == at and grad is not None else x for n, x in enumerate(engine.bound)]
        with groups.replacing(at, new, weights, layout, address):
            engine.check_replaced(at, bound)
            entry, fresh = replaced(store.entries[at], group.checked.settings, weights, rows, store.fresh_rows.get(at))

        # Nothing has changed so far, and nothing takes memory from here on.
        engine.bound, store.entries[at] = bound, entry
        engine.drop_cache()
        group.view.update(options)
        if rows is None and layout.shape != old.shape and store.counts is not None and at < len(store.counts):
            store.counts[at, USED] = 0
        store.unloaded = {(name, n) for name, n in store.unloaded if name in store.entries[n].state}
        _note_fresh_rows(engine, at, fresh)


def reset_state(controller: Controller, key: Key | None, rows: Any, add_up: Callable[[float], float] = float) -> None:
    """Do the work of `Optimizer.reset`."""
    engine, store, params = controller.engine, controller.engine.state, controller.groups.params
    if key is None and rows is not None:
        raise ValueError("key: expected the parameter that the rows belong to, found None")
    positions = range(len(params.keys)) if key is None else [params.position_of(key)]
    with _editing(controller, "reset", None if key is None else add_up):
        for at in positions:
            entry, settings, fresh = store.entries[at], params.group_at(at).settings, None
            if rows is None:
                entry.restart(settings)
            else:
                fresh = restart_rows(entry, settings, rows, store.fresh_rows.get(at))
            _note_fresh_rows(engine, at, fresh)
        if rows is None and store.counts is not None and positions:
            store.counts[positions[0] : positions[-1] + 1] = 0
        if key is None and store.global_state is not None:
            store.start_global_state(params.groups[0].options)


def _note_fresh_rows(engine: Engine, at: int, mask: Array | None) -> None:
    """Remember the rows that were started afresh, except under a CUDA graph, whose replays move them unseen."""
    store = engine.state
    store.fresh_rows.pop(at, None)
    store.moved.discard(at)
    if mask is not None and not engine.captured and store.rule.copies & store.entries[at].state.keys():
        store.fresh_rows[at] = mask


def _with_an_average(controller: Controller, use_ema: bool) -> Iterator[tuple[Entry, Options]]:
    """Yield the parameters whose average a step has begun. That of any other is its weights."""
    store = controller.engine.state
    store.update_fresh_copies()
    used = [] if store.counts is None else store.backend.download(store.counts)[:, USED].tolist()
    for at, bits in enumerate(used):
        options = controller.groups.params.group_at(at).options
        by_ema = use_ema and options.ema_decay is not None
        needed = MOVED | (AVERAGE_USED if by_ema else RULE_STATE_USED)
        if (by_ema or store.rule.average) and bits & needed == needed:
            yield store.entries[at], options


def keep_own_average(controller: Controller, call: str) -> None:
    """Put the rule's own average into the weights for good."""
    with _editing(controller, call):
        controller.engine.backend.wait()  # Steps may run on other streams.
        for entry, options in _with_an_average(controller, use_ema=False):
            keep_average(entry, options)


@contextmanager
def averaged_weights(controller: Controller) -> Iterator[None]:
    """Do the work of `Optimizer.averaged`."""
    store = controller.engine.state

    @contextmanager
    def swapping() -> Iterator[None]:
        with controller.lock, store.backend.active():
            yield

    with swapping():
        _prepare_to_edit(controller, "averaged")
        chosen = list(_with_an_average(controller, use_ema=True))
        controller.averaging = True
    try:
        with averaged(chosen, swapping):
            yield
    finally:
        controller.averaging = False
