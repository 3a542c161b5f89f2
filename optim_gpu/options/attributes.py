"""Lets options be read and set as attributes, as in ``opt.weight_decay = 0.1``."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, Protocol

from ..arrays.descriptors import is_array
from .checks import hint


class HasOptions(Protocol):
    def _option_names(self) -> tuple[str, ...]:
        """Empty until the object is built."""


def ordinary_attribute(inherited: super, name: str) -> Any:
    """For a `__getattr__` that was asked for no option: a later base's answer, or else the usual error."""
    return getattr(inherited, "__getattr__", inherited.__getattribute__)(name)


def assigned(
    owner: HasOptions, name: str, value: Any, set_option: Callable[[str, Any], None], strict: bool = False
) -> bool:
    """Set an option, or return False if the name is an ordinary attribute's.

    It is one if the class has it, or if a subclass's constructor assigns it. A misspelled option, or another
    library's name for one, is an error if `strict`. Trainers put attributes of their own on a torch optimizer, so
    there it is only a warning.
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
            message = f"{name!r} is no option, so assigning it has no effect on the steps{_advice(name, options)}"
            if strict:
                raise AttributeError(message)
            warnings.warn(message, stacklevel=3)
        return False
    # A subclass's other methods may only take note of the first group's value.
    if not (in_method and type(value) is float and value is getattr(owner, name)):
        set_option(name, value)
    return True


def check_alike(name: str, values: Sequence[Any]) -> None:
    """Refuse an assignment to an option whose `values`, one for each group, differ.

    ``opt.lr *= 0.5`` reads the first group's, and would give all groups half of that.
    """
    if not all(_is_same(values[0], value) for value in values):
        raise ValueError(
            f"{name}: expected the same value in all groups, since an assignment sets them all; found that they "
            f"differ. Set {name!r} in each of param_groups"
        )


def _is_same(value: Any, other: Any) -> bool:
    """An array is the same only as itself."""
    if value is other:
        return True
    if isinstance(value, tuple | list) and isinstance(other, tuple | list):
        return len(value) == len(other) and all(map(_is_same, value, other))
    if isinstance(value, Mapping) and isinstance(other, Mapping):
        return value.keys() == other.keys() and all(_is_same(value[key], other[key]) for key in value)
    return not (is_array(value) or is_array(other)) and bool(value == other)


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
