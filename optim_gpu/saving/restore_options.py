"""Restores a checkpoint's options, and warns where they differ from those that the caller chose."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..arrays.descriptors import Array, is_array
from ..errors import shown
from ..frontend import Controller
from ..frontend.groups import ParamGroups, is_callers
from ..options.checks import check_rate, check_scale, flag
from ..plan.settings import common_settings, numbers_of
from ..scaler import LossScaler
from . import ARRAYS, MARKERS, SCHEDULE, field, marker
from .spelling import read_option


class SavedOptions:
    """A checkpoint's options, merged with the schedules, arrays and scaler that the caller's loop may hold."""

    def __init__(self, controller: Controller, saved: Mapping[str, Any], scale: Any) -> None:
        """`scale` is the saved `grad_scale`, in the form that a constructor takes."""
        live, listed = controller.groups, field(saved, "param_groups", list)
        self._controller, self._device = controller, live.params.device
        self._fills: dict[int, tuple[Array, float]] = {}  #: by id, the caller's one-element arrays and their numbers
        #: By marker, the options that have a schedule or arrays in only one of the two runs.
        self._in_one_run: dict[str, set[str]] = {SCHEDULE: set(), ARRAYS: set()}
        self._scale = self._merged_scale(scale, controller.grad_scale)

        if len(listed) != len(live):
            raise ValueError(f"param_groups: expected {len(live)}, as in this optimizer; found {len(listed)}")
        groups = []
        for group, own in zip(live, listed, strict=True):
            with group.named_in_errors():
                for key in set(field(own, "params", list)) ^ set(group.checked.keys):
                    raise ValueError(f"expected the same parameters, found {shown(key)} on one side only")
                if is_array(lr := group.view["lr"]) and own.get("lr") != SCHEDULE:
                    self._fill_later("lr", lr, check_rate(own.get("lr"), self._device))
                groups.append(self._merged(own, group.own_options()) | {"params": group.arrays()})
            self._compare_markers(own, group.own_options())
        defaults = self._merged(field(saved, "defaults", dict), live.defaults)
        self._compare_markers(saved["defaults"], {"clip_norm": live.defaults.get("clip_norm")})
        lr, saved_lr = defaults.get("lr"), saved["defaults"].get("lr", SCHEDULE)
        if is_array(lr) and id(lr) not in self._fills and saved_lr != SCHEDULE:  # Only a later group would use it.
            self._fill_later("lr", lr, check_rate(saved_lr, self._device))
        skips = flag("skip_nonfinite", saved.get("skip_nonfinite")) or isinstance(self._scale, LossScaler)
        common = common_settings(controller.rule, defaults, self._scale, skips)
        self.groups = ParamGroups(common, groups, defaults, live.edits, self._device)

    def warnings(self) -> Iterator[str]:
        """Yield the warnings about this load. Raises if a captured graph would ignore the saved options."""
        live, with_arrays = self._controller, self._in_one_run[ARRAYS]
        if _replayed(self.groups, self._scale) != _replayed(live.groups, live.grad_scale):
            live.groups.edits.check()
        for what, names in (
            ("a schedule or scaler", self._in_one_run[SCHEDULE] - with_arrays),
            ("arrays", with_arrays),
        ):
            if names:
                yield f"only one of the two runs has {what} for {', '.join(sorted(names))}, which stays as it is"
        changes = {name: f"{name}={shown(old)} by {shown(new)}" for name, old, new in self._chosen() if old != new}
        if listed := ", ".join(changes.values()):
            yield f"the saved options replace {listed}. If you meant to change them, use load(..., options=False)"

    def _chosen(self) -> Iterator[tuple[str, Any, Any]]:
        """Yield each option that the caller chose, with its value now and after the load."""
        controller, live, saved = self._controller, self._controller.groups, self.groups
        for old, new in zip(live, saved, strict=True):
            for name, value in old.chosen().items():
                # Where both runs were made alike, the saved one has edited the option since. That is a plain resume.
                made = [each.defaults.get(name, SCHEDULE) for each in (live, saved)]
                if any(is_callers(name, each) or each != value for each in made):
                    yield name, value, new.view[name]
        if isinstance(controller.grad_scale, float):
            yield "grad_scale", controller.grad_scale, self._scale
        if controller.skip_nonfinite:
            yield "skip_nonfinite", True, saved.common.switches.skip_nonfinite

    def _merged_scale(self, saved: Any, live: Any) -> Any:
        """Return the `grad_scale` to go on with. The caller's schedule, array or scaler stays."""
        if isinstance(saved, LossScaler):
            if not isinstance(live, LossScaler):
                raise ValueError("grad_scale: expected a LossScaler, as the saved optimizer had; found none")
            return saved
        if isinstance(live, LossScaler) or callable(live) != (saved == SCHEDULE):
            self._in_one_run[SCHEDULE].add("grad_scale")
        if callable(live) or saved == SCHEDULE:
            return live
        if saved is not None:
            saved = check_scale(saved, self._device)
            if is_array(live):
                self._fill_later("grad_scale", live, saved)
        return live if isinstance(live, LossScaler) or is_array(live) else saved

    def _merged(self, saved: Mapping[str, Any], live: Mapping[str, Any]) -> dict[str, Any]:
        """Return the saved options, but the live ones where either run has a schedule or an array."""
        rule = self._controller.rule
        stay = {name: x for name, x in live.items() if is_callers(name, x) or saved.get(name) in MARKERS}
        flags = (each.free_under for each in rule.all_options.values() if each.free_under)
        stay |= {name: live[name] for name in flags if name in live and name not in saved}  # Old checkpoints lack them.
        taken = [name for name, value in saved.items() if name not in (*stay, "params") and value not in MARKERS]
        return stay | {name: read_option(rule, name, saved[name]) for name in taken}

    def _compare_markers(self, saved: Mapping[str, Any], live: Mapping[str, Any]) -> None:
        for name, value in live.items():
            markers = {marker(name, value), saved[name] if saved.get(name) in MARKERS else None}
            if len(markers) > 1:
                self._in_one_run[ARRAYS if ARRAYS in markers else SCHEDULE].add(name)

    def _fill_later(self, name: str, array: Array, number: float) -> None:
        """Check that one of the caller's arrays can take a saved number, and note it for `write`."""
        if isinstance(array, np.ndarray) and not array.flags.writeable:
            if array.item() != number:
                raise ValueError(f"{name}: expected a writable array to take {number}, found a read-only one")
        elif self._fills.setdefault(id(array), (array, number))[1] != number:
            raise ValueError(f"{name}: expected one value for groups that share an array, found {number} and another")

    def write(self) -> None:
        """Put the saved numbers into the caller's arrays and scaler, and the saved options into its groups' dicts."""
        controller, store = self._controller, self._controller.engine.state
        for array, number in self._fills.values():
            array.fill(number)
        if controller.scaler and store.scaling:
            store.scaling = self._scale._scaling._replace(scale=store.scaling.scale, streak=store.scaling.streak)
            controller.scaler._attach(store.backend, store.scaling)
        elif isinstance(controller.groups.params.grad_scale, float) and not controller.scale_schedule:
            controller.groups.params.put_scale(self._scale or 1.0)
        self.groups.succeed(controller.groups)


def _replayed(groups: ParamGroups, scale: object) -> object:
    """Return the values that a captured graph goes on using, in a form that can be compared."""

    def fixed(number: object) -> object:
        return number._scaling[2:] if isinstance(number, LossScaler) else "read" if is_array(number) else number

    by_group = [
        (numbers_of(x.settings.rule, x.options), x.switches, x.by_key[:3], x.by_key.identities())
        for x in groups.params.groups
    ]
    rates = ["read" if "lr" in group.schedules else fixed(group.checked.options.lr) for group in groups]
    return by_group, rates, fixed(scale)
