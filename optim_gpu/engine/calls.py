"""Checks everything about a step function's call, and takes its step. What follows from layouts is cached."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .. import backends
from ..arrays.descriptors import HOST, Addresses, Array, Descriptors, Label, Layout, describe, is_array, real_type
from ..arrays.tracking import differing
from ..backends.base import Backend, Bookkeeping, Call, in_every_part
from ..options import DEFAULT
from ..options.checks import Rate, check_rate, check_scale, check_step
from ..plan import lead_of, make_plan, sparse
from ..plan.checks import (
    Interval,
    apartness,
    check_array,
    check_bounds,
    check_disjoint,
    check_match,
    check_rates_by_element,
    check_scalar,
    reaches,
)
from ..plan.operands import GRAD, KEPT, PARAM, UPDATE, operands_of, with_options
from ..plan.settings import LATER_STEP, Settings, StepValues, Values, settle
from ..rule import Rule
from ..signals import Uninterrupted
from .arguments import (
    Arguments,
    Arrays,
    arguments_of,
    check_factored,
    check_factored_aligned,
    check_formats,
    check_weightless,
    flatten,
    without,
)
from .per_parameter import LABELS, ByKey, PerParameter, varying

#: A step's number, from 1: an integer, or a one-element array on the parameters' device.
StepNumber: TypeAlias = int | Array | None


class Repeatable(NamedTuple):
    """A call on single arrays that has passed every check: all that a later one with their layouts needs."""

    call: Call
    are_apart: Callable[[Addresses], bool]
    device: int
    noisy: bool


class _Checked(NamedTuple):
    """What follows from a call's layouts."""

    backend: Backend
    call: Call | None  #: None for `Rows` and `Masked`, which are planned at each call
    spans: list[Interval]
    written: list[bool]
    noisy: list[int]  #: the parameters that are rounded stochastically


def settled(rule: Rule, options: dict[str, Any]) -> tuple[Settings, list[PerParameter]]:
    """Check a call's options. Also return those that have arrays. A function has no keys, so a dict is refused."""
    if "skip_nonfinite" in options:
        raise TypeError(
            "skip_nonfinite: expected it in a class, which can hold back its counts; found it in a function"
        )
    spread = [each for each in varying(options) if not each.dicts]
    return settle(rule, {"rounding": "stochastic"} | options | {each.name: each.common for each in spread}), spread


def step_values(settings: Settings, lr: Rate, scale: Any, step: StepNumber, device: int, noisy: bool) -> StepValues:
    if step is None and (settings.needs_step or noisy):
        raise _lacking_step(settings)
    return (
        settings,
        settings.default_lr if lr is DEFAULT else check_rate(lr, device),
        1.0 if scale is None else check_scale(scale, device),
        LATER_STEP if step is None else check_step(step, device),
    )


def _lacking_step(settings: Settings) -> TypeError:
    what, advice = settings.rule.name, ""
    if not settings.needs_step:
        what = "stochastic rounding"
        advice = ". 16-bit weights can do without, with rounding='nearest', but then lose small updates"
    return TypeError(f"step: expected the step's number, from 1, since {what} depends on it; found None{advice}")


def check_and_step(
    settings: Settings,
    operands: tuple[Arrays, ...],
    step: StepNumber,
    lr: Rate,
    scale: Any,
    backend: str | None,
    spread: Sequence[PerParameter],
) -> Repeatable | None:
    """`operands` is the gradient, the weights, `update_out`, each state and the average."""
    if step is None and settings.needs_step:
        raise _lacking_step(settings)
    arguments = arguments_of(settings.rule, settings.switches, scale is not None, backend, *map(type, operands))
    flat: Sequence[Array] = without(operands, arguments.unused)
    if flat[PARAM] is None:
        check_weightless(settings, [each.name for each in spread])
    count = len(flat[GRAD]) if arguments.listed else 1
    label, zero_grad = arguments.label(count), arguments.switches.zero_grad
    flat = flatten(flat, arguments) if arguments.listed else flat
    arrays = describe(flat, label, partial(operator.le, 0 if zero_grad else count), (), count)
    if arrays.selections:
        _check_rows(settings.rule, arrays, count, zero_grad, label)
    if arguments.listed and not arrays.selections:
        checked = _checks_of_lists(arguments, tuple(arrays.layouts[count:])).of(arrays.layouts[:count])
    else:
        checked = (_check if arguments.listed else _check_arrays)(arguments, tuple(arrays.layouts), *arrays.selections)
    if checked is None:  # There is no array, which would tell on which device a number should be.
        _check_numbers(lr, scale, step)
        return None
    chosen, call, spans, written, rounded = checked
    noisy = any(arrays.layouts[at] for at in rounded)
    values = step_values(settings, lr, scale, step, chosen.device, noisy)
    if settings.options.bounds:
        check_bounds(
            settings.options.bounds, arrays.layouts[count : 2 * count], label, count, settings.switches.modulus
        )
    if not all(arrays.layouts[:count]):
        spans = [span for span in spans if arrays.layouts[span[2]]]
    unshared = spans if operands[UPDATE] is None or zero_grad else _without_overwritten_grads(spans, arrays, count)
    check_disjoint(arrays, unshared, written, label)
    check_factored_aligned(settings.rule, arrays, count, label)
    by_element = _spread_arrays(spread, settings, arrays, count, written, label)
    if is_first(step):
        start_state(settings, arrays, count, chosen)
    if call is None or spread:
        _plan_and_step(arguments, chosen, arrays, values, written, by_element)
        return None
    call(arrays.owners, arrays.addresses, values)
    if arguments.listed or settings.rule.factored:  # A shortcut would not check their alignment.
        return None
    are_apart = apartness(unshared if operands[GRAD] is operands[UPDATE] else spans, chosen.device)
    return Repeatable(call, are_apart, chosen.device, noisy)


def _spread_arrays(
    options: Sequence[PerParameter],
    settings: Settings,
    arrays: Descriptors,
    count: int,
    written: list[bool],
    label: Label,
) -> dict[tuple[str, int], Array]:
    """By operand and position. As for `lr`, the values of a GPU's arrays are not read, which would wait for it."""
    if not options:
        return {}
    if any(each.name == "lr_mult" for each in options):
        check_rates_by_element(settings.rule)
    params: Any = {at: arrays.layouts[count + at] for at in range(count) if arrays.layouts[at]}
    on_host = all(layout[3] == HOST for layout in params.values())
    found: Any = ByKey.of(options, params, settings.switches.modulus, read=on_host).arrays
    distinct = {id(given): (LABELS[row], array) for (row, _), (given, array) in found.items()}.values()
    names, read = [name for name, _ in distinct], describe([array for _, array in distinct], str, lambda _: False)
    every, size = arrays.followed_by(read), len(arrays.layouts)
    spans = [span for span in reaches(every.layouts) if span[2] >= count or written[span[2]]]
    check_disjoint(
        every, spans, written + [False] * len(names), lambda at: label(at) if at < size else names[at - size]
    )
    return {place: array for place, (_, array) in found.items()}


def _plan_and_step(
    arguments: Arguments,
    backend: Backend,
    arrays: Descriptors,
    values: StepValues,
    written: list[bool],
    spread: Mapping[tuple[str, int], Array],
) -> None:
    """For a call whose plan depends on more than the layouts of its arguments."""
    original, targets = arrays.split(count := len(arrays.layouts) // len(arguments.names))
    targets = with_options(arguments.rule, targets, count, spread) if spread else targets
    with backend.active(), Uninterrupted():
        grads = sparse.distinct(original, targets.layouts, backend.coalesce, arguments.label(count))
        plan = make_plan(arguments.rule, sparse.planned_layouts(grads), targets.layouts, [arguments.switches])
        backend.load(plan, targets, Bookkeeping()).run(grads, Values.of(values))
        sparse.zero_originals(original, written)


def _check_numbers(lr: Any, scale: Any, step: Any) -> None:
    checks: list[tuple[Callable[[Any, int], Any], Any, Any]]
    checks = [(check_rate, lr, DEFAULT), (check_scale, scale, None), (check_step, step, None)]
    for check, value, absent in checks:
        if value is not absent and not is_array(value):
            check(value, HOST)


def _check_rows(rule: Rule, arrays: Descriptors, count: int, zero_grad: bool, label: Label) -> None:
    for at in arrays.selections:
        if arrays.layouts[UPDATE * count + at]:
            raise ValueError(f"{label(at)}: expected a dense gradient with update_out, found Rows or Masked")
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
        elif layout and layouts[at % count] and at not in rows and at // count not in table.factored:
            lead = lead_of(table.elementwise(layouts[at % count :: count]))
            if arguments.switches.modulus and table[at // count].name in arguments.rule.squares:
                lead = lead._replace(dtype=real_type(lead.dtype))
            check_match(layout, lead, label, at)
    for at in range(count):
        if layouts[at]:
            check_factored(arguments.rule, layouts[at::count], label, range(at, len(layouts), count))
            check_formats(arguments, layouts[at::count], label, range(at, len(layouts), count))
    backend, switches = backends.choose(arguments.backend, device, arguments.rule), [arguments.switches]
    grads = [layouts[count + at] if at in rows else each for at, each in enumerate(layouts[:count])]
    plan = make_plan(arguments.rule, grads, layouts[count:], switches)
    noisy = [at for variant, slots in plan.batches.items() if variant.noisy for at in slots[:, 0].tolist()]
    return _Checked(backend, None if rows else backend.stateless(plan), reaches(layouts), written, noisy)


class _ChecksOfLists:
    """For calls on lists whose other arrays have these layouts. An absent gradient keeps its place in the plan."""

    def __init__(self, arguments: Arguments, targets: tuple[Layout | None, ...]) -> None:
        self._arguments, self._targets = arguments, targets
        self._recent: list[tuple[list[Layout | None], _Checked | None]] = []  #: two, for gradients that alternate

    def of(self, grads: list[Layout | None]) -> _Checked | None:
        recent = self._recent
        for planned, checked in recent:
            if not differing(grads, planned):
                return checked
        if recent:
            grads = [new or old for new, old in zip(grads, recent[0][0], strict=True)]
        checked = _check(self._arguments, (*grads, *self._targets))
        self._recent = [(grads, checked), *recent[:1]]
        return checked


# A loop over a model's arrays needs many small entries, and a call on lists a few large ones.
_check_arrays = lru_cache(maxsize=4096)(_check)
_checks_of_lists = lru_cache(maxsize=16)(_ChecksOfLists)


def _without_overwritten_grads(spans: list[Interval], arrays: Descriptors, count: int) -> list[Interval]:
    """A gradient that is its own `update_out` is checked as that, and only once."""
    layouts, addresses = arrays.layouts, arrays.addresses
    out = UPDATE * count
    return [
        (low, high, at)
        for low, high, at in spans
        if at >= count or addresses[at] != addresses[out + at] or layouts[at] != layouts[out + at]
    ]


_INTEGERS = (int, np.integer)


def is_first(step: Any) -> bool:
    """Whether `step` is 1. An array on a GPU is not read, since that would synchronize."""
    if isinstance(step, np.ndarray):
        return step.size == 1 and step.item() == 1
    return isinstance(step, _INTEGERS) and bool(step == 1)


def check_can_start(name: str, value: Any, step: Any) -> None:
    """Refuse an option that gives state its first value, in a call that cannot tell whether it is the first."""
    if value and not isinstance(step, (*_INTEGERS, np.ndarray)):
        raise TypeError(
            f"step: expected the step's number on the host, since {name} applies at step 1; "
            f"found {'None' if step is None else type(step).__name__}. Or fill the state yourself, and leave {name} out"
        )


def start_state(settings: Settings, arrays: Descriptors, count: int, backend: Backend) -> None:
    """Fill in the zeros of `count` parameters' state, also of those whose first gradient comes later."""
    for k, state in enumerate(settings.rule.all_states, KEPT):
        value = state.first_value(settings.options)
        if not value and state.start != "param":
            continue
        for at in range(count):
            weights, array = (arrays.owners[row * count + at] for row in (PARAM, k))
            if array is None or (weights is None and state.start == "param"):
                continue
            with backend.active():
                given = backend.aligned(array)
                start = backend.aligned(weights) if state.start == "param" else in_every_part(value, array.dtype)
                np.copyto(given, start, casting="unsafe", where=given == 0)
                if given is not array:
                    backend.copy(array, given)
