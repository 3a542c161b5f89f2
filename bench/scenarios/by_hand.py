"""Each rule as its users write it today: as array expressions, and as one plain ElementwiseKernel.

Both forms have our defaults, and SGD has momentum.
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
    kernel: str = ""  #: C, in terms of p, g, the state, lr, and Adam's corrections c1 and c2, if those suffice
    trial: bool = False  #: norms take a pass that reads every array

    @property
    def least_bytes(self) -> int:
        """For each float32 element: g is read, and the weight and the state are read and written."""
        return 4 + 8 * (1 + len(self.states)) + self.trial * 4 * (2 + len(self.states))


def _sgd(xp: Any, t: int, p: Any, g: Any, b: Any) -> list[Any]:
    b = MOMENTUM * b + g
    p -= LR * b
    return [b]


def _rmsprop(xp: Any, t: int, p: Any, g: Any, v: Any) -> list[Any]:
    v = 0.99 * v + 0.01 * g * g
    p -= LR * g / (xp.sqrt(v) + 1e-8)
    return [v]


def _moments(g: Any, m: Any, v: Any) -> tuple[Any, Any]:
    return 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g


def _adam(xp: Any, t: int, p: Any, g: Any, m: Any, v: Any, decay: float = 0) -> list[Any]:
    if decay:
        p -= LR * decay * p
    m, v = _moments(g, m, v)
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


def _adamax(xp: Any, t: int, p: Any, g: Any, m: Any, u: Any) -> list[Any]:
    m = 0.9 * m + 0.1 * g
    u = xp.maximum(0.999 * u, abs(g) + 1e-8)
    p -= LR / (1 - 0.9**t) * m / u
    return [m, u]


_PRODUCTS = [1.0]  #: NAdam's, by step


def _nadam(xp: Any, t: int, p: Any, g: Any, m: Any, v: Any) -> list[Any]:
    m, v = _moments(g, m, v)
    mu, later = (0.9 * (1 - 0.96 ** (0.004 * step) / 2) for step in (t, t + 1))
    if t == len(_PRODUCTS):
        _PRODUCTS.append(_PRODUCTS[-1] * mu)
    mixed = (1 - mu) / (1 - _PRODUCTS[t]) * g + later / (1 - _PRODUCTS[t] * later) * m
    p -= LR * mixed / (xp.sqrt(v / (1 - 0.999**t)) + 1e-8)
    return [m, v]


def _radam(xp: Any, t: int, p: Any, g: Any, m: Any, v: Any) -> list[Any]:
    m, v = _moments(g, m, v)
    c1, c2 = 1 - 0.9**t, 1 - 0.999**t
    if (r := 1999 - 2 * t * 0.999**t / c2) > 5:
        p -= LR / c1 * (c2 * (r - 4) * (r - 2) * 1999 / (1995 * 1997 * r)) ** 0.5 * m / (xp.sqrt(v) + 1e-8)
    else:
        p -= LR / c1 * m
    return [m, v]


def _lion(xp: Any, t: int, p: Any, g: Any, m: Any) -> list[Any]:
    p -= LR * (xp.sign(0.9 * m + 0.1 * g) + 1e-3 * p)
    return [0.99 * m + 0.01 * g]


def _lamb(xp: Any, t: int, p: Any, g: Any, m: Any, v: Any) -> list[Any]:
    m, v = _moments(g, m, v)
    u = m / (1 - 0.9**t) / (xp.sqrt(v / (1 - 0.999**t)) + 1e-6)
    p -= LR * xp.sqrt((p * p).sum() / (u * u).sum()) * u
    return [m, v]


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
    "Adamax": Case(
        {}, "mu", _adamax, "m = 0.9f * m + 0.1f * g; u = fmaxf(0.999f * u, fabsf(g) + 1e-8f); p -= lr / c1 * m / u"
    ),
    "NAdam": Case({}, "mv", _nadam),
    "RAdam": Case({}, "mv", _radam),
    "Lion": Case(
        {},
        "m",
        _lion,
        "const float c = 0.9f * m + 0.1f * g; p -= lr * ((c > 0) - (c < 0) + 1e-3f * p); m = 0.99f * m + 0.01f * g",
    ),
    "LAMB": Case({}, "mv", _lamb, trial=True),
}


def plain_kernel(cupy: Any, rule: str) -> Any:
    """Takes g, lr, c1, c2, p and the state."""
    outputs = ", ".join(f"float32 {name}" for name in "p" + CASES[rule].states)
    inputs = "float32 g, float32 lr, float32 c1, float32 c2"
    return cupy.ElementwiseKernel(inputs, outputs, CASES[rule].kernel, f"plain_{rule.lower()}")
