"""Steps an optimizer's parameters. Each kind of change since the last step costs only its own repair."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any

from ..arrays.descriptors import ABSENT, HOST, Array, Descriptors, Layout, packed
from ..arrays.tracking import Tracker, tracker_for
from ..backends.base import Bookkeeping, Program
from ..errors import AveragedError, CaptureError
from ..options.checks import check_rate, check_scale
from ..options.table import Schedule, Switches
from ..plan import RowsLayout, make_plan, sparse
from ..plan.checks import Occupied, check_spread
from ..plan.operands import operands_of, with_options
from ..scaler import LossScaler
from ..signals import Uninterrupted
from .by_key import LABELS
from .gradients import Gradients
from .parameters import Grads, Parameters
from .programs import Programs, dense_spans
from .state import StateStore
from .storage import kept_layouts, needed_names
from .targets import Targets
from .updates import Updates

_AS_IT_IS = nullcontext()


class Engine:
    """Runs an optimizer's steps. Derived tables are made at first use, so adding a group costs only that group."""

    _bound: Descriptors  #: the bound gradients, as `_ready` or `_captured` steps them

    def __init__(self, params: Parameters, state: StateStore, bound: Sequence[Array] | None) -> None:
        self.state, self.bound = state, None if bound is None else list(bound)
        self.rule, self.backend = state.rule, state.backend
        #: What a graph replays. No other gradients may pass through its tables.
        self._captured: Program | None = None
        self.averaging = False  #: whether the weights hold their average
        state.engine = weakref.ref(self)
        self.restart(params)
        with self.backend.active():
            grads = _absent(len(params.keys)) if bound is None else self._grads.describe(bound, self.written)
        self._check(grads, self.written)
        self._note_sound()

    def restart(self, params: Parameters) -> None:
        """Go on with these options for the same arrays, and with whatever state there is now."""
        self.params, self.state.positions = params, params.positions
        self.updates, self._grads = Updates(params, self.state), Gradients(params)
        self._forget_plan()

    def _forget_plan(self) -> None:
        self._programs: Programs | None = None
        #: The program, while its tables hold the bound gradients and those need no further care.
        self._ready: Program | None = None
        for name in ("written", "measured", "_exclusive", "_tracker"):
            vars(self).pop(name, None)
        self._forget_targets()

    def _forget_targets(self) -> None:
        #: For `zero`, with the positions that have had `Rows`, whose values it plans as a dense gradient.
        self._zeroing: tuple[Tracker, Programs, set[int]] | None = None
        self._occupied: Occupied | None = None  #: by the targets and the bound gradients
        vars(self).pop("_targets", None)

    @cached_property
    def written(self) -> list[bool]:
        """For each gradient, whether the step zeroes it."""
        return [group.switches.zero_grad for group in self.params.groups for _ in group.keys]

    @cached_property
    def measured(self) -> bool:
        return any(group.switches.measured for group in self.params.groups if group.keys)

    @cached_property
    def _exclusive(self) -> list[bool] | None:
        return self.written if any(self.written) else None

    @cached_property
    def _tracker(self) -> Tracker:
        return tracker_for(len(self.params.keys), self.backend.device)

    @cached_property
    def _targets(self) -> Targets:
        return Targets(self.params, self.state)

    @property
    def grad_scale(self) -> float | Array | LossScaler | Schedule | None:
        """The scale, schedule or scaler, as a constructor takes it."""
        store = self.state
        return (
            (store.scaler or store.scale_schedule or store.grad_scale) if self.params.common.switches.scaled else None
        )

    @property
    def skip_nonfinite(self) -> bool:
        return self.params.common.switches.skip_nonfinite

    def in_order(self, grads: Grads | None) -> Sequence[Array] | None:
        """A caller's gradients as `step` takes them."""
        if grads is None and self.bound is None:
            raise TypeError("grads: expected gradients, since the optimizer was made without grads=; found None")
        return None if grads is None else self.params.in_order(grads)

    def refresh(self, scheduled: bool = False) -> None:
        """Take up the edits to `param_groups`, and the schedules' values."""
        if self.params.edits:
            self.updates.take_edits(self._forget_plan)
        if scheduled and self.updates.has_schedules:
            self.updates.follow_schedules(self._forget_plan)

    def add(self, group: Mapping[str, Any], grads: Grads | None) -> None:
        """Add a group with its bound gradients, if the engine has any. A refusal changes nothing."""
        self.refresh()
        params, first = self.params, len(self.params.keys)
        with self.backend.active():
            occupied, self._occupied = self._occupied or self._find_occupied(), None
            with params.adding([group]):
                added, weights = params.groups[-1], params.arrays.after(first)
                given = [None] * len(added.keys) if self.bound is None else params.in_order(grads, first)
                written = [added.switches.zero_grad] * len(given)
                described = self._grads.describe(given, written, first)
                self._grads.check(described, range(len(given)), written, first)
                if not occupied.claims(described.followed_by(weights).followed_by(described.indices())):
                    every = [*(self.bound or [None] * first), *given]
                    zeroed = [each.switches.zero_grad for each in params.groups for _ in each.keys]
                    Targets(params, self.state).check_exactly(
                        self._grads.describe(every, zeroed), zeroed, self._grads.label
                    )
        if self.bound is not None:
            self.bound += given
        self.restart(params)
        self._occupied = occupied

    def prepare_to_change(self, call: str) -> None:
        """Before weights or state are written outside a step."""
        if self.averaging:
            raise AveragedError.of(call)
        self.refresh()
        if self.backend.device == HOST and self.params.keys:
            self._recheck_host_arrays()

    def check_replacement(self, at: int, bound: Sequence[Array] | None) -> None:
        """For a parameter that `params` has anew, and these bound gradients."""
        grads = _absent(len(self.params.keys)) if bound is None else self._grads.describe(bound, self.written)
        try:
            self._grads.check(grads, [at], self.written)
        except ValueError as error:
            raise ValueError(f"{error}. A new parameter's bound gradient is given with grad=") from None
        targets, exclusive = Targets(self.params, self.state), self._exclusive
        targets.check_apart(grads, dense_spans(grads.layouts, grads.selections), exclusive, self._grads.label)

    def state_layouts(self, at: int) -> dict[str, Layout]:
        """The state that a parameter's next step would use."""
        self.refresh()
        settings = self.params.group_at(at).settings
        needed = needed_names(self.rule, settings.switches.states)
        return {name: x for name, x in kept_layouts(settings, self.params.arrays.layouts[at]).items() if name in needed}

    def make_state(self, at: int) -> None:
        self.prepare_to_change("state")
        self._forget_plan()
        self.state.make(self.params.arrays, {at: self.params.group_at(at).settings})
        self._make_global_state()

    def _make_global_state(self) -> None:
        if self.state.global_state is None:
            self.state.start_global_state(self.params.groups[0].options)

    def _find_occupied(self) -> Occupied:
        bound = self._grads.describe(self.bound or [], self.written)
        return Occupied(bound.followed_by(self._targets.arrays).followed_by(bound.indices()))

    def rebind(self, weights: Mapping[int, tuple[Array, int]]) -> None:
        """Some weights are other arrays of the same layouts, at these addresses. The next step checks their overlap."""
        arrays: Any = self.params.arrays
        for at, (array, address) in weights.items():
            arrays.owners[at], arrays.addresses[at] = array, address
        self._targets.rebind(arrays)
        self._zeroing = self._occupied = self._ready = None
        if self._programs:
            self._programs.rebind(arrays)

    def step(self, given: Sequence[Array] | Descriptors | None) -> None:
        """Step with a gradient or None for each parameter, or else with the bound ones."""
        # A native step is one call, which no signal can cut. A schedule's position is counted after it.
        is_one_call = self.backend.name == "native" and not (
            self.rule.transform or self.state.combine or self.updates.has_schedules
        )
        with self.state.lock, _AS_IT_IS if is_one_call else Uninterrupted():
            if self.averaging:
                raise AveragedError.of("step")
            try:
                self._step(given)
            except KeyboardInterrupt:
                self.state.calls += 1  # It most likely came as a native step returned.
                self.restart(self.params)  # Otherwise it may have come between an edit and its repair.
                raise
            self.state.calls += 1

    def _step(self, given: Sequence[Array] | Descriptors | None) -> None:
        backend = self.backend
        if given is None and backend.capturing():
            self._capture()
        with backend.active(capturable=given is None):
            self.refresh(scheduled=True)
            if not self.params.keys:
                return None
            if backend.device == HOST:
                self._recheck_host_arrays()
            if given is None and (program := self._captured or self._ready):
                return self._run(program, self._bound)
            arrays, self._ready = given or self.bound or [], None
            original = (
                arrays if isinstance(arrays, Descriptors) else self._grads.track(self._tracker, arrays, self.written)
            )
            program, grads = self._fit(original)
            if not any(grads.layouts):  # No pass runs, and the loss scale learns nothing.
                return self.state.clear_outcome() if self.measured else None
            self._run(program, grads)
            if original.selections:
                sparse.zero_originals(original, self.written)
            bound = backend.device != HOST and self.bound and all(map(operator.is_, arrays, self.bound))
            if bound and not self._captured and all(rows.unique for rows in original.selections.values()):
                self._ready, self._bound = program, grads

    def _run(self, program: Program, grads: Descriptors) -> None:
        state, values = self.state, self.updates.values
        if state.before_writing:
            state.before_writing(grads, self._exclusive)
        if not (state.fresh_rows or grads.selections) or self.backend.capturing():
            return program.run(grads, values)
        # Up to the first step that can move the weights, their copies are taken anew. A dense step does so itself.
        weights, sparse = self.params.arrays.owners, [at for at in grads.selections if self._may_move(at)]
        for at in state.unmoved(sparse):
            state.take_copies(at, weights[at])
        fresh = [at for at in state.fresh_rows if grads.layouts[at] and self._may_move(at)]
        for at in fresh:
            state.take_copies(at, weights[at], state.fresh_rows[at])
        program.run(grads, values)
        state.unmoved(sparse)  # so that the next step need not wait
        if fresh and not self._was_skipped():
            for at in [at for at in fresh if self.params.group_at(at).options.lr != 0 or not self.rule.lr]:
                state.fresh_rows.pop(at).fill(False)  # in place, since the torch classes keep the mask too

    def _may_move(self, at: int) -> bool:
        """False if the host knows that the parameter's learning rate is 0."""
        group = self.params.group_at(at)
        factors = group.options.lr, group.options.lr_mult, group.own.factors.get(self.params.keys[at])
        return not (self.rule.lr and any(type(each) is float and each == 0 for each in factors))

    def _was_skipped(self) -> bool:
        """About the last step. It synchronizes if that could be."""
        state = self.state
        return bool(self.skip_nonfinite and state.outcome[1]) or bool(state.found_inf is not None and state.found_inf)

    def settle_copies(self) -> None:
        """Bring the copies of fresh rows up to date, before state is read as a whole."""
        for at, rows in self.state.fresh_rows.items():
            self.state.take_copies(at, self.params.arrays.owners[at], rows)

    def _capture(self) -> None:
        if self._captured:
            return
        self._check_capturable()
        if self.updates.has_schedules:
            raise CaptureError("a step with a schedule cannot be captured in a CUDA graph; use a device lr")
        if self.params.edits or self._ready is None:
            raise CaptureError(
                "a step can be captured in a CUDA graph only straight after an ordinary one, with the same "
                "options and bound gradients. Rows among them need unique=True"
            )
        self._captured, self._ready, self._programs = self._ready, None, None
        self.params.edits.locked = True
        self.state.fresh_rows.clear()  # Replays move them unseen.

    def record(self, given: Descriptors) -> object:
        """Capture a step with these gradients and the current values in a CUDA graph. Return what the graph reads."""
        self._check_capturable()
        if not all(rows.unique for rows in given.selections.values()):
            raise CaptureError("a step with an uncoalesced sparse gradient cannot be captured in a CUDA graph")
        with self.state.lock, self.backend.active(capturable=True):
            self.refresh()
            program, grads = self._fit(given)
            self.backend.record(program, grads, self.updates.values)
        return program

    def zero(self, given: Sequence[Array] | None) -> None:
        """Zero gradients, as a step that has no other operand."""
        if not (count := len(self.params.keys)):
            return
        with self.state.lock, self.backend.active():
            if self._zeroing is None:
                nothing = _absent(count * operands_of(self.rule).average)
                plan = make_plan(self.rule, [None] * count, nothing.layouts, [Switches(zero_grad=True)])
                programs = Programs(self.backend, plan, nothing, Bookkeeping())
                self._zeroing = tracker_for(count, self.backend.device), programs, set()
            (tracker, programs, had_rows), written = self._zeroing, [True] * count
            grads = self._grads.track(tracker, given or self.bound or [], written)
            had_rows.update(grads.selections)
            self._grads.check(grads, had_rows, written)
            self._repair(programs, grads, grads.layouts, programs.misfits(grads.layouts), written, None)
            programs.current.program.run(grads._replace(selections={}), self.updates.values)

    def checked(self, given: Sequence[Array] | None, written: list[bool]) -> Descriptors:
        """Describe and check gradients, or else the bound ones, as a step would."""
        if self.backend.device == HOST:
            self._recheck_host_arrays()
        grads = self._grads.describe(given or self.bound or [], written)
        self._check(grads, written)
        return grads

    def _fit(self, original: Descriptors) -> tuple[Program, Descriptors]:
        """Check as much of the gradients as has changed. Return a program for them, and what it is to step."""
        grads, programs = original, self._programs
        layouts: Sequence[Layout | RowsLayout | None] = grads.layouts
        planned = programs.current.plan.grads if programs else [None] * len(layouts)
        if original.selections:
            sparse.check_rows(self.rule, original, self.params.arrays.layouts, self.written, self._grads.label)
            grads = sparse.distinct(original, self.params.arrays.layouts, self.backend.coalesce, self._grads.label)
            layouts = sparse.planned_layouts(grads, planned)
        misfits = programs.misfits(layouts) if programs else []
        if programs and all(map(planned.__getitem__, misfits)):
            self._repair(programs, original, layouts, misfits, self.written, self._exclusive)
        else:  # There are other switches, or a parameter's first gradient calls for its state.
            self._refuse_in_capture()
            self._check(original, self.written)
            programs = self._replan([new or old for new, old in zip(layouts, planned, strict=True)])
            programs.cleared = None if original.selections else packed(original.addresses)
        return programs.current.program, grads

    def _repair(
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
            if not programs.turn_back(layouts):
                self._refuse_in_capture()
                programs.move({at: layouts[at] for at in misfits})
        addresses = None if grads.selections else packed(grads.addresses)
        if addresses is None or addresses != programs.cleared:
            self._targets.check_apart(grads, programs.current.spans, exclusive, self._grads.label)
            programs.cleared = addresses

    def _replan(self, layouts: list[Layout | RowsLayout | None]) -> Programs:
        params, store, self._programs = self.params, self.state, None
        groups, switches = params.group_of, [group.switches for group in params.groups]
        stepped = {at: params.group_at(at).settings for at, grad in enumerate(layouts) if grad}
        spread = params.spread()
        for (row, at), array in spread.items():  # Either may have been replaced or resized since it was given.
            check_spread(array, params.arrays.layouts[at], f"{LABELS[row]} of parameter {params.keys[at]!r}")
        try:
            state = store.provide(params.arrays, stepped)
        finally:
            self._forget_targets()
        self._make_global_state()
        targets = params.arrays.followed_by(_absent(len(layouts))).followed_by(state)
        if spread:
            targets = with_options(self.rule, targets, len(layouts), spread)
        members = groups, params.keys, store.first_indices
        plan = make_plan(self.rule, layouts, targets.layouts, switches, *members, combined=store.combine is not None)
        programs = Programs(self.backend, plan, targets, store.bookkeeping(self.measured, self.skip_nonfinite))
        self._note_sound()
        self._programs = programs
        return programs

    def _note_sound(self) -> None:
        if self.backend.device == HOST and self.state.exposed:
            self._targets.note_sound()

    def _check_capturable(self) -> None:
        if self.rule.transform:
            raise CaptureError(f"a step of {self.rule.name} cannot be captured in a CUDA graph, since it calls cuBLAS")

    def _refuse_in_capture(self) -> None:
        if self.backend.capturing():
            raise CaptureError.needing_a_warm_up()

    def _check(self, grads: Descriptors, written: list[bool]) -> None:
        self._grads.check(grads, range(len(written)), written)
        self._targets.check_apart(
            grads, dense_spans(grads.layouts, grads.selections), written if any(written) else None, self._grads.label
        )

    def _recheck_host_arrays(self) -> None:
        """The caller may have written a bad number into a rate or a scale, or edited an array's layout."""
        if self.state.exposed and self._targets.have_moved(self.backend.by_address):
            self.params.describe_anew()
            self.restart(self.params)
        values = self.updates.values
        if values.arrays or type(values.grad_scale) is not float:
            for lr in values.arrays.values():
                check_rate(lr, HOST, self.rule.check_lr)
            check_scale(values.grad_scale, HOST)
            values.read_host_arrays()


def _absent(count: int) -> Descriptors:
    return Descriptors([None] * count, [None] * count, [ABSENT] * count)
