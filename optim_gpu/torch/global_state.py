"""State that all parameters share, such as Prodigy's d. It stands in every group, where prodigyopt keeps it too."""

from __future__ import annotations

import math
from collections.abc import Mapping, MutableMapping, Sequence
from contextlib import nullcontext
from operator import is_
from typing import Any

import torch
from torch import Tensor

from ..arrays.descriptors import c_order, named
from ..engine.state import global_number
from ..plan.settings import Settings
from ..rule import Rule
from .tensors import device_number, empty


class GlobalState:
    """One tensor that steps advance. The groups show 0-d views of a copy, and edits to the first group's reach it."""

    def __init__(self, rule: Rule) -> None:
        self.tensor: Tensor | None = None
        self._live: dict[str, Tensor] = {}  #: views of `tensor`
        self._shown: dict[str, Tensor] = {}
        self._source: Tensor | None = None  #: what those are views of
        self._version = 0  #: its version when it was shown
        self.first: dict[str, float] = {}  #: the first values under the options as they last were
        #: The numbers that keep their ratio to the Σ|x| of some state, with that state's name.
        self.proportional = {each.name: each.proportional_to for each in rule.global_states if each.proportional_to}
        self._sizes: dict[str, int] = {}  #: by such a number: how many elements its state last had

    def is_entered(self, first: Mapping[str, Any]) -> bool:
        return not self._was_written() and all(map(is_, map(first.get, self._shown), self._shown.values()))

    def unedited(self, first: Mapping[str, Any]) -> dict[str, Tensor]:
        """The live views of the values that the first group still has as they were shown."""
        shown = {} if self._was_written() else self._shown
        return {name: self._live[name] for name, view in shown.items() if first.get(name) is view}

    def _current(self, first: Mapping[str, Any], settings: Settings) -> dict[str, float]:
        """The live numbers, with the first group's edits."""
        return checked_numbers({**first, **self.unedited(first)}, settings)

    def _was_written(self) -> bool:
        return self._source is not None and self._source._version != self._version

    def enter(self, groups: Sequence[MutableMapping[str, Any]], settings: Settings, device: int) -> None:
        """The tensor stays in its place if it can, for a CUDA graph that reads it."""
        moves = self.tensor is None or device_number(self.tensor) != device
        if moves or not self.is_entered(groups[0]):
            numbers = self._current(groups[0], settings)
            if moves or self.tensor is None:
                self.tensor = empty(c_order((len(numbers),), named("float64"), device))
                with torch.inference_mode(False):
                    self._live = dict(zip(numbers, self.tensor.unbind(), strict=True))
            self.tensor.copy_(torch.tensor([*numbers.values()], dtype=torch.float64, device="cpu"))
            self.show(groups, live=False)

    def show(self, groups: Sequence[MutableMapping[str, Any]], live: bool) -> None:
        """Put the current values into the groups: copies that the caller may keep, or for a graph the `live` views."""
        if self.tensor is not None:
            with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
                source = self.tensor if live else self.tensor.clone()
                shown = self._live if live else dict(zip(self._live, source.unbind(), strict=True))
            for group in groups:
                group.update(shown)
            self._shown, self._source, self._version = shown, source, source._version

    def follow_options(self, groups: Sequence[MutableMapping[str, Any]], settings: Settings) -> None:
        """Numbers that no step has advanced take the first values of the options as they are now."""
        earlier, self.first = self.first, first_numbers(settings)
        if earlier != self.first and earlier == self._current(groups[0], settings):
            self.write(groups, settings, self.first)

    def restart(self, groups: Sequence[MutableMapping[str, Any]], settings: Settings) -> None:
        self.first = first_numbers(settings)
        self.write(groups, settings, self.first)

    def note_sizes(self, state: Mapping[Tensor, Any]) -> None:
        self._sizes = {name: _size(summed, state) for name, summed in self.proportional.items()}

    def follow_sizes(
        self, groups: Sequence[MutableMapping[str, Any]], settings: Settings, state: Mapping[Tensor, Any]
    ) -> None:
        """For state that was dropped by hand. Its share of the sum is not known any more, unless it was all."""
        for name, summed in self.proportional.items():
            size, earlier = _size(summed, state), self._sizes.get(name, 0)
            if 0 < size < earlier:
                raise ValueError(
                    f"{summed}: expected {earlier} elements in all, since {name} was added up over them; found {size}. "
                    "Drop state with opt.replace(param, new, rows) or opt.reset(param), or start again with opt.reset()"
                )
            if size < earlier:
                self.scale(groups, settings, name, 0)
        self.note_sizes(state)

    def scale(self, groups: Sequence[MutableMapping[str, Any]], settings: Settings, name: str, factor: float) -> None:
        numbers = self._current(groups[0], settings)
        self.write(groups, settings, numbers | {name: numbers[name] * factor})

    def write(self, groups: Sequence[MutableMapping[str, Any]], settings: Settings, numbers: dict[str, float]) -> None:
        for group in groups:
            group.update(numbers)
        if self.tensor is not None:
            self.enter(groups, settings, device_number(self.tensor))


def _size(name: str, state: Mapping[Tensor, Any]) -> int:
    return sum(entry[name].numel() for entry in state.values() if isinstance(entry.get(name), Tensor))


def first_numbers(settings: Settings) -> dict[str, float]:
    return {each.name: each.first_value(settings.options) for each in settings.rule.global_states}


def checked_numbers(group: Mapping[str, Any], settings: Settings) -> dict[str, float]:
    """A group's values, or else the first ones."""
    numbers = first_numbers(settings)
    for state in (each for each in settings.rule.global_states if each.name in group):
        number = value.item() if isinstance(value := group[state.name], Tensor) else value
        diverged = isinstance(number, float) and not math.isfinite(number)
        numbers[state.name] = number if diverged else global_number(settings.rule, state, number)
    return numbers
