"""Steps a rule that has a transform, on any backend.

One program measures the gradients and advances the counts. Then the matrices go through in *batches* of one shape, so
that a step needs memory only for one batch. Each has two programs of its own: the first writes the rule's result
into a stack, and after the transform the second moves the weights by what the stack then holds.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias

from ..arrays.descriptors import ABSENT, HOST, Array, Descriptors, DType, Layout, address_of, c_order
from ..errors import CaptureError
from ..plan import Plan, Slot, Stage
from ..plan.operands import GRAD, PARAM, UPDATE, operands_of
from ..plan.pieces import Cut, Matrix, Piece, Ranks, Shard, pieces_of
from ..plan.settings import Values
from ..plan.variants import stack_type
from .base import Backend, Bookkeeping, Pause, Program, Turn

#: The bytes that a step may take beside its arrays, unless a single matrix needs more.
CPU_MEMORY, GPU_MEMORY = 32 << 20, 512 << 20
_STACKS = 6  #: How many arrays of a stack's size that has room for: the stack, and the transform's temporaries.
_MOST_REPLICAS = 8  #: So many replicas get a matrix each, even beyond that limit. Each must hold all their results.

#: Starts a program's step, or records it.
Begin: TypeAlias = Callable[[Program, Descriptors], Iterator[Pause]]


class Transforming(Program):
    """Runs the program that counts, and each batch's programs around the rule's transform."""

    def __init__(self, backend: Backend, plan: Plan, targets: Descriptors, bookkeeping: Bookkeeping) -> None:
        assert plan.rule.transform
        self._backend, self._plan, self._targets, self._transform = backend, plan, targets, plan.rule.transform
        self._book = bookkeeping._replace(turns=backend.new((plan.params, len(Turn._fields)), "float64"))
        self._counting = backend.program(plan, targets, self._book)
        self._pieces = {
            at: pieces_of(at, (shape := plan.weights(at).shape), plan.switches[at], plan.shards.get(at, Shard(shape)))
            for at, grad in enumerate(plan.grads)
            if grad
        }
        self._batches: dict[tuple[Piece, ...], Batch] = {}
        self._sorted_for: object = None  #: which gradients there were, and which groups had equal options
        self._recorded: list[Batch] = []  #: those whose tables a graph reads
        self._tried: set[DType] = set()

    def rebind(self, targets: Descriptors) -> None:
        self._targets = targets
        self._counting.rebind(targets)
        for batch in self._batches.values():
            batch.rebind(targets)

    def start(self, grads: Descriptors, values: Values) -> Iterator[Pause]:
        return self._begin(grads, values, lambda program, arrays: program.start(arrays, values))

    def record(self, grads: Descriptors, values: Values) -> Iterator[Pause]:
        if self._plan.shards:
            raise CaptureError("a step cannot be captured in a CUDA graph if ranks divide its matrices")
        pauses = self._begin(grads, values, lambda program, arrays: program.record(arrays, values))
        self._recorded += self._batches.values()
        return pauses

    def _begin(self, grads: Descriptors, values: Values, begin: Begin) -> Iterator[Pause]:
        """Do all that can fail before anything is written."""
        options = [[getattr(group, name) for name in self._transform.options] for group in values.groups]
        self._sort(grads, options)
        batches = [*self._batches.values()]
        memory = self._backend.scratch(max([0, *(batch.bytes for batch in batches)]))
        if self._book.skip_nonfinite or self._book.found_inf is not None:
            memory.fill(0)  # A skipped step writes no stack, and the host does not know.
        for batch in batches:
            if batch.dtype not in self._tried and 0 not in batch.matrix.shape:
                self._try_out(batch, options[batch.group])
        counting = begin(self._counting, grads)
        begun = [batch.begin(begin, grads, memory) for batch in batches]
        return self._run(counting, batches, begun, options, memory)

    def _sort(self, grads: Descriptors, options: list[list[Any]]) -> None:
        """Sort the matrices that have gradients into batches. Groups share one if the transform's options agree."""
        equals = [options.index(each) for each in options]
        if (situation := (list(map(bool, grads.layouts)), equals)) == self._sorted_for:
            return
        if self._backend.capturing():
            raise CaptureError.needing_a_warm_up()
        plan = self._plan
        alike: defaultdict[tuple[Matrix, DType, int], list[Piece]] = defaultdict(list)
        for at, pieces in self._pieces.items():
            if grads.layouts[at]:
                dtype, group = stack_type(plan.rule, plan.switches[at], plan.weights(at)), Slot(*plan.slots[at]).group
                for piece in pieces:
                    alike[piece.matrix, dtype, equals[group]].append(piece)
        batches = {}
        # The largest come first, so that a lack of memory shows early.
        for (matrix, dtype, _), pieces in sorted(alike.items(), key=lambda item: -math.prod(item[0][0].shape)):
            most = _batch_size(matrix, dtype, self._backend.device)
            for some in (tuple(pieces[at : at + most]) for at in range(0, len(pieces), most)):
                known = self._batches.get(some)
                batches[some] = known or Batch(self._backend, plan, self._targets, self._book, some, dtype)
        self._batches, self._sorted_for = batches, situation

    def _try_out(self, batch: Batch, options: list[Any]) -> None:
        """Transform a small matrix, so that a missing library or a wrong shape shows before any write."""
        shape = 1, *map(min, batch.matrix.extents, (2, 3))
        corner = self._book.convert(self._backend.new(shape, batch.dtype.name))
        corner[0, 0, 0] = corner[0, -1, -1] = 1  # It has full rank, so that it can be inverted or factored.
        self._overwrite(options, corner)
        self._tried.add(batch.dtype)

    def _run(
        self,
        counting: Iterator[Pause],
        batches: list[Batch],
        begun: list[tuple[Iterator[Pause], Iterator[Pause]]],
        options: list[list[Any]],
        memory: Array,
    ) -> Iterator[Pause]:
        loads: Counter[tuple[Ranks, int]] = Counter()
        try:
            yield from counting
            pairs = zip(batches, begun, strict=True)
            self._join_sums([(batch, next(before)[1]) for batch, (before, _) in pairs if batch.waits_for_sums])
            for batch, (before, after) in zip(batches, begun, strict=True):
                list(before)
                stack = self._book.convert(batch.stack_in(memory))
                work = partial(self._overwrite, options[batch.group])
                _divide(work, batch.matrix, batch.matrix.cuts, loads, stack)
                for _, sums in after:
                    for ranks in batch.sharded_over:
                        ranks.add_up([self._book.convert(sums)])
        finally:
            for batch in batches:
                batch.release()

    def _join_sums(self, tables: list[tuple[Batch, Array]]) -> None:
        """Add up each matrix's sums over its shards, and those of all matrices if the rule wants that."""
        for ranks in dict.fromkeys(cut.ranks for shard in self._plan.shards.values() for cut in shard.cuts):
            if shared := [self._book.convert(sums) for batch, sums in tables if ranks in batch.sharded_over]:
                ranks.add_up(shared)
        if self._plan.rule.sums and self._plan.rule.sums.over == "all":
            total = sum(sums.sum(0) for _, sums in tables)
            for _, sums in tables:
                sums[0], sums[1:] = total, 0

    def _overwrite(self, options: list[Any], stack: Any) -> None:
        """Put the transform's result in the place of some whole matrices."""
        matrices = stack.reshape(*stack.shape[:2], -1)
        result = self._transform.function(matrices, *options)
        if (found := getattr(result, "shape", type(result).__name__)) != matrices.shape:
            name, shape = self._plan.rule.name, tuple(matrices.shape)
            raise ValueError(f"transform of {name}: expected it to keep the shape {shape}, found {found}")
        if result is not matrices:
            matrices[...] = 1 * result  # A view of the stack itself would be overwritten while it is read.


def _batch_size(matrix: Matrix, dtype: DType, device: int) -> int:
    """Return how many such matrices are transformed together. It is the same on all ranks, and divides among them."""
    # A CPU may multiply 16-bit matrices as float32.
    memory, item = (CPU_MEMORY, max(dtype.itemsize, 4)) if device == HOST else (GPU_MEMORY, dtype.itemsize)
    fitting = memory // (_STACKS * item * max(math.prod(matrix.shape), 1))
    shards = math.prod(cut.ranks.size for cut in matrix.cuts if cut.axis is not None)
    replicas = math.prod(cut.ranks.size for cut in matrix.cuts if cut.axis is None)
    return shards * max(fitting, min(replicas, _MOST_REPLICAS))


def _divide(
    work: Callable[[Any], None], matrix: Matrix, cuts: Sequence[Cut], loads: Counter[tuple[Ranks, int]], stack: Any
) -> None:
    """Have `work` done on each matrix by one rank. Those that are left over go to the ranks with the least `loads`."""
    if 0 in (len(stack), *matrix.shape):
        return
    if not cuts:
        return work(stack)
    ranks, cost = cuts[0].ranks, math.prod(matrix.shape) * min(matrix.extents)
    counts = [len(stack) // ranks.size] * ranks.size
    for rank in sorted(range(ranks.size), key=lambda rank: loads[ranks, rank])[: len(stack) % ranks.size]:
        counts[rank] += 1
        loads[ranks, rank] += cost
    ranks.divide(partial(_divide, work, matrix, cuts[1:], loads), stack, cuts[0], counts)


class Batch:
    """Some pieces that share a stack, with the programs that come before and after their transform."""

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
        self.bytes = len(pieces) * math.prod(first.shape) * dtype.itemsize
        self.sharded_over = [cut.ranks for cut in first.matrix.cuts if cut.axis is not None]
        self.waits_for_sums = bool(rule.sums and (self.sharded_over or rule.sums.over == "all"))
        self._in_stack = c_order(first.shape, dtype, backend.device)
        #: For each operand and piece: its position among the step's arrays, its layout, and its offset there.
        self._places = [
            (k * plan.params + piece.owner, *self._place(k, piece))
            for k in range(1 + len(plan.targets) // plan.params)
            for piece in pieces
        ]
        self._targets, self._address = self._cut_targets(targets), ABSENT
        handed = backend.new((len(pieces), len(rule.global_states) + (rule.sums.number if rule.sums else 0)), "float64")

        def program(stage: Stage, grads: list[Any], combined: bool, shared: Array | None) -> Program:
            own = plan.of_pieces(pieces, stage, grads, self._targets.layouts, combined)
            bookkeeping = Bookkeeping(combined=combined, global_state=shared, turns=book.turns, handed=handed)
            return backend.program(own, self._targets, bookkeeping)

        grads = [layout for _, layout, _ in self._places[: len(pieces)]]
        self._before = program("BeforeTransform", grads, self.waits_for_sums, book.global_state)
        self._after = program("AfterTransform", [self._in_stack] * len(pieces), bool(self.sharded_over), None)

    def _place(self, k: int, piece: Piece) -> tuple[Layout | None, int]:
        plan = self._plan
        layout = plan.grads[piece.owner] if k == GRAD else plan.targets[(k - PARAM) * plan.params + piece.owner]
        if not isinstance(layout, Layout):
            return None, 0
        return piece.within(operands_of(plan.rule)[k], layout, plan.weights(piece.owner))

    def _cut(self, arrays: Descriptors, places: Sequence[tuple[int, Layout | None, int]], first: int) -> Descriptors:
        """Describe the pieces' parts of some of a step's arrays, which begin with the operand `first`."""
        plan, before = self._plan, first * self._plan.params
        addresses = [arrays.addresses[at - before] + offset if layout else ABSENT for at, layout, offset in places]
        owners: list[Array] = [None] * len(places)
        for number, (at, layout, _) in enumerate(places):
            if layout and self._backend.name == "numpy":  # The others go by addresses.
                piece, operand = self._pieces[number % len(self._pieces)], operands_of(plan.rule)[at // plan.params]
                owners[number] = piece.view(operand, arrays.owners[at - before], plan.weights(piece.owner))
        return Descriptors(owners, [layout for _, layout, _ in places], addresses)

    def _cut_targets(self, targets: Descriptors) -> Descriptors:
        return self._cut(targets, self._places[len(self._pieces) :], PARAM)

    def rebind(self, targets: Descriptors) -> None:
        self._targets, self._address = self._cut_targets(targets), ABSENT
        self._after.rebind(self._targets)

    def stack_in(self, memory: Array) -> Array:
        return memory[: self.bytes].view(self.dtype).reshape(len(self._pieces), *self._in_stack.shape)

    def begin(self, begin: Begin, grads: Descriptors, memory: Array) -> tuple[Iterator[Pause], Iterator[Pause]]:
        """Start both programs, with the stack at the beginning of `memory`."""
        count, address = len(self._pieces), address_of(memory)
        owners = [*self.stack_in(memory)] if self._backend.name == "numpy" else [None] * count
        addresses = [address + number * (self.bytes // count) for number in range(count)]
        stack = Descriptors(owners, [self._in_stack] * count, addresses)
        if address != self._address:
            weights, state = self._targets.split(count)[0], self._targets.after(UPDATE * count)
            self._before.rebind(weights.followed_by(stack).followed_by(state))
            self._address = address
        return begin(self._before, self._cut(grads, self._places[:count], GRAD)), begin(self._after, stack)

    def release(self) -> None:
        """Let go of the stack, of which NumPy's program has views."""
        if self._backend.name == "numpy":
            self._before.rebind(self._targets)
            self._address = ABSENT
