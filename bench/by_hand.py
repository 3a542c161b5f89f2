"""Each rule as its users write it today: as array expressions, and as one plain ElementwiseKernel.

Both forms have torch's defaults, and SGD has momentum.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

LR, MOMENTUM = 1e-3, 0.9


class Case(NamedTuple):
    options: dict[str, float]  #: for optim_gpu and torch alike
    states: str  #: a letter for each state array
    expressions: Callable[..., list[Any]]  #: takes xp, the step, p, g and the state; returns the new state
    kernel: str  #: C, in terms of p, g, the state, lr, and Adam's corrections c1 and c2

    @property
    def least_bytes(self) -> int:
        """For each float32 element: g is read, and the weight and the state are read and written."""
        return 4 + 8 * (1 + len(self.states))


def _sgd(xp: Any, t: int, p: Any, g: Any, b: Any) -> list[Any]:
    b = MOMENTUM * b + g
    p -= LR * b
    return [b]


def _rmsprop(xp: Any, t: int, p: Any, g: Any, v: Any) -> list[Any]:
    v = 0.99 * v + 0.01 * g * g
    p -= LR * g / (xp.sqrt(v) + 1e-8)
    return [v]


def _adam(xp: Any, t: int, p: Any, g: Any, m: Any, v: Any, decay: float = 0) -> list[Any]:
    if decay:
        p -= LR * decay * p
    m = 0.9 * m + 0.1 * g
    v = 0.999 * v + 0.001 * g * g
    p -= LR * (m / (1 - 0.9**t)) / (xp.sqrt(v / (1 - 0.999**t)) + 1e-8)
    return [m, v]


def _adadelta(xp: Any, t: int, p: Any, g: Any, v: Any, u: Any) -> list[Any]:
    v = 0.9 * v + 0.1 * g * g
    delta = g * xp.sqrt(u + 1e-6) / xp.sqrt(v + 1e-6)
    u = 0.9 * u + 0.1 * delta * delta
    p -= LR * delta
    return [v, u]


def _adagrad(xp: Any, t: int, p: Any, g: Any, s: Any) -> list[Any]:
    s += g * g
    p -= LR * g / (xp.sqrt(s) + 1e-10)
    return [s]


_ADAM = "m = 0.9f * m + 0.1f * g; v = 0.999f * v + 0.001f * g * g; p -= lr * (m / c1) / (sqrtf(v / c2) + 1e-8f)"

CASES = {
    "SGD": Case({"momentum": MOMENTUM}, "b", _sgd, f"b = {MOMENTUM}f * b + g; p -= lr * b"),
    "RMSprop": Case({}, "v", _rmsprop, "v = 0.99f * v + 0.01f * g * g; p -= lr * g / (sqrtf(v) + 1e-8f)"),
    "Adam": Case({}, "mv", _adam, _ADAM),
    "AdamW": Case({}, "mv", partial(_adam, decay=0.01), f"p *= 1 - lr * 0.01f; {_ADAM}"),
    "Adadelta": Case(
        {},
        "vu",
        _adadelta,
        """v = 0.9f * v + 0.1f * g * g; const float d = g * sqrtf(u + 1e-6f) / sqrtf(v + 1e-6f);
        u = 0.9f * u + 0.1f * d * d; p -= lr * d""",
    ),
    "Adagrad": Case({}, "s", _adagrad, "s += g * g; p -= lr * g / (sqrtf(s) + 1e-10f)"),
}


def plain_kernel(cupy: Any, rule: str) -> Any:
    """Takes g, lr, c1, c2, p and the state."""
    outputs = ", ".join(f"float32 {name}" for name in "p" + CASES[rule].states)
    inputs = "float32 g, float32 lr, float32 c1, float32 c2"
    return cupy.ElementwiseKernel(inputs, outputs, CASES[rule].kernel, f"plain_{rule.lower()}")
