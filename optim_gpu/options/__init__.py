"""The table of the options that every rule has. A new one is a row of SHARED."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from ..arrays.dtypes import REALS
from ..errors import shown as shown
from ..formats import STATE_FORMATS, WEIGHT_FORMATS
from . import checks

#: An option's value as a function of the number of earlier steps.
Schedule: TypeAlias = Callable[[int], float]
#: A parameter's name, else its position among all of the optimizer's parameters.
Key: TypeAlias = str | int
#: A framework whose defaults and switches a rule can take.
Convention: TypeAlias = Literal["torch", "caffe2", "singa", "nntrainer", "tensorflow", "keras", "optax"]
CONVENTIONS = get_args(Convention)


class _Default:
    def __repr__(self) -> str:
        return "<default>"


#: Stands for an option that was left out, and so takes the default of the rule or of the convention.
DEFAULT: Any = _Default()


class Option(NamedTuple):
    """A row of the table below, or an option of one rule."""

    default: Any
    #: Takes the option's name and a value. Returns the value in its plain form, or raises.
    check: Callable[[str, Any], Any]
    #: A checked value as the numbers that kernels read, always equally many.
    encode: Callable[[Any], tuple[float, ...]] = lambda value: value if isinstance(value, tuple) else (value or 0,)
    #: Each group has its own value, or all groups show the optimizer's, or it is outside `param_groups`.
    scope: Literal["group", "optimizer", "outside"] = "group"
    fixed: bool = False  #: whether it can be set only in the constructor
    #: The `Switches` that are on while it is set. Without any, and unless it is itself one, it is only a value.
    turns_on: tuple[str, ...] = ()
    shapes_state: str | None = None  #: the state that, made under one value, means something else under another
    free_under: str | None = None  #: a flag under which it may change all the same. Only then has it a schedule
    words: tuple[str, ...] = ()  #: its values, if they are text
    doc: str = ""
    kind: Any = None  #: its type in signatures, where the default does not imply it


class Switches(NamedTuple):
    """The options that choose kernels. Changing one needs a new plan, and changing any other does not."""

    states: tuple[bool, ...] = ()  #: whether each of the rule's states is needed, and then the average
    zero_grad: bool = False
    conditioned: bool = False  #: the step may scale, clip, bound or skip
    measured: bool = False  #: it needs the gradients' norms
    scaled: bool = False
    skip_nonfinite: bool = False
    rounding: str = "nearest"
    state_dtype: str | None = None
    complex_mode: str = "pairs"
    special: tuple[bool, ...] = ()  #: whether each of the rule's `special` options has its special value
    cautious_weight_decay: bool = False
    transform_dtype: str | None = None
    flatten: bool | None = None
    split: int | tuple[int, ...] | None = None
    narrowest: tuple[tuple[str, str], ...] = ()  #: states, each with the narrowest format that the rule allows it

    @property
    def modulus(self) -> bool:
        return self.complex_mode == "modulus"

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Switches:
        """Make the switches from the checked values of shared options."""
        given = [name for name, value in values.items() if value is not None and value is not False]
        on = [switch for name in given if name in SHARED for switch in SHARED[name].turns_on]
        own: dict[str, Any] = {name: values[name] for name in cls._fields if name in values}
        own.update(dict.fromkeys(on, True))
        return cls(**own)

    def joined(self, other: Switches) -> Switches:
        """Return these switches, with those that are on in `other` turned on too."""
        on: dict[str, Any] = {name: True for name, value in zip(self._fields, other, strict=True) if value is True}
        return self._replace(**on) if on else self


def no_numbers(value: Any) -> tuple[float, ...]:
    """Encode an option that no kernel reads."""
    return ()


def _word(default: str | None, *words: str | None, **more: Any) -> Option:
    """Make an option that takes one of some words, or None if that is its default. A dtype stands for its name."""
    check_word = checks.one_of(*dict.fromkeys([*words, default]))

    def check(name: str, value: Any) -> Any:
        is_dtype = isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic))
        return check_word(name, np.dtype(value).name if is_dtype else value)

    return Option(default, check, no_numbers, words=tuple(filter(None, words)))._replace(**more)


#: The options of every rule.
SHARED = {
    "convention": _word(
        None,
        *CONVENTIONS,
        fixed=True,
        doc='A framework, such as ``"keras"``, whose defaults and switches stand in for those that you leave out.',
    ),
    "clip_norm": Option(
        None,
        checks.or_none(checks.limit),
        turns_on=("conditioned", "measured"),
        doc="The limit for the gradients' norm.",
    ),
    "clip_scope": _word(
        "global",
        "global",
        "array",
        encode=lambda scope: (scope == "array",),
        doc='Whether that is the norm of all gradients together (``"global"``), or of each (``"array"``).',
    ),
    "clip_value": Option(
        None,
        checks.or_none(checks.limit),
        lambda value: (value or math.inf,),
        turns_on=("conditioned",),
        doc="Clamp each element of the gradients to ±clip_value.",
    ),
    "bounds": Option(
        None,
        checks.check_pair_of_bounds,
        lambda bounds: sum((checks.inward(bounds, real) for real in REALS), ()),
        turns_on=("conditioned",),
        doc="Clamp the weights to ``(low, high)``. Either may be None, an array, or in a class a dict by key.",
    ),
    "ema_decay": Option(
        None, checks.or_none(checks.fraction), doc='Keep an EMA of the weights, as the state ``"ema"``.'
    ),
    "lr_mult": Option(
        1.0, checks.non_negative, doc="Multiplies the learning rate: a number, an array, or a dict of those by key."
    ),
    "weight_decay": Option(0.0, checks.non_negative, doc="The factor λ of the weights' decay."),
    "decoupled_weight_decay": Option(
        False, checks.flag, doc="Subtract lr·λ·p from the weight. If False, add λ·p to the gradient."
    ),
    "cautious_weight_decay": Option(
        False,
        checks.flag,
        no_numbers,
        doc="Leave out the decoupled decay of each weight that the step moves away from 0 (Chen et al., 2025).",
    ),
    "maximize": Option(False, checks.flag, doc="Negate the gradients."),
    "zero_grad": Option(False, checks.flag, doc="Zero the gradients in the same pass."),
    "rounding": _word("compensated", *WEIGHT_FORMATS, fixed=True, doc="How 16-bit weights are stored."),
    "state_dtype": _word(
        None,
        *STATE_FORMATS,
        fixed=True,
        doc="Compact state, which is rounded stochastically.",
    ),
    "complex_mode": _word(
        "pairs",
        "pairs",
        "modulus",
        fixed=True,
        doc='Step a complex number as two real ones, or with ``"modulus"`` as one whose square is |g|².',
    ),
    "seed": Option(
        0,
        partial(checks.check_count, least=0, most=2**64 - 1),
        lambda seed: divmod(seed, 2**32),
        "optimizer",
        True,
        doc="Sets the noise of stochastic rounding.",
    ),
    "grad_scale": Option(
        None,
        lambda _, scale: scale,  # Its check needs the arrays' device.
        scope="outside",
        turns_on=("conditioned", "scaled"),
        doc="Divides the gradients: a number, a one-element array on the device, or a `LossScaler`.",
    ),
    "skip_nonfinite": Option(
        False,
        checks.flag,
        scope="outside",
        turns_on=("conditioned", "measured"),
        doc="Change nothing in a step whose gradients hold inf or NaN.",
    ),
    "backend": _word(
        None,
        "cuda",
        "native",
        "numpy",
        scope="outside",
        fixed=True,
        doc="The backend. By default it follows the arrays.",
    ),
}
#: The options of every rule with a transform, which say what a parameter's matrices are.
OF_MATRICES = {
    "flatten": Option(None, checks.or_none(checks.flag), no_numbers, fixed=True, kind=bool | None),
    "split": Option(None, checks.or_none(checks.check_parts), no_numbers, kind=int | Sequence[int] | None),
}
OUTSIDE_GROUPS = tuple(name for name, each in SHARED.items() if each.scope == "outside")
SAME_IN_ALL_GROUPS = tuple(name for name, each in SHARED.items() if each.scope == "optimizer")


def documentation() -> str:
    """The table as a section of a docstring."""
    kinds = {name: f"{{{', '.join(map(repr, x.words))}}}, " if x.words else "" for name, x in SHARED.items()}
    rows = [f"{name} : {kinds[name]}default {each.default!r}\n    {each.doc}" for name, each in SHARED.items()]
    return "\n".join(["Other Parameters", "----------------", *rows])


def declared_option(name: str, default: Any, shared: Option | None) -> Option:
    """Make a rule's option, with the check of the `shared` option of that name, or else one that suits its default."""
    if isinstance(default, Option):
        return default
    if shared:
        return shared._replace(default=shared.check(name, default))
    check: Callable[[str, Any], Any]
    if isinstance(default, tuple) and any(isinstance(each, str) for each in default):
        if len(default) < 2 or not all(each is None or (isinstance(each, str) and each) for each in default):
            raise TypeError(f"options: expected two or more words as the values of {name}, found {default!r}")
        return _word(default[0], *default, encode=lambda word: (default.index(word),))
    if isinstance(default, tuple) and default:
        each_check = [checks.below_one if name == "betas" else checks.number_like(name, each) for each in default]
        check = partial(checks.several, each_check)
    elif default is None or isinstance(default, numbers.Real):
        check = checks.flag if isinstance(default, bool) else checks.number_like(name, default)
    else:
        expected = "a flag, a number, None, or a tuple of numbers or of words"
        raise TypeError(f"options: expected {expected} as the default of {name}, found {default!r}")
    option = Option(check(name, default), check)
    has_none = None in default if isinstance(default, tuple) else default is None
    return option._replace(encode=none_as_nan) if has_none else option


def none_as_nan(value: Any) -> tuple[float, ...]:
    """Encode a value for the kernels, which read None as NaN."""
    return tuple(math.nan if each is None else each for each in (value if isinstance(value, tuple) else (value,)))
