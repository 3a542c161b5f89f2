"""Several optimizers that step as one."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from threading import RLock
from typing import Any, NoReturn

from . import backends
from .arrays.descriptors import Array, describe_one, is_array
from .engine import averaging
from .engine.assignment import assign, check_assignable, option
from .engine.engine import Engine
from .engine.joint import Joint, is_joined
from .engine.joint_memory import Memory
from .engine.parameters import Grads, Keys, check_keyed
from .engine.state import ParamState
from .engine.turns import check_agrees, check_count_of
from .errors import CaptureError, shown
from .optimizer import Optimizer, engine_of
from .options.attributes import assigned, ordinary_attribute
from .options.naming import key_hint
from .options.table import Key, Schedule
from .rules.sgd import SGD
from .saving import combined, file
from .scaler import LossScaler
from .signals import Uninterrupted

_OWN_OPTIONS = ("clip_norm", "skip_nonfinite", "grad_scale")


class Combined:
    """Steps several optimizers as one, such as `Muon` for a model's matrices and `AdamW` for the rest.

    They share one gradient norm, one decision to skip, one loss scale and one checkpoint. A gradient that one of them
    refuses leaves all unchanged. They may be on different devices, and a shared norm or scale then synchronizes those.

    Parameters
    ----------
    *optimizers
        Optimizers with different parameters. Names stay the keys, and positions count through all of them.
    clip_norm, skip_nonfinite, grad_scale
        As for every `Optimizer`. Give them here and not to the optimizers, which then cannot be stepped alone.

    Notes
    -----
    Any other option, such as `lr`, is an attribute too. Reading it gives the first optimizer's that has it, and setting
    it sets all of theirs, or raises if they differ. For one optimizer's, go through `optimizers`.

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w, b = np.ones((2, 2)), np.ones(2)
    >>> opt = og.Combined(og.Muon({"w": w}), og.AdamW({"b": b}), clip_norm=1.0)
    >>> opt.step({"w": np.full((2, 2), 2.0), "b": np.array([3.0, 0.0])})
    >>> float(opt.grad_norm)
    5.0
    """

    def __init__(
        self,
        *optimizers: Optimizer,
        clip_norm: float | Schedule | None = None,
        skip_nonfinite: bool = False,
        grad_scale: float | Array | LossScaler | Schedule | None = None,
    ) -> None:
        if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
            found = ", ".join(type(each).__name__ for each in optimizers) or "none"
            raise TypeError(f"optimizers: expected one or more such as og.AdamW(...), each an argument; found {found}")
        if len({*map(id, optimizers)}) < len(optimizers):
            raise ValueError("optimizers: expected each once, found one again")
        check_count_of(optimizers)
        self._start(optimizers)
        shared = {"clip_norm": clip_norm, "skip_nonfinite": skip_nonfinite or isinstance(grad_scale, LossScaler)}
        for number, engine in enumerate(self._engines):
            engine.params.edits.check()
            for name, value in _shared_options(engine).items() if not is_joined(engine) else ():
                check_agrees(
                    name, value, shared.get(name, grad_scale if type(value) is float else None), _label(number)
                )
        self._check_scopes(clip_norm)
        self._lead = _lead(self._engines, clip_norm=clip_norm, skip_nonfinite=skip_nonfinite, grad_scale=grad_scale)
        self._share_options()

    def _start(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers, self._joint, self._lock = tuple(optimizers), Joint(), RLock()
        self._given: dict[int, dict[str, Any]] = {}  #: by optimizer: the shared options that it last got
        self._known: Sequence[object] = []  #: what `_keys` was made from
        self._keys()

    @property
    def optimizers(self) -> tuple[Optimizer, ...]:
        return self._optimizers

    @property
    def _engines(self) -> list[Engine]:
        return list(map(engine_of, self._optimizers))

    def _keys(self) -> Keys:
        """All parameters' keys, which are collected again after an optimizer's parameters have changed."""
        if (known := [engine.updates for engine in self._engines]) != self._known:
            keys, places = Keys(), dict[Key, tuple[Optimizer, Key]]()
            for each in self._optimizers:
                for key in each.state:
                    if places.setdefault(key if isinstance(key, str) else len(places), (each, key))[0] is not each:
                        raise ValueError(
                            f"params: expected each name once, found {shown(key)} in two of the optimizers"
                        )
            keys.add_keys(places)
            self._joint.memory = Memory(self._engines)
            self._known, self._found_keys, self._places = known, keys, places
        return self._found_keys

    def _check_scopes(self, clip_norm: object) -> None:
        for number, each in enumerate(self._optimizers if clip_norm is not None else ()):
            if any(group.get("clip_scope") == "array" for group in each.param_groups):
                raise ValueError(f"clip_norm: expected None beside clip_scope='array', which {_label(number)} has")

    def _share_options(self) -> None:
        """Give the optimizers the next step's values."""
        lead = engine_of(self._lead)
        limit, skips, scale = (option(lead, name) for name in _OWN_OPTIONS)
        scale = scale.scale if isinstance(scale, LossScaler) else scale
        self._joint.measured, self._joint.scaled = limit is not None or skips, scale is not None
        self._joint.join(lead)
        for number, engine in enumerate(self._engines):
            own = scale.item() if is_array(scale) and engine.backend.device != lead.backend.device else scale
            wanted, given = (limit, skips, own), self._given.get(number) if self._joint.has(engine) else None
            self._joint.join(engine)
            for (name, value), new in zip(_shared_options(engine).items(), wanted, strict=True):
                if not _is_same(value, new):
                    if given and not _is_same(value, given[name]):
                        raise ValueError(f"{name}: expected it as an option of Combined, found it in {_label(number)}")
                    self._check_scopes(new if name == "clip_norm" and value is None else None)
                    assign(engine, name, new)
            self._given[number] = _shared_options(engine)

    def _divided(self, grads: Grads | None) -> list[Sequence[Array] | None]:
        """Each optimizer's gradients."""
        if grads is None:
            return [engine.in_order(None) if engine.params.keys else [] for engine in self._engines]
        if any(each._reordered for each in self._optimizers):
            check_keyed(grads)
        listed = iter(self._keys().in_order(grads))
        return [[next(listed) for _ in engine.params.keys] for engine in self._engines]

    def step(self, grads: Grads | None = None) -> None:
        """Take one step, with gradients as for `Optimizer.step`: by name, in all the parameters' order, or bound."""
        with self._lock, Uninterrupted():
            self._keys()
            engines, lead, divided = self._engines, engine_of(self._lead), self._divided(grads)
            if lead.backend.capturing() and (
                lead.updates.has_schedules or len({x.backend.device for x in engines}) > 1
            ):
                raise CaptureError("a Combined can be captured in a CUDA graph only on one GPU, and without a schedule")
            self._share_options()
            calls = [engine.state.calls for engine in engines]
            try:
                self._joint.run([partial(self._take, engines, divided, lead)])
            except Exception:  # An optimizer without gradients has counted the step before a later one refused it.
                for engine, count in zip(engines, calls, strict=True):
                    engine.state.calls = count
                raise

    def _take(self, engines: list[Engine], divided: list[Sequence[Array] | None], lead: Engine) -> None:
        """The lead comes last, since it changes the loss scale. It has a gradient if any other had."""
        self._joint.run([partial(_step, number, engine, divided[number]) for number, engine in enumerate(engines)])
        if self._joint.has_total:
            lead.step(None)
        elif not lead.backend.capturing():
            lead.step([None])

    def zero_grad(self, grads: Grads | None = None) -> None:
        """Zero the given gradients, or else the bound ones."""
        for engine, own in zip(self._engines, self._divided(grads), strict=True):
            engine.zero(own)

    def _owner(self, key: Key) -> tuple[Optimizer, Key]:
        if key not in self._keys().keys:
            raise ValueError(f"key: expected a parameter's, found {shown(key)}{key_hint(key, self._places)}")
        return self._places[key]

    def replace(self, key: Key, new: Array, rows: Any = None, *, grad: Any = None) -> None:
        """As `Optimizer.replace`."""
        owner, own = self._owner(key)
        if is_array(new):
            Memory(self._engines, (engine_of(owner), engine_of(owner).params.positions[own], new))
        owner.replace(own, new, rows, grad=grad)

    def reset(self, key: Key | None = None, rows: Any = None) -> None:
        """As `Optimizer.reset`."""
        for owner, own in [(each, None) for each in self._optimizers] if key is None else [self._owner(key)]:
            owner.reset(own, rows)

    def full_precision(self, key: Key, name: str | None = None) -> Array:
        """As `Optimizer.full_precision`."""
        owner, own = self._owner(key)
        return owner.full_precision(own, name)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """As `Optimizer.averaged`. The weights of an optimizer without an average stay as they are."""
        engines = self._engines
        averaging.check_averaging([engine.rule for engine in engines], any(map(averaging.has_ema, engines)))
        with ExitStack() as stack:
            for engine in engines:
                stack.enter_context(averaging.averaged(engine))
            yield

    @contextmanager
    def _between_steps(self) -> Iterator[None]:
        """Keep other threads from stepping any of the optimizers, and bring their shared options up to date."""
        with self._lock, ExitStack() as stack:
            for engine in self._engines:
                stack.enter_context(engine.state.lock)
            self._share_options()
            yield

    def state_dict(self) -> dict[str, Any]:
        """Each optimizer's under ``"optimizers"``, and what they share under ``"joint"``."""
        with self._between_steps():
            return combined.snapshot(engine_of(self._lead), self._engines, copy=True)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], *, options: bool = True, strict: bool = True
    ) -> list[Key] | None:
        """As `Optimizer.load_state_dict`, for the same rules in the same order."""
        return self._restore(state_dict, "state_dict", options, strict)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `state_dict` as one safetensors file."""
        with self._between_steps():
            file.write(path, combined.snapshot(engine_of(self._lead), self._engines, copy=False))

    def load(self, path: str | os.PathLike[str], *, options: bool = True, strict: bool = True) -> list[Key] | None:
        """Restore a file that `save` wrote, as `load_state_dict` would."""
        with file.opened(path) as saved:
            return self._restore(saved, os.fspath(path), options, strict)

    def _restore(self, saved: Mapping[str, Any], source: str, options: bool, strict: bool) -> list[Key] | None:
        with self._between_steps():
            lacking = combined.restore(engine_of(self._lead), self._engines, saved, source, options, strict)
            self._given.clear()
            self._share_options()
        reset = {(id(each), key) for each, keys in zip(self._optimizers, lacking, strict=True) for key in keys or ()}
        keys = self._keys().keys
        return None if strict else [key for key in keys if (id(self._places[key][0]), self._places[key][1]) in reset]

    @property
    def param_groups(self) -> tuple[dict[str, Any], ...]:
        """The groups of all the optimizers. To add one, call `add_param_group` on its optimizer."""
        return tuple(group for each in self._optimizers for group in each.param_groups)

    @property
    def state(self) -> Mapping[Key, ParamState]:
        """As `Optimizer.state`, for all parameters."""
        self._keys()
        return {key: owner.state[own] for key, (owner, own) in self._places.items()}

    @property
    def grad_norm(self) -> Array | None:
        """As `Optimizer.grad_norm`, of all gradients. It is on the first optimizer's device."""
        with self._lock:
            engine_of(self._lead).refresh()
            return self._lead.grad_norm

    @property
    def skipped(self) -> Array | None:
        """As `Optimizer.skipped`."""
        with self._lock:
            engine_of(self._lead).refresh()
            return self._lead.skipped

    def _option_names(self) -> tuple[str, ...]:
        engines = self._engines if "_lead" in vars(self) else []
        return tuple(name for engine in engines for name in engine.rule.attribute_names)

    def __getattr__(self, name: str) -> Any:
        return (
            option(self._having(name)[0], name) if name in self._option_names() else ordinary_attribute(super(), name)
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if not assigned(self, name, value, self._set_option, strict=True):
            super().__setattr__(name, value)

    def _having(self, name: str) -> list[Engine]:
        if name in _OWN_OPTIONS:
            return [engine_of(self._lead)]
        return [engine for engine in self._engines if name in engine.rule.attribute_names]

    def _set_option(self, name: str, value: Any) -> None:
        """A value that one optimizer refuses is taken back from the others."""
        with self._lock:
            check_assignable(engines := self._having(name), name, value)
            self._check_scopes(value if name == "clip_norm" else None)
            views = [view for engine in engines[:-1] for view in engine.params.views if name in view]
            before = [view[name] for view in views]
            try:
                for engine in engines:
                    assign(engine, name, value)
            except (TypeError, ValueError):
                for view, old in zip(views, before, strict=True):
                    if view[name] is not old:
                        view[name] = old
                raise

    def __repr__(self) -> str:
        return f"<Combined: {', '.join(map(repr, self._optimizers))}>"

    def __copy__(self) -> NoReturn:
        raise TypeError("Combined cannot be copied without its weights; use copy.deepcopy")

    def __getstate__(self) -> dict[str, Any]:
        made_anew = ("_joint", "_lock", "_given", "_known", "_found_keys", "_places")
        return {name: value for name, value in vars(self).items() if name not in made_anew}

    def __setstate__(self, pickled: Mapping[str, Any]) -> None:
        vars(self).update(pickled)
        self._start(self._optimizers)
        self._share_options()


def _shared_options(engine: Engine) -> dict[str, Any]:
    values = engine.params.common.global_clip_norm, engine.skip_nonfinite, engine.grad_scale
    return dict(zip(_OWN_OPTIONS, values, strict=True))


def _is_same(value: object, other: object) -> bool:
    return value is other or (isinstance(value, float) and isinstance(other, int | float) and value == other)


def _step(number: int, engine: Engine, grads: Sequence[Array] | None) -> None:
    try:
        engine.step(grads)
    except (TypeError, ValueError) as error:
        if not hasattr(error, "__notes__"):  # The later optimizers step from within this call.
            error.add_note(f"This is about {_label(number)}, which counts its own parameters from 0.")
        raise


def _label(number: int) -> str:
    return f"optimizers[{number}]"


def _lead(engines: Sequence[Engine], **options: Any) -> Optimizer:
    """An optimizer of one empty array, which has what the others share: the options, the loss scale and the outcome."""
    backend = next((engine.backend for engine in engines if engine.params.keys), engines[0].backend)
    if (
        is_array(scale := options["grad_scale"])
        and (device := describe_one(scale, "grad_scale")[1][3]) != backend.device
    ):
        backend = backends.for_copies(device)
    with backend.active():
        weights, grad = (backend.new((0,), "float32") for _ in range(2))
    return SGD(weights, grads=grad, backend="numpy" if backend.name == "numpy" else None, **options)
