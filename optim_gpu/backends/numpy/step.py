"""A step's arithmetic in NumPy: the counterpart of step.cuh, margins.cuh, norm.cuh and verdict.cuh in kernels/."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ...arrays.descriptors import Array, Selection
from ...arrays.dtypes import Chunk
from ...formats import decoded
from ...options.checks import inward
from ...plan import Variant
from ...plan.operands import GRAD, PARAM, UPDATE
from ...plan.walk import averaged_axes
from ...rule import Options, Tick
from ..base import LEAST_SCALE, MOST_SCALE, Bookkeeping, Scaling
from .chunks import valid_rows


class _Plain(NamedTuple):
    """Wraps a formula that returns its step, so that it has the methods of one that prepares on the host."""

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
    l1: float = 0  #: of a proximal rule
    tallies: Any = None  #: the list to which such a rule appends each chunk's tally

    @classmethod
    def prepare(cls, variant: Variant, options: Options, tick: Tick, *scalars: Chunk) -> Step:
        """Compute an array's scalars. The rule advances its own `scalars`, which are 0-d float64 arrays, in place."""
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
        low, high = inward(options.bounds, variant.operands[PARAM].dtype or variant.real)
        limit = options.clip_value or math.inf
        ema_take = 1 if tick.first_average else 1 - (options.ema_decay or 0)
        return cls(sign, l2, decay, rule, factor, second_factor, limit, low, high, ema_take)

    @property
    def formula(self) -> Any:
        """The object that has the rule's other methods, such as `terms`."""
        return self.rule.step if isinstance(self.rule, _Plain) else self.rule

    @classmethod
    def read_by(cls, variant: Variant) -> list[str]:
        """List the fields that a kernel needs when the host prepares for it."""
        conditioning = ["factor", "second_factor", "clip_value", "low", "high"]
        unread = ["rule", "key", "l1", "tallies", *(["sign"] if variant.conditioned else conditioning)]
        if not variant.has(variant.operands.average):
            unread.append("ema_take")
        return [name for name in cls._fields if name not in unread]

    def gradient(self, variant: Variant, grad: Chunk, param: Chunk, conditioned: Chunk, spare: Chunk) -> Chunk:
        """Scale, clip and add L2 decay to a gradient. The result is in `conditioned`, unless nothing had to be done."""
        if variant.stage == "AfterTransform":
            return grad  # That is the transform's result.
        for factor in (self.factor, self.second_factor):
            if factor != 1:
                grad = np.multiply(grad, factor, out=conditioned)
        if self.clip_value < math.inf:
            grad = _clamp(grad, -self.clip_value, self.clip_value, conditioned)
        if self.l2:
            grad = np.add(grad, np.multiply(param, self.l2, out=spare), out=conditioned)
        return grad

    def terms(self, variant: Variant, chunks: list[Any], scratch: list[Chunk]) -> Sequence[Chunk]:
        """Return what each element adds to the rule's sums."""
        sums, table = variant.sums, variant.operands
        assert sums
        read = [chunks[k] for k in (PARAM, *table.states) if table[k].name in sums.reads]
        grad = self.gradient(variant, chunks[GRAD], chunks[PARAM], scratch[0], scratch[-1])
        method = "result_terms" if variant.stage == "AfterTransform" else "terms"
        terms: Sequence[Chunk] = getattr(self.formula, method)(grad, *read, *chunks[len(table) :])
        if not isinstance(terms, tuple | list) or len(terms) != sums.number:
            found = type(terms).__name__
            raise TypeError(f"{method}: expected it to return a tuple of {sums.number} arrays, found {found}")
        return terms

    def take(self, variant: Variant, chunks: list[Any], scratch: list[Chunk]) -> Chunk:
        """Decay the weights, advance the state, and return the rule's step."""
        param, (conditioned, update, spare) = chunks[PARAM], scratch
        grad = self.gradient(variant, chunks[GRAD], param, conditioned, spare)
        if variant.stage != "BeforeTransform" and not variant.cautious:
            self._decay(variant, chunks, spare)
        if variant.stage == "AfterTransform":
            update[...] = self.formula.finish(grad, *(chunks[k] for k in variant.factored))
            return update
        if variant.rule.stops_at_bounds and variant.conditioned and param is not None:
            low, high = self._bounds(variant, chunks)
            grad = np.where((grad > 0) & (param <= low) | (grad < 0) & (param >= high), 0, grad)
        inputs: list[Any] = [grad, param] if variant.rule.reads_weights else [grad]
        if variant.rule.proximal:
            inputs += (_option(variant, chunks, "l1", self.l1), *self._bounds(variant, chunks)), self.tallies
        # After the operands comes the mean of the row state, if the rule asks for it.
        inputs += *_states(variant, chunks), *chunks[len(variant.operands) :]
        if variant.modulus and not variant.rule.takes_complex:
            for part in (np.real, np.imag):
                self.rule.apply(*(x if x is None else part(x) for x in inputs), out=part(update), spare=part(spare))
        else:
            self.rule.apply(*inputs, out=update, spare=spare)
        return update

    def _decay(self, variant: Variant, chunks: list[Any], spare: Chunk, where: Any = True) -> None:
        if self.decay and (param := chunks[PARAM]) is not None:
            rate = _option(variant, chunks, "lr_mult", None)
            lost = np.multiply(param, self.decay if rate is None else self.decay * rate, out=spare)
            np.subtract(param, lost, out=param, where=where)

    def take_again(self, variant: Variant, chunks: list[Any], scratch: list[Chunk]) -> Chunk:
        """Return the rule's step, where a trial has already decayed the weights and advanced the state."""
        _, update, spare = scratch
        states = map(chunks.__getitem__, variant.operands.states)
        self.rule.step_from_state(chunks[PARAM], *states, out=update, spare=spare)
        return update

    def apply(self, variant: Variant, chunks: list[Any], scratch: list[Chunk], advanced: bool) -> None:
        """Step one chunk. `advanced` says that a trial has already written the state."""
        take = self.take_again if advanced else self.take
        update, spare = take(variant, chunks, scratch), scratch[-1]
        if variant.stage != "BeforeTransform":
            self._move_weights(variant, chunks, update, spare)
        if chunks[UPDATE] is not None and variant.operands[UPDATE].written:
            chunks[UPDATE][...] = update
        if variant.zero_grad:
            chunks[GRAD].fill(0)

    def _move_weights(self, variant: Variant, chunks: list[Any], update: Chunk, spare: Chunk) -> None:
        param = chunks[PARAM]
        if variant.cautious and param is not None:
            self._decay(variant, chunks, spare, ~are_opposed(update, param))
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
        is_bounded = isinstance(low, np.ndarray) or isinstance(high, np.ndarray) or low > -math.inf or high < math.inf
        if is_bounded and not variant.rule.proximal:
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


def are_opposed(a: Chunk, b: Chunk) -> Any:
    """Whether a·b < 0, even if that product would underflow. Complex numbers count as vectors."""
    return (a * b.conj()).real < 0 if a.dtype.kind == "c" else np.sign(a) * np.sign(b) < 0


def _states(variant: Variant, chunks: list[Any]) -> list[Any]:
    """Return the state chunks that the rule's step takes."""
    return [chunks[k] for k in variant.operands.states if variant.operands[k].read]


def _option(variant: Variant, chunks: list[Any], name: str, otherwise: Any) -> Any:
    """Return the chunk of an option that is an array, or else `otherwise`."""
    k = variant.operands.row("option", name) if variant.operands[-1].role in ("option", "mask") else -1
    return otherwise if k < 0 or chunks[k] is None else chunks[k]


def _clamp(x: Chunk, low: Any, high: Any, out: Chunk) -> Chunk:
    """Clamp real numbers, or the modulus of complex ones."""
    if x.dtype.kind != "c":
        return np.clip(x, low, high, out=out)
    modulus = np.abs(x)
    wanted = np.clip(modulus, low, high)
    out[...] = np.where((modulus < low) | (modulus > high), np.where(modulus > 0, x * (wanted / modulus), wanted), x)
    return out


def advance_factored(variant: Variant, step: Step, operands: list[Array], selection: Selection | None) -> None:
    """Update a parameter's row and column state from the means of its terms. It copies the gradient once."""
    rule, table, grad = variant.rule, variant.operands, operands[GRAD]
    if selection:
        pieces = valid_rows(selection, grad, operands[PARAM].shape[:1], grad.size)
    else:
        pieces = iter([(None, ..., ...)])
    for _, there, taken in pieces:
        values = np.array(grad[taken], variant.real, order="C")
        flat = values.reshape(-1)
        # Without a decay they are not read.
        weights = read_weights(variant, operands, there).reshape(-1) if step.l2 else flat
        terms = step.formula.margin_term(step.gradient(variant, flat, weights, flat, weights)).reshape(values.shape)
        for per, update in (("row", "update_row"), ("column", "update_column")):
            states = [operands[k] for k in variant.factored if table[k].extent == per]
            if any(each is not None for each in states):
                means = terms.mean(tuple(averaged_axes(rule, per, terms.ndim)), np.float64).astype(variant.real)
                parts = [None if each is None else np.array(each[there]).reshape(-1) for each in states]
                getattr(step.formula, update)(means.reshape(-1), *parts)
                for state, part in zip(states, parts, strict=True):
                    if part is not None:
                        state[there] = part.reshape(state[there].shape)


def read_weights(variant: Variant, operands: list[Array], there: Array) -> Array:
    """Return a copy of some weights as a step reads them, with their remainders."""
    weights, format, second = operands[PARAM][there], variant.operands[PARAM].format, variant.operands[PARAM].companion
    if format.companion and second:
        return decoded(format, weights, operands[second][there])
    return np.array(weights, variant.real, order="C")


def broadcast_factored(variant: Variant, operands: list[Array]) -> list[Array]:
    """Broadcast factored state to the weights' shape, and append the row state's mean if the rule asks for it."""
    shape, found = operands[PARAM].shape, list(operands)
    for k, state in zip(variant.factored, variant.rule.factored, strict=True):
        found[k] = None if operands[k] is None else np.broadcast_to(operands[k], shape)
        axes = tuple(averaged_axes(variant.rule, "column", len(shape)))
        if state.with_mean and (operands[k] is None or not all(shape[axis] for axis in axes)):
            found.append(None)
        elif state.with_mean:
            found.append(np.broadcast_to(operands[k].mean(axes, np.float64, keepdims=True).astype(variant.real), shape))
    return found


#: Sums of squares in three ranges: tiny, usual and huge.
Squares: TypeAlias = NDArray[np.float64]

_UP, _DOWN = 2.0**600, 2.0**-600


def squares_of(chunk: Chunk, scale: float, bookkeeping: Bookkeeping) -> Squares:
    if bookkeeping.skip_nonfinite and scale < 1 and abs(chunk).max() > float(np.finfo(chunk.dtype).max) * scale:
        return np.array([0, np.inf, 0])  # as it would be once it is unscaled
    wide = chunk.astype(np.float64, copy=False)  # A ufunc's own cast is slower.
    usual = np.add.reduce(np.square(wide, out=None if wide is chunk else wide))
    # In this range nothing overflowed, and what underflowed is too small to count.
    if chunk.dtype == np.float32 or 2.0**-700 < usual < 2.0**800:
        return np.array([0, usual, 0])
    tiny, huge = abs(chunk) < 2.0**-400, abs(chunk) > 2.0**400
    return np.array([np.square(part).sum() for part in (chunk[tiny] * _UP, chunk[~(tiny | huge)], chunk[huge] * _DOWN)])


class Norm(NamedTuple):
    """The norm is root · unit, a product that may itself be too large for a double."""

    root: Any  #: a NumPy scalar, which divides by zero without raising
    unit: float

    @classmethod
    def of(cls, squares: Squares) -> Norm:
        tiny, usual, huge = squares
        if huge != 0:
            return cls(np.sqrt(huge + usual * _DOWN * _DOWN), _UP)
        if usual != 0:
            return cls(np.sqrt(usual + tiny * _DOWN * _DOWN), 1)
        return cls(np.sqrt(tiny), _DOWN)

    def clip_factor(self, limit: float, scale: float) -> float:
        """Return the factor that unscales a gradient of this norm, and clips it to `limit`."""
        ratio = limit * (scale / self.unit) / (self.root + 1e-6 * (scale / self.unit))
        return float((1 if ratio > 1 else ratio) / scale)


def conclude(norm: Norm, scale: float, bookkeeping: Bookkeeping) -> bool:
    """Record the norm, adapt the loss scale, and return whether the step is skipped."""
    skipped = bool(bookkeeping.found_inf) or (bookkeeping.skip_nonfinite and not np.isfinite(norm.root))
    if bookkeeping.grad_norm is not None and bookkeeping.skipped is not None:
        bookkeeping.grad_norm[...], bookkeeping.skipped[...] = norm.root / scale * norm.unit, skipped
    if bookkeeping.scaling:
        _adapt(bookkeeping.scaling, skipped)
    return skipped


def _adapt(scaling: Scaling, skipped: bool) -> None:
    streak = int(scaling.streak) + 1
    grow = not skipped and streak >= scaling.interval
    scaling.streak[...] = 0 if skipped or grow else streak
    scale = float(scaling.scale) * (scaling.backoff if skipped else scaling.growth if grow else 1)
    if LEAST_SCALE <= scale <= MOST_SCALE:
        scaling.scale[...] = scale
