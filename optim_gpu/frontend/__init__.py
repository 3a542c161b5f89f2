"""The array classes' front end: keys, nested parameters, `param_groups`, schedules and `opt.state`.

`Controller` keeps the engine up to date with edits, schedules and assignments. A number that only replaces another is
checked alone, and written into the engine's table. Any other edit has its group checked as a whole.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Real
from threading import RLock
from typing import Any

import numpy as np

from .. import backends
from ..arrays.descriptors import Array, is_array
from ..arrays.layouts import HOST
from ..engine import Engine
from ..engine.entry import Memory
from ..engine.parameters import held_by_state
from ..engine.per_parameter import for_keys, varying
from ..engine.stages import Step
from ..engine.state import StateStore
from ..errors import AveragedError, CaptureError, FixedOptionError, shown
from ..interface import stepped_alone
from ..options import OUTSIDE_GROUPS, SHARED, Schedule
from ..options.checks import check_rate, check_scale, non_negative
from ..plan.settings import common_settings, is_overwritable, with_clip_norm
from ..scaler import LossScaler
from ..schedules import table
from ..signals import Uninterrupted
from .groups import LENIENT, ParamGroup, ParamGroups, check_schedulable, is_scheduled, scheduled_value
from .keys import Grads
from .rates import DeviceRates
from .state import ParamState
from .watched import Edits


class Controller:
    """The inside of an `Optimizer`: its groups, its engine, its loss scale and the count that schedules go by."""

    def __init__(self, groups: ParamGroups, grads: Grads | None, grad_scale: Any, backend: str | None) -> None:
        self.groups, self.rule, self.backend_asked, self.lock = groups, groups.common.rule, backend, RLock()
        self.scaler = grad_scale if isinstance(grad_scale, LossScaler) else None
        self.scale_schedule: Schedule | None = grad_scale if callable(grad_scale) else None
        self._calls = 0  #: of `step`, without a graph's replays
        self._rates: DeviceRates | None = None
        self.averaging = False  #: whether the weights hold their average
        self.combined_by: object = None  #: identifies the `Combined` that last gave it its shared options
        self.steps_with_others = False  #: whether it shares a norm or a scale there
        self._start_engine(grads, None if self.scale_schedule else grad_scale, again=False)

    def _start_engine(self, grads: Grads | None, scale: Any, again: bool) -> None:
        """The first array tells the device. Until there is one, a backend only stands in."""
        params = self.groups.params
        if params.keys or params.device != HOST:
            backend = backends.choose(self.backend_asked, params.device, self.rule)
        else:
            SHARED["backend"].check("backend", self.backend_asked)
            backend = backends.for_copies(HOST)
        state = StateStore(Memory(self.rule, backend))
        if self.scaler:
            state.scaling = self.scaler._copy_to(backend, again)
            scale = state.scaling.scale
        scale = 1.0 if scale is None else check_scale(scale, backend.device)
        with backend.active():
            self.engine = Engine(params, state, None if grads is None else self.groups.keys.in_order(grads))
        params.put_scale(scale)
        if self.scaler and state.scaling:
            self.scaler._attach(backend, state.scaling)
        self._list_schedules()

    def use_groups(self, groups: ParamGroups) -> None:
        """Go on with these groups of the same arrays, and with whatever state there is now."""
        self.groups = groups
        self.engine.drop_cache(groups.params)
        self._list_schedules()

    def add_group(self, group: Mapping[str, Any], grads: Grads | None) -> None:
        """Add a group, with its gradients if the optimizer has bound ones. A refusal changes nothing."""
        self.groups.edits.check()
        engine, first = self.engine, len(self.groups.params.keys)
        if engine.bound is not None and grads is None:
            raise ValueError("grads: expected the new group's buffers, since the optimizer is bound; found None")
        if engine.bound is None and grads is not None:
            raise ValueError("grads: expected None, since the optimizer was made without grads=")
        self.take_edits()
        if not first:
            with self.groups.adding(group):
                return self._start_engine(grads, self.groups.params.grad_scale, again=True)
        with engine.backend.active():
            occupied = engine.occupied()
            with self.groups.adding(group):
                engine.take_added(None if grads is None else self.groups.keys.in_order(grads, first), occupied)
        self._list_schedules(self.groups[-1:])

    def in_order(self, grads: Grads | None) -> Sequence[Array] | None:
        """A caller's gradients in the parameters' order, or None for the bound ones."""
        if grads is None and self.engine.bound is None:
            raise TypeError("grads: expected gradients, since the optimizer was made without grads=; found None")
        return None if grads is None else self.groups.keys.in_order(grads)

    def step(self, grads: Sequence[Array] | None) -> None:
        """Take a whole step alone."""
        if self.steps_with_others:
            raise stepped_alone(self.rule.name)
        engine = self.engine
        # A schedule's position is counted after the step, so no signal may come between the two.
        with self.lock, Uninterrupted() if self.schedules or self.scale_schedule else engine.uninterrupted():
            try:
                with engine.backend.active(capturable=grads is None):
                    self.check(grads).run()
            except KeyboardInterrupt:
                self.calls += 1  # It most likely came as a native step returned.
                self.use_groups(self.groups)  # Otherwise it may have come between an edit and its repair.
                raise
            if self._rates or engine.captured:
                self.count_step(engine.backend.capturing())
            else:  # The usual step saves that call.
                self._calls += 1

    def count_step(self, capturing: bool) -> None:
        """Advance the schedules after a step. A capture takes no step, and leaves that to its replays."""
        if self._rates:
            self._rates.advance(capturing)
        if not capturing:
            self._calls += 1

    @property
    def calls(self) -> int:
        """The schedules' position. It synchronizes once a graph has captured a table, whose replays count too."""
        return self._calls + self._rates.replays() if self._rates else self._calls

    @calls.setter
    def calls(self, calls: int) -> None:
        self._calls = calls
        if self._rates:
            self._rates.seek(calls)

    def upload_tables(self) -> None:
        """Put the position and the tables on the GPU, unless they are there, and have groups read their rates there."""
        engine = self.engine
        if self._rates or not self._can_replay():
            return
        if engine.backend.capturing():
            raise CaptureError.needing_a_bound_step()
        with engine.backend.active():
            rates = DeviceRates(engine.backend, self.tables, self._calls)
            for number, rate in rates.by_group.items():
                group = self.groups[number]
                group.checked = group.checked.with_values({"lr": rate}, self.groups.params)
                engine.put_group(number, group.checked)
        self._rates = rates

    def _can_replay(self) -> bool:
        return self.engine.bound is not None and self.engine.backend.device != HOST

    def release_graphs(self) -> None:
        """Take over the replays' count, free the captured program, and allow edits again."""
        with self.lock, self.engine.backend.active(), Uninterrupted():
            self.engine.backend.wait()  # A replay may still be reading what is freed.
            if self._rates and self._rates.captured:
                self._calls, self._rates = self.calls, None
            self.engine.captured, self.groups.edits.locked = None, False

    def check(self, grads: Sequence[Array] | None) -> Step:
        """Take a step's first stage, within `backend.active()`: bring the options up to date, and check gradients."""
        if self.averaging:
            raise AveragedError.of("step")
        if grads is None and self.engine.backend.capturing() and not self.engine.captured:
            self.check_capturable()
            self.engine.capture()
            self.groups.edits.locked = True
        if self.groups.edits:
            self.take_edits()
        if self.schedules or self.scale_schedule:
            self.follow_schedules()
        if self.tables:
            self.upload_tables()
        return self.engine.check(grads)

    def zero(self, grads: Sequence[Array | None] | None) -> None:
        with self.lock, self.engine.backend.active():
            self.engine.zero(grads)

    def check_capturable(self) -> None:
        """Raise unless a CUDA graph can capture a step with the bound gradients."""
        if self.schedules or self.scale_schedule:
            raise CaptureError.for_a_schedule(next(iter(self.schedules), "grad_scale"))
        self.engine.check_capturable()
        lacks_tables, ready = self.tables and not self._rates, self.engine.captured or self.engine.cache.ready
        if self.groups.edits or lacks_tables or not ready or ready[0].lags(self.engine.params.values):
            raise CaptureError.needing_a_bound_step()

    def take_edits(self) -> None:
        """Apply the edits to `param_groups`. A refused edit stays until it is mended."""
        groups, edits = self.groups, self.groups.edits
        for name in edits.options.keys() & self.rule.held_by.keys():
            self._check_against_state(name, edits.options[name])
        if "lr_mult" in self.rule.held_by:
            edited = {number for written in edits.by_key["lr_mult"].values() for number in written}
            self._check_against_state("lr_mult", {number: groups.views[number].get("lr_mult") for number in edited})
        for name, written in edits.options.items():
            written = {n: value for n, value in written.items() if n not in edits.groups} if edits.groups else written
            # Only the check of a whole group refuses a global limit, which is not a group's to edit.
            if written and (groups.params.is_global_limit(name, written) or not self._overwrite(name, written)):
                edits.groups.update(written)
        for key, written in edits.by_key["lr_mult"].items():
            edits.groups.update([number for number in written if not self._overwrite_factor(groups[number], key)])
        edits.groups.update(*edits.by_key["bounds"].values(), *edits.by_key["l1"].values())
        for group in map(groups.__getitem__, sorted(edits.groups)):
            earlier = group.schedules
            with group.named_in_errors():
                self.engine.put_group(group.number, group.accept(groups.params, groups.common))
            if earlier or group.schedules:
                self._list_schedules()
        edits.clear()

    def _overwrite(self, name: str, written: Mapping[int, Any]) -> bool:
        """Give some groups a new number for an option. False, with nothing changed, if it takes more than that."""
        groups = self.groups
        if name in self.schedules and not self.schedules[name].keys().isdisjoint(written):
            return False
        if self.tables and name == "lr" and not self.tables.keys().isdisjoint(written):
            return False
        if (plain := groups.params.overwrite(name, written)) is None:
            return False
        if groups.params.is_global_limit(name, written):  # Later groups must have it too.
            groups.defaults[name], groups.common = plain[0], with_clip_norm(groups.common, plain[0])
        for number, value in zip(written, plain, strict=True):
            dict.__setitem__(groups.views[number], name, value)
        return True

    def _overwrite_factor(self, group: ParamGroup, key: Any) -> bool:
        at = self.groups.params.positions.get(key, -1) if type(key) in (int, str) else -1
        by_key: dict[Any, Any] = group.watched.get("lr_mult") or {}
        if key not in by_key or at not in group.checked.positions or ("lr_mult", key) in group.checked.by_key.arrays:
            return False
        try:
            factor = non_negative("lr_mult", by_key[key])
        except (TypeError, ValueError):
            return False
        dict.__setitem__(by_key, key, factor)
        self.groups.params.put_factor(at, factor)
        return True

    def _check_against_state(self, name: str, written: Mapping[int, Any]) -> None:
        """Refuse some groups' new value for an option that existing state would ignore, or be misread under."""
        for number, given in written.items():
            group = self.groups[number].checked
            if name in self.groups[number].schedules or self.rule.is_free(name, group.options):
                continue
            factors, is_rate = group.by_key.factors if name == "lr_mult" else {}, name in ("lr", "lr_mult")
            for at, key in zip(group.positions, group.keys, strict=True):
                old = factors.get(key, getattr(group.options, name))
                new = given.get(key, 1) if isinstance(given, Mapping) else given
                if is_array(old) or not isinstance(new, Real | np.bool_) or new == old or (is_rate and old == 0):
                    continue
                if self.rule.held_by[name] in (state := ParamState(self, at)) and state["step"]:
                    raise held_by_state(self.rule, name, old, new, self.groups.params.label(at))

    def _list_schedules(self, added: Sequence[ParamGroup] | None = None) -> None:
        if added is None:
            self.schedules: dict[str, dict[int, Any]] = {}  #: by option, and then by the group's number
            self.tables: dict[int, table] = {}  #: by the group's number: the rates that the GPU follows instead
        for group in added or self.groups:
            for name, schedule in group.schedules.items():
                if name == "lr" and type(schedule) is table and self._can_replay():
                    self.tables[group.number] = schedule
                else:
                    self.schedules.setdefault(name, {})[group.number] = schedule
        if self._rates and not self._rates.captured:  # Under a graph, the tables cannot have changed.
            self._rates = None

    def follow_schedules(self) -> None:
        """Take the schedules' values for the next step. Each is asked once for all groups."""
        groups, rule, calls = self.groups, self.rule, self.calls
        for name, schedules in self.schedules.items():
            known: dict[int, Any] = {}
            written = {}
            for number, schedule in schedules.items():
                group = groups[number]
                if (value := known.get(id(schedule))) is None:
                    with group.named_in_errors():
                        value = known[id(schedule)] = scheduled_value(rule, name, schedule, calls)
                if name == "lr" or is_overwritable(rule, name, getattr(group.checked.options, name), value):
                    written[number] = value
                else:
                    group.checked = group.checked.with_values({name: value}, groups.params)
                    self.engine.put_group(number, group.checked)
            if written:
                groups.params.put_numbers(name, list(written), list(written.values()))
            if name not in LENIENT and name not in rule.shared:
                for group in map(groups.__getitem__, schedules):
                    with group.named_in_errors():
                        rule.check(group.checked.options)
        if self.scale_schedule:
            groups.params.put_scale(scheduled_value(rule, "grad_scale", self.scale_schedule, calls))

    @property
    def grad_scale(self) -> float | Array | LossScaler | Schedule | None:
        """The scale, schedule or scaler, as a constructor takes it."""
        scale = self.scaler or self.scale_schedule or self.groups.params.grad_scale
        return scale if self.groups.common.switches.scaled else None

    @property
    def skip_nonfinite(self) -> bool:
        return self.groups.common.switches.skip_nonfinite

    def option(self, name: str) -> Any:
        """The first group's value of an option, which for a schedule is the next step's."""
        value = self._as_given(name)
        return scheduled_value(self.rule, name, value, self.calls) if is_scheduled(value) else value

    def _as_given(self, name: str) -> Any:
        if name in OUTSIDE_GROUPS:
            return self.grad_scale if name == "grad_scale" else self.skip_nonfinite
        view = self.groups.views[0] if self.groups else self.groups.inherited()
        if name not in view:  # It was deleted, which restores its default.
            self.take_edits()
        return view[name]

    def assign(self, name: str, value: Any) -> None:
        """Set an option in every group. A refused value changes nothing.

        Later groups take it only if it must be the same in all, or if there is none yet.
        """
        groups, for_all = self.groups, dict.fromkeys(range(len(self.groups)), value)
        if name in self.rule.fixed:
            raise FixedOptionError.of(name)
        if name == "grad_scale" and value is self.grad_scale and (self.scaler or is_array(value)):
            return  # as after `opt.grad_scale *= 2`
        if name == "grad_scale" and (self.scaler or isinstance(value, LossScaler)):
            raise FixedOptionError.of("a LossScaler as grad_scale", "its value is set by assigning to scaler.scale")
        if name == "skip_nonfinite" and self.scaler and not value:
            raise ValueError(f"skip_nonfinite: expected True beside a LossScaler, found {shown(value)}")
        if name in self.rule.held_by:
            self._check_against_state(name, for_all)
        if name == "lr" and groups:
            return self._assign_rate(value)
        groups.edits.check()
        if not (groups.edits.only_rates and self._overwrite(name, for_all)):
            self._assign_with_checks(name, value)

    def _assign_rate(self, lr: Any) -> None:
        """Set it as an edit, since that lets ``opt.lr *= 0.5`` write to an array after a capture."""
        if callable(lr):
            check_schedulable(self.rule, "lr")
        else:
            lr = check_rate(lr, self.engine.backend.device)
        for view in self.groups.views:
            view["lr"] = lr

    def _assign_with_checks(self, name: str, value: Any) -> None:
        groups, params = self.groups, self.groups.params
        scale, skips, defaults = self.grad_scale, self.skip_nonfinite, groups.defaults
        if name == "grad_scale":
            scale = value if value is None or callable(value) else check_scale(value, params.device)
            if scale is not None and groups.common.switches.scaled:  # No switch changes.
                return self._put_scale(scale)
        elif name == "skip_nonfinite":
            skips = value
        elif name == "clip_scope":
            defaults = defaults | {"clip_norm": self._as_given("clip_norm"), name: value}
        elif name == "clip_norm" or not groups:
            defaults = defaults | {name: value}
        common = common_settings(self.rule, defaults, scale, skips)
        if not groups:
            defaults = ParamGroups(common, [], defaults, Edits(), params.device).defaults
        edit = {} if name in OUTSIDE_GROUPS else {name: value}
        edit |= {each.name: each.checked(params.keys, "this optimizer").value for each in varying(edit)}
        edits = [for_keys(edit, group.checked.keys) for group in groups]
        for group, own in zip(groups, edits, strict=True):
            with group.named_in_errors():
                group.check(params, common, {**group.view, **own})

        if name == "grad_scale":
            self._put_scale(scale)
        groups.common, groups.defaults = common, defaults
        groups.edits.groups.update(range(len(groups)))
        for group, own in zip(groups, edits, strict=True):
            group.view.update(own)

    def _put_scale(self, scale: Any) -> None:
        self.scale_schedule = scale if callable(scale) else None
        self.groups.params.put_scale(1.0 if scale is None or callable(scale) else scale)
