"""Sorts a step's arrays by the kernel variant that they need.

A plan knows layouts but no addresses, so it outlives the gradients that it was made for. Lists of a
step's arrays are flat: with n parameters, operand k of parameter i is at position k * n + i.
"""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache, partial
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from ..arrays.descriptors import Array, Layout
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
    """One parameter's place in a plan, which has these as the columns of an int64 table."""

    param: int
    group: int
    identity: int  #: stands for the parameter in the noise, wherever a named one is among the others
    first_index: int  #: of its elements in that parameter, if it is a shard
    variant: int  #: its number in the plan, or -1 if the parameter has had no gradient
    size: int  #: of its walk
    rank: int  #: the number of that walk's axes


_PLACEMENT = Slot._fields.index("variant")


class RowsLayout(NamedTuple):
    """Stands for a sparse gradient in a plan. Any number of rows up to that of `values` fits."""

    values: Layout


@dataclass(frozen=True, eq=False)
class Plan:
    rule: Rule
    grads: list[Layout | RowsLayout | None]
    targets: Sequence[Layout | None]
    switches: Sequence[Switches]  #: each parameter's
    measured: bool
    combined: bool
    slots: Array  #: a Slot for each parameter
    variants: dict[Variant, int]
    axes: dict[int, tuple[tuple[int, ...], ...]]  #: of each parameter's walk, unless it is dense

    @property
    def params(self) -> int:
        return len(self.grads)

    def moved(self, grads: Mapping[int, Layout | RowsLayout]) -> Plan:
        """The plan in which these parameters have gradients of these layouts. The others cost no Python."""
        layouts, slots, variants, axes = self.grads.copy(), self.slots.copy(), self.variants.copy(), self.axes.copy()
        placements: list[int] = []
        for param, grad in grads.items():
            targets = tuple(self.targets[param :: len(layouts)])
            variant, (size, own_axes) = _classify(self.rule, grad, targets, self.switches[param])
            layouts[param] = grad
            placements += variants.setdefault(variant, len(variants)), size, len(own_axes)
            if own_axes:
                axes[param] = own_axes
        slots[list(grads), _PLACEMENT:] = np.array(placements, np.int64).reshape(-1, 3)
        return replace(self, grads=layouts, slots=slots, variants=variants, axes=axes)

    @cached_property
    def batches(self) -> dict[Variant, Array]:
        """The slots of each variant that has any."""
        found = {each: self.slots.compress(self.slots[:, _PLACEMENT] == n, 0) for each, n in self.variants.items()}
        return {variant: slots for variant, slots in found.items() if len(slots)}

    @cached_property
    def passes(self) -> tuple[Pass, ...]:
        own_sums = self.rule.sums if any(variant.has(PARAM) for variant in self.batches) else ()
        return passes_of((GRADIENTS,) * self.measured, own_sums, self.combined)


def make_plan(
    rule: Rule,
    grads: Sequence[Layout | RowsLayout | None],
    targets: Sequence[Layout | None],
    switches: Sequence[Switches],
    groups: Sequence[int] = (),
    keys: Sequence[Key] = (),
    first_indices: Mapping[int, int] = {},
    combined: bool = False,
) -> Plan:
    """Plan a step over checked layouts, with each group's switches. A parameter without a gradient is left out."""
    count = len(grads)
    slots, groups = np.zeros((count, len(Slot._fields)), np.int64), groups or [0] * count
    params, numbers, identities, firsts, variants, *_ = slots.T
    params[:], numbers[:], variants[:] = np.arange(count), groups, -1
    identities[:] = list(map(_identity, keys)) or params
    firsts[list(first_indices)] = list(first_indices.values())
    measured = any(switches[group].measured for group in set(groups))
    empty = Plan(
        rule, [None] * count, targets, [switches[group] for group in groups], measured, combined, slots, {}, {}
    )
    return empty.moved({param: grad for param, grad in enumerate(grads) if grad})


def _identity(key: Key) -> int:
    return key if isinstance(key, int) else 2**32 + zlib.crc32(key.encode(errors="surrogatepass"))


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
