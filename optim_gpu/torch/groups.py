"""Finds the edits to torch's `param_groups`, which are plain dicts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import compress, count
from operator import is_not
from typing import Any

from ..options.checks import is_immutable
from ..rule import Rule
from .options import frozen, read


class GroupTracker:
    """Only a value that is another object than at the last step, or could have changed in place, is read again."""

    def __init__(self, rule: Rule, names: Mapping[str, str], groups: Sequence[Mapping[str, Any]]) -> None:
        self._rule = rule
        self.given = [read(rule, group, names) for group in groups]  #: each group's options, under our names
        self._outline, self._objects = _flattened(groups)
        #: For each of those: its group's number, its key, and our name for it, if it is an option.
        self._places = [(number, key, names.get(key)) for number, group in enumerate(groups) for key in group]
        self._mutable = {at for at, x in enumerate(self._objects) if self._places[at][2] and not is_immutable(x)}

    def edits(self, groups: Sequence[Mapping[str, Any]]) -> dict[str, dict[int, Any]] | None:
        """The new values by option and group, which `given` takes too. None if the groups have other keys."""
        outline, objects = _flattened(groups)
        if outline != self._outline:
            return None
        found: dict[str, dict[int, Any]] = {}
        for at in [*self._mutable, *compress(count(), map(is_not, objects, self._objects))]:
            (number, key, name), value = self._places[at], objects[at]
            if name is None:
                continue
            (self._mutable.discard if is_immutable(value) else self._mutable.add)(at)
            if (value := frozen(self._rule, key, value)) != self.given[number][name]:
                self.given[number][name] = found.setdefault(name, {})[number] = value
        self._objects = objects
        return found


def _flattened(groups: Sequence[Mapping[str, Any]]) -> tuple[list[Any], list[Any]]:
    """The groups' keys, with None after each group's, and their values."""
    keys: list[Any] = []
    values: list[Any] = []
    for group in groups:
        keys += group
        keys.append(None)
        values += group.values()
    return keys, values
