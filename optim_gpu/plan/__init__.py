"""Plans a step: sorts its arrays by the kernel variant that they need.

A plan knows layouts but no addresses, so it outlives the gradients that it was made for. Lists of a
step's arrays are flat: with n parameters, operand k of parameter i is at position k * n + i.
"""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..arrays.descriptors import Array
from ..arrays.layouts import Layout
from ..options import Key, Switches
from ..rule import Rule, Sums
from .operands import PARAM, operands_of
from .passes import Pass, SumKind, passes_of
from .pieces import Piece, Shard
from .variants import RowsLayout, Stage, Variant, classify

__all__ = ["Plan", "RowsLayout", "Slot", "Stage", "Variant", "make_plan"]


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
    stage: Stage = "WholeStep"
    shards: Mapping[int, Shard] = field(default_factory=dict)  #: the parameters whose matrices ranks divide
    pieces: Sequence[Piece] = ()  #: what its arrays are, if it is a plan `of_pieces`

    @property
    def params(self) -> int:
        return len(self.grads)

    def moved(self, grads: Mapping[int, Layout | RowsLayout]) -> Plan:
        """Return a plan in which these parameters have gradients of these layouts. The others are not looked at."""
        layouts, slots, variants, axes = self.grads.copy(), self.slots.copy(), self.variants.copy(), self.axes.copy()
        placements: list[int] = []
        for param, grad in grads.items():
            targets = tuple(self.targets[param :: len(layouts)])
            variant, (size, own_axes) = classify(self.rule, grad, targets, self.switches[param], self.stage)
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

    @property
    def only_counts(self) -> bool:
        """Whether it leaves the arrays to plans `of_pieces`, once it has measured the gradients and counted."""
        return self.stage == "BeforeTransform" and not self.pieces

    @cached_property
    def sums(self) -> Sums | None:
        """The rule's sums that it adds up."""
        return None if self.only_counts else next((each.sums for each in self.batches if each.sums), None)

    @property
    def tallied(self) -> int:
        """How many numbers its apply pass tallies."""
        return max((each.tallied for each in self.batches), default=0)

    @cached_property
    def passes(self) -> tuple[Pass, ...]:
        factored = any(variant.factored for variant in self.batches)
        last: Pass = "apply_and_tally" if self.tallied else "apply"
        passes = passes_of(self.measured, factored, bool(self.sums), None if self.only_counts else last, self.combined)
        return (*passes, "follow") if self.following else passes

    def of_pieces(
        self,
        pieces: Sequence[Piece],
        stage: Stage,
        grads: Sequence[Layout],
        targets: Sequence[Layout | None],
        combined: bool,
    ) -> Plan:
        """Plan the stage before or after a transform, for some of the parameters' matrices."""
        slots = self.slots[[each.owner for each in pieces]]
        params, _, _, firsts, *_ = slots.T
        params[:] = range(len(pieces))
        firsts += [each.first for each in pieces]
        switches = [self.switches[each.owner] for each in pieces]
        empty = Plan(self.rule, [*grads], targets, switches, False, combined, slots, {}, {}, stage, pieces=pieces)
        return empty.moved(dict(enumerate(grads)))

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
        empty = replace(self, slots=slots, variants={}, axes={}, stage="Following")
        return empty.moved({at: self.weights(at) for at in averaged})

    @cached_property
    def prepared(self) -> dict[Variant, Plan]:
        """Every variant with the plan that has its slots, in the order of the prepare pass."""
        return {variant: plan for plan in (self.following, self) if plan for variant in plan.batches}

    def shape_of(self, sums: SumKind) -> tuple[int, int, int]:
        return self.params + sums.total, self.sums.number if self.sums and not sums.total else 1, 3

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
    shards: Mapping[int, Shard] = {},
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
    stage: Stage = "BeforeTransform" if rule.transform and any(targets[:count]) else "WholeStep"
    empty = Plan(rule, [None] * count, targets, by_param, measured, combined, slots, {}, {}, stage, shards)
    return empty.moved({param: grad for param, grad in enumerate(grads) if grad})


def _identity(key: Key) -> int:
    return key if isinstance(key, int) else 2**32 + zlib.crc32(key.encode(errors="surrogatepass"))
