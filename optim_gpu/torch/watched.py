"""`optimizer.state` as a dict that reports when entries leave it, so that no engine keeps their memory."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, Self

from torch import Tensor

from .entries import UnsteppedEntry


def _reporting(method: Callable[..., Any]) -> Any:
    @wraps(method)
    def edit(self: WatchedState, /, *args: Any, **kwargs: Any) -> Any:
        self.report()
        return method(self, *args, **kwargs)

    return edit


class WatchedState(defaultdict[Tensor, Any]):
    _listener: weakref.WeakMethod[Callable[[], None]] | None = None

    @classmethod
    def of(cls, entries: Mapping[Tensor, Any], listener: Callable[[], None]) -> Self:
        """`listener` is a bound method, whose object this does not keep alive."""
        state = cls(UnsteppedEntry, entries)
        state._listener = weakref.WeakMethod(listener)
        return state

    def report(self) -> None:
        if self._listener and (listener := self._listener()):
            listener()

    def __setitem__(self, param: Tensor, entry: Any) -> None:
        if self.get(param, entry) is not entry:
            self.report()
        super().__setitem__(param, entry)

    __delitem__ = _reporting(dict.__delitem__)
    __ior__ = _reporting(dict.__ior__)
    clear = _reporting(dict.clear)
    pop = _reporting(dict.pop)
    popitem = _reporting(dict.popitem)
    update = _reporting(dict.update)

    def __reduce__(self) -> tuple[Any, ...]:
        return defaultdict, (dict,), None, None, iter(self.items())
