"""One step on a chunk of elements: the NumPy counterpart of kernels/step.cuh."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...arrays.dtypes import Chunk
from ...options.checks import inward
from ...plan.operands import GRAD, PARAM, UPDATE
from ...plan.planner import Variant
from ...rule import Options, Tick


class _Plain(NamedTuple):
    """Gives a formula that returns its step the methods of one that prepares on the host."""

    step: Any
    inputs: int  #: the gradient, and maybe the weights, which it must not write

    def apply(self, *chunks: Chunk | None, out: Chunk, spare: Chunk) -> None:
        locked = [np.broadcast_to(chunk, out.shape) for chunk in chunks[: self.inputs] if chunk is not None]
        if (step := self.step(*locked, *chunks[self.inputs :])) is None:
            raise TypeError("formula: expected its function to return the step, found None")
        np.copyto(out, step)

    def adapt(self, *sums: Any) -> _Plain:
        self.step.adapt(*sums)
        return self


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
    key: int = 0  #: of the noise

    @classmethod
    def prepare(cls, variant: Variant, options: Options, tick: Tick, *scalars: Chunk) -> Step:
        """The rule advances `scalars`, which are 0-d float64 arrays, in place."""
        declared, sign = variant.rule, -1 if options.maximize else 1
        if declared.prepares_on_host:
            rule = formula = declared.formula.prepare(options, tick, *scalars)
        else:
            rule = _Plain(formula := declared.formula(options, tick, *scalars), 1 + declared.reads_weights)
        for name in declared.methods:
            if not hasattr(formula, name):
                raise TypeError(f"formula: expected a class with the method {name}, which {declared.name} calls for")
        rate = 0 if declared.owns_weight_decay else options.weight_decay
        l2, decay = (0, tick.lr * rate) if options.decoupled_weight_decay else (rate, 0)
        if not variant.conditioned and not variant.has(variant.operands.average):
            return cls(sign, l2, decay, rule, sign)
        # Clipping a huge gradient can take a factor that float32 cannot hold.
        extreme = tick.factor < 1e-30 or tick.factor > 1e30
        second_factor = math.sqrt(tick.factor) if extreme else 1
        factor = sign * (second_factor if extreme else tick.factor)
        (low, high), limit = (
            inward(options.bounds, variant.operands[PARAM].dtype or variant.real),
            options.clip_value or math.inf,
        )
        ema_take = 1 if tick.first_average else 1 - (options.ema_decay or 0)
        return cls(sign, l2, decay, rule, factor, second_factor, limit, low, high, ema_take)

    @property
    def formula(self) -> Any:
        """What has the rule's other methods."""
        return self.rule.step if isinstance(self.rule, _Plain) else self.rule

    @classmethod
    def read_by(cls, variant: Variant) -> list[str]:
        """The numbers that a kernel needs, where the host prepares for it."""
        conditioning = ["factor", "second_factor", "clip_value", "low", "high"]
        unread = ["rule", "key", *(["sign"] if variant.conditioned else conditioning)]
        unread += ["ema_take"] * (not variant.has(variant.operands.average))
        return [name for name in cls._fields if name not in unread]

    def gradient(self, grad: Chunk, param: Chunk, conditioned: Chunk, spare: Chunk) -> Chunk:
        """After the shared options. It is the given one, or else `conditioned`."""
        for factor in (self.factor, self.second_factor):
            if factor != 1:
                grad = np.multiply(grad, factor, out=conditioned)
        if self.clip_value < math.inf:
            grad = _clamp(grad, -self.clip_value, self.clip_value, conditioned)
        if self.l2:
            grad = np.add(grad, np.multiply(param, self.l2, out=spare), out=conditioned)
        return grad

    def terms(self, variant: Variant, chunks: list[Any], scratch: list[Chunk]) -> Sequence[Chunk]:
        """What each element adds to the rule's sums."""
        sums, table = variant.sums, variant.operands
        assert sums
        read = [chunks[k] for k in (PARAM, *table.states) if table[k].name in sums.reads]
        grad = self.gradient(chunks[GRAD], chunks[PARAM], scratch[0], scratch[-1])
        terms: Sequence[Chunk] = self.formula.terms(grad, *read, *chunks[len(table) :])
        if not isinstance(terms, tuple | list) or len(terms) != sums.number:
            raise TypeError(
                f"terms: expected it to return a tuple of {sums.number} arrays, found {type(terms).__name__}"
            )
        return terms

    def take(self, variant: Variant, chunks: list[Any], scratch: list[Chunk]) -> Chunk:
        """Decay the weights, advance the state, and return the rule's step."""
        param, (conditioned, update, spare) = chunks[PARAM], scratch
        if variant.stage == "AfterTransform":
            self._decay(variant, chunks, spare)
            update[...] = self.formula.finish(chunks[UPDATE])
            return update
        grad = self.gradient(chunks[GRAD], param, conditioned, spare)
        if variant.stage == "WholeStep":
            self._decay(variant, chunks, spare)
        if variant.rule.stops_at_bounds and variant.conditioned and param is not None:
            low, high = self._bounds(variant, chunks)
            grad = np.where((grad > 0) & (param <= low) | (grad < 0) & (param >= high), 0, grad)
        inputs = (grad, param) if variant.rule.reads_weights else (grad,)
        # After the operands comes the mean of the row state, if the rule asks for it.
        self.rule.apply(*inputs, *_states(variant, chunks), *chunks[len(variant.operands) :], out=update, spare=spare)
        return update

    def _decay(self, variant: Variant, chunks: list[Any], spare: Chunk) -> None:
        if self.decay and (param := chunks[PARAM]) is not None:
            rate = _option(variant, chunks, "lr_mult", None)
            param -= np.multiply(param, self.decay if rate is None else self.decay * rate, out=spare)

    def take_again(self, variant: Variant, chunks: list[Any], scratch: list[Chunk]) -> Chunk:
        """Return the rule's step, where a trial has already decayed the weights and advanced the state."""
        _, update, spare = scratch
        states = map(chunks.__getitem__, variant.operands.states)
        self.rule.step_from_state(chunks[PARAM], *states, out=update, spare=spare)
        return update

    def apply(self, variant: Variant, chunks: list[Any], scratch: list[Chunk], advanced: bool) -> None:
        """`advanced` says that a trial has kept what `take` wrote."""
        update, spare = (self.take_again if advanced else self.take)(variant, chunks, scratch), scratch[-1]
        if variant.stage != "BeforeTransform":
            self._move_weights(variant, chunks, update, spare)
        if chunks[UPDATE] is not None and variant.operands[UPDATE].written:
            chunks[UPDATE][...] = update
        if variant.zero_grad:
            chunks[GRAD].fill(0)

    def _move_weights(self, variant: Variant, chunks: list[Any], update: Chunk, spare: Chunk) -> None:
        param = chunks[PARAM]
        if (rate := _option(variant, chunks, "lr_mult", None)) is not None:
            update *= rate
        if param is None:
            return
        if variant.rule.sets_weights:
            np.subtract(param, update, out=spare)
            param[...], update[...] = update, spare
        else:
            param -= update
        low, high = self._bounds(variant, chunks)
        if isinstance(low, np.ndarray) or isinstance(high, np.ndarray) or low > -math.inf or high < math.inf:
            _clamp(param, low, high, param)
        self.follow(variant, chunks, spare)

    def _bounds(self, variant: Variant, chunks: list[Any]) -> tuple[Any, Any]:
        return _option(variant, chunks, "low", self.low), _option(variant, chunks, "high", self.high)

    def follow(self, variant: Variant, chunks: list[Any], spare: Chunk) -> None:
        """Advance the averages of the weights."""
        param, ema = chunks[PARAM], chunks[variant.operands.average]
        if variant.rule.follows_weights and variant.addressing != "rows":
            self.formula.follow(param, *_states(variant, chunks))
        if ema is not None and self.ema_take == 1:
            ema[...] = param
        elif ema is not None:
            ema += np.multiply(np.subtract(param, ema, out=spare), self.ema_take, out=spare)


def _states(variant: Variant, chunks: list[Any]) -> list[Any]:
    """The state chunks that the rule's step takes."""
    return [chunks[k] for k in variant.operands.states if variant.operands[k].read]


def _option(variant: Variant, chunks: list[Any], name: str, otherwise: Any) -> Any:
    """The chunk of an option that is an array."""
    k = variant.operands.row("option", name) if variant.operands[-1].role in ("option", "mask") else -1
    return otherwise if k < 0 or chunks[k] is None else chunks[k]


def _clamp(x: Chunk, low: Any, high: Any, out: Chunk) -> Chunk:
    """Of a complex number, it is the modulus that is clamped."""
    if x.dtype.kind != "c":
        return np.clip(x, low, high, out=out)
    modulus = np.abs(x)
    wanted = np.clip(modulus, low, high)
    out[...] = np.where((modulus < low) | (modulus > high), np.where(modulus > 0, x * (wanted / modulus), wanted), x)
    return out
