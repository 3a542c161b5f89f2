"""A batch: some matrices of one shape, with the programs that come before and after their transform."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from ..arrays.descriptors import ABSENT, Array, Descriptors, address_of
from ..arrays.dtypes import DType
from ..arrays.layouts import Layout, c_order
from ..plan import Plan, Slot, Stage
from ..plan.operands import GRAD, PARAM, UPDATE, Operand, operands_of
from ..plan.pieces import Piece
from .base import Backend, Bookkeeping, Pause, Program

#: Starts a program's step, or records it.
Begin: TypeAlias = Callable[[Program, Descriptors], Iterator[Pause]]


class Begun(NamedTuple):
    """A batch's step under way."""

    batch: Batch
    stack: Array  #: of the pieces that have gradients
    before: Iterator[Pause]
    after: Iterator[Pause]


class _Part(NamedTuple):
    """A piece's part of one of its parameter's arrays."""

    piece: Piece
    operand: Operand
    at: int  #: that array's position among the step's gradients, or among its other arrays
    layout: Layout | None = None  #: None if there is no such array
    offset: int = 0  #: in bytes


class Batch:
    """Its plans have all its pieces. Each step's stack has only those with gradients."""

    def __init__(
        self,
        backend: Backend,
        plan: Plan,
        targets: Descriptors,
        book: Bookkeeping,
        pieces: Sequence[Piece],
        dtype: DType,
    ) -> None:
        first, rule = pieces[0], plan.rule
        self._backend, self._plan, self._pieces, self.dtype = backend, plan, pieces, dtype
        self.matrix, self.group = first.matrix, Slot(*plan.slots[first.owner]).group
        self.sharded_over = [cut.ranks for cut in first.matrix.cuts if cut.axis is not None]
        self.waits_for_sums = bool(rule.sums and (self.sharded_over or rule.sums.over == "all"))
        self._in_stack = c_order(first.shape, dtype, backend.device)
        self._piece_bytes = math.prod(first.shape) * dtype.itemsize
        self._grad_parts = [self._part(GRAD, piece) for piece in pieces]
        rows = range(PARAM, PARAM + len(plan.targets) // plan.params)
        self._target_parts = [self._part(k, piece) for k in rows for piece in pieces]
        self._targets = self._described(self._target_parts, targets)
        self._bound_stack: object = None  #: the addresses that the first program writes to
        handed = backend.new((len(pieces), len(rule.global_states) + (rule.sums.number if rule.sums else 0)), "float64")

        def program(stage: Stage, grads: list[Any], combined: bool, shared: Array | None) -> Program:
            own = plan.of_pieces(pieces, stage, grads, self._targets.layouts, combined)
            bookkeeping = Bookkeeping(combined=combined, global_state=shared, turns=book.turns, handed=handed)
            return backend.program(own, self._targets, bookkeeping)

        grads = [part.layout for part in self._grad_parts]
        self._before = program("BeforeTransform", grads, self.waits_for_sums, book.global_state)
        self._after = program("AfterTransform", [self._in_stack] * len(pieces), bool(self.sharded_over), None)

    def _part(self, k: int, piece: Piece) -> _Part:
        plan, operand = self._plan, operands_of(self._plan.rule)[k]
        at = piece.owner if k == GRAD else (k - PARAM) * plan.params + piece.owner
        layout = (plan.grads if k == GRAD else plan.targets)[at]
        if not isinstance(layout, Layout):
            return _Part(piece, operand, at)
        return _Part(piece, operand, at, *piece.within(operand, layout, plan.weights(piece.owner)))

    def _described(self, parts: Sequence[_Part], arrays: Descriptors) -> Descriptors:
        """Describe these parts of the step's gradients, or of its other arrays."""
        owners, layouts, addresses = _absent(len(parts))
        for number, (piece, operand, at, layout, offset) in enumerate(parts):
            if layout and arrays.layouts[at]:
                layouts[number], addresses[number] = layout, arrays.addresses[at] + offset
                if self._backend.name == "numpy":  # The others go by addresses.
                    owners[number] = piece.view(operand, arrays.owners[at], self._plan.weights(piece.owner))
        return Descriptors(owners, layouts, addresses)

    def rebind(self, targets: Descriptors) -> None:
        self._targets, self._bound_stack = self._described(self._target_parts, targets), None
        self._after.rebind(self._targets)

    def choose(self, grads: Descriptors) -> bool:
        """Find the pieces that have gradients in this step, and the `bytes` of their stack. Return whether any has."""
        self._chosen = [number for number, piece in enumerate(self._pieces) if grads.layouts[piece.owner]]
        self.bytes = len(self._chosen) * self._piece_bytes
        return bool(self._chosen)

    def begin(self, begin: Begin, grads: Descriptors, memory: Array) -> Begun:
        """Start both programs, with the stack at the beginning of `memory`."""
        count, start = len(self._pieces), address_of(memory)
        stack = memory[: self.bytes].view(self.dtype).reshape(len(self._chosen), *self._in_stack.shape)
        owners, layouts, addresses = _absent(count)
        for place, number in enumerate(self._chosen):
            layouts[number], addresses[number] = self._in_stack, start + place * self._piece_bytes
            owners[number] = stack[place] if self._backend.name == "numpy" else None
        matrices = Descriptors(owners, layouts, addresses)
        if addresses != self._bound_stack:
            weights, state = self._targets.split(count)[0], self._targets.after(UPDATE * count)
            self._before.rebind(weights.followed_by(matrices).followed_by(state))
            self._bound_stack = addresses
        before = begin(self._before, self._described(self._grad_parts, grads))
        return Begun(self, stack, before, begin(self._after, matrices))

    def release(self) -> None:
        """Let go of the stack, of which NumPy's program has views."""
        if self._backend.name == "numpy":
            self._before.rebind(self._targets)
            self._bound_stack = None


def _absent(count: int) -> tuple[list[Any], list[Any], list[int]]:
    """The owners, layouts and addresses of arrays that are not there."""
    return [None] * count, [None] * count, [ABSENT] * count
