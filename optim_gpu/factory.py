"""Makes an optimizer by its name, from a configuration or from property strings."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from . import rules, schedules
from .arrays.descriptors import Array
from .combined import Combined
from .engine.per_parameter import varying
from .errors import errors_naming, shown
from .frontend.groups import is_scheduled
from .frontend.keys import Grads, Keys, Params, as_given, check_keyed, keyed_arrays, split_groups
from .interface import COMBINED_OPTIONS
from .optimizer import CLASSES, Optimizer
from .options import OUTSIDE_GROUPS, Key
from .options.checks import items_of, key_hint, squeezed
from .plan.settings import settle
from .rule import Rule
from .rules import OptimizerType
from .saving import COMBINED
from .saving.frameworks import translated, with_type
from .saving.spelling import (
    Pairs,
    Refusals,
    by_name,
    choice,
    read_count,
    read_flag,
    read_number,
    read_option,
    take_type,
)

_STRUCTURE = ("param_groups", "params")


def create(name: str | OptimizerType, params: Params, *properties: str, **options: Any) -> Optimizer:
    """Make an optimizer by its name, in any letter case.

    Parameters
    ----------
    properties
        Strings of ``key=value``, one each or joined by ``|``, as in nntrainer.
    options
        The class's keyword arguments. nntrainer's defaults need ``convention="nntrainer"``.

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> opt = og.create("adam", np.ones(2), "learning_rate = 1E-2 | beta1=0.8", weight_decay=0.1)
    >>> opt.lr, opt.param_groups[0]["betas"]
    (0.01, (0.8, 0.999))
    """
    grads = options.pop("grads", None)
    pairs = [pair for text in properties for pair in _split(text)]
    return _make(choice("name", name, _classes()), params, [*pairs, *options.items()], grads)


def from_config(mapping: Mapping[str, Any], params: Params, *, grads: Grads | None = None) -> Any:
    """Make an optimizer from what `config()` gave, or from a configuration file's contents.

    Parameters
    ----------
    mapping
        The rule's name under ``"type"``, and options. Numbers may be text. The options may also be
        Keras's ``get_config()``, torch's ``defaults``, or DeepSpeed's ``"params"`` block.
        Keras's saved ``{"class_name": ..., "config": ...}`` is taken as it is.
    params, grads
        As for the classes.

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> og.from_config({"type": "rmsprop", "Learning Rate": "1e-3", "alpha": 0.9}, np.ones(2)).config()["rho"]
    0.9
    """
    if not isinstance(mapping, Mapping):
        raise TypeError(f"mapping: expected options in a dict, found {type(mapping).__name__}")
    if any(squeezed(key) == "type" and squeezed(value) == "combined" for key, value in mapping.items()):
        return _make_combined(take_type(mapping, [COMBINED], "mapping")[1], params, grads)
    name, pairs = take_type(with_type(mapping), _classes(), "mapping")
    return _make(name, params, pairs, grads)


def _classes() -> dict[str, type[Optimizer]]:
    """A rule of the user's own also goes by its bare name, unless a built-in one has that."""
    built_in = set(map(squeezed, OptimizerType))
    listed = {each.value: getattr(rules, each.value) for each in OptimizerType}
    bare = {each._rule.name: each for each in CLASSES.values() if squeezed(each._rule.name) not in built_in}
    return listed | CLASSES | bare


def _split(text: object) -> Pairs:
    if not isinstance(text, str):
        raise TypeError(f"properties: expected strings of key=value, found {type(text).__name__} {shown(text)}")
    for part in filter(str.strip, text.split("|")):
        pair = [side.strip() for side in part.split("=")]
        if len(pair) != 2 or not pair[0]:
            raise ValueError(f"properties: expected key=value, with | between two of them; found {shown(part)}")
        yield pair[0], pair[1]


def _make(name: str, params: Params, pairs: Pairs, grads: Grads | None) -> Optimizer:
    make = _classes()[name]
    rule = make._rule
    refusals = Refusals()
    options = _read(rule, translated(rule, pairs, refusals), (*OUTSIDE_GROUPS, "param_groups"), {}, refusals)
    groups: Any = params
    reordered = False
    if (listed := options.pop("param_groups", None)) is not None:
        groups, reordered = _regrouped(rule, params, listed, options)
    if reordered:
        check_keyed(grads)
    made = make(groups, grads=grads, **options)
    made._controller.groups.keys.reordered = reordered
    return made


def _read(
    rule: Rule, pairs: Pairs, others: tuple[str, ...], inherited: Mapping[str, Any], refusals: Refusals
) -> dict[str, Any]:
    """Options under our names, from those of any framework."""
    declared = rule.all_options
    parts = ["decay_rate", "decay_steps", *(f"beta{n}" for n in range(1, 1 + _betas(rule)))]
    parts += ["torch_ref"] * ("eps_hat" in declared)
    parts = [part for part in parts if part not in declared]
    known_names, options = ["lr", *declared, *others, *parts], {}
    given = by_name(pairs, known_names, rule.name, refusals, rule.aliases)
    split = {name: given.pop(name) for name in parts if name in given}
    for name, value in given.items():
        with refusals.gathered():
            options[name] = value = value if name in _STRUCTURE else read_option(rule, name, value)
            plain = type(value) in (int, float, tuple) and not (is_scheduled(value) or varying({name: value}))
            if plain and (name == "lr" or name in declared):
                (rule.check_lr if name == "lr" else declared[name].check)(name, value)
    refusals.raise_any()
    halves = [part for part in split if part.startswith("beta")]
    for part, whole in (*((part, "betas") for part in halves), ("torch_ref", "eps_hat")):
        if part in split and whole in options:
            raise ValueError(f"{whole}: expected it once, found it also as {shown(part)}")
    if options.get("weight_decay", 0) is None:  # as Keras writes it
        options["weight_decay"] = 0
    known = {**inherited, **options}
    if "torch_ref" in split:
        torch_ref = read_flag("torch_ref", split["torch_ref"])
        options["eps_hat"] = not declared["eps_hat"].check("torch_ref", torch_ref)
    if halves:
        betas = settle(rule, {name: known[name] for name in ("convention", "betas") if name in known}).options.betas
        options["betas"] = [read_number(f"beta{i}", split.get(f"beta{i}", beta)) for i, beta in enumerate(betas, 1)]
    if "decay_rate" in split or "decay_steps" in split:
        if not split.keys() >= {"decay_rate", "decay_steps"}:
            raise ValueError("decay_rate and decay_steps: expected both or neither, found one")
        start = known.get("lr", settle(rule, {"convention": known.get("convention")}).default_lr)
        rate, steps = read_number("decay_rate", split["decay_rate"]), read_count("decay_steps", split["decay_steps"])
        with errors_naming("lr, decay_rate and decay_steps make no schedule"):
            options["lr"] = schedules.exponential(start, rate, steps)
    return options


def _betas(rule: Rule) -> int:
    """How many a configuration may give one by one."""
    default = getattr(rule.all_options.get("betas"), "default", None)
    return len(default) if isinstance(default, tuple) else 0


def _by_key(params: Params, stated: Collection[str]) -> dict[Key, Array]:
    """The caller's arrays, for a configuration that divides them itself and has `stated` these options."""
    arrays: dict[Key, Array] = {}
    for group in split_groups(params):
        found = keyed_arrays(group, len(arrays))
        if unstated := group.keys() - {*stated, "params"}:
            raise ValueError(f"{min(unstated)}: expected it in the configuration, which has groups; found it in params")
        for name in found.keys() & arrays.keys():
            raise ValueError(f"params: expected each name once, found {shown(name)} again")
        arrays |= found
    return arrays


def _taken(listed: Any, left: dict[Key, Array], expected: str) -> list[Key]:
    """Read a key or a list of them, and take each out of those that are `left`."""
    keys = [listed] if (items := items_of(listed)) is None else items
    for key in keys:
        if not (isinstance(key, str) or type(key) is int) or left.pop(key, None) is None:
            raise ValueError(f"expected {expected}, found {shown(key)}{key_hint(key, left)}")
    return keys


def _make_combined(pairs: Pairs, params: Params, grads: Grads | None) -> Combined:
    given = by_name(pairs, (*COMBINED_OPTIONS, "optimizers"), COMBINED, refusals := Refusals())
    refusals.raise_any()
    listed, arrays, keys = given.pop("optimizers", None), _by_key(params, ()), Keys()
    if items_of(listed) is None or not all(isinstance(each, Mapping) for each in listed):
        raise TypeError(f"optimizers: expected a list of dicts, found {shown(listed)}")
    keys.add_keys(arrays)
    bound = None if grads is None else dict(zip(arrays, keys.in_order(grads), strict=True))
    members, left, order = [], dict(arrays), list[Key]()
    for number, each in enumerate(listed):
        with errors_naming(f"optimizers[{number}]"):
            own = _taken(each.get("keys"), left, "under 'keys' those that no other optimizer has")
            config, order = {name: value for name, value in each.items() if name != "keys"}, order + own
            own_grads = None if bound is None else as_given(own, map(bound.get, own))
            members.append(from_config(config, as_given(own, map(arrays.get, own)), grads=own_grads))
    for key in left:
        raise ValueError(f"optimizers: expected parameter {shown(key)} under the 'keys' of one, found it in none")
    if order != list(arrays):
        if not all(isinstance(key, str) for key in order):
            raise ValueError(f"optimizers: expected names, or else positions in their order; found {shown(order)}")
        members[0]._controller.groups.keys.reordered = True
    rule = _classes()["SGD"]._rule
    return Combined(*members, **{name: read_option(rule, name, value) for name, value in given.items()})


def _regrouped(rule: Rule, params: Params, listed: Any, shared: Mapping[str, Any]) -> tuple[list[dict[str, Any]], bool]:
    """The configuration's groups, after one for the parameters that it leaves out, and whether the order changed."""
    if items_of(listed) is None or not all(isinstance(each, Mapping) for each in listed):
        raise TypeError(f"param_groups: expected a list of dicts, found {shown(listed)}")
    arrays = _by_key(params, shared)
    groups, left = [], dict(arrays)
    for number, each in enumerate(listed):
        with errors_naming(f"param_groups[{number}]"):
            groups.append(group := _read(rule, each.items(), (*OUTSIDE_GROUPS, "params"), shared, Refusals()))
            group["params"] = _taken(group.get("params"), left, "under 'params' the keys that no other group has")
    groups = [{"params": list(left)}] * bool(left) + groups
    order = [(key, group["params"][0]) for group in groups for key in group["params"]]
    for at, (key, lead) in enumerate(order):
        if isinstance(key, str) != isinstance(lead, str) or (isinstance(key, int) and key != at):
            raise ValueError(
                f"param_groups: expected names, or else positions in their order; found {shown(key)} at {at}"
            )
    groups = [group | {"params": as_given(group["params"], map(arrays.get, group["params"]))} for group in groups]
    return groups, [key for key, _ in order] != list(arrays)
