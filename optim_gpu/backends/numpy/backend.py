"""The NumPy backend: host memory, and a program that runs a plan's passes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from ...arrays.descriptors import Array, Descriptors, Layout
from ...plan.planner import Plan
from ...plan.values import Values
from ..base import Backend, Bookkeeping, Pause, Program, in_every_part
from .coalesce import coalesce
from .passes import RUNNERS, Passes


class NumpyBackend(Backend):
    name = "numpy"

    def active(self, capturable: bool = False) -> AbstractContextManager[object]:
        # inf and NaN propagate silently, as on a GPU. A raised warning would leave half a step.
        return np.errstate(all="ignore")

    def wait(self) -> None:
        """NumPy's work is done when it returns."""

    def allocate(self, layouts: Sequence[Layout], value: float, beside: Iterable[int] = ()) -> list[Array]:
        made = []
        for shape, strides, dtype, _ in layouts:
            # np.zeros leaves pages untouched, so sparse rows pay only for those that they reach.
            array = np.full(shape, in_every_part(value, dtype), dtype) if value else np.zeros(shape, dtype)
            if array.strides != strides:
                array = np.ndarray(shape, dtype, array.reshape(-1).view(np.uint8), strides=strides)
            made.append(array)
        return made

    def coalesce(self, indices: Array, values: Array, dtype: np.dtype[Any]) -> tuple[Array, Array, tuple[int, int]]:
        return coalesce(indices, values, dtype)

    def _program(self, plan: Plan, targets: Descriptors, bookkeeping: Bookkeeping) -> Program:
        return NumpyProgram(plan, targets, bookkeeping)


class NumpyProgram:
    def __init__(self, plan: Plan, targets: Descriptors, bookkeeping: Bookkeeping) -> None:
        self._plan, self._targets, self._bookkeeping = plan, targets, bookkeeping

    def run(self, grads: Descriptors, values: Values) -> None:
        list(self.stages(grads, values))

    def stages(self, grads: Descriptors, values: Values) -> Iterator[Pause]:
        passes = Passes(self._plan, self._targets, self._bookkeeping, grads, values)
        for each in self._plan.passes:
            if each.action == "combine" and each.sums:
                yield each.sums, passes.sums[each.sums]
            else:
                RUNNERS[each](passes)

    def rebind(self, targets: Descriptors) -> None:
        self._targets = targets
