"""A parameter group: the caller's editable dict, and the checked values that follow from it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from .arrays import Array
from .checks import check_rate
from .options import DEFAULT, Key, non_negative, suggestion
from .plan import Member, Tuning
from .rule import Rule, settle


class WatchedDict(dict[Any, Any]):
    """A dict that reports its edits, so that a step need not look for them."""

    def __init__(self, items: Mapping[Any, Any], on_edit: Callable[[], None]) -> None:
        super().__init__(items)
        self.on_edit, self.edits = on_edit, 0

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def _reporting(name: str) -> Callable[..., Any]:
    def method(self: WatchedDict, /, *args: Any, **kwargs: Any) -> Any:
        self.edits += 1
        self.on_edit()
        return getattr(dict, name)(self, *args, **kwargs)

    return method


for _name in ("__setitem__", "__delitem__", "__ior__", "clear", "pop", "popitem", "setdefault", "update"):
    setattr(WatchedDict, _name, _reporting(_name))


class Group:
    """`view` is the caller's to edit. `tuning` and `members` hold what `refresh` last accepted."""

    tuning: Tuning
    members: list[Member]

    def __init__(
        self,
        rule: Rule,
        number: int,
        arrays: Mapping[Key, Array],
        defaults: Mapping[str, Any],
        own: Mapping[str, Any],
        edited: set[int],
    ) -> None:
        self._rule, self._number, self._keys, self._params = rule, number, list(arrays), tuple(arrays.values())
        self.view = WatchedDict({**defaults, **own, "params": self._params}, partial(edited.add, number))
        inherited = self.view.get("lr_mult")
        if "lr_mult" not in own and isinstance(inherited, Mapping):
            dict.update(self.view, lr_mult={key: inherited[key] for key in arrays if key in inherited})
        self._by_name: WatchedDict | None = None
        self._planned_for: tuple[Any, ...] = ()

    def refresh(self, device: int) -> bool:
        """Check the view and take its values. Return whether they call for another plan."""
        options = dict(self.view)
        if options.pop("params", None) is not self._params:
            raise ValueError("params: a group's parameters are fixed; add_param_group adds others")
        if "backend" in options:
            raise ValueError("backend: expected it as an option of the whole optimizer, found it in a group")
        lr = options.pop("lr", DEFAULT)
        lr = check_rate(self._rule.lr if lr is DEFAULT else lr, device)
        by_name = options.pop("lr_mult") if isinstance(options.get("lr_mult"), Mapping) else None
        settings = settle(self._rule, options)

        switches = (settings.needs, settings.options.zero_grad)
        replan = by_name is not self._by_name or (switches, getattr(by_name, "edits", 0)) != self._planned_for
        if replan:
            factors = check_factors(by_name or {}, self._keys, "this group")
            self.members = [Member(self._number, factors.get(k, 1.0), settings.options.zero_grad) for k in self._keys]
            if by_name is not self._by_name:
                self._by_name = None if by_name is None else WatchedDict(factors, self.view.on_edit)
            self._planned_for = (switches, getattr(self._by_name, "edits", 0))
        self.tuning = Tuning(settings, lr)
        # The view shows the defaults too, and holds no list or plain dict that could change unseen.
        dict.update(self.view, vars(settings.options), lr=lr)
        if self._by_name is not None:
            dict.update(self.view, lr_mult=self._by_name)
        return replan


def check_factors(by_name: Mapping[Any, Any], keys: Iterable[Key], whose: str) -> dict[Key, float]:
    known = set(keys) if by_name else set()
    for key in by_name:
        if key not in known:
            raise ValueError(f"lr_mult: expected a parameter of {whose}, found {key!r}{suggestion(key, known)}")
    return {key: non_negative(f"lr_mult[{key!r}]", factor) for key, factor in by_name.items()}
