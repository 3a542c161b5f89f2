"""The stateless step behind every `*_step` function."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeAlias

from . import backends
from .arrays import HOST, Array, Descriptors, Label, Layout, describe, is_array
from .backends.base import Call
from .checks import check_array, check_match, check_rate, check_step
from .options import DEFAULT, Rate
from .overlap import Interval, check_disjoint, reaches
from .plan import LATER_STEP, Member, Tuning, lead_of, make_plan
from .rule import GRAD, PARAM, STATE, UPDATE, Rule, settle

#: One array, or a list with one for each parameter.
Arrays: TypeAlias = Array | Sequence[Array]
#: A step's number, from 1: an integer, or a one-element array on the parameters' device.
Step: TypeAlias = int | Array | None


class _Form(NamedTuple):
    """What follows from the arguments that a call passes, whatever their values."""

    names: tuple[str, ...]
    unused: tuple[int, ...]  #: the states that were passed although no option calls for them


class _Checked(NamedTuple):
    """What follows from a call's layouts, wherever its arrays lie."""

    device: int
    call: Call
    spans: list[Interval]
    written: list[bool]


def take_step(rule: Rule, operands: Sequence[Arrays], step: Step, lr: Rate, options: dict[str, Any]) -> None:
    """Check everything, then step. `operands` is the gradient, the weights, `update_out` and each state."""
    backend = options.pop("backend", None)
    if backend is not None:
        backends.check_name(backend)
    settings = settle(rule, options)
    chosen = settings.options
    if step is None and settings.needs_step:
        raise TypeError(f"step: expected the step's number, from 1, since {rule.name} depends on it; found None")
    names, unused = _form(rule, settings.needs, *[each is not None for each in operands])
    if unused:
        operands = [None if k in unused else each for k, each in enumerate(operands)]
    if operands[PARAM] is None and chosen.weight_decay and not chosen.decoupled_weight_decay:
        raise ValueError("param: expected the weights, which weight_decay adds to the gradient; found None")

    flat: Sequence[Array]
    label: Label
    if isinstance(operands[GRAD], (list, tuple)):
        count, check = len(operands[GRAD]), _check_lists
        flat, label = _flatten(operands, names), partial(_in_lists, names, count)
    else:
        count, check, flat, label = 1, _check_arrays, operands, names.__getitem__
    arrays = describe(flat, label, lambda at: chosen.zero_grad or at >= count)
    device, call, spans, written = check(rule, tuple(arrays.layouts), names, chosen.zero_grad, backend)

    if not spans and not any(arrays.layouts):  # no array tells on which device a rate should be
        lr, step = (DEFAULT if is_array(lr) else lr), (None if is_array(step) else step)
    tuning = Tuning(
        settings,
        check_rate(rule.lr if lr is DEFAULT else lr, device),
        LATER_STEP if step is None else check_step(step, device),
    )
    if operands[UPDATE] is not None and not chosen.zero_grad:
        spans = _without_overwritten_grads(spans, arrays, count)
    check_disjoint(arrays, spans, written, label)
    call(arrays, tuning)


@lru_cache(maxsize=256)
def _form(rule: Rule, needs: tuple[bool, ...], *passed: bool) -> _Form:
    if not passed[GRAD]:
        raise TypeError("grad: expected an array or a list of arrays, found None")
    if not passed[PARAM] and not passed[UPDATE]:
        raise TypeError("param: expected an array or a list of arrays, or else update_out=; found None")
    unused = []
    for k, (state, needed) in enumerate(zip(rule.states, needs, strict=True), STATE):
        if needed and not passed[k]:
            raise TypeError(f"{state.name}: expected an array, which {state.needed_by or rule.name} needs; found None")
        if passed[k] and not needed and not state.kept_if_passed:
            unused.append(k)
    return _Form(("grad", "param", "update_out", *(state.name for state in rule.states)), tuple(unused))


def _flatten(operands: Sequence[Arrays], names: tuple[str, ...]) -> list[Array]:
    grads = operands[GRAD]
    flat: list[Array] = []
    for name, arrays in zip(names, operands, strict=True):
        if arrays is None:
            flat += [None] * len(grads)
            continue
        if not isinstance(arrays, list | tuple):
            raise TypeError(f"{name}: expected a list, since grad is one; found {type(arrays).__name__}")
        if len(arrays) != len(grads):
            raise ValueError(f"{name}: expected {len(grads)} arrays, as in grad; found {len(arrays)}")
        for missing in [i for i, array in enumerate(arrays) if array is None]:
            if grads[missing] is not None:
                raise TypeError(f"{name}[{missing}]: expected an array, found None")
        flat += arrays
    return flat


def _in_lists(names: tuple[str, ...], count: int, at: int) -> str:
    return f"{names[at // count]}[{at % count}]"


def _check(
    listed: bool,
    rule: Rule,
    layouts: tuple[Layout | None, ...],
    names: tuple[str, ...],
    zero_grad: bool,
    backend: object,
) -> _Checked:
    count = len(layouts) // len(names)
    label: Label = partial(_in_lists, names, count) if listed else names.__getitem__
    device = next((each[3] for each in (*layouts[count:], *layouts) if each), None)
    if device is None:
        return _Checked(HOST, lambda arrays, tuning: None, [], [])
    written = [zero_grad] * count + [True] * (len(layouts) - count)
    for at, layout in enumerate(layouts):
        if layout:
            check_array(layout, device, written[at], label, at)
    for at, layout in enumerate(layouts):
        if layout and layouts[at % count]:
            check_match(layout, lead_of(layouts[at % count :: count]), at >= STATE * count, label, at)
    plan = make_plan(rule, layouts, [Member(0, 1.0, zero_grad)] * count)
    return _Checked(device, backends.choose(backend, device).stateless(plan), reaches(layouts), written)


# A loop over a model's arrays needs many small entries, and a call on lists a few large ones.
_check_arrays = lru_cache(maxsize=4096)(partial(_check, False))
_check_lists = lru_cache(maxsize=16)(partial(_check, True))


def _without_overwritten_grads(spans: list[Interval], arrays: Descriptors, count: int) -> list[Interval]:
    """A gradient that is its own `update_out` is checked as that, and only once."""
    _, layouts, addresses = arrays
    out = UPDATE * count
    return [
        (low, high, at)
        for low, high, at in spans
        if at >= count or addresses[at] != addresses[out + at] or layouts[at] != layouts[out + at]
    ]
