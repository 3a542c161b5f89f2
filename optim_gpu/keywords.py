"""The shared options as typed keyword arguments, which an editor can complete. `options.SHARED` declares them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

import numpy as np

from .arrays import Array
from .options import Convention, Rounding, Schedule, StateDtype
from .scaler import LossScaler


class _SharedOptions(TypedDict, total=False):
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


class FunctionOptions(_SharedOptions, total=False):
    """The keyword arguments that every step function takes."""

    grad_scale: float | Array | None
    weight_decay: float
    lr_mult: float
    ema: Array | Sequence[Array] | None


class ClassOptions(_SharedOptions, total=False):
    """The keyword arguments that every optimizer class takes."""

    grad_scale: float | Array | LossScaler | None
    skip_nonfinite: bool
    weight_decay: float | Schedule
    lr_mult: float | Mapping[Any, float]
