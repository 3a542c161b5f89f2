"""Options that are schedules: functions of the number of earlier steps, or tuples that have one."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..options.checks import non_negative, positive
from ..rule import Rule

#: A stand-in checks these against the other options. Nesterov then allows a momentum that passes 0.
LENIENT = ("lr", "momentum", "weight_decay")


def is_scheduled(value: object) -> bool:
    return callable(value) or (isinstance(value, tuple | list) and any(map(callable, value)))


def check_schedulable(rule: Rule, name: str) -> None:
    if name not in rule.schedulable:
        raise TypeError(f"{name}: expected a fixed value, since {rule.name} cannot follow a schedule for it; found one")


def scheduled_value(rule: Rule, name: str, schedule: Any, step: int) -> Any:
    def at_step(item: Any) -> Any:
        value = item(step) if callable(item) else item
        return value.item() if isinstance(value, np.ndarray) and value.ndim == 0 else value

    label = f"{name} from its schedule at {step}"
    value = at_step(schedule) if callable(schedule) else tuple(map(at_step, schedule))
    if name in LENIENT or value is None:
        return non_negative(label, value)
    return positive(label, value) if name == "grad_scale" else rule.all_options[name].check(label, value)


def stand_in(rule: Rule, name: str, schedule: Any) -> Any:
    """The value that takes a schedule's place while its group is checked."""
    return 1.0 if name in LENIENT and callable(schedule) else scheduled_value(rule, name, schedule, 0)
