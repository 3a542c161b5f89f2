"""The half of a torch optimizer that checks the options in its `param_groups`, and offers them as attributes."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..errors import FixedOptionError
from ..interface import OptimizerBase, check_assignable
from ..options import DEFAULT, SHARED, Key
from ..options.checks import no_option, non_negative
from ..plan.checks import check_param
from ..plan.settings import Settings, settle
from ..rule import Rule, check_rule
from . import saving
from .global_state import first_numbers
from .options import (
    IMPLEMENTATIONS,
    WHOLE,
    GroupValues,
    check_keys_are_names,
    check_no_factor,
    checked,
    dicts_in,
    read,
    spellings,
    storable,
    with_a_factor,
)
from .saving import keys_of

#: What only the constructor takes. A convention's defaults are in the groups by then.
_FIXED = ("backend", "process_group", "convention")


class OptionHolder(torch.optim.Optimizer, OptimizerBase):  # type: ignore[misc]
    _takes_other_attributes = True  # Trainers put their own on an optimizer.
    _rule: ClassVar[Rule]
    _names: dict[str, str]  #: our options by their keys in a group
    #: The options beside `lr` that torch checks only in the constructor, and that a scheduler may take below 0.
    _signed: ClassVar[tuple[str, ...]] = ("weight_decay",)
    _attribute_names: ClassVar[tuple[str, ...]]
    #: Whether a number under a group's "lr_mult" is our option, or the caller's own. None until one of them is said.
    _owns_lr_mult: bool | None = None

    def __init_subclass__(cls, rule: Rule | None = None, renamed: Mapping[str, str] = {}, **more: Any) -> None:
        super().__init_subclass__(**more)
        if rule is not None:
            check_rule(rule)
            cls._rule, cls._names = rule.signed(*cls._signed), spellings(rule, renamed)
            # `grad_scale` is the attribute that GradScaler sets.
            cls._attribute_names = (*(key for key in cls._names if key != "grad_scale"), "backend", "process_group")

    def __init__(self, params: Any, options: dict[str, Any], backend: str | None, process_group: Any) -> None:
        SHARED["backend"].check("backend", backend)
        if process_group is not None and not isinstance(process_group, torch.distributed.ProcessGroup):
            raise TypeError(f"process_group: expected a ProcessGroup or None, found {type(process_group).__name__}")
        self._backend, self._process_group, self._built = backend, process_group, False
        if "lr_mult" in options:
            self._settle_lr_mult(options["lr_mult"] is not None)
        is_one = type(factor := options.get("lr_mult")) in (int, float) and factor == 1
        if factor is None or is_one:
            options.pop("lr_mult", None)
        super().__init__(params, self._with_defaults(options))
        # Where 1 only claims the groups' own key, it adds that to no other group, which their checkpoints would lack.
        if is_one and not with_a_factor(self.param_groups):
            for group in (self.defaults, *self.param_groups):
                group.setdefault("lr_mult", factor)
        if self._owns_lr_mult is None:
            check_no_factor(self.param_groups)
        values = self._check(self.param_groups)
        for group in self.param_groups:
            group.update(first_numbers(values[0].settings) | group)
        for name, value in read(self._rule, self.defaults, self._names).items():
            if name in ("lr", *self._signed) and isinstance(value, int | float):
                non_negative(name, value)
        self._built = True

    def _settle_lr_mult(self, ours: bool) -> None:
        self._owns_lr_mult = ours
        if not ours:
            self._names = {key: name for key, name in self._names.items() if key != "lr_mult"}

    def _with_defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Options that torch lacks stand in a group only if they were given, so that its keys are torch's."""
        rule, names = self._rule, self._names
        for key in given.keys() - names.keys() - {*IMPLEMENTATIONS}:
            raise TypeError(no_option(type(self).__name__, key, names, {ours: key for key, ours in names.items()}))
        settings = settle(rule, {"convention": given.get("convention")})
        usual = {"lr": settings.default_lr, **vars(settings.options)}
        # A scheduler that cycles momentum looks for its key.
        cycled = [name for name in ("weight_decay", "betas", "momentum") if name in names]
        shown = dict.fromkeys(cycled, DEFAULT) | dict(given)
        return {key: usual[names[key]] if x is DEFAULT else storable(rule, key, x) for key, x in shown.items()}

    def _listed_params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _shared_options(self) -> dict[str, Any]:
        """The options that a `Combined` has for all its optimizers. One that is off is None."""
        first = self.param_groups[0]
        limit = first.get("clip_norm") if first.get("clip_scope", "global") == "global" else None
        return {
            "clip_norm": limit,
            "skip_nonfinite": first.get("skip_nonfinite") or None,
            "grad_scale": first.get("grad_scale"),
        }

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            group = self.param_groups[-1]
            group.update({key: storable(self._rule, key, group[key]) for key in group.keys() & self._names.keys()})
            if self._built:
                self._check_last_group()
                group.update({each.name: self.param_groups[0].get(each.name) for each in self._rule.global_states})
        except Exception:
            self.param_groups.pop()
            raise

    def _check_last_group(self) -> None:
        """The first stands for the others, unless keys or the global norm are concerned. A step checks them all."""
        groups = self.param_groups
        if self._owns_lr_mult is None and with_a_factor(groups[-1:]):
            check_no_factor(groups)
        with suppress(TypeError, ValueError):  # The whole check gives a refusal the right numbers.
            if (
                not ("lr_mult" in groups[0] | groups[-1] or dicts_in(groups[0]) or dicts_in(groups[-1]))
                and groups[0].get("clip_scope", "global") == "global"
            ):
                self._check([groups[0], groups[-1]])
                return
        self._check(groups)

    def _check(self, groups: list[dict[str, Any]]) -> list[GroupValues]:
        keys, seen = keys_of(groups), dict[int, Key]()
        for key, param in zip(keys, (param for group in groups for param in group["params"]), strict=True):
            if (first := seen.setdefault(id(param), key)) != key:
                raise ValueError(f"parameter {key!r}: expected each tensor once, found parameter {first!r} again")
            self._check_param(param, f"parameter {key!r}")
        _, values = self._checked_options([read(self._rule, group, self._names) for group in groups], keys)
        return values

    def _check_param(self, param: Tensor, label: str) -> None:
        """As in torch, a complex one is refused only at its step."""
        if self._rule.transform:
            check_param(self._rule, param.shape, False, label)

    def _option_names(self) -> tuple[str, ...]:
        return self._attribute_names if getattr(self, "_built", False) else ()

    def _option(self, name: str) -> Any:
        if name in ("backend", "process_group"):
            return getattr(self, f"_{name}")
        return self._option_in(self.param_groups[0], name)

    def _option_in(self, group: Mapping[str, Any], name: str) -> Any:
        if name not in self._names:  # It is left to the caller.
            return None
        if name in group:
            return group[name]
        settings = settle(self._rule, {"convention": group.get("convention")})
        return settings.default_lr if name == "lr" else getattr(settings.options, self._names[name], False)

    def _option_by_group(self, name: str) -> list[Any]:
        return [self._option_in(group, name) for group in self.param_groups]

    def _checked_edit(self, name: str, value: Any) -> dict[str, Any]:
        if name in _FIXED or name not in self._names:
            raise FixedOptionError.of(name)
        check_assignable(name, value, self._option_by_group(name))
        edit = {name: storable(self._rule, name, value)}
        self._check([group | edit for group in self.param_groups])
        return edit

    def _set_option(self, name: str, value: Any) -> None:
        edit = self._checked_edit(name, value)
        for group in self.param_groups:
            group.update(edit)
        if name == "lr_mult":
            self._settle_lr_mult(True)
        if name in (*WHOLE, "clip_norm", "clip_scope"):  # Later groups must agree.
            self.defaults.update(edit)

    def _as_torch_takes(self, options: dict[str, Any]) -> dict[str, Any]:
        """For a group's values that torch's class would step with, though its constructor refuses them."""
        return options

    def _checked_options(
        self, given: list[dict[str, Any]], keys: list[Key], scaled: bool = False
    ) -> tuple[Settings, list[GroupValues]]:
        given = saving.by_keys(given, self.param_groups)
        if self._process_group is not None:
            check_keys_are_names(given)
        try:
            return checked(self._rule, list(map(self._as_torch_takes, given)) if self._built else given, keys, scaled)
        except (TypeError, ValueError) as error:
            for theirs, ours in self._names.items():  # The caller knows an option by torch's name.
                error.args = (str(error).replace(f" {ours}: ", f" {theirs}: "),)
            raise

    def __getstate__(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("_backend", "_process_group", "_owns_lr_mult")}
        return {**super().__getstate__(), **own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._built = True
        if self._owns_lr_mult is False:
            self._settle_lr_mult(False)
        elif with_a_factor(self.param_groups):  # A saved factor keeps its effect.
            self._settle_lr_mult(True)
