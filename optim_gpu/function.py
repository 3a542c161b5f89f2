"""The stateless step behind every `*_step` function.

A call on one small array costs little but its checks. So what follows from its arguments' kinds, and
then from their layouts, is cached, and only addresses and numbers are looked at each time.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import lru_cache, partial, wraps
from typing import Any, TypeAlias, TypeVar, cast

from . import backends
from .arrays.descriptors import HOST, Array, Descriptors, Label, Layout, describe, is_array
from .backends.base import Backend, Bookkeeping, Call
from .engine.arguments import Arguments, Arrays, arguments_of, check_formats, check_weightless, flatten, without
from .options.checks import Rate, check_rate, check_scale, check_step
from .options.table import DEFAULT, SHARED, SharedOptions
from .plan import sparse
from .plan.checks import check_array, check_bounds, check_match, check_scalar
from .plan.operands import GRAD, PARAM, UPDATE, operands_of
from .plan.overlap import Interval, check_disjoint, reaches
from .plan.planner import RowsLayout, lead_of, make_plan
from .plan.settings import LATER_STEP, StepValues, settle
from .plan.values import Values
from .rule import Rule, check_rule

F = TypeVar("F", bound=Callable[..., None])
#: A step's number, from 1: an integer, or a one-element array on the parameters' device.
Step: TypeAlias = int | Array | None


#: What follows from a call's layouts: the backend, the step itself, each array's reach, whether it is written, and
#: whether anything needs noise.
_Checked: TypeAlias = tuple[Backend, Call, list[Interval], list[bool], bool]


def steps_by(rule: Rule) -> Callable[[F], F]:
    """Gives a step function its body. Only the arguments that a call passes reach it, so a convention sets the rest."""
    names = ("param", "grad", *(state.name for state in rule.states))

    def decorate(declared: F) -> F:
        required = declared.__code__.co_argcount - len(declared.__defaults__ or ())

        @wraps(declared)
        def function(
            *arrays: Arrays, step: Step = None, lr: Rate = DEFAULT, update_out: Arrays = None, **options: Any
        ) -> None:
            if len(arrays) < required or len(arrays) > len(names) or not options.keys().isdisjoint(names):
                declared(*arrays, **options)  # It does nothing, but Python refuses arguments that do not fit it.
                if len(arrays) > len(names) or not options.keys().isdisjoint(names[: len(arrays)]):
                    raise TypeError(f"{function.__name__}: expected the state {[*names[2:]]} once, found more")
            for name in names[len(arrays) :]:
                arrays += (options.pop(name, None),)
            _take_step(rule, (arrays[1], arrays[0], update_out, *arrays[2:]), step, lr, options)

        return cast(F, function)

    return decorate


def step_function(rule: Rule) -> Callable[..., None]:
    """Make a rule's stateless step, with the arguments of the built-in ones: ``(param, grad, *state, **options)``."""
    check_rule(rule)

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


def _take_step(rule: Rule, operands: Sequence[Arrays], step: Step, lr: Rate, options: dict[str, Any]) -> None:
    """Check everything, then step. `operands` is the gradient, the weights, `update_out` and each state."""
    backend, scale = options.pop("backend", None), options.pop("grad_scale", None)
    flat: Sequence[Array] = (*operands, options.pop("ema", None))
    if backend is not None:
        SHARED["backend"].check("backend", backend)
    if "skip_nonfinite" in options:
        raise TypeError(
            "skip_nonfinite: expected it in a class, which can hold back its counts; found it in a function"
        )
    options.setdefault("rounding", "nearest")
    settings = settle(rule, options)
    if step is None and settings.needs_step:
        raise TypeError(f"step: expected the step's number, from 1, since {rule.name} depends on it; found None")
    arguments = arguments_of(rule, settings.switches, scale is not None, backend, *map(type, flat))
    if arguments.unused:
        flat = without(flat, arguments.unused)
    if flat[PARAM] is None:
        check_weightless(settings.options)

    count, check = 1, _check_arrays
    if arguments.listed:
        count, check, flat = len(flat[GRAD]), _check_lists, flatten(flat, arguments.names)
    label, zero_grad = arguments.label(count), arguments.switches.zero_grad
    arrays = describe(flat, label, partial(operator.le, 0 if zero_grad else count), (), count)
    if arrays.selections:
        _check_rows(rule, arrays, count, zero_grad, label)
    checked = check(arguments, tuple(arrays.layouts), *arrays.selections)
    if checked is None:  # There is no array, which would tell on which device a number should be.
        return _check_numbers(lr, scale, step)
    chosen, call, spans, written, noisy = checked
    if step is None and noisy:
        raise TypeError("step: expected the step's number, from 1, since stochastic rounding depends on it; found None")
    values = StepValues(
        settings,
        check_rate(settings.default_lr if lr is DEFAULT else lr, chosen.device),
        1.0 if scale is None else check_scale(scale, chosen.device),
        LATER_STEP if step is None else check_step(step, chosen.device),
    )
    if settings.options.bounds:
        check_bounds(settings.options.bounds, arrays.layouts[count : 2 * count], label, first=count)
    if operands[UPDATE] is not None and not zero_grad:
        spans = _without_overwritten_grads(spans, arrays, count)
    check_disjoint(arrays, spans, written, label)
    call(arrays, values)


def _check_numbers(lr: Any, scale: Any, step: Any) -> None:
    checks: list[tuple[Callable[[Any, int], Any], Any, Any]]
    checks = [(check_rate, lr, DEFAULT), (check_scale, scale, None), (check_step, step, None)]
    for check, value, absent in checks:
        if value is not absent and not is_array(value):
            check(value, HOST)


def _check_rows(rule: Rule, arrays: Descriptors, count: int, zero_grad: bool, label: Label) -> None:
    for at in arrays.selections:
        if arrays.layouts[UPDATE * count + at]:
            raise ValueError(f"{label(at)}: expected a dense gradient with update_out, found Rows")
    sparse.check_rows(rule, arrays, arrays.layouts[count:], [zero_grad] * count, label)


def _check(arguments: Arguments, layouts: tuple[Layout | None, ...], *rows: int) -> _Checked | None:
    """`rows` holds the positions of sparse gradients, whose shapes were checked already."""
    count = len(layouts) // len(arguments.names)
    label, device = arguments.label(count), next((each[3] for each in (*layouts[count:], *layouts) if each), None)
    if device is None:
        return None
    written = [arguments.switches.zero_grad] * count + [True] * (len(layouts) - count)
    for at, layout in enumerate(layouts):
        if layout:
            check_array(layout, device, written[at], label, at)
    table = operands_of(arguments.rule)
    for at, layout in enumerate(layouts):
        if layout and at // count in table.scalars:
            check_scalar(layout, label, at)
        elif layout and layouts[at % count] and at not in rows:
            lead = lead_of(table.elementwise(layouts[at % count :: count]))
            check_match(layout, lead, label, at)
    for at in range(count):
        if layouts[at]:
            check_formats(arguments, layouts[at::count], label, range(at, len(layouts), count))
    backend, switches = backends.choose(arguments.backend, device, arguments.rule), [arguments.switches]

    def step_rows(arrays: Descriptors, values: StepValues) -> None:
        """Their sums decide the plan, so it is made for each call."""
        original, targets = arrays.split(count)
        with backend.active():
            grads = sparse.distinct(original, targets.layouts, backend.coalesce, label)
            plan = make_plan(arguments.rule, sparse.planned_layouts(grads), targets.layouts, switches)
            backend.load(plan, targets, Bookkeeping()).run(grads, Values.of(values))
            sparse.zero_originals(original, written)

    grads = [RowsLayout(each) if each and at in rows else each for at, each in enumerate(layouts[:count])]
    plan = make_plan(arguments.rule, grads, layouts[count:], switches)
    noisy = any(variant.noisy for variant in plan.batches)
    return backend, step_rows if rows else backend.stateless(plan), reaches(layouts), written, noisy


# A loop over a model's arrays needs many small entries, and a call on lists a few large ones.
_check_arrays = lru_cache(maxsize=4096)(_check)
_check_lists = lru_cache(maxsize=16)(_check)


def _without_overwritten_grads(spans: list[Interval], arrays: Descriptors, count: int) -> list[Interval]:
    """A gradient that is its own `update_out` is checked as that, and only once."""
    layouts, addresses = arrays.layouts, arrays.addresses
    out = UPDATE * count
    return [
        (low, high, at)
        for low, high, at in spans
        if at >= count or addresses[at] != addresses[out + at] or layouts[at] != layouts[out + at]
    ]


class FunctionOptions(SharedOptions, total=False):
    """The keyword arguments that every step function takes."""

    grad_scale: float | Array | None
    weight_decay: float
    lr_mult: float
    ema: Array | Sequence[Array] | None
