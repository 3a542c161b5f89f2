"""State that all parameters share, such as Prodigy's d. It stands in every group, where prodigyopt keeps it too."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..arrays.dtypes import named
from ..arrays.layouts import c_order
from ..plan.settings import Settings
from .tensors import device_number, empty


class GlobalState:
    """One tensor that steps advance, of which the groups hold 0-d views. The first group's values are the truth."""

    def __init__(self) -> None:
        self.tensor: Tensor | None = None
        self._views: dict[str, Tensor] = {}

    def is_entered(self, first: Mapping[str, Any]) -> bool:
        return all(first.get(name) is view for name, view in self._views.items())

    def enter(self, groups: Sequence[MutableMapping[str, Any]], settings: Settings, device: int) -> None:
        """The tensor stays in its place if it can, for a CUDA graph that reads it."""
        moves = self.tensor is None or device_number(self.tensor) != device
        if moves or not self.is_entered(groups[0]):
            numbers = {name: float(groups[0].get(name, start)) for name, start in first_numbers(settings).items()}
            if moves or self.tensor is None:
                self.tensor = empty(c_order((len(numbers),), named("float64"), device))
                with torch.inference_mode(False):
                    self._views = dict(zip(numbers, self.tensor.unbind(), strict=True))
            self.tensor.copy_(torch.tensor([*numbers.values()], dtype=torch.float64, device="cpu"))
        for group in groups:
            group.update(self._views)

    def restart(self, groups: Sequence[MutableMapping[str, Any]], settings: Settings) -> None:
        for group in groups:
            group.update(first_numbers(settings))
        if self.tensor is not None:
            self.enter(groups, settings, device_number(self.tensor))


def first_numbers(settings: Settings) -> dict[str, float]:
    return {each.name: each.first_value(settings.options) for each in settings.rule.global_states}
