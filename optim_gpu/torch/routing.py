"""Divides the groups of a torch `MuonAdamW` between its Muon, which is member 0, and its AdamW."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..engine.per_parameter import for_keys
from ..errors import shown
from ..options import Key
from ..options.names import key_hint
from ..routing import Role, goes_to_muon, options_for, role_of
from .optimizer import FusedOptimizer
from .options import by_keys, dicts_in, keys_of, rekeyed

Group: TypeAlias = dict[str, Any]


class Router:
    """Makes each member's copy of every group, with only its own parameters and options.

    In a copy, a parameter's name is its key among all parameters, so that messages and dicts by key mean the same.
    """

    def __init__(self, members: Sequence[FusedOptimizer], roles: Sequence[tuple[Tensor, Role]]) -> None:
        self._members = members
        self._roles: Any = WeakIdKeyDictionary(roles)  #: what a model has told of its parameters
        self._outline: object = None  #: all that `_shares` follows from
        self.tensors: list[Tensor] = []  #: the parameters of the last groups, in their order

    def __reduce__(self) -> tuple[Any, ...]:
        return Router, (self._members, list(self._roles.items()))

    def divide(self, groups: Sequence[Group], cycles_betas: bool) -> list[list[Group]]:
        """Return each member's copies. `cycles_betas` says whether a scheduler would cycle `betas` or `momentum`."""
        outline = list(map(_outline_of, groups))
        if outline != self._outline:
            self._route(groups)
            self._outline = outline
        copies: list[list[Group]] = [[], []]
        for group, shares in zip(self.by_names(groups, groups), self._shares, strict=True):
            for own, options, share in zip(copies, self._options(group, cycles_betas), shares, strict=True):
                own.append(for_keys(options, share) | {"params": [*share.values()], "param_names": [*share]})
        return copies

    def _route(self, groups: Sequence[Group]) -> None:
        tensors = [tensor for group in groups for tensor in group["params"]]
        if len(tensors) == len(self.tensors):  # A tensor that takes another's place belongs to the same layer.
            present = {*map(id, tensors)}
            for old, new in zip(self.tensors, tensors, strict=True):
                if old in self._roles and id(old) not in present:
                    self._roles.setdefault(new, self._roles[old])
        keys = iter(keys_of(groups))
        shares: list[tuple[dict[str, Tensor], ...]] = [({}, {}) for _ in groups]
        for group, own in zip(groups, shares, strict=True):
            for tensor, key in zip(group["params"], keys, strict=False):
                own[self._owner(group, key, tensor)][str(key)] = tensor
        self._shares, self.tensors = shares, tensors

    def _owner(self, group: Group, key: Key, tensor: Tensor) -> int:
        """The number of a parameter's member. Once it has state, that stays the same."""
        having = [number for number, each in enumerate(self._members) if each.state.get(tensor)]
        if having and group.get("use_muon") is None:
            return having[0]
        role = self._roles.get(tensor, role_of(key) if isinstance(key, str) else None)
        owner = 0 if goes_to_muon(group, key, tensor.shape, tensor.is_floating_point(), role) else 1
        if having not in ([], [owner]):
            raise ValueError(f"use_muon: expected parameter {key!r} to stay with the rule that has made its state")
        return owner

    def _options(self, group: Group, cycles_betas: bool) -> tuple[Group, Group]:
        muon, adamw = self._members
        for_muon = muon.defaults | options_for(group, muon._names, adamw._names)
        for_adamw = adamw.defaults | options_for(group, adamw._names, muon._names)
        for name, value in group.get("adamw", {}).items():
            if name in muon._names or name not in group:  # A group's "eps" may be meant for Muon, but not its "betas".
                for_adamw[name] = value
        if "max_momentum" in group and cycles_betas:  # A scheduler has added this key, and cycles only one option.
            for_muon["momentum"] = for_adamw["betas"][0]
        elif "max_momentum" in group:
            for_adamw["betas"] = for_muon["momentum"], for_adamw["betas"][1]
        return for_muon, for_adamw

    def by_names(self, options: Sequence[Group], groups: Sequence[Group]) -> Sequence[Group]:
        """Check the keys of the dicts by parameter in some options, and put the members' names in their place."""
        if not any(map(dicts_in, options)):
            return options
        keys, options = dict.fromkeys(keys_of(groups)), by_keys(options, groups)
        for key in (key for each in options for by_key in dicts_in(each) for key in by_key):
            if key not in keys:
                raise ValueError(f"expected a parameter as an option's key, found {shown(key)}{key_hint(key, keys)}")
            if self._members[0]._process_group is not None and not isinstance(key, str):
                raise ValueError(f"expected a name as an option's key, since each rank counts its own; found {key}")
        return [each | rekeyed(each, str) for each in options]


def _outline_of(group: Mapping[str, Any]) -> tuple[Any, ...]:
    return group.get("use_muon"), group.get("flatten"), *group.get("param_names", ()), *map(id, group["params"])


def roles_in(model: torch.nn.Module) -> list[tuple[Tensor, Role]]:
    """List a model's parameters, each with its place in the model."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"module: expected a torch.nn.Module, found {type(model).__name__}")
    modules = list(model.modules())
    declared = [each.get_output_embeddings() for each in modules if hasattr(each, "get_output_embeddings")]
    outputs = [each for each in declared if isinstance(each, torch.nn.Module)]
    linear = [each for each in modules if isinstance(each, torch.nn.Linear)]
    embeddings = [each for each in modules if isinstance(each, torch.nn.Embedding | torch.nn.EmbeddingBag)]
    outer = {id(tensor) for each in (*embeddings, *(outputs or linear[-1:])) for tensor in each.parameters()}
    named = model.named_parameters(remove_duplicate=False)  # Any name of a tied weight counts.
    outer |= {id(tensor) for name, tensor in named if role_of(name) == "outer"}
    return [(tensor, "outer" if id(tensor) in outer else role_of(name)) for name, tensor in model.named_parameters()]
