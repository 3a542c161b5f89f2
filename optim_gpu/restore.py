"""Restores a checkpoint. Everything is checked before anything is changed."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from . import kept
from .arrays import Array, Layout, is_array
from .backends.base import STEPS, USED
from .checkpoint import SCHEDULE, Unread, check_version, dtype_name, field
from .checks import check_count, check_rate, check_scale
from .engine import Engine
from .groups import SCHEDULABLE, Whole
from .parameters import Parameters
from .rule import AVERAGE, REMAINDER, SCALES
from .scaler import LossScaler
from .spelling import read_option
from .state import StateStore, used_bit


def restore(engine: Engine, saved: Mapping[str, Any], source: str, checked: Callable[[], None] = lambda: None) -> None:
    """`checked` is called between the checks and the first change, and may raise."""
    engine.refresh()
    store, backend = engine.state, engine.state.backend
    with backend.active():
        backend.wait()  # on both sides, since steps may run on other streams
        try:
            check_version(field(saved, "format_version", int))
            if saved.get("type") != store.rule.type:
                raise ValueError(f"expected a checkpoint of {store.rule.type}, found one of {saved.get('type')!r}")
            state, options = _State(engine.params, saved), _Options(engine, saved)
            state.check_arrays(options.params)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{source}: {error}") from None
        if _replayed(options.params, options.scale) != _replayed(engine.params, engine.grad_scale):
            engine.params.edits.check()
        if unlike := ", ".join(sorted(options.unlike)):
            message = f"{source}: only one of the two runs has a schedule or scaler for {unlike}, which stays as it is"
            warnings.warn(message, stacklevel=3)
        checked()
        state.write(store, options.params)
        options.write(engine)
        backend.wait()


def _replayed(params: Parameters, scale: object) -> object:
    """The values that a captured graph goes on using."""

    def fixed(number: object) -> object:
        return number._scaling[2:] if isinstance(number, LossScaler) else "read" if is_array(number) else number

    groups = [(group.tuning.settings.numbers, group.members, fixed(group.tuning.lr)) for group in params.groups]
    return params.whole, groups, fixed(scale)


class _State:
    """A checkpoint's arrays and counts, checked against the parameters."""

    def __init__(self, params: Parameters, saved: Mapping[str, Any]) -> None:
        described, state = field(saved, "params", dict), field(saved, "state", dict)
        for keys in (described, state):
            for key in keys.keys() ^ params.positions.keys():
                raise ValueError(f"expected the same parameters, found {'also' if key in keys else 'no'} {key!r}")
        self._calls = check_count("calls", saved.get("calls"), 0)
        self._counts = np.zeros((len(params.keys), 2), np.int64)
        self._arrays: dict[tuple[str, int], Array | Unread] = {}
        for at, (key, param) in enumerate(zip(params.keys, filter(None, params.arrays.layouts), strict=True)):
            label, record = f"parameter {key!r}", described[key]
            _check_like(label, tuple(field(record, "shape", list)), field(record, "dtype", str), param)
            self._counts[at, STEPS] = check_count(f"step of {label}", field(state[key], "step", object), 0)
            for name in state[key].keys() - {"step"}:
                self._arrays[name, at] = array = state[key][name]
                if type(array) not in (np.ndarray, np.memmap, Unread):
                    raise ValueError(f"{name} of {label}: expected a NumPy array, found {type(array).__name__}")
                self._counts[at, USED] |= 0 if name in field(record, "unused", list) else used_bit(name)
        self._names = [state[key].keys() - {"step"} for key in params.keys]

    def check_arrays(self, params: Parameters) -> None:
        """Their formats follow from the saved options."""
        rule = params.whole.rule
        always = {each.name for each in rule.states if not each.needed_by}
        self._settings = [group.tuning.settings for group in params.groups for _ in group.keys]
        self._layouts = [
            kept.layouts(rule, settings.options, param)
            for settings, param in zip(self._settings, params.arrays.layouts, strict=True)
        ]
        for at, (key, found, allowed) in enumerate(zip(params.keys, self._names, self._layouts, strict=True)):
            parted = any((name in found) != (name + SCALES in found) for name in allowed if name + SCALES in allowed)
            if parted or not found <= allowed.keys() or (found - {AVERAGE.name, REMAINDER} and not always <= found):
                raise ValueError(f"parameter {key!r}: expected a whole state out of {[*allowed]}, found {[*found]}")
            for name in found:
                array = self._arrays[name, at]
                _check_like(f"{name} of parameter {key!r}", array.shape, array.dtype, allowed[name])

    def write(self, store: StateStore, params: Parameters) -> None:
        backend = store.backend
        # Arrays in another format than the saved options call for are given up.
        staying = {
            (name, at): array
            for name, arrays in store.arrays.items()
            for at, array in arrays.items()
            if name in self._layouts[at] and array.dtype == self._layouts[at][name][2]
        }
        # New arrays come first and join when all are filled, so a lack of memory changes nothing.
        lacking = {(name, at): self._layouts[at][name] for name, at in self._arrays.keys() - staying.keys()}
        made = store.allocate(lacking, 0, params.arrays)
        for place, array in made.items():
            backend.upload(array, _values(self._arrays[place]))
        backend.upload(store.grow_counts(), self._counts)

        for (name, at), array in staying.items():
            if (name, at) in self._arrays:
                backend.upload(array, _values(self._arrays[name, at]))
            else:
                store.start_again(name, at, self._settings[at], params.arrays.owners[at])
        store.arrays = {name: {} for name in store.arrays}
        for (name, at), array in (staying | made).items():
            store.arrays[name][at] = array
        # A replay would use them unseen, so under a graph they count as made.
        store.calls, store.reset = self._calls, set() if params.edits.locked else staying.keys() - self._arrays.keys()
        store.clear_outcome()


def _values(array: Array | Unread) -> Array:
    """One array at a time is read. Holding them all would take several times as long, in page faults."""
    return array.read() if isinstance(array, Unread) else array


def _check_like(label: str, shape: tuple[int, ...], dtype: object, like: Layout) -> None:
    if shape != like[0] or dtype_name(dtype) != dtype_name(like[2]):
        raise ValueError(f"{label}: expected {like[2]} of shape {like[0]}, found {dtype} of shape {shape}")


class _Options:
    """A checkpoint's options, beside the schedules, arrays and scaler that the caller's loop may hold."""

    def __init__(self, engine: Engine, saved: Mapping[str, Any]) -> None:
        live, listed = engine.params, field(saved, "param_groups", list)
        self._rule, self._device = live.whole.rule, live.device
        self._streak = check_count("streak", saved.get("streak"), 0)
        self._numbers: dict[int, tuple[Array, float]] = {}  #: the caller's one-element arrays, and what they get
        self.unlike: set[str] = set()  #: the options in which this run will part from the saved one
        scale = read_option(self._rule, "grad_scale", saved.get("grad_scale"))
        self.scale = self._check_scale(scale, engine.grad_scale)

        if len(listed) != len(live.groups):
            raise ValueError(f"param_groups: expected {len(live.groups)}, as in this optimizer; found {len(listed)}")
        groups = []
        for group, own in zip(live.groups, listed, strict=True):
            with group.named_in_errors():
                for key in set(field(own, "params", list)) ^ set(group.keys):
                    raise ValueError(f"expected the same parameters, found {key!r} on one side only")
                if is_array(lr := group.view["lr"]) and own.get("lr") != SCHEDULE:
                    self._write_later("lr", lr, check_rate(own.get("lr"), self._device))
                groups.append(self._merged(own, group.view) | {"params": group.arrays()})
            self.unlike |= {name for name in SCHEDULABLE if own.get(name) == SCHEDULE} ^ group.schedules.keys()
        defaults = self._merged(field(saved, "defaults", dict), live.defaults)
        lr, saved_lr = defaults.get("lr"), saved["defaults"].get("lr", SCHEDULE)
        if is_array(lr) and id(lr) not in self._numbers and saved_lr != SCHEDULE:  # It waits for a later group.
            self._write_later("lr", lr, check_rate(saved_lr, self._device))
        whole = Whole.of(self._rule, defaults, self.scale, saved.get("skip_nonfinite"))
        self.params = Parameters.of(whole, groups, defaults, live.edits)

    def _check_scale(self, saved: Any, live: Any) -> Any:
        if isinstance(saved, LossScaler):
            if not isinstance(live, LossScaler):
                raise ValueError("grad_scale: expected a LossScaler, as the saved optimizer had; found none")
            return saved
        if isinstance(live, LossScaler):
            self.unlike.add("grad_scale")
        if saved is not None:
            saved = check_scale(saved, self._device)
            if is_array(live):
                self._write_later("grad_scale", live, saved)
        return live if isinstance(live, LossScaler) or is_array(live) else saved

    def _merged(self, saved: Mapping[str, Any], live: Mapping[str, Any]) -> dict[str, Any]:
        scheduled = {name for name in SCHEDULABLE if saved.get(name) == SCHEDULE}
        stay = {name: value for name, value in live.items() if callable(value) or is_array(value) or name in scheduled}
        taken = [name for name in saved if name not in (*stay, *scheduled, "params")]
        return stay | {name: read_option(self._rule, name, saved[name]) for name in taken}

    def _write_later(self, name: str, array: Array, number: float) -> None:
        if isinstance(array, np.ndarray) and not array.flags.writeable:
            if array.item() != number:
                raise ValueError(f"{name}: expected a writable array to take {number}, found a read-only one")
        elif self._numbers.setdefault(id(array), (array, number))[1] != number:
            raise ValueError(f"{name}: expected one value for groups that share an array, found {number} and another")

    def write(self, engine: Engine) -> None:
        store = engine.state
        for array, number in self._numbers.values():
            array.fill(number)
        if store.scaler and (scaling := store.scaling) and self.scale is not store.scaler:
            scaling.scale.fill(self.scale.scale.item())
            scaling.streak.fill(self._streak)
            store.scaling = self.scale._scaling._replace(scale=scaling.scale, streak=scaling.streak)
            store.scaler._attach(store.backend, store.scaling)
        elif isinstance(store.grad_scale, float):
            store.grad_scale = self.scale or 1.0
        for group, earlier in zip(self.params.groups, engine.params.groups, strict=True):
            group.succeed(earlier)
        engine.restart(self.params)
