"""Derives from a rule the signatures of its class, its step function and its torch class.

A signature only describes. A call passes on just the arguments that it gives, so that a convention can set the rest.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import lru_cache
from inspect import Parameter, Signature, cleandoc
from types import GenericAlias
from typing import Any, Literal, TypeAlias, get_origin

import numpy as np

from ..arrays.descriptors import Array
from ..options import DEFAULT, OUTSIDE_GROUPS, SHARED, Option, Schedule
from ..options.checks import Rate
from . import Rule

#: The type and the default of each argument, by its name.
Arguments: TypeAlias = dict[str, tuple[Any, Any]]
REQUIRED: Any = Parameter.empty
#: Ends the section "Parameters" of each built-in array class.
AS_FOR_EVERY_CLASS = "\nparams, lr, grads\n    As for every `Optimizer`, which also lists the shared options."
#: What some shared options take beyond what their defaults imply.
_ALSO = {"bounds": tuple[Any, Any], "lr_mult": Array, "grad_scale": Array, "state_dtype": np.dtype[Any] | type}
_TORCH_SWITCHES: Arguments = dict.fromkeys(("foreach", "fused"), (bool | None, None))
_TORCH_SWITCHES |= dict.fromkeys(("capturable", "differentiable"), (bool, False))


def options_of(rule: Rule) -> Arguments:
    """The learning rate, the rule's own options, and then the shared ones."""
    options = rule.all_options | {name: SHARED[name] for name in OUTSIDE_GROUPS}
    own = [name for name in rule.all_options if name not in rule.shared]
    arguments: Arguments = {"lr": (Rate, rule.lr)}
    for name in dict.fromkeys([*own, *options]):
        kind = _type_of(options[name])
        if name in _ALSO and name not in own:
            kind = (None if name == "bounds" else kind) | _ALSO[name]
        elif name in rule.per_parameter:
            kind |= Array
        arguments[name] = kind, options[name].default
    return arguments


@lru_cache(maxsize=256)
def _type_of(option: Option) -> Any:
    """The type that an option's words or its default imply."""

    def like(value: object) -> Any:
        return float | None if value is None else type(value)

    if option.kind:
        return option.kind
    if option.words:
        words: Any = Literal[option.words]
        return words | None if option.default is None else words
    if isinstance(option.default, tuple):
        return GenericAlias(tuple, tuple(map(like, option.default)))
    try:
        option.check("", None)
    except (TypeError, ValueError):
        return like(option.default)
    return like(option.default) | None


def signature_of(arguments: Arguments, positional: int) -> Signature:
    """So many of the first arguments may be given by position, and the others only by name."""
    kinds = [Parameter.POSITIONAL_OR_KEYWORD] * positional + [Parameter.KEYWORD_ONLY] * (len(arguments) - positional)
    parameters = [
        Parameter(name, kind, default=default, annotation=annotation)
        for kind, (name, (annotation, default)) in zip(kinds, arguments.items(), strict=True)
    ]
    return Signature(parameters, return_annotation=None)


def sign(function: Any, module: str, qualname: str, signature: Signature) -> None:
    """Give a function the name and the signature that `help`, `inspect`, `typing` and `pickle` see."""
    function.__module__, function.__qualname__, function.__name__ = module, qualname, qualname.rpartition(".")[2]
    function.__signature__ = signature
    annotations = {name: each.annotation for name, each in signature.parameters.items() if name != "self"}
    function.__annotations__ = annotations | {"return": None}


def add_array_constructor(cls: Any, params: Any, grads: Any, scaler: type) -> None:
    """Give an array class its rule's constructor. The other arguments are the types that layers above define."""
    arguments = {"params": (params, REQUIRED)} | options_of(cls._rule) | {"grads": (grads | None, None)}
    also = dict.fromkeys(cls._rule.schedulable, Schedule) | {"grad_scale": scaler | Schedule}
    for name, more in also.items():
        kind, default = arguments[name]
        if get_origin(kind) is tuple:  # Each item may have a schedule of its own.
            kind = GenericAlias(tuple, tuple(item | Schedule for item in kind.__args__))
        arguments[name] = kind | more, default
    if _is_built_in(cls) and cls.__doc__:
        cls.__doc__ = cleandoc(cls.__doc__).replace("\n\nNotes\n", f"{AS_FOR_EVERY_CLASS}\n\nNotes\n")
    _add_constructor(cls, signature_of({"self": (REQUIRED, REQUIRED)} | arguments, 3), None)


def _torch_options(cls: Any, torch: Any) -> Arguments:
    """A torch class's options, under torch's names."""
    spelled = {ours: theirs for theirs, ours in cls._names.items()}
    named = {spelled.get(name, name): each for name, each in options_of(cls._rule).items()}
    for name, (kind, default) in named.items():
        if name in ("lr", "weight_decay", "betas"):
            number = float | torch.Tensor
            kind = GenericAlias(tuple, (number,) * len(default)) if type(default) is tuple else number
            named[name] = kind, default
        elif name.endswith("_dtype"):
            named[name] = kind | torch.dtype, default
    named |= {name: (type(default), default) for name, default in cls._own_defaults.items() if name in named}
    named |= {theirs: named[ours] for theirs, ours in cls._rule.aliases.items() if theirs in cls._aliases}
    switches = {name: each for name, each in _TORCH_SWITCHES.items() if name not in named}
    groups = dict.fromkeys(cls._process_groups, (Any, None))
    return named | groups | switches


def add_torch_constructor(cls: Any, base: Any, torch: Any) -> None:
    """Give a torch class its rule's constructor, with the order in `cls._arguments`. It calls that of `base`."""
    named = _torch_options(cls, torch)
    before, _, after = f"lr {cls._arguments}".partition("*")
    positional, keywords = ([name for name in part.split() if name in named] for part in (before, after))
    params: Any = Iterable[torch.Tensor] | Iterable[tuple[str, torch.Tensor]] | Iterable[dict[str, Any]]
    listed = {name: named[name] for name in (*positional, *keywords)}
    first = {"self": (REQUIRED, REQUIRED), "params": (params, REQUIRED)}
    signature = signature_of(first | listed | named, 2 + len(positional))
    # As in torch, these stand in `defaults` even if they are left out.
    left_out = {name: default if name in _TORCH_SWITCHES else DEFAULT for name, (_, default) in listed.items()}

    def construct(self: Any, /, *args: Any, **kwargs: Any) -> None:
        known = {name: value for name, value in kwargs.items() if name in signature.parameters}
        base.__init__(**left_out | kwargs | signature.bind(self, *args, **known).arguments)

    _add_constructor(cls, signature, construct if cls._arguments else None)


def _is_built_in(thing: object) -> bool:
    return str(getattr(thing, "__module__", "")).startswith("optim_gpu.")


def _add_constructor(cls: Any, signature: Signature, construct: Callable[..., None] | None) -> None:
    """By default it calls the next base's. A constructor that the user wrote, in the class or in a base, stays."""
    is_ours = hasattr(cls.__init__, "__signature__") or _is_built_in(cls.__init__)
    if "__init__" in vars(cls) or not is_ours:
        return

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> None:
        super(cls, self).__init__(*args, **kwargs)

    cls.__init__ = construct or forward
    sign(cls.__init__, cls.__module__, f"{cls.__qualname__}.__init__", signature)
