"""Every weight and state array, whether or not the next step uses it, and the checks on their memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property

from ..arrays import scan
from ..arrays.descriptors import Descriptors, Label, Layout, describe, packed
from ..plan.checks import OverlapIndex, Spans, check_disjoint, reaches, spans_of
from .by_key import LABELS
from .parameters import Parameters
from .state import StateStore
from .storage import kept_layouts


class Targets:
    def __init__(self, params: Parameters, state: StateStore) -> None:
        self._params, self._count = params, len(params.keys)
        self._kept = [(name, list(arrays)) for name, arrays in state.arrays.items()]
        #: The arrays among the options, which are only read.
        self._options = {id(array): (array, place) for place, array in params.spread().items()}
        others = [
            *(x for arrays in state.arrays.values() for x in arrays.values()),
            *(x for x, _ in self._options.values()),
        ]
        self._others = describe(others, str, lambda _: False)
        self._scanned: object = None  #: when they were last found sound
        self.rebind(params.arrays)

    def rebind(self, weights: Descriptors) -> None:
        """The weights have the layouts that they had, and may lie elsewhere."""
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
        """NumPy lets an array be locked, resized or reshaped in place. This raises unless that has only moved it."""
        if (scanned := self._scan()) and scanned == self._scanned:
            return False
        owners, layouts, addresses, _ = self.arrays
        for at, (array, layout) in enumerate(zip(owners, self._expected(), strict=True)):
            if layout and not (array.flags.writeable and array.shape == layout[0] and array.dtype == layout[2]):
                raise ValueError(
                    f"{self.label(at)}: expected it to stay a writable {layout[2]} array of shape {layout[0]}, found "
                    f"a {'writable' if array.flags.writeable else 'read-only'} {array.dtype} one of shape {array.shape}"
                )
        now = describe(owners, str, lambda _: False) if by_address else self.arrays
        if now.layouts != layouts or packed(now.addresses) != packed(addresses):
            return True
        self._scanned = scanned
        return False

    def _expected(self) -> Iterator[Layout | None]:
        """As they were handed over or made. State may have been edited before it was described here."""
        params, weights = self._params, self.arrays.layouts[: self._count]
        yield from weights
        for name, positions in self._kept:
            yield from (kept_layouts(params.group_at(at).settings, weights[at])[name] for at in positions)
        yield from [None] * len(self._options)  # A new plan checks them.

    def _scan(self) -> object:
        return scan.compiled and scan.compiled.scan(tuple(self.arrays.owners))

    def label(self, at: int) -> str:
        if at < self._count:
            return f"parameter {self._params.keys[at]!r}"
        places = [(name, position) for name, positions in self._kept for position in positions]
        name, position = [*places, *((LABELS[row], n) for _, (row, n) in self._options.values())][at - self._count]
        return f"{name} of parameter {self._params.keys[position]!r}"
