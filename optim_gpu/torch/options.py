"""Reads the engine's options out of torch's `param_groups`. Keys that name none of them are left alone."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from numbers import Real
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..arrays.descriptors import HOST, Array
from ..engine.by_key import PARTS, for_all, goes_by_key, has_arrays, mapped, parts_of, with_known_keys
from ..errors import CaptureError, errors_naming
from ..options.attributes import check_alike
from ..options.checks import check_rate, check_scale, items_of
from ..options.table import DEFAULT, OUTSIDE_GROUPS, SAME_IN_ALL_GROUPS, SHARED, Key, Switches
from ..plan.checks import check_rates_by_element
from ..plan.settings import Settings, common_settings, settle
from ..rule import Options, Rule
from ..scaler import LossScaler
from .tensors import check_steppable, device_number, is_capturing, is_plain, layout_of, name_of, view

#: torch's choices of implementation. `fused` only tells GradScaler, and `differentiable` is refused.
IMPLEMENTATIONS = ("foreach", "fused", "capturable", "differentiable")
#: Stands for a one-element GPU tensor, which is read there when the step runs.
ON_GPU: Any = object()
#: torch takes 0 and 1 for these too.
_FLAGS = {"maximize", "nesterov", "amsgrad", "centered", "decoupled_weight_decay"}
WHOLE = ("grad_scale", "skip_nonfinite", "convention", *SAME_IN_ALL_GROUPS)


class GroupValues(NamedTuple):
    """A group's checked options."""

    settings: Settings
    lr: Any  #: a number, or ON_GPU


class Spread:
    """A tensor in `lr_mult` or `bounds`, which is read where it lies. It equals itself while it has not moved."""

    def __init__(self, key: str, tensor: Tensor) -> None:
        if not is_plain(tensor) or not tensor.is_floating_point():
            check_steppable(tensor, key)
            raise TypeError(f"{key}: expected a real tensor, found {tensor.dtype}")
        self._tensor, self._place = tensor, (id(tensor), tensor.data_ptr(), layout_of(tensor))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Spread) and self._place == other._place

    @cached_property
    def array(self) -> Array:
        return view(self._tensor.detach(), keep=True)


def spellings(rule: Rule, renamed: Mapping[str, str]) -> dict[str, str]:
    """Our names by their keys in a group."""
    ours = ("lr", "grad_scale", "skip_nonfinite", "differentiable", *rule.all_options)
    return {name: name for name in ours if name not in renamed.values()} | dict(renamed)


def read(rule: Rule, group: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    return {names[key]: frozen(rule, key, value) for key, value in group.items() if key in names}


def storable(rule: Rule, key: str, value: Any) -> Any:
    """An option in a form that `torch.load` takes, where it came as an array, a dtype or from a config library."""
    if key == "state_dtype" and not isinstance(value, str | torch.dtype | None):
        return SHARED[key].check(key, value)
    if isinstance(value, Mapping):
        return value if isinstance(value, dict) else dict(value)
    several = key == "bounds" or isinstance(getattr(rule.all_options.get(key), "default", None), tuple)
    return tuple(items) if several and not isinstance(value, list) and (items := items_of(value)) else value


def frozen(rule: Rule, key: str, value: Any) -> Any:
    """A value that no later edit can reach, and that compares cheaply."""
    if type(value) in (float, bool, int, str) or value is None:
        return bool(value) if key in _FLAGS and value in (0, 1) else value
    if key in PARTS and parts_of(key, value := storable(rule, key, value)):
        return mapped(key, value, partial(_frozen_part, key))
    if type(value) is tuple and {*map(type, value)} == {float}:
        return value
    if isinstance(value, tuple | list) or isinstance(value := storable(rule, key, value), tuple):
        return tuple([frozen(rule, key, each) for each in value])
    return _frozen_item(key, value)


def _frozen_part(key: str, part: Any) -> Any:
    if isinstance(part, Mapping):
        plain = {*map(type, part.values())} <= {float, int}
        return dict(part) if plain else {each: _frozen_part(key, item) for each, item in part.items()}
    return Spread(key, part) if isinstance(part, Tensor) and part.numel() != 1 else _frozen_item(key, part)


def _frozen_item(key: str, value: Any) -> Any:
    if isinstance(value, Tensor | np.ndarray):
        if (size := math.prod(value.shape)) != 1:
            raise ValueError(f"{key}: expected a number or a tensor of one element, found {size} elements")
        if (on_gpu := getattr(value, "is_cuda", False)) and key in ("lr", "grad_scale"):
            return ON_GPU
        if on_gpu and is_capturing(device_number(value)):
            raise CaptureError(f"{key}: expected a number in a CUDA graph, which reads only lr from a tensor")
        return value.item()
    if isinstance(value, LossScaler):
        raise TypeError(f"{key}: expected a number or a tensor, found a LossScaler; use torch.amp.GradScaler")
    if callable(value) and not isinstance(value, type):
        raise TypeError(f"{key}: expected a value, found a schedule; use torch.optim.lr_scheduler")
    return name_of(value) if isinstance(value, torch.dtype) else dict(value) if isinstance(value, Mapping) else value


def checked(
    rule: Rule, given: Sequence[Mapping[str, Any]], keys: Sequence[Key], scaled: bool = False
) -> tuple[Settings, list[GroupValues]]:
    """What all groups share, and each one's values. In torch, the first stands in every group, so they must agree."""
    groups, shared = [], dict[str, Any]()
    latest: dict[str, tuple[Any, Any]] = {}

    def checked_keys(name: str, value: Any) -> Any:
        """Groups mostly share the constructor's dicts."""
        if name not in latest or value != latest[name][0]:
            latest[name] = value, with_known_keys(name, mapped(name, value, _with_arrays), keys, "this optimizer")
        return latest[name][1]

    for number, options in enumerate(given):
        with errors_naming(f"param_groups[{number}]"):
            groups.append(values := _values(rule, dict(options), checked_keys))
            own = {name: options.get(name) for name in WHOLE}
            own |= {"clip_norm": options.get("clip_norm")} if values.settings.options.clip_scope == "global" else {}
            for name, value in own.items():
                if shared.setdefault(name, value) != value and (shared[name] or value):
                    raise ValueError(
                        f"{name}: expected {shared[name]!r} as in the other groups, since it belongs to the whole "
                        f"optimizer; found {value!r}"
                    )
    shared = {name: value for name, value in shared.items() if value is not None}
    common = common_settings(rule, shared, shared.get("grad_scale", scaled), shared.get("skip_nonfinite", False))
    # Every device and rank takes part in the sum of the norms, whichever groups it holds.
    measured = Switches(measured=any(each.settings.switches.measured for each in groups))
    return replace(common, switches=common.switches.joined(measured)), groups


def _values(rule: Rule, options: dict[str, Any], checked_keys: Callable[[str, Any], Any]) -> GroupValues:
    """An `lr_mult` or `bounds` with dicts or arrays stays among the settings' options."""
    if options.pop("differentiable", False):
        raise ValueError("differentiable: expected False, since autograd cannot see into a fused step; found True")
    lr, scale = options.pop("lr", DEFAULT), options.get("grad_scale")
    if lr not in (DEFAULT, ON_GPU):
        check_rate(lr, HOST, rule.check_lr)
    if scale not in (None, ON_GPU):
        check_scale(scale, HOST)
    given = {name: options[name] for name in PARTS if name in options}
    keyed = {name: checked_keys(name, x) for name, x in given.items() if goes_by_key(name, mapped(name, x, _as_array))}
    if has_arrays("lr_mult", keyed.get("lr_mult")):
        check_rates_by_element(rule)
    options |= {name: for_all(name, value) for name, value in keyed.items()}
    for name in options.keys() & WHOLE:
        if name in OUTSIDE_GROUPS or options[name] is None:
            del options[name]
    settings = settle(rule, options)
    if keyed:
        settings = replace(settings, options=Options(**vars(settings.options) | keyed))
    return GroupValues(settings, settings.default_lr if lr is DEFAULT else lr)


def _with_arrays(part: Any) -> Any:
    if isinstance(part, Mapping):
        return {key: _with_arrays(item) for key, item in part.items()}
    return _as_array(part)


def _as_array(part: Any) -> Any:
    return part.array if isinstance(part, Spread) else part


def rekeyed(group: Mapping[str, Any], new_key: Callable[[Any], Any]) -> dict[str, Any]:
    """A group's options that have dicts by key, with each key replaced."""

    def change(part: Any) -> Any:
        return {new_key(key): item for key, item in part.items()} if isinstance(part, Mapping) else part

    return {name: mapped(name, group[name], change) for name in PARTS if dicts_in({name: group.get(name)})}


def with_tensors(group: Mapping[str, Any]) -> dict[str, Any]:
    """A group's options that have a tensor with a number for each element."""

    def has_one(part: Any) -> bool:
        return (
            any(map(has_one, part.values()))
            if isinstance(part, Mapping)
            else isinstance(part, Tensor) and part.numel() != 1
        )

    return {name: group[name] for name in PARTS if any(map(has_one, parts_of(name, group.get(name))))}


def dicts_in(group: Mapping[str, Any]) -> list[Mapping[Any, Any]]:
    return [part for name in PARTS for part in parts_of(name, group.get(name)) if isinstance(part, Mapping)]


def check_assignable(name: str, value: Any, by_group: Sequence[Any]) -> None:
    """Refuse a value that would wipe out a difference between groups. A dict by key says itself how they differ."""
    if not dicts_in({name: value}):
        check_alike(name, by_group)


def frame(common: Settings, groups: Sequence[GroupValues]) -> object:
    """What an engine cannot take up as an edit."""
    fixed = attrgetter("clip_scope", *(name for name in common.rule.fixed if name != "backend"))
    by_group = [(fixed(x.settings.options), x.settings.switches.narrowest, x.lr is ON_GPU) for x in groups]
    return common.switches, common.numbers, by_group


def check_keys_are_names(given: Sequence[Mapping[str, Any]]) -> None:
    """For ranks that hold different parameters."""
    for name in PARTS:
        keys = (key for options in given for part in dicts_in({name: options.get(name)}) for key in part)
        for key in (key for key in keys if not isinstance(key, str)):
            raise ValueError(f"{name}: expected names, since each rank counts its own parameters; found {key!r}")


def with_a_factor(groups: Sequence[Mapping[str, Any]]) -> list[int]:
    """The groups whose `lr_mult` is a number other than 1."""
    factors = [group.get("lr_mult") for group in groups]
    return [number for number, factor in enumerate(factors) if isinstance(factor, Real) and factor != 1]


def check_no_factor(groups: Sequence[Mapping[str, Any]]) -> None:
    """For an optimizer that was not told whose key `lr_mult` is. mmengine and Megatron multiply theirs into `lr`."""
    for number in with_a_factor(groups):
        raise ValueError(
            f"param_groups[{number}]: lr_mult: found {groups[number]['lr_mult']!r}, which may be in the group's lr "
            "already. Pass the constructor lr_mult=None to leave that key alone, or lr_mult=1 to multiply lr by it"
        )
