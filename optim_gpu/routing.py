"""Decides which parameters and options of a `MuonAdamW` go to Muon, and which to AdamW, for arrays and for torch."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from inspect import signature
from typing import Any, Literal, TypeAlias

from .errors import shown
from .options import DEFAULT, OUTSIDE_GROUPS, SAME_IN_ALL_GROUPS, Key
from .options.checks import flag
from .options.names import no_option
from .rule import Rule
from .rule.signatures import REQUIRED, sign, signature_of

#: A parameter's place in its model. Embeddings and the output layer are "outer".
Role: TypeAlias = Literal["outer", "hidden", "experts"]
#: The defaults that differ from Muon's own. With this one, its steps are as large as AdamW's at the same `lr`.
_DEFAULTS = {"adjust_lr_fn": "match_rms_adamw"}
_EMBEDDING = re.compile(r"embed|lm_?head|(\b|_)(embs?|wte|wpe|bias_table)(\b|_|\d)")
_OUTPUT = re.compile(r"(\w+_)?(heads?|classifier|logits|score)|output(_layer)?|fc")
_NUMBERED = re.compile(r"(\w+_)?\d+")


def role_of(name: str) -> Role:
    """What a parameter's name says of its place in the model."""
    parts = re.split(r"[./]", name.lower())
    blocks = [at for at, part in enumerate(parts) if _NUMBERED.fullmatch(part)]
    # A block with layers of its own belongs to a network, even if that is called an embedder.
    innermost = max([0, *(at for at in blocks if at + 2 < len(parts))])
    if _EMBEDDING.search(".".join(parts[innermost:])):
        return "outer"
    # Within a numbered block, "output" or "fc" is only that block's.
    if any(map(_OUTPUT.fullmatch, parts[: min([*blocks, len(parts)])])):
        return "outer"
    return "experts" if "expert" in name.lower() else "hidden"


def goes_to_muon(group: Mapping[str, Any], key: Key, shape: Sequence[int], is_real: bool, role: Role | None) -> bool:
    """Whether Muon steps a group's parameter. `role` is None if nothing is known of its place in the model."""
    if group.get("use_muon") is not None:
        return flag("use_muon", group["use_muon"])
    if role == "experts" and len(shape) == 3 and group.get("flatten") is None and _has_matrices(shape, False):
        raise ValueError(
            f"parameter {key!r}: expected flatten=False, which has Muon take each of these experts as a matrix, or "
            f"'use_muon': False in its group; found neither for shape {tuple(shape)}"
        )
    if not is_real or not _has_matrices(shape, group.get("flatten")):
        return False
    if role is None:
        raise ValueError(
            f"parameter {key!r}: expected a name, or 'use_muon' in its group, since a matrix of shape {tuple(shape)} "
            "may be hidden, an embedding or the output layer. In torch, module=model tells that too"
        )
    return role != "outer"


def _has_matrices(shape: Sequence[int], flatten: bool | None) -> bool:
    if len(shape) < 2 or (len(shape) == 3 and flatten is None):
        return False
    is_stack = flatten is not None and not flatten
    sides = shape[-2:] if is_stack else (shape[0], max(shape[1:]))
    return min(sides) > 1


def with_defaults(options: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """Check the names of a constructor's options, and add the defaults that are not the rules' own."""
    for name in options.keys() - known:
        raise TypeError(no_option("MuonAdamW", name, known))
    return _DEFAULTS | {name: value for name, value in options.items() if value is not DEFAULT}


def options_for(options: Mapping[str, Any], own: Collection[str], others: Collection[str]) -> dict[str, Any]:
    """The options for the rule with the `own` names. Those that neither rule has stay, for it to refuse."""
    foreign = {*others, "use_muon", "adamw"}
    return {name: value for name, value in options.items() if name in own or name not in foreign}


def adamw_options(adamw: object, rule: Rule) -> dict[str, Any]:
    """Check the names in the argument `adamw`, and return a copy."""
    if not isinstance(adamw, Mapping | None):
        raise TypeError(f"adamw: expected AdamW's options in a dict, found {shown(adamw)}")
    for name in adamw or ():
        if name in (*OUTSIDE_GROUPS, *SAME_IN_ALL_GROUPS, "clip_norm", "clip_scope"):
            raise ValueError(f"{name}: expected it as an option of MuonAdamW, found it in adamw")
        if name not in rule.attribute_names:
            raise TypeError(no_option("adamw", name, rule.attribute_names))
    return dict(adamw or {})


def sign_constructor(cls: Any, muon: type, adamw: type, **types: Any) -> None:
    """Give a `MuonAdamW` class a signature that lists both rules' options. `types` are those of its own arguments."""
    options = dict(signature(muon).parameters)
    for name, each in signature(adamw).parameters.items():
        if options.setdefault(name, each).default != each.default:  # Each rule keeps its own.
            options[name] = options[name].replace(default=DEFAULT)
    types = {name: each.annotation for name, each in options.items()} | {"adamw": Mapping[str, Any] | None} | types
    written = {name: x.default for name, x in signature(cls.__init__).parameters.items() if name != "options"}
    defaults = {name: each.default for name, each in options.items()} | _DEFAULTS | written
    arguments = {name: (types.get(name, REQUIRED), defaults[name]) for name in (*written, *options)}
    sign(cls.__init__, cls.__module__, cls.__init__.__qualname__, signature_of(arguments, positional=5))
