"""Declares options, the shared ones among them, and checks their values."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias, TypedDict

import numpy as np

from .arrays import Array

#: A learning rate: a number, or a one-element array on the parameters' device.
Rate: TypeAlias = float | Array
#: A parameter's name, else its position among all of the optimizer's parameters.
Key: TypeAlias = str | int


class _Default:
    def __repr__(self) -> str:
        return "<default>"


#: Stands in a signature for the rule's default, which is declared once, beside its formula.
DEFAULT: Any = _Default()


class Option(NamedTuple):
    default: Any
    #: Takes the option's name and a value. Returns a float, a bool or a tuple of floats, or raises.
    check: Callable[[str, Any], Any]


def _within(expected: str, accepts: Callable[[float], bool]) -> Callable[[str, Any], float]:
    def check(name: str, value: Any) -> float:
        if type(value) is not float and (isinstance(value, bool) or not isinstance(value, numbers.Real)):
            raise TypeError(f"{name}: expected {expected}, found {type(value).__name__} {value!r}")
        try:
            number = float(value)
        except OverflowError:
            number = math.inf
        if not accepts(number):
            raise ValueError(f"{name}: expected {expected}, found {value!r}")
        return number

    return check


non_negative = _within("a finite number >= 0", lambda x: 0 <= x < math.inf)
fraction = _within("a number in [0, 1]", lambda x: 0 <= x <= 1)
_below_one = _within("a number in [0, 1)", lambda x: 0 <= x < 1)


def decay_pair(name: str, value: Any) -> tuple[float, float]:
    if not isinstance(value, tuple | list):
        raise TypeError(f"{name}: expected a pair of numbers in [0, 1), found {type(value).__name__} {value!r}")
    if len(value) != 2:
        raise ValueError(f"{name}: expected a pair of numbers in [0, 1), found {value!r}")
    return _below_one(f"{name}[0]", value[0]), _below_one(f"{name}[1]", value[1])


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name}: expected True or False, found {type(value).__name__} {value!r}")
    return bool(value)


#: The options of every rule, apart from `lr` and `backend`, which depend on the arrays.
SHARED = {
    "lr_mult": Option(1.0, non_negative),
    "weight_decay": Option(0.0, non_negative),
    "decoupled_weight_decay": Option(False, flag),
    "maximize": Option(False, flag),
    "zero_grad": Option(False, flag),
}


class _SharedOptions(TypedDict, total=False):
    weight_decay: float
    decoupled_weight_decay: bool
    maximize: bool
    zero_grad: bool
    backend: Literal["cuda", "numpy"] | None


class FunctionOptions(_SharedOptions, total=False):
    """The keyword arguments that every step function takes."""

    lr_mult: float


class ClassOptions(_SharedOptions, total=False):
    """The keyword arguments that every optimizer class takes."""

    lr_mult: float | Mapping[Any, float]


# What other frameworks call our options, where spelling alone would not find them.
_ALIASES = {"alpha": "rho", "learning_rate": "lr", "epsilon": "eps", "beta1": "betas", "beta2": "betas"}


def suggestion(name: object, known: Iterable[Key]) -> str:
    """The end of an error message: the known name nearest to a wrong one, if any is near."""
    import difflib

    names = [each for each in known if isinstance(each, str)]
    text = str(name).lower() if str(name).lower() in (*names, *_ALIASES) else str(name)
    nearest = difflib.get_close_matches(_ALIASES.get(text, text), names, n=1)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""
