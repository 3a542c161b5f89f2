"""Holds options to the values that the state was made with, where it would mean something else under others."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from ..engine.parameters import held_by_state
from ..rule import Rule

_Group = Mapping[str, Any]
Reader = Callable[[_Group, str], Any]


class ShapingOptions:
    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self._options = {name: each for name, each in rule.all_options.items() if each.shapes_state}
        #: By the ids of a group and of its first parameter, since either may be replaced: that object, and the values.
        self._noted: dict[int, tuple[object, dict[str, Any]]] = {}

    def note(self, groups: Sequence[_Group], read: Reader) -> None:
        self._noted = {}
        for group in groups:
            if values := {name: read(group, name) for name in self._options}:
                self._noted[id(group)] = group, values
                self._noted.update({id(param): (None, values) for param in group["params"][:1]})

    def check(self, groups: Sequence[_Group], state: Mapping[Tensor, Any], read: Reader) -> None:
        """Refuse a new value where a step has made the state, and note the others."""
        for number, group in enumerate(groups):
            keys = map(id, (group, *group["params"][:1]))
            values = next((self._noted[key][1] for key in keys if key in self._noted), {})
            for name, old in values.items():
                option, new = self._options[name], read(group, name)
                if old == new or (option.free_under and read(group, option.free_under)):
                    continue
                entries = (state.get(param, {}) for param in group["params"])
                if any(option.shapes_state in entry and entry.get("step", 1) for entry in entries):
                    raise held_by_state(self._rule, name, old, new, f"param_groups[{number}]")
        self.note(groups, read)
