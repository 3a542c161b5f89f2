"""The learning rates of `schedules.table` on a GPU, with the position that both steps and graph replays advance."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

import numpy as np

from ..backends.base import Backend
from ..schedules import table


class DeviceRates:
    """An optimizer's tables on its GPU. Without any, it only counts replays, as for some members of a `Combined`."""

    def __init__(self, backend: Backend, by_group: Mapping[int, table], calls: int) -> None:
        from ..backends.cuda.kernels import rates_kernel

        self._backend = backend
        self.captured = False  #: whether a graph advances the position, unseen by the host
        distinct = {id(each): each._values for each in by_group.values()}
        rows = list(distinct.values()) or [np.zeros(1)]
        count, length = len(rows), max(map(len, rows))
        tables = backend.new((count, length), "float64")
        backend.upload(tables, np.stack([np.pad(row, (0, length - len(row)), "edge") for row in rows]))
        self._positions, rates = backend.new((count,), "int64"), backend.new((count,), "float64")
        self._launch = partial(rates_kernel(), tables, length, self._positions, rates, size=count)
        by_table = dict(zip(distinct, rates, strict=False))
        #: By a group's number: the 0-d array that holds its next step's rate.
        self.by_group = {number: by_table[id(each)] for number, each in by_group.items()}
        self.seek(calls)

    def seek(self, calls: int) -> None:
        """Go to a position. It writes in place, so that a graph follows."""
        self._without_replays = calls
        with self._backend.active():
            self._positions.fill(calls - 1)
            self._launch()

    def advance(self, capturing: bool) -> None:
        """Go on to the next step's rates, or during a capture have each replay do so."""
        if capturing:
            self.captured = True
        elif self.by_group:
            self._without_replays += 1
        else:  # The host counts an ordinary step, and there is no rate to look up.
            return
        with self._backend.active(capturable=True):
            self._launch()

    def replays(self) -> int:
        """Count the replays since the last `seek`. It synchronizes if there can be any."""
        if not self.captured:
            return 0
        with self._backend.active():
            self._backend.wait()  # They may run on any stream.
            return int(self._positions[0]) - self._without_replays
