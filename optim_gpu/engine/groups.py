"""A parameter group: the caller's editable dict, and the checked values that follow from it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..arrays.descriptors import Array, Layout, is_array
from ..errors import CaptureError, errors_naming
from ..options.checks import Rate, check_rate, flag, non_negative
from ..options.naming import key_hint
from ..options.table import DEFAULT, Key, Schedule
from ..plan.checks import check_bounds, check_state_dtype
from ..plan.planner import Member, Tuning
from ..plan.settings import Settings, derive, settle
from ..rule import Options, Rule
from ..scaler import LossScaler

SCHEDULABLE = ("lr", "momentum", "weight_decay")
#: A convention's defaults have been filled in, and the formats have shaped the state.
FIXED = ("convention", "rounding", "state_dtype")
OUTSIDE_GROUPS = ("backend", "grad_scale", "skip_nonfinite")
GLOBAL_CLIP_IN_GROUP = (
    "clip_norm: expected a global one as an option of the whole optimizer, found it in a group. "
    "Assign to opt.clip_norm, or give the group its own with clip_scope='array'"
)
SEED_IN_GROUP = "seed: expected it as an option of the whole optimizer, found it in a group"


class Whole(NamedTuple):
    """What belongs to the whole optimizer, and so to every group alike."""

    rule: Rule
    scaled: bool  #: there is a `grad_scale`
    skip_nonfinite: bool
    clip_norm: float | None  #: the global one
    seed: int
    measured: bool = False  #: the gradients' norms are taken even if no group here asks for them

    @classmethod
    def of(cls, rule: Rule, defaults: Mapping[str, Any], grad_scale: object, skip_nonfinite: object) -> Whole:
        skips = flag("skip_nonfinite", skip_nonfinite) or isinstance(grad_scale, LossScaler)
        own = settle(
            rule, {name: defaults[name] for name in ("clip_norm", "clip_scope", "seed") if name in defaults}
        ).options
        return cls(rule, grad_scale is not None, skips, own.clip_norm if own.clip_scope == "global" else None, own.seed)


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
    """`view` is the caller's to edit. `tuning`, `members` and `schedules` hold what was last accepted."""

    tuning: Tuning
    members: list[Member]

    def __init__(
        self,
        whole: Whole,
        number: int,
        keys: Sequence[Key],
        layouts: Sequence[Layout | None],
        options: Mapping[str, Any],
        edits: Edits,
    ) -> None:
        self.whole, self._number, self.keys, self._layouts = whole, number, keys, layouts
        self._stated, self._unedited = set(options), dict[str, Any]()
        self._params = options["params"]
        self._fixed: dict[str, Any] = {}
        self.view = WatchedDict(options, partial(edits.note, number))
        self.schedules: dict[str, Schedule] = {}
        self._scheduled_values: dict[str, float] = {}
        self._by_name: WatchedDict | None = None
        self._planned_for: tuple[Any, ...] = ()

    def check(
        self, whole: Whole, view: Mapping[str, Any], device: int
    ) -> tuple[Settings, Rate, dict[str, Schedule], Mapping[Any, Any] | None]:
        """What such a view would give: settings, a learning rate, schedules, and `lr_mult` by key."""
        options = dict(view)
        if options.pop("params", None) is not self._params:
            raise ValueError("params: a group's parameters are fixed; add_param_group adds others")
        for name in OUTSIDE_GROUPS:
            if name in options:
                raise ValueError(f"{name}: expected it as an option of the whole optimizer, found it in a group")
        # A stand-in checks a scheduled option against the others. Nesterov then allows a momentum that passes 0.
        schedules = {name: options[name] for name in SCHEDULABLE if callable(options.get(name))}
        options |= dict.fromkeys(schedules, 1.0)
        lr = options.pop("lr", DEFAULT)
        by_name = options.pop("lr_mult") if isinstance(options.get("lr_mult"), Mapping) else None
        settings = settle(whole.rule, options)
        lr = check_rate(settings.default_lr if lr is DEFAULT else lr, device, whole.rule.check_lr)
        self._check_against_the_rest(whole, settings.options)
        return settings, lr, schedules, by_name

    def refresh(self, device: int) -> bool:
        """Check the view and take its values. Return whether they call for another plan."""
        settings, lr, schedules, by_name = self.check(self.whole, self.view, device)
        shown = {**vars(settings.options), "lr": lr, **schedules}
        if by_name is not self._by_name or (self._by_name is not None and self._by_name.edits):
            self._take_factors(by_name)
        self.schedules = schedules
        # The view shows the defaults too, and holds no list or plain dict that could change unseen.
        dict.update(self.view, shown if self._by_name is None else shown | {"lr_mult": self._by_name})
        self._unedited = self._unedited or shown
        values = {name: value for name, value in self._scheduled_values.items() if name in schedules}
        return self._take(Tuning(settings, lr), values)

    def follow_schedules(self, step: int, known: dict[int, float]) -> bool:
        """Take the schedules' values, each asked once for all groups. Return whether they call for another plan."""
        for name, schedule in self.schedules.items():
            if id(schedule) not in known:
                known[id(schedule)] = scheduled_value(name, schedule, step)
        self._scheduled_values = {name: known[id(schedule)] for name, schedule in self.schedules.items()}
        return self._take(self.tuning, self._scheduled_values)

    def arrays(self) -> Any:
        return as_given(self.keys, self._params)

    def options(self) -> dict[str, Any]:
        """The view's options, in a form that would make this group again."""
        options = {name: value for name, value in self.view.items() if name not in ("params", "seed")}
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
        factors = check_factors(by_name or {}, self.keys, "this group")
        if by_name is not self._by_name:
            self._by_name = None if by_name is None else WatchedDict({}, self.view.on_edit)
        if self._by_name is not None:
            self._by_name.refilled(factors).edits = 0
        self._planned_for = ()

    def _take(self, tuning: Tuning, values: Mapping[str, float]) -> bool:
        whole, settings = self.whole, tuning.settings
        if varied := {name: value for name, value in values.items() if name != "lr"}:
            settings = derive(whole.rule, Options(**vars(settings.options) | varied))
        self.tuning = Tuning(settings, values.get("lr", tuning.lr))
        if (demands := (settings.needs, settings.switches, whole.scaled, whole.skip_nonfinite)) == self._planned_for:
            return False
        self._list_members(settings)
        self._planned_for = demands
        return True

    def _list_members(self, settings: Settings) -> None:
        whole, switches = self.whole, settings.switches
        factors: Mapping[Key, float] = self._by_name or {}
        switches = switches._replace(
            conditioned=switches.conditioned or whole.scaled or whole.skip_nonfinite,
            measured=switches.measured or whole.measured or whole.skip_nonfinite,
        )
        usual = Member(self._number, 1.0, switches)
        self.members = [usual._replace(lr_mult=factors[key]) if key in factors else usual for key in self.keys]

    def _check_against_the_rest(self, whole: Whole, options: Options) -> None:
        for name in FIXED:
            if (value := getattr(options, name)) != self._fixed.setdefault(name, value):
                raise ValueError(f"{name}: expected it to stay {self._fixed[name]!r}, found {value!r}")
        if options.seed != whole.seed:
            raise ValueError(SEED_IN_GROUP)
        if options.clip_scope == "global" and options.clip_norm != whole.clip_norm:
            raise ValueError(GLOBAL_CLIP_IN_GROUP)
        if options.bounds:
            check_bounds(options.bounds, self._layouts, self._label)
        if options.state_dtype:
            check_state_dtype(options.state_dtype, self._layouts, self._label)

    def _label(self, at: int) -> str:
        return f"parameter {self.keys[at]!r}"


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
