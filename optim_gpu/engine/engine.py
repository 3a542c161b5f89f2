"""Keeps an optimizer's program, and does work per array only when something has changed."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ..arrays.changes import Change, Tracker, tracker_of
from ..arrays.descriptors import ABSENT, HOST, Array, Descriptors, Layout, describe
from ..backends.base import Bookkeeping, Program
from ..errors import CaptureError
from ..formats.table import state_format
from ..options.checks import check_rate, check_scale
from ..options.table import Switches
from ..plan import sparse
from ..plan.checks import check_array, check_match
from ..plan.operands import operands_of
from ..plan.overlap import OverlapIndex, check_disjoint, reaches
from ..plan.planner import RowsLayout, make_plan
from ..plan.settings import StepValues
from ..rule import AVERAGE
from ..scaler import LossScaler
from .groups import Group
from .parameters import Grads, Parameters
from .state import StateStore


class _Loaded(NamedTuple):
    """A program, and what tells whether the next gradients fit it."""

    program: Program
    grads: Tracker  #: its `layouts` are those of each parameter's latest gradient
    overlap: OverlapIndex


class Engine:
    """Steps one fixed set of parameters. Adding a group makes another engine over the same state."""

    _checked_targets: Tracker | None  #: the weights and state on the host, once a step has found them sound

    def __init__(self, params: Parameters, state: StateStore, bound: Sequence[Array] | None) -> None:
        self.state, self.bound = state, None if bound is None else list(bound)
        self.rule, self.backend = state.rule, state.backend
        self._zeroing: _Loaded | None = None
        #: What a graph replays. No other gradients may pass through its tables.
        self._captured: Program | None = None
        self.restart(params)
        with self.backend.active():
            grads = self._describe([None] * len(params.keys) if bound is None else bound, self.written)
        self._check(grads, self.written)

    def restart(self, params: Parameters) -> None:
        """Go on with these options for the same arrays, and with whatever state there is now."""
        self.params = params
        self._take_values()
        self._forget_plan()
        self._list_targets()

    @property
    def grad_scale(self) -> float | Array | LossScaler | None:
        """As a constructor takes it."""
        return (self.state.scaler or self.state.grad_scale) if self.params.common.switches.scaled else None

    @property
    def skip_nonfinite(self) -> bool:
        return self.params.common.switches.skip_nonfinite

    def in_order(self, grads: Grads | None) -> Sequence[Array] | None:
        """A caller's gradients as `step` takes them."""
        if grads is None and self.bound is None:
            raise TypeError("grads: expected gradients, since the optimizer was made without grads=; found None")
        return None if grads is None else self.params.in_order(grads)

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
        backend = self.backend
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
        with self.state.lock, self.backend.active():
            grads = self._describe(given or self.bound or [], [True] * count)
            known = self._zeroing
            change = known.grads.change(grads) if known else Change.LAYOUT
            known = known if change <= Change.ADDRESSES else None
            if known is None or grads.selections or (change and not known.overlap.clears(grads)):
                self._check(grads, [True] * count, may_share=True)
            if known is None:
                nothing = _absent(count * operands_of(self.rule).average)
                plan = make_plan(self.rule, grads.layouts, nothing.layouts, [Switches(zero_grad=True)])
                overlap = OverlapIndex(self._targets, grads.layouts, written=False)
                program = self.backend.load(plan, nothing, Bookkeeping())
                known = self._zeroing = _Loaded(program, Tracker(grads), overlap)
            known.grads.accept(grads, grads.layouts)
            known.program.run(grads._replace(selections={}), self._values)

    def checked(self, given: Sequence[Array] | None, written: list[bool]) -> Descriptors:
        """Describe and check gradients, or else the bound ones, as a step would."""
        if self.backend.device == HOST:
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
            self._take_values()
            params.edits.clear()
        if scheduled and self._scheduled:
            follow = partial(Group.follow_schedules, step=self.state.calls, known={})
            for group in self._scheduled:
                self._update(group, follow)
            self._take_values()

    def _update(self, group: Group, refresh: Callable[[Group], Change]) -> None:
        with group.named_in_errors():
            if refresh(group) is Change.LAYOUT:
                self._forget_plan()

    def _take_values(self) -> None:
        self._values = tuple([StepValues(*group.values[:2], self.state.grad_scale) for group in self.params.groups])
        self._scheduled = [group for group in self.params.groups if group.schedules]

    def _forget_plan(self) -> None:
        groups = self.params.groups
        self._group_of = [number for number, group in enumerate(groups) for _ in group.keys]
        self.written = [group.switches.zero_grad for group in groups for _ in group.keys]  #: whether each gradient is
        self.measured = any(group.switches.measured for group in groups if group.keys)
        self._loaded: _Loaded | None = None
        #: The program, while its tables hold the bound gradients and those need no further care.
        self._ready: Program | None = None

    def _step_anew(self, given: Sequence[Array] | Descriptors | None) -> None:
        """Check as much of the gradients as has changed, and step."""
        arrays, loaded, self._ready = given or self.bound or [], self._loaded, None
        known = arrays if isinstance(arrays, Descriptors) else loaded and loaded.grads.recognise(arrays)
        grads = original = known or self._describe(arrays, self.written)
        layouts: Sequence[Layout | RowsLayout | None] = grads.layouts
        if original.selections:
            sparse.check_rows(self.rule, original, self.params.arrays.layouts, self.written, self._label)
            grads = sparse.distinct(original, self.params.arrays.layouts, self.backend.coalesce, self._label)
            layouts = sparse.planned_layouts(grads, loaded.grads.layouts if loaded else None)
        change = loaded.grads.change(original, layouts) if loaded else Change.LAYOUT
        if loaded is None or change is Change.LAYOUT:
            self._check(original, self.written)
            earlier = loaded.grads.layouts if loaded else layouts
            loaded = self._replan(original, [new or old for new, old in zip(layouts, earlier, strict=True)])
        elif change and not loaded.overlap.clears(original):
            self._check(original, self.written)
        loaded.grads.accept(original, layouts)

        if not any(layouts):  # No pass runs, and the loss scale learns nothing.
            if self.measured:
                self.state.clear_outcome()
            return
        self._run(loaded.program, grads)
        sparse.zero_originals(original, self.written)
        bound = self.bound is not None and not self._captured and all(map(operator.is_, arrays, self.bound))
        if bound and self.backend.device != HOST and all(s.unique for s in original.selections.values()):
            self._ready, self._bound = loaded.program, grads

    def _run(self, program: Program, grads: Descriptors) -> None:
        """A step starts an average only at the elements that it reaches, so under `Rows` the rest is copied here."""
        state = self.state
        if not (grads.selections and state.unstarted) or self.backend.capturing():
            return program.run(grads, self._values)
        for at in state.still_unstarted(grads.selections):
            self.backend.copy(state.arrays[AVERAGE.name][at], self.params.arrays.owners[at])
        program.run(grads, self._values)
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

    def _replan(self, grads: Descriptors, layouts: list[Layout | RowsLayout | None]) -> _Loaded:
        params, store, self._loaded = self.params, self.state, None
        stepped = {at: self._values[self._group_of[at]].settings for at, grad in enumerate(layouts) if grad}
        try:
            state = store.provide(params.arrays, stepped, self.skip_nonfinite or store.found_inf is not None)
        finally:
            self._list_targets()
        targets = params.arrays.followed_by(_absent(len(layouts))).followed_by(state)
        switches = [group.switches for group in params.groups]
        factors = {key: factor for group in params.groups for key, factor in group.factors.items()}
        members = self._group_of, params.keys, factors, store.first_indices
        plan = make_plan(self.rule, layouts, targets.layouts, switches, *members, combined=store.combine is not None)
        program = self.backend.load(plan, targets, store.bookkeeping(self.measured, self.skip_nonfinite))
        dense = [None if isinstance(each, RowsLayout) else each for each in layouts]
        overlap = OverlapIndex(self._targets, dense, any(self.written))
        self._loaded = _Loaded(program, tracker_of(grads, self.backend.device, layouts), overlap)
        if self.backend.device == HOST:  # This step has just checked them.
            self._checked_targets = tracker_of(self._targets, HOST)
        return self._loaded

    def _list_targets(self) -> None:
        """Every weight and state array, whether or not the next step uses it."""
        self._state_names = [(name, at) for name, arrays in self.state.arrays.items() for at in arrays]
        state = [self.state.arrays[name][at] for name, at in self._state_names]
        self._targets = self.params.arrays.followed_by(describe(state, str, lambda _: False))
        self._zeroing = None
        self._checked_targets = None

    def _describe(self, grads: Sequence[Array], written: Sequence[bool]) -> Descriptors:
        return describe(grads, self._label, written.__getitem__, self.params.arrays.owners[:1], len(grads))

    def _check(self, grads: Descriptors, written: list[bool], may_share: bool = False) -> None:
        leads = self.params.arrays.layouts
        sparse.check_rows(self.rule, grads, leads, written, self._label)
        for at, (layout, lead) in enumerate(zip(grads.layouts, leads, strict=True)):
            if lead and at in grads.selections and self._has_scales(at):
                sparse.check_scaled(lead, self._label(at))
            if layout and lead and at not in grads.selections:
                check_array(layout, self.backend.device, written[at], self._label, at)
                check_match(layout, lead, self._label, at)
        arrays = grads.followed_by(self._targets)
        exclusive = [each and not may_share for each in written] + [True] * len(self._targets.layouts)
        check_disjoint(arrays, reaches(arrays.layouts), exclusive, self._label)

    def _has_scales(self, at: int) -> bool:
        return state_format(self.params.groups[self._group_of[at]].switches.state_dtype).scaled

    def _recheck_host_arrays(self) -> None:
        """NumPy lets an array be locked, resized or reshaped in place after it was handed over."""
        for values in self._values:  # A number in an array may have changed too, and here it is cheap to read.
            check_rate(values.lr, HOST, self.rule.check_lr)
        check_scale(self.state.grad_scale, HOST)
        if not self.state.exposed:
            return
        (owners, layouts, _, _), known = self._targets, self._checked_targets
        if known and known.finds_unchanged(owners):
            return
        for at, (array, layout) in enumerate(zip(owners, layouts, strict=True), len(self.params.keys)):
            if layout and not (array.flags.writeable and array.shape == layout[0] and array.dtype == layout[2]):
                raise ValueError(
                    f"{self._label(at)}: expected it to stay a writable {layout[2]} array of shape {layout[0]}, found "
                    f"a {'writable' if array.flags.writeable else 'read-only'} {array.dtype} one of shape {array.shape}"
                )
        if self.backend.by_address and Tracker(self._targets).change(describe(owners, str, lambda _: False)):
            arrays = describe(self.params.arrays.owners, str, lambda _: False)
            for at, layout in enumerate(filter(None, arrays.layouts), len(self.params.keys)):
                check_array(layout, HOST, True, self._label, at)
            self.restart(replace(self.params, arrays=arrays))
        self._checked_targets = tracker_of(self._targets, HOST)

    def _label(self, at: int) -> str:
        """Positions run through the gradients, then the targets."""
        keys = self.params.keys
        if at < 2 * len(keys):
            return f"{'gradient of ' if at < len(keys) else ''}parameter {keys[at % len(keys)]!r}"
        name, position = self._state_names[at - 2 * len(keys)]
        return f"{name} of parameter {keys[position]!r}"


def _absent(count: int) -> Descriptors:
    return Descriptors([None] * count, [None] * count, [ABSENT] * count)
