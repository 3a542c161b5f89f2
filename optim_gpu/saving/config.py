"""Writes an optimizer's options as plain JSON. `spelling` reads them back."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from .. import schedules
from ..arrays.descriptors import is_array
from ..errors import shown
from ..frontend.controller import Controller
from ..options.checks import non_negative
from ..scaler import LossScaler

SCHEDULES = {name: getattr(schedules, name) for name in schedules.__all__}


def configuration(controller: Controller) -> dict[str, Any]:
    """A lone group's options stand at the top. Several groups list where they depart from the constructor's."""
    controller.take_edits()
    groups, backend = controller.groups, controller.engine.backend
    with backend.active():
        backend.wait()
        shared = plain_options(groups.views[0] if len(groups) == 1 else groups.inherited())
        config = {"type": controller.rule.type, **shared, "skip_nonfinite": controller.skip_nonfinite}
        config["grad_scale"] = plain("grad_scale", controller.grad_scale)
        if len(groups) > 1:
            config["param_groups"] = [
                {"params": list(group.checked.keys)}
                | {name: value for name, value in plain_options(group.view).items() if value != shared[name]}
                for group in groups
            ]
    return config


def plain_options(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: plain(name, value) for name, value in options.items() if name != "params"}


def plain(name: str, value: Any) -> Any:
    """A checked value as JSON, which has no infinity, no tuple, and no key but text."""
    if value is None or isinstance(value, bool | int | str):
        return value
    if is_array(value) and name in ("lr_mult", "bounds"):
        raise TypeError(f"{name}: expected numbers, which can be written down; found an array")
    if is_array(value):
        return non_negative(name, value.item())
    if isinstance(value, tuple | list):
        return [plain(name, each) for each in value]
    if isinstance(value, Mapping):
        pairs = [[key, plain(name, item)] for key, item in value.items()]
        return dict(pairs) if all(isinstance(key, str) for key in value) else pairs
    if isinstance(value, LossScaler):
        return {"type": "LossScaler", **value._arguments()}
    if type(value) in SCHEDULES.values():
        return {"type": type(value).__name__} | {field: plain(name, each) for field, each in vars(value).items()}
    if callable(value):
        raise TypeError(f"{name}: expected one of og.schedules, which can be written down; found {shown(value)}")
    return value if math.isfinite(value) else str(value)
