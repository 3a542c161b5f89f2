"""Plans a step: sorts its arrays by the kernel variant that they need.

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

from ..arrays.descriptors import HOST, Array, DType, Layout, c_order, computed, inner_to_outer, named, real_type, spread
from ..formats import PLAIN, stored_as
from ..options import Key, Switches
from ..rule import Rule, Sums
from .operands import GRAD, KEPT, PARAM, UPDATE, Operand, Operands, around_transform, formats_of, operands_of
from .passes import Pass, SumKind, passes_of
from .walk import Walk, walk, walk_masked, walk_rows

Addressing: TypeAlias = Literal["dense", "strided", "rows"]
_MOST_OPERANDS = 32  #: Kernels have a bit for each.


@dataclass(frozen=True, eq=False)
class Variant:
    """The compile-time form of a kernel: its rule, dtypes, formats and loop. Make one with `variant_of`."""

    rule: Rule
    real: str  #: the type that the rule computes in
    operands: Operands
    conditioned: bool
    special: tuple[bool, ...]
    addressing: Addressing

    def but(self, operands: Operands, addressing: Addressing) -> Variant:
        return variant_of(self.rule, self.real, operands, self.conditioned, self.special, addressing)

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
    def modulus(self) -> bool:
        """Whether the rule takes complex numbers whole."""
        return any(each.halved for each in self.operands)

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
        return self.rule.sums if self.has(PARAM) else None

    @cached_property
    def factored(self) -> list[int]:
        return self.operands.factored if self.has(PARAM) and self.has(GRAD) else []

    @cached_property
    def stage(self) -> Literal["WholeStep", "BeforeTransform", "AfterTransform", "Following"]:
        """Which part of a step the variant takes: `Part` in kernels/operands.cuh."""
        if not self.has(GRAD):
            return "Following"
        if not (self.rule.transform and self.has(PARAM)):
            return "WholeStep"
        return "AfterTransform" if self.operands[UPDATE].read else "BeforeTransform"

    @cached_property
    def subtracting(self) -> Variant:
        """The variant that takes the rest of the step, after the rule's transform. It shares this one's tasks."""
        table = operands_of(self.rule)
        rows = [row._replace(read=x.read, written=x.written) for row, x in zip(self.operands, table, strict=False)]
        return self.but(around_transform(Operands(rows), self.rule, after=True), self.addressing)


#: Equal variants are one object, so that they hash quickly.
variant_of = cache(Variant)


class Slot(NamedTuple):
    """One parameter's row in a plan's int64 table."""

    param: int
    group: int
    identity: int  #: seeds the parameter's rounding noise: a hash of its name, or else its index
    first_index: int  #: of its elements in that parameter, if it is a shard
    variant: int  #: its number in the plan, or -1 if the parameter has had no gradient
    size: int  #: of its walk
    rank: int  #: the number of that walk's axes


_PLACEMENT = Slot._fields.index("variant")


class RowsLayout(NamedTuple):
    """The layout of a sparse gradient in a plan. Any number of rows up to that of `values` fits."""

    values: Layout
    mask: Layout | None = None  #: for a `Masked` gradient, whose values have all rows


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
    is_following: bool = False  #: whether it is another plan's `following`

    @property
    def params(self) -> int:
        return len(self.grads)

    def moved(self, grads: Mapping[int, Layout | RowsLayout]) -> Plan:
        """Return a plan in which these parameters have gradients of these layouts. The others are not looked at."""
        layouts, slots, variants, axes = self.grads.copy(), self.slots.copy(), self.variants.copy(), self.axes.copy()
        placements: list[int] = []
        classify = _classify_following if self.is_following else _classify
        for param, grad in grads.items():
            targets = tuple(self.targets[param :: len(layouts)])
            variant, (size, own_axes) = classify(self.rule, grad, targets, self.switches[param])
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
        weighted = any(variant.has(PARAM) for variant in self.batches)
        passes = passes_of(self.rule if weighted else None, self.measured, self.combined)
        return (*passes, "follow") if self.following else passes

    @cached_property
    def sparse(self) -> list[int]:
        """The parameters whose gradients are `Rows` or `Masked`, in the order of the kernels' table of selections."""
        batches = [slots for variant, slots in self.batches.items() if variant.addressing == "rows"]
        return [param for slots in batches for param in slots[:, 0].tolist()]

    @cached_property
    def following(self) -> Plan | None:
        """The plan of the pass that advances the averages of all rows, where a gradient has only some."""
        average = (operands_of(self.rule).average - PARAM) * self.params
        averaged = [at for at in self.sparse if self.rule.follows_weights or self.targets[average + at]]
        if not averaged:
            return None
        slots = self.slots.copy()
        slots[:, _PLACEMENT] = -1
        empty = replace(self, slots=slots, variants={}, axes={}, is_following=True)
        return empty.moved({at: self.weights(at) for at in averaged})

    @cached_property
    def prepared(self) -> dict[Variant, Plan]:
        """Every variant with the plan that has its slots, in the order of the prepare pass."""
        return {variant: plan for plan in (self.following, self) if plan for variant in plan.batches}

    def shape_of(self, sums: SumKind) -> tuple[int, int, int]:
        return self.params + sums.total, self.rule.sums.number if self.rule.sums and not sums.total else 1, 3

    def weights(self, param: int) -> Layout:
        layout = self.targets[param]
        assert layout is not None
        return layout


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
    by_param = [switches[group] for group in groups]
    empty = Plan(rule, [None] * count, targets, by_param, measured, combined, slots, {}, {})
    return empty.moved({param: grad for param, grad in enumerate(grads) if grad})


def _identity(key: Key) -> int:
    return key if isinstance(key, int) else 2**32 + zlib.crc32(key.encode(errors="surrogatepass"))


def lead_of(arrays: Sequence[Layout | None]) -> Layout:
    """Return the layout that sets shape, precision and order: the weights', else the state's, else the gradient's."""
    return next(each for each in (arrays[PARAM], *arrays[KEPT:], arrays[GRAD]) if each)


def _classify_following(
    rule: Rule, _: object, targets: tuple[Layout | None, ...], switches: Switches
) -> tuple[Variant, Walk]:
    """Classify for the pass that advances the averages, which takes the weights, the EMA and `follow`'s states."""
    table = operands_of(rule)
    rows = [PARAM, table.average, *(k for k in table.states if table[k].read and rule.follows_weights)]
    rows += [*table.scalars, *filter(None, (table[k].companion for k in rows))]
    followed = tuple(layout if k in rows else None for k, layout in enumerate(targets, PARAM))
    return _classify(rule, None, followed, switches._replace(zero_grad=False))


@lru_cache(maxsize=4096)
def _classify(
    rule: Rule, grad: Layout | RowsLayout | None, targets: tuple[Layout | None, ...], switches: Switches
) -> tuple[Variant, Walk]:
    """Choose one parameter's kernel variant, and the walk over its elements."""
    table, (values, mask) = operands_of(rule), grad if isinstance(grad, RowsLayout) else (grad, None)
    layouts = [values, *targets]
    if isinstance(grad, RowsLayout):  # `Plan.following` has it.
        layouts[table.average] = None
    if rule.transform and (weights := layouts[PARAM]):
        layouts[UPDATE] = c_order(weights.shape, _transformed_type(rule, switches, weights), weights.device)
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
    if layouts[PARAM] and grad:
        for k in table.factored:
            dtypes[k] = computed(dtype)
    operands = _stored(rule, tuple(dtypes), switches, modulus)
    items = [_item(row, each, dtype) for row, each in zip(operands, walked, strict=True)]
    make = partial(variant_of, rule, real_type(computed(dtype)).name, operands, switches.conditioned, switches.special)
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


def _transformed_type(rule: Rule, switches: Switches, weights: Layout) -> DType:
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
    """Fill in the operands' dtypes and formats. For a function's state, the format follows from the dtype."""
    table, weights, rows = operands_of(rule), dtypes[PARAM], []
    formats = formats_of(table, switches, named("float32") if weights is None else weights)
    for k, (row, dtype) in enumerate(zip(table, dtypes, strict=False)):
        format = formats.get(k, PLAIN) if dtype is not None else PLAIN
        if dtype is not None and k in table.compactable and not switches.state_dtype:
            format = stored_as(dtype.name)
        name, written = None if dtype is None else dtype.name, row.written and (k != GRAD or switches.zero_grad)
        if dtypes[GRAD] is None and k in (PARAM, table[PARAM].companion):
            written = False
        halved = modulus and (row.role == "option" or row.name in rule.squares)
        rows.append(row._replace(dtype=name, format=format, written=written, halved=halved))
    if rule.transform and weights is not None:
        return around_transform(Operands(rows), rule, after=False)
    return Operands(rows)
