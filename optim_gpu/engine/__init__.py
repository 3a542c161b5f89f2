"""The engine steps checked groups of parameters. It knows no front end: no `param_groups`, schedule or tensor.

`Engine` checks a step's gradients and finds its program. Each kind of change since the last step costs only its repair.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from ..arrays.descriptors import Array, Descriptors, packed
from ..arrays.layouts import HOST, Layout
from ..backends.base import Program
from ..errors import CaptureError
from ..options.checks import check_rate, check_scale
from ..plan import RowsLayout, make_plan, sparse
from ..plan.checks import Occupied, check_spread
from ..plan.operands import with_options
from ..plan.passes import SumKind
from ..signals import Uninterrupted
from .cache import PlanCache, Programs, absent, dense_spans
from .checks import Gradients
from .entry import Entry
from .parameters import Group, Parameters
from .per_parameter import LABELS
from .stages import RecordedStep, Step
from .state import StateStore

_ALREADY_WHOLE = nullcontext()


class Engine:
    """Steps checked groups of parameters on one device. Call its methods within `backend.active()`."""

    def __init__(self, params: Parameters, state: StateStore, bound: Sequence[Array] | None = None) -> None:
        self.state, self.rule, self.backend = state, state.rule, state.backend
        self.bound = None if bound is None else list(bound)  #: the gradients of a step that is given none
        #: The program that a CUDA graph replays, and its gradients. No others may pass through its tables.
        self.captured: tuple[Program, Descriptors] | None = None
        #: Whether its steps pause at their sums, so that those of other engines or ranks can be added.
        self.combined = False
        #: Adds the sums of a parameter's other shards to those of this one, in place and in stream order.
        self.join_shards: Callable[[SumKind, Array], None] | None = None
        #: The context in which each stage of a `Step` runs, when it takes turns with other engines.
        self.stage_context: Callable[[], AbstractContextManager[object]] = partial(self.backend.active, capturable=True)
        self.drop_cache(params)
        self._check_all(self._described(bound), self.cache.zeroed)
        self._note_sound()

    def drop_cache(self, params: Parameters | None = None) -> None:
        """Drop all that was derived from the parameters and the state, after those have changed or been replaced."""
        self.params: Parameters = params or self.params
        entries, memory = self.state.entries, self.state.memory
        entries += [Entry(memory, weights, {}) for weights in self.params.arrays.owners[len(entries) :]]
        self.cache, self._grads = PlanCache(self.params, self.state), Gradients(self.params)

    def put_group(self, number: int, group: Group) -> None:
        """Go on with other options for a group."""
        earlier = self.params.groups[number]
        self.params.put_group(number, group)
        if group.switches != earlier.switches or group.by_key.identities() != earlier.by_key.identities():
            self.drop_cache()
        self.state.follow_first_values(number, group, earlier.options)

    def uninterrupted(self) -> AbstractContextManager[None]:
        """A context that holds back Ctrl-C during a step. A native step needs none if it is one call."""
        is_one_call = self.backend.name == "native" and not (self.rule.transform or self.combined)
        return _ALREADY_WHOLE if is_one_call else Uninterrupted()

    def check(self, given: Sequence[Array] | Descriptors | None) -> Step:
        """Check a gradient or None for each parameter, or else the bound ones. Return the step that they call for.

        It makes missing state, and writes no weight, state or count.
        """
        if not self.params.keys:
            return Step(self, None, absent(0))
        on_host = self.backend.device == HOST
        if on_host:
            self.recheck_host_arrays()
        cache = self.cache
        if given is None and (ready := self.captured or cache.ready):
            return Step(self, *ready)
        arrays, cache.ready = given or self.bound or [], None
        original = arrays if isinstance(arrays, Descriptors) else self._grads.track(cache.tracker, arrays, cache.zeroed)
        program, grads = self._program_for(original)
        step = Step(self, program if any(grads.layouts) else None, grads, original)
        if self.bound and not on_host and not self.captured and all(map(operator.is_, arrays, self.bound)):
            step.repeatable = all(rows.unique for rows in original.selections.values())
        return step

    def capture(self) -> None:
        """Set the last step's program aside for a CUDA graph that captures a step with the bound gradients."""
        self.captured = self.cache.ready
        self.drop_cache()
        self.state.fresh_rows.clear()  # Replays move them unseen.

    def check_for_recording(self, given: Descriptors) -> Step:
        """Return a step for a CUDA graph that carries these gradients' addresses and the current values itself."""
        if not all(rows.unique for rows in given.selections.values()):
            raise CaptureError("a step with an uncoalesced sparse gradient cannot be captured in a CUDA graph")
        return RecordedStep(self, *self._program_for(given))

    def zero(self, given: Sequence[Array] | None) -> None:
        """Zero gradients, or else the bound ones, as a step that has no other operand."""
        if not self.params.keys:
            return
        (tracker, programs, had_rows), written = self.cache.zeroing, [True] * len(self.params.keys)
        grads = self._grads.track(tracker, given or self.bound or [], written)
        had_rows.update(grads.selections)
        self._grads.check(grads, had_rows, written)
        self._adapt_programs(programs, grads, grads.layouts, programs.misfits(grads.layouts), written, None)
        programs.current.program.run(grads._replace(selections={}), self.params.values)

    def checked_gradients(self, given: Sequence[Array] | None, written: list[bool]) -> Descriptors:
        """Describe and check gradients, or else the bound ones, as a step would, but make no state."""
        self.recheck_host_arrays()
        grads = self._grads.describe(given or self.bound or [], written)
        self._check_all(grads, written)
        return grads

    def occupied(self) -> Occupied:
        """Hand out the record of the memory in use, for `take_added`."""
        occupied, self.cache.occupied = self.cache.occupied, None
        if occupied:
            return occupied
        bound = self._grads.describe(self.bound or [], self.cache.zeroed)
        return Occupied(bound.followed_by(self.cache.targets.arrays).followed_by(bound.indices()))

    def take_added(self, grads: Sequence[Array] | None, occupied: Occupied) -> None:
        """Check the group that `params` has gained, with its bound gradients, against what was `occupied` before."""
        params, added = self.params, self.params.groups[-1]
        first, given = added.positions.start, [None] * len(added.keys) if grads is None else grads
        written = [added.switches.zero_grad] * len(given)
        described = self._grads.describe(given, written, first)
        self._grads.check(described, range(len(given)), written, first)
        if not occupied.claims(described.followed_by(params.arrays.after(first)).followed_by(described.indices())):
            whole = PlanCache(params, self.state)
            every = self._grads.describe([*(self.bound or [None] * first), *given], whole.zeroed)
            whole.targets.check_exactly(every, whole.zeroed, self._grads.label)
        if self.bound is not None:
            self.bound += given
        self.drop_cache()
        self.cache.occupied = occupied

    def check_replaced(self, at: int, bound: Sequence[Array] | None) -> None:
        """Check that a replaced parameter fits its bound gradient, and overlaps no other array."""
        grads, whole = self._described(bound), PlanCache(self.params, self.state)
        try:
            self._grads.check(grads, [at], whole.zeroed)
        except ValueError as error:
            raise ValueError(f"{error}. A new parameter's bound gradient is given with grad=") from None
        spans = dense_spans(grads.layouts, grads.selections)
        whole.targets.check_apart(grads, spans, whole.zeroed_if_any, self._grads.label)

    def rebind(self, weights: Mapping[int, tuple[Array, int]]) -> None:
        """Go on with other arrays of the same layouts, at these addresses. The next step checks their overlap."""
        for at, (array, address) in weights.items():
            self.params.put_array(at, array, self.params.arrays.layouts[at], address)
        self.cache.targets.rebind(self.params.arrays)
        if self.cache.programs:
            self.cache.programs.rebind(self.params.arrays)

    def recheck_host_arrays(self) -> None:
        """Notice a NumPy array that was moved or reshaped in place, and a bad number in a rate or a scale."""
        if self.backend.device != HOST or not self.params.keys:
            return
        if self.state.memory.exposed and self.cache.targets.have_moved(self.backend.by_address):
            self.params.describe_anew()
            self.drop_cache()
        values = self.params.values
        if values.arrays or type(values.grad_scale) is not float:
            for lr in values.arrays.values():
                check_rate(lr, HOST, self.rule.check_lr)
            check_scale(values.grad_scale, HOST)
            values.read_host_arrays()

    def _program_for(self, original: Descriptors) -> tuple[Program, Descriptors]:
        """Check as much of the gradients as has changed. Return a program for them, and what it is to step."""
        grads, programs, zeroed = original, self.cache.programs, self.cache.zeroed
        layouts: Sequence[Layout | RowsLayout | None] = grads.layouts
        planned = programs.current.plan.grads if programs else [None] * len(layouts)
        if original.selections:
            sparse.check_rows(self.rule, original, self.params.arrays.layouts, zeroed, self._grads.label)
            grads = sparse.distinct(original, self.params.arrays.layouts, self.backend.coalesce, self._grads.label)
            layouts = sparse.planned_layouts(grads, planned)
        misfits = programs.misfits(layouts) if programs else []
        if programs and all(map(planned.__getitem__, misfits)):
            self._adapt_programs(programs, original, layouts, misfits, zeroed, self.cache.zeroed_if_any)
        else:  # There are other switches, or a parameter's first gradient calls for its state.
            self._refuse_in_capture()
            self._check_all(original, zeroed)
            programs = self._replan([new or old for new, old in zip(layouts, planned, strict=True)])
            programs.cleared = None if original.selections else packed(original.addresses)
        return programs.current.program, grads

    def _adapt_programs(
        self,
        programs: Programs,
        grads: Descriptors,
        layouts: Sequence[Any],
        misfits: list[int],
        written: list[bool],
        exclusive: list[bool] | None,
    ) -> None:
        """Move the parameters whose gradients have other layouts, and check new addresses for overlap."""
        if misfits:
            self._grads.check(grads, misfits, written)
            if not programs.use_earlier_plan(layouts):
                self._refuse_in_capture()
                programs.move({at: layouts[at] for at in misfits})
        addresses = None if grads.selections else packed(grads.addresses)
        if addresses is None or addresses != programs.cleared:
            self.cache.targets.check_apart(grads, programs.current.spans, exclusive, self._grads.label)
            programs.cleared = addresses

    def _replan(self, layouts: list[Layout | RowsLayout | None]) -> Programs:
        """Make the state that gradients of these layouts call for, and plan and load their step."""
        params, state, tracker = self.params, self.state, self.cache.tracker
        option_arrays = params.option_arrays()
        for (operand, at), array in option_arrays.items():  # Either may have been replaced or resized since.
            check_spread(array, params.arrays.layouts[at], f"{LABELS[operand]} of {params.label(at)}")
        self.drop_cache()
        self.cache.tracker = tracker  # It has just seen these gradients.
        used = state.provide(params, (at for at, grad in enumerate(layouts) if grad))
        targets = params.arrays.followed_by(absent(len(layouts))).followed_by(used)
        if option_arrays:
            targets = with_options(self.rule, targets, len(layouts), option_arrays)
        switches = [group.switches for group in params.groups]
        members = params.group_of, params.keys, state.first_indices, params.shards
        plan = make_plan(self.rule, layouts, targets.layouts, switches, *members, combined=self.combined)
        bookkeeping = state.bookkeeping(self.cache.measured, switches[0].skip_nonfinite, self.combined)
        programs = Programs(self.backend, plan, targets, bookkeeping)
        self._note_sound()
        self.cache.programs = programs
        return programs

    def _described(self, bound: Sequence[Array] | None) -> Descriptors:
        return absent(len(self.params.keys)) if bound is None else self._grads.describe(bound, self.cache.zeroed)

    def _check_all(self, grads: Descriptors, written: list[bool]) -> None:
        self._grads.check(grads, range(len(written)), written)
        spans = dense_spans(grads.layouts, grads.selections)
        self.cache.targets.check_apart(grads, spans, written if any(written) else None, self._grads.label)

    def _note_sound(self) -> None:
        if self.backend.device == HOST and self.state.memory.exposed:
            self.cache.targets.note_sound()

    def check_capturable(self) -> None:
        if self.rule.transform:
            raise CaptureError(
                f"a step of {self.rule.name} on arrays cannot be captured in a CUDA graph, since CuPy refuses to call "
                "cuBLAS there"
            )

    def _refuse_in_capture(self) -> None:
        if self.backend.capturing():
            raise CaptureError.needing_a_warm_up()
