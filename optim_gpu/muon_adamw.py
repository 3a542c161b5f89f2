"""Muon and AdamW as one class, for arrays."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from . import routing
from .arrays.descriptors import Array, describe_one
from .combined import Combined
from .engine.per_parameter import for_keys, varying
from .errors import shown
from .frontend import Controller
from .frontend.groups import ParamGroup
from .frontend.keys import Grads, Keys, Params, as_given, keyed_arrays, split_groups
from .frontend.members import MemberIndex
from .interface import COMBINED_OPTIONS
from .options import DEFAULT, OUTSIDE_GROUPS, Key
from .rules.adam import AdamW
from .rules.muon import Muon
from .saving import plain_options

_RULES = Muon, AdamW
_NAMES = [each._rule.attribute_names for each in _RULES]


class MuonAdamW(Combined):
    """`Muon` for a model's hidden matrices and `AdamW` for the rest, with one learning rate and one gradient norm.

    A group's ``"use_muon"`` decides. Without it, real matrices go to Muon, unless they have one of the usual names of
    an embedding or the output layer. A matrix without a name needs ``"use_muon"``.

    Parameters
    ----------
    params, lr, weight_decay, grads
        As for every `Optimizer`. A group with parameters of both kinds becomes two in `param_groups`, Muon's first.
    adamw
        Options for AdamW alone, such as ``{"betas": (0.9, 0.95)}``. A group's own come before these.
    **options
        Each goes to the rules that have it. Dicts by key, as `lr_mult`, go by names and not by positions.

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> params = {"embedding": np.ones((9, 4)), "hidden": np.ones((4, 4)), "bias": np.ones(4)}
    >>> opt = og.MuonAdamW(params, adamw={"betas": (0.9, 0.95)}, clip_norm=1.0)
    >>> [list(each.state) for each in opt.optimizers]
    [['hidden'], ['embedding', 'bias']]
    """

    def __init__(
        self,
        params: Params,
        lr: Any = 1e-3,
        weight_decay: Any = 0.1,
        adamw: Mapping[str, Any] | None = None,
        *,
        grads: Grads | None = None,
        **options: Any,
    ) -> None:
        known = dict.fromkeys((*_NAMES[0], *_NAMES[1], *OUTSIDE_GROUPS))
        options = routing.with_defaults({"lr": lr, "weight_decay": weight_decay, **options}, known)
        names = COMBINED_OPTIONS if options.get("clip_scope", "global") == "global" else COMBINED_OPTIONS[1:]
        shared = {name: options.pop(name) for name in names if name in options}
        defaults = [routing.options_for(options, *_NAMES), routing.options_for(options, *reversed(_NAMES))]
        defaults[1] |= routing.adamw_options(adamw, AdamW._rule)
        keys, parts = _routed(split_groups(params), 0, defaults[0])
        bound, members = None if grads is None else by_key(grads, keys), []
        for number, cls in enumerate(_RULES):
            groups = [group for owner, group in parts if owner == number]
            own = [key for group in groups for key in group["params"]]
            own_grads = None if bound is None else [bound[key] for key in own]
            members.append(cls([*map(_as_given, groups)], grads=own_grads, **_share(defaults[number], own, keys)))
        super().__init__(*members, **shared)
        self._owners = [owner for owner, _ in parts]  #: each group's optimizer
        self._take_order(keys)

    def _groups(self) -> list[tuple[int, ParamGroup]]:
        """Each group with its optimizer's number, in the order given. Any that were added to an optimizer come last."""
        left = [iter(member.groups) for member in self._members]
        given = [(owner, next(left[owner])) for owner in self._owners]
        return given + [(owner, group) for owner, groups in enumerate(left) for group in groups]

    def _take_order(self, keys: Iterable[Key]) -> None:
        """Count the parameters in this order, which is that of a list of gradients."""
        by_groups = [(owner, key) for owner, group in self._groups() for key in group.checked.keys]
        places = MemberIndex(self._members, order=by_groups).places
        self._order = [places[key] for key in keys]
        self._index = MemberIndex(self._members, order=self._order)

    def add_param_group(self, group: Mapping[str, Any], *, grads: Grads | None = None) -> None:
        """Add parameters, as `Optimizer.add_param_group` does. They are routed like the constructor's."""
        with self._exclusively():
            members, earlier = self._members, list(self._current_index().places)
            keys, parts = _routed([group], len(earlier), members[0].groups.defaults)
            bound = None if grads is None else by_key(grads, keys)
            added, trials = [], []
            for owner, part in parts:
                own_grads = None if bound is None else [bound[key] for key in part["params"]]
                added.append((self._optimizers[owner], _as_given(part), own_grads))
                defaults = for_keys(members[owner].groups.defaults, part["params"])
                trials.append(_RULES[owner]([_as_given(part)], grads=own_grads, **defaults)._controller)
            # Neither rule takes its part before both parts have passed their checks, also against the other's arrays.
            MemberIndex([*members, *trials])
            del trials
            owners = [owner for owner, _ in (*self._groups(), *parts)]
            for optimizer, part, own_grads in added:
                optimizer.add_param_group(part, grads=own_grads)
            self._owners = owners
            self._take_order([*earlier, *keys])

    @property
    def param_groups(self) -> tuple[dict[str, Any], ...]:
        """Both rules' groups, in the order in which they were given."""
        return tuple(group.view for _, group in self._groups())

    def _having(self, name: str) -> list[Controller]:
        """The first group's rule comes first, since an attribute reads that group."""
        having = super()._having(name)
        return having[::-1] if self._owners[:1] == [1] else having

    def _share_of(self, member: Controller, options: Mapping[str, Any]) -> Mapping[str, Any]:
        return _share(options, member.groups.params.keys, self._current_index().places)

    def config(self) -> dict[str, Any]:
        """The options as plain JSON that `from_config` takes, with each group's keys and ``"use_muon"``."""
        with self._exclusively():
            for member in self._members:
                member.take_edits()
            defaults = muon, adamw = [plain_options(member.groups.inherited()) for member in self._members]
            groups, keys = [], {place: key for key, place in self._current_index().places.items()}
            for owner, group in self._groups():
                listed = {"params": [keys[owner, key] for key in group.checked.keys], "use_muon": owner == 0}
                groups.append(listed | _differences(plain_options(group.view), defaults[owner]))
            lead = self._lead.config()
            shared = {name: lead[name] for name in COMBINED_OPTIONS if name != "clip_norm" or lead[name] is not None}
            return {"type": "MuonAdamW", **muon, **shared, "adamw": _differences(adamw, muon), "param_groups": groups}


routing.sign_constructor(MuonAdamW, Muon, AdamW)


def _routed(
    groups: Sequence[Mapping[str, Any]], first: int, defaults: Mapping[str, Any]
) -> tuple[list[Key], list[tuple[int, dict[str, Any]]]]:
    """Split groups by rule. Return all keys, and each part's rule and options, with its arrays by key as "params"."""
    keys, parts = list[Key](), []
    for group in groups:
        arrays = keyed_arrays(group, first + len(keys))
        if "adamw" in group:
            raise ValueError("adamw: expected AdamW's options in the group itself, found them under that key")
        keys += arrays
        by_rule: dict[int, dict[Key, Array]] = {}
        for key, array in arrays.items():
            layout = describe_one(array, f"parameter {key!r}")[1]
            role = routing.role_of(key) if isinstance(key, str) else None
            is_real = layout.dtype.kind != "c"
            to_muon = routing.goes_to_muon({**defaults, **group}, key, layout.shape, is_real, role)
            by_rule.setdefault(0 if to_muon else 1, {})[key] = array
        for owner, own in sorted(by_rule.items()) or [(0 if group.get("use_muon") else 1, {})]:
            # A group that names its rule has no use for the other's options, so they stay and are refused.
            others = _NAMES[1 - owner] if group.get("use_muon") is None else ()
            options = routing.options_for(group, _NAMES[owner], others)
            parts.append((owner, _share(options, own, arrays) | {"params": own}))
    return keys, parts


def _share(options: Mapping[str, Any], own: Iterable[Key], keys: Collection[Key]) -> dict[str, Any]:
    """Check options whose dicts may have any of these `keys`, and leave only a rule's `own` in those."""
    for option in varying(options):
        option.checked(keys, "these")
        for key in (key for each in option.dicts for key in each if not isinstance(key, str)):
            raise ValueError(f"{option.name}: expected names, since each rule counts its own; found {shown(key)}")
    return for_keys(options, own)


def _as_given(part: Mapping[str, Any]) -> dict[str, Any]:
    return {**part, "params": as_given([*part["params"]], part["params"].values())}


def _differences(options: Mapping[str, Any], inherited: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value != inherited.get(name, DEFAULT)}


def by_key(grads: Grads, keys: Collection[Key]) -> dict[Key, Array]:
    """A caller's gradients by these keys, which are those of its parameters in their order."""
    order = Keys()
    order.add_keys(keys)
    return dict(zip(keys, order.in_order(grads), strict=True))
