"""Remembers which copies of the weights no step could move yet, since `optimizer.state` has no key for that."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..backends.base import MOVED, STEPS, USED
from ..engine.entry import first_values
from ..plan.settings import Settings
from ..rule import AVERAGE, Rule
from . import shards
from .counts import HostCounts, version
from .graphs import Graphs
from .tensors import is_plain


class _Note(NamedTuple):
    versions: list[int]  #: of the entry's copies. One that the caller or a checkpoint writes is no longer ours to take
    whole: bool = False  #: whether all rows may be unmoved
    counts: tuple[Tensor, int] | None = None  #: the table and row that tell, once an engine has the parameter
    fresh_rows: Tensor | None = None  #: a mask, as in `StateStore.fresh_rows`


class Copies:
    """A note goes with an entry's first copy, such as its EMA, and so ends when that is replaced."""

    def __init__(self, rule: Rule, graphs: Graphs) -> None:
        self._graphs = graphs
        self._names = [each.name for each in rule.all_states if each.name in rule.copies]
        #: The state that tells whether a step has moved, where a copy may stay as it is. An EMA shows that itself.
        self._telling = [x.name for x in rule.states if x.name not in rule.copies and rule.copies != {AVERAGE.name}]
        self._notes: Any = WeakIdKeyDictionary()

    def of(self, entry: Mapping[str, Any]) -> list[Tensor]:
        return [entry[name] for name in self._names if isinstance(entry.get(name), Tensor)]

    def note_of(self, entry: Mapping[str, Any]) -> _Note:
        copies = self.of(entry)
        note: _Note | None = self._notes.get(copies[0]) if copies else None
        return note if note and note.versions == [*map(version, copies)][: len(note.versions)] else _Note([])

    def note(self, entry: Mapping[str, Any], earlier: _Note | None = None, **changes: Any) -> None:
        """`earlier` is the note of the copies that these were made from."""
        if copies := self.of(entry):
            note = (earlier or self.note_of(entry))._replace(versions=[*map(version, copies)])
            self._notes[copies[0]] = note._replace(**changes)

    def unmoved(self, entries: Sequence[Mapping[str, Any]], counts: HostCounts) -> list[bool]:
        """For each entry. It synchronizes once for each engine that has stepped some since the last call."""
        tables: dict[int, list[list[int]]] = {}
        found = []
        for entry in entries:
            note, steps, used = self.note_of(entry), 0, 0
            if note.whole and note.counts:
                table, row = note.counts
                if id(table) not in tables:
                    tables[id(table)] = table.tolist()
                steps, used = tables[id(table)][row][STEPS], tables[id(table)][row][USED]
            replayed = self._graphs and steps != counts[entry.get("step", 0)]  # A graph may have another table.
            found.append(note.whole and not (used & MOVED or replayed))
            if note.whole and not found[-1]:
                self.note(entry, whole=False, counts=None)
        return found

    def settle(self, param: Tensor, entry: Mapping[str, Any]) -> None:
        """Bring the copies of fresh rows up to date, before they are read."""
        if (rows := self.note_of(entry).fresh_rows) is not None and len(rows) == len(param):
            for copy in self.of(entry):
                copy.data[rows] = param.data[rows].to(copy.dtype)

    def start_average(self, param: Tensor, entry: Mapping[str, Any]) -> None:
        """Take an EMA from the weights, if a checkpoint was loaded into the rule's own copy alone."""
        copies = self.of(entry)
        note = self._notes.get(copies[0]) if len(copies) > 1 and copies[-1] is entry.get(AVERAGE.name) else None
        if not (note and note.whole) or self.note_of(entry).whole or self._graphs:
            return
        del self._notes[copies[0]]
        moved = note.counts and note.counts[0][note.counts[1], USED] & MOVED
        if not moved and note.versions[len(copies) - 1 :] == [version(copies[-1])]:
            shards.local(copies[-1]).data.copy_(shards.local(param.data))

    def pass_on(self, live: Mapping[str, Any], loaded: Mapping[str, Any]) -> None:
        """A load may bring back a copy of what `state_dict` gave, as for a parameter that a checkpoint lacks."""
        note, old, new = self.note_of(live), self.of(live), self.of(loaded)
        if not note.whole or len(old) != len(new):
            return
        telling = [(live.get(name), loaded.get(name)) for name in self._telling]
        if all(_are_equal(*pair) for pair in [*zip(old, new, strict=True), *telling]):
            self.note(loaded, note)

    def note_if_unmoved(
        self, loaded: Sequence[tuple[Tensor, Mapping[str, Any], Settings]], counts: Sequence[Any]
    ) -> None:
        """Another optimizer's state has no notes. Its data tell if it has had only a step at a learning rate of 0."""
        if all(count <= 1 for count in counts) and all(self._is_as_made(*each) for each in loaded if self.of(each[1])):
            for _, entry, _ in loaded:
                self.note(entry, whole=True)

    def _is_as_made(self, param: Tensor, entry: Mapping[str, Any], settings: Settings) -> bool:
        if not is_plain(weights := shards.local(param.detach())):
            return False
        if not all(_are_equal(copy, weights.to(copy.dtype)) for copy in self.of(entry)):
            return False
        starts = first_values(settings)
        return all((shards.local(entry[name]) == starts[name]).all() for name in self._telling if name in entry)

    def for_a_pickle(self, state: Mapping[Tensor, Mapping[str, Any]]) -> list[tuple[bool, Tensor | None]]:
        """The notes, in the order of the entries."""
        entries = [*state.values()]
        unmoved = self.unmoved(entries, HostCounts.of(entries if self._graphs else ()))
        return [(whole, self.note_of(entry).fresh_rows) for whole, entry in zip(unmoved, entries, strict=True)]


def _are_equal(tensor: Any, other: Any) -> bool:
    if tensor is other or not (isinstance(tensor, Tensor) and isinstance(other, Tensor)):
        return tensor is other
    tensor, other = shards.locals_of([tensor, other])
    return tensor.device == other.device and is_plain(tensor) and is_plain(other) and torch.equal(tensor, other)
