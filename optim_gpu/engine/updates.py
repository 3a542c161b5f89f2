"""Keeps the table of values up to date with the edits to `param_groups`, and with their schedules.

A number that only replaces another is checked alone and written into the table. Any other edit has its group checked
as a whole, which also words every refusal.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from itertools import product
from numbers import Real
from operator import attrgetter, is_, not_
from typing import Any

import numpy as np

from ..backends.base import STEPS
from ..options.checks import non_negative
from ..plan.settings import Values, is_overwritable
from ..rule import SCALES, Options, Rule
from .by_key import ByKey
from .groups import Group
from .parameters import Parameters
from .scheduling import LENIENT, scheduled_value
from .state import StateStore


class Updates:
    def __init__(self, params: Parameters, state: StateStore) -> None:
        self._params, self._state, self._rule = params, state, state.rule

    @cached_property
    def values(self) -> Values:
        groups = self._params.groups
        by_key = [number for group in groups for number in group.own.numbers(group.keys)]
        return Values(self._rule, [group.options for group in groups], self._state.grad_scale, by_key=by_key)

    @cached_property
    def schedules(self) -> dict[str, dict[int, Any]]:
        """By option, and then by the group's number."""
        found: dict[str, dict[int, Any]] = {}
        for group in self._params.groups:
            for name, schedule in group.schedules.items():
                found.setdefault(name, {})[group.number] = schedule
        return found

    @property
    def has_schedules(self) -> bool:
        return bool(self.schedules or self._state.scale_schedule)

    def take_scale(self) -> None:
        if values := self._made_values():
            values.put_scale(self._state.grad_scale)

    def take_edits(self, on_switch: Callable[[], None]) -> None:
        """A refused edit stays until it is mended."""
        params, whole = self._params, self._params.edits.groups
        for name in params.edits.options.keys() & params.edits.guarded:
            self.check_against_state(name, params.edits.options[name])
        for name, written in params.edits.options.items():
            written = {n: value for n, value in written.items() if n not in whole} if whole else written
            # Only the check of a whole group refuses a global limit, which is not a group's to edit.
            if written and (self._is_global_limit(name, written) or not self.overwrite(name, written)):
                whole.update(written)
        for key, written in params.edits.factors.items():
            whole.update([number for number in written if not self._overwrite_factor(params.groups[number], key)])
        whole.update(*params.edits.limits.values())
        for number in sorted(whole):
            group = params.groups[number]
            before, options = (group.switches, group.own, group.schedules), group.options
            with group.named_in_errors():
                group.refresh(params.device)
            self._put(group, *before, on_switch)
            self._follow_starts(group, options)
        params.edits.clear()

    def _follow_starts(self, group: Group, earlier: Options) -> None:
        """State that no step has advanced, as after a reset, takes the new value of the option that it starts as."""
        store, states = self._state, (*self._rule.states, *self._rule.global_states)
        changed = [each for each in states if each.first_value(earlier) != each.first_value(group.options)]
        if not changed or store.counts is None:
            return
        with store.backend.active():
            steps = store.backend.download(store.grow_counts())[:, STEPS]
            names = [each.name + ending for each in changed for ending in ("", SCALES)]
            for name, at in product(names, range(group.first, group.first + len(group.keys))):
                if not steps[at] and at in store.arrays.get(name, ()):
                    store.start_again(name, at, group.settings, None)
            if group.number == 0 and not steps.any():
                store.start_global_state(group.options)

    def check_against_state(self, name: str, written: Mapping[int, Any]) -> None:
        """Refuse some groups' new value for an option that existing state would ignore, or be misread under."""
        store, state = self._state, self._rule.held_by[name]
        for number, value in written.items():
            group = self._params.groups[number]
            if (
                not isinstance(value, Real | np.bool_)
                or name in group.indirect
                or value == getattr(group.options, name)
            ):
                continue
            never_moved = name in ("lr", "lr_mult") and getattr(group.options, name) == 0
            if never_moved or self._rule.is_free(name, group.options):
                continue
            if any(state in store[key] and store[key]["step"] for key in group.keys):
                raise ValueError(
                    f"{name}: expected it to stay {getattr(group.options, name)}, since the {state} of "
                    f"param_groups[{number}] was made with that; found {value}. Change it only after a reset()"
                )

    def overwrite(self, name: str, written: Mapping[int, Any]) -> bool:
        """Give some groups a new number for an option. False, with nothing changed, if it takes more than that."""
        rule, groups = self._rule, list(map(self._params.groups.__getitem__, written))
        if (name != "lr" and name not in rule.columns) or True in [name in group.indirect for group in groups]:
            return False
        check = rule.check_lr if name == "lr" else rule.all_options[name].check
        try:
            new = [check(name, value) for value in written.values()]
        except (TypeError, ValueError):
            return False
        options = [group.options for group in groups]
        old = list(map(attrgetter(name), options))
        if {*map(type, old), *map(type, new)} not in ({float}, {tuple}):
            return False
        if name in rule.calling_for_state and list(map(not_, old)) != list(map(not_, new)):
            return False
        is_global = self._is_global_limit(name, written)
        if is_global and (len(groups) < len(self._params.groups) or len({*new}) > 1):
            return False
        _set(options, name, new)
        if name != "lr" and not _pass_the_check(rule, options):
            _set(options, name, old)
            return False
        if is_global:
            self._params.put_global_limit(new[0])
        if not all(map(is_, new, [group.view.get(name) for group in groups])):  # A view shows the plain form.
            for group, value in zip(groups, new, strict=True):
                dict.__setitem__(group.view, name, value)
        if values := self._made_values():
            values.write(name, list(written), new)
        return True

    def _is_global_limit(self, name: str, numbers: Iterable[int]) -> bool:
        return name == "clip_norm" and any(self._params.groups[n].options.clip_scope == "global" for n in numbers)

    def follow_schedules(self, on_switch: Callable[[], None]) -> None:
        """Take the schedules' values, each asked once for all groups."""
        groups, rule, step = self._params.groups, self._rule, self._state.calls
        for name, schedules in self.schedules.items():
            known: dict[int, Any] = {}
            written = {}
            for number, schedule in schedules.items():
                group = groups[number]
                if (value := known.get(id(schedule))) is None:
                    with group.named_in_errors():
                        value = known[id(schedule)] = scheduled_value(rule, name, schedule, step)
                if name == "lr" or is_overwritable(rule, name, getattr(group.options, name), value):
                    setattr(group.options, name, value)
                    written[number] = value
                else:
                    before = group.switches, group.own, group.schedules
                    group.vary(name, value)
                    self._put(group, *before, on_switch)
            if written:
                self.values.write(name, list(written), list(written.values()))
            for number in schedules if name not in (*LENIENT, *rule.shared) else ():
                with groups[number].named_in_errors():
                    rule.check(groups[number].options)
        if schedule := self._state.scale_schedule:
            self._state.grad_scale = scheduled_value(rule, "grad_scale", schedule, step)
            self.take_scale()

    def _overwrite_factor(self, group: Group, key: Any) -> bool:
        at = self._params.positions.get(key, -1) if type(key) in (int, str) else -1
        by_key, own = group.watched.get("lr_mult"), group.own
        if (
            by_key is None
            or key not in by_key
            or ("lr_mult", key) in own.arrays
            or not 0 <= at - group.first < len(group.keys)
        ):
            return False
        try:
            own.factors[key] = factor = non_negative("lr_mult", by_key[key])
        except (TypeError, ValueError):
            return False
        dict.__setitem__(by_key, key, factor)
        if values := self._made_values():
            values.put_by_key(at, [factor])
        return True

    def _put(
        self, group: Group, switches: object, own: ByKey, schedules: object, on_switch: Callable[[], None]
    ) -> None:
        """After a group was checked anew, given what it had before."""
        if group.switches != switches or group.own.identities() != own.identities():
            on_switch()
        if group.schedules is not schedules and (group.schedules or schedules):
            vars(self).pop("schedules", None)
        if values := self._made_values():
            values.put(group.number, group.options)
            if group.own[:2] != own[:2]:
                values.put_by_key(group.first, group.own.numbers(group.keys))

    def _made_values(self) -> Values | None:
        """The table is made for a step, so that groups can be added and edited without the cost of the others."""
        return vars(self).get("values")


def _pass_the_check(rule: Rule, options: Iterable[Options]) -> bool:
    try:
        return {*map(rule.check, options)} == {None}
    except Exception:  # The check of the whole group raises it again, with the group's name.
        return False


def _set(options: Iterable[object], name: str, values: Iterable[Any]) -> None:
    for each, value in zip(options, values, strict=True):
        setattr(each, name, value)
