"""Reads and sets one option of a whole optimizer on arrays. A refused value changes nothing."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from ..arrays.descriptors import is_array
from ..errors import FixedOptionError, shown
from ..options.attributes import check_alike
from ..options.checks import check_rate, check_scale
from ..options.table import OUTSIDE_GROUPS
from ..plan.settings import common_settings
from ..scaler import LossScaler
from .by_key import narrowed, parts_of, with_known_keys
from .edits import Edits
from .engine import Engine
from .parameters import Parameters
from .scheduling import check_schedulable, is_scheduled, scheduled_value


def option(engine: Engine, name: str) -> Any:
    """The first group's value, which for a schedule is the next step's."""
    value = _as_given(engine, name)
    return scheduled_value(engine.rule, name, value, engine.state.calls) if is_scheduled(value) else value


def _as_given(engine: Engine, name: str) -> Any:
    if name in OUTSIDE_GROUPS:
        return engine.grad_scale if name == "grad_scale" else engine.skip_nonfinite
    view = engine.params.groups[0].view if engine.params.groups else engine.params.inherited()
    if name not in view:  # It was deleted, which restores its default.
        engine.refresh()
    return view[name]


def check_assignable(engines: Iterable[Engine], name: str, value: Any) -> None:
    """Refuse a caller's assignment that would wipe out a difference between the groups of these engines.

    A dict by key says itself how they differ.
    """
    by_key = any(isinstance(part, Mapping) for part in parts_of(name, value))
    if name not in OUTSIDE_GROUPS and not by_key:
        check_alike(name, [view.get(name) for x in engines if name not in x.rule.fixed for view in x.params.views])


def assign(engine: Engine, name: str, value: Any) -> None:
    """Set every group's value. Later groups take it only if it must be the same in all, or if there is none yet."""
    params, store = engine.params, engine.state
    if name in engine.rule.fixed:
        raise FixedOptionError.of(name)
    if name == "grad_scale" and value is engine.grad_scale and (store.scaler or is_array(value)):
        return  # as after `opt.grad_scale *= 2`
    if name == "grad_scale" and (store.scaler or isinstance(value, LossScaler)):
        raise FixedOptionError.of("a LossScaler as grad_scale", "its value is set by assigning to scaler.scale")
    if name == "skip_nonfinite" and store.scaler and not value:
        raise ValueError(f"skip_nonfinite: expected True beside a LossScaler, found {shown(value)}")
    if name in params.edits.guarded:
        engine.updates.check_against_state(name, dict.fromkeys(range(len(params.groups)), value))
    if name == "lr" and params.groups:
        return _set_rate(engine, value)
    params.edits.check()
    if params.edits.only_rates and engine.updates.overwrite(name, dict.fromkeys(range(len(params.groups)), value)):
        return

    scale, skips, defaults = engine.grad_scale, engine.skip_nonfinite, params.defaults
    if name == "grad_scale":
        scale = value if value is None or callable(value) else check_scale(value, params.device)
        if scale is not None and params.common.switches.scaled:  # No switch changes.
            return _set_scale(engine, scale)
    elif name == "skip_nonfinite":
        skips = value
    elif name in ("clip_norm", "clip_scope"):
        clipping = {each: _as_given(engine, each) for each in ("clip_norm", "clip_scope")} | {name: value}
        defaults = defaults | (clipping if name == "clip_scope" else {name: value})
    elif not params.groups:
        defaults = defaults | {name: value}
    common = common_settings(engine.rule, defaults, scale, skips)
    if not params.groups:
        defaults = Parameters(common, [], defaults, Edits(), params.device).defaults
    value = with_known_keys(name, value, params.keys, "this optimizer")
    edits = [{} if name in OUTSIDE_GROUPS else {name: narrowed(name, value, group.keys)} for group in params.groups]
    for group, edit in zip(params.groups, edits, strict=True):
        with group.named_in_errors():
            group.check(common, {**group.view, **edit}, params.device)

    if name == "grad_scale":
        _set_scale(engine, scale)
    params.common, params.defaults = common, defaults
    params.edits.groups.update(range(len(params.groups)))
    for group, edit in zip(params.groups, edits, strict=True):
        group.common = common
        group.view.update(edit)


def _set_rate(engine: Engine, lr: Any) -> None:
    """As an edit, since that lets ``opt.lr *= 0.5`` write to an array after a capture."""
    if callable(lr):
        check_schedulable(engine.rule, "lr")
    else:
        lr = check_rate(lr, engine.backend.device)
    for view in engine.params.views:
        view["lr"] = lr


def _set_scale(engine: Engine, scale: Any) -> None:
    store = engine.state
    store.scale_schedule = scale if callable(scale) else None
    store.grad_scale = 1.0 if scale is None or callable(scale) else scale
    engine.updates.take_scale()
