"""The checked options that a rule runs with, and what follows from them."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, cast

from ..options.naming import no_option
from ..options.table import DEFAULT
from ..rule import Options, Rule


class Switches(NamedTuple):
    """What options ask of a plan, whatever their values."""

    zero_grad: bool = False
    conditioned: bool = False  #: the step may scale, clip, bound or skip
    measured: bool = False  #: it needs the gradients' norms
    rounding: str = "nearest"
    state_dtype: str | None = None


@dataclass(frozen=True, eq=False)
class Settings:
    """A rule's checked options, apart from the rate."""

    options: Options
    default_lr: float
    needs: tuple[bool, ...]  #: for each of the rule's states, then the average
    switches: Switches
    needs_step: bool
    numbers: bytes  #: the options as doubles, in their declared order

    @cached_property
    def needs_subnormals(self) -> bool:
        """So small an eps would not make up for a second moment that was flushed to zero."""
        return isinstance(eps := getattr(self.options, "eps", None), float) and eps < 1e-12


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
    return derive(rule, options)


def derive(rule: Rule, options: Options) -> Settings:
    """Work out what follows from checked options."""
    encoded = [x for name, each in rule.all_options.items() for x in each.encode(getattr(options, name))]
    numbers = struct.pack(f"{len(encoded)}d", *encoded)
    needs = [state.needed_by is None or bool(getattr(options, state.needed_by)) for state in rule.states]
    measured = options.clip_norm is not None
    conditioned = measured or bool(options.clip_value or options.bounds)
    switches = Switches(options.zero_grad, conditioned, measured, options.rounding, options.state_dtype)
    lr = rule.conventions.get(options.convention, {}).get("lr", rule.lr)
    return Settings(options, lr, (*needs, options.ema_decay is not None), switches, rule.needs_step(options), numbers)
