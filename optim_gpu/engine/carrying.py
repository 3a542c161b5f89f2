"""Carries one parameter's state over to other rows, or starts some rows afresh. It stays on its device.

Only int8 state whose scales span rows passes through the host, since it has to be encoded anew.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..arrays.descriptors import HOST, PER_SCALE, Array, Layout, copy_beside, describe_one, is_array
from ..backends.base import Backend, in_every_part
from ..errors import RowError
from ..formats import decoded, encoded, stored_as
from ..plan.operands import operands_of
from ..plan.settings import Settings
from ..plan.walk import averaged_axes
from ..rule import REMAINDER, SCALES
from .storage import first_values, kept_layouts

_PIECE = 1 << 18  #: the elements that are gathered at a time


def checked_rows(rows: Any, old: tuple[int, ...], weights: Array, sources: bool) -> Array:
    """As int64 beside the weights. They may be a mask. As `sources` they may be -1, and otherwise have any shape."""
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
    for row in (int(given.min()), int(given.max())) if given.size else ():
        if not -sources <= row < old[0]:
            raise RowError(f"rows: expected numbers from {-sources} to {old[0] - 1}, found {row}")
    if not isinstance(given, np.ndarray) and (isinstance(weights, np.ndarray) or given.device != weights.device):
        given = given.get()
    return (
        (copy_beside(weights, given) if type(given) is not type(weights) else given)
        .astype(np.int64, copy=False)
        .ravel()
    )


class Carrier(NamedTuple):
    """Moves one parameter's state to its new weights. `kept` has that state by name, and is edited in place."""

    backend: Backend
    settings: Settings
    weights: Array
    layout: Layout
    kept: dict[str, Array]

    def carry(self, rows: Array | None, fresh: bool, allocate: Callable[[str, Layout], Array]) -> None:
        """Row i takes the state of the old row `rows[i]`. No old array is written."""
        layouts, kept = kept_layouts(self.settings, self.layout), self.kept
        had_margins = any(map(self._is_margin, kept))
        for name, operand in operands_of(self.settings.rule).kept.items():
            if self._is_margin(name) and name in layouts and name not in kept and had_margins:
                kept[name] = allocate(name, layouts[name])  # The parameter has another number of axes now.
                kept[name].fill(self._start(name, ...))
            elif name not in kept or not (operand.extent == "element" or self._is_margin(name)):
                continue
            elif name not in layouts:  # as the remainder beside wider weights
                del kept[name]
            elif fresh or rows is not None or _layout_of(kept[name]) != layouts[name][:3]:
                made = {each: allocate(each, layouts[each]) for each in self._with_scales(name)}
                self._fill(name, made, rows if self._has_rows(name) else None, fresh)
                kept.update(made)

    def restart(self, rows: Array) -> None:
        """These rows of the state take their first values."""
        for name in operands_of(self.settings.rule).kept:
            if name in self.kept and self._has_rows(name):
                if self._shares_scales(name):
                    self._restart_on_host(name, rows)
                    continue
                for each in self._with_scales(name):
                    self._by_rows(each, self.kept[each], self.weights.shape[0])[rows] = self._start(each, rows)

    def _fill(self, name: str, made: dict[str, Array], rows: Array | None, fresh: bool) -> None:
        height = len(self.kept[name]) if self.kept[name].ndim else 0
        if fresh or (rows is not None and not height):
            for each, array in made.items():
                if each in self.settings.rule.copies:
                    self.backend.copy(array, self.weights)
                else:
                    array.fill(self._start(each, ...))
        elif rows is None:
            for each, array in made.items():
                self.backend.copy(array, self.kept[each])
        elif self._shares_scales(name):
            values, sources = self._decoded(name), self.backend.download(rows)
            values = values[sources]
            values[sources < 0] = self._first_value(name)
            for array, part in zip(made.values(), encoded(stored_as("int8"), values, made[name].dtype), strict=True):
                self.backend.upload(array, part)
        else:
            for each, array in made.items():
                self._gather(
                    each, self._by_rows(each, array, len(rows)), self._by_rows(each, self.kept[each], height), rows
                )

    def _gather(self, name: str, new: Array, old: Array, rows: Array) -> None:
        xp = np if self.backend.device == HOST else sys.modules["cupy"]
        count = max(_PIECE // max(math.prod(new.shape[1:]), 1), 1)
        for part in (slice(first, first + count) for first in range(0, len(rows), count)):
            new[part] = old[rows[part]]
            is_new = (rows[part] < 0).reshape(-1, *[1] * (new.ndim - 1))
            xp.copyto(new[part], xp.asarray(self._start(name, part), new.dtype), where=is_new)

    def _restart_on_host(self, name: str, rows: Array) -> None:
        """Only the scales that those rows have a share in are encoded anew."""
        codes, scales = (self.backend.download(self.kept[each]) for each in self._with_scales(name))
        values, reached, rows = self._decoded(name), np.zeros(codes.shape, bool), self.backend.download(rows)
        values[rows], reached[rows] = self._first_value(name), True
        new_codes, new_scales = encoded(stored_as("int8"), values, codes.dtype)
        touched = np.zeros(len(scales), bool)
        touched[np.flatnonzero(reached) // PER_SCALE] = True
        each = np.repeat(touched, PER_SCALE)[: codes.size].reshape(codes.shape)
        self.backend.upload(self.kept[name], np.where(each, new_codes, codes))
        self.backend.upload(self.kept[name + SCALES], np.where(touched, new_scales, scales))

    def _start(self, name: str, rows: Any) -> Any:
        """What some rows of an array start as."""
        if name in self.settings.rule.copies:
            return self.backend.aligned(self.weights)[rows]
        return in_every_part(first_values(self.settings)[name], kept_layouts(self.settings, self.layout)[name][2])

    def _first_value(self, name: str) -> float:
        return next(x for x in self.settings.rule.states if x.name == name).first_value(self.settings.options)

    def _decoded(self, name: str) -> Array:
        return decoded(stored_as("int8"), *(self.backend.download(self.kept[x]) for x in self._with_scales(name)))

    def _is_margin(self, name: str) -> bool:
        return operands_of(self.settings.rule).kept[name].extent in ("row", "column")

    def _has_rows(self, name: str) -> bool:
        """Whether a state's first axis is the parameter's. A matrix's column state belongs to all of its rows."""
        rule, extent = self.settings.rule, operands_of(self.settings.rule).kept[name].extent
        return 0 not in averaged_axes(rule, extent, self.weights.ndim) if self._is_margin(name) else extent == "element"

    def _with_scales(self, name: str) -> list[str]:
        second = None if name == REMAINDER else operands_of(self.settings.rule).companion_of(name)
        return [name, second] if second in self.kept else [name]

    def _shares_scales(self, name: str) -> bool:
        """Whether neighbouring rows do."""
        return len(self._with_scales(name)) > 1 and math.prod(self.weights.shape[1:]) % PER_SCALE != 0

    def _by_rows(self, name: str, array: Array, height: int) -> Array:
        scales = operands_of(self.settings.rule).kept[name].extent == "scale"
        return array.reshape(height, math.prod(self.weights.shape[1:]) // PER_SCALE) if scales else array


def _layout_of(array: Array) -> tuple[object, ...]:
    return array.shape, array.strides, array.dtype
