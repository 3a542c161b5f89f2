"""Runs plans with NumPy, a block at a time, so that the temporaries stay in the cache."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from ..arrays import Array, Descriptors, Layout
from ..plan import Plan, Slot, Tuning, Variant
from ..rule import GRAD, PARAM, STATE, UPDATE, Block, Options, Tick
from .base import STATE_USED, STEPS, Backend, in_every_part

BLOCK_BYTES = 1 << 18


class NumpyBackend(Backend):
    name = "numpy"

    def active(self) -> AbstractContextManager[object]:
        # inf and NaN propagate silently, as on a GPU. A raised warning would leave half a step.
        return np.errstate(all="ignore")

    def wait(self) -> None:
        """NumPy's work is done when it returns."""

    def allocate(self, layouts: Sequence[Layout], value: float) -> list[Array]:
        return [
            np.ndarray(shape, dtype, np.full(shape, in_every_part(value, dtype), dtype), strides=strides)
            for shape, strides, dtype, _ in layouts
        ]

    def load(self, plan: Plan, targets: Descriptors, counts: Array | None) -> NumpyProgram:
        return NumpyProgram(plan, targets, counts)


class NumpyProgram:
    def __init__(self, plan: Plan, targets: Descriptors, counts: Array | None) -> None:
        self._plan, self._targets, self._counts = plan, targets.owners, counts

    def run(self, grads: Descriptors, groups: Sequence[Tuning]) -> None:
        values = [(group.settings.options, _read(group.lr), _read(group.step)) for group in groups]
        for variant, slots in self._plan.batches.items():
            block = min(BLOCK_BYTES // np.dtype(variant.real).itemsize, max(slot.walk.size for slot in slots))
            scratch = np.empty((3, block), variant.real)
            for slot in slots:
                if (grad := grads.owners[slot.param]) is None:
                    continue
                options, lr, step = values[slot.member.group]
                tick = self._tick(variant, slot, lr * options.lr_mult * slot.member.lr_mult, step)
                if slot.walk.size:
                    operands = [grad, *self._targets[slot.param :: self._plan.params]]
                    _apply(variant, operands, options, tick, scratch)

    def _tick(self, variant: Variant, slot: Slot, lr: float, step: float) -> Tick:
        if self._counts is None:
            return Tick(lr, step, first=step == 1)
        count = self._counts[slot.param]
        count[STEPS] += 1
        tick = Tick(lr, float(count[STEPS]), first=not count[STATE_USED])
        if any(variant.stored[STATE:]):
            count[STATE_USED] = 1
        return tick


def shared_scalars(options: Options, lr: float) -> tuple[float, float, float]:
    """`sign`, `l2` and `decay`, as Step::prepare in kernels/step.cuh works them out."""
    sign = -1.0 if options.maximize else 1.0
    if options.decoupled_weight_decay:
        return sign, 0.0, lr * options.weight_decay
    return sign, options.weight_decay, 0.0


def _apply(variant: Variant, operands: list[Array], options: Options, tick: Tick, scratch: Block) -> None:
    if not any(variant.stored[PARAM:]):  # nothing takes a step, as in opt.zero_grad()
        operands[GRAD].fill(0)
        return
    formula = variant.rule.formula.prepare(options, tick)
    shared = shared_scalars(options, tick.lr)
    present = [k for k, array in enumerate(operands) if array is not None]
    modes: dict[int, Any] = {GRAD: "readwrite" if variant.zero_grad else "readonly", UPDATE: "writeonly"}
    blocks: list[Any] = [None] * len(operands)
    with np.nditer(
        [_as_reals(operands[k]) for k in present],
        ["external_loop", "buffered"],
        [[modes.get(k, "readwrite"), "aligned"] for k in present],
        [variant.real] * len(present),
        casting="same_kind",
        buffersize=scratch.shape[1],
    ) as iterator:
        for views in iterator:
            for k, view in zip(present, views, strict=True):
                blocks[k] = view
            _step_block(formula, shared, blocks, scratch[:, : len(blocks[GRAD])])
            if variant.zero_grad:
                blocks[GRAD].fill(0)


def _step_block(formula: Any, shared: tuple[float, float, float], blocks: list[Any], scratch: Block) -> None:
    """The NumPy twin of Step::apply in kernels/step.cuh."""
    grad, param, update_out, *state = blocks
    conditioned, update, spare = scratch
    sign, l2, decay = shared
    if sign < 0:
        grad = np.negative(grad, out=conditioned)
    if l2:
        grad = np.add(grad, np.multiply(param, l2, out=spare), out=conditioned)
    formula.apply(grad, *state, out=update, spare=spare)
    if param is not None:
        if decay:
            param -= np.multiply(param, decay, out=spare)
        param -= update
    if update_out is not None:
        update_out[...] = update


def _as_reals(array: Array) -> Array:
    return array[..., None].view(array.real.dtype) if array.dtype.kind == "c" else array


def _read(number: float | Array) -> float:
    return float(number.item() if isinstance(number, np.ndarray) else number)
