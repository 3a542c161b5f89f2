"""Dynamic loss scaling."""

from __future__ import annotations

from typing import Any

import numpy as np

from .arrays.descriptors import Array, is_array
from .arrays.layouts import HOST
from .backends.base import LEAST_SCALE, MOST_SCALE, Backend, Scaling
from .backends.numpy import NumpyBackend
from .errors import FixedOptionError
from .interface import HasOptions
from .options.checks import at_least_one, check_count, within

_in_range = within(f"a number from {LEAST_SCALE:.2g} to {MOST_SCALE:.2g}", lambda x: LEAST_SCALE <= x <= MOST_SCALE)
_check_backoff = within("a number in (0, 1]", lambda x: 0 < x <= 1)


def _check_scale(name: str, scale: Any) -> float:
    return _in_range(name, scale.item() if is_array(scale) and scale.ndim == 0 else scale)


class LossScaler(HasOptions):
    """A loss scale that one optimizer adapts on its device. Pass it as that optimizer's `grad_scale`.

    Multiply the loss by `scale` before the backward pass. The optimizer divides them by it, and
    skips a step whose gradients hold inf or NaN.

    Parameters
    ----------
    scale
        The initial scale.
    growth
        What the scale is multiplied by after `interval` steps in a row were not skipped.
    backoff
        What it is multiplied by when a step is skipped.
    interval
        The number of steps without a skip after which the scale grows.

    Notes
    -----
    A change that would leave float32's normal range is left out, so the scale never reaches 0 or inf.
    A step without any gradient does not count.

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> scaler = og.LossScaler(1024)
    >>> opt = og.SGD(np.ones(1), grad_scale=scaler)
    >>> opt.step(np.array([np.inf]))
    >>> bool(opt.skipped), float(scaler.scale)
    (True, 512.0)
    """

    def __init__(self, scale: float = 65536, growth: float = 2, backoff: float = 0.5, interval: int = 2000) -> None:
        self._scaling = Scaling(
            np.array(_check_scale("scale", scale), np.float32),
            np.array(0, np.int64),
            at_least_one("growth", growth),
            _check_backoff("backoff", backoff),
            check_count("interval", interval, 1),
        )
        self._backend: Backend = NumpyBackend(HOST)
        self._taken = False

    @property
    def scale(self) -> Array:
        """The live 0-d float32 array, on the optimizer's device once there is one. Assign a number to set it."""
        return self._scaling.scale

    @scale.setter
    def scale(self, scale: float | Array) -> None:
        if scale is not self.scale:  # as after `scaler.scale *= 2`
            with self._backend.active():
                self.scale.fill(_check_scale("scale", scale))

    def _option_names(self) -> tuple[str, ...]:
        return ("growth", "backoff", "interval") if "_scaling" in vars(self) else ()

    def _option(self, name: str) -> Any:
        return getattr(self._scaling, name)

    def _set_option(self, name: str, value: Any) -> None:
        raise FixedOptionError.of(name)

    def _copy_to(self, backend: Backend, again: bool = False) -> Scaling:
        """The scaler on an optimizer's device. It stays free until `_attach`, in case the optimizer is refused."""
        if self._taken and not again:
            raise ValueError("grad_scale: expected a LossScaler of this optimizer's own, found one that another adapts")
        with backend.active():
            scale = backend.new((), "float32", _check_scale("scale", self.scale))
            return self._scaling._replace(scale=scale, streak=backend.new((), "int64"))

    def _attach(self, backend: Backend, scaling: Scaling) -> None:
        self._backend, self._scaling, self._taken = backend, scaling, True

    def _arguments(self) -> dict[str, Any]:
        """What would make a scaler that starts where this one stands."""
        scale, _, growth, backoff, interval = self._scaling
        with self._backend.active():
            self._backend.wait()
            return {"scale": _check_scale("scale", scale), "growth": growth, "backoff": backoff, "interval": interval}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is free, until a copy of the optimizer takes it."""
        return type(self), tuple(self._arguments().values())

    def __repr__(self) -> str:
        return "LossScaler(growth={}, backoff={}, interval={})".format(*self._scaling[2:])
