"""Lets options be read and set as attributes, as in ``opt.weight_decay = 0.1``."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Collection
from typing import Any, Protocol

from .naming import hint


class HasOptions(Protocol):
    def _option_names(self) -> Collection[str]:
        """Empty until the object is built."""


def ordinary_attribute(inherited: super, name: str) -> Any:
    """For a `__getattr__` that was asked for no option: a later base's answer, or else the usual error."""
    return getattr(inherited, "__getattr__", inherited.__getattribute__)(name)


def sets_option(owner: HasOptions, name: str, value: Any) -> bool:
    """Whether an assignment is to an option.

    A name stays an ordinary attribute if the class has it, or if a subclass's constructor assigns it.
    """
    if name in owner.__dict__ or name.startswith("_") or not (options := owner._option_names()):
        return False
    if hasattr(type(owner), name):
        if name in options and isinstance(value, bool) and callable(getattr(type(owner), name)):
            raise AttributeError(f"{name}: that is a method; set the option {name!r} in each of param_groups")
        return False
    if _is_being_constructed(owner):
        return False
    if name not in options and (advice := hint(name, options)).startswith("; did you mean"):
        warnings.warn(f"{name!r} is no option, so assigning it has no effect on the steps{advice}", stacklevel=3)
    return name in options


def _is_being_constructed(owner: object) -> bool:
    """Nothing tells a base class when a subclass's constructor ends, so it is looked for among the callers."""
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        code = frame.f_code
        if code.co_name == "__init__" and code.co_argcount and frame.f_locals.get(code.co_varnames[0]) is owner:
            return True
    return False
