"""The table of a step's arrays, its *operands*. Python and C++ find an operand only through it.

A rule has one table, and each kernel variant a copy that also says which operands exist, and how they are stored.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from typing import Any, Literal, NamedTuple, TypeVar

from ..arrays.descriptors import Array, Descriptors, describe
from ..arrays.dtypes import DType
from ..formats import PLAIN, WEIGHT_FORMATS, Format, state_format
from ..options import Switches
from ..rule import AVERAGE, REMAINDER, SCALES, Rule

T = TypeVar("T")
#: The first rows of every table, as in kernels/operands.cuh. What an optimizer keeps follows from KEPT on.
GRAD, PARAM, UPDATE, KEPT = range(4)
#: The options that may be arrays with a number for each weight. Only a proximal rule has the last.
SPREAD = ("lr_mult", "low", "high", "l1")


class Operand(NamedTuple):
    name: str
    role: Literal["grad", "param", "update", "state", "average", "companion", "option", "mask"]
    #: It has a number for each weight, for every PER_SCALE of them, for each row or column, or for the whole array.
    extent: Literal["element", "scale", "row", "column", "array"] = "element"
    companion: int | None = None  #: the row of the second array that its format may keep
    # The rest is a variant's.
    dtype: str | None = None  #: its real type, or None if it is absent
    format: Format = PLAIN
    read: bool = True  #: This and `written` are about the apply pass.
    written: bool = True
    halved: bool = False  #: it has one real number for each complex weight, which the rule takes whole


class Operands(tuple[Operand, ...]):
    """A table of operands. A row's position seeds its rounding noise, so rows are only ever added at the end."""

    def rows(self, role: str | None = None, extent: str | None = None) -> list[int]:
        return [k for k, each in enumerate(self) if role in (None, each.role) and extent in (None, each.extent)]

    @cached_property
    def states(self) -> list[int]:
        """The rule's arrays, without its scalars."""
        return [k for k in self.rows("state") if self[k].extent != "array"]

    @cached_property
    def factored(self) -> list[int]:
        """The rule's arrays that have a number for each row or column."""
        return [k for k in self.states if self[k].extent != "element"]

    @cached_property
    def compactable(self) -> list[int]:
        """The rule's arrays that `state_dtype` applies to."""
        return [k for k in self.states if self[k].companion is not None]

    @cached_property
    def scalars(self) -> list[int]:
        return self.rows("state", "array")

    @cached_property
    def average(self) -> int:
        return self.rows("average")[0]

    @cached_property
    def kept(self) -> dict[str, Operand]:
        """Every array that an optimizer may keep for a parameter, by name."""
        return {each.name: each for each in self[KEPT:] if each.role not in ("option", "mask")}

    def row(self, role: str, name: str) -> int:
        """Return the row of an option's array or of the mask, or -1 if the variant has none."""
        return next((k for k, each in enumerate(self) if (each.role, each.name) == (role, name)), -1)

    def companion_of(self, name: str | None) -> str | None:
        """Return the name of a state's companion array, or for None that of the weights'."""
        row = (self.kept[name] if name else self[PARAM]).companion
        return None if row is None else self[row].name

    def elementwise(self, arrays: Sequence[T | None]) -> list[T | None]:
        """Keep those of a parameter's arrays that are walked element by element, and put None for the others."""
        return [
            x if row.extent == "element" or row.role == "mask" else None for row, x in zip(self, arrays, strict=False)
        ]


@cache
def operands_of(rule: Rule) -> Operands:
    rows = [Operand("grad", "grad"), Operand("param", "param"), Operand("update_out", "update", read=False)]
    for state in rule.states:
        extent: Any = state.per
        written = state.name in rule.copies or not (state.only_summed or state.is_factored)
        rows.append(Operand(state.name, "state", extent, read=not state.only_summed, written=written))
    rows += [Operand(AVERAGE.name, "average")]
    companions = {PARAM: Operand(REMAINDER, "companion")}
    compactable = [k for k in Operands(rows).states if rows[k].name in rule.compactable]
    for k in compactable:
        companions[k] = Operand(rows[k].name + SCALES, "companion", "scale", written=rows[k].written)
    for k, companion in companions.items():
        rows[k] = rows[k]._replace(companion=len(rows))
        rows.append(companion)
    rows += [Operand(name, "option", written=False) for name in (SPREAD if rule.proximal else SPREAD[:-1])]
    return Operands([*rows, Operand("mask", "mask", "row", written=False)])


def before_transform(operands: Operands, rule: Rule) -> Operands:
    """Return the table for the stage that leaves the rule's result in UPDATE, and the weights as they are."""
    rows = list(operands)
    needs_weights = rule.reads_weights or any(each.name in rule.copies for each in rule.states)
    for k, row in enumerate(operands):
        if k in (PARAM, operands[PARAM].companion, operands.average, *operands.factored):
            rows[k] = row._replace(read=k == PARAM and needs_weights, written=False)
    return Operands(rows)


def formats_of(operands: Operands, switches: Switches, weights: DType) -> dict[int, Format]:
    """Return the formats of the weights and of compactable state, by row. All other operands are plain."""
    states = {k: format_of(operands[k].name, switches) for k in operands.compactable}
    rounding = switches.rounding if weights.itemsize == 2 else "nearest"
    return {PARAM: WEIGHT_FORMATS[rounding](state_format(switches.state_dtype))} | states


def format_of(name: str, switches: Switches) -> Format:
    """Return the format of a state that `state_dtype` applies to."""
    return state_format(switches.state_dtype, dict(switches.narrowest).get(name))


def with_options(rule: Rule, targets: Descriptors, params: int, arrays: Mapping[tuple[str, int], Array]) -> Descriptors:
    """Append to a step's targets the options that are arrays, given by operand name and parameter position."""
    table = operands_of(rule)
    options = table.rows("option")
    absent = [None] * ((options[0] - PARAM) * params - len(targets.layouts))
    rows = [arrays.get((table[k].name, at)) for k in options for at in range(params)]
    return targets.followed_by(describe(absent + rows, str, lambda _: False))
