"""The exceptions, and how a message says where it arose."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator
from contextlib import contextmanager

_SHORT = reprlib.Repr()
_SHORT.maxlevel, _SHORT.maxstring, _SHORT.maxother = 2, 120, 120
_SHORT.maxlist = _SHORT.maxtuple = 8


class BuildError(RuntimeError):
    """A rule does not compile, or the native backend has no compiler or no place for what it builds."""


class CaptureError(RuntimeError, ValueError):
    """A call that a CUDA graph could not replay, or an edit that a replay would ignore."""

    @classmethod
    def needing_a_warm_up(cls) -> CaptureError:
        return cls(
            "a step can be captured in a CUDA graph only after an ordinary one with the same parameters, state and "
            "options, apart from their numbers, and with gradients of the same layouts for at least these parameters"
        )

    @classmethod
    def for_a_schedule(cls, name: str) -> CaptureError:
        return cls(
            f"a step with this schedule for {name} cannot be captured in a CUDA graph, which can follow only "
            "lr=og.schedules.table(schedule, steps) with bound gradients, or an lr that is a device array"
        )

    @classmethod
    def needing_a_bound_step(cls) -> CaptureError:
        return cls(
            "a step can be captured in a CUDA graph only straight after an ordinary one, with the same "
            "options and bound gradients. Rows among them need unique=True"
        )


class AveragedError(RuntimeError, ValueError):
    """A call that would change or save the weights or their state while the average stands in their place."""

    @classmethod
    def of(cls, call: str) -> AveragedError:
        return cls(f"{call}: expected it outside `with opt.averaged()`, where the weights are their average")


class ComplexError(TypeError, ValueError, RuntimeError):
    """A complex parameter for a rule that takes only real ones. torch's optimizers raise either of the last two."""


class RowError(IndexError, ValueError):
    """A row that a parameter does not have."""


class FixedOptionError(AttributeError, ValueError):
    """An assignment to an option that only the constructor takes."""

    @classmethod
    def of(cls, name: str, advice: str = "pass it to the constructor") -> FixedOptionError:
        return cls(f"{name}: it is fixed at construction, and cannot be assigned; {advice}")


def shown(value: object) -> str:
    """A caller's value for a message: its `repr`, cut so that a large or deeply nested one stays short."""
    text = _SHORT.repr(value)
    return text if len(text) <= 300 else f"{text[:300]}..."


@contextmanager
def errors_naming(place: str) -> Iterator[None]:
    """Says where a refusal arose."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if type(error) not in (TypeError, ValueError):  # a schedule's own
            raise
        raise type(error)(f"{place}: {error}").with_traceback(error.__traceback__) from None
