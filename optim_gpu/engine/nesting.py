"""Flattens nested dicts and lists of arrays. Their keys and positions are joined with "/"."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Number
from typing import Any

from ..errors import shown

_DEEPEST = 100


def is_branch(value: object) -> bool:
    """A list of numbers is rather meant as an array, and is refused as that."""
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
    for key, item in (
        branch.items() if isinstance(branch, Mapping) else branch if are_named(branch) else enumerate(branch)
    ):
        if is_branch(item):
            yield from _leaves(item, f"{prefix}{key}/", what, depth + 1)
        else:
            yield f"{prefix}{key}", item
