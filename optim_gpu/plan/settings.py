"""A step's checked options: each group's `Settings`, and the `Values` that kernels read."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain
from typing import Any, TypeAlias, cast

import numpy as np

from ..arrays.descriptors import Array
from ..formats import STATE_FORMATS, state_format
from ..options import DEFAULT, SAME_IN_ALL_GROUPS, Switches
from ..options.checks import NUMBER_TYPES, Rate, flag
from ..options.names import no_option
from ..rule import Options, Rule

#: Stands in where the caller gave no step, which is allowed if only being the first could matter.
LATER_STEP = 2
_DOUBLE = struct.Struct("d")


@dataclass(eq=False, slots=True)
class Settings:
    """A group's checked options, apart from the learning rate, and what follows from them. It is never edited."""

    rule: Rule
    options: Options  #: as a rule's formula sees them
    default_lr: float
    switches: Switches
    needs_step: bool
    needs_subnormals: bool
    numbers: bytes  #: the options as doubles, in their declared order

    @property
    def global_clip_norm(self) -> float | None:
        return self.options.clip_norm if self.options.clip_scope == "global" else None


#: All that a function's call is stepped with: its settings, its rate, the gradients' scale, and the step's number.
StepValues: TypeAlias = tuple[Settings, Rate, float | Array, int | Array]


def common_settings(rule: Rule, defaults: Mapping[str, Any], grad_scale: object, skip_nonfinite: object) -> Settings:
    """Make the settings that all groups of an optimizer must agree with. Their switches are on in every group."""
    given = {name: defaults[name] for name in ("clip_norm", "clip_scope", *SAME_IN_ALL_GROUPS) if name in defaults}
    schedule = given.pop("clip_norm") if callable(given.get("clip_norm")) else None
    settings = settle(rule, given)
    if schedule:
        settings = with_clip_norm(settings, schedule)
    outside = {"grad_scale": grad_scale, "skip_nonfinite": flag("skip_nonfinite", skip_nonfinite)}
    return replace(settings, switches=Switches.of(outside))


def with_clip_norm(common: Settings, clip_norm: object) -> Settings:
    """Copy an optimizer's common settings with another limit. No step reads their `numbers`."""
    return replace(common, options=Options(**vars(common.options) | {"clip_norm": clip_norm}))


def settle(rule: Rule, given: Mapping[str, Any]) -> Settings:
    """Check options and fill in the defaults."""
    try:
        return _settle_cached(rule, **{name: tuple(x) if type(x) is list else x for name, x in given.items()})
    except (TypeError, ValueError):  # an unhashable value, or a refusal that the next line repeats as it was typed
        pass
    return _settle(rule, given)


@lru_cache(maxsize=256, typed=True)
def _settle_cached(rule: Rule, /, **given: Any) -> Settings:
    for value in given.values():
        if isinstance(value, Sequence) and not isinstance(value, tuple | str):
            raise TypeError("OmegaConf's lists have a hash, but can change")
    return _settle(rule, given)


def varied(settings: Settings, earlier: Mapping[str, Any], given: Mapping[str, Any]) -> Settings | None:
    """Return the settings that `earlier` gave, with the numbers in `given`. None means that `settle` must decide."""
    rule, options, numbers = settings.rule, Options(), settings.numbers
    values = options.__dict__
    values.update(settings.options.__dict__)
    for name, value in given.items():
        if value is not earlier[name]:
            if not isinstance(value, float) or not is_overwritable(rule, name, values[name], value):
                return None
            try:
                values[name] = value = rule.all_options[name].check(name, value)
            except (TypeError, ValueError):
                return None
            start = 8 * rule.columns[name]
            numbers = numbers[:start] + _DOUBLE.pack(value) + numbers[start + 8 :]
    if rule.check(options) is not None:
        return None
    needs_step, subnormals = rule.needs_step(options), settings.needs_subnormals
    return Settings(rule, options, settings.default_lr, settings.switches, needs_step, subnormals, numbers)


def is_overwritable(rule: Rule, name: str, old: object, new: object) -> bool:
    """Whether an option's new value changes nothing but its own numbers."""
    return (
        name in rule.columns
        and type(old) in (float, tuple)
        and (name not in rule.calling_for_state or (not old) == (not new))
    )


def _settle(rule: Rule, given: Mapping[str, Any]) -> Settings:
    declared = rule.all_options
    for name in given:
        if name not in declared:
            raise TypeError(no_option(rule.name, name, [*rule.attribute_names, "backend"], rule.aliases))
    convention = declared["convention"].check("convention", given.get("convention"))
    if convention and convention not in rule.conventions:
        having = ", ".join(rule.conventions) or "there is none"
        raise ValueError(f"convention: expected one that has {rule.name} ({having}), found {convention!r}")
    options, defaults = Options(), rule.conventions.get(convention, {})
    for name, option in declared.items():
        value = given.get(name, DEFAULT)
        setattr(options, name, option.check(name, defaults.get(name, option.default) if value is DEFAULT else value))
    if rule.owns_weight_decay and options.decoupled_weight_decay and not rule.reads_decoupled:
        raise ValueError(f"decoupled_weight_decay: expected False, since {rule.name} has its own decay; found True")
    switches = Switches.of({name: getattr(options, name) for name in rule.switched_by})
    if switches.modulus and not rule.has_modulus:
        having = "SGD, RMSprop, Adam, AdamW, Adagrad, Adadelta and FISTA"
        if not rule.source.built_in:
            having = "rules without sums, trial, stops_at_bounds and follows_weights"
        raise ValueError(f"complex_mode: expected 'pairs' for {rule.name}, since 'modulus' is for {having}")
    if switches.cautious_weight_decay:
        _check_cautious(rule, options)
    _check_state_dtype(rule, options.state_dtype)
    if (verdict := cast(Any, rule.check)(options)) is not None:
        raise TypeError(f"check of {rule.name}: expected it to raise or return None, found {verdict!r}")
    return derive(rule, options, switches)


def _check_cautious(rule: Rule, options: Options) -> None:
    if rule.sets_weights or (rule.owns_weight_decay and "cautious_weight_decay" not in rule.special):
        raise ValueError(f"cautious_weight_decay: expected False, since {rule.name} has no decay apart from its step")
    if not options.decoupled_weight_decay:
        raise ValueError("cautious_weight_decay: expected decoupled_weight_decay=True beside it, found False")


def _check_state_dtype(rule: Rule, state_dtype: str | None) -> None:
    format = state_format(state_dtype)
    if format.dtype and not rule.compactable and any(not each.scalar for each in rule.states):
        kinds = "has a number for each row or column" if rule.factored else "is a copy of the weights"
        raise ValueError(f"state_dtype: expected None for {rule.name}, whose state {kinds}; found {state_dtype!r}")
    if format.scaled and rule.factored and not rule.transform:
        raise ValueError(f"state_dtype: expected no {state_dtype!r} beside the row or column state of {rule.name}")


def derive(rule: Rule, options: Options, switches: Switches) -> Settings:
    """Work out what follows from checked options, with the switches that the rule's own options set."""
    needs = [state.needed_by is None or bool(getattr(options, state.needed_by)) for state in rule.states]
    if (states := (*needs, options.ema_decay is not None)) != switches.states:
        switches = switches._replace(states=states)
    if rule.special:
        switches = switches._replace(special=tuple(getattr(options, name) == x for name, x in rule.special.items()))
    if rule.transform and rule.transform.dtype:
        switches = switches._replace(transform_dtype=getattr(options, rule.transform.dtype))
    if rule.narrowest:
        switches = switches._replace(narrowest=_checked_narrowest(rule, rule.narrowest(options)))
    lr = rule.conventions.get(options.convention, {}).get("lr", rule.lr)
    needs_step, numbers = rule.needs_step(options), numbers_of(rule, options)
    return Settings(rule, options, lr, switches, needs_step, needs_subnormals(options), numbers)


def _checked_narrowest(rule: Rule, formats: Mapping[str, str]) -> tuple[tuple[str, str], ...]:
    for name, format in formats.items():
        if name not in rule.compactable or format not in STATE_FORMATS:
            expected = f"states out of {rule.compactable}, each with one of {[*STATE_FORMATS]}"
            raise ValueError(f"narrowest of {rule.name}: expected {expected}; found {name!r} with {format!r}")
    return tuple(formats.items())


def numbers_of(rule: Rule, options: Options) -> bytes:
    encoded = [x for name, each in rule.all_options.items() for x in each.encode(getattr(options, name))]
    return struct.pack(f"{len(encoded)}d", *encoded)


def needs_subnormals(options: Options) -> bool:
    """Whether eps is too small to make up for a second moment that was flushed to zero."""
    return isinstance(eps := getattr(options, "eps", None), float) and eps < 1e-12


#: The start of Group in kernels/tables.cuh: the rate, the scale and the step, each as its kind and its value.
_START = struct.Struct("qd" * 3)
_LR, _SCALE, _OPTIONS = 1, 3, _START.size // 8


class Values:
    """Each group's options with its `lr`: as Python's objects for NumPy, and as the rows that kernels read.

    They may change while the plan stays, and a change is a write into a table.
    """

    def __init__(
        self,
        rule: Rule,
        groups: Sequence[Options],
        grad_scale: float | Array = 1.0,
        step: int | Array = LATER_STEP,
        by_key: Sequence[float] = (),
    ) -> None:
        self._rule, self.groups, self.grad_scale, self.step = rule, list(groups), grad_scale, step
        self.rows = bytearray().join(map(self._row, groups))
        self._table = np.frombuffer(self.rows).reshape(len(groups), -1)
        #: Each parameter's own factor, two bounds and `l1`, as doubles. A function may have none.
        self.by_key = bytearray(np.array(by_key, np.float64).data) or None
        #: The rates that are arrays, by group.
        self.arrays: dict[int, Array] = {n: x.lr for n, x in enumerate(groups) if not isinstance(x.lr, float)}
        #: The groups whose steps must keep subnormal numbers.
        self.exact = {number for number, options in enumerate(groups) if needs_subnormals(options)}
        #: Each is replaced at every write to its table, so that a program can tell what to upload.
        self.rows_stamp, self.by_key_stamp = object(), object()

    @classmethod
    def of(cls, call: StepValues) -> Values:
        settings, lr, scale, step = call
        return cls(settings.rule, [with_rate(settings.options, lr)], scale, step)

    def put(self, number: int, options: Options) -> None:
        """Replace a group's row."""
        self.groups[number], self._table[number] = options, np.frombuffer(self._row(options))
        self.arrays.pop(number, None)
        if not isinstance(options.lr, float):
            self.arrays[number] = options.lr
        self.exact.discard(number)
        if needs_subnormals(options):
            self.exact.add(number)
        self.rows_stamp = object()

    def write(self, name: str, numbers: Sequence[int], values: Sequence[Any]) -> None:
        """Bring the rows up to date with some groups' new `lr`, or another of the rule's `columns`."""
        column = _LR if name == "lr" else _OPTIONS + self._rule.columns[name]
        flat: Iterable[float] = chain.from_iterable(values) if isinstance(values[0], tuple) else values
        words = np.fromiter(flat, np.float64).reshape(len(numbers), -1)
        self._table[np.fromiter(numbers, np.intp), column : column + words.shape[1]] = words
        self.rows_stamp = object()

    def put_scale(self, scale: float | Array) -> None:
        self.grad_scale = scale
        self._table.view(np.int64)[:, _SCALE - 1 : _SCALE + 1] = np.frombuffer(_number(scale), np.int64)
        self.rows_stamp = object()

    def put_by_key(self, first: int, numbers: Sequence[float]) -> None:
        """Write parameters' own `lr_mult`, bounds and `l1`, starting with the parameter at position `first`."""
        assert self.by_key
        struct.pack_into(f"{len(numbers)}d", self.by_key, 32 * first, *numbers)
        self.by_key_stamp = object()

    def read_host_arrays(self) -> None:
        """Copy in the rates and the scale that are NumPy arrays, which could be resized. A GPU reads its own."""
        for number, lr in self.arrays.items():
            self._table[number, _LR] = lr.item()
        if isinstance(self.grad_scale, np.ndarray):
            self._table[:, _SCALE] = self.grad_scale.item()

    def _row(self, options: Options) -> bytes:
        return row(options.lr, self.grad_scale, self.step, numbers_of(self._rule, options))


def with_rate(options: Options, lr: Rate) -> Options:
    """Return a copy of the options with `lr` added, which its owner may edit."""
    return Options(**vars(options), lr=lr)


def row(lr: Rate, scale: float | Array, step: int | Array, numbers: bytes) -> bytes:
    if type(lr) is float and type(scale) is float and type(step) is int:
        return _START.pack(0, lr, 0, scale, 0, step) + numbers
    return b"".join(map(_number, (lr, scale, step))) + numbers


def _number(number: float | Array) -> bytes:
    """Pack a Number of kernels/tables.cuh. A host array is read now, and a GPU's when the step runs."""
    if isinstance(number, float | int | np.ndarray):
        return struct.pack("qd", 0, number.item() if isinstance(number, np.ndarray) else number)
    return struct.pack("qq", 1 + NUMBER_TYPES.index(number.dtype), number.data.ptr)
