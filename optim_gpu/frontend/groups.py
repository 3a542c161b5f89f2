"""`opt.param_groups`: the dicts that the caller edits, and the checked groups for the engine that follow from them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np

from ..arrays.descriptors import Array, is_array
from ..arrays.layouts import HOST
from ..engine.parameters import Group, Parameters
from ..engine.per_parameter import PerParameter, for_keys, varying
from ..errors import errors_naming
from ..formats import state_format
from ..options import DEFAULT, OUTSIDE_GROUPS, SAME_IN_ALL_GROUPS, Key
from ..options.checks import check_rate, non_negative, positive
from ..plan.settings import Settings, settle
from ..rule import Rule
from .keys import Keys, as_given, keyed_arrays
from .watched import Edits, WatchedDict

#: A stand-in checks these against the other options. Nesterov then allows a momentum that passes 0.
LENIENT = ("lr", "momentum", "weight_decay")


def is_scheduled(value: object) -> bool:
    return callable(value) or (isinstance(value, tuple | list) and any(map(callable, value)))


def check_schedulable(rule: Rule, name: str) -> None:
    if name not in rule.schedulable:
        raise TypeError(f"{name}: expected a fixed value, since {rule.name} cannot follow a schedule for it; found one")


def scheduled_value(rule: Rule, name: str, schedule: Any, step: int) -> Any:
    def at_step(item: Any) -> Any:
        value = item(step) if callable(item) else item
        return value.item() if isinstance(value, np.ndarray) and value.ndim == 0 else value

    label = f"{name} from its schedule at {step}"
    value = at_step(schedule) if callable(schedule) else tuple(map(at_step, schedule))
    if name in LENIENT or value is None:
        return non_negative(label, value)
    return positive(label, value) if name == "grad_scale" else rule.all_options[name].check(label, value)


def stand_in(rule: Rule, name: str, schedule: Any) -> Any:
    """The value that takes a schedule's place while its group is checked."""
    return 1.0 if name in LENIENT and callable(schedule) else scheduled_value(rule, name, schedule, 0)


_GLOBAL_CLIP_IN_GROUP = (
    "clip_norm: expected a global one as an option of the whole optimizer, found it in a group. "
    "Assign to opt.clip_norm, or give the group its own with clip_scope='array'"
)


def _not_in_a_group(name: str) -> ValueError:
    return ValueError(f"{name}: expected it as an option of the whole optimizer, found it in a group")


def is_callers(name: str, value: Any) -> bool:
    """Whether an option has a schedule or an array, which a load leaves in its place."""
    return is_scheduled(value) or is_array(value) or any(each.has_arrays for each in varying({name: value}))


class ParamGroup:
    """One group. `view` is the dict that the caller edits, and the other attributes hold what was last accepted."""

    checked: Group  #: what the engine has

    def __init__(self, number: int, positions: range, options: Mapping[str, Any], edits: Edits) -> None:
        self.number, self._positions, self._edits = number, positions, edits
        self.view = WatchedDict(options, edits, edits.options, number)
        self.watched: dict[str, WatchedDict] = {}  #: the view's dicts by key, under the names of their operands
        self.schedules: dict[str, Any] = {}
        self._arrays, self._stated = options["params"], set(options)
        self._unedited: dict[str, Any] = {}  #: the options as they were first accepted

    def check(
        self, params: Parameters, common: Settings, view: Mapping[str, Any], known: Collection[Key] | None = None
    ) -> tuple[Group, dict[str, Any], list[PerParameter]]:
        """Check a view, and change nothing. Return the engine's group, the schedules, and what goes by parameter.

        The `known` keys, which dicts may have, are by default the group's own.
        """
        options, rule = dict(view), common.rule
        if options.pop("params", None) is not self._arrays:
            raise ValueError("params: a group's parameters are fixed; add_param_group and replace change them")
        for name in options.keys() & OUTSIDE_GROUPS:
            raise _not_in_a_group(name)
        for name in rule.held_by:
            if callable(options.get(name)):
                check_schedulable(rule, name)
        schedules = {
            name: tuple(x) if type(x) is list else x
            for name, x in options.items()
            if type(x) is not float and name in rule.schedulable and is_scheduled(x)
        }
        options |= {name: stand_in(rule, name, schedule) for name, schedule in schedules.items()}
        keys = known or params.keys[self._positions.start : self._positions.stop]
        per_parameter = [each.checked(keys, "this group") for each in varying(options, rule)]
        options |= {each.name: each.common for each in per_parameter}
        lr = options.pop("lr", DEFAULT)
        settings = settle(rule, options)
        lr = check_rate(settings.default_lr if lr is DEFAULT else lr, params.device, rule.check_lr)
        for name in schedules.keys() & rule.all_options.keys():
            if (flag := rule.all_options[name].free_under) and not rule.is_free(name, settings.options):
                raise ValueError(f"{name}: expected a fixed value, or else {flag}=True; found a schedule")
        self._check_against_the_rest(common, settings, schedules.get("clip_norm", settings.options.clip_norm))
        earlier = self.checked if self._unedited else None
        group = Group(params, self._positions, settings, lr, common.switches, per_parameter, earlier)
        return group, schedules, per_parameter

    def _check_against_the_rest(self, common: Settings, settings: Settings, clip_norm: object) -> None:
        """Check what must agree with the other groups, or stay as it was."""
        options = settings.options
        for name in SAME_IN_ALL_GROUPS:
            if getattr(options, name) != getattr(common.options, name):
                raise _not_in_a_group(name)
        for name in self._unedited.keys() & {*common.rule.fixed}:
            if (value := getattr(options, name)) != self._unedited[name]:
                raise ValueError(f"{name}: expected it to stay {self._unedited[name]!r}, found {value!r}")
        earlier = self.checked.switches if self._unedited else settings.switches
        if state_format(options.state_dtype).dtype and settings.switches.narrowest != earlier.narrowest:
            raise ValueError(
                f"state_dtype: expected None for an edit that needs other formats, found {options.state_dtype!r}"
            )
        if options.clip_scope == "global" and clip_norm != common.global_clip_norm:
            raise ValueError(_GLOBAL_CLIP_IN_GROUP)

    def accept(self, params: Parameters, common: Settings, known: Collection[Key] | None = None) -> Group:
        """Check the view and take its values. Return the group that the engine is to have."""
        group, schedules, per_parameter = self.check(params, common, self.view, known)
        # The view shows the defaults too, and holds no list or plain dict that could change unseen.
        shown = vars(group.options) | schedules
        dict.update(self.view, shown | self._watching(per_parameter, self))
        self._unedited = self._unedited or shown
        latest = {name: getattr(self.checked.options, name) for name in schedules.keys() & self.schedules}
        if running := {name: x for name, x in latest.items() if not is_array(x)}:  # A table's is on the GPU.
            group = group.with_values(running, params)  # These schedules' latest values stay until the next step.
        self.checked, self.schedules = group, schedules
        return group

    def _watching(self, per_parameter: Iterable[PerParameter], earlier: ParamGroup) -> dict[str, Any]:
        """These options with dicts that report their edits. The `earlier` ones that the caller may hold live on."""
        held, self.watched, shown = earlier.watched, {}, {}
        for option in per_parameter:
            (given,), parts = PerParameter.among({option.name: self.view[option.name]}), list(option.parts)
            for side, operand in enumerate(option.operands):
                if isinstance(given.parts[side], Mapping):
                    stays = operand in held and (earlier is not self or given.parts[side] is held[operand])
                    journal = self._edits.by_key[option.name]
                    watched = held[operand] if stays else WatchedDict({}, self._edits, journal, self.number)
                    parts[side] = self.watched[operand] = watched.refilled(parts[side])
            shown[option.name] = type(option)(parts).value
        return shown

    def succeed(self, earlier: ParamGroup) -> None:
        """Take over the dicts that the caller may hold, and the record of what the caller chose."""
        dict.update(self.view, self._watching(varying(self.view), earlier))
        self.view, self._stated = earlier.view.refilled(self.view), earlier._stated

    def put_array(self, at: int, array: Array) -> Array:
        """Show another array as the parameter at this position among all. Return the one that was there."""
        arrays = list(self._arrays)
        at -= self._positions.start
        earlier, arrays[at] = arrays[at], array
        self._arrays = tuple(arrays)
        dict.__setitem__(self.view, "params", self._arrays)
        return earlier

    def arrays(self) -> Any:
        """The parameters, as a constructor takes them under "params"."""
        return as_given(self.checked.keys, self._arrays)

    def own_options(self) -> dict[str, Any]:
        """The view's options, as a constructor takes them in a group."""
        options = {name: value for name, value in self.view.items() if name not in ("params", *SAME_IN_ALL_GROUPS)}
        if options["clip_scope"] == "global" and options["clip_norm"] is not None:
            del options["clip_norm"]  # It is the whole optimizer's.
        return options

    def chosen(self) -> dict[str, Any]:
        """The options that the caller stated or has edited, apart from schedules and arrays."""
        plain = {x: value for x, value in self.view.items() if x != "params" and not is_callers(x, value)}
        unedited = {name: x for name, x in self._unedited.items() if not is_array(x)}
        return {name: x for name, x in plain.items() if name in self._stated or x != unedited.get(name)}

    def named_in_errors(self) -> AbstractContextManager[None]:
        return errors_naming(f"param_groups[{self.number}]")


class ParamGroups(list[ParamGroup]):
    """All of an optimizer's groups, with what they share and the engine's `params` that they have made."""

    def __init__(
        self,
        common: Settings,
        groups: Iterable[Mapping[str, Any]],
        defaults: Mapping[str, Any],
        edits: Edits,
        expected_device: int = HOST,
    ) -> None:
        self.common, self.edits = common, edits  # `common` has what all groups must agree with.
        self.defaults = dict(defaults)  #: the options that were given for all groups
        self.params, self.keys = Parameters(common.rule, expected_device), Keys()
        self.views: tuple[dict[str, Any], ...] = ()
        self._extend(groups)
        for each in varying(defaults):
            self.defaults[each.name] = each.checked(self.params.keys, "this optimizer").value
        # Later groups inherit the defaults, so they must be valid even if no group uses them yet.
        checked = self.inherited()
        self.defaults.update({name: checked[name] for name in defaults})

    def inherited(self) -> Mapping[str, Any]:
        """Every option of a group that states none."""
        group = ParamGroup(0, range(0), {**self.defaults, "params": ()}, Edits())
        group.accept(self.params, self.common, self.params.keys)
        return group.view

    def succeed(self, earlier: ParamGroups) -> None:
        """Take the place of other groups of the same parameters, as after a load."""
        for group, before in zip(self, earlier, strict=True):
            group.succeed(before)
        self.views, self.keys = earlier.views, earlier.keys
        self.params.put_scale(earlier.params.grad_scale)
        if self.edits.locked:  # The numbers are the same, and a graph's program has uploaded this table.
            self.params.values = earlier.params.values
            for group, before in zip(self, earlier, strict=True):
                group.checked.options.lr = before.checked.options.lr  # A table's stays where the graph writes it.

    @contextmanager
    def adding(self, group: Mapping[str, Any]) -> Iterator[None]:
        """Add a group, and take it away again if it, or the block, raises."""
        count, number = len(self.params.keys), len(self)
        try:
            self._extend([group])
            yield
        except BaseException:
            self.params.truncate(count, number)
            del self[number:], self.keys.keys[count:]
            self.views = self.views[:number]
            raise

    @contextmanager
    def replacing(self, at: int, given: Array, *described: Any) -> Iterator[None]:
        """Put another array in a parameter's place, and the old one back if its group, or the block, raises."""
        group = self[self.params.group_of[at]]
        earlier, earlier_described = group.put_array(at, given), self.params.put_array(at, *described)
        try:
            group.check(self.params, self.common, group.view)
            yield
        except BaseException:
            group.put_array(at, earlier)
            self.params.put_array(at, *earlier_described)
            raise
        self.edits.groups.add(group.number)  # Its bounds are rounded to the new dtype.

    def _extend(self, groups: Iterable[Mapping[str, Any]]) -> None:
        first, stated, named = len(self.params.keys), list(groups), list[tuple[Key, Array]]()
        members = []
        for own in stated:
            members.append(keyed_arrays(own, first + len(named)))
            named += members[-1].items()
        self.params.add_arrays(named)
        self.keys.add_keys(self.params.keys[first:])
        for own, arrays in zip(stated, members, strict=True):
            self._add_group(own, arrays)
        self.views += tuple(group.view for group in self[len(self.views) :])

    def _add_group(self, own: Mapping[str, Any], arrays: dict[Key, Array]) -> None:
        """The group takes from `defaults` the options that it does not state."""
        options = {**for_keys(self.defaults, arrays), **own, "params": tuple(arrays.values())}
        first = len(self.params.group_of)
        group = ParamGroup(len(self), range(first, first + len(arrays)), options, self.edits)
        with group.named_in_errors() if len(own) > 1 else nullcontext():
            if own.get("clip_norm") is not None and options.get("clip_scope", "global") == "global":
                raise ValueError(_GLOBAL_CLIP_IN_GROUP)
            for name in own.keys() & SAME_IN_ALL_GROUPS:
                raise _not_in_a_group(name)
            self.params.add_group(group.accept(self.params, self.common))
        self.append(group)
