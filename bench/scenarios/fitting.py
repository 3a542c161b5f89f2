"""Adam on a part of an array, and with arrays for its options, beside its plain dense step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import optim_gpu as og

from ..harness.machine import Machine
from ..harness.timing import Step
from .by_hand import LR

DENSE, MASKED = "dense", "a random tenth visible"
ROW_RATES, MODULUS = "a rate for each row", "complex, by modulus"
WIDTH = 45  #: the colours of a Gaussian splat
_EPS = 1e-20


class Kind(NamedTuple):
    #: Takes the array module and values. Returns a gradient, options, and each element's first step over `LR`.
    given: Callable[[Any, Any], tuple[Any, dict[str, Any], Any]]
    least_bytes: float  #: for each of the values


def _masked(xp: Any, values: Any) -> tuple[Any, dict[str, Any], Any]:
    mask = xp.asarray(np.random.default_rng(0).random(len(values)) < 0.1)
    return og.Masked(values, mask), {}, xp.sign(values) * mask[:, None]


def _modulus(xp: Any, values: Any) -> tuple[Any, dict[str, Any], Any]:
    grad = values.reshape(-1).view(np.complex64)
    return grad, {"complex_mode": "modulus"}, grad / abs(grad)


KINDS = {
    DENSE: Kind(lambda xp, values: (values, {}, xp.sign(values)), 28),
    MASKED: Kind(_masked, 2.8),
    "a rate for each element": Kind(lambda xp, values: (values, {"lr_mult": abs(values)}, values), 32),
    ROW_RATES: Kind(lambda xp, x: (x, {"lr_mult": abs(x[:, :1])}, xp.sign(x) * abs(x[:, :1])), 28),
    MODULUS: Kind(_modulus, 24),
}


def checked_step(xp: Any, name: str, values: Any) -> Step:
    """A contender with bound gradients, which is checked by its first step."""
    grad, options, expected = KINDS[name].given(xp, values)
    param = xp.zeros_like(expected)
    step = og.Adam(param, LR, eps=_EPS, grads=grad, **options).step
    step()
    if not xp.allclose(param, -LR * expected):
        raise AssertionError(f"{name} got a wrong step")
    return step


def checked_contenders(machine: Machine, values: Any) -> dict[str, Step]:
    return {name: checked_step(machine.xp, name, values) for name in KINDS}
