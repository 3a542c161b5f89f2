"""A step as an ordered list of passes. Each backend has a way to run each pass, and runs the list."""

from __future__ import annotations

from functools import cache
from typing import Literal, NamedTuple

from ..rule import Rule


class SumKind(NamedTuple):
    """A table of sums with a row for each parameter. Each sum is the three numbers of Squares in norm.cuh."""

    name: str
    total: bool  #: a last row adds up those of all arrays


#: The gradients' squares, for clipping and skipping; and the sums that the rule declares.
GRADIENTS, OWN = SumKind("gradients", True), SumKind("own", False)


class Pass(NamedTuple):
    #: "sum" reads the arrays, "combine" adds other devices' or ranks' sums, and "finish" acts on the result. "prepare"
    #: advances the counts and computes each array's scalars, and "factored" advances row and column state. "apply"
    #: writes the rest. If a "transform" follows, it leaves the weights to "subtract".
    #: "follow" advances the averages of the arrays that were stepped only in some rows.
    action: Literal["sum", "combine", "finish", "prepare", "factored", "apply", "transform", "subtract", "follow"]
    sums: SumKind | None = None


SUM_GRADIENTS, FINISH_GRADIENTS = Pass("sum", GRADIENTS), Pass("finish", GRADIENTS)
SUM_OWN, FINISH_OWN = Pass("sum", OWN), Pass("finish", OWN)
PREPARE, FACTORED, APPLY = Pass("prepare"), Pass("factored"), Pass("apply")
TRANSFORM, SUBTRACT, FOLLOW = Pass("transform"), Pass("subtract"), Pass("follow")


@cache
def passes_of(rule: Rule | None, measured: bool, combined: bool) -> tuple[Pass, ...]:
    """List a step's passes in their order. The rule is None for a step that has no weights."""

    def summing(kind: SumKind) -> list[Pass]:
        return [Pass("sum", kind), *([Pass("combine", kind)] if combined else []), Pass("finish", kind)]

    passes = [*summing(GRADIENTS), PREPARE] if measured else [PREPARE]
    if rule and rule.factored:
        passes.append(FACTORED)
    if rule and rule.sums:
        passes += summing(OWN)
    return (*passes, APPLY, TRANSFORM, SUBTRACT) if rule and rule.transform else (*passes, APPLY)
