"""Sorts a step's arrays by the kernel variant that they need.

A plan knows layouts but no addresses, so it outlives the gradients that it was made for. Lists of a
step's arrays are flat: with n parameters, operand k of parameter i is at position k * n + i.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from .arrays import Array, Layout
from .geometry import REAL_TYPES, Walk, walk
from .options import Rate
from .rule import GRAD, PARAM, STATE, Rule, Settings

#: Stands in where the caller gave no step, which is allowed if only being the first could matter.
LATER_STEP = 2


class Variant(NamedTuple):
    """What changes a kernel's memory traffic or its loop. No option's value is among it."""

    rule: Rule
    real: str  #: the type that the rule computes in
    stored: tuple[str | None, ...]  #: each operand's real type, or None if it is absent
    zero_grad: bool
    dense: bool


class Member(NamedTuple):
    """What a parameter takes from its group, other than the values in `Tuning`."""

    group: int
    lr_mult: float  #: its factor from an `lr_mult` given by name
    zero_grad: bool


class Slot(NamedTuple):
    """One parameter's place in a plan."""

    param: int
    member: Member
    walk: Walk


class Plan(NamedTuple):
    params: int  #: how many there are, those without a slot included
    batches: dict[Variant, list[Slot]]


class Tuning(NamedTuple):
    """The values that a group is stepped with. They may change while a plan stays."""

    settings: Settings
    lr: Rate
    step: int | Array = LATER_STEP  #: read only where there are no counts


def make_plan(rule: Rule, layouts: Sequence[Layout | None], members: Sequence[Member]) -> Plan:
    """Plan a step over checked layouts. A parameter whose gradient has none is left out."""
    batches: dict[Variant, list[Slot]] = {}
    for param, member in enumerate(members):
        operands = tuple(layouts[param :: len(members)])
        if operands[GRAD]:
            variant, route = _classify(rule, operands, member.zero_grad)
            batches.setdefault(variant, []).append(Slot(param, member, route))
    return Plan(len(members), batches)


def lead_of(operands: Sequence[Layout | None]) -> Layout:
    """The layout that sets the shape, precision and order: the weights', else the state's, else the gradient's."""
    return next(each for each in (operands[PARAM], *operands[STATE:], operands[GRAD]) if each)


@lru_cache(maxsize=4096)
def _classify(rule: Rule, operands: tuple[Layout | None, ...], zero_grad: bool) -> tuple[Variant, Walk]:
    lead = lead_of(operands)
    route = walk(operands, lead)
    stored = tuple(REAL_TYPES[each[2]].name if each else None for each in operands)
    return Variant(rule, REAL_TYPES[lead[2]].name, stored, zero_grad, dense=not route.axes), route
