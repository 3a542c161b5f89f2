"""Runs plans with NumPy: the same phases as on a GPU, an array and a chunk at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import numpy as np

from ...arrays.descriptors import Array, Descriptors, Layout, host_view
from ...formats.arithmetic import noise_key
from ...options.checks import NUMBER_TYPES
from ...plan.planner import Member, Plan, Slot, Tuning, Variant
from ...rule import GRAD, PARAM, STATE, Tick
from ..base import AVERAGE_USED, RULE_STATE_USED, STEPS, USED, Backend, Ledger, Program, in_every_part
from .apply import adapted, apply, trial
from .chunks import CHUNK_BYTES, buffered, sliced, valid_rows
from .norm import Norm, Squares, conclude, squares_of
from .step import Step

Batches: TypeAlias = Mapping[Variant, list[Slot]]


class NumpyBackend(Backend):
    name = "numpy"

    def active(self, capturable: bool = False) -> AbstractContextManager[object]:
        # inf and NaN propagate silently, as on a GPU. A raised warning would leave half a step.
        return np.errstate(all="ignore")

    def wait(self) -> None:
        """NumPy's work is done when it returns."""

    def allocate(self, layouts: Sequence[Layout], value: float, beside: Sequence[int] = ()) -> list[Array]:
        made = []
        for shape, strides, dtype, _ in layouts:
            # np.zeros leaves pages untouched, so sparse rows pay only for those that they reach.
            array = np.full(shape, in_every_part(value, dtype), dtype) if value else np.zeros(shape, dtype)
            if array.strides != strides:
                array = np.ndarray(shape, dtype, array.reshape(-1).view(np.uint8), strides=strides)
            made.append(array)
        return made

    def coalesce(self, indices: Array, values: Array, dtype: np.dtype[Any]) -> tuple[Array, Array, tuple[int, int]]:
        ordered = np.sort(indices)  # ten times as quick as what follows
        if (ordered[1:] != ordered[:-1]).all():
            return indices, np.ascontiguousarray(values, dtype), (int(ordered[0]), int(ordered[-1]))
        distinct, firsts, places = np.unique(indices, return_index=True, return_inverse=True)
        sums = values[firsts]
        if sums.size:
            repeats, width = np.delete(np.arange(len(indices)), firsts), sums[0].size
            sums = sums.astype(np.result_type(values, np.float64), order="C")
            # np.add.at is quick only in one dimension.
            for rows in np.array_split(repeats, 1 + repeats.size * width * 8 // CHUNK_BYTES):
                flat = places[rows, None] * width + np.arange(width)
                np.add.at(sums.reshape(-1), flat.ravel(), values[rows].astype(sums.dtype).ravel())
        return distinct, np.ascontiguousarray(sums, dtype), (int(distinct[0]), int(distinct[-1]))

    def load(self, plan: Plan, targets: Descriptors, ledger: Ledger) -> Program:
        return NumpyProgram(plan, targets, ledger)


class NumpyProgram:
    def __init__(self, plan: Plan, targets: Descriptors, ledger: Ledger) -> None:
        self._plan, self._targets, self._ledger = plan, targets.owners, ledger

    def run(self, grads: Descriptors, groups: Sequence[Tuning]) -> None:
        batches = {
            variant: [slot for slot in slots if grads.owners[slot.param] is not None]
            for variant, slots in self._plan.batches.items()
        }
        ledger, scale = self._ledger, _read(groups[0].grad_scale)
        factors: dict[int, float] = {}
        skipped = bool(ledger.veto)
        if self._plan.measured:
            squares = self._measure_all(batches, grads, scale)
            skipped = conclude(Norm.of(squares[-1]), scale, ledger)
            for slot in (slot for slots in batches.values() for slot in slots):
                if (options := groups[slot.member.group].settings.options).clip_norm:
                    norm = Norm.of(squares[slot.param if options.clip_scope == "array" else -1])
                    factors[slot.param] = norm.clip_factor(options.clip_norm, scale)
        steps = {} if skipped else self._prepare(batches, grads, groups, factors, 1 / scale)
        arrays = {each: [(self._operands(each, s, grads), s) for s in slots] for each, slots in batches.items()}
        if self._plan.tried:
            sums = np.zeros((self._plan.params, 2, 3))
            for variant in arrays:
                trial(variant, arrays[variant], steps, sums)
            if ledger.combine:  # on a skipped step too, as the other backends do
                ledger.combine.trials(sums)
            steps = {param: adapted(step, sums[param]) for param, step in steps.items()}
        for variant in arrays:
            apply(variant, arrays[variant], steps, grads)

    def _measure_all(self, batches: Batches, grads: Descriptors, scale: float) -> Squares:
        """A row for each parameter, and then their total."""
        squares = np.zeros((self._plan.params + 1, 3))
        for variant, slots in batches.items():
            for slot in slots:
                squares[slot.param] = self._measure(variant, slot, grads, scale)
        squares[-1] = squares.sum(0)
        if self._ledger.combine:
            self._ledger.combine.gradients(squares)
        return squares

    def _operands(self, variant: Variant, slot: Slot, grads: Descriptors) -> list[Array]:
        operands = [grads.owners[slot.param], *self._targets[slot.param :: self._plan.params]]
        return operands[: len(variant.stored)]

    def _measure(self, variant: Variant, slot: Slot, grads: Descriptors, scale: float) -> Squares:
        """Of the gradient as the step reads it, in the parameter's precision."""
        grad, real, squares = grads.owners[slot.param], np.dtype(variant.real), np.zeros(3)
        if grad.size:
            length, parts = CHUNK_BYTES // 8, iter([grad])
            if variant.addressing == "rows":
                extent = len(self._targets[slot.param])
                rows = valid_rows(grads.selections[slot.param].indices, grad, extent, length)
                parts = (grad[places] for _, places in rows)
            split = sliced if variant.addressing == "dense" and variant.stored[GRAD] == variant.real else buffered
            for part in parts:
                for (chunk,) in split([part], real, length, False):
                    squares += squares_of(chunk, scale, self._ledger)
        return squares

    def _prepare(
        self,
        batches: Batches,
        grads: Descriptors,
        groups: Sequence[Tuning],
        factors: Mapping[int, float],
        unclipped: float,
    ) -> dict[int, Step]:
        """Advance the count of each array, and work out its scalars."""
        counts = None if self._ledger.counts is None else self._ledger.counts.tolist()
        steps = {}
        for variant, slots in batches.items():
            if not any(variant.stored[PARAM:]):  # nothing takes a step, as in opt.zero_grad()
                continue
            average = variant.rule.average
            in_use = RULE_STATE_USED * any(variant.stored[STATE:average]) | AVERAGE_USED * bool(variant.stored[average])
            known: dict[tuple[Member, float, int, float], Step] = {}  # Most arrays stand at the same step.
            for slot in slots:
                group, factor = groups[slot.member.group], factors.get(slot.param, unclipped)
                if counts is None:
                    step = _read(group.step)
                    used = AVERAGE_USED | RULE_STATE_USED * (step != 1)
                else:
                    places = self._count_places(slot.param)
                    step, used = int(places[0] if places else counts[slot.param][STEPS]) + 1, counts[slot.param][USED]
                    counts[slot.param] = step, used | in_use
                    for place in places:
                        place[()] = step
                if (key := (slot.member, step, used, factor)) not in known or variant.rule.scalars or variant.trial:
                    options = group.settings.options
                    lr = _read(group.lr) * options.lr_mult * slot.member.lr_mult
                    tick = Tick(lr, step, not used & RULE_STATE_USED, not used & AVERAGE_USED, factor)
                    scalars = [self._operands(variant, slot, grads)[k] for k in variant.rule.scalars]
                    values = [np.array(scalar.item()) for scalar in scalars]
                    known[key] = Step.prepare(variant, options, tick, *values)
                    for scalar, value in zip(scalars, values, strict=True):
                        scalar[...] = value
                steps[slot.param] = known[key]
                if variant.noisy:
                    noise = noise_key(group.settings.options.seed, slot.identity, step, slot.first_index)
                    steps[slot.param] = known[key]._replace(key=noise)
        if self._ledger.counts is not None:
            self._ledger.counts[...] = counts
        return steps

    def _count_places(self, param: int) -> list[Array]:
        """Where the caller keeps this count, and then any copy of it."""
        row = [] if self._ledger.count_places is None else self._ledger.count_places[param].tolist()
        return [host_view(address, (), (), NUMBER_TYPES[kind - 1]) for kind, address in row if kind]


def _read(number: float | Array) -> float:
    return float(number.item() if isinstance(number, np.ndarray) else number)
