"""The parameters that an engine steps, their groups' checked options, and the table of numbers that kernels read."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from ..arrays.descriptors import Array, Descriptors, describe
from ..arrays.layouts import HOST
from ..errors import shown
from ..options import Key, Switches
from ..options.checks import Rate
from ..options.names import key_hint
from ..plan.checks import check_array, check_bounds, check_real, check_state_dtype
from ..plan.pieces import Shard, check_matrices
from ..plan.settings import Settings, Values, derive, with_rate
from ..rule import Rule
from ..rule.parts import Options
from .per_parameter import ByKey, PerParameter, check_rule_takes

_joined = lru_cache(maxsize=256)(Switches.joined)


class Group:
    """Some adjacent parameters and their options. Making one checks those options against the arrays."""

    def __init__(
        self,
        params: Parameters,
        positions: range,
        settings: Settings,
        lr: Rate,
        common: Switches,
        per_parameter: Sequence[PerParameter] = (),
        earlier: Group | None = None,
    ) -> None:
        """`common` is on in all of an optimizer's groups. What the `earlier` group accepted is not read again."""
        self.positions, self.keys, self._common = positions, params.keys[positions.start : positions.stop], common
        self.varying = {each.name for each in per_parameter}  #: the options that have dicts or arrays
        self._take(settings, lr)
        layouts: Any = params.arrays.layouts[positions.start : positions.stop]
        if "bounds" not in self.varying:
            self._check_bounds(params)
        if settings.options.state_dtype:
            check_state_dtype(settings.options.state_dtype, layouts, params.label, positions.start)
        if settings.rule.transform:
            shapes = {params.shards.get(at, own).shape: at for at, own in zip(positions, layouts, strict=True)}
            for shape, at in shapes.items():
                check_matrices(settings.rule, settings.switches, shape, params.label(at))
        check_rule_takes(settings.rule, per_parameter)
        by_key = dict(zip(self.keys, layouts, strict=True)) if per_parameter else {}
        self.by_key: ByKey = ByKey.of(
            per_parameter, by_key, settings.switches.modulus, earlier.by_key if earlier else None
        )

    def _take(self, settings: Settings, lr: Rate) -> None:
        self.settings = settings
        #: The settings' options with `lr`. `Parameters.overwrite` changes their numbers in place.
        self.options = with_rate(settings.options, lr)
        self.switches = _joined(settings.switches, self._common)

    def _check_bounds(self, params: Parameters) -> None:
        if self.options.bounds:
            layouts = params.arrays.layouts[self.positions.start : self.positions.stop]
            check_bounds(self.options.bounds, layouts, params.label, self.positions.start, self.switches.modulus)

    def with_values(self, values: Mapping[str, Any], params: Parameters) -> Group:
        """A copy with other values, which have passed their options' own checks."""
        options, group = vars(self.options) | dict(values), copy.copy(self)
        lr = options.pop("lr")
        group._take(derive(self.settings.rule, Options(**options), self.settings.switches), lr)
        if "bounds" in values:
            group._check_bounds(params)
        return group


def held_by_state(rule: Rule, name: str, old: object, new: object, whose: str, loaded: bool = False) -> ValueError:
    """The refusal of a new value for an option in `Rule.held_by`, in an edit or beside `loaded` state."""
    state = rule.held_by[name]
    if loaded:
        expected = f"the saved {shown(old)} for {whose}, whose {state} means something else under another"
    else:
        expected = f"it to stay {old} until a reset(), since the {state} of {whose} was made with that"
    return ValueError(f"{name}: expected {expected}; found {shown(new)}")


class Parameters:
    """The weights by position, and their groups. Adding to them extends the lists in place."""

    def __init__(self, rule: Rule, expected_device: int = HOST) -> None:
        """The expected device counts until there is an array."""
        self.rule, self._expected_device = rule, expected_device
        self.keys: list[Key] = []
        self.positions: dict[Key, int] = {}
        self.arrays = Descriptors([], [], [])
        self.groups: list[Group] = []
        self.group_of: list[int] = []  #: each parameter's group number
        self.shards: dict[int, Shard] = {}  #: by position: those whose matrices ranks divide among them
        self.grad_scale: float | Array = 1.0
        self._values: Values | None = None

    @property
    def device(self) -> int:
        first = self.arrays.layouts[0] if self.keys else None
        return first.device if first else self._expected_device

    def label(self, at: int) -> str:
        return f"parameter {self.keys[at]!r}"

    def position_of(self, key: Key) -> int:
        if key not in self.positions:
            raise ValueError(f"key: expected a parameter's, found {shown(key)}{key_hint(key, self.positions)}")
        return self.positions[key]

    def group_at(self, at: int) -> Group:
        return self.groups[self.group_of[at]]

    def option_arrays(self) -> dict[tuple[str, int], Array]:
        """The arrays in `lr_mult`, `bounds` and `l1`, by operand and position."""
        found = (item for group in self.groups for item in group.by_key.arrays.items())
        return {(operand, self.positions[key]): array for (operand, key), (_, array) in found}

    def add_arrays(self, named: Sequence[tuple[Key, Array]]) -> None:
        """Check and add weights. `add_group` then gives them their options."""
        first = len(self.keys)
        for key, _ in named:
            if key in self.positions:
                raise ValueError(f"params: expected each name once, found {shown(key)} again")
            self.positions[key] = len(self.keys)
            self.keys.append(key)
        added = describe([array for _, array in named], lambda at: self.label(first + at), lambda _: True)
        for column, more in zip(self._columns, added, strict=False):
            column += more
        device, checked = next((layout.device for layout in self.arrays.layouts if layout), HOST), set()
        for at, layout in enumerate(added.layouts, first):
            if layout is None:
                raise TypeError(f"{self.label(at)}: expected a NumPy or CuPy array, found None")
            if layout not in checked:
                check_array(layout, device, True, self.label, at)
                check_real(self.rule, layout, self.label(at))
                checked.add(layout)

    def add_group(self, group: Group) -> None:
        self.group_of += [len(self.groups)] * len(group.keys)
        self.groups.append(group)
        self._values = None

    def truncate(self, count: int, groups: int) -> None:
        """Keep only the first parameters and groups, after later ones were refused."""
        for key in self.keys[count:]:
            del self.positions[key]
        for column in [*self._columns, self.keys, self.group_of]:
            del column[count:]
        del self.groups[groups:]
        self._values = None

    def put_array(self, at: int, *described: Any) -> tuple[Any, ...]:
        """Put an array, its layout and its address in a parameter's place. Return the three that were there."""
        before = tuple(column[at] for column in self._columns)
        for column, item in zip(self._columns, described, strict=True):
            column[at] = item
        return before

    def describe_anew(self) -> None:
        """Read the layouts and addresses again, after the caller has moved host arrays."""
        arrays = describe(self.arrays.owners, str, lambda _: False)
        for at, layout in enumerate(filter(None, arrays.layouts)):
            check_array(layout, HOST, True, self.label, at)
        self.arrays = Descriptors(list(arrays.owners), list(arrays.layouts), list(arrays.addresses))

    @property
    def _columns(self) -> Sequence[Any]:
        return self.arrays[:3]

    @property
    def values(self) -> Values:
        """The table of numbers. It is made for a step, so that adding a group costs nothing for the others."""
        if self._values is None:
            by_key = [number for group in self.groups for number in group.by_key.numbers(group.keys)]
            self._values = Values(self.rule, [group.options for group in self.groups], self.grad_scale, by_key=by_key)
        return self._values

    @values.setter
    def values(self, values: Values) -> None:
        self._values = values

    def put_group(self, number: int, group: Group) -> None:
        """Replace a group's options. An engine's groups are replaced through `Engine.put_group`."""
        earlier, self.groups[number] = self.groups[number].by_key, group
        if self._values:
            self._values.put(number, group.options)
            if group.by_key[:3] != earlier[:3]:
                self._values.put_by_key(group.positions.start, group.by_key.numbers(group.keys))

    def put_scale(self, grad_scale: float | Array) -> None:
        earlier, self.grad_scale = self.grad_scale, grad_scale
        if self._values and not (type(grad_scale) is type(earlier) is float and grad_scale == earlier):
            self._values.put_scale(grad_scale)

    def put_factor(self, at: int, factor: float) -> None:
        """Set one parameter's `lr_mult`."""
        self.group_at(at).by_key.factors[self.keys[at]] = factor
        if self._values:
            self._values.put_by_key(at, [factor])

    def put_numbers(self, name: str, numbers: Sequence[int], values: Sequence[Any]) -> None:
        """Give the groups with these numbers checked values of an option, which change nothing else."""
        _set(map(self.groups.__getitem__, numbers), name, values)
        if self._values:
            self._values.write(name, numbers, values)

    def overwrite(self, name: str, written: Mapping[int, Any]) -> list[Any] | None:
        """Check some groups' new numbers for an option, put them in, and return their plain forms.

        Return None, with nothing changed, if the groups must be checked as a whole. That check also words any refusal.
        """
        rule, groups = self.rule, list(map(self.groups.__getitem__, written))
        if name != "lr" and (name not in rule.columns or any(name in group.varying for group in groups)):
            return None
        check = rule.check_lr if name == "lr" else rule.all_options[name].check
        try:
            new = [check(name, value) for value in written.values()]
        except (TypeError, ValueError):
            return None
        old = [getattr(group.options, name) for group in groups]
        if {*map(type, old), *map(type, new)} not in ({float}, {tuple}):
            return None
        if name in rule.calling_for_state and list(map(bool, old)) != list(map(bool, new)):
            return None
        if self.is_global_limit(name, written) and (len(groups) < len(self.groups) or len({*new}) > 1):
            return None
        _set(groups, name, new)
        if name != "lr" and not self._pass_the_rules_check(groups):
            _set(groups, name, old)
            return None
        if self._values:
            self._values.write(name, list(written), new)
        return new

    def is_global_limit(self, name: str, numbers: Iterable[int]) -> bool:
        """Whether an option of these groups is the `clip_norm` that all groups share."""
        return name == "clip_norm" and any(self.groups[n].options.clip_scope == "global" for n in numbers)

    def _pass_the_rules_check(self, groups: Iterable[Group]) -> bool:
        try:
            return {self.rule.check(group.options) for group in groups} == {None}
        except Exception:
            return False


def _set(groups: Iterable[Group], name: str, values: Iterable[Any]) -> None:
    for group, value in zip(groups, values, strict=True):
        setattr(group.options, name, value)
