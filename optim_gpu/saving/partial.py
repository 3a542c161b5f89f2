"""Cuts a checkpoint to fit an optimizer that has other parameters, for ``strict=False``."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..arrays.descriptors import FLOATS, computed, named, real_type
from ..engine.by_key import PARTS, mapped, parts_of
from ..engine.engine import Engine
from ..engine.storage import magnitude
from ..formats import decoded, stored_as
from ..options.table import Key
from ..rule import REMAINDER, SCALES, Rule
from .snapshot import Unread, carried, dtype_name, field
from .spelling import read_option


def fitted(engine: Engine, saved: Mapping[str, Any]) -> tuple[dict[str, Any], list[Any], list[Key]]:
    """A checkpoint of this optimizer's parameters and groups, groups that tell its state's formats, and what it lacks.

    A group takes the saved options of its first parameter that was found, and keeps its own if there is none.
    """
    params, described, state = engine.params, field(saved, "params", dict), field(saved, "state", dict)
    listed = field(saved, "param_groups", list)
    groups = {key: group for group in listed for key in field(group, "params", list)}
    found: dict[str, Any] = {**saved, "params": {}, "state": {}, "param_groups": []}
    lacking, scalars = [], [each.name for each in engine.rule.states if each.scalar]
    for key, weights in zip(params.keys, params.arrays.owners, strict=True):
        record: dict[str, Any] = {"shape": list(weights.shape), "dtype": dtype_name(weights.dtype), "unused": []}
        if key in groups and key in described and _matches(described[key], record):
            record |= {"unused": field(described[key], "unused", list), "unmoved": described[key].get("unmoved")}
            found["state"][key] = _converted(
                field({"state": state.get(key)}, "state", dict), described[key]["dtype"], record["dtype"], scalars
            )
        else:
            found["state"][key] = {"step": 0}
            lacking.append(key)
        found["params"][key] = record
    formats, absent = [], set(lacking)
    for group in params.groups:
        own, keys = carried(group.remaking()), [key for key in group.keys if key not in absent]
        options = _for_keys(engine, groups[keys[0]], own, keys, absent) if keys else own
        found["param_groups"].append({**options, "params": list(group.keys)})
        formats += [{**(own if key in absent else groups[key]), "params": [key]} for key in group.keys]
    present = [key for key in params.keys if key not in absent]
    if not present:  # State that all parameters share says nothing about other ones.
        found.pop("global_state", None)
    elif "global_state" in saved and state.keys() - {*present}:
        found["global_state"] = _in_proportion(engine.rule, field(saved, "global_state", dict), state, present)
    found["defaults"] = _for_keys(engine, field(saved, "defaults", dict), carried(params.defaults), present, absent)
    return found, formats, lacking


def _in_proportion(rule: Rule, numbers: Mapping[str, Any], state: Mapping[Key, Any], kept: list[Key]) -> dict[str, Any]:
    """The numbers that all parameters share, once only these keep their state."""
    found = dict(numbers)
    for each in rule.global_states:
        if (name := each.proportional_to) and isinstance(found.get(each.name), float):
            sizes = {key: _magnitude(field({"state": own}, "state", dict), name) for key, own in state.items()}
            if total := sum(sizes.values()):
                found[each.name] *= sum(sizes[key] for key in kept) / total
    return found


def _magnitude(state: Mapping[str, Any], name: str) -> float:
    if not isinstance(state.get(name), np.ndarray | Unread):
        return 0
    values, scales = (x.read() if isinstance(x, Unread) else x for x in (state[name], state.get(name + SCALES)))
    return magnitude(values if scales is None else decoded(stored_as("int8"), values, scales))


def _matches(saved: Any, live: Mapping[str, Any]) -> bool:
    dtypes = field(saved, "dtype", str), live["dtype"]
    alike = dtypes[0] in FLOATS and len({name.startswith("complex") for name in dtypes}) == 1
    return alike and field(saved, "shape", list) == live["shape"]


def _converted(state: Mapping[str, Any], old: str, new: str, scalars: list[str]) -> dict[str, Any]:
    """For weights that have another precision now."""
    if old == new:
        return dict(state)
    before, after = computed(named(old)), computed(named(new))
    dtypes = {before.name: after, real_type(before).name: real_type(after)}

    def convert(array: Any) -> Any:
        dtype = dtypes.get(dtype_name(array.dtype))
        if dtype is None:
            return array
        if isinstance(array, Unread):
            return array._replace(dtype=dtype.name, read=lambda: array.read().astype(dtype))
        return array.astype(dtype)

    arrays = {name for name, x in state.items() if isinstance(x, np.ndarray | Unread) and name not in scalars}
    return {name: convert(x) if name in arrays else x for name, x in state.items() if name != REMAINDER}


def _for_keys(
    engine: Engine, saved: Mapping[str, Any], live: Mapping[str, Any], keys: list[Key], absent: set[Key]
) -> dict[str, Any]:
    """Saved options whose dicts have the saved entries of these keys, and the live ones of those that are absent."""
    options = dict(saved)
    for name in [name for name in PARTS if isinstance(saved.get(name), Mapping | list)]:
        value = read_option(engine.rule, name, saved[name])
        own = read_option(engine.rule, name, live[name]) if isinstance(live.get(name), Mapping | list) else None
        others = iter([*parts_of(name, own), None, None])

        def cut(part: Any, others: Any = others) -> Any:
            other = next(others)
            if not isinstance(part, Mapping):
                return part
            stay = {key: x for key, x in other.items() if key in absent} if isinstance(other, Mapping) else {}
            return stay | {key: part[key] for key in keys if key in part}

        options[name] = mapped(name, value, cut)
    return options
