"""Muon and AdamW as one torch optimizer.

Its `param_groups` are the caller's, since wrappers and schedulers count on those. The two members step copies of them,
which `_follow` renews before each use.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import is_
from typing import Any

import torch
from torch import Tensor

from .. import routing
from ..engine.per_parameter import for_keys
from .combined import Combined
from .options import IMPLEMENTATIONS, WHOLE, by_keys, dicts_in, keys_of, rekeyed, storable, with_tensors
from .routing import Group, Router, roles_in
from .rules import AdamW, Muon

_MUONS, _ADAMWS = (dict(inspect.signature(each).parameters) for each in (Muon, AdamW))


class MuonAdamW(Combined):
    """`Muon` for a model's hidden matrices and `AdamW` for the rest, with one learning rate and one gradient norm.

    A group's ``"use_muon"`` decides. Without it, real matrices go to Muon, apart from embeddings and the output layer,
    which are found in the model or by their usual names. A matrix of which neither tells needs ``"use_muon"``.

    Parameters
    ----------
    params
        An `nn.Module`, or as in `torch.optim`. Groups stay as they are given, and may hold parameters of both kinds.
    lr, weight_decay
        For both rules.
    adamw
        Options for AdamW alone, such as ``{"betas": (0.9, 0.95)}``, or `lr_mult` for another learning rate. A group
        may have a dict of its own under this key, in place of this one.
    module
        The model in which to look up the tensors, also those of later groups.
    **options
        Each goes to the rules that have it. A scheduler that cycles momentum cycles both Muon's and AdamW's β₁.
    """

    _given: Sequence[Any] = ()  #: the values in the members' groups, as `_renew` left them

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-3,
        weight_decay: float | Tensor = 0.1,
        adamw: Mapping[str, Any] | None = None,
        *,
        module: torch.nn.Module | None = None,
        **options: Any,
    ) -> None:
        options = routing.with_defaults({"lr": lr, "weight_decay": weight_decay, **options}, _MUONS | _ADAMWS)
        if isinstance(params, torch.nn.Module):
            module = params if module is None else module
            params = params.named_parameters()
        keyless = for_keys(options, ())  # The members have no parameters yet.
        first = Muon([{"params": []}], **routing.options_for(keyless, _MUONS, _ADAMWS))
        second = AdamW([{"params": []}], **routing.options_for(keyless, _ADAMWS, _MUONS))
        self.optimizers, self._process_group = (first, second), first._process_group
        self._router = Router(self.optimizers, [] if module is None else roles_in(module))
        # An option such as `eps` has a default for each rule, so it stands in the groups only if it was given.
        defaults = {name: x for name, x in first.defaults.items() if name not in second._names}
        defaults |= {name: x for name, x in options.items() if name in first.defaults | second.defaults}
        _checked_adamw(adamw)
        torch.optim.Optimizer.__init__(self, params, defaults | {"adamw": adamw or {}})
        self._check_groups()
        self._check_params()
        self._check_agreement()

    @property
    def param_groups(self) -> list[Group]:
        return self._groups

    @param_groups.setter
    def param_groups(self, groups: list[Group]) -> None:
        self._groups = groups
        if groups:
            self._renew()

    def _follow(self) -> None:
        """Bring the members' groups up to date with `param_groups`, which anyone may have edited."""
        given, found = self._given, self._members_values()
        self._renew()
        if given and (len(found) != len(given) or not all(map(is_, found, given))):
            raise ValueError("optimizers: found an edit of their groups, which is undone; edit MuonAdamW's own instead")

    def _members_values(self) -> list[Any]:
        return [value for each in self.optimizers for group in each.param_groups for value in group.values()]

    def _renew(self) -> None:
        copies = self._router.divide(self._groups, "betas" in self.defaults)
        for each, own in zip(self.optimizers, copies, strict=True):
            each.__dict__["param_groups"] = own  # Writing here spares `__setattr__`.
        self._given = self._members_values()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group after the others. Its parameters are routed like the constructor's."""
        self.optimizers[0]._check_not_in_backward("add_param_group")
        if isinstance(param_group, dict):
            self._prepare(param_group)
        torch.optim.Optimizer.add_param_group(self, param_group)
        try:
            for each in self.optimizers:
                known = param_group.keys() & each._names.keys()
                param_group.update({name: storable(each._rule, name, param_group[name]) for name in known})
            if self._option_names():  # The constructor checks all its groups at once.
                self._check_groups()
        except Exception:
            self._groups.pop()
            self._follow()
            raise

    def _prepare(self, group: Group) -> None:
        """Check a new group's own keys, and give it its "adamw", before it gets the other defaults."""
        muon, adamw = self.optimizers
        if isinstance(group.get("module"), torch.nn.Module):
            raise ValueError(
                "module: found it in a group, and so in every checkpoint. Give a wrapper such as "
                "ZeroRedundancyOptimizer functools.partial(MuonAdamW, module=model) as its class"
            )
        if group.get("use_fallback"):  # timm's word for it
            group.setdefault("use_muon", False)
        inherited: Any = self.defaults["adamw"]
        is_filled_in = group.get("adamw") is inherited  # by a wrapper, which will write the defaults back
        if is_filled_in:
            for name in inherited.keys() & group.keys() & muon._names.keys():
                if group[name] is not self.defaults.get(name):
                    raise ValueError(f"{name}: found it both in a group and in adamw; give that group its own 'adamw'")
        unstated = {name: value for name, value in inherited.items() if name not in group}
        is_adamws = group.get("use_muon") is False and "adamw" not in group
        group["adamw"] = own = _checked_adamw(group.get("adamw", unstated))
        if is_adamws:  # They become its ordinary options, which a schedule may edit.
            group.update({name: own.pop(name) for name in own.keys() - {"lr_mult"}})
        for name in own.keys() & self.defaults.keys() - muon._names.keys():
            group.setdefault(name, own[name])  # Otherwise the constructor's would count as the group's.
        if "lr_mult" in own:
            if adamw._owns_lr_mult is False:
                raise ValueError("lr_mult: expected none in adamw, since lr_mult=None leaves that key to the caller")
            adamw._settle_lr_mult(ours=True)

    def _check_groups(self) -> None:
        self._follow()
        for each in self.optimizers:
            each._check_no_factor()
            each._check(each.param_groups)

    def _check_agreement(self) -> None:
        self._follow()
        super()._check_agreement()

    def _option(self, name: str) -> Any:
        self._follow()
        return self._groups[0][name] if name in self._groups[0] else super()._option(name)

    def _set_option(self, name: str, value: Any) -> None:
        self._follow()
        self._router.by_names([{name: value}], self._groups)  # which checks the keys of a dict by parameter
        keyless = for_keys({name: value}, ())[name]
        for each in self._check_assignment(name, keyless):
            each._put_option(name, keyless)
            for group in self._groups:
                group[name] = storable(each._rule, name, value)
                group.get("adamw", {}).pop(name, None)
            if name in (*WHOLE, "clip_norm", "clip_scope"):  # Later groups must agree.
                self.defaults[name] = value
        self._renew()

    def replace(self, param: Tensor, new: Tensor, rows: Any = None) -> None:
        """Put another tensor in a parameter's place, as `FusedOptimizer.replace` does. It stays with its rule."""
        self._follow()
        group = next((x for x in self._groups if any(param is each for each in x["params"])), {})
        if rows is not None and (names := with_tensors(group)):
            raise ValueError(f"{min(names)}: expected no tensor in it during replace; assign the new one afterwards")
        if new is not param and any(new is each for each in self._router.tensors):
            raise ValueError("new: expected each tensor once, found one of this optimizer's other parameters")
        super().replace(param, new, rows)
        group["params"][:] = [new if each is param else each for each in group["params"]]
        for options in (self.defaults, *self._groups):
            options.update(rekeyed(options, lambda key: new if key is param else key))
        self._renew()

    def reset(self, param: Tensor | None = None, rows: Any = None) -> None:
        """Return state to its starting values, as `FusedOptimizer.reset` does."""
        self._follow()
        super().reset(param, rows)

    @contextmanager
    def averaged(self, model: torch.nn.Module | None = None) -> Iterator[None]:
        """Put the weights' average in their place, as `FusedOptimizer.averaged` does. Those without one stay."""
        self._follow()
        with super().averaged(model):
            yield

    def _joined_state_dict(self) -> dict[str, Any]:
        self._follow()
        numbers = {id(tensor): at for at, tensor in enumerate(self._router.tensors)}
        groups = _numbered(by_keys(self._groups, self._groups), numbers)
        state: dict[int, Any] = {}
        for group in groups:
            group["adamw"] = dict(group.get("adamw", {}))  # A checkpointer may load into it.
        for each in self.optimizers:
            tensors = each._tensors()
            state |= {numbers[id(tensors[at])]: entry for at, entry in each.state_dict()["state"].items()}
            entries = [[each.state.get(tensor, {}) for tensor in own["params"]] for own in each.param_groups]
            each._records.in_place.watch(groups, entries)  # These are the groups into which a checkpointer loads.
        return {"state": dict(sorted(state.items())), "param_groups": groups}

    def _load(self, saved: Mapping[str, Any]) -> None:
        self._follow()
        listed = saved["param_groups"]
        renamed = dict(zip(keys_of(listed), keys_of(self._groups), strict=True))
        groups = [self._merged(own, live, renamed) for own, live in zip(listed, self._groups, strict=True)]
        for_muon, for_adamw = self._router.divide(groups, "betas" in self.defaults)
        if [x["param_names"] for x in for_muon] != [x["param_names"] for x in self.optimizers[0].param_groups]:
            raise ValueError("param_groups: expected each parameter to go to the same rule as in this optimizer")
        numbers = dict(zip(map(id, self._router.tensors), (at for own in listed for at in own["params"]), strict=True))
        super()._load({"state": saved["state"], "param_groups": _numbered(for_muon + for_adamw, numbers)})
        self.param_groups = groups

    def _merged(self, saved: Group, live: Group, renamed: Mapping[Any, Any]) -> Group:
        """A saved group, with the live options that it lacks. The live names stay, since they decide the rule."""
        muon, adamw = self.optimizers
        known = {"use_muon", "adamw", *IMPLEMENTATIONS, *muon._names, *adamw._names}
        known -= saved.get("adamw", {}).keys() - muon._names.keys()
        loaded = copy.deepcopy(saved | rekeyed(saved, lambda key: renamed.get(key, key)))
        loaded.pop("param_names", None)
        staying = {name: live[name] for name in live.keys() & {"params", "param_names"}} | with_tensors(live)
        return {name: value for name, value in live.items() if name in known} | loaded | staying

    def __getstate__(self) -> dict[str, Any]:
        self._follow()
        return super().__getstate__() | {name: getattr(self, name) for name in ("_groups", "_router", "defaults")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.defaults = state["defaults"]


_PARAMS = torch.nn.Module | _MUONS["params"].annotation
routing.sign_constructor(MuonAdamW, Muon, AdamW, params=_PARAMS, module=torch.nn.Module | None)


def _checked_adamw(adamw: object) -> dict[str, Any]:
    options = routing.adamw_options(adamw, AdamW._rule)
    if "lr" in options:
        raise ValueError(
            "adamw: expected no 'lr', since a scheduler sets one for each group. Give a factor as 'lr_mult' there, or "
            "a group with 'use_muon': False its own lr"
        )
    if dicts_in(options):
        raise ValueError("adamw: expected a dict by parameter as an option of MuonAdamW or of a group, found it there")
    return {name: storable(AdamW._rule, name, value) for name, value in options.items()}


def _numbered(groups: list[Group], numbers: Mapping[int, Any]) -> list[Group]:
    """Copy groups as a `state_dict` has them. `numbers` goes by the parameters' ids."""
    return [group | {"params": [numbers[id(tensor)] for tensor in group["params"]]} for group in groups]
