"""Declares options, the shared ones among them, and checks their values."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from .arrays import Array
from .dtypes import REALS
from .naming import hint, squeezed

#: A learning rate: a number, or a one-element array on the parameters' device.
Rate: TypeAlias = float | Array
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


#: Stands in a signature for the rule's default, which is declared once, beside its formula.
DEFAULT: Any = _Default()


class Option(NamedTuple):
    default: Any
    #: Takes the option's name and a value. Returns the value in its plain form, or raises.
    check: Callable[[str, Any], Any]
    #: A checked value as the numbers that kernels read, always equally many.
    encode: Callable[[Any], tuple[float, ...]] = lambda value: value if isinstance(value, tuple) else (value or 0,)


def within(expected: str, accepts: Callable[[float], bool]) -> Callable[[str, Any], float]:
    def check(name: str, value: Any) -> float:
        if type(value) is not float and (isinstance(value, bool) or not isinstance(value, numbers.Real)):
            raise TypeError(f"{name}: expected {expected}, found {type(value).__name__} {value!r}")
        try:
            number = float(value)
        except OverflowError:
            number = math.nan
        if not accepts(number):
            raise ValueError(f"{name}: expected {expected}, found {value!r}")
        return number

    return check


non_negative = within("a finite number >= 0", lambda x: 0 <= x < math.inf)
fraction = within("a number in [0, 1]", lambda x: 0 <= x <= 1)
finite = within("a finite number", math.isfinite)
_below_one = within("a number in [0, 1)", lambda x: 0 <= x < 1)
_limit = within("a number > 0, or None", lambda x: x > 0)
_bound = within("a number or None", lambda x: not math.isnan(x))


def items_of(value: Any) -> list[Any] | None:
    """The items of any sequence or 1-d array, and None for anything else. Text is no sequence here."""
    if getattr(value, "ndim", None) == 1 and hasattr(value, "tolist"):
        return list(value.tolist())
    return list(value) if isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray) else None


def _or_none(check: Callable[[str, Any], float]) -> Callable[[str, Any], float | None]:
    return lambda name, value: None if value is None else check(name, value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name}: expected True or False, found {type(value).__name__} {value!r}")
    return bool(value)


def _one_of(*words: str | None) -> Callable[[str, Any], Any]:
    def check(name: str, value: Any) -> Any:
        if not isinstance(value, str | None) or value not in words:
            expected = f"{', '.join(map(repr, words[:-1]))} or {words[-1]!r}"
            message = f"{name}: expected {expected}, found {value!r}{hint(value, [*filter(None, words)])}"
            raise (ValueError if isinstance(value, str) else TypeError)(message)
        return value and str(value)

    return check


def _state_dtype(name: str, value: Any) -> Any:
    is_dtype = isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic))
    return _one_of(*STATE_DTYPES, None)(name, np.dtype(value).name if is_dtype else value)


def _seed(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name}: expected an integer, found {type(value).__name__} {value!r}")
    if not 0 <= int(value) < 2**64:
        raise ValueError(f"{name}: expected an integer from 0 to 2**64 - 1, found {value}")
    return int(value)


def _convention(name: str, value: Any) -> str | None:
    if value is not None and (not isinstance(value, str) or value not in CONVENTIONS):
        raise (ValueError if isinstance(value, str) else TypeError)(
            f"{name}: expected one of {', '.join(CONVENTIONS)}, found {value!r}{hint(value, CONVENTIONS)}"
        )
    return value


def _bounds(name: str, value: Any) -> tuple[float | None, float | None] | None:
    if value is None:
        return None
    if (sides := items_of(value)) is None:
        raise TypeError(f"{name}: expected (low, high), found {type(value).__name__} {value!r}")
    if len(sides) != 2:
        raise ValueError(f"{name}: expected (low, high), found {value!r}")
    low, high = (_or_none(_bound)(f"{name}[{side}]", sides[side]) for side in (0, 1))
    if not holds_finite((low, high), "float64"):
        raise ValueError(f"{name}: expected low <= high, with a finite number between them; found {value!r}")
    return low, high


def holds_finite(bounds: tuple[float | None, float | None], real: str) -> bool:
    """Whether a finite number of a type lies within bounds."""
    low, high = inward(bounds, real)
    return low <= high and low != math.inf and high != -math.inf


@lru_cache(maxsize=256)
def inward(bounds: tuple[float | None, float | None] | None, real: str) -> tuple[float, float]:
    """The least and the greatest number of a type that lie within bounds."""

    def up(bound: float | None) -> float:
        if bound is None:
            return -math.inf
        tiny = float(np.finfo("float64" if real == "float64" else "float32").tiny)
        if 0 < abs(bound) < tiny:  # Kernels would flush a subnormal bound to zero.
            bound = tiny if bound > 0 else 0.0
        with np.errstate(all="ignore"):
            near = np.dtype("float32" if real == "bfloat16" else real).type(bound)
            near = near if float(near) >= bound else np.nextafter(near, type(near)(math.inf))
        if real == "bfloat16":  # by its bits, which needs no ml_dtypes
            near = (near.view(np.uint32) + np.uint32(0xFFFF * (near > 0)) & np.uint32(0xFFFF0000)).view(np.float32)
        return float(near)

    low, high = bounds or (None, None)
    return up(low), 0.0 - up(None if high is None else -high)


#: The options of every rule, apart from `lr`, `grad_scale` and `backend`, which depend on the arrays.
SHARED = {
    "convention": Option(None, _convention, lambda _: ()),
    "clip_norm": Option(None, _or_none(_limit)),
    "clip_scope": Option("global", _one_of("global", "array"), lambda scope: (scope == "array",)),
    "clip_value": Option(None, _or_none(_limit), lambda limit: (limit or math.inf,)),
    "bounds": Option(None, _bounds, lambda bounds: sum((inward(bounds, real) for real in REALS), ())),
    "ema_decay": Option(None, _or_none(fraction)),
    "lr_mult": Option(1.0, non_negative),
    "weight_decay": Option(0.0, non_negative),
    "decoupled_weight_decay": Option(False, flag),
    "maximize": Option(False, flag),
    "zero_grad": Option(False, flag),
    "rounding": Option("compensated", _one_of(*ROUNDINGS), lambda _: ()),
    "state_dtype": Option(None, _state_dtype, lambda _: ()),
    "seed": Option(0, _seed, lambda seed: divmod(seed, 2**32)),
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
        check = partial(_several, [_below_one if name == "betas" else _number_like(name, each) for each in default])
    elif isinstance(default, numbers.Real):
        check = flag if isinstance(default, bool) else _number_like(name, default)
    else:
        raise TypeError(f"options: expected a flag, a number or a tuple as the default of {name}, found {default!r}")
    return Option(check(name, default), check)


def _number_like(name: str, default: Any) -> Callable[[str, Any], float]:
    return finite if math.copysign(1, finite(name, default)) < 0 else non_negative


def _several(checks: list[Callable[[str, Any], float]], name: str, value: Any) -> tuple[float, ...]:
    if (items := items_of(value)) is None or len(items) != len(checks):
        kind = TypeError if items is None else ValueError
        raise kind(f"{name}: expected {'a pair of' if len(checks) == 2 else len(checks)} numbers, found {value!r}")
    return tuple(check(f"{name}[{at}]", items[at]) for at, check in enumerate(checks))
