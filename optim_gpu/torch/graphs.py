"""Keeps alive the tables that CUDA graphs read, but not the state that they step."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..backends.base import USED
from ..options.checks import NUMBER_TYPES
from .counts import CountCopies
from .tensors import numpy_dtype


class CountTables(NamedTuple):
    """Tables with a row for each of an engine's parameters."""

    params: list[int]  #: their ids
    counts: Tensor  #: also says which state a step has used
    places: Tensor  #: the addresses of each count and its copy

    def place(self, entries: Sequence[Mapping[str, Any]], copies: CountCopies) -> list[Tensor]:
        """Write the addresses for the parameters' entries, and return the copies among them."""
        places, placed = np.zeros(self.places.shape, np.int64), []
        for at, entry in enumerate(entries):
            counts = [entry["step"]] if "step" in entry else []
            if counts and (copy := copies.kept_beside(counts[0])) is not None:
                counts.append(copy)
                placed.append(copy)
            for column, tensor in enumerate(counts):
                places[at, column] = 1 + NUMBER_TYPES.index(numpy_dtype(tensor.dtype)), tensor.data_ptr()
        self.places.copy_(torch.from_numpy(places), non_blocking=True)
        return placed


class _Captured(NamedTuple):
    tables: CountTables
    tensors: Sequence[Tensor]  #: whatever else it reads
    state: list[weakref.ref[Tensor]]


class Graphs:
    """An optimizer's captured steps. It is true if there are any."""

    def __init__(self) -> None:
        self._by_program: dict[object, _Captured] = {}

    def __bool__(self) -> bool:
        return bool(self._by_program)

    def keep(self, program: object, tables: CountTables, tensors: Sequence[Tensor], state: Sequence[Tensor]) -> None:
        self._by_program[program] = _Captured(tables, tensors, [*map(weakref.ref, state)])

    def forget_stale(self) -> None:
        """A graph whose state is gone, as after a load, cannot be replayed."""
        captured = self._by_program.items()
        self._by_program = {key: each for key, each in captured if any(ref() is not None for ref in each.state)}

    def tables_for(self, params: list[int], device: int) -> CountTables | None:
        """A new engine shares a graph's, so that each sees the other's steps."""
        tables = (each.tables for each in self._by_program.values())
        return next((each for each in tables if each.params == params and each.counts.get_device() == device), None)

    def place_counts(self, state: Mapping[Tensor, Any], copies: CountCopies) -> None:
        """Have replays keep up new copies of their counts, also while no engine shares their tables."""
        by_id = {id(param): entry for param, entry in state.items()}
        for each in self._by_program.values():
            entries = [by_id.get(param, {}) for param in each.tables.params]
            counts = [entry["step"] for entry in entries if "step" in entry]
            if [*map(id, counts)] == [id(ref()) for ref in each.state]:
                each.tables.place(entries, copies)

    def restart(self, params: Collection[int]) -> None:
        """Make the next replay the first step of the parameters with these ids."""
        for tables in (each.tables for each in self._by_program.values()):
            for row in [row for row, param in enumerate(tables.params) if param in params]:
                tables.counts[row, USED].zero_()
