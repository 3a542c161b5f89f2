"""A parameter group: the caller's editable dict, and the checked values that follow from it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache, partial
from typing import Any

import numpy as np

from ..arrays.changes import Change
from ..arrays.descriptors import Array, Layout, is_array
from ..errors import CaptureError, errors_naming
from ..options.checks import Rate, check_rate, non_negative
from ..options.naming import key_hint
from ..options.table import DEFAULT, FIXED, OUTSIDE_GROUPS, SAME_IN_ALL_GROUPS, Key, Schedule, Switches
from ..plan.checks import check_bounds, check_state_dtype
from ..plan.settings import Settings, StepValues, derive, settle
from ..rule import Options

SCHEDULABLE = ("lr", "momentum", "weight_decay")
GLOBAL_CLIP_IN_GROUP = (
    "clip_norm: expected a global one as an option of the whole optimizer, found it in a group. "
    "Assign to opt.clip_norm, or give the group its own with clip_scope='array'"
)


class Edits(set[int]):
    """The numbers of the groups to refresh before the next step."""

    locked = False

    def check(self) -> None:
        if self.locked:
            raise CaptureError(
                "options and groups are fixed once a step was captured in a CUDA graph, since a replay would "
                "ignore the change; pass lr as a device array and write to that"
            )

    def note(self, number: int) -> None:
        self.check()
        self.add(number)


class WatchedDict(dict[Any, Any]):
    """A dict that reports its edits, so that a step need not look for them."""

    def __init__(self, items: Mapping[Any, Any], on_edit: Callable[[], None]) -> None:
        super().__init__(items)
        self.on_edit, self.edits = on_edit, 0

    def __setitem__(self, key: Any, value: Any) -> None:
        if not (is_array(value) and self.get(key) is value):  # `group["lr"] *= 0.5` only wrote to the array
            self.update({key: value})

    def refilled(self, items: Mapping[Any, Any]) -> WatchedDict:
        """This dict with other items, which count as no edit."""
        dict.clear(self)
        dict.update(self, items)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def _reporting(name: str) -> Callable[..., Any]:
    def method(self: WatchedDict, /, *args: Any, **kwargs: Any) -> Any:
        self.on_edit()
        self.edits += 1
        return getattr(dict, name)(self, *args, **kwargs)

    return method


for _name in ("__delitem__", "__ior__", "clear", "pop", "popitem", "setdefault", "update"):
    setattr(WatchedDict, _name, _reporting(_name))


class Group:
    """`view` is the caller's to edit. `values`, `switches`, `factors` and `schedules` hold what was last accepted."""

    values: StepValues

    def __init__(
        self,
        common: Settings,
        number: int,
        keys: Sequence[Key],
        layouts: Sequence[Layout | None],
        options: Mapping[str, Any],
        edits: Edits,
    ) -> None:
        self.common, self._number, self.keys, self._layouts = common, number, keys, layouts
        self._stated, self._unedited = set(options), dict[str, Any]()
        self._params = options["params"]
        self.view = WatchedDict(options, partial(edits.note, number))
        self.switches = Switches()  #: those of the whole optimizer included
        self.factors: dict[Key, float] = {}  #: from an `lr_mult` by key
        self.schedules: dict[str, Schedule] = {}
        self._scheduled_values: dict[str, float] = {}
        self._by_name: WatchedDict | None = None

    def check(
        self, common: Settings, view: Mapping[str, Any], device: int
    ) -> tuple[Settings, Rate, dict[str, Schedule], Mapping[Any, Any] | None]:
        """What such a view would give: settings, a learning rate, schedules, and `lr_mult` by key."""
        options = dict(view)
        if options.pop("params", None) is not self._params:
            raise ValueError("params: a group's parameters are fixed; add_param_group adds others")
        for name in OUTSIDE_GROUPS:
            if name in options:
                raise ValueError(not_in_a_group(name))
        # A stand-in checks a scheduled option against the others. Nesterov then allows a momentum that passes 0.
        schedules = {name: options[name] for name in SCHEDULABLE if callable(options.get(name))}
        options |= dict.fromkeys(schedules, 1.0)
        lr = options.pop("lr", DEFAULT)
        by_name = options.pop("lr_mult") if isinstance(options.get("lr_mult"), Mapping) else None
        settings = settle(common.rule, options)
        lr = check_rate(settings.default_lr if lr is DEFAULT else lr, device, common.rule.check_lr)
        self._check_against_the_rest(common, settings)
        return settings, lr, schedules, by_name

    def refresh(self, device: int) -> Change:
        """Check the view and take its values."""
        settings, lr, schedules, by_name = self.check(self.common, self.view, device)
        shown, factors = {**vars(settings.options), "lr": lr, **schedules}, self.factors
        if by_name is not self._by_name or (self._by_name is not None and self._by_name.edits):
            self._take_factors(by_name)
        self.schedules = schedules
        # The view shows the defaults too, and holds no list or plain dict that could change unseen.
        dict.update(self.view, shown if self._by_name is None else shown | {"lr_mult": self._by_name})
        self._unedited = self._unedited or shown
        change = self._take(settings, lr, {x: value for x, value in self._scheduled_values.items() if x in schedules})
        return change if factors is self.factors else Change.LAYOUT

    def follow_schedules(self, step: int, known: dict[int, float]) -> Change:
        """Take the schedules' values, each asked once for all groups."""
        for name, schedule in self.schedules.items():
            if id(schedule) not in known:
                known[id(schedule)] = scheduled_value(name, schedule, step)
        self._scheduled_values = {name: known[id(schedule)] for name, schedule in self.schedules.items()}
        return self._take(self.values.settings, self.values.lr, self._scheduled_values)

    def arrays(self) -> Any:
        return as_given(self.keys, self._params)

    def options(self) -> dict[str, Any]:
        """The view's options, in a form that would make this group again."""
        options = {name: value for name, value in self.view.items() if name not in ("params", *SAME_IN_ALL_GROUPS)}
        if options["clip_scope"] == "global" and options["clip_norm"] is not None:
            del options["clip_norm"]  # It is the whole optimizer's.
        return options

    def chosen(self) -> dict[str, Any]:
        """The options that the caller stated or has edited, apart from schedules and arrays."""
        plain = {name: x for name, x in self.view.items() if not (name == "params" or callable(x) or is_array(x))}
        unedited = {name: x for name, x in self._unedited.items() if not is_array(x)}
        return {name: x for name, x in plain.items() if name in self._stated or x != unedited.get(name)}

    def succeed(self, earlier: Group) -> None:
        """Take over the dicts that the caller may hold, and the record of what the caller chose."""
        if self._by_name is not None and earlier._by_name is not None:
            self._by_name = earlier._by_name.refilled(self._by_name)
            dict.update(self.view, lr_mult=self._by_name)
        self.view, self._stated = earlier.view.refilled(self.view), earlier._stated

    def named_in_errors(self) -> AbstractContextManager[None]:
        return errors_naming(f"param_groups[{self._number}]")

    def _take_factors(self, by_name: Mapping[Any, Any] | None) -> None:
        self.factors = check_factors(by_name or {}, self.keys, "this group")
        if by_name is not self._by_name:
            self._by_name = None if by_name is None else WatchedDict({}, self.view.on_edit)
        if self._by_name is not None:
            self._by_name.refilled(self.factors).edits = 0

    def _take(self, settings: Settings, lr: Rate, scheduled: Mapping[str, float]) -> Change:
        if varied := {name: value for name, value in scheduled.items() if name != "lr"}:
            settings = derive(settings.rule, Options(**vars(settings.options) | varied), settings.switches)
        self.values = StepValues(settings, scheduled.get("lr", lr))
        before, self.switches = self.switches, _joined(settings.switches, self.common.switches)
        return Change.VALUES if before == self.switches else Change.LAYOUT

    def _check_against_the_rest(self, common: Settings, settings: Settings) -> None:
        options = settings.options
        for name in SAME_IN_ALL_GROUPS:
            if getattr(options, name) != getattr(common.options, name):
                raise ValueError(not_in_a_group(name))
        for name in self._unedited.keys() & FIXED:
            if (value := getattr(options, name)) != self._unedited[name]:
                raise ValueError(f"{name}: expected it to stay {self._unedited[name]!r}, found {value!r}")
        if options.clip_scope == "global" and options.clip_norm != common.global_clip_norm:
            raise ValueError(GLOBAL_CLIP_IN_GROUP)
        if options.bounds:
            check_bounds(options.bounds, self._layouts, self._label)
        if options.state_dtype:
            check_state_dtype(options.state_dtype, self._layouts, self._label)

    def _label(self, at: int) -> str:
        return f"parameter {self.keys[at]!r}"


_joined = lru_cache(maxsize=256)(Switches.joined)


def not_in_a_group(name: str) -> str:
    return f"{name}: expected it as an option of the whole optimizer, found it in a group"


def as_given(keys: Sequence[Key], arrays: Iterable[Array]) -> dict[Key, Array] | list[Array]:
    """A group's "params" that have these keys, which are all names or all positions."""
    return dict(zip(keys, arrays, strict=True)) if keys and isinstance(keys[0], str) else list(arrays)


def scheduled_value(name: str, schedule: Schedule, step: int) -> float:
    value: Any = schedule(step)
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value.item()
    return non_negative(f"{name} from its schedule at {step}", value)


def check_factors(by_name: Mapping[Any, Any], keys: Iterable[Key], whose: str) -> dict[Key, float]:
    known = {key: key for key in keys} if by_name else {}  # np.int64(1) becomes 1
    for key in by_name:
        if key not in known:
            raise ValueError(f"lr_mult: expected a parameter of {whose}, found {key!r}{key_hint(key, known)}")
    return {known[key]: non_negative(f"lr_mult[{key!r}]", factor) for key, factor in by_name.items()}
