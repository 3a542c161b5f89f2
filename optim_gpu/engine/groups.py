"""A parameter group: the caller's editable dict, and the checked values that follow from it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any

import numpy as np

from ..arrays.descriptors import Array, Layout, is_array
from ..errors import errors_naming
from ..options.checks import Rate, check_rate, non_negative
from ..options.naming import key_hint
from ..options.table import DEFAULT, FIXED, OUTSIDE_GROUPS, SAME_IN_ALL_GROUPS, Key, Schedule, Switches
from ..plan.checks import check_bounds, check_state_dtype
from ..plan.settings import Settings, derive, settle
from ..plan.values import with_rate
from ..rule import Options
from .edits import Edits, WatchedDict

SCHEDULABLE = ("lr", "momentum", "weight_decay")
GLOBAL_CLIP_IN_GROUP = (
    "clip_norm: expected a global one as an option of the whole optimizer, found it in a group. "
    "Assign to opt.clip_norm, or give the group its own with clip_scope='array'"
)


class Group:
    """`view` is the caller's to edit. The other attributes hold what was last accepted."""

    settings: Settings  #: from the last check of the whole group
    options: Options  #: those, with `lr` and with the numbers that have been overwritten since

    def __init__(
        self,
        common: Settings,
        number: int,
        first: int,
        keys: Sequence[Key],
        layouts: Sequence[Layout | None],
        options: Mapping[str, Any],
        edits: Edits,
    ) -> None:
        """`first` is the position of its first parameter."""
        self.common, self.number, self.first, self.keys, self._layouts = common, number, first, keys, layouts
        self._stated, self._unedited = set(options), dict[str, Any]()
        self._params, self._edits = options["params"], edits
        self.view = WatchedDict(options, edits, edits.options, number)
        self.by_key: WatchedDict | None = None  #: the view's `lr_mult`, if that is a dict
        self.factors: dict[Key, float] = {}  #: from that
        self.switches = Switches()  #: those of the whole optimizer included
        self.schedules: dict[str, Schedule] = {}
        self.indirect: set[str] = set()  #: the options for which the view has a schedule or a dict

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
        by_key = options.pop("lr_mult") if isinstance(options.get("lr_mult"), Mapping) else None
        settings = settle(common.rule, options)
        lr = check_rate(settings.default_lr if lr is DEFAULT else lr, device, common.rule.check_lr)
        self._check_against_the_rest(common, settings)
        return settings, lr, schedules, by_key

    def refresh(self, device: int) -> None:
        """Check the view and take its values."""
        settings, lr, schedules, by_key = self.check(self.common, self.view, device)
        self.factors = check_factors(by_key or {}, self.keys, "this group")
        if by_key is not self.by_key:
            self.by_key = None if by_key is None else WatchedDict({}, self._edits, self._edits.factors, self.number)
        # The view shows the defaults too, and holds no list or plain dict that could change unseen.
        shown = {**vars(settings.options), "lr": lr, **schedules}
        dict.update(
            self.view, shown if self.by_key is None else shown | {"lr_mult": self.by_key.refilled(self.factors)}
        )
        self._unedited = self._unedited or shown
        scheduled = {name: getattr(self.options, name) for name in schedules if name in self.schedules}
        self.schedules, self.indirect = schedules, {*schedules, *["lr_mult"] * (by_key is not None)}
        self._take(settings, {"lr": lr} | scheduled)

    def vary(self, name: str, value: float) -> None:
        """Take a schedule's value that may change which state is needed."""
        self._take(self.settings, vars(self.options) | {name: value})

    def listed_factors(self) -> list[float]:
        return [self.factors.get(key, 1.0) for key in self.keys] if self.factors else [1.0] * len(self.keys)

    def arrays(self) -> Any:
        return as_given(self.keys, self._params)

    def remaking(self) -> dict[str, Any]:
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
        if self.by_key is not None and earlier.by_key is not None:
            self.by_key = earlier.by_key.refilled(self.by_key)
            dict.update(self.view, lr_mult=self.by_key)
        self.view, self._stated = earlier.view.refilled(self.view), earlier._stated

    def named_in_errors(self) -> AbstractContextManager[None]:
        return errors_naming(f"param_groups[{self.number}]")

    def _take(self, settings: Settings, values: dict[str, Any]) -> None:
        """`values` has the rate, and may have other numbers in place of those of the settings."""
        lr = values.pop("lr")
        if values:
            settings = derive(settings.rule, Options(**vars(settings.options) | values), settings.switches)
        switches = _joined(settings.switches, self.common.switches)
        self.settings, self.options, self.switches = settings, with_rate(settings.options, lr), switches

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


def check_factors(by_key: Mapping[Any, Any], keys: Iterable[Key], whose: str) -> dict[Key, float]:
    known = {key: key for key in keys} if by_key else {}  # np.int64(1) becomes 1
    for key in by_key:
        if key not in known:
            raise ValueError(f"lr_mult: expected a parameter of {whose}, found {key!r}{key_hint(key, known)}")
    return {known[key]: non_negative(f"lr_mult[{key!r}]", factor) for key, factor in by_key.items()}
