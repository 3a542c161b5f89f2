"""`Rule`: what an update rule declares, and what follows from it. Built-in rules and users' are declared alike."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterable, Mapping
from itertools import accumulate
from typing import Any

from ..arrays.dtypes import Chunk
from ..options import OF_MATRICES, SHARED, Switches, declared_option
from ..options.checks import finite, flag, non_negative
from ..options.names import squeezed
from .checks import as_state, check_names, check_states, check_sums, check_transform, free, identifier
from .parts import AVERAGE, KERNELS, REMAINDER, SCALES, Options, Source, State, Sums, Tick, Transform

__all__ = [
    "AVERAGE",
    "KERNELS",
    "REMAINDER",
    "SCALES",
    "Chunk",
    "Options",
    "Rule",
    "State",
    "Sums",
    "Tick",
    "Transform",
    "check_rule",
]

#: Changing these takes more than writing a number: a check against the arrays, or the CPU's mode for subnormals.
_ENTANGLED = ("bounds", "eps")
#: A user's rule may have these names for itself. It then does without our options, which only `Switches` reads.
_YIELDING = ("complex_mode", "cautious_weight_decay", *OF_MATRICES)


class Rule:
    """An update rule. docs/rules.md shows how to write one. Its attributes are the engine's, and may change.

    Parameters
    ----------
    name
        An identifier. Unless `struct` says otherwise, it names the struct too.
    lr
        The default learning rate.
    cuda
        The struct's source, or a `pathlib.Path` to it. With None, the rule runs only in NumPy.
    options
        Each one's default: a flag, a number, None, or a tuple of numbers. A tuple of words lists an option's values,
        and the first is its default. A shared option may get another default. A number must be finite and not
        negative, unless its default is inf or negative, for which ``-0.0`` will do. A tuple keeps its length, and
        `betas` lie in [0, 1). If a later release adds a shared option with a name of yours, your rule keeps its own.
    states
        Up to 12 names or `State`s. List those per array after the others, and those per optimizer last.
    formula
        The same in NumPy: ``formula(options, tick, *scalars)`` returns ``step(grad, *arrays)``.
    check
        Takes the options, and raises ValueError if they do not go together.
    needs_step
        Whether the result depends on the step's number: a flag, or a function of the options. Where a step function's
        caller may omit ``step=`` and does, ``tick.step`` is 2.
    conventions
        For each framework that has the rule, its defaults where they are not these. "lr" may be among them.
    aliases
        Other names for options, which `create` and `from_config` take.
    reads_weights
        The formulas get the weight after the gradient.
    owns_weight_decay
        The formulas apply `weight_decay`, and nothing else does. `decoupled_weight_decay` is refused, unless `options`
        has it and the formulas test it.
    trial
        Each step is first tried without writing, and ``adapt(weights_norm, step_norm)`` gets each array's norms.
        It may change the struct's fields. `Rows` are refused.
    sums
        Other sums that the rule needs before it can step.
    sets_weights
        The formulas return the new weight, and not the step to subtract. An array as `lr_mult` is refused.
    follows_weights
        ``follow(weight, *states)`` gets each new weight, after the bounds. Under `Rows` and `Masked` it also runs for
        the elements that were not stepped.
    stops_at_bounds
        A gradient that pushes a weight against a bound that it has reached counts as 0.
    row_axis
        For row and column state. With 0, a row is all that lies under one index of the first axis. With -2, a
        parameter is a stack of matrices in its last two axes.
    transform
        A function of whole matrices that the steps pass through. The rule then has `flatten` and `split`, and its
        row state follows the function's result.
    special
        For some options, a value for which the struct is compiled apart, such as FTRL's ``{"lr_power": -0.5}``. The
        struct takes a `bool` template argument for each, which says that the option has that value.
    narrowest
        Takes the options, and gives for some states the narrowest format that `state_dtype` may store them in.
    average
        What `averaged` shows without `ema_decay`: ``average(options, weights, state)``. Without `follows_weights`,
        `Rows` and `Masked` are refused.
    """

    def __init__(
        self,
        name: str,
        *,
        lr: float,
        cuda: str | os.PathLike[str] | None,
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
        sums: Sums | None = None,
        sets_weights: bool = False,
        follows_weights: bool = False,
        stops_at_bounds: bool = False,
        row_axis: int = 0,
        transform: Transform | None = None,
        special: Mapping[str, Any] = {},
        narrowest: Callable[[Options], Mapping[str, str]] | None = None,
        average: Callable[[Options, Any, Mapping[str, Any]], Any] | None = None,
    ) -> None:
        for what, value, kind, expected in (
            ("cuda", cuda, str | os.PathLike | None, "source text, a Path or None"),
            ("options", options, Mapping, "a dict of defaults"),
            ("states", states, list | tuple, "a list of names or States"),
            ("formula", formula, Callable | None, "a function or None"),
            ("check", check, Callable, "a function"),
            ("sums", sums, Sums | None, "an og.Sums or None"),
            ("transform", transform, Transform | None, "an og.Transform or None"),
            ("special", special, Mapping, "a dict of values"),
            ("narrowest", narrowest, Callable | None, "a function or None"),
            ("average", average, Callable | None, "a function or None"),
        ):
            if not isinstance(value, kind):  # type: ignore[arg-type]
                raise TypeError(f"{what}: expected {expected}, found {type(value).__name__}")
        if isinstance(cuda, str) and "{" not in cuda:
            raise ValueError(f"cuda: expected a struct's source, or a pathlib.Path to it; found {cuda!r}")
        if cuda is None and formula is None:
            raise TypeError("cuda: expected source text or a Path, since there is no formula; found None")
        if row_axis not in (0, -2):
            raise ValueError(f"row_axis: expected 0 or -2, found {row_axis!r}")
        self.name, self.struct = identifier("name", name), identifier("struct", struct or name)
        self.lr, self.source, self.check_lr = non_negative("lr", lr), Source.of(cuda, name), non_negative
        #: Its name in configurations and checkpoints, which no later built-in rule can take.
        self.type = name if self.source.built_in else f"user.{name}"
        self.formula, self.check, self.conventions, self.aliases = formula, check, dict(conventions), dict(aliases)
        #: Whether the formula is a NamedTuple with the struct's fields, which lets the host prepare for a GPU.
        self.prepares_on_host = hasattr(formula, "prepare")
        self.needs_step = needs_step if callable(needs_step) else lambda options: bool(needs_step)
        self.reads_weights, self.trial = flag("reads_weights", reads_weights), flag("trial", trial)
        self.sets_weights = flag("sets_weights", sets_weights)
        self.follows_weights = flag("follows_weights", follows_weights)
        self.stops_at_bounds = flag("stops_at_bounds", stops_at_bounds)
        self.owns_weight_decay = flag("owns_weight_decay", owns_weight_decay)
        #: Whether a rule that owns its decay also reads `decoupled_weight_decay`. It says so by that default.
        self.reads_decoupled = options.get("decoupled_weight_decay") is True
        self.row_axis = 0 if transform else row_axis  # `flatten` has made single matrices by then.
        self.transform, self.special, self.average = transform, dict(special), average
        self.narrowest = narrowest
        self.proximal = False  #: see `with_proximal_step`
        self.per_parameter: tuple[str, ...] = ("lr_mult", "bounds")  #: the options that may be arrays, or dicts by key

        declared = tuple(map(as_state, states))
        self._take_options(options, declared)
        check_states(declared, self.all_options)
        self._take_states(declared)
        self._take_sums(sums, declared)
        #: Whether it has complex_mode="modulus". A built-in rule must also turn with the phase, and says if it does.
        self.has_modulus = not (self.source.built_in or self.sums or stops_at_bounds or follows_weights)
        self.methods = self._methods()  #: those that the formulas need, beside their step
        named = [*transform.options, *filter(None, [transform.dtype])] if transform else []
        aliased = {*aliases.values()} - {"lr"}
        check_names(self.all_options, conventions, aliases=aliased, special=special, transform=named)
        if transform:
            clashing = {"sets_weights": sets_weights, "follows_weights": follows_weights, "trial": trial}
            clashing["stops_at_bounds"] = stops_at_bounds
            check_transform(transform, self.all_options, declared, clashing)
            check_sums(sums, [each for each in declared if not each.is_factored])

    def _take_options(self, own: Mapping[str, Any], states: tuple[State, ...]) -> None:
        self.shared = {name: each for name, each in SHARED.items() if each.scope != "outside"}
        if self.transform:
            self.shared |= OF_MATRICES
        taken = {*map(squeezed, [*own, *self.aliases, *(each.name for each in states)])}
        for name in _YIELDING:
            if squeezed(name) in taken:
                self.shared.pop(name, None)
        self.switched_by = [name for name, each in self.shared.items() if each.turns_on or name in Switches._fields]
        declared = {free("options", name): declared_option(name, x, self.shared.get(name)) for name, x in own.items()}
        self.all_options = self.shared | declared
        self.attribute_names = ("lr", *self.all_options, "grad_scale", "skip_nonfinite")
        #: The options that can be set only in the constructor.
        self.fixed = (*(name for name, each in self.shared.items() if each.fixed), "backend")
        starts = {state.start for state in states}
        #: The options that cannot change once a step has written some state, with that state's name.
        self.held_by = {name: each.shapes_state for name, each in self.all_options.items() if each.shapes_state}
        numbers = [name for name, x in self.all_options.items() if not (x.words or isinstance(x.default, int))]
        #: What may be a schedule: every real number that is read at each step.
        self.schedulable = {"lr", *numbers} - starts - (self.shared.keys() & OF_MATRICES)
        widths = {name: len(each.encode(each.default)) for name, each in self.all_options.items()}
        entangled = {*_ENTANGLED, *starts, *self.special, *(name for name, width in widths.items() if not width)}
        places = accumulate(widths.values(), initial=0)
        #: The options that can be changed by writing their numbers, each with its place among all options' numbers.
        self.columns = {name: at for name, at in zip(self.all_options, places, strict=False) if name not in entangled}

    def _take_states(self, declared: tuple[State, ...]) -> None:
        self.states = tuple(each for each in declared if each.per != "optimizer")  #: each parameter's
        self.global_states = declared[len(self.states) :]  #: the whole optimizer's
        self.all_states = (*self.states, AVERAGE)
        self.factored = tuple(each for each in declared if each.is_factored)  #: the row and column states
        #: The states that start as the weights. They keep full precision, whatever `state_dtype` is.
        self.copies = frozenset(each.name for each in self.all_states if each.start == "param")
        self.compactable = [x.name for x in self.states if x.per == "element" and x.name not in self.copies]
        #: The states that add up squares, and are real under complex_mode="modulus".
        self.squares: tuple[str, ...] = ()
        #: The options that need state unless they are 0.
        self.calling_for_state = {state.needed_by for state in self.states}
        self.takes_matrices = bool(self.factored or self.transform)

    def _take_sums(self, sums: Sums | None, states: tuple[State, ...]) -> None:
        if self.trial and (sums or self.factored):
            raise ValueError("trial: expected False beside sums, or beside row or column state")
        arrays = [each.name for each in self.states if not each.scalar]
        #: What a step adds up between its prepare and its apply pass.
        self.sums = Sums(2, ("param", *arrays), norms=True) if self.trial else sums
        check_sums(self.sums, states)
        across_rows = any(each.per == "column" or each.with_mean or self.row_axis for each in self.factored)
        # An average has to advance in the rows without a gradient too, which only a plain `follow` can do.
        averages_as_it_steps = bool(self.factored) if self.follows_weights else bool(self.average)
        #: Whether each row's step depends on no other row, so that `Rows` and `Masked` have a meaning.
        self.steps_rows_apart = not (self.sums or self.transform or across_rows or averages_as_it_steps)
        self.needs_weights = bool(
            self.reads_weights or self.sets_weights or self.follows_weights or self.sums or self.takes_matrices
        )

    def _methods(self) -> list[str]:
        needed: dict[str, object] = {"margin_term": self.factored}
        needed |= {f"update_{each.per}": True for each in self.factored}
        needed |= {"terms": self.sums and not self.trial, "adapt": self.sums}
        needed |= {"finish": self.transform, "follow": self.follows_weights}
        needed |= dict.fromkeys(("result_terms", "adapt_result"), self.transform and self.transform.sums)
        return [name for name, is_needed in needed.items() if is_needed]

    def __repr__(self) -> str:
        return f"<rule {self.name}>"

    def is_free(self, name: str, options: Options) -> bool:
        """Whether an option in `held_by` may change under these options."""
        flag = name in self.all_options and self.all_options[name].free_under
        return bool(flag and getattr(options, flag))

    def with_squares(self, *names: str) -> Rule:
        """Name the states that sum squares, if any, which lets a built-in rule take complex_mode="modulus"."""
        self.squares, self.has_modulus = names, True
        return self

    def with_proximal_step(self) -> Rule:
        """Declare that a built-in rule applies the bounds and its option `l1` itself, and adds up its sums as it steps.

        After the weight, its formulas get those as a penalty, and a tally to fill: one sum, and then maxima. `adapt`
        gets the tally of all arrays after the step, so it acts on the next one.
        """
        self.proximal, self.has_modulus, self.methods = True, True, ["adapt"]
        self.per_parameter += ("l1",)
        return self

    @property
    def takes_complex(self) -> bool:
        """Whether the formulas get whole complex numbers under "modulus". Otherwise they get each part in turn."""
        return bool(self.squares) or self.proximal

    @property
    def tallied(self) -> int:
        """How many numbers its tally has."""
        return self.sums.number if self.sums and self.proximal else 0

    def with_rate_as_start_of(self, state: str) -> Rule:
        """Declare that a built-in rule's learning rate only gives this state its first value."""
        self.held_by |= {"lr": state, "lr_mult": state}
        self.schedulable -= {"lr", "lr_mult"}
        return self

    def signed(self, *names: str) -> Rule:
        """Return a copy of this rule whose learning rate and named options may be negative."""
        rule = copy.copy(self)
        rule.check_lr = finite
        rule.all_options = {
            name: x._replace(check=finite) if name in names else x for name, x in self.all_options.items()
        }
        return rule


def check_rule(rule: object) -> None:
    if not isinstance(rule, Rule):
        raise TypeError(f"rule: expected an og.Rule, found {type(rule).__name__}")
