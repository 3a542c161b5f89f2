"""Joins the engines of a `Combined`: they share one sum of the gradients' squares."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..arrays.descriptors import Array, Descriptors
from ..backends.base import Backend
from ..plan.passes import SumKind
from .engine import Engine
from .joint_memory import Memory
from .turns import Turns, alone_error


class Joint(Turns):
    def __init__(self) -> None:
        super().__init__()
        self.measured = self.scaled = False
        self._own: list[tuple[Backend, Array]] = []  #: each engine's total in this step
        self._total: Array | None = None
        self._rooms: dict[int, Array] = {}  #: for the total, by device
        self.memory = Memory([])

    @property
    def has_total(self) -> bool:
        return self._total is not None

    def has(self, engine: Engine) -> bool:
        return isinstance(link := engine.state.combine, _Link) and link.joint is self

    def join(self, engine: Engine) -> None:
        if not self.has(engine):
            engine.params.edits.check()
            engine.state.combine = link = _Link(self, engine.backend, engine.rule.name)
            engine.state.before_writing = link.before_writing
            engine.restart(engine.params)

    def _begin(self) -> None:
        self._own, self._total = [], None

    def _end(self) -> None:
        self.memory.forget_gradients()

    def add(self, backend: Backend, own: Array) -> None:
        """Replace an engine's total with that of all. An engine that comes later only takes the result."""
        if self._total is None:
            self._own.append((backend, own))
            self.go_on()
        if self._total is None:
            self._total = self._sum()
        if getattr(self._total, "device", None) == own.device:
            own[...] = self._total
        else:
            backend.upload(own, self._total.get() if hasattr(self._total, "get") else self._total)

    def _sum(self) -> Array:
        """On one device it waits for nothing. Otherwise the sums pass through the host."""
        (backend, first), *others = self._own
        if any(each.device != backend.device for each, _ in others):
            return sum(_downloaded(*each) for each in self._own)
        if backend.device not in self._rooms:
            self._rooms[backend.device] = backend.new(first.shape, "float64")
        total = self._rooms[backend.device]
        total[...] = first
        for _, own in others:
            total += own
        return total


def _downloaded(backend: Backend, array: Array) -> Array:
    with backend.active():
        return backend.download(array)


@dataclass(frozen=True)
class _Link:
    """One engine's `Combine`."""

    joint: Joint
    backend: Backend
    name: str

    def __call__(self, kind: SumKind, sums: Array) -> None:
        if kind.total and self.joint.measured:
            self.joint.add(self.backend, sums[-1])

    def before_writing(self, grads: Descriptors, written: Sequence[bool] | None) -> None:
        if not self.joint.running and (self.joint.measured or self.joint.scaled):
            raise alone_error(self.name)
        if self.joint.running:
            self.joint.memory.check_gradients(self.backend, grads, written)
        if not self.joint.measured:  # Otherwise the others go on when this one has measured.
            self.joint.go_on()


def is_joined(engine: Engine) -> bool:
    return isinstance(engine.state.combine, _Link)
