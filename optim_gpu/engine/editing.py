"""Edits state between steps, for arrays and tensors alike: `replace`, `reset` and `averaged`.

State stays on its device. Only int8 state whose scales span rows passes through the host, to be encoded anew.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np

from ..arrays.descriptors import Array, copy_beside, describe_one, is_array
from ..arrays.dtypes import PER_SCALE
from ..arrays.layouts import HOST, Layout
from ..backends.base import in_every_part
from ..errors import RowError
from ..formats import decoded, stored_as
from ..plan.checks import check_match
from ..plan.operands import operands_of
from ..plan.pieces import check_matrices
from ..plan.settings import Settings
from ..plan.walk import averaged_axes
from ..rule import REMAINDER, Rule
from ..rule.parts import AVERAGE, Options
from ..signals import Uninterrupted
from .entry import Entry, first_values, kept_layouts, reformatted

_PIECE = 1 << 18  #: the elements that are gathered at a time
_FACTORED = ("row", "column")


def check_replacement(settings: Settings, old: Layout, new: Layout, label: str) -> None:
    """Check that new weights can take over the state of the old ones."""
    check_match(new, old._replace(shape=new.shape), [label].__getitem__, 0)
    check_matrices(settings.rule, settings.switches, new.shape, label)


def checked_rows(rows: Any, old: tuple[int, ...], weights: Array, sources: bool) -> Array:
    """Check a caller's indices or mask for the rows of shape `old`, and return them as int64 beside the weights.

    As `sources` they say where each row of the weights comes from, and may be -1.
    """
    if not old:
        raise ValueError("rows: expected None for a 0-d parameter, which has no rows")
    given = describe_one(rows, "rows")[0] if is_array(rows) else np.array(rows, None if np.size(rows) else np.int64)
    if given.dtype.kind == "b":
        if given.shape != old[:1]:
            raise ValueError(f"rows: expected a mask of shape {old[:1]}, found {given.shape}")
        given = given.nonzero()[0]
    if given.dtype.kind not in "iu":
        raise TypeError(f"rows: expected integers or a mask, found {given.dtype}")
    if sources and (weights.shape[1:] != old[1:] or weights.ndim == 0 or given.shape != weights.shape[:1]):
        found = f"{given.shape} for new weights of shape {weights.shape}"
        raise ValueError(f"rows: expected one for each new row, and rows of shape {old[1:]}; found {found}")
    least = -1 if sources else 0
    ends = (int(given.min()), int(given.max())) if given.size else ()
    for row in ends:
        if not least <= row < old[0]:
            raise RowError(f"rows: expected numbers from {least} to {old[0] - 1}, found {row}")
    if not isinstance(given, np.ndarray) and (isinstance(weights, np.ndarray) or given.device != weights.device):
        given = given.get()
    if type(given) is not type(weights):
        given = copy_beside(weights, given)
    return given.astype(np.int64, copy=False).ravel()


def replaced(
    old: Entry, settings: Settings, weights: Any, rows: Array | None, fresh_rows: Array | None
) -> tuple[Entry, Array | None]:
    """Return an entry for other weights, whose row i has the state of the old row `rows[i]`. No old array is written.

    The second result is what becomes of `fresh_rows`, the mask of the rows that no step has moved yet.
    """
    new = Entry(old.memory, weights, dict(old.state))
    editor, before = _RowEditor(new, settings), old.layout
    layouts, extents = kept_layouts(settings, editor.layout), editor.extents
    restarts = rows is None and editor.layout.shape != before.shape
    was_factored = any(extents[name] in _FACTORED for name in old.names)
    for name in (name for name, extent in extents.items() if extent in ("element", *_FACTORED)):
        if name not in layouts:  # as the remainder beside wider weights
            new.state.pop(name, None)
        elif name not in old.state:
            if was_factored and extents[name] in _FACTORED:  # The parameter has another number of axes now.
                editor.make(name, layouts, None, None)
        elif restarts or (name == REMAINDER and editor.layout.dtype != before.dtype):
            editor.make(name, layouts, None, None)
        elif rows is not None or describe_one(old.array(name), name)[1] != layouts[name]:
            editor.make(name, layouts, old, rows if editor.has_rows(name) else None)
    if rows is None:
        return new, None if restarts else fresh_rows
    return new, rows < 0 if fresh_rows is None or not len(fresh_rows) else (rows < 0) | fresh_rows[rows]


def restart_rows(entry: Entry, settings: Settings, rows: Any, fresh_rows: Array | None) -> Array:
    """Give the state of a caller's rows its first values, in place. Return the mask `fresh_rows` with those rows."""
    editor, weights = _RowEditor(entry, settings), entry.array("")
    rows = checked_rows(rows, weights.shape, weights, sources=False)
    for name in filter(editor.has_rows, entry.names):
        editor.restart(name, rows)
    mask = copy_beside(weights, np.zeros(len(weights), bool)) if fresh_rows is None else fresh_rows.copy()
    mask[rows] = True
    return mask


class _RowEditor:
    """Writes rows of one entry's state. Each name stands for an array together with its scales."""

    def __init__(self, entry: Entry, settings: Settings) -> None:
        self._entry, self._settings, self._backend = entry, settings, entry.memory.backend
        self.layout = entry.layout
        self.extents = {name: operand.extent for name, operand in operands_of(settings.rule).kept.items()}
        self._row_size = math.prod(self.layout.shape[1:])

    def has_rows(self, name: str) -> bool:
        """Whether a state's first axis is the parameter's. A matrix's column state belongs to all of its rows."""
        if self.extents[name] in _FACTORED:
            return 0 not in averaged_axes(self._settings.rule, self.extents[name], len(self.layout.shape))
        return self.extents[name] == "element"

    def make(self, name: str, layouts: Mapping[str, Layout], old: Entry | None, rows: Array | None) -> None:
        """Give the entry new arrays: with first values, or with the `old` entry's values, or with some of its rows."""
        entry, names = self._entry, self._with_scales(name)
        for each in names:
            (entry.state[each],) = entry.memory.allocate(each, [(entry.weights, layouts[each])], 0)
        if old is None or (rows is not None and not len(old.state[name])):
            for each in names:
                entry.start(each, self._settings)
        elif rows is None:
            for each in names:
                entry.memory.copy(entry.state[each], old.state[each])
        elif self._rows_share_scales(name):
            values, sources = self._decoded(old, name), self._backend.download(rows)
            values = values[sources]
            values[sources < 0] = self._first_value(name)
            for each, array in zip(names, reformatted(values, None, layouts[name].dtype), strict=True):
                self._backend.upload(entry.array(each), array)
        else:
            for each in names:
                self._gather(each, self._by_rows(entry, each), self._by_rows(old, each), rows)

    def restart(self, name: str, rows: Array) -> None:
        if self._rows_share_scales(name):
            return self._restart_on_host(name, self._backend.download(rows))
        for each in self._with_scales(name):
            self._by_rows(self._entry, each)[rows] = self._start(each, rows)

    def _gather(self, name: str, new: Array, old: Array, rows: Array) -> None:
        xp = np if self._backend.device == HOST else sys.modules["cupy"]
        count = max(_PIECE // max(math.prod(new.shape[1:]), 1), 1)
        for part in (slice(first, first + count) for first in range(0, len(rows), count)):
            new[part] = old[rows[part]]
            is_new = (rows[part] < 0).reshape(-1, *[1] * (new.ndim - 1))
            xp.copyto(new[part], xp.asarray(self._start(name, part), new.dtype), where=is_new)

    def _restart_on_host(self, name: str, rows: Array) -> None:
        """Encode anew only the scales that these rows have a share in."""
        live = [self._entry.array(each) for each in self._with_scales(name)]
        codes, scales = map(self._backend.download, live)
        values, reached = self._decoded(self._entry, name), np.zeros(codes.shape, bool)
        values[rows], reached[rows] = self._first_value(name), True
        new_codes, new_scales = reformatted(values, None, codes.dtype)
        touched = np.zeros(len(scales), bool)
        touched[np.flatnonzero(reached) // PER_SCALE] = True
        each = np.repeat(touched, PER_SCALE)[: codes.size].reshape(codes.shape)
        self._backend.upload(live[0], np.where(each, new_codes, codes))
        self._backend.upload(live[1], np.where(touched, new_scales, scales))

    def _start(self, name: str, rows: Any) -> Any:
        """What some rows of an array start as."""
        if name in self._settings.rule.copies:
            return self._backend.aligned(self._entry.array(""))[rows]
        return in_every_part(first_values(self._settings)[name], self._entry.array(name).dtype)

    def _first_value(self, name: str) -> float:
        return next(x for x in self._settings.rule.states if x.name == name).first_value(self._settings.options)

    def _decoded(self, entry: Entry, name: str) -> Array:
        return decoded(stored_as("int8"), *(self._backend.download(entry.array(x)) for x in self._with_scales(name)))

    def _with_scales(self, name: str) -> list[str]:
        scales = None if name == REMAINDER else self._entry.companion_of(name)
        return [name, scales] if scales else [name]

    def _rows_share_scales(self, name: str) -> bool:
        return len(self._with_scales(name)) > 1 and self._row_size % PER_SCALE != 0

    def _by_rows(self, entry: Entry, name: str) -> Array:
        array = entry.array(name)
        return (
            array.reshape(len(entry.array("")), self._row_size // PER_SCALE) if self.extents[name] == "scale" else array
        )


def magnitude(values: Array) -> float:
    """Σ|x|, in which a complex number counts as two real ones."""
    parts = (values.real, values.imag) if values.dtype.kind == "c" else (values,)
    return sum(float(abs(part).sum(dtype=np.float64)) for part in parts)


@contextmanager
def keeping_proportions(
    rule: Rule, total: Callable[[str], float], scale: Callable[[str, float], None]
) -> Iterator[None]:
    """A block that drops state. Each global number that is `proportional_to` some state shrinks with that state.

    `total` gives the Σ|x| of a state over all parameters, and `scale` multiplies a global number.
    """
    summed = {each.name: each.proportional_to for each in rule.global_states if each.proportional_to}
    before = {name: total(state) for name, state in summed.items()}
    yield
    for name, state in summed.items():
        if before[name]:
            scale(name, total(state) / before[name])


def check_has_average(rules: Iterable[Rule], groups: Iterable[Mapping[str, Any]]) -> None:
    if not any(rule.average for rule in rules) and all(group.get("ema_decay") is None for group in groups):
        raise ValueError("averaged: expected an optimizer that keeps an average, found one without ema_decay")


def keep_average(entry: Entry, options: Options) -> None:
    """Put the rule's own average into the weights, and drop the remainder that belonged to the old ones."""
    assert entry.memory.rule.average
    entry.memory.copy(entry.weights, entry.memory.rule.average(options, entry.weights, entry.state))
    if REMAINDER in entry.state:
        entry.memory.fill(entry.state[REMAINDER], 0)


@contextmanager
def averaged(
    chosen: Sequence[tuple[Entry, Options]], swapping: Callable[[], AbstractContextManager[object]]
) -> Iterator[None]:
    """A block in which these weights hold their EMA, or else their rule's average.

    They are written only within `swapping()`, and restored to the bit afterwards.
    """
    entries, copies = [entry for entry, _ in chosen], []
    try:
        with swapping():
            copies = entries[0].memory.copies([entry.weights for entry in entries]) if entries else []
            for (entry, options), copy in zip(chosen, copies, strict=True):
                own = entry.memory.rule.average if options.ema_decay is None else None
                entry.memory.copy(entry.weights, own(options, copy, entry.state) if own else entry.state[AVERAGE.name])
        yield
    finally:
        with swapping(), Uninterrupted():
            for entry, copy in zip(entries, copies, strict=False):
                entry.memory.copy(entry.weights, copy)
