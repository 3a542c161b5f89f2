"""An optimizer's parameters: their keys, descriptors and groups."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any, TypeAlias

from ..arrays.descriptors import HOST, Array, Descriptors, Layout, Masked, Rows, describe, is_array
from ..errors import shown
from ..options.checks import key_hint
from ..options.table import SAME_IN_ALL_GROUPS, Key
from ..plan.checks import check_array, check_param
from ..plan.settings import Settings, with_clip_norm
from .by_key import PARTS, narrowed, with_known_keys
from .edits import Edits
from .groups import GLOBAL_CLIP_IN_GROUP, Group, not_in_a_group
from .nesting import are_named, flattened, has_branches

#: An array, arrays in an iterable or a dict, which may be nested, (name, array) pairs, or a list of groups.
Params: TypeAlias = Array | Iterable[Any] | Mapping[str, Any]
#: An array, a sequence in the parameters' order, a dict by key, or nested like the parameters. `Rows` or `Masked`
#: may stand for an array, and None skips a parameter.
Grads: TypeAlias = Array | Sequence[Any] | Mapping[Any, Any]


class Keyed(dict[Key, Array]):
    """A group's parameters under keys that another layer has given them, which may be any positions."""


class Keys:
    """Parameters' keys, by which a caller's gradients are put in order."""

    def __init__(self) -> None:
        self.keys: list[Key] = []
        self._nested = False  #: whether gradients could be

    def add_keys(self, keys: Collection[Key]) -> None:
        self.keys += keys
        self._nested = self._nested or any(isinstance(key, str) and "/" in key for key in keys)

    def in_order(self, grads: Grads, first: int = 0) -> Sequence[Array]:
        """One gradient or None for each parameter from position `first` on."""
        count = len(self.keys) - first
        if type(grads) is not list:
            if isinstance(grads, Mapping):
                return self._by_key(grads, first)
            single = is_array(grads) or isinstance(grads, Rows | Masked) or hasattr(grads, "dtype")
            grads = [grads] if single else _listed(grads, "grads")
        if grads and ((self._nested and has_branches(grads)) or (type(grads[0]) is tuple and are_named(grads))):
            return self._by_key(flattened(grads, "grads"), first)
        if len(grads) != count:
            raise ValueError(f"grads: expected {count}, one for each parameter; found {len(grads)}")
        return grads

    def _by_key(self, grads: Mapping[Any, Array], first: int) -> list[Array]:
        keys = self.keys[first:]
        if list(grads) == keys:
            return list(grads.values())
        if self._nested and has_branches(grads.values()):
            grads = flattened(grads, "grads")
        for key in grads.keys() - keys:
            if grads[key] is None and any(isinstance(each, str) and each.startswith(f"{key}/") for each in keys):
                continue  # None may stand for a whole branch.
            raise ValueError(f"grads: expected a parameter's key, found {shown(key)}{key_hint(key, keys)}")
        return list(map(grads.get, keys))


class Parameters(Keys):
    """Adding groups extends its lists in place."""

    def __init__(
        self,
        common: Settings,
        groups: Iterable[Mapping[str, Any]],
        defaults: Mapping[str, Any],
        edits: Edits,
        expected_device: int = HOST,
    ) -> None:
        """The expected device counts until there is an array."""
        super().__init__()
        self._expected_device = expected_device
        self.common, self.edits = common, edits  # what all groups share
        self.defaults = dict(defaults)  #: the options that were given for all groups
        self.positions: dict[Key, int] = {}
        self.group_of: list[int] = []
        self.arrays = Descriptors([], [], [])
        self.groups: list[Group] = []
        self._extend(groups)
        for name in PARTS.keys() & defaults.keys():
            self.defaults[name] = with_known_keys(name, defaults[name], self.keys, "this optimizer")
        # Later groups inherit the defaults, so they must be valid even if no group uses them yet.
        checked = self.inherited()
        self.defaults.update({name: checked[name] for name in defaults})

    def inherited(self) -> Mapping[str, Any]:
        """Every option of a group that states none."""
        group = Group(self.common, 0, 0, self.keys, [], {**self.defaults, "params": ()}, Edits())
        group.refresh(self.device)
        return group.view

    @property
    def device(self) -> int:
        first = self.arrays.layouts[0] if self.keys else None
        return first[3] if first else self._expected_device

    def group_at(self, at: int) -> Group:
        return self.groups[self.group_of[at]]

    def put_global_limit(self, clip_norm: float) -> None:
        """Record a new global `clip_norm` as the one that all groups, and later ones, must have."""
        self.defaults["clip_norm"], self.common = clip_norm, with_clip_norm(self.common, clip_norm)
        for group in self.groups:
            group.common = self.common

    def spread(self) -> dict[tuple[str, int], Array]:
        """The arrays among the options, by operand and position."""
        return {(row, self.positions[key]): x for each in self.groups for (row, key), (_, x) in each.own.arrays.items()}

    @cached_property
    def views(self) -> tuple[dict[str, Any], ...]:
        return tuple(group.view for group in self.groups)

    @contextmanager
    def adding(self, groups: Iterable[Mapping[str, Any]]) -> Iterator[None]:
        """Add groups, and take them away again if they, or the caller's own checks, raise."""
        count, number = len(self.keys), len(self.groups)
        try:
            self._extend(groups)
            yield
        except BaseException:
            while len(self.positions) > count:
                self.positions.popitem()
            for column in self._columns():
                del column[count:]
            del self.keys[count:], self.group_of[count:], self.groups[number:]
            raise
        finally:
            vars(self).pop("views", None)

    @contextmanager
    def replacing(self, at: int, given: Array, array: Array, layout: Layout, address: int) -> Iterator[None]:
        """Put another array in a parameter's place, and the old one back if its group or the caller raises."""
        group = self.group_at(at)

        def put(given: Array, *described: Any) -> None:
            group.put(at, given, described[1])
            for column, item in zip(self._columns(), described, strict=True):
                column[at] = item

        before = group.view["params"][at - group.first], *(column[at] for column in self._columns())
        try:
            put(given, array, layout, address)
            group.check(self.common, group.view, self.device)
            yield
        except BaseException:
            put(*before)
            raise
        self.edits.groups.add(group.number)  # Its bounds are rounded to the new dtype.

    def describe_anew(self) -> None:
        """After the caller has moved host arrays."""
        arrays = describe(self.arrays.owners, str, lambda _: False)
        for at, layout in enumerate(filter(None, arrays.layouts)):
            check_array(layout, HOST, True, self._label, at)
        self.arrays = Descriptors(*map(list, arrays[:3]))  # type: ignore[arg-type]

    def _extend(self, groups: Iterable[Mapping[str, Any]]) -> None:
        """Each group takes from `defaults` the options that it does not state."""
        positions, first, keyed = self.positions, len(self.keys), []
        for group in groups:
            keyed.append((group, keyed_arrays(group, len(positions))))
            for key in keyed[-1][1]:
                if key in positions:
                    raise ValueError(f"params: expected each name once, found {shown(key)} again")
                positions[key] = len(positions)
            self.add_keys(keyed[-1][1])

        arrays = [array for _, arrays in keyed for array in arrays.values()]
        added = describe(arrays, lambda at: self._label(first + at), lambda _: True)
        for column, more in zip(self._columns(), added, strict=False):
            column += more
        device, checked = next((layout[3] for layout in self.arrays.layouts if layout), HOST), set()
        for at, layout in enumerate(added.layouts, first):
            if layout is None:
                raise TypeError(f"{self._label(at)}: expected a NumPy or CuPy array, found None")
            if layout not in checked:
                check_array(layout, device, True, self._label, at)
                check_param(self.common.rule, layout[0], layout[2].kind == "c", self._label(at))
                checked.add(layout)
        for own, named in keyed:
            self._add_group(own, named)

    def _add_group(self, own: Mapping[str, Any], arrays: dict[Key, Array]) -> None:
        options = {**self.defaults, **own, "params": tuple(arrays.values())}
        options |= {
            name: narrowed(name, options[name], arrays) for name in PARTS if name in options.keys() - own.keys()
        }
        number, first = len(self.groups), len(self.group_of)
        layouts = self.arrays.layouts[first : first + len(arrays)]
        group = Group(self.common, number, first, list(arrays), layouts, options, self.edits)
        with group.named_in_errors() if len(own) > 1 else nullcontext():
            if own.get("clip_norm") is not None and options.get("clip_scope", "global") == "global":
                raise ValueError(GLOBAL_CLIP_IN_GROUP)
            for name in own.keys() & SAME_IN_ALL_GROUPS:
                raise ValueError(not_in_a_group(name))
            group.refresh(self.device)
        self.groups.append(group)
        self.group_of += [number] * len(arrays)

    def _columns(self) -> Sequence[Any]:
        return self.arrays[:3]

    def _label(self, at: int) -> str:
        return f"parameter {self.keys[at]!r}"


def split_groups(params: Params) -> list[Mapping[str, Any]]:
    """Whatever a constructor takes as `params`, as a list of groups."""
    if is_array(params) or isinstance(params, Mapping):
        return [{"params": params}] if is_array(params) or params else []
    if not (items := _listed(params, "params")) and not isinstance(params, Sequence):
        raise ValueError(
            "params: expected at least one array, found an iterator that is used up; [] starts without any"
        )
    return items if not items or _is_a_group(items[0]) else [{"params": items}]


def _is_a_group(item: object) -> bool:
    """A dict with a number in it is no branch of arrays, and is refused as a group that lacks its "params"."""
    return isinstance(item, Mapping) and ("params" in item or any(isinstance(x, int | float) for x in item.values()))


def keyed_arrays(group: Mapping[str, Any], first: int) -> dict[Key, Array]:
    """A group's parameters by key, when `first` others come before them."""
    if not isinstance(group, Mapping):
        raise TypeError(f"expected a group, {{'params': ..., **options}}, found {type(group).__name__}")
    if "params" not in group:
        raise ValueError(f"expected a group with the key 'params', found the keys {shown(list(group))}")
    params = group["params"]
    if not isinstance(params, Mapping):
        items = [params] if is_array(params) else _listed(params, "params")
        return flattened(items, "params") if has_branches(items) else dict(enumerate(items, first))
    for name in params:
        if not isinstance(name, str) and not isinstance(params, Keyed):
            raise TypeError(f"params: expected names that are strings, found {type(name).__name__} {shown(name)}")
    return flattened(params, "params") if has_branches(params.values()) else dict(params)


def check_keyed(grads: Grads | None) -> None:
    """For parameters that a configuration has reordered, a sequence could be meant in either order."""
    if grads is not None and not isinstance(grads, Mapping):
        raise TypeError(
            "grads: expected a dict by name, since the configuration's param_groups changed the parameters' order; "
            f"found {type(grads).__name__}"
        )


def _listed(items: Any, name: str) -> list[Any]:
    if isinstance(items, Set | str | bytes) or not isinstance(items, Iterable):  # a set has no order
        raise TypeError(f"{name}: expected an array, or arrays in a sequence or a dict; found {type(items).__name__}")
    return list(items)
