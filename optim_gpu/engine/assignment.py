"""Reads and sets one option of a whole optimizer on arrays. A refused value changes nothing."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..arrays.descriptors import is_array
from ..errors import FixedOptionError
from ..options.checks import check_scale
from ..options.table import FIXED, OUTSIDE_GROUPS
from ..plan.settings import common_settings
from ..scaler import LossScaler
from .engine import Engine
from .groups import check_factors, scheduled_value


def option(engine: Engine, name: str) -> Any:
    """The first group's value, which for a schedule is the next step's."""
    if name in OUTSIDE_GROUPS:
        return engine.grad_scale if name == "grad_scale" else engine.skip_nonfinite
    view = engine.params.groups[0].view
    if name not in view:  # It was deleted, which restores its default.
        engine.refresh()
    return scheduled_value(name, view[name], engine.state.calls) if callable(view[name]) else view[name]


def assign(engine: Engine, name: str, value: Any) -> None:
    """Set every group's value. Groups that are added later take it only if it must be the same in all."""
    params, store = engine.params, engine.state
    if name in FIXED:
        raise FixedOptionError.of(name)
    if name == "grad_scale" and value is engine.grad_scale and (store.scaler or is_array(value)):
        return  # as after `opt.grad_scale *= 2`
    if name == "grad_scale" and (store.scaler or isinstance(value, LossScaler)):
        raise FixedOptionError.of("a LossScaler as grad_scale", "its value is set by assigning to scaler.scale")
    if name == "skip_nonfinite" and store.scaler and not value:
        raise ValueError(f"skip_nonfinite: expected True beside a LossScaler, found {value!r}")
    params.edits.check()
    if not params.edits and engine.updates.overwrite(name, dict.fromkeys(range(len(params.groups)), value)):
        return

    scale, skips, defaults = engine.grad_scale, engine.skip_nonfinite, params.defaults
    if name == "grad_scale":
        scale = None if value is None else check_scale(value, params.device)
        if scale is not None and params.common.switches.scaled:  # No switch changes.
            store.grad_scale = scale
            return engine.updates.take_scale()
    elif name == "skip_nonfinite":
        skips = value
    elif name in ("clip_norm", "clip_scope"):
        clipping = {each: option(engine, each) for each in ("clip_norm", "clip_scope")} | {name: value}
        defaults = defaults | (clipping if name == "clip_scope" else {name: value})
    common = common_settings(engine.rule, defaults, scale, skips)
    edits = _edits(engine, name, value)
    for group, edit in zip(params.groups, edits, strict=True):
        with group.named_in_errors():
            group.check(common, {**group.view, **edit}, params.device)

    if name == "grad_scale":
        store.grad_scale = 1.0 if scale is None else scale
        engine.updates.take_scale()
    params.common, params.defaults = common, defaults
    params.edits.groups.update(range(len(params.groups)))
    for group, edit in zip(params.groups, edits, strict=True):
        group.common = common
        group.view.update(edit)


def _edits(engine: Engine, name: str, value: Any) -> list[dict[str, Any]]:
    """What each group takes."""
    params = engine.params
    if name == "lr_mult" and isinstance(value, Mapping):
        factors = check_factors(value, params.keys, "this optimizer")
        return [{name: {key: factors[key] for key in group.keys if key in factors}} for group in params.groups]
    return [{} if name in OUTSIDE_GROUPS else {name: value}] * len(params.groups)
