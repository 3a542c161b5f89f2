"""The dicts in `param_groups` report their edits, so that a step need not look for them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from ..arrays.descriptors import is_array
from ..engine.per_parameter import PER_PARAMETER
from ..errors import CaptureError

#: By key, and then by the group's number: the values that were assigned.
Journal: TypeAlias = defaultdict[Any, dict[int, Any]]


class Edits:
    """What was edited since the last step."""

    def __init__(self) -> None:
        self.options: Journal = defaultdict(dict)
        self.by_key: dict[str, Journal] = {name: defaultdict(dict) for name in PER_PARAMETER}  #: in their dicts
        self.groups: set[int] = set()  #: those that must be checked as a whole
        self._all: tuple[Any, ...] = (self.options, self.groups, *self.by_key.values())
        self.locked = False  #: by a CUDA graph

    def __bool__(self) -> bool:
        return any(self._all)

    @property
    def only_rates(self) -> bool:
        """Whether nothing but `lr` was edited, on which no other option's check depends."""
        return self.options.keys() <= {"lr"} and not any(self._all[1:])

    def clear(self) -> None:
        for each in self._all:
            each.clear()

    def check(self) -> None:
        """Raise if nothing may be edited any more."""
        if self.locked:
            raise CaptureError(
                "options, groups and parameters are fixed once a step was captured in a CUDA graph, since a replay "
                "would ignore the change. Call opt.release_graphs() first, and capture again; for an lr that changes "
                "between replays, pass og.schedules.table(...), or a device array and write to that"
            )


class WatchedDict(dict[Any, Any]):
    """A group's options, or one of their dicts by key."""

    __slots__ = ("_edits", "_journal", "_number")

    def __init__(self, items: Mapping[Any, Any], edits: Edits, journal: Journal, number: int) -> None:
        super().__init__(items)
        self._edits, self._journal, self._number = edits, journal, number

    def __setitem__(self, key: Any, value: Any) -> None:
        if type(value) is not float and self.get(key) is value and is_array(value):
            return  # `group["lr"] *= 0.5` only wrote to the array.
        if self._edits.locked:
            self._edits.check()
        self._journal[key][self._number] = value
        dict.__setitem__(self, key, value)

    def update(self, /, *args: Any, **kwargs: Any) -> None:
        self._edits.check()
        for key, value in dict(*args, **kwargs).items():
            self[key] = value

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def refilled(self, items: Mapping[Any, Any]) -> WatchedDict:
        """This dict with other items, which count as no edit."""
        dict.clear(self)
        dict.update(self, items)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def _reporting(name: str) -> Callable[..., Any]:
    def method(self: WatchedDict, /, *args: Any) -> Any:
        self._edits.check()
        self._edits.groups.add(self._number)
        return getattr(dict, name)(self, *args)

    return method


for _name in ("__delitem__", "__ior__", "clear", "pop", "popitem"):
    setattr(WatchedDict, _name, _reporting(_name))
