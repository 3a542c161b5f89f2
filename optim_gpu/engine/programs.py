"""A loaded plan, and the repairs that keep it fit for gradients whose layouts change."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from ..arrays.descriptors import Descriptors, Layout
from ..arrays.tracking import differing
from ..backends.base import Backend, Bookkeeping, Program
from ..plan import Plan, RowsLayout
from ..plan.checks import Spans, spans_of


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
        return differing(layouts, self.current.plan.grads)

    def turn_back(self, layouts: Sequence[Layout | RowsLayout | None]) -> bool:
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
        """The weights have the layouts that they had, and may lie elsewhere."""
        self._targets = weights.followed_by(self._targets.after(len(weights.layouts)))
        self._earlier = self.cleared = None
        self.current.program.rebind(self._targets)

    def _load(self, plan: Plan, spans: Spans) -> Loaded:
        return Loaded(plan, self._backend.load(plan, self._targets, self._bookkeeping), spans)


def dense_spans(layouts: Sequence[Layout | RowsLayout | None], sparse: Container[int] = ()) -> Spans:
    """Of the gradients that are neither planned as rows, nor at a `sparse` position."""
    return spans_of([None if isinstance(x, RowsLayout) or at in sparse else x for at, x in enumerate(layouts)])
