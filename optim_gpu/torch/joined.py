"""Shows the `param_groups` and `state` of a `Combined`'s optimizers as one, and passes edits on to them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, MutableMapping, Sequence
from functools import wraps
from typing import Any

from torch import Tensor

from .optimizer import FusedOptimizer


def owner_of(optimizers: Sequence[FusedOptimizer], param: Tensor) -> FusedOptimizer:
    for each in optimizers:  # the quick way, which does not search the groups
        if param in each.state:
            return each
    for each in optimizers:
        if any(param is own for own in each._tensors()):
            return each
    raise ValueError(f"param: expected one of this optimizer's tensors, found another {type(param).__name__}")


def assign_groups(optimizers: Sequence[FusedOptimizer], groups: list[dict[str, Any]]) -> None:
    """Give each group to the optimizer that has its parameters, or else to the one whose group it replaces."""
    before = [(number, group) for number, each in enumerate(optimizers) for group in each.param_groups]
    known = {id(x): number for number, group in before for x in (group, *group["params"])}
    owners: list[int] = []
    for at, group in enumerate(groups):
        found = {known[id(x)] for x in (group, *group["params"]) if id(x) in known}
        if not found and len(groups) == len(before):
            found = {before[at][0]}
        if len(found) != 1:
            raise ValueError(f"param_groups[{at}]: Combined cannot tell its rule, so give it to one of its optimizers")
        owners += found
    if owners != sorted(owners) or len({*owners}) < len(optimizers):
        raise ValueError("param_groups: expected some groups for each of the optimizers, in their order")
    for number, each in enumerate(optimizers):
        each.param_groups[:] = [group for group, owner in zip(groups, owners, strict=True) if owner == number]


class JoinedGroups(list[dict[str, Any]]):
    """The optimizers' `param_groups` as one list."""

    def __init__(self, optimizers: Sequence[FusedOptimizer]) -> None:
        super().__init__([group for each in optimizers for group in each.param_groups])
        self.optimizers = optimizers

    def __reduce__(self) -> tuple[Any, ...]:
        return list, ([*self],)


def _reaching_the_optimizers(method: Callable[..., Any]) -> Any:
    @wraps(method)
    def edit(self: JoinedGroups, /, *args: Any, **kwargs: Any) -> Any:
        groups = [*JoinedGroups(self.optimizers)]  # A load may have replaced those in this list.
        result = method(groups, *args, **kwargs)
        assign_groups(self.optimizers, groups)
        list.__setitem__(self, slice(None), groups)
        return self if result is groups else result

    return edit


_EDITS = "__setitem__ __delitem__ __iadd__ append clear extend insert pop remove reverse sort"
for _name in _EDITS.split():
    setattr(JoinedGroups, _name, _reaching_the_optimizers(getattr(list, _name)))


class JoinedStates(MutableMapping[Tensor, Any]):
    """The optimizers' `state`s as one."""

    def __init__(self, optimizers: Sequence[FusedOptimizer]) -> None:
        self._optimizers = optimizers
        self.parts = [each.state for each in optimizers]  #: which assigning this to `state` puts back

    def __getitem__(self, param: Tensor) -> Any:
        try:
            return owner_of(self._optimizers, param).state[param]
        except ValueError:
            raise KeyError(param) from None

    def __setitem__(self, param: Tensor, entry: Any) -> None:
        owner_of(self._optimizers, param).state[param] = entry

    def __delitem__(self, param: Tensor) -> None:
        del owner_of(self._optimizers, param).state[param]

    def __contains__(self, param: object) -> bool:
        return any(param in each.state for each in self._optimizers)

    def get(self, param: Tensor, default: Any = None) -> Any:
        """Unlike `state[param]`, it makes no entry."""
        return next((each.state[param] for each in self._optimizers if param in each.state), default)

    def __iter__(self) -> Iterator[Tensor]:
        return (param for each in self._optimizers for param in each.state)

    def __len__(self) -> int:
        return sum(len(each.state) for each in self._optimizers)
