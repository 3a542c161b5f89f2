"""One step's passes in NumPy: the same as on a GPU, an array and a chunk at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any, TypeAlias

import numpy as np

from ...arrays.descriptors import Array, Descriptors, host_view
from ...formats import PLAIN, noise_key
from ...options.checks import NUMBER_TYPES
from ...plan import Plan, Slot, Variant
from ...plan.operands import GRAD, PARAM, UPDATE
from ...plan.passes import GRADIENTS, OWN
from ...plan.settings import Values
from ...plan.walk import stack_of
from ...rule import Options, Tick
from ..base import AVERAGE_USED, MOVED, RULE_STATE_USED, STEPS, USED, Bookkeeping, Turn, used_bits
from .chunks import CHUNK_BYTES, Splitter, buffered, selected, sliced, valid_rows
from .lost_state import check_formula
from .step import Norm, Squares, Step, advance_factored, broadcast_factored, conclude, read_weights, squares_of

#: For each variant: its parameters' operands, without the scalars, and their slots.
Batches: TypeAlias = dict[Variant, list[tuple[list[Array], Slot]]]


class Passes:
    """One step in progress. Each pass is run by the method of its name."""

    def __init__(
        self, plan: Plan, targets: Descriptors, bookkeeping: Bookkeeping, grads: Descriptors, values: Values
    ) -> None:
        self._plan, self._targets, self._bookkeeping = plan, targets.owners, bookkeeping
        self._grads, self._values, self._scale = grads, values, _read(values.grad_scale)
        self._batches = self._stepped(plan)
        self._following = self._stepped(plan.following) if plan.following else {}
        self.sums = {
            kind: np.zeros(plan.shape_of(kind)) for kind in (GRADIENTS, OWN) if f"sum_{kind.name}" in plan.passes
        }
        self._skipped = bool(bookkeeping.found_inf)
        self._globals = [] if bookkeeping.global_state is None else bookkeeping.global_state.tolist()  #: as they were
        self.steps: dict[int, Step] = {}  #: by parameter; none for one that is skipped
        self._following_steps: dict[int, Step] = {}
        self._tallies: list[Sequence[float]] = []  #: a proximal rule's, for each chunk
        self._advanced: list[tuple[Array, int]] = []  #: the caller's own counts, and their new values

    def _stepped(self, plan: Plan) -> Batches:
        return {
            variant: [
                (self._operands(variant, slot), slot)
                for slot in map(Slot._make, slots.tolist())
                if self._grads.layouts[slot.param]
            ]
            for variant, slots in plan.batches.items()
        }

    def _operands(self, variant: Variant, slot: Slot) -> list[Array]:
        operands = [self._grads.owners[slot.param], *self._targets[slot.param :: self._plan.params]]
        table, weights = variant.operands, operands[PARAM]
        operands = [*operands, *[None] * len(table)][: len(table)]
        operands = [x if variant.has(k) and k not in table.scalars else None for k, x in enumerate(operands)]
        for k in filter(variant.has, table.rows("option")):
            if table[k].name in ("low", "high"):
                operands[k] = _inward(operands[k], weights.real.dtype, table[k].name)
            operands[k] = np.broadcast_to(operands[k], weights.shape)
        return operands

    def sum_gradients(self) -> None:
        squares = self.sums[GRADIENTS]
        for variant, arrays in self._batches.items():
            for operands, slot in arrays:
                squares[slot.param] = self._squares(variant, operands, slot)
        squares[-1] = squares.sum(0)

    def _squares(self, variant: Variant, operands: list[Array], slot: Slot) -> Squares:
        """Sum the squares of a gradient as the step reads it, in the parameter's precision."""
        grad, real, squares = operands[GRAD], np.dtype(variant.real), np.zeros(3)
        if grad.size:
            length, parts = CHUNK_BYTES // 8, iter([grad])
            if variant.addressing == "rows":
                selection = self._grads.selections[slot.param]
                rows = valid_rows(selection, grad, operands[PARAM].shape[: selection.indices.ndim], length)
                parts = (grad[taken] for *_, taken in rows)
            plain = variant.addressing == "dense" and variant.operands[GRAD].dtype == variant.real
            for part in parts:
                for (chunk,) in (sliced if plain else buffered)([part], real, length, False):
                    squares += squares_of(chunk, self._scale, self._bookkeeping)
        return squares

    def finish_gradients(self) -> None:
        self._skipped = conclude(Norm.of(self.sums[GRADIENTS][-1, 0]), self._scale, self._bookkeeping)

    def _factor(self, options: Options, param: int) -> float:
        """Return the factor that unscales and clips a gradient."""
        if not options.clip_norm or GRADIENTS not in self.sums:
            return 1 / self._scale
        norm = Norm.of(self.sums[GRADIENTS][param if options.clip_scope == "array" else -1, 0])
        return norm.clip_factor(options.clip_norm, self._scale)

    def prepare(self) -> None:
        """Advance the count of each array, and work out its scalars."""
        plan, book = self._plan, self._bookkeeping
        counts = None if book.counts is None else book.counts.tolist()
        by_key = np.frombuffer(self._values.by_key or b"").reshape(-1, 4).tolist()
        for variant, arrays in (self._following | self._batches).items():
            if variant.present == [GRAD]:  # as in opt.zero_grad()
                continue
            shareable = not (variant.operands.scalars or variant.sums or variant.rule.takes_matrices)
            known: dict[tuple[int, Turn], Step] = {}  # Most arrays stand at the same step.
            steps = self._following_steps if variant.stage == "Following" else self.steps
            for operands, slot in arrays:
                options = self._values.groups[slot.group]
                owner = plan.pieces[slot.param].owner if plan.pieces else slot.param
                lr_mult, low, high, l1 = by_key[owner] if by_key else (1.0, -math.inf, math.inf, 0.0)
                if book.turns is not None and plan.pieces:
                    turn = Turn(*book.turns[owner].tolist())
                else:
                    turn = self._take_turn(variant, slot, lr_mult, counts)
                if book.turns is not None:
                    book.turns[owner] = turn
                if turn.skipped:
                    continue
                # A plan that only counts goes on too, so that a faulty formula shows before the counts are written.
                if turn.unmoved:
                    _take_copies(variant, operands)
                if (slot.group, turn) not in known or not shareable:
                    known[slot.group, turn] = self._prepared(variant, options, turn, slot.param)
                made = known[slot.group, turn]
                if low > made.low or high < made.high:
                    made = made._replace(low=max(low, made.low), high=min(high, made.high))
                if variant.tallied:
                    made = made._replace(l1=options.l1 + l1, tallies=self._tallies)
                if variant.noisy:
                    made = made._replace(key=noise_key(options.seed, slot.identity, turn.step, slot.first_index))
                steps[slot.param] = made
        self._write_counts(counts)

    def _take_turn(self, variant: Variant, slot: Slot, lr_mult: float, counts: list[Any] | None) -> Turn:
        """Advance an array's row of `counts`. One that is following leaves that to the array's other variant."""
        if self._skipped:
            return Turn(skipped=True)
        options = self._values.groups[slot.group]
        lr, factor = _read(options.lr) * options.lr_mult * lr_mult, self._factor(options, slot.param)
        if counts is None:
            step = _read(self._values.step)
            return Turn(lr, step, factor, step == 1)
        places, used = self._count_places(slot.param), counts[slot.param][USED]
        step = int(places[0] if places else counts[slot.param][STEPS]) + 1
        if variant.stage == "Following":
            counts[slot.param][USED] = used | used_bits(variant)
        else:
            counts[slot.param] = step, used | used_bits(variant) | MOVED * (lr != 0)
            self._advanced += [(place, step) for place in places]
        return Turn(lr, step, factor, not used & RULE_STATE_USED, not used & AVERAGE_USED, not used & MOVED)

    def _write_counts(self, counts: list[Any] | None) -> None:
        for place, step in self._advanced:
            place[()] = step
        if self._bookkeeping.counts is not None:
            self._bookkeeping.counts[...] = counts

    def _prepared(self, variant: Variant, options: Options, turn: Turn, param: int) -> Step:
        scalars = [self._targets[(k - PARAM) * self._plan.params + param] for k in variant.operands.scalars]
        values, shared = [np.array(scalar.item()) for scalar in scalars], self._globals
        tick = Tick(turn.lr, turn.step, bool(turn.first), bool(turn.first_average), turn.factor, dtype=variant.real)
        if variant.rule.takes_matrices:
            shape = self._plan.pieces[param].matrix.extents if self._plan.pieces else self._plan.weights(param).shape
            _, rows, columns = stack_of(variant.rule, shape)
            tick = tick._replace(ndim=len(shape), size=math.prod(shape), rows=rows, columns=columns)
        earlier = variant.rule.sums if variant.stage == "AfterTransform" else None
        if earlier and self._bookkeeping.handed is not None:
            handed = self._bookkeeping.handed[param].tolist()
            sums, shared = handed[: earlier.number], handed[earlier.number :]
        step = Step.prepare(variant, options, tick, *values, *shared)
        if earlier:  # `finish` may read what that call has set.
            step, _ = self._adapted(step, sums, shared)
        if not variant.rule.source.built_in:
            check_formula(variant, step.formula)
        for scalar, value in zip(scalars, values, strict=True):
            if variant.stage not in ("Following", "BeforeTransform"):
                scalar[...] = value
            value.flags.writeable = variant.rule.trial or not variant.sums  # What `adapt` wrote would be lost.
        return step

    def _count_places(self, param: int) -> list[Array]:
        """Return views of the caller's own count for a parameter, and of any copy of it."""
        row = [] if self._bookkeeping.count_places is None else self._bookkeeping.count_places[param].tolist()
        return [host_view(address, (), (), NUMBER_TYPES[kind - 1]) for kind, address in row if kind]

    def advance_factored(self) -> None:
        for variant, arrays in self._batches.items():
            for operands, slot in arrays:
                if slot.param in self.steps and slot.size:
                    advance_factored(variant, self.steps[slot.param], operands, self._grads.selections.get(slot.param))
                operands[:] = broadcast_factored(variant, operands)

    def sum_own(self) -> None:
        """Add up the rule's terms. Unless a trial advances the state, it works on copies."""
        for variant, split, given, param in _to_step(self._batches, self.steps):
            step, advances = self.steps[param], _trial_advances(variant)
            norms, unread = variant.sums and variant.sums.norms, (UPDATE, variant.operands.average)
            for chunks in split(None, [None if k in unread else each for k, each in enumerate(given)]):
                if not advances:
                    chunks[PARAM:] = [None if chunk is None else chunk.copy() for chunk in chunks[PARAM:]]
                scratch = [*split.scratch[:, : len(chunks[GRAD])]]
                if variant.rule.trial:
                    terms: Sequence[Array] = chunks[PARAM], step.take(variant, chunks, scratch)
                else:
                    terms = step.terms(variant, chunks, scratch)
                self.sums[OWN][param] += [
                    squares_of(each, 1, Bookkeeping()) if norms else (0, each.sum(dtype=np.float64), 0)
                    for each in terms
                ]

    def finish_own(self) -> None:
        """Give the rule its sums, as Task::adapt in kernels/tables.cuh does."""
        declared, table, book = self._plan.sums, self.sums[OWN], self._bookkeeping
        assert declared
        total = table.sum(0)
        for param, step in self.steps.items():
            sums = total if declared.over == "all" else table[param]
            numbers = [float(math.prod(Norm.of(each)) if declared.norms else each[1]) for each in sums]
            if self._plan.stage == "AfterTransform":
                step.formula.adapt_result(*numbers)
                continue
            if book.handed is not None:
                book.handed[param] = *numbers, *self._globals
            self.steps[param], advanced = self._adapted(step, numbers, self._globals)
            if book.global_state is not None:
                book.global_state[...] = advanced

    def _adapted(self, step: Step, sums: list[float], shared: list[float]) -> tuple[Step, list[Array]]:
        """Call the rule's `adapt`. Return the step, and what that has made of the whole optimizer's state."""
        declared, advanced = self._plan.rule.sums, list(map(np.array, shared))
        options = self._values.groups[:1] if declared and declared.over == "all" else ()
        return step._replace(rule=step.rule.adapt(*options, *sums, *advanced)), advanced

    def apply(self) -> None:
        """Step each parameter. One that is skipped may only have its gradient zeroed."""
        for variant, arrays in self._batches.items():
            for operands, slot in arrays:
                if slot.param not in self.steps and variant.zero_grad:
                    operands[GRAD].fill(0)
        for variant, split, operands, param in _to_step(self._batches, self.steps):
            step, advanced = self.steps[param], _trial_advances(variant)
            if rows := self._grads.selections.get(param):
                parts = selected(variant, rows, operands, split.length, partial(split, step.key))
            else:
                parts = split(step.key, operands)
            for chunks in parts:
                step.apply(variant, chunks, [*split.scratch[:, : len(chunks[GRAD])]], advanced)

    def apply_and_tally(self) -> None:
        """Step each parameter, and give the rule its tally, as adapt_to_tally in kernels/tables.cuh does."""
        self.apply()
        if self._tallies and self._bookkeeping.global_state is not None:
            summed, *others = np.array(self._tallies, np.float64).T
            step, tally = next(iter(self.steps.values())), [summed.sum(), *map(np.max, others)]
            self._bookkeeping.global_state[...] = self._adapted(step, tally, self._globals)[1]

    def follow(self) -> None:
        """Advance the averages of arrays that were stepped only in some rows."""
        for variant, split, operands, param in _to_step(self._following, self._following_steps):
            step = self._following_steps[param]
            with_shape = [operands[PARAM], *operands[PARAM:]]  # Chunks take their shape from the gradient's place.
            for chunks in split(step.key, with_shape):
                step.follow(variant, chunks, split.scratch[-1, : len(chunks[PARAM])])


def _to_step(batches: Batches, steps: Mapping[int, Step]) -> Iterator[tuple[Variant, Splitter, list[Array], int]]:
    """Yield the variant, splitter, operands and position of each parameter that is neither skipped nor empty."""
    for variant, arrays in batches.items():
        split = Splitter(variant, max((slot.size for _, slot in arrays), default=0))
        for operands, slot in arrays:
            if slot.param in steps and slot.size:
                yield variant, split, operands, slot.param


def _take_copies(variant: Variant, operands: list[Array]) -> None:
    """Copy the weights into the states that start as them. Each step does so until one can move the weights."""
    compensated = variant.operands[PARAM].format.companion
    for k in variant.copies:
        operands[k][...] = read_weights(variant, operands, ...) if compensated else operands[PARAM]


def _inward(bounds: Array, dtype: np.dtype[Any], side: str) -> Array:
    """Round an array of bounds inwards to a dtype, as kernels/bounds.cuh does."""
    if bounds.dtype == dtype:
        return bounds
    near, (is_outside, inner) = bounds.astype(dtype), (np.less, np.inf) if side == "low" else (np.greater, -np.inf)
    outside = is_outside(near.astype(np.float64), bounds.astype(np.float64))
    return np.where(outside, np.nextafter(near, dtype.type(inner)), near)


def _read(number: float | Array) -> float:
    return float(number.item() if isinstance(number, np.ndarray) else number)


@cache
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
