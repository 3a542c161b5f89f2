"""What an engine derives from its parameters and their switches, and keeps while those stay."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from ..arrays.descriptors import ABSENT, Descriptors
from ..arrays.layouts import Layout
from ..arrays.tracking import Tracker, differing, tracker_for
from ..backends.base import Backend, Bookkeeping, Program
from ..options import Switches
from ..plan import Plan, RowsLayout, make_plan
from ..plan.checks import Occupied, Spans, spans_of
from ..plan.operands import operands_of
from .checks import Targets
from .parameters import Parameters
from .state import StateStore


class PlanCache:
    """All that holds for one plan. Each part is made at its first use, and a change drops the whole."""

    def __init__(self, params: Parameters, state: StateStore) -> None:
        self._params, self._state = params, state
        self.programs: Programs | None = None
        #: The program to run without checks and its gradients, or None if the bound gradients must be checked again.
        self.ready: tuple[Program, Descriptors] | None = None
        self.occupied: Occupied | None = None  #: the memory of the targets and the bound gradients

    @cached_property
    def zeroed(self) -> list[bool]:
        """For each gradient, whether the step zeroes it."""
        return [group.switches.zero_grad for group in self._params.groups for _ in group.keys]

    @cached_property
    def zeroed_if_any(self) -> list[bool] | None:
        return self.zeroed if any(self.zeroed) else None

    @cached_property
    def measured(self) -> bool:
        """Whether a step needs the gradients' norm."""
        return any(group.switches.measured for group in self._params.groups if group.keys)

    @cached_property
    def tracker(self) -> Tracker:
        return tracker_for(len(self._params.keys), self._state.backend.device)

    @cached_property
    def targets(self) -> Targets:
        return Targets(self._params, self._state)

    @cached_property
    def zeroing(self) -> tuple[Tracker, Programs, set[int]]:
        """What `Engine.zero` needs. The set has the positions that have had `Rows`, whose values it plans as dense."""
        rule, count, backend = self._params.rule, len(self._params.keys), self._state.backend
        nothing = absent(count * operands_of(rule).average)
        plan = make_plan(rule, [None] * count, nothing.layouts, [Switches(zero_grad=True)])
        return tracker_for(count, backend.device), Programs(backend, plan, nothing, Bookkeeping()), set()


def absent(count: int) -> Descriptors:
    return Descriptors([None] * count, [None] * count, [ABSENT] * count)


class Loaded(NamedTuple):
    plan: Plan
    program: Program
    spans: Spans  #: of its dense gradients


class Programs:
    """The current loaded plan, and the one before it, for gradients that alternate between two layouts."""

    def __init__(self, backend: Backend, plan: Plan, targets: Descriptors, bookkeeping: Bookkeeping) -> None:
        self._backend, self._targets, self._bookkeeping = backend, targets, bookkeeping
        self.current = self._load(plan, dense_spans(plan.grads))
        self._earlier: Loaded | None = None
        #: The addresses at which the current plan's gradients were last found clear of overlap.
        self.cleared: bytes | None = None

    def misfits(self, layouts: Sequence[Layout | RowsLayout | None]) -> list[int]:
        """The positions of the gradients that the current plan has with another layout, or not at all."""
        return differing(layouts, self.current.plan.grads)

    def use_earlier_plan(self, layouts: Sequence[Layout | RowsLayout | None]) -> bool:
        """Make the earlier plan the current one, if these layouts fit it."""
        if self._earlier is None or differing(layouts, self._earlier.plan.grads):
            return False
        self.current, self._earlier, self.cleared = self._earlier, self.current, None
        return True

    def move(self, layouts: Mapping[int, Layout | RowsLayout]) -> None:
        """Give some parameters' gradients other layouts, which have been checked."""
        plan, _, spans = self.current
        spans = spans.copy()
        spans[:, list(layouts)] = dense_spans(list(layouts.values()))
        self.current, self._earlier, self.cleared = self._load(plan.moved(layouts), spans), self.current, None

    def rebind(self, weights: Descriptors) -> None:
        """Go on with weights that have the layouts that they had, and may lie elsewhere."""
        self._targets = weights.followed_by(self._targets.after(len(weights.layouts)))
        self._earlier = self.cleared = None
        self.current.program.rebind(self._targets)

    def _load(self, plan: Plan, spans: Spans) -> Loaded:
        return Loaded(plan, self._backend.load(plan, self._targets, self._bookkeeping), spans)


def dense_spans(layouts: Sequence[Layout | RowsLayout | None], sparse: Container[int] = ()) -> Spans:
    """The byte ranges of the gradients that are neither planned as rows, nor at a `sparse` position."""
    return spans_of([None if isinstance(x, RowsLayout) or at in sparse else x for at, x in enumerate(layouts)])
