"""Declares options, the shared ones among them, and checks their values."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias, TypedDict, get_args

import numpy as np

from ..arrays.dtypes import REALS
from .checks import (
    below_one,
    check_pair_of_bounds,
    check_seed,
    flag,
    fraction,
    inward,
    limit,
    non_negative,
    number_like,
    one_of,
    or_none,
    several,
)
from .naming import hint, squeezed

#: An option's value as a function of the number of earlier steps.
Schedule: TypeAlias = Callable[[int], float]
#: A parameter's name, else its position among all of the optimizer's parameters.
Key: TypeAlias = str | int
#: A framework whose defaults and switches a rule can take.
Convention: TypeAlias = Literal["torch", "caffe2", "singa", "nntrainer", "tensorflow", "keras", "optax"]
CONVENTIONS = get_args(Convention)
#: How 16-bit weights are stored.
Rounding: TypeAlias = Literal["compensated", "stochastic", "nearest"]
StateDtype: TypeAlias = Literal["float32", "bfloat16", "int8"]
ROUNDINGS, STATE_DTYPES = get_args(Rounding), get_args(StateDtype)


class _Default:
    def __repr__(self) -> str:
        return "<default>"


#: Stands for an option that was left out, and so takes the default of the rule or of the convention.
DEFAULT: Any = _Default()


class Option(NamedTuple):
    default: Any
    #: Takes the option's name and a value. Returns the value in its plain form, or raises.
    check: Callable[[str, Any], Any]
    #: A checked value as the numbers that kernels read, always equally many.
    encode: Callable[[Any], tuple[float, ...]] = lambda value: value if isinstance(value, tuple) else (value or 0,)


def _state_dtype(name: str, value: Any) -> Any:
    is_dtype = isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic))
    return one_of(*STATE_DTYPES, None)(name, np.dtype(value).name if is_dtype else value)


def _convention(name: str, value: Any) -> str | None:
    if value is not None and (not isinstance(value, str) or value not in CONVENTIONS):
        raise (ValueError if isinstance(value, str) else TypeError)(
            f"{name}: expected one of {', '.join(CONVENTIONS)}, found {value!r}{hint(value, CONVENTIONS)}"
        )
    return value


#: The options of every rule, apart from `lr`, `grad_scale` and `backend`, which depend on the arrays.
SHARED = {
    "convention": Option(None, _convention, lambda _: ()),
    "clip_norm": Option(None, or_none(limit)),
    "clip_scope": Option("global", one_of("global", "array"), lambda scope: (scope == "array",)),
    "clip_value": Option(None, or_none(limit), lambda value: (value or math.inf,)),
    "bounds": Option(None, check_pair_of_bounds, lambda bounds: sum((inward(bounds, real) for real in REALS), ())),
    "ema_decay": Option(None, or_none(fraction)),
    "lr_mult": Option(1.0, non_negative),
    "weight_decay": Option(0.0, non_negative),
    "decoupled_weight_decay": Option(False, flag),
    "maximize": Option(False, flag),
    "zero_grad": Option(False, flag),
    "rounding": Option("compensated", one_of(*ROUNDINGS), lambda _: ()),
    "state_dtype": Option(None, _state_dtype, lambda _: ()),
    "seed": Option(0, check_seed, lambda seed: divmod(seed, 2**32)),
}
#: A rule that declares one of these only changes its default. The set never grows: a user's rule may already have an
#: option or state by the name of a later shared option, and then keeps it and goes without the shared one.
_RESERVED = frozenset(
    {"convention", "clip_norm", "clip_scope", "clip_value", "bounds", "ema_decay", "lr_mult", "weight_decay"}
    | {"decoupled_weight_decay", "maximize", "zero_grad", "rounding", "state_dtype", "seed"}
)


def shared_beside(own: Iterable[str]) -> dict[str, Option]:
    """The shared options of a rule that has these names for itself."""
    taken = set(map(squeezed, own))
    return {name: each for name, each in SHARED.items() if name in _RESERVED or squeezed(name) not in taken}


def declared_option(name: str, default: Any) -> Option:
    """A rule's option, with the check that its default implies."""
    if isinstance(default, Option):
        return default
    if name in _RESERVED:
        return SHARED[name]._replace(default=SHARED[name].check(name, default))
    check: Callable[[str, Any], Any]
    if isinstance(default, tuple) and default:
        check = partial(several, [below_one if name == "betas" else number_like(name, each) for each in default])
    elif isinstance(default, numbers.Real):
        check = flag if isinstance(default, bool) else number_like(name, default)
    else:
        raise TypeError(f"options: expected a flag, a number or a tuple as the default of {name}, found {default!r}")
    return Option(check(name, default), check)


class SharedOptions(TypedDict, total=False):
    convention: Convention | None
    clip_norm: float | None
    clip_scope: Literal["global", "array"]
    clip_value: float | None
    bounds: tuple[float | None, float | None] | None
    ema_decay: float | None
    decoupled_weight_decay: bool
    maximize: bool
    zero_grad: bool
    rounding: Rounding
    state_dtype: StateDtype | np.dtype[Any] | type | None
    seed: int
    backend: Literal["cuda", "native", "numpy"] | None
