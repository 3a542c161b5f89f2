"""A step as an ordered list of passes. Each backend has a way to run each pass, and runs the list."""

from __future__ import annotations

from functools import cache
from typing import Any, Literal, NamedTuple

from ..rule import GRADIENTS, TRIAL, Sums


class Pass(NamedTuple):
    #: "sum" reads the arrays, "combine" adds other devices' or ranks' sums to the result, and "finish" draws what
    #: follows from it. "prepare" advances the counts and works out each array's scalars, and "apply" writes.
    action: Literal["sum", "combine", "finish", "prepare", "apply"]
    sums: Sums | None = None


SUM_GRADIENTS, FINISH_GRADIENTS = Pass("sum", GRADIENTS), Pass("finish", GRADIENTS)
SUM_TRIAL, FINISH_TRIAL = Pass("sum", TRIAL), Pass("finish", TRIAL)
PREPARE, APPLY = Pass("prepare"), Pass("apply")


@cache
def passes_of(before: tuple[Sums, ...], after: tuple[Sums, ...], combined: bool) -> tuple[Pass, ...]:
    """For a step that needs some sums before its prepare pass, and some after it."""
    actions: list[Any] = ["sum", *["combine"] * combined, "finish"]
    first, second = ([Pass(action, sums) for sums in each for action in actions] for each in (before, after))
    return (*first, PREPARE, *second, APPLY)
