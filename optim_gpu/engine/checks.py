"""Checks the arrays of a step: each gradient against its parameter, and all memory for overlap."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial

from ..arrays import scan
from ..arrays.descriptors import Array, Descriptors, Label, describe, packed
from ..arrays.layouts import Layout
from ..arrays.tracking import Tracker
from ..formats import state_format
from ..plan import sparse
from ..plan.checks import OverlapIndex, Spans, check_array, check_disjoint, check_match, reaches, spans_of
from .entry import kept_layouts
from .parameters import Parameters
from .per_parameter import LABELS
from .state import StateStore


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


class Targets:
    """Every weight and state array, whether or not the next step uses it, and the arrays among the options."""

    def __init__(self, params: Parameters, state: StateStore) -> None:
        self._params, self._count = params, len(params.keys)
        names, entries, view = state.memory.names, state.entries, state.memory.view
        self._kept = [(name, at) for at, entry in enumerate(entries) for name in entry.state if name in names]
        #: These are only read.
        self._options = {id(array): (array, place) for place, array in params.option_arrays().items()}
        others = [view(name, entries[at].state[name]) for name, at in self._kept]
        others += [array for array, _ in self._options.values()]
        self._others = describe(others, str, lambda _: False)
        self._scanned: object = None  #: what a scan gave when they were last found sound
        self.rebind(params.arrays)

    def rebind(self, weights: Descriptors) -> None:
        """Go on with weights that have the layouts that they had, and may lie elsewhere."""
        arrays = weights.followed_by(self._others)
        self.arrays = arrays._replace(owners=tuple(arrays.owners))
        vars(self).pop("_index", None)

    @cached_property
    def _spans(self) -> Spans:
        return spans_of(self.arrays.layouts)

    @cached_property
    def _index(self) -> OverlapIndex:
        return OverlapIndex(self._spans, self.arrays.addresses)

    def check_apart(self, grads: Descriptors, spans: Spans, written: Sequence[bool] | None, label: Label) -> None:
        """Raise if one of them, or a gradient that is `written`, shares memory. `spans` are the dense gradients'."""
        if not (self._index.disjoint and self._index.clears(grads, spans, written is not None)):
            self.check_exactly(grads, written, label)
            self._index.disjoint = True

    def check_exactly(self, grads: Descriptors, written: Sequence[bool] | None, label: Label) -> None:
        arrays, count = grads.followed_by(self.arrays), len(grads.layouts)
        exclusive = [*(written or [False] * count), *[True] * (len(self.arrays.layouts) - len(self._options))]
        exclusive += [False] * len(self._options)
        check_disjoint(
            arrays, reaches(arrays.layouts), exclusive, lambda at: label(at) if at < count else self.label(at - count)
        )

    def note_sound(self) -> None:
        """Record the host arrays' addresses and layouts, which have just been checked."""
        self._scanned = self._scan()

    def have_moved(self, by_address: bool) -> bool:
        """Whether a host array lies elsewhere now. Raises if one was locked, resized or reshaped in place."""
        if (scanned := self._scan()) and scanned == self._scanned:
            return False
        owners, layouts, addresses, _ = self.arrays
        for at, (array, layout) in enumerate(zip(owners, self._expected(), strict=True)):
            if layout and not (array.flags.writeable and array.shape == layout.shape and array.dtype == layout.dtype):
                expected = f"a writable {layout.dtype} array of shape {layout.shape}"
                access = "writable" if array.flags.writeable else "read-only"
                found = f"a {access} {array.dtype} one of shape {array.shape}"
                raise ValueError(f"{self.label(at)}: expected it to stay {expected}, found {found}")
        now = describe(owners, str, lambda _: False) if by_address else self.arrays
        if now.layouts != layouts or packed(now.addresses) != packed(addresses):
            return True
        self._scanned = scanned
        return False

    def _expected(self) -> Iterator[Layout | None]:
        """The layouts as given or made. State may have been edited before it was described here."""
        params, weights = self._params, self.arrays.layouts[: self._count]
        yield from weights
        yield from (kept_layouts(params.group_at(at).settings, weights[at])[name] for name, at in self._kept)
        yield from [None] * len(self._options)  # A new plan checks them.

    def _scan(self) -> object:
        return scan.compiled and scan.compiled.scan(tuple(self.arrays.owners))

    def label(self, at: int) -> str:
        if at < self._count:
            return self._params.label(at)
        places = [*self._kept, *((LABELS[operand], n) for _, (operand, n) in self._options.values())]
        name, position = places[at - self._count]
        return f"{name} of {self._params.label(position)}"
