"""Makes an optimizer by its name, from a configuration or from property strings."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from functools import partial
from itertools import groupby
from typing import Any

from . import rules, schedules
from .arrays.descriptors import Array
from .combined import Combined
from .engine.per_parameter import varying
from .errors import errors_naming, shown
from .frontend.groups import is_scheduled
from .frontend.keys import Grads, Params, as_given, check_keyed, keyed_arrays, split_groups
from .interface import COMBINED_OPTIONS
from .muon_adamw import MuonAdamW, by_key
from .optimizer import CLASSES
from .options import OUTSIDE_GROUPS, Key
from .options.checks import flag, items_of
from .options.names import key_hint, spellings, squeezed
from .plan.settings import settle
from .routing import adamw_options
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


def create(name: str | OptimizerType, params: Params, *properties: str, **options: Any) -> Any:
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

    Notes
    -----
    No text is evaluated, and one error lists all that is wrong. Names may have any letter case, with spaces, ``-`` or
    ``_``. These spellings are taken too:

    - ``learning_rate``, ``epsilon``, ``use_nesterov`` and RMSprop's ``alpha``; ``beta1``, ``beta_1`` or ``b1`` for one
      of `betas`; Keras's names for FTRL's options; prodigyopt's ``use_bias_correction`` and ``decouple``; and
      Adafactor's ``clip_threshold``;
    - ``torch_ref`` for the opposite of `eps_hat`, and ``decay_rate`` with ``decay_steps`` for the schedule lr · rate^(i
      / steps);
    - ``bf16``, ``fp32``, ``pytorch`` and ``tf``; ``"10_000"``, ``"inf"``, ``"None"`` and ``"null"``; ``true``, ``yes``,
      ``on``, ``1`` and their opposites; and ``"(0.9, 0.999)"`` for a pair;
    - ``{"type": "cosine", ...}`` for any of `schedules`, ``{"type": "LossScaler", ...}`` for a `grad_scale`, and ``[[0,
      2.0]]`` for an `lr_mult` by position, since JSON's keys are text.

    A framework's block brings its defaults:

    - Keras's, or its ``get_config()`` with a ``"type"``, implies ``convention="keras"``. For a rule without that
      convention, add ``"convention": None``. ``clipnorm``, ``global_clipnorm``, ``use_ema`` and ``loss_scale_factor``
      become our options. Gradient accumulation, ``ema_overwrite_frequency`` and Keras's schedules are refused.
    - Keras 2's older classes have ``"decay"``, which must be 0. As in those, ε is outside the root in Adagrad, and in
      RMSprop without momentum.
    - In DeepSpeed's, Adam's decay is decoupled unless ``adam_w_mode`` is false, and is 0 by default, or 0.01 with
      ``torch_adam``. Lion has lr 1e-3, β₂ 0.999 and no decay. Muon has lr 0.02, or ``muon_lr``, and no decay, and the
      options of the Adam beside it are dropped. ``"auto"`` and Lamb are refused.
    - From torch's, ``foreach``, ``fused`` and ``capturable`` are dropped.

    ``"param_groups"`` replaces any groups that `params` has, and the parameters that it leaves out form a first group.
    If that changes their order, gradients must come in a dict. Parameters without names must keep their positions.
    Without ``"param_groups"``, the groups in `params` stay, and their options override the configuration's.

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


def _classes() -> dict[str, Any]:
    """Return the classes by type. A user's rule also goes by its bare name, unless a built-in one has that."""
    built_in = set(map(squeezed, OptimizerType))
    listed = {each.value: getattr(rules, each.value) for each in OptimizerType}
    bare = {each._rule.name: each for each in CLASSES.values() if squeezed(each._rule.name) not in built_in}
    return listed | {"MuonAdamW": MuonAdamW} | CLASSES | bare


def _split(text: object) -> Pairs:
    if not isinstance(text, str):
        raise TypeError(f"properties: expected strings of key=value, found {type(text).__name__} {shown(text)}")
    for part in filter(str.strip, text.split("|")):
        pair = [side.strip() for side in part.split("=")]
        if len(pair) != 2 or not pair[0]:
            raise ValueError(f"properties: expected key=value, with | between two of them; found {shown(part)}")
        yield pair[0], pair[1]


def _make(name: str, params: Params, pairs: Pairs, grads: Grads | None) -> Any:
    cls, refusals = _classes()[name], Refusals()
    if cls is MuonAdamW:
        return _make_muon_adamw(params, pairs, grads)
    options = _read(cls._rule, translated(cls._rule, pairs, refusals), "param_groups", {}, refusals)
    if (listed := options.pop("param_groups", None)) is None:
        return cls(params, grads=grads, **options)
    arrays = _by_key(params, options)
    groups = _read_groups(partial(_read, cls._rule), listed, arrays, options)
    reordered = [key for group in groups for key in group["params"]] != list(arrays)
    if reordered:
        check_keyed(grads)
    made = cls([group | {"params": _picked(arrays, group["params"])} for group in groups], grads=grads, **options)
    made._controller.groups.keys.reordered = reordered
    return made


def _read(rule: Rule, pairs: Pairs, nested: str, inherited: Mapping[str, Any], refusals: Refusals) -> dict[str, Any]:
    """Read options in any spelling, and return them under our names. What stands under `nested` is left unread."""
    declared, betas = rule.all_options, getattr(rule.all_options.get("betas"), "default", None)
    # These keys are no options, but give one or a part of one.
    indirect = ["decay_rate", "decay_steps"]
    if isinstance(betas, tuple):
        indirect += [f"beta{n + 1}" for n in range(len(betas))]
    if "eps_hat" in declared:
        indirect.append("torch_ref")
    indirect = [name for name in indirect if name not in declared]
    given = by_name(pairs, ["lr", *declared, *OUTSIDE_GROUPS, nested, *indirect], rule.name, refusals, rule.aliases)
    parts = {name: given.pop(name) for name in indirect if name in given}
    options = {nested: given.pop(nested, None)}
    for name, text in given.items():
        with refusals.gathered():  # The constructor checks numbers too, but stops at the first bad one.
            options[name] = value = read_option(rule, name, text)
            is_plain = type(value) in (int, float, tuple) and not (is_scheduled(value) or varying({name: value}))
            if is_plain and name not in OUTSIDE_GROUPS:
                (rule.check_lr if name == "lr" else declared[name].check)(name, value)
    refusals.raise_any()
    if options.get("weight_decay", 0) is None:  # as Keras writes it
        options["weight_decay"] = 0
    for part in parts:
        whole = "betas" if part.startswith("beta") else "eps_hat" if part == "torch_ref" else None
        if whole in options:
            raise ValueError(f"{whole}: expected it once, found it also as {shown(part)}")
    return options | _from_parts(rule, parts, {**inherited, **options})


def _from_parts(rule: Rule, parts: Mapping[str, Any], stated: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that follow from keys such as `beta1`. The rest is as `stated`, or the default."""
    options: dict[str, Any] = {}
    if "torch_ref" in parts:
        options["eps_hat"] = not flag("torch_ref", read_flag("torch_ref", parts["torch_ref"]))
    if any(part.startswith("beta") for part in parts):
        betas = settle(rule, {name: stated[name] for name in ("convention", "betas") if name in stated}).options.betas
        options["betas"] = [read_number(f"beta{n}", parts.get(f"beta{n}", beta)) for n, beta in enumerate(betas, 1)]
    if ("decay_rate" in parts) != ("decay_steps" in parts):
        raise ValueError("decay_rate and decay_steps: expected both or neither, found one")
    if "decay_rate" in parts:
        start = stated.get("lr", settle(rule, {"convention": stated.get("convention")}).default_lr)
        rate, steps = read_number("decay_rate", parts["decay_rate"]), read_count("decay_steps", parts["decay_steps"])
        with errors_naming("lr, decay_rate and decay_steps make no schedule"):
            options["lr"] = schedules.exponential(start, rate, steps)
    return options


def _read_groups(
    read: Callable[..., dict[str, Any]], listed: Any, keys: Collection[Key], shared: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """Read a configuration's groups, with keys under "params". The keys that they leave out form a first group."""
    groups, left = [], dict.fromkeys(keys)
    for number, each in enumerate(_dicts("param_groups", listed)):
        with errors_naming(f"param_groups[{number}]"):
            group = read(each.items(), "params", shared, Refusals())
            group["params"] = _take_keys(group["params"], left, "under 'params' the keys that no other group has")
            groups.append(group)
    if left:
        groups.insert(0, {"params": list(left)})
    order = [(key, group["params"][0]) for group in groups for key in group["params"]]
    for at, (key, first) in enumerate(order):
        if isinstance(key, str) != isinstance(first, str) or (isinstance(key, int) and key != at):
            found = f"{shown(key)} at {at}"
            raise ValueError(f"param_groups: expected names, or else positions in their order; found {found}")
    return groups


def _make_muon_adamw(params: Params, pairs: Pairs, grads: Grads | None) -> MuonAdamW:
    refusals = Refusals()
    adamw, pairs = _take("adamw", translated(rules.Muon._rule, pairs, refusals), refusals)
    options = _read_for_both(pairs, "param_groups", {}, refusals)
    listed = options.pop("param_groups")
    if isinstance(adamw, Mapping):
        with errors_naming("adamw"):
            adamw = _read(rules.AdamW._rule, adamw.items(), "adamw", options, refusals)
        del adamw["adamw"]
    adamw = adamw_options(adamw, rules.AdamW._rule)
    if listed is None:
        return MuonAdamW(params, adamw=adamw, grads=grads, **options)
    given = split_groups(params)
    arrays = _by_key(given, {*options, "use_muon"})
    groups = _read_groups(_read_routed_group, listed, arrays, options | adamw)
    if any("use_muon" in each for each in given) and not all("use_muon" in each for each in groups):
        raise ValueError("use_muon: expected it in each of the configuration's groups; found it in params")
    groups = [group | {"params": _picked(arrays, group["params"])} for group in groups]
    made = MuonAdamW(groups, adamw=adamw, grads=None if grads is None else by_key(grads, arrays), **options)
    made._take_order(arrays)
    return made


def _read_routed_group(pairs: Pairs, nested: str, inherited: Mapping[str, Any], refusals: Refusals) -> dict[str, Any]:
    use_muon, pairs = _take("use_muon", pairs, refusals)
    options = _read_for_both(pairs, nested, inherited, refusals)
    return options if use_muon is None else options | {"use_muon": read_flag("use_muon", use_muon)}


def _read_for_both(pairs: Pairs, nested: str, inherited: Mapping[str, Any], refusals: Refusals) -> dict[str, Any]:
    """Read options as `_read` does: as AdamW's those that Muon lacks, and the others as Muon's."""
    muon, adamw, pairs = rules.Muon._rule, rules.AdamW._rule, list(pairs)
    adamws = spellings({*adamw.all_options, "beta1", "beta2"} - {*muon.all_options})
    options = _read(adamw, [pair for pair in pairs if squeezed(pair[0]) in adamws], nested, inherited, refusals)
    rest = [pair for pair in pairs if squeezed(pair[0]) not in adamws]
    return options | _read(muon, rest, nested, inherited, refusals)


def _take(name: str, pairs: Pairs, refusals: Refusals) -> tuple[Any, Pairs]:
    """Return the value under any spelling of a name, or None, and the other pairs."""
    pairs = list(pairs)
    found = by_name([pair for pair in pairs if squeezed(pair[0]) == squeezed(name)], [name], name, refusals)
    return found.get(name), [pair for pair in pairs if squeezed(pair[0]) != squeezed(name)]


def _make_combined(pairs: Pairs, params: Params, grads: Grads | None) -> Combined:
    given = by_name(pairs, (*COMBINED_OPTIONS, "optimizers"), COMBINED, refusals := Refusals())
    refusals.raise_any()
    arrays = _by_key(params, ())
    bound = None if grads is None else by_key(grads, arrays)
    members, left, order = [], dict.fromkeys(arrays), list[Key]()
    for number, each in enumerate(_dicts("optimizers", given.pop("optimizers", None))):
        with errors_naming(f"optimizers[{number}]"):
            config = {name: value for name, value in each.items() if squeezed(name) != "keys"}
            listed = [value for name, value in each.items() if name not in config]
            if len(listed) != 1:
                raise ValueError(f"expected its parameters once under 'keys', found the names {shown([*each])}")
            own = _take_keys(listed[0], left, "under 'keys' those that no other optimizer has")
            # A member counts positions from its own first parameter, and has names and positions in separate groups.
            runs = [{"params": _picked(arrays, [*run])} for _, run in groupby(own, type)]
            own_grads = bound and {key if isinstance(key, str) else at: bound[key] for at, key in enumerate(own)}
            members.append(from_config(config, runs, grads=own_grads))
            order += own
    for key in left:
        raise ValueError(f"optimizers: expected parameter {shown(key)} under the 'keys' of one, found it in none")
    if order != list(arrays):
        if not all(isinstance(key, str) for key in order):
            raise ValueError(f"optimizers: expected names, or else positions in their order; found {shown(order)}")
        members[0]._controller.groups.keys.reordered = True
    return Combined(*members, **{name: read_option(rules.SGD._rule, name, value) for name, value in given.items()})


def _by_key(params: Params, stated: Collection[str]) -> dict[Key, Array]:
    """Return the arrays by key, for a configuration that regroups them. Their groups may have only `stated` options."""
    arrays: dict[Key, Array] = {}
    for group in split_groups(params):
        found = keyed_arrays(group, len(arrays))
        if unstated := group.keys() - {*stated, "params"}:
            raise ValueError(f"{min(unstated)}: expected it in the configuration, which has groups; found it in params")
        for name in found.keys() & arrays.keys():
            raise ValueError(f"params: expected each name once, found {shown(name)} again")
        arrays |= found
    return arrays


def _dicts(name: str, listed: Any) -> list[Mapping[str, Any]]:
    if (items := items_of(listed)) is None or not all(isinstance(each, Mapping) for each in items):
        raise TypeError(f"{name}: expected a list of dicts, found {shown(listed)}")
    return items


def _take_keys(listed: Any, left: dict[Key, None], expected: str) -> list[Key]:
    """Read a key or a list of them, and remove each from those that are `left`."""
    keys = [listed] if (items := items_of(listed)) is None else items
    for key in keys:
        if not (isinstance(key, str) or type(key) is int) or key not in left:
            raise ValueError(f"expected {expected}, found {shown(key)}{key_hint(key, left)}")
        del left[key]
    return keys


def _picked(arrays: Mapping[Key, Array], keys: list[Key]) -> Any:
    return as_given(keys, map(arrays.get, keys))
