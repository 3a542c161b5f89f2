"""Runs a rule's transform. The apply pass leaves each step in one of these stacks of equally shaped matrices."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

from ..arrays.descriptors import Array, Descriptors, Layout, describe
from ..arrays.dtypes import named
from ..arrays.layouts import c_order
from ..plan.operands import UPDATE
from ..plan.planner import Plan
from ..plan.values import Values

_MOST_AT_ONCE = 1 << 27  #: elements, which bounds the memory of the transform's temporaries


class Stacks:
    def __init__(
        self, plan: Plan, allocate: Callable[[Sequence[Layout], float], list[Array]], convert: Callable[[Array], Any]
    ) -> None:
        """`convert` gives an array as one of the library whose products the transform is to use."""
        alike: defaultdict[Layout, list[tuple[int, int]]] = defaultdict(list)
        for variant, slots in plan.batches.items():
            for param, group in slots[:, :2].tolist():
                shape, _, _, device = plan.weights(param)
                alike[c_order(shape, named(variant.operands[UPDATE].dtype or ""), device)].append((param, group))
        stacks = allocate([c_order((len(members), *x[0]), *x[2:]) for x, members in alike.items()], 0)
        updates: list[Array] = [None] * plan.params
        for stack, members in zip(stacks, alike.values(), strict=True):
            for (param, _), matrix in zip(members, stack, strict=True):
                updates[param] = matrix
        self._rule, self._updates = plan.rule, describe(updates, str, lambda _: True)
        self._stacks = [(convert(x), members) for x, members in zip(stacks, alike.values(), strict=True) if x.size]
        self._tried = False

    def among(self, targets: Descriptors) -> Descriptors:
        """A step's targets, with these as its updates."""
        count = len(self._updates.layouts)
        return targets.split(count)[0].followed_by(self._updates).followed_by(targets.after(2 * count))

    def try_out(self, values: Values) -> None:
        """Try the function on a small matrix, so that a missing library or a wrong shape shows before any write."""
        for stack, members in self._stacks if not self._tried else ():
            (corner := stack[:1, :2, :3])[...] = 0
            corner[0, 0, 0] = corner[0, -1, -1] = 1  # It has full rank, so that it can be inverted or factored.
            self._transformed(corner, self._options(values, members[0][1]))
        self._tried = True

    def transform(self, values: Values) -> None:
        """Neighbours in a stack go together while their groups agree on the transform's options."""
        for stack, members in self._stacks:
            first, most = 0, max(_MOST_AT_ONCE // (stack.shape[1] * stack.shape[2]), 1)
            for options, run in groupby(self._options(values, group) for _, group in members):
                end = first + len([*run])
                for some in (stack[at : min(at + most, end)] for at in range(first, end, most)):
                    some[...] = self._transformed(some, options)
                first = end

    def _options(self, values: Values, group: int) -> list[Any]:
        assert self._rule.transform
        return [getattr(values.groups[group], name) for name in self._rule.transform.options]

    def _transformed(self, stack: Any, options: list[Any]) -> Any:
        assert self._rule.transform
        if getattr(result := self._rule.transform.function(stack, *options), "shape", None) != stack.shape:
            found = getattr(result, "shape", type(result).__name__)
            raise ValueError(
                f"transform of {self._rule.name}: expected it to keep the shape {stack.shape}, found {found}"
            )
        return result
