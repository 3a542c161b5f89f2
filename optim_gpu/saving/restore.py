"""Restores a checkpoint. Everything is checked before anything is changed."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from ..arrays.descriptors import Array, Layout
from ..backends.base import MOVED, STEPS, USED
from ..engine import Engine
from ..engine.entry import always_kept, kept_layouts, reformatted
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
from ..plan.settings import Settings, settle
from ..rule import AVERAGE, REMAINDER, SCALES, Rule
from ..signals import Uninterrupted
from ..threads import in_threads
from . import SCHEDULE, Unread, check_type, dtype_name, field
from .partial import fitted
from .restore_options import LiveOptions, SavedOptions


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
        """An optimizer of shards gives the `whole` weights, and what cuts their checkpoint down to its pieces."""
        read_options = SavedOptions if flag("options", with_options) else LiveOptions
        self._controller, self._lacking = controller, None if flag("strict", strict) else list[Key]()
        if controller.averaging:
            raise AveragedError.of("load")
        controller.take_edits()
        groups, backend = controller.groups, controller.engine.backend
        with backend.active():
            backend.wait()  # on both sides, since steps may run on other streams
            try:
                check_type(saved, controller.rule.type)
                formats = field(saved, "param_groups", list)
                if not strict:
                    saved, formats, self._lacking = fitted(groups, whole or groups.params.arrays.owners, saved)
                self.state, self._options = SavedState(groups.params, cut(saved)), read_options(controller, saved)
                self.state.check_meaning(self._options.groups, formats)
                self.state.check_arrays(self._options.groups.params, formats)
            except (TypeError, ValueError) as error:
                raise ValueError(f"{source}: {error}") from None
            for message in self._options.warnings(controller):
                warnings.warn(f"{source}: {message}", stacklevel=4)
            self.state.convert(self._options.groups.params)

    def write(self) -> list[Key] | None:
        """Change the optimizer. Unless the load is strict, return the keys that were reset."""
        controller, engine = self._controller, self._controller.engine
        with engine.backend.active():
            with Uninterrupted():
                self.state.write(engine, self._options.groups.params)
                controller.calls = self.state.calls
                self._options.write(controller)
            engine.backend.wait()
        return self._lacking


def _saved_formats(params: Parameters, groups: list[Any]) -> list[Settings]:
    """For each parameter, settings with the fixed options that shaped its saved state."""
    by_key: dict[Any, Settings] = {}
    for group in groups:
        keys = field(group, "params", list)
        formats: dict[str, Any] = {
            name: group[name]
            for name in ("rounding", "state_dtype", "complex_mode")
            if name in group and name in params.rule.fixed
        }
        by_key |= dict.fromkeys(keys, settle(params.rule, formats))
    for key, layout in zip(params.keys, params.arrays.layouts, strict=True):
        if key not in by_key:
            raise ValueError(f"param_groups: expected parameter {shown(key)} in one of them, found it in none")
        if state_dtype := by_key[key].switches.state_dtype:
            check_state_dtype(state_dtype, [layout], lambda _: "one of the parameters")
    return [by_key[key] for key in params.keys]


class SavedState:
    """A checkpoint's arrays and counts, checked against the parameters."""

    def __init__(self, params: Parameters, saved: Mapping[str, Any]) -> None:
        described, state = field(saved, "params", dict), field(saved, "state", dict)
        for keys in (described, state):
            for key in keys.keys() ^ params.positions.keys():
                raise ValueError(f"expected the same parameters, found {'also' if key in keys else 'no'} {shown(key)}")
        self.calls = check_count("calls", saved.get("calls"), 0)
        self.counts = np.zeros((len(params.keys), 2), np.int64)
        self._arrays: dict[tuple[str, int], Array | Unread] = {}
        for at, (key, param) in enumerate(zip(params.keys, filter(None, params.arrays.layouts), strict=True)):
            label, record = f"parameter {shown(key)}", described[key]
            _check_like(label, tuple(field(record, "shape", list)), field(record, "dtype", str), param)
            self.counts[at, STEPS] = check_count(f"step of {label}", field(state[key], "step", object), 0)
            for name in state[key].keys() - {"step"}:
                self._arrays[name, at] = array = state[key][name]
                if type(array) not in (np.ndarray, np.memmap, Unread):
                    raise ValueError(f"{name} of {label}: expected a NumPy array, found {type(array).__name__}")
                self.counts[at, USED] |= 0 if name in field(record, "unused", list) else used_bit(name)
            if self.counts[at].any() and record.get("unmoved") is not True:
                self.counts[at, USED] |= MOVED
        self._global_state = _global_state(params.rule, saved, bool(self._arrays))
        self._names = [state[key].keys() - {"step"} for key in params.keys]

    def check_meaning(self, live: ParamGroups, groups: list[Any]) -> None:
        """Refuse state that the saved groups' options made, and that those of the `live` groups would misread."""
        params, saved = live.params, {key: group for group in groups for key in field(group, "params", list)}
        shaping = [name for name, option in params.rule.all_options.items() if option.shapes_state]
        for name, (at, key) in product(shaping, enumerate(params.keys)):
            new = live.views[params.group_of[at]][name]
            old = saved.get(key, {}).get(name, new)
            is_begun = params.rule.held_by[name] in self._names[at] and self.counts[at, STEPS]
            differs = old != new and old != SCHEDULE and not callable(new)
            if is_begun and differs and not params.rule.is_free(name, params.group_at(at).options):
                raise held_by_state(params.rule, name, old, new, shown(key), loaded=True)

    def check_arrays(self, params: Parameters, groups: list[Any]) -> None:
        """Check the arrays against the saved groups' formats. A file's arrays are read once here, for checksums."""
        for at, formats in enumerate(_saved_formats(params, groups)):
            key, found = params.keys[at], self._names[at]
            always = {*always_kept(params.rule, params.arrays.owners[at].shape)}
            mode, is_complex = formats.switches.complex_mode, params.arrays.owners[at].dtype.kind == "c"
            if found and is_complex and mode != params.group_at(at).switches.complex_mode:
                raise ValueError(
                    f"complex_mode: expected the saved {mode!r} for {shown(key)}, whose state cannot be converted"
                )
            allowed = kept_layouts(self._as_stored(formats, at), params.arrays.layouts[at])
            parted = any((name in found) != (name + SCALES in found) for name in allowed if name + SCALES in allowed)
            if parted or not found <= allowed.keys() or (found - {AVERAGE.name, REMAINDER} and not always <= found):
                raise ValueError(
                    f"parameter {key!r}: expected a whole state out of {[*allowed]}, found {shown([*found])}"
                )
            for name in found:
                array = self._arrays[name, at]
                _check_like(f"{name} of parameter {shown(key)}", array.shape, array.dtype, allowed[name])
        in_threads(operator.call, [x.verify for x in self._arrays.values() if isinstance(x, Unread) and x.verify])

    def _as_stored(self, formats: Settings, at: int) -> Settings:
        """Where a rule keeps some state wider than `state_dtype`, each array's dtype tells whether it was."""
        if not formats.rule.narrowest:
            return formats
        dtypes = {name: dtype_name(self._arrays[name, at].dtype) for name in sorted(self._names[at])}
        narrowest = tuple((name, dtype) for name, dtype in dtypes.items() if dtype in STATE_FORMATS)
        return replace(formats, switches=formats.switches._replace(narrowest=narrowest))

    def convert(self, params: Parameters) -> None:
        """Bring the arrays into the formats of these options, where the saved ones differ."""
        table, arrays = operands_of(params.rule), self._arrays
        self._settings = [group.settings for group in params.groups for _ in group.keys]
        self._layouts = list(map(kept_layouts, self._settings, params.arrays.layouts))
        for at, layouts in enumerate(self._layouts):
            if REMAINDER not in layouts:
                arrays.pop((REMAINDER, at), None)
            for name in [*(table[k].name for k in table.compactable), REMAINDER]:
                if (name, at) not in arrays or dtype_name(arrays[name, at].dtype) == dtype_name(layouts[name][2]):
                    continue
                values, dtype = _values(arrays[name, at]), layouts[name][2]
                if name == REMAINDER:
                    arrays[name, at] = in_other_width(values, params.arrays.owners[at].dtype)
                    continue
                arrays[name, at], scales = reformatted(values, _values(arrays.pop((name + SCALES, at), None)), dtype)
                arrays |= {} if scales is None else {(name + SCALES, at): scales}

    def write(self, engine: Engine, params: Parameters) -> None:
        store, backend = engine.state, engine.backend
        # Arrays in another format than the saved options call for are given up.
        staying = {
            (name, at): array
            for at, entry in enumerate(store.entries)
            for name, array in entry.state.items()
            if name in self._layouts[at] and array.dtype == self._layouts[at][name].dtype
        }
        # New arrays come first and join when all are filled, so a lack of memory changes nothing.
        lacking, made = self._arrays.keys() - staying.keys(), dict[tuple[str, int], Array]()
        for name in operands_of(store.rule).kept:
            layouts = {at: self._layouts[at][name] for each, at in lacking if each == name}
            made |= {(name, at): array for at, array in store.allocate(name, layouts, 0).items()}
        for place, array in made.items():
            backend.upload(array, _values(self._arrays[place]))
        backend.upload(store.grow_counts(), self.counts)

        for (name, at), array in staying.items():
            if (name, at) in self._arrays:
                backend.upload(array, _values(self._arrays[name, at]))
            else:
                store.entries[at].start(name, self._settings[at])
        for entry in store.entries:
            entry.state.clear()
        for (name, at), array in (staying | made).items():
            store.entries[at].state[name] = array
        # A replay would use them unseen, so under a graph they count as made.
        store.unloaded = set() if engine.captured else staying.keys() - self._arrays.keys()
        store.fresh_rows, store.moved = {}, set()
        store.clear_outcome()
        if params.groups and (self._global_state or store.global_state is not None):
            store.start_global_state(params.groups[0].options, self._global_state)


def _global_state(rule: Rule, saved: Mapping[str, Any], stepped: bool) -> dict[str, float]:
    if not rule.global_states or not (stepped or "global_state" in saved):
        return {}
    found, names = field(saved, "global_state", dict), [each.name for each in rule.global_states]
    if found.keys() != {*names}:
        raise ValueError(f"global_state: expected {names}, found {shown([*found])}")
    return {each.name: global_number(rule, each, found[each.name]) for each in rule.global_states}


def _values(array: Array | Unread) -> Array:
    """One array at a time is read. Holding them all would take several times as long, in page faults."""
    return array.read() if isinstance(array, Unread) else array


def _check_like(label: str, shape: tuple[int, ...], dtype: object, like: Layout) -> None:
    if shape != like[0] or dtype_name(dtype) != dtype_name(like[2]):
        raise ValueError(f"{label}: expected {like[2]} of shape {like[0]}, found {dtype} of shape {shape}")
