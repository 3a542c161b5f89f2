"""What an optimizer keeps from step to step, and the mappings through which callers reach them."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ..arrays.descriptors import Array, Descriptors, Layout, c_order, computed, describe, describe_one, is_float, named
from ..backends.base import (
    AVERAGE_USED,
    MOVED,
    RULE_STATE_USED,
    STEPS,
    USED,
    Backend,
    Bookkeeping,
    Combine,
    in_every_part,
)
from ..formats import Compensated, decoded, encoded, stored_as
from ..options.checks import check_count, check_scale
from ..options.table import Key, Schedule
from ..plan.checks import check_array, check_match
from ..plan.operands import operands_of
from ..plan.settings import Settings
from ..rule import AVERAGE, REMAINDER, Options, Rule
from ..scaler import LossScaler
from .storage import first_values, kept_layouts, matching_address, needed_names


class StateStore(Mapping[Key, "ParamState"]):
    """`opt.state`: each parameter's state by its key. Memory is taken at the first gradient."""

    exposed = True  #: whether the caller holds the arrays of weights and state, and so could reshape them

    def __init__(self, rule: Rule, backend: Backend, grad_scale: Any, earlier: StateStore | None = None) -> None:
        """`earlier` is that of the same optimizer while it was empty, and its device unknown."""
        self.rule, self.operands, self.backend, self.lock = rule, operands_of(rule), backend, threading.RLock()
        self.positions: Mapping[Key, int] = {}
        #: For each name of state, the arrays by their parameter's position.
        self.arrays: dict[str, dict[int, Array]] = {name: {} for name in self.operands.kept}
        #: The arrays that a loaded checkpoint lacked. Like new ones, they get their first values at their first use.
        self.reset: set[tuple[str, int]] = set()
        #: By position: a mask of the rows that were started afresh, and that no step could move since.
        self.fresh_rows: dict[int, Array] = {}
        #: The positions whose count is known to say MOVED, which spares reading it.
        self.moved: set[int] = set()
        self.counts: Array | None = None
        #: A float64 for each of the rule's states that all parameters share. It is made at the first gradient.
        self.global_state: Array | None = None
        self.calls: int = earlier.calls if earlier is not None else 0  #: of `step`, which schedules go by
        self.scaler = grad_scale if isinstance(grad_scale, LossScaler) else None
        self.scaling = self.scaler._copy_to(backend, again=earlier is not None) if self.scaler else None
        self.scale_schedule: Schedule | None = grad_scale if callable(grad_scale) else None
        given = self.scaling.scale if self.scaling else None if self.scale_schedule else grad_scale
        self.grad_scale = 1.0 if given is None else check_scale(given, backend.device)
        #: A weak reference to the engine, which can make a parameter's state before its first gradient.
        self.engine: Callable[[], Any] = lambda: None
        # What the layers for torch and MPI may set before the first step.
        self.found_inf: Array | None = None
        self.count_places: Array | None = None
        self.combine: Combine | None = None
        self.first_indices: dict[int, int] = {}  #: by position: where a shard begins in its parameter
        #: Called in a step when all is checked and nothing is written, so that other optimizers can do their checks.
        #: It gets the gradients, and whether each is zeroed if any is.
        self.before_writing: Callable[[Descriptors, Sequence[bool] | None], None] | None = None

    def __getitem__(self, key: Key) -> ParamState:
        return ParamState(self, key, self.positions[key])

    def __iter__(self) -> Iterator[Key]:
        return iter(self.positions)

    def __len__(self) -> int:
        return len(self.positions)

    def __repr__(self) -> str:
        return f"<state of {len(self)} parameters>"

    def provide(self, params: Descriptors, stepped: Mapping[int, Settings]) -> Descriptors:
        """Make what these parameters lack. Return the state that they use, as a plan's operands."""
        users, names = self.make(params, stepped), [*self.arrays]
        while self.operands.kept[names[-1]].role == "companion" and not users[names[-1]]:
            names.pop()
        used: list[Array] = []
        for name in names:
            arrays, own = self.arrays[name], users[name]
            used += [arrays[at] if at in own else None for at in range(len(self))] if own else [None] * len(self)
        return describe(used, lambda _: "state", lambda _: True)

    def make(self, params: Descriptors, stepped: Mapping[int, Settings]) -> dict[str, set[int]]:
        """Return for each name of state the positions that use it."""
        alike: defaultdict[tuple[Settings, Layout | None], list[int]] = defaultdict(list)
        for at, settings in stepped.items():
            alike[settings, params.layouts[at]].append(at)
        users: dict[str, set[int]] = {name: set() for name in self.arrays}
        lacking: defaultdict[tuple[str, float], dict[int, Layout]] = defaultdict(dict)  # by name and first value
        for (settings, param), positions in alike.items():
            needed, starts = needed_names(self.rule, settings.switches.states), first_values(settings)
            for name, layout in kept_layouts(settings, param).items():
                if name in needed:
                    users[name].update(positions)
                    if new := [at for at in positions if at not in self.arrays[name]]:
                        lacking[name, starts[name]].update(dict.fromkeys(new, layout))
        # What is made joins only at the end, so a lack of memory cannot part int8 state from its scales.
        made = [(name, self.allocate(name, layouts, start, params)) for (name, start), layouts in lacking.items()]
        for arrays in [arrays for name, arrays in made if name in self.rule.copies]:
            for at, array in arrays.items():  # Steps take them again, but may be skipped.
                self.backend.copy(array, params.owners[at])
        for name, arrays in made:
            self.arrays[name] |= arrays
        for name, at in [(name, at) for name, at in self.reset if at in users[name]]:
            self.start_again(name, at, stepped[at], params.owners[at])
            self.reset.remove((name, at))
        return users

    def allocate(self, name: str, layouts: Mapping[int, Layout], value: float, params: Descriptors) -> dict[int, Array]:
        """New arrays of some state by position, which are not yet among `arrays`."""
        places = sorted(layouts)
        beside = (matching_address(layouts[at], params.addresses[at], params.layouts[at]) for at in places)
        return dict(zip(places, self.backend.allocate([layouts[at] for at in places], value, beside), strict=True))

    def start_again(self, name: str, at: int, settings: Settings, weights: Array) -> None:
        array = self.arrays[name][at]
        if name in self.rule.copies:
            self.backend.copy(array, weights)
        else:
            array.fill(in_every_part(first_values(settings)[name], array.dtype))

    def start_global_state(self, first_group: Options, values: Mapping[str, float] = {}) -> None:
        """What `values` lacks takes its first value. The array stays in its place, for a graph that reads it."""
        if states := self.rule.global_states:
            if self.global_state is None:
                self.global_state = self.backend.new((len(states),), "float64")
            numbers = [values.get(each.name, each.first_value(first_group)) for each in states]
            self.backend.upload(self.global_state, np.array(numbers))

    def global_views(self) -> dict[str, Array]:
        """By name, as 0-d arrays."""
        if self.global_state is None:
            return {}
        return {each.name: self.global_state[n, ...] for n, each in enumerate(self.rule.global_states)}

    @staticmethod
    def convert(array: Array) -> Any:
        """For a rule's transform, which works with the library that the caller uses."""
        return array

    def unmoved(self, positions: Iterable[int]) -> list[int]:
        """Those with copies of their weights that no step could move yet. Synchronizes if one is in doubt."""
        doubted = [at for at in positions if at not in self.moved and self._copies(at)]
        used = self.backend.download(self.grow_counts())[:, USED] if doubted else []
        self.moved.update(at for at in doubted if used[at] & MOVED)
        return [at for at in doubted if at not in self.moved]

    def take_copies(self, at: int, weights: Array, rows: Array = ...) -> None:
        """The state that starts as the weights does so anew, since they may have been edited."""
        for array in self._copies(at):
            array[rows] = self.backend.aligned(weights)[rows]

    def _copies(self, at: int) -> list[Array]:
        return [self.arrays[name][at] for name in self.rule.copies if at in self.arrays[name]]

    def companion(self, name: str | None, at: int) -> Array | None:
        """The second array of some state, or with None of the weights, if its format has one."""
        return self.arrays.get(self.operands.companion_of(name) or "", {}).get(at)

    def full_precision(self, at: int, weights: Array, name: str | None, with_remainder: bool = True) -> Array:
        """A copy of the weights, or of some state, as a step would read it."""
        backend, stored = self.backend, self.arrays[name][at] if name else weights
        beside = self.companion(name, at) if name or with_remainder else None
        coded = beside is not None or not is_float(stored.dtype)
        with backend.active():
            backend.wait()  # on both sides, since steps may run on other streams
            dtype = named("float32") if coded else computed(stored.dtype)
            (result,) = backend.allocate([c_order(stored.shape, dtype, backend.device)], 0)
            backend.copy(result, stored)
            if coded:
                format = stored_as(stored.dtype.name) if name else Compensated()
                narrow = backend.download(result).astype(stored.dtype)
                backend.upload(result, decoded(format, narrow, None if beside is None else backend.download(beside)))
            backend.wait()
        return result

    def grow_counts(self) -> Array:
        """The counts, with a row for every parameter. A program that held the old ones is stale."""
        if self.counts is None or len(self.counts) < len(self):
            counts = self.backend.new((len(self), 2), "int64")
            if self.counts is not None:
                counts[: len(self.counts)] = self.counts
            self.counts = counts
        return self.counts

    @cached_property
    def outcome(self) -> tuple[Array, Array]:
        """The last step's gradient norm, and whether it was skipped."""
        with self.backend.active():
            return self.backend.new((), "float64"), self.backend.new((), "bool")

    def copy_of(self, number: Array) -> Array:
        """Copy a 0-d array that later steps overwrite, without a wait. A graph being captured reads it in place."""
        if self.backend.capturing():
            return number
        with self.lock, self.backend.active():
            return number.copy()

    def clear_outcome(self) -> None:
        for array in vars(self).get("outcome", ()):  # which starts as zeros
            array.fill(0)

    def bookkeeping(self, measured: bool, skip_nonfinite: bool) -> Bookkeeping:
        grad_norm, skipped = self.outcome if measured else (None, None)
        return Bookkeeping(
            self.grow_counts(),
            skip_nonfinite,
            grad_norm,
            skipped,
            self.scaling,
            self.found_inf,
            self.combine,
            self.count_places,
            self.global_state,
            self.convert,
        )


def when_made(name: object) -> str:
    """Why a parameter may lack some state."""
    needs = ", and only with ema_decay" if name == AVERAGE.name else ""
    return f"state is made at a parameter's first gradient{needs}"


def used_bit(name: str) -> int:
    """The bit of a parameter's count that says whether a step has written this state."""
    return {AVERAGE.name: AVERAGE_USED, REMAINDER: 0}.get(name, RULE_STATE_USED)


class ParamState(Mapping[str, Any]):
    """One parameter's live state arrays by name, and its count under "step". State that all share comes as a copy.

    Assigning a count or an array writes its value through; before the first gradient, that makes the state.
    """

    def __init__(self, store: StateStore, key: Key, position: int) -> None:
        self._store, self._key, self._at = store, key, position

    def __getitem__(self, name: str) -> Any:
        store = self._store
        if name != "step":
            if name not in self:
                raise KeyError(f"parameter {self._key!r} has no {name!r}: {when_made(name)}")
            return self._live(name) if name in store.arrays else store.copy_of(self._live(name))
        if store.counts is None or self._at >= len(store.counts):
            return 0
        with store.backend.active():
            store.backend.wait()
            return int(store.counts[self._at, STEPS])

    def __setitem__(self, name: str, value: Any) -> None:
        backend, label = self._store.backend, f"state[{self._key!r}][{name!r}]"
        if name == "step":
            count = check_count(label, value, 0)
            with backend.active():
                backend.wait()  # on both sides, since steps may run on other streams
                self._store.grow_counts()[self._at, STEPS] = count
                backend.wait()
            return
        engine = self._store.engine()
        due = engine.state_layouts(self._at) if engine and name not in self else {}
        if name not in self and name not in due:
            raise ValueError(
                f"{label}: expected one of {list(dict.fromkeys([*self, *due]))}; the options call for no other"
            )
        (given,), (layout,), *_ = describe(
            [value], lambda _: label, lambda _: False, engine.params.arrays.owners[:1] if engine else ()
        )
        if layout is None:
            raise TypeError(f"{label}: expected an array, found None")
        lead = describe_one(self[name], label)[1] if name in self else due[name]
        coded = layout[2] != lead[2] and not is_float(lead[2])
        if coded and self._store.operands.kept[name].role == "companion":
            raise TypeError(f"{label}: expected dtype {lead[2]}, found {layout[2]}")
        as_stored = layout._replace(dtype=named("float32")) if layout[2] == lead[2] else layout
        check_array(as_stored, backend.device, False, lambda _: label, 0)
        check_match(layout, lead, lambda _: label, 0)
        with backend.active():
            if name not in self:
                engine.make_state(self._at)
            if is_copy := name in self._store.rule.copies:
                self._store.fresh_rows.pop(self._at, None)
            live = self._live(name)
            if not coded:
                backend.copy(live, given)
            else:
                (wide,) = backend.allocate([c_order(live.shape, named("float32"), backend.device)], 0)
                backend.copy(wide, given)
                codes, scales = encoded(stored_as(lead[2].name), backend.download(wide), lead[2])
                backend.upload(live, codes)
                if scales is not None:
                    backend.upload(self._store.companion(name, self._at), scales)
            # Otherwise a first step, after skipped ones, would overwrite it.
            self._store.grow_counts()[self._at, USED] |= used_bit(name) | MOVED * is_copy
        self._store.reset -= {(each, self._at) for each in self if used_bit(each) == used_bit(name)}

    def _live(self, name: str) -> Array:
        store = self._store
        return store.arrays[name][self._at] if name in store.arrays else store.global_views()[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names()

    def __iter__(self) -> Iterator[str]:
        return iter(self._names())

    def __len__(self) -> int:
        return len(self._names())

    def __repr__(self) -> str:
        return repr(dict(self))

    def _names(self) -> Sequence[str]:
        own = [name for name, arrays in self._store.arrays.items() if self._at in arrays]
        return ["step", *own, *(self._store.global_views() if own else ())]
