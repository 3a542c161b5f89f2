"""State that all parameters share, such as Prodigy's d. It stands in every group, where prodigyopt keeps it too."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ..arrays.dtypes import named
from ..arrays.layouts import c_order
from ..engine.state import global_number
from ..plan.settings import Settings
from ..rule import Rule
from .counts import Graphs
from .tensors import device_number, empty

Groups: TypeAlias = Sequence[dict[str, Any]]


class GlobalState:
    """One tensor that steps advance. The groups show 0-d views of a copy, and edits to the first group's reach it."""

    def __init__(self, rule: Rule, graphs: Graphs) -> None:
        self._rule, self._graphs = rule, graphs
        self.tensor: Tensor | None = None  #: from the first step on, for a rule that has such state
        self.first: dict[str, float] = {}  #: the first values under the options as they last were
        self._live: dict[str, Tensor] = {}  #: views of `tensor`
        self._shown: dict[str, Tensor] = {}  #: the views in the groups
        self._source: Tensor | None = None  #: what those are views of
        self._version = 0  #: its version when it was shown
        #: The numbers that keep their ratio to the Σ|x| of some state, with that state's name.
        self._proportional = {each.name: each.proportional_to for each in rule.global_states if each.proportional_to}
        self._sizes: dict[str, int] = {}  #: by such a number: how many elements its state last had

    def unedited(self, group: Mapping[str, Any]) -> dict[str, Tensor]:
        """The live views of the values that a group still has as they were shown."""
        if self._source is None or self._source._version != self._version:
            return {}
        return {name: self._live[name] for name, view in self._shown.items() if group.get(name) is view}

    def is_current(self, group: Mapping[str, Any]) -> bool:
        """Whether a group has no edit that the tensor lacks."""
        return len(self.unedited(group)) == len(self._shown)

    def numbers(self, group: Mapping[str, Any]) -> dict[str, float]:
        """Check and return the live numbers, with a group's edits. One that the group lacks has its first value."""
        numbers, given = dict(self.first), {**group, **self.unedited(group)}
        for state in (each for each in self._rule.global_states if each.name in given):
            number = value.item() if isinstance(value := given[state.name], Tensor) else value
            diverged = isinstance(number, float) and not math.isfinite(number)
            numbers[state.name] = number if diverged else global_number(self._rule, state, number)
        return numbers

    def move_to(self, groups: Groups, device: int) -> None:
        """Bring the tensor to a device, with the first group's edits. It stays in place if it can, for a CUDA graph."""
        is_there = self.tensor is not None and device_number(self.tensor) == device
        if not self._rule.global_states or (is_there and self.is_current(groups[0])):
            return
        numbers = self.numbers(groups[0])
        if self.tensor is None or not is_there:
            self.tensor = empty(c_order((len(numbers),), named("float64"), device))
            with torch.inference_mode(False):
                self._live = dict(zip(numbers, self.tensor.unbind(), strict=True))
        self.tensor.copy_(torch.tensor([*numbers.values()], dtype=torch.float64, device="cpu"))
        self._show(groups, self.tensor)

    def refresh(self, groups: Groups) -> None:
        """Put the current values into the groups, unless that would overwrite an edit."""
        if self.tensor is not None and self.is_current(groups[0]):
            self._show(groups, self.tensor)

    def _show(self, groups: Groups, tensor: Tensor) -> None:
        """Give the groups copies that the caller may keep, or the live views if a graph's replays advance those."""
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
            source = tensor if self._graphs else tensor.clone()
            shown = self._live if self._graphs else dict(zip(self._live, source.unbind(), strict=True))
        for group in groups:
            group.update(shown)
        self._shown, self._source, self._version = shown, source, source._version

    def write(self, groups: Groups, numbers: Mapping[str, float]) -> None:
        for group in groups:
            group.update(numbers)
        if self.tensor is not None:
            self.move_to(groups, device_number(self.tensor))

    def scale(self, groups: Groups, name: str, factor: float) -> None:
        numbers = self.numbers(groups[0])
        self.write(groups, numbers | {name: numbers[name] * factor})

    def follow_options(self, groups: Groups, settings: Settings) -> None:
        """Give numbers that no step has advanced the first values of the options as they are now."""
        earlier, self.first = self.first, first_numbers(settings)
        if earlier != self.first and earlier == self.numbers(groups[0]):
            self.write(groups, self.first)

    def note_sizes(self, state: Mapping[Tensor, Any]) -> None:
        self._sizes = {name: _size(summed, state) for name, summed in self._proportional.items()}

    def follow_sizes(self, groups: Groups, state: Mapping[Tensor, Any]) -> None:
        """Follow state that was dropped by hand. Its share of a sum is not known any more, unless it was all."""
        for name, summed in self._proportional.items():
            size, earlier = _size(summed, state), self._sizes.get(name, 0)
            if 0 < size < earlier:
                raise ValueError(
                    f"{summed}: expected {earlier} elements in all, since {name} was added up over them; found {size}. "
                    "Drop state with opt.replace(param, new, rows) or opt.reset(param), or start again with opt.reset()"
                )
            if size < earlier:
                self.scale(groups, name, 0)
        self.note_sizes(state)


def _size(name: str, state: Mapping[Tensor, Any]) -> int:
    return sum(entry[name].numel() for entry in state.values() if isinstance(entry.get(name), Tensor))


def first_numbers(settings: Settings) -> dict[str, float]:
    return {each.name: each.first_value(settings.options) for each in settings.rule.global_states}
