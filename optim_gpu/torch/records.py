"""What an optimizer remembers about its state beyond `optimizer.state`, whose keys must stay torch's."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..backends.base import MOVED, STEPS, USED
from ..engine.entry import first_values
from ..formats import companion_length, state_format
from ..plan.operands import operands_of
from ..plan.settings import Settings
from ..rule import AVERAGE, REMAINDER, SCALES, Rule
from . import shards
from .counts import CountCopies, Graphs, HostCounts, version
from .global_state import GlobalState
from .in_place import InPlaceLoads
from .tensors import is_plain


class Records:
    """What an optimizer knows of its state beyond the entries. It outlives the engines, and is not saved."""

    def __init__(self, rule: Rule) -> None:
        self.count_copies, self.graphs = CountCopies(), Graphs()
        self.copies, self.in_place = WeightCopies(rule, self.graphs), InPlaceLoads(rule, self.count_copies)
        #: By state that stays wider than int8: the zeros that stand for its scales in a `state_dict`.
        self.unused_scales: Any = WeakIdKeyDictionary()
        #: By device: where steps write "grad_norm" and "skipped".
        self.outcomes: dict[int, dict[str, Tensor]] = {}
        self.outcome: dict[str, Tensor] | None = None  #: the last step's, if it measured the gradients
        self.skipped_by_scaler = False  #: GradScaler has taken up the last step, and has not called it
        self.global_state, self.resizing = GlobalState(rule, self.graphs), Resizing(rule)
        #: By parameter, between a schedule-free optimizer's `eval` and `train`.
        self.training_weights: Any = WeakIdKeyDictionary()


class _Note(NamedTuple):
    versions: list[int]  #: of the entry's copies. One that the caller or a checkpoint writes is no longer ours to take
    whole: bool = False  #: whether all rows may be unmoved
    counts: tuple[Tensor, int] | None = None  #: the table and row that tell, once an engine has the parameter
    fresh_rows: Tensor | None = None  #: a mask, as in `StateStore.fresh_rows`


class WeightCopies:
    """Knows which state that starts as a copy of the weights, such as an EMA, no step has moved yet.

    Such state must follow edits to the weights. A note goes with an entry's first copy, and ends when that is replaced.
    """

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
        """Change an entry's note. `earlier` is that of the copies that these were made from."""
        if copies := self.of(entry):
            note = (earlier or self.note_of(entry))._replace(versions=[*map(version, copies)])
            self._notes[copies[0]] = note._replace(**changes)

    def unmoved(self, entries: Sequence[Mapping[str, Any]], counts: HostCounts) -> list[bool]:
        """Whether no step has moved each entry's copies. It synchronizes once for each engine that may have."""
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
        table, row = note.counts or (None, 0)
        moved = table is not None and table[row, USED] & MOVED
        if not moved and note.versions[len(copies) - 1 :] == [version(copies[-1])]:
            shards.local(copies[-1]).data.copy_(shards.local(param.data))

    def pass_on(self, live: Mapping[str, Any], loaded: Mapping[str, Any]) -> None:
        """Keep an entry's note if a load brings back the same values, as for a parameter that a checkpoint lacks."""
        note, old, new = self.note_of(live), self.of(live), self.of(loaded)
        if not note.whole or len(old) != len(new):
            return
        telling = [(live.get(name), loaded.get(name)) for name in self._telling]
        if all(_are_equal(*pair) for pair in [*zip(old, new, strict=True), *telling]):
            self.note(loaded, note)

    def note_if_unmoved(self, loaded: Sequence[tuple[Tensor, Mapping[str, Any], Settings]]) -> None:
        """Give notes to another optimizer's entries, if their values show only a step at a learning rate of 0."""
        if all(self._is_as_made(param, entry, settings) for param, entry, settings in loaded if self.of(entry)):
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


class _Origin(NamedTuple):
    """What a tensor of state was last seen with."""

    shape: torch.Size
    param: int  #: its id
    moment: weakref.ref[Tensor] | None


class Resizing:
    """Follows state that is resized by hand, by code that knows nothing of the EMA, int8 scales and remainders."""

    def __init__(self, rule: Rule) -> None:
        operands = operands_of(rule)
        self._copy_names = rule.copies
        self._moment_names = [operands[k].name for k in operands.rows("state", "element")]
        #: By a parameter's id. A weak reference to it would stop `torch.utils.swap_tensors`.
        self._shapes: dict[int, torch.Size] = {}
        self._origins: Any = WeakIdKeyDictionary()  #: by an EMA or a tensor of scales

    def note(self, param: Tensor, entry: dict[str, Any]) -> None:
        """Record that a parameter and its state belong together."""
        self._shapes[id(param)] = param.shape
        if beside := _beside_the_moments(entry):
            moment = next(map(weakref.ref, self._moments(entry).values()), None)
            self._origins.update(dict.fromkeys(beside.values(), _Origin(param.shape, id(param), moment)))

    def forget_all_but(self, params: Iterable[Tensor]) -> None:
        self._shapes = {key: self._shapes[key] for key in map(id, params) if key in self._shapes}

    def follow(self, param: Tensor, entry: dict[str, Any], label: str) -> None:
        """Mend what the caller has left out of an entry, or raise if that would lose state."""
        moments = self._moments(entry)
        offloaded = not (moments or param.numel()) and param.grad is None
        if not entry or offloaded or any(each.shape != param.shape for each in moments.values()):
            return  # A step leaves it out, or refuses it.
        for name, tensor in _beside_the_moments(entry).items():
            if self._was_left_behind(name, tensor, param, [*moments.values()]):
                raise ValueError(
                    f"{name} of {label}: expected it to follow the parameter's rows, which were changed by hand. "
                    "Use opt.replace(param, new, rows), which carries all of the state along"
                )
        if isinstance(remainder := entry.get(REMAINDER), Tensor):
            pair = (2,) if remainder.dtype == torch.uint8 else ()
            if remainder.shape != (*param.shape, *pair):
                del entry[REMAINDER]
        if self._shapes.get(id(param)) != param.shape:
            self._start_padded_copies(param, entry)
        self.note(param, entry)

    def _was_left_behind(self, name: str, tensor: Tensor, param: Tensor, moments: list[Tensor]) -> bool:
        if name == AVERAGE.name:
            fits = tensor.shape == param.shape
        else:
            fits = tensor.numel() == 2 * companion_length(state_format("int8"), param.numel())
        if not fits or (origin := self._origins.get(tensor)) is None:
            return not fits
        if origin.shape != param.shape:
            return True
        # A new parameter with new moments has its rows in another order, unless those are zeros, as in a reset.
        is_new = origin.param != id(param) and origin.moment is not None and bool(moments)
        return is_new and origin.moment() is not moments[0] and bool(moments[0].any())

    def _moments(self, entry: dict[str, Any]) -> dict[str, Tensor]:
        """The rule's own state with a number for each weight."""
        return {name: entry[name] for name in self._moment_names if isinstance(entry.get(name), Tensor)}

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def _start_padded_copies(self, param: Tensor, entry: dict[str, Any]) -> None:
        """Copy the weights into the state that starts as them, for the elements whose state is all zeros."""
        copies = [entry[name] for name in self._copy_names if isinstance(entry.get(name), Tensor)]
        tensors = {*self._moments(entry).values(), *copies}
        if not copies or not all(is_plain(each) and each.device == param.device for each in (param, *tensors)):
            return
        is_new = torch.ones_like(param, dtype=torch.bool)
        for tensor in tensors:
            is_new &= tensor == 0
        for tensor in copies:
            tensor.copy_(torch.where(is_new, param.to(tensor.dtype), tensor))


def _beside_the_moments(entry: dict[str, Any]) -> dict[str, Tensor]:
    tensors = {name: x for name, x in entry.items() if isinstance(name, str) and isinstance(x, Tensor)}
    scales = {name + SCALES for name, x in tensors.items() if x.dtype == torch.int8}
    return {name: x for name, x in tensors.items() if name == AVERAGE.name or name in scales}
