"""Sorts a step's arrays by the kernel variant that they need.

A plan knows layouts but no addresses, so it outlives the gradients that it was made for. Lists of a
step's arrays are flat: with n parameters, operand k of parameter i is at position k * n + i.
"""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Literal, NamedTuple, TypeAlias

from ..arrays.descriptors import Array, Layout
from ..arrays.dtypes import NARROW, computed, named, real_type
from ..arrays.layouts import c_order
from ..options.checks import Rate
from ..options.table import Key
from ..rule import GRAD, PARAM, STATE, Rule
from .settings import Settings, Switches
from .walk import Walk, walk, walk_rows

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
    stochastic: bool = False  #: the weights are so rounded

    @property
    def state(self) -> str:
        """The type of the rule's arrays."""
        return next(filter(None, self.stored[STATE : self.rule.scalars.start]), self.real)

    @property
    def remainder(self) -> str | None:
        return self.stored[at] if (at := self.rule.average + 1) < len(self.stored) else None

    @property
    def noisy(self) -> bool:
        """Whether anything is rounded stochastically. Its walk then has one more column, of indices in C order."""
        return self.stochastic or self.state != self.real or self.remainder == "int8"

    @property
    def walked(self) -> list[str | None]:
        """`stored`, for the operands that have an element for each weight."""
        return self.rule.without_scalars(self.stored[: self.rule.average + 2])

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
    identity: int  #: stands for the parameter in the noise, wherever a named one is among the others
    first_index: int  #: of its elements in that parameter, if it is a shard


class Plan(NamedTuple):
    params: int  #: how many there are, those without a slot included
    batches: dict[Variant, list[Slot]]
    measured: bool  #: whether a step begins with the measure phase

    @property
    def tried(self) -> bool:
        return any(variant.trial for variant in self.batches)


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
    rule: Rule,
    grads: Sequence[Layout | RowsLayout | None],
    targets: Sequence[Layout | None],
    members: Sequence[Member],
    keys: Sequence[Key] = (),
    first_indices: Mapping[int, int] = {},
) -> Plan:
    """Plan a step over checked layouts. A parameter whose gradient has none is left out."""
    batches: dict[Variant, list[Slot]] = {}
    for param, (grad, member) in enumerate(zip(grads, members, strict=True)):
        if grad:
            variant, route = _classify(rule, grad, tuple(targets[param :: len(members)]), member.switches)
            key = keys[param] if keys else param
            identity = key if isinstance(key, int) else 2**32 + zlib.crc32(key.encode(errors="surrogatepass"))
            batches.setdefault(variant, []).append(Slot(param, member, route, identity, first_indices.get(param, 0)))
    return Plan(len(members), batches, any(member.switches.measured for member in members))


def lead_of(operands: Sequence[Layout | None]) -> Layout:
    """The layout that sets the shape, precision and order: the weights', else the state's, else the gradient's."""
    return next(each for each in (operands[PARAM], *operands[STATE:], operands[GRAD]) if each)


@lru_cache(maxsize=4096)
def _classify(
    rule: Rule, grad: Layout | RowsLayout, targets: tuple[Layout | None, ...], switches: Switches
) -> tuple[Variant, Walk]:
    layouts = [grad.values if isinstance(grad, RowsLayout) else grad, *targets]
    while len(layouts) > rule.average + 1 and not layouts[-1]:
        layouts.pop()
    operands = [each if k <= rule.average + 1 else None for k, each in enumerate(rule.without_scalars(layouts))]
    shape, _, dtype, device = lead = lead_of(operands)
    stored = tuple(real_type(each[2]).name if each else None for each in layouts)
    stochastic = switches.rounding == "stochastic" and stored[PARAM] in NARROW
    real = real_type(computed(dtype)).name
    variant = Variant(rule, real, stored, switches.zero_grad, switches.conditioned, "rows", stochastic)
    if variant.noisy:
        operands.append(indices := c_order(shape, named("int8"), device))
        lead = indices if variant.state == "int8" else lead  # Its blocks follow C order.
    if isinstance(grad, RowsLayout):
        return variant, walk_rows(operands, lead, grad.values[0][0])
    route = walk(operands, lead)
    return variant._replace(addressing="strided" if route.axes else "dense"), route
