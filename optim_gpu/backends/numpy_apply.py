"""The trial and the apply phase in NumPy, an array and a block at a time."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..arrays import Array, Descriptors
from ..dtypes import BLOCK
from ..plan import Slot, Variant
from ..rule import GRAD, PARAM, UPDATE
from .base import Ledger
from .numpy_blocks import BLOCK_BYTES, Blocks, buffered, converted, selected, sliced
from .numpy_norm import Norm, squares_of
from .numpy_step import Step

_COPIED = 1 << 15  #: elements at a time, where they are copied


def apply(
    variant: Variant, arrays: Sequence[tuple[list[Array], Slot]], steps: Mapping[int, Step], grads: Descriptors
) -> None:
    """Step each slot's operands. One without a step only has its gradient zeroed, as in opt.zero_grad()."""
    real, average = np.dtype(variant.real), variant.rule.average
    length = min(BLOCK_BYTES // real.itemsize, max([BLOCK, *(slot.walk.size for _, slot in arrays)]))
    scratch, split = np.empty((3, length), real), _Splitter(variant, length)
    for given, slot in arrays:
        operands: list[Array] = variant.rule.without_scalars(given)
        if slot.param not in steps:
            operands[GRAD].fill(0)
        elif slot.walk.size:
            step = steps[slot.param]
            if variant.trial:
                read = [None if k in (UPDATE, average) else each for k, each in enumerate(operands)]
                step = _after_trial(variant, step, split(None, read), scratch)
            if rows := grads.selections.get(slot.param):
                height, *row = operands[PARAM].shape
                by_row = (height, math.prod(row) // BLOCK)  # for the scales of int8 state
                operands[average + 2 :] = [None if x is None else x.reshape(by_row) for x in operands[average + 2 :]]
                parts = selected(rows.indices, operands, length, variant.zero_grad, partial(split, step.key))
            else:
                parts = split(step.key, operands)
            for blocks in parts:
                step.apply(variant, blocks, [*scratch[:, : len(blocks[GRAD])]])


class _Splitter:
    """The cheapest way to cut a variant's operands into blocks."""

    def __init__(self, variant: Variant, length: int) -> None:
        self._variant, self._length, self._real = variant, length, np.dtype(variant.real)
        self._converts = variant.noisy or variant.remainder
        alike = variant.addressing == "dense" and {*variant.walked} - {None} == {variant.real}
        self._plain = sliced if alike else buffered

    def __call__(self, key: int | None, operands: list[Array], rows: Array = None) -> Blocks:
        """Without the noise's `key`, the blocks are only read."""
        length = min(self._length, _COPIED) if self._converts or key is None else self._length
        if self._converts:
            return converted(self._variant, operands, length, key, rows)
        return self._plain(operands, self._real, length, key is not None and self._variant.zero_grad)


def _after_trial(variant: Variant, step: Step, parts: Blocks, scratch: Array) -> Step:
    """Take the step on copies, and tell the rule the norms of the weights and of that step."""
    sums = np.zeros((2, 3))
    for grad, *targets in parts:
        copies: list[Any] = [grad, *(None if block is None else block.copy() for block in targets)]
        update = step.take(variant, copies, [*scratch[:, : len(grad)]])
        sums += [squares_of(block, 1, Ledger()) for block in (copies[PARAM], update)]
    return step._replace(rule=step.rule.adapt(*(float(root * unit) for root, unit in map(Norm.of, sums))))
