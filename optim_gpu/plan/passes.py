"""A step as an ordered list of passes. Each backend has a way to run each pass, and runs the list."""

from __future__ import annotations

from functools import cache
from typing import Literal, NamedTuple, TypeAlias


class SumKind(NamedTuple):
    """A table of sums with a row for each parameter. Each sum is the three numbers of Squares in norm.cuh."""

    name: str
    total: bool  #: a last row adds up those of all arrays


#: The gradients' squares, for clipping and skipping; and the sums that the rule declares.
GRADIENTS, OWN = SumKind("gradients", True), SumKind("own", False)


#: "sum" reads the arrays, "combine" adds other devices' or ranks' sums, and "finish" acts on the result. "prepare"
#: advances the counts and computes each array's scalars. "apply" writes state and weights. "follow" advances the
#: averages of arrays that were stepped only in some rows. "apply_and_tally" is a proximal rule's "apply", and ends with
#: its `adapt`.
Pass: TypeAlias = Literal[
    "sum_gradients", "combine_gradients", "finish_gradients",
    "prepare", "advance_factored",
    "sum_own", "combine_own", "finish_own",
    "apply", "follow", "apply_and_tally",
]  # fmt: skip
#: The sums that each "combine" pass adds to.
COMBINED_SUMS: dict[Pass, SumKind] = {"combine_gradients": GRADIENTS, "combine_own": OWN}


@cache
def passes_of(measured: bool, factored: bool, summed: bool, last: Pass | None, combined: bool) -> tuple[Pass, ...]:
    """List a step's passes in their order."""
    passes: list[Pass] = ["sum_gradients", "combine_gradients", "finish_gradients"] if measured else []
    passes.append("prepare")
    if factored:
        passes.append("advance_factored")
    if summed:
        passes += "sum_own", "combine_own", "finish_own"
    if last:
        passes.append(last)
    return tuple(each for each in passes if combined or not each.startswith("combine"))
