"""The stateless step behind every `*_step` function.

A call on one small array costs little but its checks. So one that has passed them leaves a shortcut, on which a later
call with the same layouts has only its addresses and numbers checked.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from itertools import takewhile
from math import inf
from operator import is_
from typing import Any, Literal, TypeAlias

from .arrays.descriptors import Addresses, Array
from .arrays.tracking import glance
from .engine.arguments import Arrays, check_weightless
from .engine.calls import Repeatable, StepNumber, check_and_step, check_can_start, is_first, settled, step_values
from .options import DEFAULT, SHARED
from .options.checks import MAX_COUNT, Rate, is_immutable
from .plan.operands import PARAM
from .plan.settings import Settings, varied
from .rule import Rule, check_rule
from .rule.signatures import REQUIRED, options_of, sign, signature_of

#: Repeats a call on single arrays with other addresses and values, or returns False if that takes a full check.
_Shortcut: TypeAlias = Callable[[Sequence[Array], Addresses, dict[str, Any], Any, Any, Any], bool]
#: By the arrays' marks, and the kinds and names of the other arguments.
_shortcuts: dict[tuple[Any, ...], _Shortcut] = {}


def step_function(rule: Rule, notes: str = "") -> Callable[..., None]:
    """Make a rule's stateless step, with the arguments of the built-in ones: ``(param, grad, *state, **options)``.

    `notes` is added to its docstring. It may end with lines of doctest, for which `np` and `og` are imported.
    The function belongs to the module of the rule's formula, where `pickle` looks for it.
    """
    check_rule(rule)
    if rule.global_states:
        raise ValueError(f"rule: expected one whose state is each parameter's own, but {rule.name} needs its class")
    name, names = f"{rule.name.lower()}_step", ("param", "grad", *(state.name for state in rule.states))
    keywords, gaps = frozenset(names), [(None,) * (len(names) - given) for given in range(len(names) + 1)]
    required = 2 + len([*takewhile(lambda state: not (state.needed_by or state.kept_for), rule.states)])
    start_options = [state.start for state in rule.states if state.start in rule.all_options]

    def function(
        *arrays: Arrays,
        step: StepNumber = None,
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
            if len(arrays) > len(names):
                raise TypeError(f"{name}() takes the arrays {', '.join(names)}, but {len(arrays)} were given")
            for each in names[: len(arrays)]:
                if each in options:
                    raise TypeError(f"{name}() got multiple values for argument {each!r}")
            for each in names[len(arrays) : required]:
                if each not in options:
                    raise TypeError(f"{name}() is missing the required argument {each!r}")
            arrays += tuple([options.pop(each, None) for each in names[len(arrays) :]])
        operands = (arrays[1], arrays[0], update_out, *arrays[2:], ema)
        if backend is not None:
            SHARED["backend"].check("backend", backend)
        for each in start_options:
            check_can_start(each, options.get(each), step)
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

    sign(function, getattr(rule.formula, "__module__", __name__), name, _signature(rule, names, required))
    summary = f"Take one step of `{rule.name}` in place, on arrays or on equally long lists of them."
    example = "Examples\n--------\n>>> import numpy as np, optim_gpu as og\n>>>"
    function.__doc__ = f"{summary}\n\n{inspect.cleandoc(notes).replace('>>>', example, 1)}".rstrip()
    return function


def _signature(rule: Rule, names: Sequence[str], required: int) -> inspect.Signature:
    optional = Arrays | None, None
    arrays = dict.fromkeys(names[:required], (Arrays, REQUIRED)) | dict.fromkeys(names[required:], optional)
    if not rule.needs_weights:
        arrays["param"] = Arrays | None, REQUIRED
    options = {name: each for name, each in options_of(rule).items() if name != "skip_nonfinite"}
    options["rounding"] = Literal["stochastic", "nearest"], "stochastic"  # A function has nowhere to keep a remainder.
    outputs = dict.fromkeys(["ema"] if rule.transform else ["ema", "update_out"], optional)
    return signature_of(arrays | {"step": (StepNumber, None)} | options | outputs, len(names))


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
