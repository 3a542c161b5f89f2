"""Keeps an optimizer's program, and does work per array only when something has changed."""

from __future__ import annotations

from collections.abc import Sequence

from .arrays import ABSENT, HOST, Array, Descriptors, Label, Layout, describe
from .backends.base import Backend, Program
from .checks import check_array, check_match, check_rate
from .overlap import Fence, check_disjoint, reaches
from .parameters import Parameters
from .plan import Member, make_plan
from .rule import STATE
from .state import StateStore


class Engine:
    """Steps one fixed set of parameters. Adding a group makes another engine over the same state."""

    def __init__(self, params: Parameters, state: StateStore, bound: Sequence[Array] | None) -> None:
        self.params, self.state, self.bound = params, state, None if bound is None else list(bound)
        self._backend: Backend = state.backend
        self._tunings = tuple(group.tuning for group in params.groups)
        self._zeroing: Program | None = None
        self._forget_plan()
        self._list_targets()
        grads = self._describe([None] * len(params.keys) if bound is None else bound, self._written)
        self._check(grads, self._written)

    def step(self, given: Sequence[Array] | None) -> None:
        """Step with a gradient or None for each parameter, or else with the bound ones."""
        if self.params.edited:
            self.refresh()
        with self._backend.active():
            if self._backend.device == HOST:
                self._recheck_host_arrays()
            grads = self._describe_bound() if given is None else self._describe(given, self._written)
            if self._program is None or grads.addresses is not self._cleared:
                self._admit(grads)
            assert self._program is not None
            self._program.run(grads, self._tunings)

    def zero(self, given: Sequence[Array] | None) -> None:
        """Zero gradients, as a step that has no other operand."""
        with self._backend.active():
            if given is None and self._zeroing is not None and self._backend.device != HOST:
                self._zeroing.run(self._describe_bound(), self._tunings)
                return
            count = len(self.params.keys)
            grads = self._describe(given or self.bound or [], [True] * count)
            self._check(grads, [True] * count, may_share=True)
            nothing = _absent(count * (STATE - 1 + len(self.params.rule.states)))
            plan = make_plan(self.params.rule, grads.layouts + nothing.layouts, [Member(0, 1.0, True)] * count)
            program = self._backend.load(plan, nothing, None)
            program.run(grads, self._tunings)
            if given is None:
                self._zeroing = program

    def refresh(self) -> None:
        """Check and take up the edits to `param_groups`. A refused edit stays until it is mended."""
        params = self.params
        for number in sorted(params.edited):
            try:
                if params.groups[number].refresh(params.device):
                    self._forget_plan()
            except (TypeError, ValueError) as error:
                raise type(error)(f"param_groups[{number}]: {error}") from None
        self._tunings = tuple([group.tuning for group in params.groups])
        params.edited.clear()

    def _forget_plan(self) -> None:
        self._members = [member for group in self.params.groups for member in group.members]
        self._written = [member.zero_grad for member in self._members]
        self._program: Program | None = None
        #: What the program was made for: the layout of each parameter's latest gradient, or None.
        self._planned: list[Layout | None] = [None] * len(self._members)
        #: The addresses of the last gradients, which need no second check.
        self._cleared: list[int] = []
        self._bound: Descriptors | None = None

    def _admit(self, grads: Descriptors) -> None:
        """Check gradients, as cheaply as their likeness to earlier ones allows."""
        pairs = zip(grads.layouts, self._planned, strict=True)
        if self._program is None or (grads.layouts != self._planned and any(new and new != old for new, old in pairs)):
            self._check(grads, self._written)
            self._replan([new or old for new, old in zip(grads.layouts, self._planned, strict=True)])
        elif grads.addresses != self._cleared and not self._fence.clears(grads.addresses):
            self._check(grads, self._written)
        self._cleared = grads.addresses

    def _replan(self, planned: list[Layout | None]) -> None:
        params, self._program = self.params, None
        stepped = {
            at: (layout, self._tunings[member.group].settings)
            for at, (layout, member, grad) in enumerate(zip(params.arrays.layouts, self._members, planned, strict=True))
            if grad and layout
        }
        try:
            targets = params.arrays.followed_by(_absent(len(planned))).followed_by(self.state.provide(stepped))
        finally:
            self._list_targets()
        plan = make_plan(params.rule, planned + targets.layouts, self._members)
        self._planned, self._fence = planned, Fence(self._targets, planned, any(self._written))
        self._program = self._backend.load(plan, targets, self.state.counts)

    def _list_targets(self) -> None:
        """Every weight and state array, whether or not the next step uses it."""
        self._state_names = [(name, at) for name, arrays in self.state.arrays.items() for at in arrays]
        state = [self.state.arrays[name][at] for name, at in self._state_names]
        self._targets = self.params.arrays.followed_by(describe(state, str, lambda _: False))

    def _describe(self, grads: Sequence[Array], written: Sequence[bool]) -> Descriptors:
        return describe(grads, self._label, written.__getitem__, beside=self.params.arrays.owners[:1])

    def _describe_bound(self) -> Descriptors:
        assert self.bound is not None
        if self._bound is None or self._backend.device == HOST:
            self._bound = self._describe(self.bound, self._written)
        return self._bound

    def _check(self, grads: Descriptors, written: list[bool], may_share: bool = False) -> None:
        label: Label = self._label
        for at, (layout, lead) in enumerate(zip(grads.layouts, self.params.arrays.layouts, strict=True)):
            if layout and lead:
                check_array(layout, self._backend.device, written[at], label, at)
                check_match(layout, lead, False, label, at)
        arrays = grads.followed_by(self._targets)
        exclusive = [each and not may_share for each in written] + [True] * len(self._targets.layouts)
        check_disjoint(arrays, reaches(arrays.layouts), exclusive, label)

    def _recheck_host_arrays(self) -> None:
        """NumPy lets an array be locked, resized or reshaped in place after it was handed over."""
        for tuning in self._tunings:  # A rate in an array may have changed too, and here it is cheap to read.
            check_rate(tuning.lr, HOST)
        for at, (array, layout, _) in enumerate(zip(*self._targets, strict=True), len(self.params.keys)):
            if layout and not (array.flags.writeable and array.shape == layout[0] and array.dtype == layout[2]):
                raise ValueError(
                    f"{self._label(at)}: expected it to stay a writable {layout[2]} array of shape {layout[0]}, found "
                    f"a {'writable' if array.flags.writeable else 'read-only'} {array.dtype} one of shape {array.shape}"
                )

    def _label(self, at: int) -> str:
        """Positions run through the gradients, then the targets."""
        keys = self.params.keys
        if at < 2 * len(keys):
            return f"{'gradient of ' if at < len(keys) else ''}parameter {keys[at % len(keys)]!r}"
        name, position = self._state_names[at - 2 * len(keys)]
        return f"{name} of parameter {keys[position]!r}"


def _absent(count: int) -> Descriptors:
    return Descriptors([None] * count, [None] * count, [ABSENT] * count)
