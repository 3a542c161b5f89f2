"""Restores a checkpoint's options, and tells the caller where they part from those that were chosen."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..arrays.descriptors import Array, is_array
from ..errors import shown
from ..frontend import Controller
from ..frontend.groups import ParamGroups, is_callers
from ..options.checks import check_count, check_rate, check_scale, flag
from ..plan.settings import common_settings, numbers_of
from ..rule import Rule
from ..scaler import LossScaler
from . import ARRAYS, MARKERS, SCHEDULE, field, marker
from .spelling import read_option


class LiveOptions:
    """Keeps the optimizer's options, for ``options=False``. A scaler's scale and streak are state, and are restored."""

    def __init__(self, controller: Controller, saved: Mapping[str, Any]) -> None:
        self.groups, self._streak = controller.groups, check_count("streak", saved.get("streak"), 0)
        self._scaler = _read_scale(controller.rule, saved)

    def warnings(self, controller: Controller) -> Iterator[str]:
        return iter(())

    def write(self, controller: Controller) -> None:
        if (scaling := controller.engine.state.scaling) and isinstance(self._scaler, LossScaler):
            scaling.scale.fill(self._scaler.scale.item())
            scaling.streak.fill(self._streak)
        controller.restart(self.groups)


class SavedOptions:
    """A checkpoint's options, beside the schedules, arrays and scaler that the caller's loop may hold."""

    def __init__(self, controller: Controller, saved: Mapping[str, Any]) -> None:
        live, listed = controller.groups, field(saved, "param_groups", list)
        self._rule, self._device = controller.rule, live.params.device
        self._streak = check_count("streak", saved.get("streak"), 0)
        self._numbers: dict[int, tuple[Array, float]] = {}  #: the caller's one-element arrays, and what they get
        self._unlike: set[str] = set()  #: the options in which this run will part from the saved one
        self._arrays: set[str] = set()  #: those of them that are arrays in either run
        self.scale = self._check_scale(_read_scale(self._rule, saved), controller.grad_scale)

        if len(listed) != len(live):
            raise ValueError(f"param_groups: expected {len(live)}, as in this optimizer; found {len(listed)}")
        groups = []
        for group, own in zip(live, listed, strict=True):
            with group.named_in_errors():
                for key in set(field(own, "params", list)) ^ set(group.checked.keys):
                    raise ValueError(f"expected the same parameters, found {shown(key)} on one side only")
                if is_array(lr := group.view["lr"]) and own.get("lr") != SCHEDULE:
                    self._write_later("lr", lr, check_rate(own.get("lr"), self._device))
                groups.append(self._merged(own, group.own_options()) | {"params": group.arrays()})
            self._note_unlike(own, group.own_options())
        defaults = self._merged(field(saved, "defaults", dict), live.defaults)
        self._note_unlike(
            {"clip_norm": saved["defaults"].get("clip_norm")}, {"clip_norm": live.defaults.get("clip_norm")}
        )
        lr, saved_lr = defaults.get("lr"), saved["defaults"].get("lr", SCHEDULE)
        if is_array(lr) and id(lr) not in self._numbers and saved_lr != SCHEDULE:  # It waits for a later group.
            self._write_later("lr", lr, check_rate(saved_lr, self._device))
        skips = flag("skip_nonfinite", saved.get("skip_nonfinite")) or isinstance(self.scale, LossScaler)
        self.groups = ParamGroups(
            common_settings(self._rule, defaults, self.scale, skips), groups, defaults, live.edits, live.params.device
        )

    def warnings(self, controller: Controller) -> Iterator[str]:
        """What to warn of. Raises if a captured graph would ignore these options."""
        if _replayed(self.groups, self.scale) != _replayed(controller.groups, controller.grad_scale):
            controller.groups.edits.check()
        for what, names in (("a schedule or scaler", self._unlike - self._arrays), ("arrays", self._arrays)):
            if names:
                yield f"only one of the two runs has {what} for {', '.join(sorted(names))}, which stays as it is"
        if replaced := {
            name: f"{name}={shown(old)} by {shown(new)}" for name, old, new in self._replaced(controller) if old != new
        }:
            listed = ", ".join(replaced.values())
            yield f"the saved options replace {listed}. If you meant to change them, use load(..., options=False)"

    def _replaced(self, controller: Controller) -> Iterator[tuple[str, Any, Any]]:
        """Each option that the caller chose, with its value now and after the load."""
        live, saved = controller.groups, self.groups
        for old, new in zip(live, saved, strict=True):
            for name, value in old.chosen().items():
                # Where both runs were made alike, the saved one has edited the option since. That is a plain resume.
                made = [each.defaults.get(name, SCHEDULE) for each in (live, saved)]
                if any(is_callers(name, each) or each != value for each in made):
                    yield name, value, new.view[name]
        if isinstance(controller.grad_scale, float):
            yield "grad_scale", controller.grad_scale, self.scale
        if controller.skip_nonfinite:
            yield "skip_nonfinite", True, saved.common.switches.skip_nonfinite

    def _check_scale(self, saved: Any, live: Any) -> Any:
        if isinstance(saved, LossScaler):
            if not isinstance(live, LossScaler):
                raise ValueError("grad_scale: expected a LossScaler, as the saved optimizer had; found none")
            return saved
        if isinstance(live, LossScaler) or callable(live) != (saved == SCHEDULE):
            self._unlike.add("grad_scale")
        if callable(live) or saved == SCHEDULE:
            return live
        if saved is not None:
            saved = check_scale(saved, self._device)
            if is_array(live):
                self._write_later("grad_scale", live, saved)
        return live if isinstance(live, LossScaler) or is_array(live) else saved

    def _merged(self, saved: Mapping[str, Any], live: Mapping[str, Any]) -> dict[str, Any]:
        stay = {name: x for name, x in live.items() if is_callers(name, x) or saved.get(name) in MARKERS}
        flags = (each.free_under for each in self._rule.all_options.values() if each.free_under)
        stay |= {name: live[name] for name in flags if name in live and name not in saved}  # as in earlier releases
        taken = [name for name, value in saved.items() if name not in (*stay, "params") and value not in MARKERS]
        return stay | {name: read_option(self._rule, name, saved[name]) for name in taken}

    def _note_unlike(self, saved: Mapping[str, Any], live: Mapping[str, Any]) -> None:
        marked = {name: value for name, value in saved.items() if value in MARKERS}
        for name, value in live.items():
            if len(kinds := {marker(name, value), marked.get(name)}) > 1:
                self._unlike.add(name)
                if ARRAYS in kinds:
                    self._arrays.add(name)

    def _write_later(self, name: str, array: Array, number: float) -> None:
        if isinstance(array, np.ndarray) and not array.flags.writeable:
            if array.item() != number:
                raise ValueError(f"{name}: expected a writable array to take {number}, found a read-only one")
        elif self._numbers.setdefault(id(array), (array, number))[1] != number:
            raise ValueError(f"{name}: expected one value for groups that share an array, found {number} and another")

    def write(self, controller: Controller) -> None:
        store = controller.engine.state
        for array, number in self._numbers.values():
            array.fill(number)
        if controller.scaler and (scaling := store.scaling) and self.scale is not controller.scaler:
            scaling.scale.fill(self.scale.scale.item())
            scaling.streak.fill(self._streak)
            store.scaling = self.scale._scaling._replace(scale=scaling.scale, streak=scaling.streak)
            controller.scaler._attach(store.backend, store.scaling)
        elif isinstance(controller.groups.params.grad_scale, float) and not controller.scale_schedule:
            controller.groups.params.put_scale(self.scale or 1.0)
        self.groups.succeed(controller.groups)
        controller.restart(self.groups)


def _read_scale(rule: Rule, saved: Mapping[str, Any]) -> Any:
    scale = saved.get("grad_scale")
    return scale if scale == SCHEDULE else read_option(rule, "grad_scale", scale)


def _replayed(groups: ParamGroups, scale: object) -> object:
    """The values that a captured graph goes on using."""

    def fixed(number: object) -> object:
        return number._scaling[2:] if isinstance(number, LossScaler) else "read" if is_array(number) else number

    by_group = [
        (numbers_of(x.settings.rule, x.options), x.switches, x.by_key[:2], x.by_key.identities(), fixed(x.options.lr))
        for x in groups.params.groups
    ]
    return by_group, fixed(scale)
