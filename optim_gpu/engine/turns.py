"""Takes several engines' steps as one, on one thread."""

from __future__ import annotations

from collections.abc import Callable, Sequence


class Turns:
    """A step that needs the others to have come as far calls `go_on`, which takes the remaining ones from within it.

    So all have checked their gradients, or measured them, before the innermost writes anything.
    """

    def __init__(self) -> None:
        self._waiting: list[Callable[[], object]] = []
        self.running = False

    def run(self, steps: Sequence[Callable[[], object]]) -> None:
        """Within a run, the steps join it."""
        self._waiting[:0] = steps
        if self.running:
            return self.go_on()
        self._begin()
        try:
            self.running = True
            self.go_on()
        finally:
            self._waiting, self.running = [], False
            self._end()

    def go_on(self) -> None:
        while self._waiting:
            self._waiting.pop(0)()

    def _begin(self) -> None:
        """For a subclass that gathers something in each run."""

    def _end(self) -> None:
        """For a subclass that must let go of it."""


def check_count_of(optimizers: Sequence[object]) -> None:
    """Each step runs within the one before, and so takes some of Python's recursion limit."""
    if len(optimizers) > 32:
        raise ValueError(f"optimizers: expected at most 32, found {len(optimizers)}; give each rule one, with groups")


def alone_error(name: str) -> RuntimeError:
    return RuntimeError(f"step: this {name} shares its norm or scale in a Combined, so step that instead")


def check_agrees(name: str, own: object, shared: object, member: str) -> None:
    """For an option that a Combined has for all its optimizers."""
    if own is not None and own is not False and own is not shared and (type(own) is not float or own != shared):
        raise ValueError(f"{name}: expected it as an option of Combined, found it in {member}")
