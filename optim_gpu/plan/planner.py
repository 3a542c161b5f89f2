"""Sorts a step's arrays by the kernel variant that they need.

A plan knows layouts but no addresses, so it outlives the gradients that it was made for. Lists of a
step's arrays are flat: with n parameters, operand k of parameter i is at position k * n + i.
"""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache, partial
from typing import Literal, NamedTuple, TypeAlias

from ..arrays.descriptors import Layout
from ..arrays.dtypes import DType, computed, named, real_type
from ..arrays.layouts import c_order
from ..formats.plain import PLAIN
from ..formats.table import stored_as
from ..options.table import Key, Switches
from ..rule import GRADIENTS, Rule
from .operands import GRAD, KEPT, PARAM, Operands, formats_of, operands_of
from .passes import Pass, passes_of
from .walk import Walk, walk, walk_rows

Addressing: TypeAlias = Literal["dense", "strided", "rows"]


@dataclass(frozen=True, eq=False)
class Variant:
    """What changes a kernel's memory traffic or its loop. No option's value is among it. `variant_of` makes them."""

    rule: Rule
    real: str  #: the type that the rule computes in
    operands: Operands
    conditioned: bool
    addressing: Addressing

    def has(self, k: int) -> bool:
        return self.operands[k].dtype is not None

    @cached_property
    def present(self) -> list[int]:
        return [k for k, each in enumerate(self.operands) if each.dtype]

    @cached_property
    def walked(self) -> list[int]:
        """The operands that exist, and have an element for each weight."""
        return [k for k in self.present if self.operands[k].extent == "element"]

    @cached_property
    def noisy(self) -> bool:
        """Whether anything is rounded stochastically. Its walk then has one more column, of indices in C order."""
        return any(each.format.noisy for each in self.operands)

    @cached_property
    def scaled(self) -> bool:
        """Whether elements share scales, and so must be stepped together and in C order."""
        return any(each.format.scaled for each in self.operands)

    @property
    def zero_grad(self) -> bool:
        return self.operands[GRAD].written

    @property
    def trial(self) -> bool:
        return self.rule.trial and self.has(PARAM)


#: Equal variants are one object, so that they hash quickly.
variant_of = cache(Variant)


class Slot(NamedTuple):
    """One parameter's place in a plan."""

    param: int
    group: int
    lr_mult: float  #: its factor from an `lr_mult` given by key
    walk: Walk
    identity: int  #: stands for the parameter in the noise, wherever a named one is among the others
    first_index: int  #: of its elements in that parameter, if it is a shard


class Plan(NamedTuple):
    params: int  #: how many there are, those without a slot included
    batches: dict[Variant, list[Slot]]
    passes: tuple[Pass, ...]


class RowsLayout(NamedTuple):
    """Stands for a sparse gradient in a plan. Any number of rows up to that of `values` fits."""

    values: Layout


def make_plan(
    rule: Rule,
    grads: Sequence[Layout | RowsLayout | None],
    targets: Sequence[Layout | None],
    switches: Sequence[Switches],
    groups: Sequence[int] = (),
    keys: Sequence[Key] = (),
    factors: Mapping[Key, float] = {},
    first_indices: Mapping[int, int] = {},
    combined: bool = False,
) -> Plan:
    """Plan a step over checked layouts, with each group's switches. A parameter without a gradient is left out."""
    batches: dict[Variant, list[Slot]] = {}
    for param, grad in enumerate(grads):
        if grad:
            group, key = groups[param] if groups else 0, keys[param] if keys else param
            variant, route = _classify(rule, grad, tuple(targets[param :: len(grads)]), switches[group])
            identity = key if isinstance(key, int) else 2**32 + zlib.crc32(key.encode(errors="surrogatepass"))
            slot = Slot(param, group, factors.get(key, 1.0), route, identity, first_indices.get(param, 0))
            batches.setdefault(variant, []).append(slot)
    measured = any(switches[group].measured for group in set(groups or [0]))
    own_sums = rule.sums if any(variant.has(PARAM) for variant in batches) else ()
    return Plan(len(grads), batches, passes_of((GRADIENTS,) * measured, own_sums, combined))


def lead_of(arrays: Sequence[Layout | None]) -> Layout:
    """The layout that sets the shape, precision and order: the weights', else the state's, else the gradient's."""
    return next(each for each in (arrays[PARAM], *arrays[KEPT:], arrays[GRAD]) if each)


@lru_cache(maxsize=4096)
def _classify(
    rule: Rule, grad: Layout | RowsLayout, targets: tuple[Layout | None, ...], switches: Switches
) -> tuple[Variant, Walk]:
    table, layouts = operands_of(rule), [grad.values if isinstance(grad, RowsLayout) else grad, *targets]
    while not layouts[-1] and table[len(layouts) - 1].role == "companion":
        layouts.pop()
    walked = table.elementwise(layouts)
    shape, _, dtype, device = lead = lead_of(walked)
    operands = _stored(table, tuple(real_type(each[2]) if each else None for each in layouts), switches)
    make = partial(variant_of, rule, real_type(computed(dtype)).name, operands, switches.conditioned)
    if (variant := make("rows")).noisy:
        walked.append(indices := c_order(shape, named("int8"), device))
        lead = indices if variant.scaled else lead
    if isinstance(grad, RowsLayout):
        return variant, walk_rows(walked, lead, grad.values[0][0])
    route = walk(walked, lead)
    return make("strided" if route.axes else "dense"), route


@lru_cache(maxsize=256)
def _stored(table: Operands, dtypes: tuple[DType | None, ...], switches: Switches) -> Operands:
    """The table with these arrays' dtypes and formats. A function's state tells its format by its dtype."""
    weights, rows = dtypes[PARAM], []
    formats = formats_of(table, switches, named("float32") if weights is None else weights)
    for k, (row, dtype) in enumerate(zip(table, dtypes, strict=False)):
        format = formats.get(k, PLAIN) if dtype is not None else PLAIN
        if dtype is not None and k in table.states and not switches.state_dtype:
            format = stored_as(dtype.name)
        name = None if dtype is None else dtype.name
        rows.append(row._replace(dtype=name, format=format, written=k != GRAD or switches.zero_grad))
    return Operands(rows)
