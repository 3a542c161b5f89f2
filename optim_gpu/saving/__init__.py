"""Writes an optimizer down: its options as plain JSON, and its checkpoint, which docs/reference.md describes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

from .. import schedules
from ..arrays.descriptors import Array, is_array
from ..backends.base import MOVED, STEPS, USED
from ..engine.per_parameter import PER_PARAMETER, varying
from ..engine.state import used_bit
from ..errors import AveragedError, shown
from ..frontend import Controller
from ..frontend.groups import is_scheduled
from ..options import Key
from ..options.checks import non_negative
from ..scaler import LossScaler

SCHEDULES = {name: getattr(schedules, name) for name in schedules.__all__}


def configuration(controller: Controller) -> dict[str, Any]:
    """Return the options as JSON. With several groups, each lists only those that differ from the constructor's."""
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
    """Convert a checked value to JSON, which has no infinity, no tuple, and no key but text."""
    if value is None or isinstance(value, bool | int | str):
        return value
    if is_array(value) and name in PER_PARAMETER:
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
        arguments = {field: plain(name, each) for field, each in vars(value).items() if not field.startswith("_")}
        return {"type": type(value).__name__} | arguments
    if callable(value):
        raise TypeError(f"{name}: expected one of og.schedules, which can be written down; found {shown(value)}")
    return value if math.isfinite(value) else str(value)


VERSION = 1
COMBINED = "Combined"  #: the type of a checkpoint that holds several
#: These stand for a schedule, and for an `lr_mult` or `bounds` with arrays. Like the weights, those are the caller's.
SCHEDULE, ARRAYS = MARKERS = "schedule", "arrays"
T = TypeVar("T")
#: NumPy takes microseconds to spell a dtype.
dtype_name: Callable[[Any], str] = lru_cache(maxsize=32, typed=True)(str)


class Unread(NamedTuple):
    """An array in a file. It takes no memory until its shape and dtype have been accepted."""

    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], Array]
    verify: Callable[[], None] | None = None  #: raises ValueError if its bytes are not those that were saved
    read_into: Callable[[Array], None] | None = None  #: fills a NumPy array in C order, of this shape and dtype


def values_of(array: Array | Unread) -> Array:
    """Read an array, unless it is in memory. Holding all of a file's arrays would cost much time in page faults."""
    return array.read() if isinstance(array, Unread) else array


def groups_by_key(saved: Mapping[str, Any]) -> dict[Key, Mapping[str, Any]]:
    """Return the saved options of each of a checkpoint's parameters."""
    return {key: group for group in field(saved, "param_groups", list) for key in field(group, "params", list)}


def snapshot(controller: Controller, copy: bool) -> dict[str, Any]:
    """Take a checkpoint. Without `copy`, its arrays may be the live ones, and the caller holds the lock meanwhile."""
    with controller.lock, controller.engine.backend.active():
        groups, store, backend = controller.groups, controller.engine.state, controller.engine.backend
        if controller.averaging:  # The weights that are saved beside it would be their average.
            raise AveragedError.of("save, state_dict or pickle")
        controller.take_edits()
        backend.wait()
        store.update_fresh_copies()
        counts = [] if store.counts is None else backend.download(store.counts).tolist()
        saved: dict[str, Any] = {
            "format_version": VERSION,
            "type": store.rule.type,
            "calls": controller.calls,
            "skip_nonfinite": controller.skip_nonfinite,
            **as_saved({"grad_scale": controller.grad_scale}),
            "streak": int(store.scaling.streak) if store.scaling else 0,
            "defaults": as_saved(groups.defaults),
            "param_groups": [{"params": list(each.checked.keys), **as_saved(each.own_options())} for each in groups],
        }
        if views := store.global_views():
            saved["global_state"] = {name: plain(name, float(view)) for name, view in views.items()}
        saved |= {"params": {}, "state": {}}
        for at, (key, entry) in enumerate(zip(groups.params.keys, store.entries, strict=True)):
            count, weights = counts[at] if at < len(counts) else (0, 0), entry.weights
            names = [name for name in entry.names if (name, at) not in store.unloaded]
            unused = [name for name in names if used_bit(name) & ~count[USED]]
            saved["params"][key] = {"shape": list(weights.shape), "dtype": dtype_name(weights.dtype), "unused": unused}
            if not count[USED] & MOVED and not store.rule.copies.isdisjoint(names):
                saved["params"][key]["unmoved"] = True
            saved["state"][key] = state = {"step": count[STEPS]}
            for name in names:
                values = backend.download(entry.state[name])
                state[name] = values.copy() if copy and values is entry.state[name] else values
    return saved


def as_saved(options: Mapping[str, Any]) -> dict[str, Any]:
    """Convert options to a checkpoint's JSON, with markers for schedules and arrays."""
    return plain_options({name: marker(name, value) or value for name, value in options.items()})


def marker(name: str, value: Any) -> str | None:
    """Return the word that a checkpoint has in place of this value, or None if it has the value itself."""
    if is_scheduled(value):
        return SCHEDULE
    return ARRAYS if any(each.has_arrays for each in varying({name: value})) else None


def check_type(saved: Mapping[str, Any], expected: str) -> None:
    """Check a checkpoint's version, and that it is one of this kind of optimizer."""
    check_version(field(saved, "format_version", int))
    if saved.get("type") != expected:
        raise ValueError(f"expected a checkpoint of {expected}, found one of {shown(saved.get('type'))}")


def check_version(version: object) -> None:
    if type(version) is not int or not 1 <= version <= VERSION:
        newer = type(version) is int and version > VERSION
        raise ValueError(
            f"expected format version {VERSION}, found {shown(version)}" + newer * ", from a newer optim_gpu"
        )


def field(record: object, name: Key, kind: type[T]) -> T:
    """Read a field of a checkpoint, which anyone may have written."""
    value = record.get(name) if isinstance(record, Mapping) else None
    if not isinstance(value, kind):
        raise ValueError(f"expected a checkpoint of optim_gpu, found {type(value).__name__} under {name!r}")
    return value
