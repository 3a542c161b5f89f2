"""The rule's own sums and the apply pass in NumPy, an array and a chunk at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from ...arrays.descriptors import Array, Descriptors
from ...arrays.dtypes import PER_SCALE
from ...formats.plain import PLAIN
from ...plan.operands import GRAD, PARAM, UPDATE
from ...plan.planner import Slot, Variant
from ..base import Bookkeeping
from .chunks import CHUNK_BYTES, Chunks, buffered, converted, selected, sliced
from .norm import squares_of
from .step import Step

_COPIED = 1 << 15  #: elements at a time, where they are copied
#: Each slot, after its operands without the scalars.
Stepped: TypeAlias = Sequence[tuple[list[Array], Slot]]


def own_sums(variant: Variant, arrays: Stepped, steps: Mapping[int, Step], sums: Array) -> None:
    """Add up the rule's terms. Unless a trial advances the state, it works on copies."""
    split, advances = _Splitter(variant, arrays), _trial_advances(variant)
    norms, unread = variant.sums and variant.sums.norms, (UPDATE, variant.operands.average)
    for given, slot in arrays:
        if slot.param in steps and slot.size:
            for chunks in split(None, [None if k in unread else each for k, each in enumerate(given)]):
                if not advances:
                    chunks[PARAM:] = [None if chunk is None else chunk.copy() for chunk in chunks[PARAM:]]
                step, scratch = steps[slot.param], [*split.scratch[:, : len(chunks[GRAD])]]
                if variant.rule.trial:
                    terms: Sequence[Array] = chunks[PARAM], step.take(variant, chunks, scratch)
                else:
                    terms = step.terms(variant, chunks, scratch)
                sums[slot.param] += [
                    squares_of(each, 1, Bookkeeping()) if norms else (0, each.sum(dtype=np.float64), 0)
                    for each in terms
                ]


def _trial_advances(variant: Variant) -> bool:
    """Whether the trial keeps the state that it works out, which saves the apply pass most of its arithmetic.

    The formula must be able to find its step from that state, and storing must not round it. A user's copy of a formula
    may have changed only `apply`, so this is for built-in rules alone.
    """
    rule, table = variant.rule, variant.operands
    if not (rule.trial and variant.sums and rule.source.built_in and hasattr(rule.formula, "step_from_state")):
        return False
    unrounded = all(table[k].dtype == variant.real for k in (PARAM, *table.states))
    return unrounded and all(each.format == PLAIN for each in table)


def apply(variant: Variant, arrays: Stepped, steps: Mapping[int, Step], grads: Descriptors) -> None:
    """Step each slot's operands. One without a step may only have its gradient zeroed."""
    split, advanced = _Splitter(variant, arrays), _trial_advances(variant)
    for operands, slot in arrays:
        if slot.param not in steps:
            if variant.zero_grad:
                operands[GRAD].fill(0)
        elif slot.size:
            step = steps[slot.param]
            if rows := grads.selections.get(slot.param):
                parts = selected(variant, rows, operands, split.length, partial(split, step.key))
            else:
                parts = split(step.key, operands)
            for chunks in parts:
                step.apply(variant, chunks, [*split.scratch[:, : len(chunks[GRAD])]], advanced)


def follow(variant: Variant, arrays: Stepped, steps: Mapping[int, Step]) -> None:
    """Advance the averages of arrays that were stepped only in some rows."""
    split = _Splitter(variant, arrays)
    for operands, slot in arrays:
        if slot.param in steps and slot.size:
            step = steps[slot.param]
            with_shape = [operands[PARAM], *operands[PARAM:]]  # Chunks take their shape from the gradient's place.
            for chunks in split(step.key, with_shape):
                step.follow(variant, chunks, split.scratch[-1, : len(chunks[PARAM])])


class _Splitter:
    """The cheapest way to cut a variant's operands into chunks."""

    def __init__(self, variant: Variant, arrays: Stepped) -> None:
        self._variant, self._real = variant, np.dtype(variant.real)
        self.length = min(CHUNK_BYTES // self._real.itemsize, max([PER_SCALE, *(slot.size for _, slot in arrays)]))
        self.scratch = np.empty(
            (3, self.length), np.result_type(self._real, np.complex64) if variant.modulus else self._real
        )
        self._converts = any(each.format != PLAIN for each in variant.operands)
        alike = variant.addressing == "dense" and {variant.operands[k].dtype for k in variant.walked} == {variant.real}
        table = variant.operands
        unwritten = [k for k in range(PARAM, len(table) + 1) if k == len(table) or not table[k].written]
        general = partial(buffered, unwritten=unwritten, whole=variant.modulus)
        self._plain: Callable[..., Chunks] = sliced if alike and not (variant.modulus or variant.margins) else general

    def __call__(self, key: int | None, operands: list[Array], rows: Array = None) -> Chunks:
        """Without the noise's `key`, no gradient is zeroed, and only plain chunks are written back."""
        length = min(self.length, _COPIED) if self._converts or key is None else self.length
        if self._converts:
            return converted(self._variant, operands, length, key, rows)
        return self._plain(operands, self._real, length, key is not None and self._variant.zero_grad)
