"""Describes an optimizer's gradients, and checks each against its parameter. `Targets` checks them for overlap."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial

from ..arrays.descriptors import Array, Descriptors, describe
from ..arrays.tracking import Tracker
from ..formats import state_format
from ..plan import sparse
from ..plan.checks import check_array, check_match
from .parameters import Parameters


class Gradients:
    """Describes and checks gradients. `written` says which a step zeroes, and `first` where in the list they begin."""

    def __init__(self, params: Parameters) -> None:
        self._params = params

    def label(self, at: int, first: int = 0) -> str:
        return f"gradient of parameter {self._params.keys[first + at]!r}"

    def describe(self, grads: Sequence[Array], written: Sequence[bool], first: int = 0) -> Descriptors:
        label, beside = partial(self.label, first=first), self._params.arrays.owners[:1]
        return describe(grads, label, written.__getitem__, beside, len(grads))

    def track(self, tracker: Tracker, grads: Sequence[Array], written: Sequence[bool]) -> Descriptors:
        """Describe gradients, quickly where they have the layouts of the last ones."""

        def closely(arrays: list[Array], positions: list[int]) -> Descriptors:
            label, beside = lambda n: self.label(positions[n]), self._params.arrays.owners[:1]
            return describe(arrays, label, lambda n: written[positions[n]], beside, len(arrays))

        return tracker.describe(grads, closely)

    def check(self, grads: Descriptors, positions: Iterable[int], written: Sequence[bool], first: int = 0) -> None:
        """Check those at some positions, and all `Rows` and `Masked`."""
        params, label = self._params, partial(self.label, first=first)
        leads, device = params.arrays.layouts[first:] if first else params.arrays.layouts, params.device
        sparse.check_rows(params.rule, grads, leads, written, label)
        for at in positions:
            if not ((layout := grads.layouts[at]) and (lead := leads[at])):
                continue
            if at in grads.selections:
                if state_format(params.group_at(first + at).switches.state_dtype).scaled:
                    sparse.check_scaled(lead, grads.selections[at], label(at))
            elif layout != lead:  # The weights have passed these checks.
                check_array(layout, device, written[at], label, at)
                check_match(layout, lead, label, at)
