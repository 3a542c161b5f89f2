"""The checked options that a rule runs with, and what follows from them."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, cast

from ..arrays.descriptors import Array
from ..options.checks import Rate, flag
from ..options.naming import no_option
from ..options.table import DEFAULT, SAME_IN_ALL_GROUPS, Switches
from ..rule import Options, Rule

#: Stands in where the caller gave no step, which is allowed if only being the first could matter.
LATER_STEP = 2


@dataclass(frozen=True, eq=False)
class Settings:
    """A group's checked options, apart from the learning rate, and what follows from them."""

    rule: Rule
    options: Options  #: as a rule's formula sees them
    default_lr: float
    switches: Switches
    needs_step: bool
    numbers: bytes  #: the options as doubles, in their declared order

    @property
    def global_clip_norm(self) -> float | None:
        return self.options.clip_norm if self.options.clip_scope == "global" else None

    @cached_property
    def needs_subnormals(self) -> bool:
        """So small an eps would not make up for a second moment that was flushed to zero."""
        return isinstance(eps := getattr(self.options, "eps", None), float) and eps < 1e-12


class StepValues(NamedTuple):
    """All that a group is stepped with. It may change while a plan stays."""

    settings: Settings
    lr: Rate
    grad_scale: float | Array = 1.0  #: the same in every group
    step: int | Array = LATER_STEP  #: read only where there are no counts


def common_settings(rule: Rule, defaults: Mapping[str, Any], grad_scale: object, skip_nonfinite: object) -> Settings:
    """What all groups of an optimizer must agree with. Its switches are on in each of them."""
    settings = settle(rule, {x: defaults[x] for x in ("clip_norm", "clip_scope", *SAME_IN_ALL_GROUPS) if x in defaults})
    outside = {"grad_scale": grad_scale, "skip_nonfinite": flag("skip_nonfinite", skip_nonfinite)}
    return replace(settings, switches=Switches.of(outside))


def settle(rule: Rule, given: Mapping[str, Any]) -> Settings:
    """Check options and fill in the defaults."""
    try:
        return _settle_cached(rule, **given)
    except TypeError:  # an unhashable value, or a refusal that the next line repeats
        pass
    return _settle(rule, given)


@lru_cache(maxsize=256, typed=True)
def _settle_cached(rule: Rule, /, **given: Any) -> Settings:
    for value in given.values():
        if isinstance(value, Sequence) and not isinstance(value, tuple | str):
            raise TypeError("OmegaConf's lists have a hash, but can change")
    return _settle(rule, given)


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
    if rule.owns_weight_decay and options.decoupled_weight_decay:
        raise ValueError(f"decoupled_weight_decay: expected False, since {rule.name} has its own decay; found True")
    if (verdict := cast(Any, rule.check)(options)) is not None:
        raise TypeError(f"check of {rule.name}: expected it to raise or return None, found {verdict!r}")
    return derive(rule, options, Switches.of({name: getattr(options, name) for name in rule.switched_by}))


def derive(rule: Rule, options: Options, switches: Switches) -> Settings:
    """Work out what follows from checked options. Of the switches, a value can change only which states are needed."""
    encoded = [x for name, each in rule.all_options.items() for x in each.encode(getattr(options, name))]
    encoded += [x for name, each in rule.later_shared.items() for x in each.encode(rule.shared_value(options, name))]
    numbers = struct.pack(f"{len(encoded)}d", *encoded)
    needs = [state.needed_by is None or bool(getattr(options, state.needed_by)) for state in rule.states]
    if (states := (*needs, options.ema_decay is not None)) != switches.states:
        switches = switches._replace(states=states)
    lr = rule.conventions.get(options.convention, {}).get("lr", rule.lr)
    return Settings(rule, options, lr, switches, rule.needs_step(options), numbers)
