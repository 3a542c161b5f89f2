"""Keeps an optimizer's program, and does work per array only when something has changed."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ..arrays import scan
from ..arrays.changes import Recogniser, recogniser
from ..arrays.descriptors import ABSENT, HOST, Array, Descriptors, Layout, address_of, describe, unpacked
from ..backends.base import Backend, Ledger, Program
from ..errors import CaptureError
from ..options.checks import check_rate, check_scale
from ..plan import sparse
from ..plan.checks import check_array, check_match
from ..plan.overlap import Fence, check_disjoint, reaches
from ..plan.planner import Member, RowsLayout, Tuning, make_plan
from ..plan.settings import Switches
from ..rule import AVERAGE, STATE
from ..scaler import LossScaler
from .groups import Group
from .parameters import Parameters
from .state import StateStore


class _Loaded(NamedTuple):
    """A program, and the gradients that it fits."""

    program: Program
    #: The layout of each parameter's latest gradient, or None.
    layouts: Sequence[Layout | RowsLayout | None]
    fence: Fence

    def fits(self, layouts: Sequence[Layout | RowsLayout | None]) -> bool:
        pairs = zip(layouts, self.layouts, strict=True)
        return layouts == self.layouts or not any(new and new != old for new, old in pairs)


class Engine:
    """Steps one fixed set of parameters. Adding a group makes another engine over the same state."""

    def __init__(self, params: Parameters, state: StateStore, bound: Sequence[Array] | None) -> None:
        self.state, self.bound = state, None if bound is None else list(bound)
        self._backend: Backend = state.backend
        self._zeroing: _Loaded | None = None
        #: What a graph replays. No other gradients may pass through its tables.
        self._captured: Program | None = None
        self.restart(params)
        with self._backend.active():
            grads = self._describe([None] * len(params.keys) if bound is None else bound, self._written)
        self._check(grads, self._written)

    def restart(self, params: Parameters) -> None:
        """Go on with these options for the same arrays, and with whatever state there is now."""
        self.params = params
        self._take_tunings()
        self._forget_plan()
        self._list_targets()

    @property
    def grad_scale(self) -> float | Array | LossScaler | None:
        """As a constructor takes it."""
        return (self.state.scaler or self.state.grad_scale) if self.params.whole.scaled else None

    def step(self, given: Sequence[Array] | Descriptors | None) -> None:
        """Step with a gradient or None for each parameter, or else with the bound ones."""
        with self.state.lock:
            try:
                self._step(given)
            except KeyboardInterrupt:
                self.state.calls += 1  # It most likely came as a native step returned.
                self.restart(self.params)  # Otherwise it may have come between an edit and its new plan.
                raise
            self.state.calls += 1

    def _step(self, given: Sequence[Array] | Descriptors | None) -> None:
        backend = self._backend
        if given is None and backend.capturing():
            self._capture()
        with backend.active(capturable=given is None):
            if self.params.edits or self._scheduled:
                self.refresh(scheduled=True)
            if backend.device == HOST:
                self._recheck_host_arrays()
            if given is None and (program := self._captured or self._ready):
                self._run(program, self._bound)
            else:
                self._step_anew(given)

    def zero(self, given: Sequence[Array] | None) -> None:
        """Zero gradients, as a step that has no other operand."""
        count = len(self.params.keys)
        with self.state.lock, self._backend.active():
            grads = self._describe(given or self.bound or [], [True] * count)
            known = self._zeroing
            if known is None or known.layouts != grads.layouts or grads.selections or not known.fence.clears(grads):
                self._check(grads, [True] * count, may_share=True)
            if known is None or known.layouts != grads.layouts:
                nothing = _absent(count * (STATE - 1 + len(self.state.rule.all_states)))
                members = [Member(0, 1.0, Switches(zero_grad=True))] * count
                plan = make_plan(self.state.rule, grads.layouts, nothing.layouts, members)
                fence = Fence(self._targets, grads.layouts, written=False)
                known = self._zeroing = _Loaded(self._backend.load(plan, nothing, Ledger()), grads.layouts, fence)
            known.program.run(grads._replace(selections={}), self._tunings)

    def checked(self, given: Sequence[Array] | None, written: list[bool]) -> Descriptors:
        """Describe and check gradients, or else the bound ones, as a step would."""
        if self._backend.device == HOST:
            self._recheck_host_arrays()
        grads = self._describe(given or self.bound or [], written)
        self._check(grads, written)
        return grads

    def refresh(self, scheduled: bool = False) -> None:
        """Take up the edits to `param_groups`, and the schedules' values. A refused edit stays until it is mended."""
        params = self.params
        for number in sorted(params.edits):
            self._update(params.groups[number], partial(Group.refresh, device=params.device))
        if params.edits:
            self._take_tunings()
            params.edits.clear()
        if scheduled and self._scheduled:
            follow = partial(Group.follow_schedules, step=self.state.calls, known={})
            for group in self._scheduled:
                self._update(group, follow)
            self._take_tunings()

    def _update(self, group: Group, change: Callable[[Group], bool]) -> None:
        with group.named_in_errors():
            if change(group):
                self._forget_plan()

    def _take_tunings(self) -> None:
        self._tunings = tuple([Tuning(*group.tuning[:2], self.state.grad_scale) for group in self.params.groups])
        self._scheduled = [group for group in self.params.groups if group.schedules]

    def _forget_plan(self) -> None:
        self._members = [member for group in self.params.groups for member in group.members]
        self._written = [member.switches.zero_grad for member in self._members]
        self.measured = any(member.switches.measured for member in self._members)
        self._loaded: _Loaded | None = None
        self._recognise: Recogniser | None = None
        #: The program, while its tables hold the bound gradients and those need no further care.
        self._ready: Program | None = None

    def _step_anew(self, given: Sequence[Array] | Descriptors | None) -> None:
        """Check gradients, as cheaply as their likeness to earlier ones allows, and step."""
        arrays, loaded, self._ready = given or self.bound or [], self._loaded, None
        known = arrays if isinstance(arrays, Descriptors) else self._recognise and self._recognise(arrays)
        grads = original = known or self._describe(arrays, self._written)
        layouts: Sequence[Layout | RowsLayout | None] = grads.layouts
        if original.selections:
            sparse.check_rows(self.state.rule, original, self.params.arrays.layouts, self._written, self._label)
            grads = sparse.distinct(original, self.params.arrays.layouts, self._backend.coalesce, self._label)
            layouts = sparse.planned_layouts(grads, loaded.layouts if loaded else None)
        if loaded is None or not loaded.fits(layouts):
            self._check(original, self._written)
            loaded = self._replan(
                [new or old for new, old in zip(layouts, loaded.layouts if loaded else layouts, strict=True)]
            )
            self._recognise = recogniser(original, self._backend.device)
        elif not loaded.fence.clears(original):
            self._check(original, self._written)

        if not any(layouts):  # No phase runs, and the loss scale learns nothing.
            if self.measured:
                self.state.clear_outcome()
            return
        self._run(loaded.program, grads)
        sparse.zero_originals(original, self._written)
        bound = self.bound is not None and not self._captured and all(map(operator.is_, arrays, self.bound))
        if bound and self._backend.device != HOST and all(s.unique for s in original.selections.values()):
            self._ready, self._bound = loaded.program, grads

    def _run(self, program: Program, grads: Descriptors) -> None:
        """A step starts an average only at the elements that it reaches, so under `Rows` the rest is copied here."""
        state = self.state
        if not (grads.selections and state.unstarted) or self._backend.capturing():
            return program.run(grads, self._tunings)
        for at in state.still_unstarted(grads.selections):
            self._backend.copy(state.arrays[AVERAGE.name][at], self.params.arrays.owners[at])
        program.run(grads, self._tunings)
        state.still_unstarted(grads.selections)  # so that the next step need not wait

    def _capture(self) -> None:
        if self._captured:
            return
        if self._scheduled:
            raise CaptureError("a step with a schedule cannot be captured in a CUDA graph; use a device lr")
        if self.params.edits or self._ready is None:
            raise CaptureError(
                "a step can be captured in a CUDA graph only straight after an ordinary one, with the same "
                "options and bound gradients. Rows among them need unique=True"
            )
        self._captured, self._ready, self._loaded = self._ready, None, None
        self.params.edits.locked = True

    def _replan(self, layouts: list[Layout | RowsLayout | None]) -> _Loaded:
        params, self._loaded = self.params, None
        stepped = {at: self._tunings[self._members[at].group].settings for at, grad in enumerate(layouts) if grad}
        may_skip = params.whole.skip_nonfinite or self.state.veto is not None
        try:
            state = self.state.provide(params.arrays, stepped, may_skip)
        finally:
            self._list_targets()
        targets = params.arrays.followed_by(_absent(len(layouts))).followed_by(state)
        plan = make_plan(
            self.state.rule, layouts, targets.layouts, self._members, params.keys, self.state.first_indices
        )
        dense = [None if isinstance(each, RowsLayout) else each for each in layouts]
        program = self._backend.load(plan, targets, self.state.ledger(plan.measured, params.whole.skip_nonfinite))
        self._loaded = _Loaded(program, layouts, Fence(self._targets, dense, any(self._written)))
        self._scanned = scan.scan(tuple(self._targets.owners))  # This step has just checked them.
        return self._loaded

    def _list_targets(self) -> None:
        """Every weight and state array, whether or not the next step uses it."""
        self._state_names = [(name, at) for name, arrays in self.state.arrays.items() for at in arrays]
        state = [self.state.arrays[name][at] for name, at in self._state_names]
        self._targets = self.params.arrays.followed_by(describe(state, str, lambda _: False))
        self._zeroing, self._scanned = None, b""

    def _describe(self, grads: Sequence[Array], written: Sequence[bool]) -> Descriptors:
        return describe(grads, self._label, written.__getitem__, self.params.arrays.owners[:1], len(grads))

    def _check(self, grads: Descriptors, written: list[bool], may_share: bool = False) -> None:
        leads = self.params.arrays.layouts
        sparse.check_rows(self.state.rule, grads, leads, written, self._label)
        for at, (layout, lead) in enumerate(zip(grads.layouts, leads, strict=True)):
            if lead and at in grads.selections and self._members[at].switches.state_dtype == "int8":
                sparse.check_blocks(lead, self._label(at))
            if layout and lead and at not in grads.selections:
                check_array(layout, self._backend.device, written[at], self._label, at)
                check_match(layout, lead, self._label, at)
        arrays = grads.followed_by(self._targets)
        exclusive = [each and not may_share for each in written] + [True] * len(self._targets.layouts)
        check_disjoint(arrays, reaches(arrays.layouts), exclusive, self._label)

    def _recheck_host_arrays(self) -> None:
        """NumPy lets an array be locked, resized or reshaped in place after it was handed over."""
        for tuning in self._tunings:  # A number in an array may have changed too, and here it is cheap to read.
            check_rate(tuning.lr, HOST, self.state.rule.check_lr)
        check_scale(self.state.grad_scale, HOST)
        if not self.state.exposed:
            return
        if (scanned := scan.scan(tuple(self._targets.owners))) and scanned == self._scanned:
            return
        owners, layouts, addresses, _ = self._targets
        moved = self._backend.by_address and addresses != (
            unpacked(scanned, len(owners)) if scanned else [*map(address_of, owners)]
        )
        for at, (array, layout) in enumerate(zip(owners, layouts, strict=True), len(self.params.keys)):
            if layout and not (array.flags.writeable and array.shape == layout[0] and array.dtype == layout[2]):
                raise ValueError(
                    f"{self._label(at)}: expected it to stay a writable {layout[2]} array of shape {layout[0]}, found "
                    f"a {'writable' if array.flags.writeable else 'read-only'} {array.dtype} one of shape {array.shape}"
                )
            if layout and self._backend.by_address:
                moved |= array.strides != layout[1]
        if moved:
            arrays = describe(self.params.arrays.owners, str, lambda _: False)
            for at, layout in enumerate(filter(None, arrays.layouts), len(self.params.keys)):
                check_array(layout, HOST, True, self._label, at)
            self.restart(replace(self.params, arrays=arrays))
        self._scanned = scanned

    def _label(self, at: int) -> str:
        """Positions run through the gradients, then the targets."""
        keys = self.params.keys
        if at < 2 * len(keys):
            return f"{'gradient of ' if at < len(keys) else ''}parameter {keys[at % len(keys)]!r}"
        name, position = self._state_names[at - 2 * len(keys)]
        return f"{name} of parameter {keys[position]!r}"


def _absent(count: int) -> Descriptors:
    return Descriptors([None] * count, [None] * count, [ABSENT] * count)
