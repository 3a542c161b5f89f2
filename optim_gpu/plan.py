"""Sorts a step's arrays by the kernel variant that they need.

A plan knows layouts but no addresses, so it outlives the gradients that it was made for. Lists of a
step's arrays are flat: with n parameters, operand k of parameter i is at position k * n + i.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, NamedTuple, TypeAlias

from .arrays import Array, Layout
from .geometry import REAL_TYPES, Walk, walk, walk_rows
from .options import Rate
from .rule import GRAD, PARAM, STATE, Rule
from .settings import Settings, Switches

#: Stands in where the caller gave no step, which is allowed if only being the first could matter.
LATER_STEP = 2

Addressing: TypeAlias = Literal["dense", "strided", "rows"]


class Variant(NamedTuple):
    """What changes a kernel's memory traffic or its loop. No option's value is among it."""

    rule: Rule
    real: str  #: the type that the rule computes in
    stored: tuple[str | None, ...]  #: each operand's real type, or None if it is absent
    zero_grad: bool
    conditioned: bool
    addressing: Addressing

    @property
    def trial(self) -> bool:
        return self.rule.trial and bool(self.stored[PARAM])


class Member(NamedTuple):
    """What a parameter takes from its group, other than the values in `Tuning`."""

    group: int
    lr_mult: float  #: its factor from an `lr_mult` given by name
    switches: Switches


class Slot(NamedTuple):
    """One parameter's place in a plan."""

    param: int
    member: Member
    walk: Walk


class Plan(NamedTuple):
    params: int  #: how many there are, those without a slot included
    batches: dict[Variant, list[Slot]]
    measured: bool  #: whether a step begins with the measure phase


class Tuning(NamedTuple):
    """The values that a group is stepped with. They may change while a plan stays."""

    settings: Settings
    lr: Rate
    grad_scale: float | Array = 1.0  #: the same in every group
    step: int | Array = LATER_STEP  #: read only where there are no counts


class RowsLayout(NamedTuple):
    """Stands for a sparse gradient in a plan. Any number of rows up to that of `values` fits."""

    values: Layout


def make_plan(
    rule: Rule, grads: Sequence[Layout | RowsLayout | None], targets: Sequence[Layout | None], members: Sequence[Member]
) -> Plan:
    """Plan a step over checked layouts. A parameter whose gradient has none is left out."""
    batches: dict[Variant, list[Slot]] = {}
    for param, (grad, member) in enumerate(zip(grads, members, strict=True)):
        if grad:
            variant, route = _classify(rule, grad, tuple(targets[param :: len(members)]), member.switches)
            batches.setdefault(variant, []).append(Slot(param, member, route))
    return Plan(len(members), batches, any(member.switches.measured for member in members))


def lead_of(operands: Sequence[Layout | None]) -> Layout:
    """The layout that sets the shape, precision and order: the weights', else the state's, else the gradient's."""
    return next(each for each in (operands[PARAM], *operands[STATE:], operands[GRAD]) if each)


@lru_cache(maxsize=4096)
def _classify(
    rule: Rule, grad: Layout | RowsLayout, targets: tuple[Layout | None, ...], switches: Switches
) -> tuple[Variant, Walk]:
    layouts = (grad.values if isinstance(grad, RowsLayout) else grad, *targets)
    operands = rule.without_scalars(layouts)
    lead = lead_of(operands)
    addressing: Addressing
    if isinstance(grad, RowsLayout):
        route, addressing = walk_rows(operands, lead, grad.values[0][0]), "rows"
    else:
        route = walk(operands, lead)
        addressing = "strided" if route.axes else "dense"
    stored = tuple(REAL_TYPES[each[2]].name if each else None for each in layouts)
    return Variant(rule, REAL_TYPES[lead[2]].name, stored, switches.zero_grad, switches.conditioned, addressing), route
