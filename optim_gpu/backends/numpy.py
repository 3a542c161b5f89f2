"""Runs plans with NumPy, a block at a time, so that the temporaries stay in the cache."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from ..arrays import Array, Descriptors, Layout
from ..plan import Member, Plan, Slot, Tuning, Variant
from ..rule import GRAD, PARAM, STATE, UPDATE, Block, Options, Tick
from .base import STATE_USED, STEPS, Backend, in_every_part

BLOCK_BYTES = 1 << 19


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


class _Scalars(NamedTuple):
    """What prepare works out for one array."""

    shared: tuple[float, float, float]
    formula: Any


class NumpyProgram:
    def __init__(self, plan: Plan, targets: Descriptors, counts: Array | None) -> None:
        self._plan, self._targets, self._counts = plan, targets.owners, counts

    def run(self, grads: Descriptors, groups: Sequence[Tuning]) -> None:
        for variant, tasks in self._prepare(grads, groups).items():
            real, stored = np.dtype(variant.real), {*variant.stored[PARAM:]} - {None}
            length = min(BLOCK_BYTES // real.itemsize, max((slot.walk.size for slot, _ in tasks), default=0))
            scratch = [np.empty(length, real) for _ in range(3)]
            split = _sliced if variant.dense and {variant.stored[GRAD], *stored} == {variant.real} else _buffered
            for slot, scalars in tasks:
                operands = [grads.owners[slot.param], *self._targets[slot.param :: self._plan.params]]
                if not stored:  # nothing takes a step, as in opt.zero_grad()
                    operands[GRAD].fill(0)
                elif slot.walk.size:
                    for blocks in split(operands, real, length, variant.zero_grad):
                        _step_block(scalars, blocks, scratch, variant.zero_grad)

    def _prepare(self, grads: Descriptors, groups: Sequence[Tuning]) -> dict[Variant, list[tuple[Slot, _Scalars]]]:
        """Advance the count of each array that has a gradient, and work out its scalars."""
        counts = None if self._counts is None else self._counts.tolist()
        known: dict[tuple[Member, float, bool], _Scalars] = {}  # Most arrays stand at the same step.
        batches: dict[Variant, list[tuple[Slot, _Scalars]]] = {}
        for variant, slots in self._plan.batches.items():
            tasks, has_state = batches.setdefault(variant, []), any(variant.stored[STATE:])
            for slot in slots:
                if grads.owners[slot.param] is None:
                    continue
                group = groups[slot.member.group]
                if counts is None:
                    step = _read(group.step)
                    first = step == 1
                else:
                    count = counts[slot.param]
                    step = count[STEPS] = count[STEPS] + 1
                    first, count[STATE_USED] = not count[STATE_USED], count[STATE_USED] or has_state
                if (key := (slot.member, step, first)) not in known:
                    options = group.settings.options
                    tick = Tick(_read(group.lr) * options.lr_mult * slot.member.lr_mult, step, first)
                    known[key] = _Scalars(shared_scalars(options, tick.lr), variant.rule.formula.prepare(options, tick))
                tasks.append((slot, known[key]))
        if self._counts is not None:
            self._counts[...] = counts
        return batches


def shared_scalars(options: Options, lr: float) -> tuple[float, float, float]:
    """`sign`, `l2` and `decay`, as Step::prepare in kernels/step.cuh works them out."""
    sign = -1.0 if options.maximize else 1.0
    if options.decoupled_weight_decay:
        return sign, 0.0, lr * options.weight_decay
    return sign, options.weight_decay, 0.0


def _sliced(operands: list[Array], real: np.dtype[Any], length: int, zero_grad: bool) -> Iterable[list[Any]]:
    """Blocks of dense arrays of one precision."""
    flat = [None if array is None else array.ravel("K") for array in operands]
    if operands[GRAD].dtype != real:
        flat = [None if array is None else array.view(real) for array in flat]
    size = operands[GRAD].nbytes // real.itemsize
    if size <= length:
        return [flat]
    return ([None if array is None else array[at : at + length] for array in flat] for at in range(0, size, length))


def _buffered(operands: list[Array], real: np.dtype[Any], length: int, zero_grad: bool) -> Iterable[list[Any]]:
    """Blocks of any arrays. NumPy gathers, converts and scatters what needs it."""
    present = [k for k, array in enumerate(operands) if array is not None]
    modes: dict[int, Any] = {GRAD: "readwrite" if zero_grad else "readonly", UPDATE: "writeonly"}
    with np.nditer(
        [_as_reals(operands[k]) for k in present],
        ["external_loop", "buffered"],
        [[modes.get(k, "readwrite")] for k in present],
        [real] * len(present),
        casting="same_kind",
        buffersize=length,
    ) as iterator:
        for views in iterator:
            blocks = dict(zip(present, views, strict=True))
            yield [blocks.get(k) for k in range(len(operands))]


def _step_block(scalars: _Scalars, blocks: list[Any], scratch: list[Block], zero_grad: bool) -> None:
    """The NumPy twin of Step::apply in kernels/step.cuh."""
    grad, param, update_out, *state = blocks
    conditioned, update, spare = scratch if len(grad) == len(scratch[0]) else [row[: len(grad)] for row in scratch]
    sign, l2, decay = scalars.shared
    if sign < 0:
        grad = np.negative(grad, out=conditioned)
    if l2:
        grad = np.add(grad, np.multiply(param, l2, out=spare), out=conditioned)
    scalars.formula.apply(grad, *state, out=update, spare=spare)
    if param is not None:
        if decay:
            param -= np.multiply(param, decay, out=spare)
        param -= update
    if update_out is not None:
        update_out[...] = update
    if zero_grad:
        blocks[GRAD].fill(0)


def _as_reals(array: Array) -> Array:
    return array[..., None].view(array.real.dtype) if array.dtype.kind == "c" else array


def _read(number: float | Array) -> float:
    return float(number.item() if isinstance(number, np.ndarray) else number)
