"""Makes a rule's `*_step` function, which takes its state as arguments."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any, Literal

from .arrays.tracking import glance
from .engine.arguments import Arrays
from .engine.calls import Shortcut, StepNumber, check_and_step, check_can_start
from .options import DEFAULT, SHARED
from .options.checks import Rate
from .rule import Rule, check_rule
from .rule.signatures import REQUIRED, options_of, sign, signature_of

#: By the arrays' layouts, and the kinds and names of the other arguments.
_shortcuts: dict[tuple[Any, ...], Shortcut] = {}


def step_function(rule: Rule, notes: str = "") -> Callable[..., None]:
    """Make a rule's stateless step, with the arguments of the built-in ones: ``(param, grad, *state, **options)``.

    `notes` is added to its docstring. It may end with lines of doctest, for which `np` and `og` are imported.
    The function belongs to the module of the rule's formula, where `pickle` looks for it.
    """
    check_rule(rule)
    if rule.global_states:
        raise ValueError(f"rule: expected one whose state is each parameter's own, but {rule.name} needs its class")
    name, names = f"{rule.name.lower()}_step", ("param", "grad", *(state.name for state in rule.states))
    keywords, padding = frozenset(names), [(None,) * (len(names) - given) for given in range(len(names) + 1)]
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
            arrays += padding[len(arrays)]
        else:
            if len(arrays) > len(names):
                raise TypeError(f"{name}() takes the arrays {', '.join(names)}, but {len(arrays)} were given")
            for each in options.keys() & names[: len(arrays)]:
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
        addresses, layouts = glance(operands)
        key = layouts, rule, backend, grad_scale is None, update_out is arrays[1], *options
        if (shortcut := _shortcuts.get(key)) and shortcut(operands, addresses, options, step, lr, grad_scale):
            return
        shortcut = check_and_step(rule, operands, options, step, lr, grad_scale, backend)
        if shortcut and layouts:
            if len(_shortcuts) >= 4096:
                _shortcuts.clear()
            _shortcuts[key] = shortcut

    sign(function, getattr(rule.formula, "__module__", __name__), name, _signature(rule, names, required))
    summary = f"Take one step of `{rule.name}` in place, on arrays or on equally long lists of them."
    example = "Examples\n--------\n>>> import numpy as np, optim_gpu as og\n>>>"
    function.__doc__ = f"{summary}\n\n{inspect.cleandoc(notes).replace('>>>', example, 1)}".rstrip()
    return function


def _signature(rule: Rule, names: Sequence[str], required: int) -> inspect.Signature:
    """Build the signature that `help` shows. The first `required` of the arrays' `names` have no default."""
    optional = Arrays | None, None
    arrays = dict.fromkeys(names[:required], (Arrays, REQUIRED)) | dict.fromkeys(names[required:], optional)
    if not rule.needs_weights:
        arrays["param"] = Arrays | None, REQUIRED
    options = {name: each for name, each in options_of(rule).items() if name != "skip_nonfinite"}
    options["rounding"] = Literal["stochastic", "nearest"], "stochastic"  # A function has nowhere to keep a remainder.
    outputs = dict.fromkeys(["ema"] if rule.transform else ["ema", "update_out"], optional)
    return signature_of(arrays | {"step": (StepNumber, None)} | options | outputs, len(names))
