"""The table of a step's arrays. Python and C++ find an operand only through it.

A rule has one table, and each kernel variant a copy that also says which operands exist, and how they are stored.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, cached_property
from typing import Literal, NamedTuple, TypeVar

from ..arrays.dtypes import DType
from ..formats.plain import PLAIN, Format
from ..formats.table import state_format, weight_format
from ..options.table import Switches
from ..rule import AVERAGE, REMAINDER, SCALES, Rule

T = TypeVar("T")
#: The first rows of every table, as in kernels/operands.cuh. What an optimizer keeps follows from KEPT on.
GRAD, PARAM, UPDATE, KEPT = range(4)


class Operand(NamedTuple):
    name: str
    role: Literal["grad", "param", "update", "state", "average", "companion"]
    #: It has a number for each weight, for every PER_SCALE of them, or for the whole array.
    extent: Literal["element", "scale", "array"] = "element"
    companion: int | None = None  #: the row of the second array that its format may keep
    # The rest is a variant's.
    dtype: str | None = None  #: its real type, or None if it is absent
    format: Format = PLAIN
    written: bool = True


class Operands(tuple[Operand, ...]):
    """A row's position also seeds its noise, so rows are only ever added at the end."""

    def rows(self, role: str | None = None, extent: str | None = None) -> list[int]:
        return [k for k, each in enumerate(self) if role in (None, each.role) and extent in (None, each.extent)]

    @cached_property
    def states(self) -> list[int]:
        """The rule's arrays, without its scalars."""
        return self.rows("state", "element")

    @cached_property
    def scalars(self) -> list[int]:
        return self.rows("state", "array")

    @cached_property
    def average(self) -> int:
        return self.rows("average")[0]

    @cached_property
    def kept(self) -> dict[str, Operand]:
        """By name: all that an optimizer may keep for a parameter."""
        return {each.name: each for each in self[KEPT:]}

    def companion_of(self, name: str | None) -> str | None:
        """For some state, or with None for the weights."""
        row = (self.kept[name] if name else self[PARAM]).companion
        return None if row is None else self[row].name

    def elementwise(self, arrays: Sequence[T | None]) -> list[T | None]:
        """One parameter's arrays, as a pass over its elements sees them."""
        return [each if row.extent == "element" else None for row, each in zip(self, arrays, strict=False)]


@cache
def operands_of(rule: Rule) -> Operands:
    rows = [Operand("grad", "grad"), Operand("param", "param"), Operand("update_out", "update")]
    rows += [Operand(each.name, "state", "array" if each.scalar else "element") for each in rule.states]
    rows += [Operand(AVERAGE.name, "average")]
    companions = {PARAM: Operand(REMAINDER, "companion")}
    companions |= {k: Operand(rows[k].name + SCALES, "companion", "scale") for k in Operands(rows).states}
    for k, companion in companions.items():
        rows[k] = rows[k]._replace(companion=len(rows))
        rows.append(companion)
    return Operands(rows)


def formats_of(operands: Operands, switches: Switches, weights: DType) -> dict[int, Format]:
    """By row, for those operands that may have another than the plain one."""
    state = state_format(switches.state_dtype)
    return {PARAM: weight_format(switches.rounding, state, weights)} | dict.fromkeys(operands.states, state)
