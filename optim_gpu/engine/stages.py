"""A step in three stages: *check*, *measure* and *write*. Several engines step as one by taking each stage together.

`Engine.check` is the first stage, and returns the `Step` that has the other two.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeAlias

from ..arrays.descriptors import Array, Descriptors
from ..backends.base import Pause, Program
from ..plan import sparse

if TYPE_CHECKING:
    from . import Engine


class Step:
    """A step whose gradients have passed their checks. Without any gradient, it has no program."""

    __slots__ = ("_rest", "engine", "grads", "original", "program", "repeatable")

    def __init__(
        self, engine: Engine, program: Program | None, grads: Descriptors, original: Descriptors | None = None
    ) -> None:
        """`original` has the gradients as they were given, where `grads` has the sums of their repeated rows."""
        self.engine, self.program, self.grads, self.original = engine, program, grads, original or grads
        self.repeatable = False  #: whether the next step with the bound gradients can do without checks

    def run(self) -> None:
        """Take both stages at once."""
        engine = self.engine
        if self.program is None or engine.combined or engine.state.fresh_rows or self.original.selections:
            self.measure()
            return self.write()
        self.program.run(self.grads, engine.params.values)
        if self.repeatable:
            engine.cache.ready = self.program, self.grads

    def measure(self) -> Array | None:
        """Build the kernels, and add up the gradients' squares if the step needs their norm. Write nothing else.

        A combined engine returns that sum, to which others' may be added in place before `write`.
        """
        if self.program is None:
            return None
        self._rest = self._passes(self._start(self.program))
        if not (self.engine.combined and self.engine.cache.measured):
            return None  # No other engine waits for a sum, so `write` launches every kernel.
        return next(self._rest, None)  # This launches the kernels up to the pause.

    def write(self) -> None:
        """Update the weights, the state and the counts."""
        cache = self.engine.cache
        if self.program is None:  # No pass runs, and the loss scale learns nothing.
            return self.engine.state.clear_outcome() if cache.measured else None
        for _ in self._rest:  # This launches the remaining kernels.
            pass
        sparse.zero_originals(self.original, cache.zeroed)
        if self.repeatable:
            cache.ready = self.program, self.grads

    def _start(self, program: Program) -> Iterator[Pause]:
        return program.start(self.grads, self.engine.params.values)

    def _passes(self, pauses: Iterator[Pause]) -> Iterator[Array]:
        """Run the program, and pause once at the sum of all gradients' squares."""
        with self._copying_unmoved_weights():
            for kind, sums in pauses:
                if self.engine.join_shards:
                    self.engine.join_shards(kind, sums)
                if kind.total:
                    yield sums[-1]

    @contextmanager
    def _copying_unmoved_weights(self) -> Iterator[None]:
        """Take the state that starts as the weights from them again, up to the first step that can move them.

        A dense step's kernel does so itself, except in rows that were started afresh.
        """
        state, params = self.engine.state, self.engine.params
        if not (state.fresh_rows or self.grads.selections) or state.backend.capturing():
            yield
            return
        by_rows = [at for at in self.grads.selections if self._may_move(at)]
        fresh = [at for at in state.fresh_rows if self.grads.layouts[at] and self._may_move(at)]
        for at in state.unmoved(by_rows):
            state.entries[at].copy_weights()
        for at in fresh:
            state.entries[at].copy_weights(state.fresh_rows[at])
        yield
        state.unmoved(by_rows)  # so that the next step need not wait
        if fresh and not self._was_skipped():
            for at in [at for at in fresh if params.group_at(at).options.lr != 0 or not state.rule.lr]:
                state.fresh_rows.pop(at).fill(False)  # in place, since the torch classes keep the mask too

    def _may_move(self, at: int) -> bool:
        """False if the host knows that the parameter's learning rate is 0."""
        params = self.engine.params
        group = params.group_at(at)
        factors = group.options.lr, group.options.lr_mult, group.by_key.factors.get(params.keys[at])
        return not (params.rule.lr and any(type(each) is float and each == 0 for each in factors))

    def _was_skipped(self) -> bool:
        """Whether this step was skipped. It synchronizes if that could be."""
        state, skips = self.engine.state, self.engine.params.groups[0].switches.skip_nonfinite
        return bool(skips and state.outcome[1]) or bool(state.found_inf is not None and state.found_inf)


class RecordedStep(Step):
    """A step that is captured in a CUDA graph, which carries its addresses and values itself."""

    def run(self) -> None:
        self.measure()
        self.write()

    def _start(self, program: Program) -> Iterator[Pause]:
        return program.record(self.grads, self.engine.params.values)


#: For each step that has measured its gradients: its engine, and the sum of their squares on that engine's device.
Totals: TypeAlias = list[tuple["Engine", Array]]


def step_together(steps: Sequence[Step], add_up: Callable[[Totals], None] | None) -> None:
    """Measure all of some checked steps, let `add_up` give each the sum of all their totals, and then write all."""
    totals: Totals = []
    for step in steps:
        with step.engine.stage_context():
            if (total := step.measure()) is not None:
                totals.append((step.engine, total))
    if add_up and totals:
        add_up(totals)
    for step in steps:
        with step.engine.stage_context():
            step.write()
