"""What a rule declares. Built-in rules and the user's own are declared alike."""

from __future__ import annotations

import copy
import keyword
import os
from collections.abc import Callable, Iterable, Mapping
from itertools import accumulate
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

from .options.checks import finite, flag, non_negative, within
from .options.naming import squeezed
from .options.table import OUTSIDE_GROUPS, SHARED, Switches, declared_option, later_shared, shared_beside
from .source import Source

#: Checked option values, by attribute.
Options: TypeAlias = SimpleNamespace


class Tick(NamedTuple):
    """Where one array stands in its run."""

    lr: float  #: lr_mult included
    step: float  #: counted from 1
    first: bool  #: no step has used the rule's state yet
    # The rest is the engine's.
    first_average: bool = False  #: no step has used the weights' average yet
    factor: float = 1.0  #: unscales and clips the gradient


class State(NamedTuple):
    """What a rule keeps between steps: an array of its parameter's shape, or else one number."""

    name: str
    needed_by: str | None = None  #: the option that calls for it when true; None if always needed
    start: float | str = 0.0  #: its first value, or the option that holds it
    scalar: bool = False  #: one number for each parameter, which `prepare` advances
    kept_if_passed: bool = False  #: a function updates it even when no option calls for it

    def first_value(self, options: Options) -> float:
        return float(getattr(options, self.start) if isinstance(self.start, str) else self.start)


class Sums(NamedTuple):
    """Sums of squares that a step needs before it can go on. Each is the three numbers of Squares in norm.cuh."""

    name: str
    per_array: int
    total: bool  #: a last row adds up those of all arrays

    def shape(self, params: int) -> tuple[int, int, int]:
        return params + self.total, self.per_array, 3


#: Of the gradients, for clipping and skipping. And of the weights and the step that a rule would take.
GRADIENTS, TRIAL = Sums("gradients", 1, True), Sums("trial", 2, False)

#: The state that every rule can have.
AVERAGE = State("ema", needed_by="ema_decay")
#: The name of what compensated weights lost, and the ending that names the scales of int8 state.
REMAINDER, SCALES = "remainder", "_scale"

#: The arguments and keys that stand beside a rule's options and state, or that later releases will put there.
_TAKEN = {"lr", "step", "param", "params", "grad", "grads", "update_out", "ema", "type", "param_groups"}
_TAKEN |= {*OUTSIDE_GROUPS, REMAINDER, "process_group", "self"}
#: More follows from these than a number in a table: a check against the arrays or other groups, or a mode of the CPU.
_ENTANGLED = ("bounds", "clip_norm", "eps")
_MOST_STATES = 12  #: Kernels have a bit for each operand, in 32.


class Rule:
    """An update rule. docs/rules.md shows how to write one. Its attributes are the engine's, and may change.

    Parameters
    ----------
    name
        An identifier. Unless `struct` says otherwise, it names the struct too.
    lr
        The default rate.
    cuda
        The struct's source, or a `pathlib.Path` to it.
    options
        Each one's default: a flag, a number or a tuple of numbers. A shared option may get another default.
    states
        Names or `State`s, with any scalars last.
    formula
        The same in NumPy: ``formula(options, tick, *scalars)`` returns ``step(grad, *arrays)``.
    check
        Takes the options, and raises ValueError if they do not go together.
    needs_step
        Whether the result depends on the step's number: a flag, or a function of the options.
    conventions
        For each framework that has the rule, its defaults where they are not these. "lr" may be among them.
    aliases
        Other names for options, which `create` and `from_config` take.
    reads_weights
        The formulas get the weight after the gradient.
    owns_weight_decay
        The formulas apply `weight_decay`, and nothing else does.
    trial
        Each step is first tried without writing, and ``adapt(weights_norm, step_norm)`` gets each array's norms.
    """

    def __init__(
        self,
        name: str,
        *,
        lr: float,
        cuda: str | os.PathLike[str],
        options: Mapping[str, Any] = {},
        states: Iterable[str | State] = (),
        formula: Any = None,
        struct: str | None = None,
        check: Callable[[Options], None] = lambda options: None,
        needs_step: bool | Callable[[Options], bool] = True,
        conventions: Mapping[str, Mapping[str, Any]] = {},
        aliases: Mapping[str, str] = {},
        reads_weights: bool = False,
        owns_weight_decay: bool = False,
        trial: bool = False,
    ) -> None:
        for what, value, kind, expected in (
            ("cuda", cuda, str | os.PathLike, "source text or a Path"),
            ("options", options, Mapping, "a dict of defaults"),
            ("states", states, list | tuple, "a list of names or States"),
            ("formula", formula, Callable | None, "a function or None"),
            ("check", check, Callable, "a function"),
        ):
            if not isinstance(value, kind):  # type: ignore[arg-type]
                raise TypeError(f"{what}: expected {expected}, found {type(value).__name__}")
        if isinstance(cuda, str) and "{" not in cuda:
            raise ValueError(f"cuda: expected a struct's source, or a pathlib.Path to it; found {cuda!r}")
        self.name, self.struct = _identifier("name", name), _identifier("struct", struct or name)
        self.lr, self.source, self.check_lr = non_negative("lr", lr), Source.of(cuda, name), non_negative
        #: Its name in configurations and checkpoints, which no later built-in rule can take.
        self.type = name if self.source.built_in else f"user.{name}"
        self.states = tuple(each if isinstance(each, State) else State(each) for each in states)
        self.shared = shared_beside([*options, *aliases, *(each.name for each in self.states)])
        self.switched_by = [name for name, each in self.shared.items() if each.turns_on or name in Switches._fields]
        self.all_options = self.shared | {
            _free("options", each): declared_option(each, default) for each, default in options.items()
        }
        self.attribute_names = ("lr", *self.all_options, "grad_scale", "skip_nonfinite")
        self.fixed = (*(name for name, each in self.shared.items() if each.fixed), "backend")  #: at construction
        self.later_shared = later_shared()
        #: The states that add up squares, and are real under complex_mode="modulus". Without any, it is refused.
        self.squares: tuple[str, ...] = ()
        self.all_states = (*self.states, AVERAGE)
        self.calling_for_state = {state.needed_by for state in self.states}  #: the options that do so unless they are 0
        self.formula, self.check, self.conventions, self.aliases = formula, check, dict(conventions), dict(aliases)
        self._check_states()
        self._check_names()
        self.columns = self._find_columns()
        numbers = [name for name, each in self.all_options.items() if isinstance(each.default, float | tuple)]
        #: What may be a schedule: every real number that is read at each step.
        self.schedulable = {"lr", "clip_norm", "clip_value", "bounds", "ema_decay", *numbers} - {
            x.start for x in self.states
        }
        #: Whether the formula is a NamedTuple with the struct's fields, which lets the host prepare for a GPU.
        self.prepares_on_host = hasattr(formula, "prepare")
        self.needs_step = needs_step if callable(needs_step) else lambda options: bool(needs_step)
        self.reads_weights, self.trial = flag("reads_weights", reads_weights), flag("trial", trial)
        self.sums = (TRIAL,) * self.trial  #: what a step adds up between its prepare and its apply pass
        self.owns_weight_decay = flag("owns_weight_decay", owns_weight_decay)

    def __repr__(self) -> str:
        return f"<rule {self.name}>"

    def shared_value(self, options: Options, name: str) -> Any:
        """A shared option's value, which is its default if this rule has the name for itself."""
        return getattr(options, name) if name in self.shared else SHARED[name].default

    def with_squares(self, *names: str) -> Rule:
        """For a built-in rule whose formulas also take complex numbers."""
        self.squares = names
        return self

    def signed(self, *names: str) -> Rule:
        """This rule, but its learning rate and these options may be negative."""
        rule = copy.copy(self)
        rule.check_lr = finite
        rule.all_options = {
            name: x._replace(check=finite) if name in names else x for name, x in self.all_options.items()
        }
        return rule

    def _find_columns(self) -> dict[str, int]:
        """The options whose numbers may be written over others, with their places among all options' numbers."""
        entangled = {*_ENTANGLED, *self.later_shared, *(state.start for state in self.states)}
        starts = accumulate((len(each.encode(each.default)) for each in self.all_options.values()), initial=0)
        return {name: start for name, start in zip(self.all_options, starts, strict=False) if name not in entangled}

    def _check_names(self) -> None:
        spellings = {squeezed(name): name for name in _TAKEN}
        for name in self.all_options:
            if (other := spellings.setdefault(squeezed(name), name)) != name:
                raise ValueError(
                    f"options: expected names that differ in more than case or _, found {other} and {name}"
                )
        for convention, defaults in self.conventions.items():
            SHARED["convention"].check("conventions", convention)
            for name in defaults.keys() - self.all_options.keys() - {"lr"}:
                raise ValueError(f"conventions[{convention!r}]: expected the name of an option, found {name!r}")
        for name in {*self.aliases.values()} - self.all_options.keys() - {"lr"}:
            raise ValueError(f"aliases: expected the name of an option, found {name!r}")

    def _check_states(self) -> None:
        names = [*self.all_options]
        if len(self.states) > _MOST_STATES:
            raise ValueError(f"states: expected at most {_MOST_STATES}, found {len(self.states)}")
        for k, state in enumerate(self.states):
            if _free("states", state.name) in names:
                raise ValueError(f"states: expected a name that no other state or option has, found {state.name!r}")
            if {state.name + SCALES, state.name.removesuffix(SCALES)} & {*names[len(self.all_options) :]}:
                raise ValueError(f"states: expected no name that is another with {SCALES}, found {state.name!r}")
            names.append(state.name)
            for option in (state.needed_by, state.start if isinstance(state.start, str) else None):
                if option is not None and option not in self.all_options:
                    raise ValueError(f"state {state.name}: expected the name of an option, found {option!r}")
            if not isinstance(state.start, str):
                within("a number or an option's name", lambda x: x == x)(f"start of {state.name}", state.start)
            if state.scalar != (k >= sum(not each.scalar for each in self.states)) or (
                state.scalar and state.needed_by
            ):
                raise ValueError(f"states: expected scalars last and without needed_by, found {state}")


def _identifier(what: str, name: Any) -> str:
    if not (isinstance(name, str) and name.isascii() and name.isidentifier()) or keyword.iskeyword(name):
        raise (ValueError if isinstance(name, str) else TypeError)(f"{what}: expected an identifier, found {name!r}")
    return name


def _free(what: str, name: Any) -> str:
    if _identifier(what, name) in _TAKEN:
        raise ValueError(f"{what}: expected a name that optim_gpu does not use itself, found {name!r}")
    return str(name)


def check_rule(rule: object) -> None:
    if not isinstance(rule, Rule):
        raise TypeError(f"rule: expected an og.Rule, found {type(rule).__name__}")
