"""Checks a step function's call, and takes its step.

A call on one small array costs little but its checks. So one that has passed them leaves a *shortcut*, with which a
later call on arrays of the same layouts has only its addresses and numbers checked.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from math import inf
from operator import is_
from typing import Any, TypeAlias

import numpy as np

from ..arrays.descriptors import Addresses, Array, Descriptors, Label, describe, is_array
from ..arrays.layouts import HOST
from ..backends.base import Backend, Bookkeeping, in_every_part
from ..options import DEFAULT
from ..options.checks import MAX_COUNT, Rate, check_rate, check_scale, check_step, is_immutable
from ..plan import make_plan, sparse
from ..plan.checks import apartness, check_bounds, check_disjoint, reaches
from ..plan.operands import GRAD, KEPT, PARAM, UPDATE, operands_of, with_options
from ..plan.settings import LATER_STEP, Settings, StepValues, Values, settle, varied
from ..rule import Rule
from ..signals import Uninterrupted
from .arguments import Arrays, CheckedLayouts, arguments_of, check_layouts
from .per_parameter import ByKey, PerParameter, check_rule_takes, varying

#: A step's number, from 1: an integer, or a one-element array on the parameters' device.
StepNumber: TypeAlias = int | Array | None
#: Takes a later call's arrays, addresses, options, step, lr and scale. Returns False if they need all checks.
Shortcut: TypeAlias = Callable[[Sequence[Array], Addresses, dict[str, Any], Any, Any, Any], bool]


def check_and_step(
    rule: Rule,
    operands: tuple[Arrays, ...],
    options: dict[str, Any],
    step: StepNumber,
    lr: Rate,
    scale: Any,
    backend: str | None,
) -> Shortcut | None:
    """Check a call and take its step. `operands` has the gradient, the weights, `update_out`, each state and `ema`."""
    settings, array_options = _check_options(rule, options)
    arguments = arguments_of(rule, settings.switches, scale is not None, backend, *map(type, operands))
    if operands[PARAM] is None:
        _check_weightless(settings, array_options)
    count = len(operands[GRAD]) if arguments.are_lists else 1
    label, first_written = arguments.label(count), 0 if settings.switches.zero_grad else count
    arrays = describe(arguments.flatten(operands), label, partial(operator.le, first_written), (), count)
    if not any(arrays.layouts):
        if not any(map(is_array, (lr, scale, step))):  # Nothing tells on which device those should be.
            _step_values(settings, lr, scale, step, HOST, False)
        return None

    grads, weights = arrays.layouts[:count], arrays.layouts[count : 2 * count]
    if arrays.selections:
        if operands[UPDATE] is not None:
            name = label(min(arrays.selections))
            raise ValueError(f"{name}: expected a dense gradient with update_out, found Rows or Masked")
        sparse.check_rows(rule, arrays, weights, [settings.switches.zero_grad] * count, label)
        # Their state is checked as for dense gradients.
        grads = [weights[at] if at in arrays.selections else layout for at, layout in enumerate(grads)]
    checked = check_layouts(arguments, grads, arrays.layouts[count:])
    noisy = any(map(grads.__getitem__, checked.noisy))
    values = _step_values(settings, lr, scale, step, checked.backend.device, noisy)
    if settings.options.bounds:
        check_bounds(settings.options.bounds, weights, label, count, settings.switches.modulus)
    if array_options:
        arrays = _with_option_arrays(arrays, count, array_options, settings)
    _check_addresses(arrays, count, checked, label)

    call = None if arrays.selections or array_options else checked.call
    if _is_first(step):
        _start_state(settings, arrays, count, checked.backend)
    if call is None:
        _plan_and_step(arrays, checked, values, label)
        return None
    call(arrays.owners, arrays.addresses, values)
    if arguments.are_lists or rule.factored:  # A shortcut would not check factored state's alignment.
        return None
    return _shortcut(checked, settings, options, operands)


def _shortcut(
    checked: CheckedLayouts, first: Settings, first_options: dict[str, Any], first_operands: Sequence[Array]
) -> Shortcut:
    """Make the shortcut for a call on single arrays that has passed all checks. It keeps no array alive."""
    rule, call, device, noisy = first.rule, checked.call, checked.backend.device, bool(checked.noisy)
    has_weights, overwrites_grad = first_operands[PARAM] is not None, first_operands[GRAD] is first_operands[UPDATE]
    are_apart = apartness([span for span in checked.spans if span[2] != GRAD or not overwrites_grad], device)
    # Values are compared by identity, so one that could change in place must never match.
    known = {name: value if is_immutable(value) else object() for name, value in first_options.items()}
    known_values, bounds = tuple(known.values()), first.options.bounds
    may_start = first.options.ema_decay is not None or any(state.start for state in rule.states)

    def take(
        operands: Sequence[Array], addresses: Addresses, options: dict[str, Any], step: Any, lr: Any, scale: Any
    ) -> bool:
        settings = first
        if known_values and not all(map(is_, options.values(), known_values)):
            if with_new_numbers := varied(first, known, options):
                settings = with_new_numbers
            else:
                settings, array_options = _check_options(rule, options)
                if array_options or settings.switches != first.switches or settings.options.bounds != bounds:
                    return False
            if not has_weights:
                _check_weightless(settings, [])
        if not are_apart(addresses) or (may_start and _is_first(step)):
            return False
        if type(lr) is float and type(step) is int and scale is None and 0 <= lr < inf and 0 < step <= MAX_COUNT:
            call(operands, addresses, (settings, lr, 1.0, step))
        else:
            call(operands, addresses, _step_values(settings, lr, scale, step, device, noisy))
        return True

    return take


def _check_options(rule: Rule, options: dict[str, Any]) -> tuple[Settings, list[PerParameter]]:
    """Check a call's options. Also return those that have arrays. A function has no keys, so a dict is refused."""
    if "skip_nonfinite" in options:
        raise TypeError(
            "skip_nonfinite: expected it in a class, which can hold back its counts; found it in a function"
        )
    array_options = [each for each in varying(options, rule) if not each.dicts]
    numbers = options | {each.name: each.common for each in array_options}
    return settle(rule, {"rounding": "stochastic"} | numbers), array_options


def _check_weightless(settings: Settings, array_options: list[PerParameter]) -> None:
    """Refuse the options that need the weights, in a call with ``param=None``."""
    options = settings.options
    needs = {"weight_decay": options.weight_decay and not options.decoupled_weight_decay, "bounds": options.bounds}
    needs |= {"ema_decay": options.ema_decay is not None, "complex_mode": settings.switches.modulus}
    for name in (*filter(needs.get, needs), *(each.name for each in array_options)):
        raise ValueError(f"param: expected the weights, which {name} needs; found None")


def _step_values(settings: Settings, lr: Rate, scale: Any, step: StepNumber, device: int, noisy: bool) -> StepValues:
    """Check the learning rate, the gradients' scale and the step's number. `noisy` means stochastic rounding."""
    if step is None and (settings.needs_step or noisy):
        what, advice = settings.rule.name, ""
        if not settings.needs_step:
            what = "stochastic rounding"
            advice = ". 16-bit weights can do without, with rounding='nearest', but then lose small updates"
        raise TypeError(f"step: expected the step's number, from 1, since {what} depends on it; found None{advice}")
    return (
        settings,
        settings.default_lr if lr is DEFAULT else check_rate(lr, device),
        1.0 if scale is None else check_scale(scale, device),
        LATER_STEP if step is None else check_step(step, device),
    )


def _with_option_arrays(
    arrays: Descriptors, count: int, options: list[PerParameter], settings: Settings
) -> Descriptors:
    """Check the arrays in `lr_mult` and `bounds`, and append them as operands. A GPU's values are not read."""
    check_rule_takes(settings.rule, options)
    grads, targets = arrays.split(count)
    weights: Any = {at: layout for at, layout in enumerate(targets.layouts[:count]) if layout}
    on_host = all(layout.device == HOST for layout in weights.values())
    found: Any = ByKey.of(options, weights, settings.switches.modulus, read=on_host).arrays
    by_place = {place: array for place, (_, array) in found.items()}
    return grads.followed_by(with_options(settings.rule, targets, count, by_place))


def _check_addresses(arrays: Descriptors, count: int, checked: CheckedLayouts, label: Label) -> None:
    """Check that no written array overlaps another, and that factored state is aligned."""
    layouts, addresses, spans = arrays.layouts, arrays.addresses, checked.spans
    options = len(layouts) - len(checked.written)
    if arrays.selections or options:
        spans = reaches(layouts)
    elif not all(layouts[:count]):
        spans = [span for span in spans if layouts[span[2]]]
    out = UPDATE * count
    if not checked.written[GRAD] and any(layouts[out : out + count]):  # A gradient may be its own `update_out`.
        same = {at for at in range(count) if addresses[at] == addresses[out + at] and layouts[at] == layouts[out + at]}
        spans = [span for span in spans if span[2] not in same]
    check_disjoint(arrays, spans, checked.written + [False] * options, label)
    for k in operands_of(checked.plan.rule).factored:
        for at in range(k * count, (k + 1) * count):
            if (layout := layouts[at]) and addresses[at] % layout.dtype.itemsize:
                raise ValueError(f"{label(at)}: expected an array that is aligned to its dtype, found a misaligned one")


def _plan_and_step(arrays: Descriptors, checked: CheckedLayouts, values: StepValues, label: Label) -> None:
    """Take a step with sparse gradients or with arrays in its options, which the cached plan does not cover."""
    dense, backend = checked.plan, checked.backend
    given, targets = arrays.split(dense.params)
    with backend.active(), Uninterrupted():
        grads = sparse.distinct(given, targets.layouts, backend.coalesce, label)
        plan = make_plan(dense.rule, sparse.planned_layouts(grads), targets.layouts, dense.switches)
        backend.load(plan, targets, Bookkeeping()).run(grads, Values.of(values))
        sparse.zero_originals(given, checked.written)


_INTEGERS = (int, np.integer)


def _is_first(step: Any) -> bool:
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


def _start_state(settings: Settings, arrays: Descriptors, count: int, backend: Backend) -> None:
    """Give the zeros in each parameter's state their first values, also where its first gradient comes later."""
    for k, state in enumerate(settings.rule.all_states, KEPT):
        value, is_copy = state.first_value(settings.options), state.start == "param"
        if not (value or is_copy):
            continue
        for at in range(count):
            weights, array = arrays.owners[PARAM * count + at], arrays.owners[k * count + at]
            # State without a gradient has not been checked against its weights.
            if array is None or (is_copy and (weights is None or weights.shape != array.shape)):
                continue
            with backend.active():
                aligned = backend.aligned(array)
                start = backend.aligned(weights) if is_copy else in_every_part(value, array.dtype)
                np.copyto(aligned, start, casting="unsafe", where=aligned == 0)
                if aligned is not array:
                    backend.copy(array, aligned)
