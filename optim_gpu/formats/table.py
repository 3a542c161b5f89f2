"""The formats that `state_dtype` and `rounding` choose among."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, TypeAlias

from ..arrays.dtypes import DType
from .coded import Coded
from .compensated import Compensated
from .plain import PLAIN, Format
from .stochastic import Stochastic

StateDtype: TypeAlias = Literal["float32", "bfloat16", "int8"]
#: From the widest to the narrowest.
STATE_FORMATS: dict[str, Format] = {
    "float32": PLAIN,
    "bfloat16": Stochastic("bfloat16"),
    "int8": Coded("int8", companion="uint16", remainder="int8", noisy=True, scaled=True),
}

Rounding: TypeAlias = Literal["compensated", "stochastic", "nearest"]
#: The format of 16-bit weights, given that of their state.
WEIGHT_FORMATS: dict[str, Callable[[Format], Format]] = {
    "compensated": lambda state: Compensated(companion=state.remainder, noisy=state.remainder == "int8"),
    "stochastic": lambda state: Stochastic(),
    "nearest": lambda state: PLAIN,
}


def state_format(state_dtype: str | None, narrowest: str | None = None) -> Format:
    if state_dtype and narrowest:
        state_dtype = min(state_dtype, narrowest, key=list(STATE_FORMATS).index)
    return STATE_FORMATS[state_dtype] if state_dtype else PLAIN


def weight_format(rounding: str, state: Format, dtype: DType) -> Format:
    return WEIGHT_FORMATS[rounding](state) if dtype.itemsize == 2 else PLAIN


def stored_as(dtype: str) -> Format:
    """The format of state that has this dtype, which is all that a function's or another optimizer's array tells."""
    return next((each for each in STATE_FORMATS.values() if each.dtype == dtype), PLAIN)
