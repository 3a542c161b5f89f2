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
from itertools import compress
from typing import Any, TypeAlias

from ..arrays.descriptors import Array, Descriptors
from ..arrays.dtypes import DType
from ..arrays.layouts import HOST
from ..errors import CaptureError
from ..plan import Plan, Slot
from ..plan.pieces import Cut, Matrix, Piece, Ranks, Shard, pieces_of
from ..plan.settings import Values
from ..plan.variants import stack_type
from .base import Backend, Bookkeeping, Pause, Program, Turn
from .batch import Batch, Begin, Begun

#: The bytes that a step may take beside its arrays, unless a single matrix needs more.
CPU_MEMORY, GPU_MEMORY = 32 << 20, 512 << 20
_STACKS = 6  #: How many arrays of a stack's size that has room for: the stack, and the transform's temporaries.
_MOST_REPLICAS = 8  #: So many replicas get a matrix each, even beyond that limit. Each must hold all their results.

#: The operations that each rank of some groups has had beyond an even share.
Loads: TypeAlias = Counter[tuple[Ranks, int]]


class Transforming(Program):
    """Runs the program that counts, and each batch's programs around the rule's transform."""

    def __init__(self, backend: Backend, plan: Plan, targets: Descriptors, bookkeeping: Bookkeeping) -> None:
        assert plan.rule.transform
        self._backend, self._plan, self._targets, self._transform = backend, plan, targets, plan.rule.transform
        self._book = bookkeeping._replace(turns=backend.new((plan.params, len(Turn._fields)), "float64"))
        self._counting = backend.program(plan, targets, self._book)
        self._batches: dict[tuple[Piece, ...], Batch] = {}
        self._equals: list[int] = []  #: what they were sorted by
        self._recorded: set[Batch] = set()  #: those whose tables a graph reads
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
        self._recorded.update(self._batches.values())
        return pauses

    def _begin(self, grads: Descriptors, values: Values, begin: Begin) -> Iterator[Pause]:
        """Do all that can fail before anything is written."""
        options = [[getattr(group, name) for name in self._transform.options] for group in values.groups]
        self._sort([options.index(each) for each in options])
        batches = [batch for batch in self._batches.values() if batch.choose(grads)]
        memory = self._backend.scratch(max([0, *(batch.bytes for batch in batches)]))
        if self._book.skip_nonfinite or self._book.found_inf is not None:
            memory.fill(0)  # A skipped step writes no stack, and the host does not know.
        for batch in batches:
            if batch.dtype not in self._tried and 0 not in batch.matrix.shape:
                self._try_out(batch, options[batch.group])
        counting = begin(self._counting, grads)
        begun = [batch.begin(begin, grads, memory) for batch in batches]
        return self._run(counting, begun, options)

    def _sort(self, equals: list[int]) -> None:
        """Sort the matrices into batches. `equals` has for each group the first whose transform has its options."""
        if equals == self._equals:
            return
        if self._backend.capturing():
            raise CaptureError.needing_a_warm_up()
        plan = self._plan
        alike: defaultdict[tuple[Matrix, DType, int], list[Piece]] = defaultdict(list)
        for at in compress(range(plan.params), plan.grads):
            weights, switches, group = plan.weights(at), plan.switches[at], Slot(*plan.slots[at]).group
            for piece in pieces_of(at, weights.shape, switches, plan.shards.get(at, Shard(weights.shape))):
                alike[piece.matrix, stack_type(plan.rule, switches, weights), equals[group]].append(piece)
        batches = {}
        # The largest come first, so that a lack of memory shows early.
        for (matrix, dtype, _), pieces in sorted(alike.items(), key=lambda item: -math.prod(item[0][0].shape)):
            most = _batch_size(matrix, dtype, self._backend.device)
            for some in (tuple(pieces[at : at + most]) for at in range(0, len(pieces), most)):
                known = self._batches.get(some)
                batches[some] = known or Batch(self._backend, plan, self._targets, self._book, some, dtype)
        self._batches, self._equals = batches, equals

    def _try_out(self, batch: Batch, options: list[Any]) -> None:
        """Transform a small matrix, so that a missing library or a wrong shape shows before any write."""
        shape = 1, *map(min, batch.matrix.extents, (2, 3))
        corner = self._book.convert(self._backend.new(shape, batch.dtype.name))
        corner[0, 0, 0] = corner[0, -1, -1] = 1  # It has full rank, so that it can be inverted or factored.
        self._overwrite(options, corner)
        self._tried.add(batch.dtype)

    def _run(self, counting: Iterator[Pause], begun: list[Begun], options: list[list[Any]]) -> Iterator[Pause]:
        # Ranks with different experts count different work. Only those that divide a matrix must agree on its loads.
        loads: defaultdict[tuple[Ranks, ...], Loads] = defaultdict(Counter)
        yield from counting
        try:
            # A program that waits for sums pauses once, with its table of those.
            self._join_sums([(each.batch, next(each.before)[1]) for each in begun if each.batch.waits_for_sums])
            for batch, stack, before, after in begun:
                for _ in before:  # This launches the remaining kernels.
                    pass
                matrix, work = batch.matrix, partial(self._overwrite, options[batch.group])
                own_loads = loads[tuple(cut.ranks for cut in matrix.cuts)]
                _divide(work, matrix, matrix.cuts, own_loads, self._book.convert(stack))
                for _, sums in after:
                    for ranks in batch.sharded_over:
                        ranks.add_up([self._book.convert(sums)])
        except Exception as error:
            error.add_note(f"The step of {self._plan.rule.name} was under way, and may have moved some matrices.")
            raise
        finally:
            for each in begun:
                each.batch.release()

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


def _divide(work: Callable[[Any], None], matrix: Matrix, cuts: Sequence[Cut], loads: Loads, stack: Any) -> None:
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
