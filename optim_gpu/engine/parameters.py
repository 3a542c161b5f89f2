"""An optimizer's parameters: their keys, descriptors and groups."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence, Set
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from ..arrays.descriptors import HOST, Array, Descriptors, Rows, describe, is_array
from ..options.naming import key_hint
from ..options.table import SAME_IN_ALL_GROUPS, Key
from ..plan.checks import check_array
from ..plan.settings import Settings
from .groups import GLOBAL_CLIP_IN_GROUP, Edits, Group, check_factors, not_in_a_group

#: An array, an iterable of arrays, a dict of them by name, or a list of groups.
Params: TypeAlias = Array | Iterable[Array] | Mapping[str, Array] | Iterable[Mapping[str, Any]]
#: An array, a sequence in the parameters' order, or a dict by key. `Rows` may stand for an
#: array, and None skips a parameter.
Grads: TypeAlias = Array | Sequence[Array | None] | Mapping[Any, Array | None]


class Keyed(dict[Key, Array]):
    """A group's parameters under keys that another layer has given them, which may be any positions."""


@dataclass(frozen=True)
class Parameters:
    """It is extended by making another, so that a refused group changes nothing."""

    common: Settings  #: what all groups share
    defaults: dict[str, Any]  #: the options that were given for all groups
    positions: dict[Key, int] = field(default_factory=dict)
    keys: tuple[Key, ...] = ()
    arrays: Descriptors = field(default_factory=lambda: Descriptors([], [], []))
    groups: tuple[Group, ...] = ()
    edits: Edits = field(default_factory=Edits)

    @classmethod
    def of(
        cls, common: Settings, groups: Iterable[Mapping[str, Any]], defaults: Mapping[str, Any], edits: Edits
    ) -> Parameters:
        made = cls(common, dict(defaults), edits=edits).extended(groups)
        if isinstance(by_name := defaults.get("lr_mult"), Mapping):
            made.defaults["lr_mult"] = check_factors(by_name, made.keys, "this optimizer")
        # Later groups inherit the defaults, so they must be valid even if no group uses them yet.
        checked = made.inherited()
        made.defaults.update({name: checked[name] for name in defaults})
        return made

    def inherited(self) -> Mapping[str, Any]:
        """Every option of a group that states none."""
        group = Group(self.common, 0, self.keys, (), {**self.defaults, "params": ()}, Edits())
        group.refresh(self.device)
        return group.view

    @property
    def device(self) -> int:
        first = self.arrays.layouts[0]
        assert first is not None
        return first[3]

    def extended(self, groups: Iterable[Mapping[str, Any]]) -> Parameters:
        """Add groups, each of which takes from `defaults` the options that it does not state."""
        positions = dict(self.positions)
        keyed = []
        for group in groups:
            keyed.append((group, keyed_arrays(group, len(positions))))
            for key in keyed[-1][1]:
                if key in positions:
                    raise ValueError(f"params: expected each name once, found {key!r} again")
                positions[key] = len(positions)
        if not positions:
            raise ValueError("params: expected at least one array, found none")
        keys = tuple(positions)

        def label(at: int) -> str:
            return f"parameter {keys[len(self.keys) + at]!r}"

        added = describe([array for _, arrays in keyed for array in arrays.values()], label, lambda _: True)
        everything = self.arrays.followed_by(added)
        device = next((layout[3] for layout in everything.layouts if layout), HOST)
        for at, layout in enumerate(added.layouts):
            if layout is None:
                raise TypeError(f"{label(at)}: expected a NumPy or CuPy array, found None")
            check_array(layout, device, True, label, at)

        made = []
        for number, (own, arrays) in enumerate(keyed, len(self.groups)):
            options = {**self.defaults, **own, "params": tuple(arrays.values())}
            if "lr_mult" not in own and isinstance(inherited := options.get("lr_mult"), Mapping):
                options["lr_mult"] = {key: inherited[key] for key in arrays if key in inherited}
            layouts = [everything.layouts[positions[key]] for key in arrays]
            made.append(Group(self.common, number, list(arrays), layouts, options, self.edits))
            with made[-1].named_in_errors() if len(own) > 1 else nullcontext():
                if own.get("clip_norm") is not None and options.get("clip_scope", "global") == "global":
                    raise ValueError(GLOBAL_CLIP_IN_GROUP)
                for name in own.keys() & SAME_IN_ALL_GROUPS:
                    raise ValueError(not_in_a_group(name))
                made[-1].refresh(device)
        return Parameters(self.common, self.defaults, positions, keys, everything, (*self.groups, *made), self.edits)

    def in_order(self, grads: Grads, first: int = 0) -> Sequence[Array]:
        """One gradient or None for each parameter from position `first` on."""
        count = len(self.keys) - first
        if type(grads) is not list:
            if isinstance(grads, Mapping):
                return self._by_key(grads, first)
            single = is_array(grads) or isinstance(grads, Rows) or hasattr(grads, "dtype")
            grads = [grads] if single else _listed(grads, "grads")
        if len(grads) != count:
            raise ValueError(f"grads: expected {count}, one for each parameter; found {len(grads)}")
        return grads

    def _by_key(self, grads: Mapping[Any, Array], first: int) -> list[Array]:
        keys = self.keys[first:]
        if tuple(grads) == keys:
            return list(grads.values())
        for key in grads.keys() - keys:
            raise ValueError(f"grads: expected a parameter's key, found {key!r}{key_hint(key, keys)}")
        return list(map(grads.get, keys))


def split_groups(params: Params) -> list[Mapping[str, Any]]:
    """Whatever a constructor takes as `params`, as a list of groups."""
    if is_array(params) or isinstance(params, Mapping):
        return [{"params": params}]
    items = _listed(params, "params")
    return items if items and isinstance(items[0], Mapping) else [{"params": items}]


def keyed_arrays(group: Mapping[str, Any], first: int) -> dict[Key, Array]:
    """A group's parameters by key, when `first` others come before them."""
    if not isinstance(group, Mapping):
        raise TypeError(f"expected a group, {{'params': ..., **options}}, found {type(group).__name__}")
    if "params" not in group:
        raise ValueError(f"expected a group with the key 'params', found the keys {list(group)}")
    params = group["params"]
    if not isinstance(params, Mapping):
        return dict(enumerate([params] if is_array(params) else _listed(params, "params"), first))
    for name in params:
        if not isinstance(name, str) and not isinstance(params, Keyed):
            raise TypeError(f"params: expected names that are strings, found {type(name).__name__} {name!r}")
    return dict(params)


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
