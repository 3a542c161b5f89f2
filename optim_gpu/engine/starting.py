"""Gives a step function's state its starting values, where the caller passes zeros at step 1."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..arrays.descriptors import Descriptors
from ..backends.base import Backend, in_every_part
from ..plan.operands import KEPT, PARAM
from ..plan.settings import Settings

_INTEGERS = (int, np.integer)


def is_first(step: Any) -> bool:
    """Whether `step` is 1. An array on a GPU is not read, since that would synchronize."""
    if isinstance(step, np.ndarray):
        return step.size == 1 and step.item() == 1
    return isinstance(step, _INTEGERS) and bool(step == 1)


def check_can_start(name: str, value: Any, step: Any) -> None:
    """Refuse an option that gives state its first value, in a call that cannot tell whether it is the first."""
    if value and not isinstance(step, (*_INTEGERS, np.ndarray)):
        raise TypeError(
            f"step: expected the step's number on the host, since {name} applies at step 1; "
            f"found {'None' if step is None else type(step).__name__}. Or fill the state yourself, and leave {name} out"
        )


def start_state(settings: Settings, arrays: Descriptors, count: int, backend: Backend) -> None:
    """Fill in the zeros of `count` parameters' state, also of those whose first gradient comes later."""
    for k, state in enumerate(settings.rule.all_states, KEPT):
        value = state.first_value(settings.options)
        if not value and state.start != "param":
            continue
        for at in range(count):
            weights, array = (arrays.owners[row * count + at] for row in (PARAM, k))
            if array is None or (weights is None and state.start == "param"):
                continue
            with backend.active():
                given = backend.aligned(array)
                start = backend.aligned(weights) if state.start == "param" else in_every_part(value, array.dtype)
                np.copyto(given, start, casting="unsafe", where=given == 0)
                if given is not array:
                    backend.copy(array, given)
