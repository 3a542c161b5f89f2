"""Lets options be read and set as attributes, as in ``opt.weight_decay = 0.1``."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from functools import lru_cache
from typing import Any, Protocol

from .naming import hint


class HasOptions(Protocol):
    def _option_names(self) -> tuple[str, ...]:
        """Empty until the object is built."""


def ordinary_attribute(inherited: super, name: str) -> Any:
    """For a `__getattr__` that was asked for no option: a later base's answer, or else the usual error."""
    return getattr(inherited, "__getattr__", inherited.__getattribute__)(name)


def assigned(owner: HasOptions, name: str, value: Any, set_option: Callable[[str, Any], None]) -> bool:
    """Set an option, or return False if the name is an ordinary attribute's.

    It is one if the class has it, or if a subclass's constructor assigns it.
    """
    if name in owner.__dict__ or name.startswith("_") or not (options := owner._option_names()):
        return False
    if hasattr(type(owner), name):
        if name in options and isinstance(value, bool) and callable(getattr(type(owner), name)):
            raise AttributeError(f"{name}: that is a method; set the option {name!r} in each of param_groups")
        return False
    if name not in options and not _advice(name, options):
        return False
    caller: Any = sys._getframe(2)  # above `__setattr__`
    if _is_being_constructed(owner, caller):
        return False
    subclasses = {each.__name__ for each in type(owner).__mro__}
    in_method = _has_self(caller, owner) and ["", *caller.f_code.co_qualname.split(".")][-2] in subclasses
    if name not in options:
        if not in_method:
            advice = _advice(name, options)
            warnings.warn(f"{name!r} is no option, so assigning it has no effect on the steps{advice}", stacklevel=3)
        return False
    # A subclass's other methods may only take note of the first group's value, or mean something else by the name.
    if in_method and type(value) is float and value is getattr(owner, name):
        return True
    try:
        set_option(name, value)
    except (TypeError, ValueError) as error:
        if not in_method:
            raise
        warnings.warn(f"{type(owner).__name__} keeps {name!r} as its own attribute, since {error}", stacklevel=3)
        return False
    return True


@lru_cache(maxsize=256)
def _advice(name: str, options: tuple[str, ...]) -> str:
    """The option that was meant, if any. It is cached, since GradScaler sets and deletes attributes in every step."""
    return advice if (advice := hint(name, options)).startswith("; did you mean") else ""


def _is_being_constructed(owner: object, frame: Any) -> bool:
    """Nothing tells a base class when a subclass's constructor ends, so it is looked for among the callers."""
    while frame and not (frame.f_code.co_name == "__init__" and _has_self(frame, owner)):
        frame = frame.f_back
    return frame is not None


def _has_self(frame: Any, owner: object) -> bool:
    return bool(frame.f_code.co_argcount) and frame.f_locals.get(frame.f_code.co_varnames[0]) is owner
