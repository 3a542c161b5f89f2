"""Cuts a checkpoint to fit an optimizer that has other parameters, for ``strict=False``."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..arrays.descriptors import FLOATS, Array, computed, named, real_type
from ..engine.editing import magnitude
from ..engine.per_parameter import PerParameter
from ..formats import decoded, stored_as
from ..frontend.groups import ParamGroups
from ..options import Key
from ..rule import REMAINDER, SCALES, Rule
from . import Unread, carried, dtype_name, field
from .spelling import read_option


def fitted(
    groups: ParamGroups, weights: Sequence[Array], saved: Mapping[str, Any]
) -> tuple[dict[str, Any], list[Any], list[Key]]:
    """Return a checkpoint of these groups and weights, groups that tell its state's formats, and the keys it lacked.

    A group takes the saved options of its first parameter that was found, and keeps its own if there is none.
    """
    rule, keys, described, state = (
        groups.common.rule,
        groups.params.keys,
        field(saved, "params", dict),
        field(saved, "state", dict),
    )
    listed = field(saved, "param_groups", list)
    group_of = {key: group for group in listed for key in field(group, "params", list)}
    found: dict[str, Any] = {**saved, "params": {}, "state": {}, "param_groups": []}
    lacking, scalars = [], [each.name for each in rule.states if each.scalar]
    for key, array in zip(keys, weights, strict=True):
        record: dict[str, Any] = {"shape": list(array.shape), "dtype": dtype_name(array.dtype), "unused": []}
        if key in group_of and key in described and _matches(described[key], record):
            record |= {"unused": field(described[key], "unused", list), "unmoved": described[key].get("unmoved")}
            found["state"][key] = _converted(
                field({"state": state.get(key)}, "state", dict), described[key]["dtype"], record["dtype"], scalars
            )
        else:
            found["state"][key] = {"step": 0}
            lacking.append(key)
        found["params"][key] = record
    formats, absent = [], set(lacking)
    for group in groups:
        own, loaded = carried(group.own_options()), [key for key in group.checked.keys if key not in absent]
        options = _for_keys(rule, group_of[loaded[0]], own, loaded, absent) if loaded else own
        found["param_groups"].append({**options, "params": list(group.checked.keys)})
        formats += [{**(own if key in absent else group_of[key]), "params": [key]} for key in group.checked.keys]
    present = [key for key in keys if key not in absent]
    if not present:  # State that all parameters share says nothing about other ones.
        found.pop("global_state", None)
    elif "global_state" in saved and state.keys() - {*present}:
        found["global_state"] = _in_proportion(rule, field(saved, "global_state", dict), state, present)
    found["defaults"] = _for_keys(rule, field(saved, "defaults", dict), carried(groups.defaults), present, absent)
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
    """Convert a parameter's saved state for weights that have another precision now."""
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
    rule: Rule, saved: Mapping[str, Any], live: Mapping[str, Any], keys: list[Key], absent: set[Key]
) -> dict[str, Any]:
    """Saved options whose dicts have the saved entries of these keys, and the live ones of those that are absent."""

    def read(options: Mapping[str, Any]) -> dict[str, PerParameter]:
        given = {
            name: x for name, x in options.items() if name in ("lr_mult", "bounds") and isinstance(x, Mapping | list)
        }
        return {each.name: each for each in PerParameter.among({x: read_option(rule, x, given[x]) for x in given})}

    options, own = dict(saved), read(live)
    for name, option in read(saved).items():
        parts = list(option.only(keys).parts)
        for side, staying in enumerate(own[name].only(absent).parts if name in own else ()):
            if isinstance(parts[side], Mapping) and isinstance(staying, Mapping):
                parts[side] = {**staying, **parts[side]}
        options[name] = type(option)(parts).value
    return options
