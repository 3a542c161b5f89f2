"""Adam with masks, bounds, rates per element and moving rows, written by hand in NumPy, and a clock for optimizers."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np

import optim_gpu as og


class HandWrittenAdam:
    """An Adam that takes only what gaussians.py and diffraction.py pass to `og.Adam`."""

    def __init__(self, params: dict[str, Any], lr: Any, *, lr_mult: Any, bounds: Any, complex_mode: str = "") -> None:
        self.params, self.lr, self.lr_mult, self.bounds, self.count = dict(params), lr, lr_mult, bounds, 0
        self.m = {key: np.zeros_like(p) for key, p in params.items()}
        self.v = {key: np.zeros_like(p.real) for key, p in params.items()}

    def step(self, grads: dict[str, Any]) -> None:
        lr, self.count = self.lr(self.count), self.count + 1
        for key, grad in grads.items():
            rows, grad = (grad.mask, grad.grad[grad.mask]) if isinstance(grad, og.Masked) else (..., grad)
            m = self.m[key][rows] = 0.9 * self.m[key][rows] + 0.1 * grad
            v = self.v[key][rows] = 0.999 * self.v[key][rows] + 0.001 * abs(grad) ** 2
            step = (m / (1 - 0.9**self.count)) / (np.sqrt(v / (1 - 0.999**self.count)) + 1e-8)
            p = self.params[key][rows] - lr * self.lr_mult[key] * step
            low, high = (side and side.get(key) for side in self.bounds)
            self.params[key][rows] = p / np.maximum(abs(p) / high, 1) if np.iscomplexobj(p) else np.clip(p, low, high)

    def replace(self, key: str, new: Any, rows: Any) -> None:
        self.params[key] = new
        for moments in (self.m, self.v):
            moments[key] = moments[key][rows]
            moments[key][rows < 0] = 0


class Clock:
    """Adds up the host's time in the calls that it makes."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def __call__(self, call: Callable[..., object], *arguments: Any) -> None:
        start = perf_counter()
        call(*arguments)
        self.seconds += perf_counter() - start
