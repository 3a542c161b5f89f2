"""Cuts a checkpoint to fit an optimizer that has other parameters, for ``strict=False``."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..arrays.descriptors import Array
from ..arrays.dtypes import FLOATS, computed, named, real_type
from ..engine.editing import magnitude
from ..engine.per_parameter import PerParameter
from ..formats import decoded, stored_as
from ..frontend.groups import ParamGroups
from ..options import Key
from ..rule import REMAINDER, SCALES, Rule
from . import Unread, as_saved, dtype_name, field, groups_by_key, values_of
from .spelling import read_option


def fitted(groups: ParamGroups, weights: Sequence[Array], saved: Mapping[str, Any]) -> tuple[dict[str, Any], list[Key]]:
    """Return a checkpoint of these groups and weights, and the keys for which the saved one had nothing.

    A group takes the saved options of its first parameter that was found, and keeps its own if there is none.
    """
    rule, keys, group_of = groups.common.rule, groups.params.keys, groups_by_key(saved)
    records, state = field(saved, "params", dict), field(saved, "state", dict)
    result: dict[str, Any] = {**saved, "params": {}, "state": {}, "param_groups": []}
    found = []
    for key, array in zip(keys, weights, strict=True):
        record: dict[str, Any] = {"shape": list(array.shape), "dtype": dtype_name(array.dtype), "unused": []}
        result["params"][key], result["state"][key] = record, {"step": 0}
        if key in group_of and key in records and _matches(records[key], record):
            record |= {"unused": field(records[key], "unused", list), "unmoved": records[key].get("unmoved")}
            result["state"][key] = _converted(rule, field(state, key, dict), records[key]["dtype"], record["dtype"])
            found.append(key)
    absent = {*keys} - {*found}
    for group in groups:
        own, loaded = as_saved(group.own_options()), [key for key in group.checked.keys if key not in absent]
        options = _for_keys(rule, group_of[loaded[0]], own, loaded, absent) if loaded else own
        result["param_groups"].append({**options, "params": list(group.checked.keys)})
    result["defaults"] = _for_keys(rule, field(saved, "defaults", dict), as_saved(groups.defaults), found, absent)
    if not found:  # State that all parameters share says nothing about other ones.
        result.pop("global_state", None)
    elif "global_state" in saved and state.keys() - {*found}:
        result["global_state"] = _in_proportion(rule, field(saved, "global_state", dict), state, found)
    return result, [key for key in keys if key in absent]


def _in_proportion(rule: Rule, numbers: Mapping[str, Any], state: Mapping[Key, Any], kept: list[Key]) -> dict[str, Any]:
    """Shrink the shared numbers that are `proportional_to` a state, since only the `kept` parameters keep theirs."""
    shrunk = dict(numbers)
    for each in rule.global_states:
        if each.proportional_to and isinstance(shrunk.get(each.name), float):
            sizes = {key: _magnitude(field(state, key, dict), each.proportional_to) for key in state}
            if total := sum(sizes.values()):
                shrunk[each.name] *= sum(sizes[key] for key in kept) / total
    return shrunk


def _magnitude(state: Mapping[str, Any], name: str) -> float:
    if not isinstance(state.get(name), np.ndarray | Unread):
        return 0
    values, scales = values_of(state[name]), values_of(state.get(name + SCALES))
    return magnitude(values if scales is None else decoded(stored_as("int8"), values, scales))


def _matches(saved: Any, live: Mapping[str, Any]) -> bool:
    """Whether two parameters have the same shape, and are both real or both complex."""
    dtype = field(saved, "dtype", str)
    alike = dtype in FLOATS and dtype.startswith("complex") == live["dtype"].startswith("complex")
    return alike and field(saved, "shape", list) == live["shape"]


def _converted(rule: Rule, state: Mapping[str, Any], old: str, new: str) -> dict[str, Any]:
    """Convert a parameter's saved state for weights that have another precision now."""
    if old == new:
        return dict(state)
    before, after = computed(named(old)), computed(named(new))
    dtypes = {before.name: after, real_type(before).name: real_type(after)}
    scalars = [each.name for each in rule.states if each.scalar]

    def convert(array: Any) -> Any:
        if not isinstance(array, np.ndarray | Unread) or (dtype := dtypes.get(dtype_name(array.dtype))) is None:
            return array
        return Unread(array.shape, dtype.name, lambda: values_of(array).astype(dtype), getattr(array, "verify", None))

    return {name: x if name in scalars else convert(x) for name, x in state.items() if name != REMAINDER}


def _for_keys(
    rule: Rule, saved: Mapping[str, Any], live: Mapping[str, Any], keys: list[Key], absent: set[Key]
) -> dict[str, Any]:
    """Return saved options whose dicts have the saved entries of `keys`, and the live entries of `absent` ones."""

    def read(options: Mapping[str, Any]) -> dict[str, PerParameter]:
        names = [name for name in rule.per_parameter if isinstance(options.get(name), Mapping | list)]
        values = {name: read_option(rule, name, options[name]) for name in names}
        return {each.name: each for each in PerParameter.among(values)}

    options, own = dict(saved), read(live)
    for name, option in read(saved).items():
        parts = list(option.only(keys).parts)
        for side, staying in enumerate(own[name].only(absent).parts if name in own else ()):
            if isinstance(parts[side], Mapping) and isinstance(staying, Mapping):
                parts[side] = {**staying, **parts[side]}
        options[name] = type(option)(parts).value
    return options
