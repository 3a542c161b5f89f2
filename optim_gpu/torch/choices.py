"""Reads the engine's options out of torch's `param_groups`. Keys that name none of them are left alone."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..arrays.descriptors import HOST
from ..engine.groups import Whole, check_factors
from ..errors import errors_naming
from ..options.checks import check_rate, check_scale, items_of
from ..options.table import SHARED, Key
from ..plan.settings import settle
from ..rule import Options, Rule
from ..scaler import LossScaler
from .tensors import name_of

#: torch's choices of implementation. `fused` only tells GradScaler, and `differentiable` is refused.
SWITCHES = ("foreach", "fused", "capturable", "differentiable")
#: Stands for a one-element GPU tensor, which is read there when the step runs.
ON_GPU: Any = object()
#: torch takes 0 and 1 for these too.
_FLAGS = {"maximize", "nesterov", "amsgrad", "centered", "decoupled_weight_decay"}
WHOLE = ("grad_scale", "skip_nonfinite", "seed", "convention")


def spellings(rule: Rule, renamed: Mapping[str, str]) -> dict[str, str]:
    """Our names by their keys in a group."""
    ours = ("lr", "grad_scale", "skip_nonfinite", "differentiable", *rule.all_options)
    return {name: name for name in ours if name not in renamed.values()} | dict(renamed)


def read(rule: Rule, group: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    """Values that no later edit can reach, and that compare cheaply."""
    return {names[key]: _frozen(rule, key, value) for key, value in group.items() if key in names}


def storable(rule: Rule, key: str, value: Any) -> Any:
    """An option in a form that `torch.load` takes, where it came as an array, a dtype or from a config library."""
    if key == "state_dtype" and not isinstance(value, str | torch.dtype | None):
        return SHARED[key].check(key, value)
    if isinstance(value, Mapping):
        return value if isinstance(value, dict) else dict(value)
    several = key == "bounds" or isinstance(getattr(rule.all_options.get(key), "default", None), tuple)
    return tuple(items) if several and not isinstance(value, list) and (items := items_of(value)) else value


def _frozen(rule: Rule, key: str, value: Any) -> Any:
    if type(value) in (float, bool, int, str) or value is None:
        return bool(value) if key in _FLAGS and value in (0, 1) else value
    if isinstance(value, tuple | list) or isinstance(value := storable(rule, key, value), tuple):
        return tuple([_frozen(rule, key, each) for each in value])
    if isinstance(value, Tensor | np.ndarray):
        if (size := int(np.prod(value.shape))) != 1:
            raise ValueError(f"{key}: expected a number or a tensor of one element, found {size} elements")
        return ON_GPU if key in ("lr", "grad_scale") and getattr(value, "is_cuda", False) else value.item()
    if isinstance(value, LossScaler):
        raise TypeError(f"{key}: expected a number or a tensor, found a LossScaler; use torch.amp.GradScaler")
    if callable(value) and not isinstance(value, type):
        raise TypeError(f"{key}: expected a value, found a schedule; use torch.optim.lr_scheduler")
    return name_of(value) if isinstance(value, torch.dtype) else dict(value) if isinstance(value, Mapping) else value


class Choices(NamedTuple):
    """Checked options, in the form that the engine takes."""

    whole: Whole
    grad_scale: float | None
    defaults: dict[str, Any]
    groups: list[dict[str, Any]]
    settled: list[Options]  #: each group's, with the defaults filled in

    @classmethod
    def of(cls, rule: Rule, given: Sequence[Mapping[str, Any]], keys: Sequence[Key]) -> Choices:
        """In torch, what belongs to the whole optimizer stands in every group, and so they must agree."""
        groups, settled, shared = [], [], dict[str, Any]()
        for number, options in enumerate(map(dict, given)):
            with errors_naming(f"param_groups[{number}]"):
                own = {name: options.pop(name, None) for name in WHOLE}
                settled.append(_check(rule, options, own, keys))
                options.setdefault("clip_norm", None)
                if settled[-1].clip_scope == "global":
                    own["clip_norm"] = options.pop("clip_norm")
                for name, value in own.items():
                    if shared.setdefault(name, value) != value and (shared[name] or value):
                        raise ValueError(
                            f"{name}: expected {shared[name]!r} as in the other groups, since it belongs to the whole "
                            f"optimizer; found {value!r}"
                        )
            groups.append(options)
        defaults = {name: value for name, value in shared.items() if value is not None}
        scale, skips = defaults.pop("grad_scale", None), defaults.pop("skip_nonfinite", False)
        whole = Whole.of(rule, defaults, scale, skips)
        # Every device and rank takes part in the combine phase, whichever groups it holds.
        measured = whole.skip_nonfinite or any(each.clip_norm for each in settled)
        return cls(whole._replace(measured=measured), scale, defaults, groups, settled)

    @property
    def frame(self) -> object:
        """What an engine cannot take up as an edit."""
        fixed = [(each.rounding, each.state_dtype, each.clip_scope) for each in self.settled]
        return self.whole, self.defaults, fixed, [(*group, group.get("lr") is ON_GPU) for group in self.groups]


def _check(rule: Rule, options: dict[str, Any], whole: Mapping[str, Any], keys: Sequence[Key]) -> Options:
    if options.pop("differentiable", False):
        raise ValueError("differentiable: expected False, since autograd cannot see into a fused step; found True")
    rest = options | {name: whole[name] for name in ("seed", "convention") if whole[name] is not None}
    if (lr := rest.pop("lr", ON_GPU)) is not ON_GPU:
        check_rate(lr, HOST, rule.check_lr)
    if whole["grad_scale"] not in (None, ON_GPU):
        check_scale(whole["grad_scale"], HOST)
    if isinstance(rest.get("lr_mult"), Mapping):
        check_factors(rest.pop("lr_mult"), keys, "this optimizer")
    return settle(rule, rest).options


def check_factors_are_named(given: Sequence[Mapping[str, Any]]) -> None:
    """For ranks that hold different parameters."""
    by_key = [options["lr_mult"] for options in given if isinstance(options.get("lr_mult"), Mapping)]
    for key in (key for factors in by_key for key in factors if not isinstance(key, str)):
        raise ValueError(f"lr_mult: expected names, since each rank counts its own parameters; found {key!r}")


def twice_multiplied(groups: Sequence[Mapping[str, Any]], defaults: Mapping[str, Any]) -> int | None:
    """The first group whose own `lr_mult` seems to be in its `lr` already, where mmengine and Megatron put it."""
    rates: list[Any] = [each.get("lr") for each in (defaults, *groups) if each.get("lr_mult", 1) == 1]
    rates = [rate for rate in rates if isinstance(rate, int | float)]
    for number, group in enumerate(groups):
        factor, lr = group.get("lr_mult", 1), group.get("lr", 0)
        numbers = isinstance(factor, int | float) and isinstance(lr, int | float)
        if numbers and factor not in (0, 1, defaults.get("lr_mult")):
            scaled = lr and any(math.isclose(lr, rate * factor) for rate in rates[:2])
            if scaled or not group.keys().isdisjoint(("decay_mult", "wd_mult")):
                return number
    return None
