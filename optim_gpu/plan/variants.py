"""Kernel variants: what is fixed when a kernel is compiled, and which one each array needs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache, partial
from typing import Literal, NamedTuple, TypeAlias

from ..arrays.dtypes import DType, computed, named, real_type
from ..arrays.layouts import HOST, Layout, c_order, inner_to_outer, spread
from ..formats import PLAIN, stored_as
from ..options import Switches
from ..rule import Rule, Sums
from .operands import GRAD, KEPT, PARAM, UPDATE, Operand, Operands, before_transform, formats_of, operands_of
from .walk import Walk, walk, walk_masked, walk_rows

Addressing: TypeAlias = Literal["dense", "strided", "rows"]
#: Which part of a step a plan takes: `Part` in kernels/operands.cuh.
Stage: TypeAlias = Literal["WholeStep", "BeforeTransform", "AfterTransform", "Following"]
_MOST_OPERANDS = 32  #: Kernels have a bit for each.


@dataclass(frozen=True, eq=False)
class Variant:
    """The compile-time form of a kernel: its rule, dtypes, formats and loop. Make one with `variant_of`."""

    rule: Rule
    real: str  #: the type that the rule computes in
    operands: Operands
    conditioned: bool
    cautious: bool
    modulus: bool  #: whether complex numbers are clipped and bounded whole
    flags: tuple[bool, ...]  #: the struct's template arguments: for its optional states, and its `special` options
    stage: Stage
    addressing: Addressing

    def but(self, addressing: Addressing) -> Variant:
        fixed = self.rule, self.real, self.operands, self.conditioned, self.cautious, self.modulus, self.flags
        return variant_of(*fixed, self.stage, addressing)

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

    @cached_property
    def copies(self) -> list[int]:
        """The operands that start as the weights, where the step reaches all rows. The engine copies the others."""
        if self.addressing == "rows" or not (self.has(GRAD) and self.has(PARAM)):
            return []
        return [k for k in self.walked if k >= KEPT and self.operands[k].name in self.rule.copies]

    @property
    def zero_grad(self) -> bool:
        return self.operands[GRAD].written

    # A variant without weights only zeroes gradients, or has a rule that needs none of the following.
    @property
    def sums(self) -> Sums | None:
        return _sums_of(self.rule, self.stage) if self.has(PARAM) and not self.rule.proximal else None

    @property
    def tallied(self) -> int:
        return self.rule.tallied if self.has(PARAM) else 0

    @cached_property
    def factored(self) -> list[int]:
        return self.operands.factored if self.has(PARAM) and self.stage in ("WholeStep", "AfterTransform") else []


#: Equal variants are one object, so that they hash quickly.
variant_of = cache(Variant)


class RowsLayout(NamedTuple):
    """The layout of a sparse gradient in a plan. Any number of rows up to that of `values` fits."""

    values: Layout
    mask: Layout | None = None  #: for a `Masked` gradient, whose values have all rows


def lead_of(arrays: Sequence[Layout | None]) -> Layout:
    """Return the layout that sets shape, precision and order: the weights', else the state's, else the gradient's."""
    return next(each for each in (arrays[PARAM], *arrays[KEPT:], arrays[GRAD]) if each)


def _sums_of(rule: Rule, stage: Stage) -> Sums | None:
    return rule.transform.sums if rule.transform and stage == "AfterTransform" else rule.sums


@cache
def _left_out(rule: Rule, stage: Stage) -> set[int]:
    """Return the operands that a stage has no use for."""
    table = operands_of(rule)
    match stage:
        case "Following":
            followed = [k for k in table.states if table[k].read and rule.follows_weights]
            rows = {GRAD, *table.states, *table.rows("option")} - {*followed}
        case "BeforeTransform":
            rows = {*table.factored, *table.rows("option")}
        case "AfterTransform":
            rows = {*table.rows("state", "element")}
        case _:
            rows = set()
    return rows | {companion for k in rows if (companion := table[k].companion)}


@lru_cache(maxsize=4096)
def classify(
    rule: Rule, grad: Layout | RowsLayout, targets: tuple[Layout | None, ...], switches: Switches, stage: Stage
) -> tuple[Variant, Walk]:
    """Choose one parameter's kernel variant, and the walk over its elements."""
    table, (values, mask) = operands_of(rule), grad if isinstance(grad, RowsLayout) else (grad, None)
    layouts = [None if k in _left_out(rule, stage) else layout for k, layout in enumerate([values, *targets])]
    optional = [targets[k - PARAM] for k, state in enumerate(rule.states, KEPT) if state.needed_by]
    flags = (*map(bool, optional), *(switches.special or [False] * len(rule.special)))
    moves_weights = layouts[PARAM] is not None and stage in ("WholeStep", "AfterTransform")
    if stage in ("Following", "AfterTransform"):
        switches = switches._replace(zero_grad=False)
    if isinstance(grad, RowsLayout):  # `Plan.following` has it.
        layouts[table.average] = None
    if stage == "BeforeTransform" and (weights := layouts[PARAM]):
        layouts[UPDATE] = c_order(weights.shape, stack_type(rule, switches, weights), weights.device)
    if mask:
        layouts += [None] * (len(table) - 1 - len(layouts)) + [mask]
    while not layouts[-1] and len(layouts) - 1 > table.average:
        layouts.pop()
    shape, _, dtype, device = lead = lead_of(table.elementwise(layouts))
    walked = [
        spread(each, shape, row.role == "mask") if each and row.role in ("option", "mask") else each
        for row, each in zip(table, table.elementwise(layouts), strict=False)
    ]
    modulus = switches.modulus and dtype.kind == "c"
    dtypes = [real_type(each.dtype) if each else None for each in layouts]
    # One variant serves the parameters with and without factored state.
    if moves_weights:
        for k in table.factored:
            dtypes[k] = computed(dtype)
    operands = _stored(rule, tuple(dtypes), switches, modulus)
    if stage == "BeforeTransform":
        operands = before_transform(operands, rule)
    items = [_item(row, each, dtype) for row, each in zip(operands, walked, strict=True)]
    real, cautious = real_type(computed(dtype)).name, switches.cautious_weight_decay and moves_weights
    make = partial(variant_of, rule, real, operands, switches.conditioned, cautious, modulus, flags, stage)
    variant = make("rows")
    if variant.noisy:  # The noise depends on each element's index in C order, which is walked like an operand.
        indices = c_order(shape, named("int8"), device)
        walked.append(indices)
        items.append(1)
        lead = indices if variant.scaled else lead
    if len(walked) > _MOST_OPERANDS:
        raise ValueError(f"{rule.name} has too many states for a mask, or for an array as lr_mult or a bound")
    if mask:
        return variant, walk_masked(walked, lead, items, len(table) - 1, len(mask.shape))
    if isinstance(grad, RowsLayout):
        return variant, walk_rows(walked, lead, items, grad.values.shape[0])
    route = walk(walked, lead, items, _row_by_row(rule, lead) if variant.factored else inner_to_outer(lead))
    return make("strided" if route.axes else "dense"), route


def _row_by_row(rule: Rule, lead: Layout) -> list[int]:
    """Order the axes for factored state, innermost first. Without column state, any order within a row will do."""
    if rule.row_axis == 0 and all(each.per == "row" for each in rule.factored):
        return sorted(inner_to_outer(lead), key=lambda axis: axis == 0)
    return list(reversed(range(len(lead.shape))))


def stack_type(rule: Rule, switches: Switches, weights: Layout) -> DType:
    """Return the dtype in which a rule's transform gets these weights' steps."""
    if switches.transform_dtype:
        return named(switches.transform_dtype)
    halves = rule.transform and rule.transform.dtype and weights.device != HOST
    return named("float16") if halves else computed(weights.dtype)


def _item(row: Operand, layout: Layout | None, weights: DType) -> int:
    """Return an array's stride for each real number of the weights. Both parts of a complex one share a rate."""
    if layout is None or row.role == "mask" or (row.role == "option" and weights.kind == "c" and not row.halved):
        return 0
    return real_type(layout.dtype).itemsize >> row.halved


@lru_cache(maxsize=256)
def _stored(rule: Rule, dtypes: tuple[DType | None, ...], switches: Switches, modulus: bool) -> Operands:
    """Fill in the operands' dtypes and formats. The format of state follows from its dtype."""
    table, weights, rows = operands_of(rule), dtypes[PARAM], []
    formats = formats_of(table, switches, named("float32") if weights is None else weights)
    for k, (row, dtype) in enumerate(zip(table, dtypes, strict=False)):
        format = formats.get(k, PLAIN) if dtype is not None else PLAIN
        if dtype is not None and k in table.compactable:
            format = stored_as(dtype.name)
        name, written = None if dtype is None else dtype.name, row.written and (k != GRAD or switches.zero_grad)
        if dtypes[GRAD] is None and k in (PARAM, table[PARAM].companion):
            written = False
        halved = modulus and (row.role == "option" or row.name in rule.squares)
        rows.append(row._replace(dtype=name, format=format, written=written, halved=halved))
    return Operands(rows)
