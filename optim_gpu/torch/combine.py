"""The combine pass: it adds up sums over the devices of this process, a DTensor's ranks, and a process group."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..arrays.descriptors import Array
from ..rule import Sums
from . import shards, tensors


class DeviceSums:
    """Where the devices' steps share their totals."""

    def __init__(self, process_group: Any) -> None:
        self._groups = [] if process_group is None else [process_group]
        self._waiting: list[Callable[[], object]] = []
        self._totals: list[Tensor] = []
        self.total: Tensor | None = None

    def run(self, steps: list[Callable[[], object]]) -> None:
        self._waiting, self._totals, self.total = steps, [], None
        try:
            self._go_on()
        finally:
            self._waiting = []

    def _go_on(self) -> None:
        while self._waiting:
            self._waiting.pop(0)()

    def add(self, own: Tensor) -> Tensor:
        """The remaining steps are taken from within this call, so that all have measured before any writes."""
        self._totals.append(own)
        self._go_on()
        if self.total is None:
            self.total = self.over_ranks(torch.stack([each.to(own.device) for each in self._totals]).sum(0))
        return self.total

    def over_ranks(self, own: Tensor) -> Tensor:
        return shards.add_up(own.clone(), self._groups) if self._groups else own


class ShardSums:
    """One device's `Combine`."""

    def __init__(self, device_sums: DeviceSums, sharded_over: Sequence[tuple[Any, ...]]) -> None:
        """For each parameter: the process groups that hold its shards."""
        self._sums = device_sums
        self._rows: dict[tuple[Any, ...], Any] = {}
        for row, groups in enumerate(sharded_over):
            if groups:
                self._rows.setdefault(groups, []).append(row)

    def __call__(self, kind: Sums, sums: Array) -> None:
        self._join_shards(table := tensors.tensor_over(sums))
        if kind.total and self._rows:
            table[-1] = table[:-1].sum(0)
        if kind.total:
            table[-1].copy_(self._sums.add(table[-1]))

    def _join_shards(self, table: Tensor) -> None:
        for groups, rows in self._rows.items():
            self._rows[groups] = rows = torch.as_tensor(rows, device=table.device)  # It is uploaded once.
            table[rows] = shards.add_up(table[rows], groups)
