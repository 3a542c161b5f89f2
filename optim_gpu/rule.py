"""What a rule declares, and the checked settings that it runs with."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

from numpy.typing import NDArray

from .options import DEFAULT, SHARED, Option, suggestion

#: Checked option values, by attribute.
Options: TypeAlias = SimpleNamespace
#: A 1-d run of real numbers from one operand.
Block: TypeAlias = NDArray[Any]

#: The order of a step's arrays, as in kernels/step.cuh. The rule's state follows from STATE on,
#: and the weights' average comes last.
GRAD, PARAM, UPDATE, STATE = range(4)


class Tick(NamedTuple):
    """Where one array stands in its run."""

    lr: float  #: lr_mult included
    step: float  #: counted from 1
    first: bool  #: no step has used the rule's state yet
    first_average: bool = False  #: nor the weights' average
    factor: float = 1.0  #: unscales and clips the gradient


class State(NamedTuple):
    """An array of the parameter's shape that a rule keeps between steps."""

    name: str
    needed_by: str | None = None  #: the option that calls for it when true; None if always needed
    start: str | None = None  #: the option that holds its first value; None for zeros
    kept_if_passed: bool = False  #: a function updates it even when no option calls for it

    def first_value(self, options: Options) -> float:
        return float(getattr(options, self.start)) if self.start else 0.0


#: The state that every rule can have.
AVERAGE = State("ema", needed_by="ema_decay")


@dataclass(frozen=True, eq=False)
class Rule:
    """An update rule. Backends know rules only through this declaration."""

    name: str
    lr: float  #: the default rate
    options: Mapping[str, Option]  #: its own, and any shared ones whose default differs
    states: tuple[State, ...]
    #: The struct in kernels/rules/<lower case>.cuh. Its template arguments are the number type and,
    #: for each state with a `needed_by`, whether that exists.
    struct: str
    #: A NamedTuple with the same fields as that struct, and the same two methods in NumPy:
    #: `prepare(options, tick)` makes one, and `apply(grad, *state, out, spare)` puts the step in `out`.
    formula: Any
    #: Raises if options that are each valid do not go together.
    check: Callable[[Options], None] = lambda options: None
    #: Whether the result depends on the step count.
    needs_step: Callable[[Options], bool] = lambda options: False
    #: For each framework that has the rule, its defaults where they are not ours. "lr" may be among them.
    conventions: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    #: Other frameworks' names for its own options.
    aliases: Mapping[str, str] = field(default_factory=dict)

    @property
    def all_options(self) -> dict[str, Option]:
        return {**SHARED, **self.options}

    @property
    def all_states(self) -> tuple[State, ...]:
        return (*self.states, AVERAGE)


class Switches(NamedTuple):
    """What options ask of a plan, whatever their values."""

    zero_grad: bool = False
    conditioned: bool = False  #: the step may scale, clip, bound or skip
    measured: bool = False  #: it needs the gradients' norms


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
    return _settle(rule, given)


def _settle(rule: Rule, given: Mapping[str, Any]) -> Settings:
    declared = rule.all_options
    for name in given:
        if name not in declared:
            known = ["lr", *declared, "grad_scale", "skip_nonfinite", "backend"]
            hint = suggestion(rule.aliases.get(name, name), known) or f"; expected one of {', '.join(known)}"
            raise TypeError(f"{rule.name} has no option {name!r}{hint}")
    convention = declared["convention"].check("convention", given.get("convention"))
    if convention and convention not in rule.conventions:
        raise ValueError(
            f"convention: expected one that has {rule.name} ({', '.join(rule.conventions)}), found {convention!r}"
        )
    options, defaults = Options(), rule.conventions.get(convention, {})
    for name, option in declared.items():
        value = given.get(name, DEFAULT)
        setattr(options, name, option.check(name, defaults.get(name, option.default) if value is DEFAULT else value))
    rule.check(options)
    return derive(rule, options)


def derive(rule: Rule, options: Options) -> Settings:
    """Work out what follows from checked options."""
    encoded = [x for name, each in rule.all_options.items() for x in each.encode(getattr(options, name))]
    numbers = struct.pack(f"{len(encoded)}d", *encoded)
    needs = [state.needed_by is None or bool(getattr(options, state.needed_by)) for state in rule.states]
    measured = options.clip_norm is not None
    switches = Switches(options.zero_grad, measured or bool(options.clip_value or options.bounds), measured)
    lr = rule.conventions.get(options.convention, {}).get("lr", rule.lr)
    return Settings(options, lr, (*needs, options.ema_decay is not None), switches, rule.needs_step(options), numbers)
