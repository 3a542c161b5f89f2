"""Reads the engine's options out of torch's `param_groups`. Keys that name none of them are left alone."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..arrays.descriptors import Array
from ..arrays.layouts import HOST
from ..engine.per_parameter import PerParameter, check_rule_takes, varying
from ..errors import CaptureError, errors_naming
from ..options import DEFAULT, OUTSIDE_GROUPS, SAME_IN_ALL_GROUPS, SHARED, Key
from ..options.checks import check_rate, check_scale, flag, items_of
from ..plan.settings import Settings, settle
from ..rule import Rule
from ..scaler import LossScaler
from .tensors import check_steppable, device_number, is_capturing, is_plain, layout_of, name_of, view

#: torch's choices of implementation. `fused` only tells GradScaler, and `differentiable` is refused.
IMPLEMENTATIONS = ("foreach", "fused", "capturable", "differentiable")
#: Stands for a one-element GPU tensor, which is read there when the step runs.
ON_GPU: Any = object()
#: torch takes 0 and 1 for these too.
_FLAGS = {"maximize", "nesterov", "amsgrad", "centered", "decoupled_weight_decay"}
#: The options that belong to the whole optimizer, and stand in every group. So does a global `clip_norm`.
WHOLE = ("grad_scale", "skip_nonfinite", "convention", *SAME_IN_ALL_GROUPS)


class GroupValues(NamedTuple):
    """A group's checked options."""

    settings: Settings
    lr: Any  #: a number, or ON_GPU
    per_parameter: Sequence[PerParameter] = ()


class _TensorOption:
    """A tensor in `lr_mult`, `bounds` or `l1`, which is read where it lies. It equals itself while it has not moved."""

    def __init__(self, key: str, tensor: Tensor) -> None:
        if not is_plain(tensor) or not tensor.is_floating_point():
            check_steppable(tensor, key)
            raise TypeError(f"{key}: expected a real tensor, found {tensor.dtype}")
        self._tensor, self._place = tensor, (id(tensor), tensor.data_ptr(), layout_of(tensor))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _TensorOption) and self._place == other._place

    @cached_property
    def array(self) -> Array:
        return view(self._tensor.detach(), keep=True)


def read(rule: Rule, group: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    """A group's options as they are now, under our names."""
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
    if key in rule.per_parameter:
        for each in PerParameter.among({key: storable(rule, key, value)}):
            is_plain_data = {*map(type, each.items)} <= {float, int}
            return (each.with_dicts(dict) if is_plain_data else each.with_items(partial(_frozen_part, key))).value
    if type(value) is tuple and {*map(type, value)} == {float}:
        return value
    if isinstance(value, tuple | list) or isinstance(value := storable(rule, key, value), tuple):
        return tuple([frozen(rule, key, each) for each in value])
    return _frozen_item(key, value)


def _frozen_part(key: str, item: Any) -> Any:
    return _TensorOption(key, item) if isinstance(item, Tensor) and item.numel() != 1 else _frozen_item(key, item)


def _frozen_item(key: str, value: Any) -> Any:
    if isinstance(value, Tensor | np.ndarray):
        if (size := math.prod(value.shape)) != 1:
            raise ValueError(f"{key}: expected a number or a tensor of one element, found {size} elements")
        on_gpu = getattr(value, "is_cuda", False)
        if on_gpu and key in ("lr", "grad_scale"):
            return ON_GPU
        if on_gpu and is_capturing(device_number(value)):
            raise CaptureError(f"{key}: expected a number in a CUDA graph, which reads only lr from a tensor")
        return value.item()
    if isinstance(value, LossScaler):
        raise TypeError(f"{key}: expected a number or a tensor, found a LossScaler; use torch.amp.GradScaler")
    if callable(value) and not isinstance(value, type):
        raise TypeError(f"{key}: expected a value, found a schedule; use torch.optim.lr_scheduler")
    if isinstance(value, torch.dtype):
        return name_of(value)
    return dict(value) if isinstance(value, Mapping) else value


def checked(rule: Rule, given: Sequence[Mapping[str, Any]], keys: Sequence[Key], only_names: bool) -> list[GroupValues]:
    """Check groups' options, as `read` gave them. With `only_names`, no dict may have a position as a key."""
    groups, shared = [], dict[str, Any]()
    latest: dict[str, tuple[Any, list[PerParameter]]] = {}

    def per_parameter(options: Mapping[str, Any]) -> Iterator[PerParameter]:
        """Check the dicts and arrays. Groups mostly share the constructor's, which are checked once."""
        for each in PerParameter.among(options, rule):
            if each.name not in latest or each.value != latest[each.name][0]:
                if only_names:
                    _check_keys_are_names(each)
                arrays = each.with_items(lambda item: item.array if isinstance(item, _TensorOption) else item)
                found = varying({each.name: arrays.value})
                latest[each.name] = each.value, [x.checked(keys, "this optimizer") for x in found]
            yield from latest[each.name][1]

    for number, options in enumerate(given):
        with errors_naming(f"param_groups[{number}]"):
            groups.append(values := _values(rule, dict(options), [*per_parameter(options)]))
            names = (*WHOLE, "clip_norm") if values.settings.options.clip_scope == "global" else WHOLE
            for name in names:
                value = options.get(name)
                if shared.setdefault(name, value) != value and (shared[name] or value):
                    raise ValueError(
                        f"{name}: expected {shared[name]!r} as in the other groups, since it belongs to the whole "
                        f"optimizer; found {value!r}"
                    )
    return groups


def _values(rule: Rule, options: dict[str, Any], per_parameter: list[PerParameter]) -> GroupValues:
    if options.pop("differentiable", False):
        raise ValueError("differentiable: expected False, since autograd cannot see into a fused step; found True")
    lr, scale = options.pop("lr", DEFAULT), options.get("grad_scale")
    if lr not in (DEFAULT, ON_GPU):
        lr = check_rate(lr, HOST, rule.check_lr)
    if scale not in (None, ON_GPU):
        check_scale(scale, HOST)
    if options.get("skip_nonfinite") is not None:
        flag("skip_nonfinite", options["skip_nonfinite"])
    check_rule_takes(rule, per_parameter)
    options |= {each.name: each.common for each in per_parameter}
    for name in options.keys() & WHOLE:
        if name in OUTSIDE_GROUPS or options[name] is None:
            del options[name]
    settings = settle(rule, options)
    return GroupValues(settings, settings.default_lr if lr is DEFAULT else lr, per_parameter)


def _check_keys_are_names(option: PerParameter) -> None:
    for key in (key for by_key in option.dicts for key in by_key if not isinstance(key, str)):
        raise ValueError(f"{option.name}: expected names, since each rank counts its own parameters; found {key!r}")


def rekeyed(group: Mapping[str, Any], new_key: Callable[[Any], Any], rule: Rule | None = None) -> dict[str, Any]:
    """A group's options that have dicts by key, with each key replaced."""
    having = (each for each in PerParameter.among(group, rule) if each.dicts)
    return {x.name: x.with_dicts(lambda by_key: {new_key(k): item for k, item in by_key.items()}).value for x in having}


def with_tensors(group: Mapping[str, Any], rule: Rule | None = None) -> dict[str, Any]:
    """A group's options that have a tensor with a number for each element."""
    options = PerParameter.among(group, rule)
    having = (x for x in options if any(isinstance(i, Tensor) and i.numel() != 1 for i in x.items))
    return {each.name: group[each.name] for each in having}


def dicts_in(group: Mapping[str, Any], rule: Rule | None = None) -> list[Mapping[Any, Any]]:
    """The dicts by key among a group's options."""
    return [by_key for each in PerParameter.among(group, rule) for by_key in each.dicts]


def keys_of(groups: Sequence[Mapping[str, Any]]) -> list[Key]:
    """The parameters' names if each has its own, else their positions."""
    count = sum(len(group["params"]) for group in groups)
    names = [name for group in groups for name in group.get("param_names", ())]
    return names if len(names) == len({*names}) == count else [*range(count)]


def by_keys(
    options: Sequence[Mapping[str, Any]], groups: Sequence[Mapping[str, Any]], rule: Rule | None = None
) -> list[dict[str, Any]]:
    """Copy some groups' options. In their dicts, a tensor of these `groups` gives way to its name or position."""
    kinds = {kind for each in options for part in dicts_in(each, rule) for kind in {*map(type, part)}}
    if not any(issubclass(kind, Tensor) for kind in kinds):
        return [dict(each) for each in options]
    keys = dict(zip((id(param) for group in groups for param in group["params"]), keys_of(groups), strict=True))

    def key_of(key: Any) -> Any:
        if isinstance(key, Tensor) and id(key) not in keys:
            found = f"another tensor of shape {tuple(key.shape)}"
            raise ValueError(f"expected a parameter as the key of an option, found {found}")
        return keys[id(key)] if isinstance(key, Tensor) else key

    return [{**each, **rekeyed(each, key_of, rule)} for each in options]
