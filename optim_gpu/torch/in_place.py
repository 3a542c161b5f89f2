"""Takes up what was written into a `state_dict`, as torch.distributed.checkpoint loads into its live tensors."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..rule import Rule
from . import shards
from .counts import CountCopies, version
from .tensors import is_plain


class _Moment(NamedTuple):
    """State that a checkpoint loads together with its parameter's count, as a `state_dict` gave it."""

    tensor: weakref.ref[Tensor]
    version: int
    group: Mapping[str, Any]  #: in that `state_dict`
    needed_by: str | None

    def was_written(self) -> bool:
        return (tensor := self.tensor()) is not None and version(tensor) != self.version


class InPlaceLoads:
    """Applies such loads, and notices one with `allow_partial_load` that passed over moments of another format."""

    def __init__(self, rule: Rule, counts: CountCopies) -> None:
        self._rule, self._counts = rule, counts
        #: The groups of a `state_dict` since the last step, each with a copy of it as it was given.
        self._groups: list[tuple[Mapping[str, Any], dict[str, Any]]] = []
        self._moments: Any = WeakIdKeyDictionary()  #: by their count
        #: By a moment that a checkpoint lacked: its version then, and whether the load was seen in the groups.
        self._passed_over: Any = WeakIdKeyDictionary()
        self.primed = False  #: whether the state was made at a learning rate of 0, as `get_state_dict` makes it
        self.was_torchs = False  #: whether the last edits were moments without counts, as torch's SGD saves them

    def watch(self, groups: Sequence[Mapping[str, Any]], entries: Sequence[Sequence[Mapping[str, Any]]]) -> None:
        """Watch a new `state_dict`'s groups, and for each of them the live entries."""
        self._groups = [(group, dict(group)) for group in groups]
        needed_by = {each.name: each.needed_by for each in self._rule.states}
        for group, own in zip(groups, entries, strict=True):
            for entry in own:
                name = first_moment(self._rule, entry)
                if name and isinstance(entry.get("step"), Tensor) and shards.local(moment := entry[name]).numel():
                    self._moments[entry["step"]] = _Moment(weakref.ref(moment), version(moment), group, needed_by[name])

    def before_step(self) -> None:
        self._groups.clear()
        self._counts.end_loan()

    def take_edits(self) -> bool:
        """Give the counts what was written into their copies. Return whether anything was written."""
        writes, loaded = self._counts.new_writes(), bool(self._groups) and self._groups_were_loaded()
        if not (writes or loaded):
            return False
        found = self._counts.with_their_copies()
        edited = [each for each in found if each.copied != each.number]
        any_moment = any(each.was_written() for each in self._moments.values())
        renamed = any(group.get("params") is not given["params"] for group, given in self._groups)
        written = found if writes == len(found) else edited  # A loaded count may equal the one before.
        for each in written:
            if each.copied and (loaded or (renamed and self.primed and each.number == 1)):
                self._note_if_unwritten(self._moments.get(each.tensor), loaded)
        self.was_torchs = loaded and any_moment and not writes
        if loaded:  # Each load is taken up once.
            self._groups = [(group, {**group, "params": given["params"]}) for group, given in self._groups]
        if loaded and not (writes or any_moment):
            for moment in self._moments.values():
                if moment.needed_by and getattr(moment.tensor(), "dtype", None) == torch.int8:
                    self._note_if_unwritten(moment, loaded)

        # A torch optimizer that has loaded the dict adds 1 to these same counts, even where it has cast the moments.
        if not (loaded or any_moment) and writes == sum(each.copied - each.number for each in edited):
            self._counts.give_away([each.tensor for each in edited])
        else:
            for each in edited:
                self._counts.write(each.tensor, each.copied)
        return True

    def _groups_were_loaded(self) -> bool:
        """Whether a number in the groups is an equal but new object, as a load makes all of them."""
        pairs = ((group.get(key), value) for group, given in self._groups for key, value in given.items())
        return any(type(now) is type(old) is float and now == old and now is not old for now, old in pairs)

    def _note_if_unwritten(self, moment: _Moment | None, loaded: bool) -> None:
        if moment is None or moment.was_written() or (tensor := moment.tensor()) is None:
            return
        if not moment.needed_by or moment.group.get(moment.needed_by):  # Otherwise the saved run had none.
            self._passed_over[tensor] = moment.version, loaded

    def check_loaded(self, own: Tensor, given: Tensor, label: str) -> None:
        """Refuse `given` as a parameter's moment, if it is still its `own` one, which a checkpoint has passed over."""
        noted, loaded = self._passed_over.get(own, (None, False))
        if noted != version(own):
            return
        own, given = shards.locals_of([own, given])
        if not (is_plain(own) and is_plain(given)):
            return
        # The load may have gone into a copy of the dict, as with cpu_offload.
        is_unwritten = loaded or given.data_ptr() == own.data_ptr() or not version(given)
        if is_unwritten and given.dtype == own.dtype and torch.equal(given.to(own.device), own):
            raise ValueError(
                f"{label}: expected torch.distributed.checkpoint to load it with the step count, but the checkpoint "
                "lacks it or has it in another format, which allow_partial_load passes over. Load into an optimizer "
                "with the checkpoint's state_dtype, and assign the new one afterwards"
            )


def first_moment(rule: Rule, entry: Mapping[str, Any]) -> str | None:
    """The name of an entry's first state whose format `state_dtype` chooses."""
    return next((name for name in rule.compactable if isinstance(entry.get(name), Tensor)), None)
