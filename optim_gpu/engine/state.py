"""What an engine keeps from step to step: each parameter's entry, the counts, and the last step's outcome."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from ..arrays.descriptors import Array, Descriptors, describe
from ..arrays.layouts import Layout
from ..backends.base import AVERAGE_USED, MOVED, RULE_STATE_USED, STEPS, USED, Bookkeeping, Scaling
from ..errors import errors_naming
from ..options.checks import finite
from ..plan.operands import operands_of
from ..plan.settings import Settings, settle
from ..rule import Rule
from ..rule.parts import AVERAGE, REMAINDER, SCALES, Options, State
from .entry import Entry, Memory, first_values, kept_layouts, needed_names
from .parameters import Group, Parameters


def used_bit(name: str) -> int:
    """The bit of a parameter's count that says whether a step has written this state."""
    return {AVERAGE.name: AVERAGE_USED, REMAINDER: 0}.get(name, RULE_STATE_USED)


def global_number(rule: Rule, state: State, saved: Any) -> float:
    """Check a number that all parameters share. One that starts as an option is valid where that option is."""
    label = f"global_state[{state.name!r}]"
    if saved in ("inf", "-inf", "nan"):  # as a run that has diverged writes them
        return float(saved)
    if not isinstance(state.start, str) or state.start not in rule.all_options:
        return finite(label, saved)
    with errors_naming(f"{label}, which starts as {state.start}"):
        return float(getattr(settle(rule, {state.start: saved}).options, state.start))


class StateStore:
    """The state of all parameters. A parameter's arrays are made at its first gradient."""

    def __init__(self, memory: Memory, entries: Iterable[Entry] = ()) -> None:
        self.memory, self.rule, self.backend, self.entries = memory, memory.rule, memory.backend, list(entries)
        self.counts: Array | None = None
        #: A float64 for each of the rule's states that all parameters share. It is made at the first gradient.
        self.global_state: Array | None = None
        #: By position, for each parameter of the latest plan: the names of the state that was made for that plan.
        self.made: dict[int, list[str]] = {}
        #: The names and positions that a loaded checkpoint lacked. They take their first values at their first use.
        self.unloaded: set[tuple[str, int]] = set()
        #: By position: a mask of the rows that were started afresh, and that no step could move since.
        self.fresh_rows: dict[int, Array] = {}
        #: The positions whose count is known to say MOVED, which spares reading it.
        self.moved: set[int] = set()
        # A front end may set these before the first step.
        self.scaling: Scaling | None = None
        self.found_inf: Array | None = None
        self.count_places: Array | None = None
        self.first_indices: dict[int, int] = {}  #: by position: where a shard begins in its parameter

    def provide(self, params: Parameters, stepped: Iterable[int]) -> Descriptors:
        """Make what the parameters at these positions lack. Return the state that they use, as a plan's operands."""
        users, kept = self.make(params, stepped), operands_of(self.rule).kept
        names = [*kept]
        while kept[names[-1]].role == "companion" and not users[names[-1]]:
            names.pop()
        used: list[Array] = [None] * (len(names) * len(self.entries))
        for row, name in enumerate(names):
            for at in users[name]:
                used[row * len(self.entries) + at] = self.memory.view(name, self.entries[at].state[name])
        return describe(used, lambda _: "state", lambda _: True)

    def make(self, params: Parameters, positions: Iterable[int]) -> dict[str, set[int]]:
        """Make the state that these parameters lack. Return for each name of state the positions that use it."""
        alike: defaultdict[tuple[Settings, Layout | None], list[int]] = defaultdict(list)
        for at in positions:
            settings = self.memory.settings_for(self.entries[at].weights, params.group_at(at).settings)
            alike[settings, params.arrays.layouts[at]].append(at)
        users: dict[str, set[int]] = {name: set() for name in self.memory.names}
        lacking: defaultdict[tuple[str, float], dict[int, Layout]] = defaultdict(dict)  # by name and first value
        for (settings, param), members in alike.items():
            needed, starts = needed_names(self.rule, settings.switches.states), first_values(settings)
            for name, layout in kept_layouts(settings, param).items():
                if name in needed:
                    users[name].update(members)
                    if new := [at for at in members if name not in self.entries[at].state]:
                        lacking[name, starts[name]].update(dict.fromkeys(new, layout))
        made: dict[int, dict[str, Any]] = {at: {} for members in alike.values() for at in members}
        for (name, start), layouts in sorted(lacking.items(), key=lambda item: [*users].index(item[0][0])):
            for at, array in self.allocate(name, layouts, start).items():
                made[at][name] = array
                if name in self.rule.copies:  # Steps take it again, but may be skipped.
                    self.memory.copy(array, self.entries[at].weights)
        # The arrays join only now, so that a lack of memory cannot part int8 state from its scales.
        self.made = {at: [*arrays] for at, arrays in made.items()}
        for at, arrays in made.items():
            self.memory.enter(self.entries[at].state, arrays)
        for name, at in [(name, at) for name, at in self.unloaded if at in users[name]]:
            self.entries[at].start(name, params.group_at(at).settings)
            self.unloaded.remove((name, at))
        if self.global_state is None:
            self.start_global_state(params.groups[0].options)
        return users

    def allocate(self, name: str, layouts: Mapping[int, Layout], value: float) -> dict[int, Any]:
        """Make arrays of some state by position, which no entry has yet."""
        places = sorted(layouts)
        wanted = [(self.entries[at].weights, layouts[at]) for at in places]
        return dict(zip(places, self.memory.allocate(name, wanted, value), strict=True))

    def start_global_state(self, first_group: Options, values: Mapping[str, float] = {}) -> None:
        """Set the state that all parameters share to `values`, or else to its first ones. A graph may be reading it."""
        if states := self.rule.global_states:
            if self.global_state is None:
                self.global_state = self.backend.new((len(states),), "float64")
            numbers = [values.get(each.name, each.first_value(first_group)) for each in states]
            self.backend.upload(self.global_state, np.array(numbers))

    def global_views(self) -> dict[str, Array]:
        """The state that all parameters share, as 0-d arrays by name."""
        if self.global_state is None:
            return {}
        return {each.name: self.global_state[n, ...] for n, each in enumerate(self.rule.global_states)}

    def follow_first_values(self, number: int, group: Group, earlier: Options) -> None:
        """Give state that no step has advanced, as after a reset, the new value of the option that it starts as."""
        states = (*self.rule.states, *self.rule.global_states)
        changed = [each.name for each in states if each.first_value(earlier) != each.first_value(group.options)]
        if not changed or self.counts is None:
            return
        with self.backend.active():
            steps = self.backend.download(self.grow_counts())[:, STEPS]
            for entry in (self.entries[at] for at in group.positions if not steps[at]):
                for name in entry.state.keys() & {*changed, *(name + SCALES for name in changed)}:
                    entry.start(name, group.settings)
            if number == 0 and not steps.any():
                self.start_global_state(group.options)

    def unmoved(self, positions: Iterable[int]) -> list[int]:
        """Find those with copies of their weights that no step could move yet. Synchronizes if one is in doubt."""
        doubted = [at for at in positions if at not in self.moved and self.rule.copies & self.entries[at].state.keys()]
        used = self.backend.download(self.grow_counts())[:, USED] if doubted else []
        self.moved.update(at for at in doubted if used[at] & MOVED)
        return [at for at in doubted if at not in self.moved]

    def update_fresh_copies(self) -> None:
        """Take the copies of fresh rows from the weights, before state is read as a whole."""
        for at, rows in self.fresh_rows.items():
            self.entries[at].copy_weights(rows)

    def grow_counts(self) -> Array:
        """Return the counts, with a row for every parameter. A program that held the old ones is stale."""
        if self.counts is None or len(self.counts) < len(self.entries):
            counts = self.backend.new((len(self.entries), 2), "int64")
            if self.counts is not None:
                counts[: len(self.counts)] = self.counts
            self.counts = counts
        return self.counts

    @cached_property
    def outcome(self) -> tuple[Array, Array]:
        """The last step's gradient norm, and whether it was skipped."""
        with self.backend.active():
            return self.backend.new((), "float64"), self.backend.new((), "bool")

    def clear_outcome(self) -> None:
        for array in vars(self).get("outcome", ()):  # which starts as zeros
            array.fill(0)

    def bookkeeping(self, measured: bool, skip_nonfinite: bool, combined: bool) -> Bookkeeping:
        grad_norm, skipped = self.outcome if measured else (None, None)
        return Bookkeeping(
            self.grow_counts(),
            skip_nonfinite,
            grad_norm,
            skipped,
            self.scaling,
            self.found_inf,
            combined,
            self.count_places,
            self.global_state,
            self.memory.for_transform,
        )
