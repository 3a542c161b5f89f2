"""One step on a block of elements: the NumPy twin of kernels/step.cuh."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from ..options import inward
from ..plan import Variant
from ..rule import GRAD, Block, Options, Tick


class Step(NamedTuple):
    """An array's scalars, under the names that they have in the kernels."""

    sign: float
    l2: float
    decay: float
    rule: Any
    factor: float  #: the sign included
    second_factor: float = 1
    clip_value: float = math.inf
    low: float = -math.inf
    high: float = math.inf
    ema_take: float = 1

    @classmethod
    def prepare(cls, variant: Variant, options: Options, tick: Tick) -> Step:
        sign, rule = -1 if options.maximize else 1, variant.rule.formula.prepare(options, tick)
        l2, decay = (0, tick.lr * options.weight_decay) if options.decoupled_weight_decay else (options.weight_decay, 0)
        if not variant.conditioned and not variant.stored[-1]:
            return cls(sign, l2, decay, rule, sign)
        # Clipping a huge gradient can take a factor that float32 cannot hold.
        extreme = tick.factor < 1e-30 or tick.factor > 1e30
        second_factor = math.sqrt(tick.factor) if extreme else 1
        factor = sign * (second_factor if extreme else tick.factor)
        (low, high), limit = inward(options.bounds, variant.real), options.clip_value or math.inf
        ema_take = 1 if tick.first_average else 1 - (options.ema_decay or 0)
        return cls(sign, l2, decay, rule, factor, second_factor, limit, low, high, ema_take)

    def apply(self, blocks: list[Any], scratch: list[Block], zero_grad: bool) -> None:
        grad, param, update_out, *state, ema = blocks
        conditioned, update, spare = scratch if len(grad) == len(scratch[0]) else [row[: len(grad)] for row in scratch]
        for factor in (self.factor, self.second_factor):
            if factor != 1:
                grad = np.multiply(grad, factor, out=conditioned)
        if self.clip_value < math.inf:
            grad = np.clip(grad, -self.clip_value, self.clip_value, out=conditioned)
        if self.l2:
            grad = np.add(grad, np.multiply(param, self.l2, out=spare), out=conditioned)
        self.rule.apply(grad, *state, out=update, spare=spare)
        if param is not None:
            if self.decay:
                param -= np.multiply(param, self.decay, out=spare)
            param -= update
            if self.low > -math.inf or self.high < math.inf:
                np.clip(param, self.low, self.high, out=param)
        if ema is not None and self.ema_take == 1:
            ema[...] = param
        elif ema is not None:
            ema += np.multiply(np.subtract(param, ema, out=spare), self.ema_take, out=spare)
        if update_out is not None:
            update_out[...] = update
        if zero_grad:
            blocks[GRAD].fill(0)
