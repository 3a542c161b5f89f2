"""Finds the edits to torch's `param_groups`, which are plain dicts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import chain, compress, count
from operator import is_not
from typing import Any

import numpy as np

from ..rule import Rule
from .options import frozen, read

_IMMUTABLE = (float, int, str, type(None), np.generic)


class GroupTracker:
    """Only a value that is another object than at the last step, or could have changed in place, is read again."""

    def __init__(self, rule: Rule, names: Mapping[str, str], groups: Sequence[Mapping[str, Any]]) -> None:
        self._rule = rule
        self.given = [read(rule, group, names) for group in groups]  #: each group's options, under our names
        self._outline, self._objects = _outline(groups), _objects(groups)
        #: For each of those: its group's number, its key, and our name for it, if it is an option.
        self._places = [(number, key, names.get(key)) for number, group in enumerate(groups) for key in group]
        self._mutable = {at for at, x in enumerate(self._objects) if self._places[at][2] and not _is_immutable(x)}
        self.has_lr_mult = any("lr_mult" in group for group in groups)

    def edits(self, groups: Sequence[Mapping[str, Any]]) -> dict[str, dict[int, Any]] | None:
        """The new values by option and group, which `given` takes too. None if the groups have other keys."""
        if _outline(groups) != self._outline:
            return None
        objects, found = _objects(groups), dict[str, dict[int, Any]]()
        for at in [*self._mutable, *compress(count(), map(is_not, objects, self._objects))]:
            (number, key, name), value = self._places[at], objects[at]
            if name is None:
                continue
            if type(value) is float or _is_immutable(value):
                self._mutable.discard(at)
            else:
                self._mutable.add(at)
            if (value := frozen(self._rule, key, value)) != self.given[number][name]:
                self.given[number][name] = found.setdefault(name, {})[number] = value
        self._objects = objects
        return found


def _outline(groups: Sequence[Mapping[str, Any]]) -> object:
    return list(map(len, groups)), list(chain.from_iterable(groups))


def _objects(groups: Sequence[Mapping[str, Any]]) -> list[Any]:
    return list(chain.from_iterable([group.values() for group in groups]))


def _is_immutable(value: object) -> bool:
    return all(isinstance(x, _IMMUTABLE) for x in value) if type(value) is tuple else isinstance(value, _IMMUTABLE)
