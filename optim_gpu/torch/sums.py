"""The combine pass: it adds up sums over the devices of this process, a DTensor's ranks, and a process group."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..arrays.descriptors import Array
from ..engine.turns import Turns
from ..plan.passes import SumKind
from . import shards, tensors


class DeviceSums(Turns):
    """Adds up the gradient sums of several devices, and of the optimizers in a `Combined`."""

    def __init__(self, process_group: Any) -> None:
        super().__init__()
        self._groups = [] if process_group is None else [process_group]
        self._totals: list[Tensor] = []
        self.total: Tensor | None = None
        self.gpu: torch.device | None = None  #: that of this rank's parameters, which need not be the current one

    def _begin(self) -> None:
        self._totals, self.total = [], None

    def add(self, own: Tensor) -> Tensor:
        self._totals.append(own)
        self.go_on()
        if self.total is None:
            self.total = self.over_ranks(torch.stack([each.to(own.device) for each in self._totals]).sum(0))
        return self.total

    def over_ranks(self, own: Tensor) -> Tensor:
        return shards.add_up(own.clone(), self._groups, self.gpu) if self._groups else own


class ShardSums:
    """One device's `Combine`."""

    def __init__(self, device_sums: DeviceSums, sharded_over: Sequence[tuple[Any, ...]]) -> None:
        """For each parameter: the process groups that hold its shards."""
        self._sums = device_sums
        self._rows: dict[tuple[Any, ...], Any] = {}
        for row, groups in enumerate(sharded_over):
            if groups:
                self._rows.setdefault(groups, []).append(row)

    def __call__(self, kind: SumKind, sums: Array) -> None:
        self._join_shards(table := tensors.tensor_over(sums))
        if kind.total and self._rows:
            table[-1] = table[:-1].sum(0)
        if kind.total:
            table[-1].copy_(self._sums.add(table[-1]))

    def _join_shards(self, table: Tensor) -> None:
        for groups, rows in self._rows.items():
            self._rows[groups] = rows = torch.as_tensor(rows, device=table.device)  # It is uploaded once.
            table[rows] = shards.add_up(table[rows], groups)
