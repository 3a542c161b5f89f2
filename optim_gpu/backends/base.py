"""What a backend provides. It runs plans on one device, and knows no particular rule."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeAlias

import numpy as np

from ..arrays import Array, Descriptors, Layout
from ..plan import Plan, Tuning

#: Takes one step on all of a plan's arrays.
Call: TypeAlias = Callable[[Descriptors, Tuning], None]

#: The columns of the int64 counts, which have a row for each parameter: Count in kernels/tables.cuh.
STEPS, STATE_USED = range(2)


def in_every_part(value: float, dtype: np.dtype[Any]) -> complex:
    return complex(value, value) if dtype.kind == "c" else value


class Program(Protocol):
    """A plan bound to its weights, state and counts."""

    def run(self, grads: Descriptors, groups: Sequence[Tuning]) -> None:
        """Prepare every array that has a gradient, then apply. Call it inside `Backend.active`.

        An argument that is the same object as last time must hold the same values.
        """


class Backend(ABC):
    name: str

    def __init__(self, device: int) -> None:
        self.device = device

    @abstractmethod
    def active(self) -> AbstractContextManager[object]:
        """The context in which work may be given to the device."""

    @abstractmethod
    def wait(self) -> None:
        """Return when the device has done all of its work."""

    @abstractmethod
    def allocate(self, layouts: Sequence[Layout], value: float) -> list[Array]:
        """Make gapless arrays that are filled with a value, in both parts of a complex number."""

    @abstractmethod
    def load(self, plan: Plan, targets: Descriptors, counts: Array | None) -> Program:
        """Bind every operand but the gradients. Without counts, each group's `step` is used."""

    def stateless(self, plan: Plan) -> Call:
        """Return what steps any arrays of the plan's layouts, and keeps none of them."""
        grads, targets = slice(plan.params), slice(plan.params, None)

        def call(arrays: Descriptors, tuning: Tuning) -> None:
            with self.active():
                self.load(plan, arrays.part(targets), None).run(arrays.part(grads), [tuning])

        return call
