"""A step as an ordered list of passes. Each backend has a way to run each pass, and runs the list."""

from __future__ import annotations

from functools import cache
from typing import Literal, NamedTuple, TypeAlias

from ..rule import Rule


class SumKind(NamedTuple):
    """A table of sums with a row for each parameter. Each sum is the three numbers of Squares in norm.cuh."""

    name: str
    total: bool  #: a last row adds up those of all arrays


#: The gradients' squares, for clipping and skipping; and the sums that the rule declares.
GRADIENTS, OWN = SumKind("gradients", True), SumKind("own", False)


#: "sum" reads the arrays, "combine" adds other devices' or ranks' sums, and "finish" acts on the result. "prepare"
#: advances the counts and computes each array's scalars. "apply" writes state and weights, but before a "transform"
#: it leaves the weights to "subtract". "follow" advances the averages of arrays that were stepped only in some rows.
Pass: TypeAlias = Literal[
    "sum_gradients", "combine_gradients", "finish_gradients",
    "prepare", "advance_factored",
    "sum_own", "combine_own", "finish_own",
    "apply", "transform", "subtract", "follow",
]  # fmt: skip
#: The sums that each "combine" pass adds to.
COMBINED_SUMS: dict[Pass, SumKind] = {"combine_gradients": GRADIENTS, "combine_own": OWN}


@cache
def passes_of(rule: Rule | None, measured: bool, combined: bool) -> tuple[Pass, ...]:
    """List a step's passes in their order. The rule is None for a step that has no weights."""
    passes: list[Pass] = ["sum_gradients", "combine_gradients", "finish_gradients"] if measured else []
    passes.append("prepare")
    if rule and rule.factored:
        passes.append("advance_factored")
    if rule and rule.sums:
        passes += "sum_own", "combine_own", "finish_own"
    passes += ("apply", "transform", "subtract") if rule and rule.transform else ("apply",)
    return tuple(each for each in passes if combined or not each.startswith("combine"))
