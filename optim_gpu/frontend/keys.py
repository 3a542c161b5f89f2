"""Gives parameters their keys, and puts a caller's gradients in their order.

Nested dicts and lists are flattened, and their keys and positions are joined with "/".
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from numbers import Number
from typing import Any, TypeAlias

from ..arrays.descriptors import Array, Masked, Rows, is_array
from ..errors import shown
from ..options import Key
from ..options.names import key_hint

#: An array, arrays in an iterable or a dict, which may be nested, (name, array) pairs, or a list of groups.
Params: TypeAlias = Array | Iterable[Any] | Mapping[str, Any]
#: An array, a sequence in the parameters' order, a dict by key, or nested like the parameters. `Rows` or `Masked`
#: may stand for an array, and None skips a parameter.
Grads: TypeAlias = Array | Sequence[Any] | Mapping[Any, Any]
_DEEPEST = 100


class Keys:
    """Parameters' keys, by which a caller's gradients are put in order."""

    def __init__(self) -> None:
        self.keys: list[Key] = []
        self._nested = False  #: whether gradients could be
        self.reordered = False  #: whether a configuration's groups have changed the order that the caller gave

    def add_keys(self, keys: Collection[Key]) -> None:
        self.keys += keys
        self._nested = self._nested or any(isinstance(key, str) and "/" in key for key in keys)

    def in_order(self, grads: Grads, first: int = 0) -> Sequence[Array]:
        """One gradient or None for each parameter from position `first` on."""
        count = len(self.keys) - first
        if self.reordered and not first:
            check_keyed(grads)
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
    """A dict with a number in it counts as a group, so that it is refused for lacking "params"."""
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
        if not isinstance(name, str):
            raise TypeError(f"params: expected names that are strings, found {type(name).__name__} {shown(name)}")
    return flattened(params, "params") if has_branches(params.values()) else dict(params)


def check_keyed(grads: Grads | None) -> None:
    """Refuse a sequence for parameters that a configuration has reordered, since it could mean either order."""
    if grads is not None and not isinstance(grads, Mapping):
        raise TypeError(
            "grads: expected a dict by name, since the configuration's param_groups changed the parameters' order; "
            f"found {type(grads).__name__}"
        )


def _listed(items: Any, name: str) -> list[Any]:
    if isinstance(items, Set | str | bytes) or not isinstance(items, Iterable):  # a set has no order
        raise TypeError(f"{name}: expected an array, or arrays in a sequence or a dict; found {type(items).__name__}")
    return list(items)


def as_given(keys: Sequence[Key], arrays: Iterable[Array]) -> dict[Key, Array] | list[Array]:
    """A group's "params" that have these keys, which are all names or all positions."""
    return dict(zip(keys, arrays, strict=True)) if keys and isinstance(keys[0], str) else list(arrays)


def is_branch(value: object) -> bool:
    """Whether it is a dict or list of arrays. A list of numbers is meant as an array, and is refused as that."""
    return isinstance(value, Mapping) or (
        isinstance(value, list | tuple) and not (value and isinstance(value[0], Number))
    )


def has_branches(items: Iterable[Any]) -> bool:
    kinds = {*map(type, items)}
    return any(issubclass(kind, Mapping | list | tuple) for kind in kinds) and any(map(is_branch, items))


def are_named(items: Sequence[Any]) -> bool:
    """Whether they are (name, array) pairs."""
    return bool(items) and all(isinstance(x, tuple | list) and len(x) == 2 and isinstance(x[0], str) for x in items)


def flattened(tree: Any, what: str) -> dict[Any, Any]:
    flat: dict[str, Any] = {}
    for key, leaf in _leaves(tree, "", what, 1):
        if key in flat:
            raise ValueError(f"{what}: expected each name once, found {shown(key)} again")
        flat[key] = leaf
    return flat


def _leaves(branch: Any, prefix: str, what: str, depth: int) -> Iterator[tuple[str, Any]]:
    if depth > _DEEPEST:
        raise ValueError(f"{what}: expected at most {_DEEPEST} levels, found more, or a dict or list within itself")
    if isinstance(branch, Mapping):
        branch = branch.items()
    elif not are_named(branch):
        branch = enumerate(branch)
    for key, item in branch:
        if is_branch(item):
            yield from _leaves(item, f"{prefix}{key}/", what, depth + 1)
        else:
            yield f"{prefix}{key}", item
