"""A parameter group: the caller's editable dict, and the checked values that follow from it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any, NamedTuple

from ..arrays.descriptors import Array, Layout, is_array
from ..errors import errors_naming
from ..formats import state_format
from ..options.checks import Rate, check_rate
from ..options.table import DEFAULT, OUTSIDE_GROUPS, SAME_IN_ALL_GROUPS, Key, Switches
from ..plan.checks import check_bounds, check_rates_by_element, check_state_dtype
from ..plan.settings import Settings, derive, settle, with_rate
from ..rule import Options
from .by_key import PARTS, ByKey, for_all, goes_by_key, has_arrays, parts_of, resolved, with_known_keys
from .edits import Edits, WatchedDict
from .scheduling import check_schedulable, is_scheduled, stand_in

GLOBAL_CLIP_IN_GROUP = (
    "clip_norm: expected a global one as an option of the whole optimizer, found it in a group. "
    "Assign to opt.clip_norm, or give the group its own with clip_scope='array'"
)


class Checked(NamedTuple):
    """The result of checking a group's dict."""

    settings: Settings
    lr: Rate
    schedules: dict[str, Any]
    keyed: dict[str, Any]  #: `lr_mult` and `bounds`, if they have a dict or an array
    own: ByKey


class Group:
    """A parameter group. `view` is the dict that the caller edits. The other attributes hold what was last accepted."""

    settings: Settings  #: from the last check of the whole group
    options: Options  #: those, with `lr` and with the numbers that have been overwritten since

    def __init__(
        self,
        common: Settings,
        number: int,
        first: int,
        keys: Sequence[Key],
        layouts: list[Layout | None],
        options: Mapping[str, Any],
        edits: Edits,
    ) -> None:
        """`first` is the position of its first parameter."""
        self.common, self.number, self.first, self.keys, self._layouts = common, number, first, keys, layouts
        self._stated, self._unedited = set(options), dict[str, Any]()
        self._params, self._edits = options["params"], edits
        self.view = WatchedDict(options, edits, edits.options, number)
        self.watched: dict[str, WatchedDict] = {}  #: the view's dicts by key, under the names of their operands
        self.own = ByKey({}, {}, {})
        self.switches = Switches()  #: those of the whole optimizer included
        self.schedules: dict[str, Any] = {}
        self.indirect: set[str] = set()  #: the options for which the view has a schedule, a dict or an array

    def check(self, common: Settings, view: Mapping[str, Any], device: int) -> Checked:
        options, rule = dict(view), common.rule
        if options.pop("params", None) is not self._params:
            raise ValueError("params: a group's parameters are fixed; add_param_group and replace change them")
        for name in OUTSIDE_GROUPS:
            if name in options:
                raise ValueError(not_in_a_group(name))
        for name in rule.held_by:
            if callable(options.get(name)):
                check_schedulable(rule, name)
        schedules = {
            name: tuple(x) if type(x) is list else x
            for name, x in options.items()
            if type(x) is not float and name in rule.schedulable and is_scheduled(x)
        }
        options |= {name: stand_in(rule, name, schedule) for name, schedule in schedules.items()}
        keyed = {
            x: with_known_keys(x, options[x], self.keys, "this group") for x in PARTS if goes_by_key(x, options.get(x))
        }
        options |= {name: for_all(name, value) for name, value in keyed.items()}
        lr = options.pop("lr", DEFAULT)
        settings = settle(rule, options)
        lr = check_rate(settings.default_lr if lr is DEFAULT else lr, device, rule.check_lr)
        for name in schedules.keys() & rule.all_options.keys():
            if (flag := rule.all_options[name].free_under) and not rule.is_free(name, settings.options):
                raise ValueError(f"{name}: expected a fixed value, or else {flag}=True; found a schedule")
        self._check_against_the_rest(common, settings, schedules.get("clip_norm", settings.options.clip_norm))
        self._check_against_the_arrays(settings, "bounds" in keyed)
        if has_arrays("lr_mult", keyed.get("lr_mult")):
            check_rates_by_element(rule)
        layouts: Any = dict(zip(self.keys, self._layouts, strict=False)) if keyed else {}
        return Checked(settings, lr, schedules, keyed, resolved(keyed, layouts, settings.switches.modulus, self.own))

    def refresh(self, device: int) -> None:
        """Check the view and take its values."""
        settings, lr, schedules, keyed, self.own = self.check(self.common, self.view, device)
        # The view shows the defaults too, and holds no list or plain dict that could change unseen.
        shown = {**vars(settings.options), "lr": lr, **schedules}
        dict.update(self.view, shown | self._watching(keyed))
        self._unedited = self._unedited or shown
        scheduled = {name: getattr(self.options, name) for name in schedules if name in self.schedules}
        self.schedules, self.indirect = schedules, {*schedules, *keyed}
        self._take(settings, {"lr": lr} | scheduled)

    def _watching(self, keyed: Mapping[str, Any], earlier: Group | None = None) -> dict[str, Any]:
        """The options with dicts that report their edits. Those that the caller may hold go on doing so."""
        held, self.watched, shown = (earlier or self).watched, {}, {}
        for name, value in keyed.items():
            parts = list(parts_of(name, value))
            for number, (row, given) in enumerate(zip(PARTS[name], parts_of(name, self.view[name]), strict=True)):
                if isinstance(given, Mapping):
                    journal = self._edits.factors if name == "lr_mult" else self._edits.limits
                    stays = row in held and (earlier or given is held[row])
                    watched = held[row] if stays else WatchedDict({}, self._edits, journal, self.number)
                    parts[number] = self.watched[row] = watched.refilled(parts[number])
            shown[name] = tuple(parts) if name == "bounds" else parts[0]
        return shown

    def vary(self, name: str, value: Any) -> None:
        """Take a schedule's value that changes more than its own numbers."""
        if name == "bounds":
            check_bounds(value, self._layouts, self._label, modulus=self.switches.modulus)
        self._take(self.settings, vars(self.options) | {name: value})

    def put(self, at: int, array: Array, layout: Layout) -> None:
        """Replace its parameter at this position among all."""
        at -= self.first
        self._params, self._layouts[at] = (*self._params[:at], array, *self._params[at + 1 :]), layout
        dict.__setitem__(self.view, "params", self._params)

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
        plain = {x: value for x, value in self.view.items() if x != "params" and not is_callers(x, value)}
        unedited = {name: x for name, x in self._unedited.items() if not is_array(x)}
        return {name: x for name, x in plain.items() if name in self._stated or x != unedited.get(name)}

    def succeed(self, earlier: Group) -> None:
        """Take over the dicts that the caller may hold, and the record of what the caller chose."""
        dict.update(
            self.view,
            self._watching({x: self.view[x] for x in PARTS if x in self.indirect - {*self.schedules}}, earlier),
        )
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

    def _check_against_the_rest(self, common: Settings, settings: Settings, clip_norm: object) -> None:
        options = settings.options
        for name in SAME_IN_ALL_GROUPS:
            if getattr(options, name) != getattr(common.options, name):
                raise ValueError(not_in_a_group(name))
        for name in self._unedited.keys() & {*common.rule.fixed}:
            if (value := getattr(options, name)) != self._unedited[name]:
                raise ValueError(f"{name}: expected it to stay {self._unedited[name]!r}, found {value!r}")
        earlier = self.switches if self._unedited else settings.switches
        if state_format(options.state_dtype).dtype and settings.switches.narrowest != earlier.narrowest:
            raise ValueError(
                f"state_dtype: expected None for an edit that needs other formats, found {options.state_dtype!r}"
            )
        if options.clip_scope == "global" and clip_norm != common.global_clip_norm:
            raise ValueError(GLOBAL_CLIP_IN_GROUP)

    def _check_against_the_arrays(self, settings: Settings, bounds_by_key: bool) -> None:
        options = settings.options
        if options.bounds and not bounds_by_key:
            check_bounds(options.bounds, self._layouts, self._label, modulus=settings.switches.modulus)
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


def is_callers(name: str, value: Any) -> bool:
    """Whether an option has a schedule or an array, which a load leaves in its place."""
    return is_scheduled(value) or is_array(value) or has_arrays(name, value)
