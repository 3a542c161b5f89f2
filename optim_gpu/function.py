"""The stateless step behind every `*_step` function.

A call on one small array costs little but its checks. So one that has passed them leaves a shortcut, on which a later
call with the same layouts has only its addresses and numbers checked.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import wraps
from math import inf
from operator import is_
from typing import Any, TypeAlias, TypeVar, cast

from .arrays.descriptors import Addresses, Array
from .arrays.tracking import glance
from .engine.arguments import Arrays, check_weightless
from .engine.calls import Repeatable, check_and_step, settled, step_values
from .engine.calls import Step as Step
from .engine.starting import check_can_start, is_first
from .options.checks import MAX_COUNT, Rate, is_immutable
from .options.table import DEFAULT, SHARED, SharedOptions
from .plan.operands import PARAM
from .plan.settings import Settings, varied
from .rule import Rule, check_rule

F = TypeVar("F", bound=Callable[..., None])
#: Repeats a call on single arrays with other addresses and values, or returns False if that takes a full check.
_Shortcut: TypeAlias = Callable[[Sequence[Array], Addresses, dict[str, Any], Any, Any, Any], bool]
#: By the arrays' marks, and the kinds and names of the other arguments.
_shortcuts: dict[tuple[Any, ...], _Shortcut] = {}


def steps_by(rule: Rule) -> Callable[[F], F]:
    """Gives a step function its body. Only the arguments that a call passes reach it, so a convention sets the rest."""
    names = ("param", "grad", *(state.name for state in rule.states))
    keywords, gaps = frozenset(names), [(None,) * (len(names) - given) for given in range(len(names) + 1)]
    start_options = [state.start for state in rule.states if state.start in rule.all_options]

    def decorate(declared: F) -> F:
        required = declared.__code__.co_argcount - len(declared.__defaults__ or ())

        @wraps(declared)
        def function(
            *arrays: Arrays,
            step: Step = None,
            lr: Rate = DEFAULT,
            update_out: Arrays = None,
            ema: Arrays = None,
            grad_scale: Any = None,
            backend: str | None = None,
            **options: Any,
        ) -> None:
            if required <= len(arrays) <= len(names) and keywords.isdisjoint(options):
                arrays += gaps[len(arrays)]
            else:
                declared(*arrays, **options)  # It does nothing, but Python refuses arguments that do not fit it.
                if len(arrays) > len(names) or not options.keys().isdisjoint(names[: len(arrays)]):
                    raise TypeError(f"{function.__name__}: expected the state {[*names[2:]]} once, found more")
                arrays += tuple([options.pop(name, None) for name in names[len(arrays) :]])
            operands = (arrays[1], arrays[0], update_out, *arrays[2:], ema)
            if backend is not None:
                SHARED["backend"].check("backend", backend)
            for name in start_options:
                check_can_start(name, options.get(name), step)
            addresses, marks = glance(operands)
            kinds = marks, rule, backend, grad_scale is None, update_out is arrays[1], *options
            if (shortcut := _shortcuts.get(kinds)) and shortcut(operands, addresses, options, step, lr, grad_scale):
                return
            settings, spread = settled(rule, options)
            checked = check_and_step(settings, operands, step, lr, grad_scale, backend, spread)
            if checked and marks:
                if len(_shortcuts) >= 4096:
                    _shortcuts.clear()
                _shortcuts[kinds] = _shortcut(checked, options, settings)

        return cast(F, function)

    return decorate


def step_function(rule: Rule) -> Callable[..., None]:
    """Make a rule's stateless step, with the arguments of the built-in ones: ``(param, grad, *state, **options)``."""
    check_rule(rule)
    if rule.global_states:
        raise ValueError(f"rule: expected one whose state is each parameter's own, but {rule.name} needs its class")

    def declared(
        param: Arrays | None,
        grad: Arrays,
        *state: Arrays,
        step: Step = None,
        lr: Rate = rule.lr,
        update_out: Arrays | None = None,
        **options: Any,
    ) -> None: ...

    names = ", ".join(state.name for state in rule.states)
    declared.__name__ = declared.__qualname__ = f"{rule.name.lower()}_step"
    declared.__doc__ = f"Take one step of {rule.name} in place. The state is {names or 'empty'}."
    return steps_by(rule)(declared)


def _shortcut(checked: Repeatable, options: dict[str, Any], settings: Settings) -> _Shortcut:
    call, are_apart, device, noisy = checked
    given = {name: value if is_immutable(value) else object() for name, value in options.items()}
    earlier = tuple(given.values())
    may_start = settings.options.ema_decay is not None or any(state.start for state in settings.rule.states)

    def take(
        operands: Sequence[Array], addresses: Addresses, options: dict[str, Any], step: Any, lr: Any, scale: Any
    ) -> bool:
        now: Settings | None = settings
        if earlier and not all(map(is_, options.values(), earlier)):
            now = varied(settings, given, options) or _settled_alike(options, settings)
            if now and operands[PARAM] is None:
                check_weightless(now)
        if now is None or not are_apart(addresses) or (may_start and is_first(step)):
            return False
        if type(lr) is float and type(step) is int and scale is None and 0 <= lr < inf and 0 < step <= MAX_COUNT:
            call(operands, addresses, (now, lr, 1.0, step))
        else:
            call(operands, addresses, step_values(now, lr, scale, step, device, noisy))
        return True

    return take


def _settled_alike(options: dict[str, Any], earlier: Settings) -> Settings | None:
    """The settings, if they ask the same of the arrays as the earlier ones."""
    settings, spread = settled(earlier.rule, options)
    alike = settings.switches == earlier.switches and settings.options.bounds == earlier.options.bounds
    return settings if alike and not spread else None


class FunctionOptions(SharedOptions, total=False):
    """The keyword arguments that every step function takes."""

    grad_scale: float | Array | None
    weight_decay: float
    lr_mult: float | Array
    ema: Array | Sequence[Array] | None
