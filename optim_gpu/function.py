"""The stateless step behind every `*_step` function.

A call on one small array costs little but its checks. So what follows from its arguments' kinds, and
then from their layouts, is cached, and only addresses and numbers are looked at each time.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from types import NoneType
from typing import Any, TypeAlias

import numpy as np

from . import backends, sparse
from .arrays import HOST, Array, Descriptors, Label, Layout, describe, is_array
from .backends.base import Backend, Call, Ledger
from .checks import (
    check_array,
    check_bounds,
    check_match,
    check_rate,
    check_scalar,
    check_scale,
    check_state_dtype,
    check_step,
)
from .dtypes import computed, named
from .options import DEFAULT, Rate
from .overlap import Interval, check_disjoint, reaches
from .plan import LATER_STEP, Member, Tuning, lead_of, make_plan
from .rule import GRAD, PARAM, STATE, UPDATE, Options, Rule
from .settings import Switches, settle

#: One array, or a list with one for each parameter.
Arrays: TypeAlias = Array | Sequence[Array]
#: A step's number, from 1: an integer, or a one-element array on the parameters' device.
Step: TypeAlias = int | Array | None


@dataclass(frozen=True, eq=False, slots=True)
class _Form:
    """What follows from the kinds of a call's arguments."""

    rule: Rule
    names: tuple[str, ...]
    unused: tuple[int, ...]  #: the states that were passed although no option calls for them
    listed: bool
    switches: Switches
    backend: str | None

    def label(self, count: int) -> Label:
        return partial(_in_lists, self.names, count) if self.listed else self.names.__getitem__


#: What follows from a call's layouts: the backend, the step itself, each array's reach, whether it is written, and
#: whether anything needs noise.
_Checked: TypeAlias = tuple[Backend, Call, list[Interval], list[bool], bool]


def step_function(rule: Rule) -> Callable[..., None]:
    """Make a rule's stateless step, with the arguments of the built-in ones: ``(param, grad, *state, **options)``."""
    if not isinstance(rule, Rule):
        raise TypeError(f"rule: expected an og.Rule, found {type(rule).__name__}")
    names = [state.name for state in rule.states]

    def function(
        param: Arrays | None,
        grad: Arrays,
        *state: Arrays,
        step: Step = None,
        lr: Rate = DEFAULT,
        update_out: Arrays | None = None,
        **options: Any,
    ) -> None:
        if len(state) > len(names) or not options.keys().isdisjoint(names[: len(state)]):
            raise TypeError(f"{function.__name__}: expected the state {names} once, found more")
        named = [options.pop(name, None) for name in names[len(state) :]]
        take_step(rule, (grad, param, update_out, *state, *named), step, lr, options)

    function.__name__ = function.__qualname__ = f"{rule.name.lower()}_step"
    function.__doc__ = f"Take one step of {rule.name} in place. The state is {', '.join(names) or 'empty'}."
    return function


def take_step(rule: Rule, operands: Sequence[Arrays], step: Step, lr: Rate, options: dict[str, Any]) -> None:
    """Check everything, then step. `operands` is the gradient, the weights, `update_out` and each state."""
    backend, scale = options.pop("backend", None), options.pop("grad_scale", None)
    flat: Sequence[Array] = (*operands, options.pop("ema", None))
    if backend is not None:
        backends.check_name(backend)
    if "skip_nonfinite" in options:
        raise TypeError(
            "skip_nonfinite: expected it in a class, which can hold back its counts; found it in a function"
        )
    options.setdefault("rounding", "nearest")
    settings = settle(rule, options)
    if step is None and settings.needs_step:
        raise TypeError(f"step: expected the step's number, from 1, since {rule.name} depends on it; found None")
    form = _form(rule, settings.needs, settings.switches, scale is not None, backend, *map(type, flat))
    if form.unused:
        flat = _without(flat, form.unused)
    if flat[PARAM] is None:
        _check_weightless(settings.options)

    count, check = 1, _check_arrays
    if form.listed:
        count, check, flat = len(flat[GRAD]), _check_lists, _flatten(flat, form.names)
    label, zero_grad = form.label(count), form.switches.zero_grad
    arrays = describe(flat, label, partial(operator.le, 0 if zero_grad else count), (), count)
    if arrays.selections:
        _check_rows(rule, arrays, count, zero_grad, label)
    checked = check(form, tuple(arrays.layouts), *arrays.selections)
    if checked is None:  # There is no array, which would tell on which device a number should be.
        return _check_numbers(lr, scale, step)
    chosen, call, spans, written, noisy = checked
    if step is None and noisy:
        raise TypeError("step: expected the step's number, from 1, since stochastic rounding depends on it; found None")
    tuning = Tuning(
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
    call(arrays, tuning)


@lru_cache(maxsize=256)
def _form(
    rule: Rule, needs: tuple[bool, ...], switches: Switches, scaled: bool, backend: str | None, *kinds: type
) -> _Form:
    for name, value in (("rounding", "compensated"), ("state_dtype", "int8")):
        if getattr(switches, name) == value:
            raise ValueError(f"{name}: expected {value!r} in a class, which keeps its arrays; found it in a function")
    passed = [kind is not NoneType for kind in kinds]
    if not passed[GRAD]:
        raise TypeError("grad: expected an array or a list of arrays, found None")
    if not passed[PARAM] and not passed[UPDATE]:
        raise TypeError("param: expected an array or a list of arrays, or else update_out=; found None")
    if not passed[PARAM] and (rule.reads_weights or rule.trial):
        raise ValueError(f"param: expected the weights, which {rule.name} reads; found None")
    unused = []
    for k, (state, needed) in enumerate(zip(rule.all_states, needs, strict=True), STATE):
        if needed and not passed[k]:
            raise TypeError(f"{state.name}: expected an array, which {state.needed_by or rule.name} needs; found None")
        if passed[k] and not needed and not state.kept_if_passed:
            unused.append(k)
    if len(kinds) - 1 in unused:
        raise TypeError("ema_decay: expected a number, since ema= was passed; found None")
    names = ("grad", "param", "update_out", *(state.name for state in rule.all_states))
    switches = switches._replace(conditioned=switches.conditioned or scaled)
    return _Form(rule, names, tuple(unused), issubclass(kinds[GRAD], list | tuple), switches, backend)


def _without(operands: Sequence[Arrays], unused: tuple[int, ...]) -> list[Arrays]:
    return [None if k in unused else each for k, each in enumerate(operands)]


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


def _check_weightless(options: Options) -> None:
    coupled = options.weight_decay and not options.decoupled_weight_decay
    averaged = options.ema_decay is not None
    for name, on in (("weight_decay", coupled), ("bounds", options.bounds), ("ema_decay", averaged)):
        if on:
            raise ValueError(f"param: expected the weights, which {name} needs; found None")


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


def _check(form: _Form, layouts: tuple[Layout | None, ...], *rows: int) -> _Checked | None:
    """`rows` holds the positions of sparse gradients, whose shapes were checked already."""
    count = len(layouts) // len(form.names)
    label, device = form.label(count), next((each[3] for each in (*layouts[count:], *layouts) if each), None)
    if device is None:
        return None
    written = [form.switches.zero_grad] * count + [True] * (len(layouts) - count)
    for at, layout in enumerate(layouts):
        if layout:
            check_array(layout, device, written[at], label, at)
    for at, layout in enumerate(layouts):
        if layout and at // count in form.rule.scalars:
            check_scalar(layout, label, at)
        elif layout and layouts[at % count] and at not in rows:
            lead = lead_of(form.rule.without_scalars(layouts[at % count :: count]))
            check_match(layout, lead, label, at)
    noisy = [
        _check_formats(form, layouts[at::count], label, range(at, len(layouts), count))
        for at in range(count)
        if layouts[at]
    ]
    backend, members = backends.choose(form.backend, device, form.rule), [Member(0, 1.0, form.switches)] * count

    def step_rows(arrays: Descriptors, tuning: Tuning) -> None:
        """Their sums decide the plan, so it is made for each call."""
        original, targets = arrays.split(count)
        with backend.active():
            grads = sparse.distinct(original, targets.layouts, backend, label)
            plan = make_plan(form.rule, sparse.planned_layouts(grads), targets.layouts, members)
            backend.load(plan, targets, Ledger()).run(grads, [tuning])
            sparse.zero_originals(original, written)

    call = step_rows if rows else backend.stateless(make_plan(form.rule, layouts[:count], layouts[count:], members))
    return backend, call, reaches(layouts), written, any(noisy)


def _check_formats(form: _Form, operands: Sequence[Layout | None], label: Label, places: range) -> bool:
    """Check the dtypes of one parameter's state, and return whether anything is rounded stochastically."""
    rule, asked = form.rule, form.switches.state_dtype
    lead = lead_of(rule.without_scalars(operands))
    usual = computed(lead[2])
    arrays = {k: each[2] for k, each in enumerate(operands) if each and k >= STATE and k not in rule.scalars}
    compact = usual == np.float32 and any(arrays[k].name == "bfloat16" for k in arrays if k != rule.average)
    if asked:
        check_state_dtype(asked, [lead], label, places[PARAM])
    state = named(asked or "bfloat16") if asked or compact else usual
    for k, dtype in arrays.items():
        if dtype != (expected := usual if k == rule.average else state):
            raise TypeError(f"{label(places[k])}: expected dtype {expected}, found {dtype}")
    return compact or (form.switches.rounding == "stochastic" and operands[PARAM] is not None and lead[2].itemsize == 2)


# A loop over a model's arrays needs many small entries, and a call on lists a few large ones.
_check_arrays = lru_cache(maxsize=4096)(_check)
_check_lists = lru_cache(maxsize=16)(_check)


def forget() -> None:
    """Make the next calls choose their backends and plans anew."""
    _check_arrays.cache_clear()
    _check_lists.cache_clear()


def _without_overwritten_grads(spans: list[Interval], arrays: Descriptors, count: int) -> list[Interval]:
    """A gradient that is its own `update_out` is checked as that, and only once."""
    layouts, addresses = arrays.layouts, arrays.addresses
    out = UPDATE * count
    return [
        (low, high, at)
        for low, high, at in spans
        if at >= count or addresses[at] != addresses[out + at] or layouts[at] != layouts[out + at]
    ]
