"""Restores a checkpoint. Everything is checked before anything is changed."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..arrays.descriptors import Array
from ..arrays.layouts import Layout
from ..backends.base import MOVED, STEPS, USED, Backend
from ..engine import Engine
from ..engine.entry import always_kept, kept_layouts, reformatted, state_layouts
from ..engine.parameters import Parameters, held_by_state
from ..engine.state import global_number, used_bit
from ..errors import AveragedError, shown
from ..formats import STATE_FORMATS, in_other_width
from ..frontend import Controller
from ..frontend.groups import ParamGroups
from ..options import Key
from ..options.checks import check_count, flag
from ..plan.checks import check_state_dtype
from ..plan.operands import operands_of
from ..plan.settings import settle
from ..rule import AVERAGE, REMAINDER, SCALES, Rule
from ..scaler import LossScaler
from ..signals import Uninterrupted
from ..threads import in_threads
from . import SCHEDULE, Unread, check_type, dtype_name, field, groups_by_key, values_of
from .partial import fitted
from .restore_options import SavedOptions
from .spelling import read_option


class Restoring:
    """A checkpoint that has passed all checks for one optimizer. Nothing changes until `write`."""

    def __init__(
        self,
        controller: Controller,
        saved: Mapping[str, Any],
        source: str,
        with_options: bool,
        strict: bool,
        whole: Sequence[Array] | None = None,
        cut: Callable[[Mapping[str, Any]], Mapping[str, Any]] = lambda saved: saved,
    ) -> None:
        """For `Sharded`, `whole` has the undivided weights, and `cut` reduces a checkpoint to this rank's pieces."""
        with_options, strict = flag("options", with_options), flag("strict", strict)
        self._controller, self._reset_keys = controller, None
        if controller.averaging:
            raise AveragedError.of("load")
        controller.take_edits()
        live, backend = controller.groups, controller.engine.backend
        with backend.active():
            backend.wait()  # before and after a load, since steps may run on other streams
            try:
                check_type(saved, controller.rule.type)
                made_under = groups_by_key(saved)
                if not strict:
                    saved, self._reset_keys = fitted(live, whole or live.params.arrays.owners, saved)
                self.state = SavedState(live.params, cut(saved))
                self._streak, scale = check_count("streak", saved.get("streak"), 0), saved.get("grad_scale")
                self._scale = scale if scale == SCHEDULE else read_option(controller.rule, "grad_scale", scale)
                self._options = SavedOptions(controller, saved, self._scale) if with_options else None
                self._groups = self._options.groups if self._options else live
                self.state.check(self._groups, made_under)
            except (TypeError, ValueError) as error:
                raise ValueError(f"{source}: {error}") from None
            if self._options:
                for message in self._options.warnings():
                    warnings.warn(f"{source}: {message}", stacklevel=4)
            self.state.convert(self._groups.params)

    def write(self) -> list[Key] | None:
        """Change the optimizer. Unless the load is strict, return the keys that were reset."""
        controller, engine = self._controller, self._controller.engine
        with engine.backend.active():
            with Uninterrupted():
                self.state.write(engine, self._groups.params)
                controller.calls = self.state.calls
                if engine.state.scaling and isinstance(self._scale, LossScaler):  # These two count as state.
                    engine.state.scaling.scale.fill(self._scale.scale.item())
                    engine.state.scaling.streak.fill(self._streak)
                if self._options:
                    self._options.write()
                controller.use_groups(self._groups)
            engine.backend.wait()
        return self._reset_keys


class SavedState:
    """A checkpoint's arrays and counts. Making one checks that they are those of these parameters."""

    def __init__(self, params: Parameters, saved: Mapping[str, Any]) -> None:
        records, state = field(saved, "params", dict), field(saved, "state", dict)
        for keys in (records, state):
            for key in keys.keys() ^ params.positions.keys():
                raise ValueError(f"expected the same parameters, found {'also' if key in keys else 'no'} {shown(key)}")
        self.calls = check_count("calls", saved.get("calls"), 0)
        self.counts = np.zeros((len(params.keys), 2), np.int64)
        self._arrays: list[dict[str, Array | Unread]] = []  #: each parameter's, by name
        for key, param, count in zip(params.keys, filter(None, params.arrays.layouts), self.counts, strict=True):
            label, record = f"parameter {key!r}", records[key]
            _check_like(label, tuple(field(record, "shape", list)), field(record, "dtype", str), param)
            count[STEPS] = check_count(f"step of {label}", field(state[key], "step", object), 0)
            self._arrays.append({name: array for name, array in state[key].items() if name != "step"})
            for name, array in self._arrays[-1].items():
                if type(array) not in (np.ndarray, np.memmap, Unread):
                    raise ValueError(f"{name} of {label}: expected a NumPy array, found {type(array).__name__}")
                if name not in field(record, "unused", list):
                    count[USED] |= used_bit(name)
            if count.any() and record.get("unmoved") is not True:
                count[USED] |= MOVED
        self._global_state = _global_state(params.rule, saved, any(self._arrays))

    def check(self, groups: ParamGroups, made_under: Mapping[Key, Mapping[str, Any]]) -> None:
        """Check the arrays against the options that they were `made_under`, and those of the groups that take them."""
        for at, (key, arrays) in enumerate(zip(groups.params.keys, self._arrays, strict=True)):
            if not arrays:
                continue
            if key not in made_under:
                raise ValueError(f"param_groups: expected parameter {shown(key)} in one of them, found it in none")
            if self.counts[at, STEPS]:
                _check_meaning(groups, at, arrays, made_under[key])
            _check_formats(groups.params, at, arrays, made_under[key])
        unread = [array for arrays in self._arrays for array in arrays.values() if isinstance(array, Unread)]
        in_threads(operator.call, [array.verify for array in unread if array.verify])

    def convert(self, params: Parameters) -> None:
        """Convert the arrays to the formats that these parameters' options call for."""
        self._settings = [group.settings for group in params.groups for _ in group.keys]
        self._layouts = list(map(kept_layouts, self._settings, params.arrays.layouts))
        for arrays, layouts, weights in zip(self._arrays, self._layouts, params.arrays.owners, strict=True):
            if REMAINDER not in layouts:
                arrays.pop(REMAINDER, None)
            for name in arrays.keys() & {*params.rule.compactable, REMAINDER}:
                if dtype_name(arrays[name].dtype) == dtype_name(layouts[name].dtype):
                    continue
                values, scales = values_of(arrays[name]), values_of(arrays.pop(name + SCALES, None))
                if name == REMAINDER:
                    arrays[name] = in_other_width(values, weights.dtype)
                    continue
                arrays[name], scales = reformatted(values, scales, layouts[name].dtype)
                if scales is not None:
                    arrays[name + SCALES] = scales

    def write(self, engine: Engine, params: Parameters) -> None:
        """Copy the arrays and counts into the engine's. State that the checkpoint lacks starts again."""
        store, backend = engine.state, engine.backend
        # Arrays in another format than the saved options call for are given up.
        staying = {
            (name, at): array
            for at, entry in enumerate(store.entries)
            for name, array in entry.state.items()
            if name in self._layouts[at] and array.dtype == self._layouts[at][name].dtype
        }
        # New arrays come first and join when all are filled, so a lack of memory changes nothing.
        made: dict[tuple[str, int], Array] = {}
        for name in operands_of(store.rule).kept:
            lacking = [at for at, arrays in enumerate(self._arrays) if name in arrays and (name, at) not in staying]
            for at, array in store.allocate(name, {at: self._layouts[at][name] for at in lacking}, 0).items():
                made[name, at] = array
        self._fill(backend, made)
        backend.upload(store.grow_counts(), self.counts)

        unloaded = {(name, at) for name, at in staying if name not in self._arrays[at]}
        for name, at in staying:
            if (name, at) in unloaded:
                store.entries[at].start(name, self._settings[at])
        self._fill(backend, {place: array for place, array in staying.items() if place not in unloaded})
        for entry in store.entries:
            entry.state.clear()
        for (name, at), array in (staying | made).items():
            store.entries[at].state[name] = array
        # A replay would use them unseen, so under a graph they count as made.
        store.unloaded = set() if engine.captured else unloaded
        store.fresh_rows, store.moved = {}, set()
        store.clear_outcome()
        if params.groups and (self._global_state or store.global_state is not None):
            store.start_global_state(params.groups[0].options, self._global_state)

    def _fill(self, backend: Backend, arrays: Mapping[tuple[str, int], Array]) -> None:
        """Give arrays their saved values. Those that lie as in the file are read straight from it."""
        for (name, at), array in arrays.items():
            saved = self._arrays[at][name]
            if isinstance(saved, Unread) and saved.read_into and _lies_like(array, saved):
                saved.read_into(array)
            else:
                backend.upload(array, values_of(saved))


def _lies_like(array: Array, saved: Unread) -> bool:
    in_order = isinstance(array, np.ndarray) and array.flags.c_contiguous
    return in_order and (array.shape, dtype_name(array.dtype)) == (saved.shape, saved.dtype)


def _check_meaning(groups: ParamGroups, at: int, arrays: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    """Refuse a parameter's state if its group would read it otherwise than the `saved` options that made it."""
    params, rule = groups.params, groups.params.rule
    for name, option in rule.all_options.items():
        if option.shapes_state in arrays and name in saved:
            old, new = saved[name], groups.views[params.group_of[at]][name]
            differs = old != new and old != SCHEDULE and not callable(new)
            if differs and not rule.is_free(name, params.group_at(at).options):
                raise held_by_state(rule, name, old, new, shown(params.keys[at]), loaded=True)


def _check_formats(params: Parameters, at: int, arrays: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    """Check that a parameter's arrays are a whole state, in the formats that the `saved` options call for."""
    rule, key, param = params.rule, repr(params.keys[at]), params.arrays.layouts[at]
    assert param
    fixed = saved.keys() & {"rounding", "state_dtype", "complex_mode"} & {*rule.fixed}
    switches = settle(rule, {name: saved[name] for name in fixed}).switches
    if switches.state_dtype:
        check_state_dtype(switches.state_dtype, [param], lambda _: "one of the parameters")
    if param.dtype.kind == "c" and (mode := switches.complex_mode) != params.group_at(at).switches.complex_mode:
        raise ValueError(f"complex_mode: expected the saved {mode!r} for {key}, whose state cannot be converted")
    switches = switches._replace(flatten=params.group_at(at).switches.flatten)  # Row state cannot be converted.
    if rule.narrowest:  # Each array's dtype tells whether the rule kept it wider than `state_dtype`.
        dtypes = [(name, dtype_name(array.dtype)) for name, array in arrays.items()]
        switches = switches._replace(narrowest=tuple(each for each in dtypes if each[1] in STATE_FORMATS))
    allowed, found = state_layouts(rule, switches, param), arrays.keys()
    lacks_scales = any((name in found) != (name + SCALES in found) for name in allowed if name + SCALES in allowed)
    lacks_state = found - {AVERAGE.name, REMAINDER} and not found >= {*always_kept(rule, param.shape)}
    if lacks_scales or lacks_state or not found <= allowed.keys():
        raise ValueError(f"parameter {key}: expected a whole state out of {[*allowed]}, found {shown([*found])}")
    for name, array in arrays.items():
        _check_like(f"{name} of parameter {key}", array.shape, array.dtype, allowed[name])


def _global_state(rule: Rule, saved: Mapping[str, Any], stepped: bool) -> dict[str, float]:
    """Check and return the saved numbers that all parameters share, such as Prodigy's `d`."""
    if not rule.global_states or not (stepped or "global_state" in saved):
        return {}
    found, names = field(saved, "global_state", dict), [each.name for each in rule.global_states]
    if found.keys() != {*names}:
        raise ValueError(f"global_state: expected {names}, found {shown([*found])}")
    return {each.name: global_number(rule, each, found[each.name]) for each in rule.global_states}


def _check_like(label: str, shape: tuple[int, ...], dtype: object, like: Layout) -> None:
    if shape != like.shape or dtype_name(dtype) != dtype_name(like.dtype):
        raise ValueError(f"{label}: expected {like.dtype} of shape {like.shape}, found {dtype} of shape {shape}")
