"""Checks a step function's arrays: first which arguments were passed, and then their layouts. Both are cached."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, lru_cache
from types import NoneType
from typing import TypeAlias

import numpy as np

from .. import backends
from ..arrays.descriptors import Array, Label
from ..arrays.dtypes import computed
from ..arrays.layouts import Layout, spread
from ..arrays.tracking import differing
from ..backends.base import Call
from ..formats import PLAIN, WEIGHT_FORMATS, state_format, stored_as
from ..options import Switches
from ..options.checks import RATE_TYPES, check_one_element
from ..plan import make_plan
from ..plan.checks import check_array, check_match, check_real, check_state_dtype, reaches
from ..plan.operands import GRAD, KEPT, PARAM, UPDATE, operands_of
from ..plan.pieces import check_matrices
from ..plan.variants import lead_of
from ..rule import Rule
from .entry import state_layouts
from .per_parameter import LABELS

#: One array, or a list with one for each parameter.
Arrays: TypeAlias = Array | Sequence[Array]
Layouts: TypeAlias = Sequence[Layout | None]


class Arguments:
    """Checks that a call has passed the arrays that its rule and options need. `kinds` has each operand's type."""

    def __init__(self, rule: Rule, switches: Switches, scaled: bool, backend: str | None, *kinds: type) -> None:
        self.rule, self.switches, self.backend = rule, switches.joined(Switches.of({"grad_scale": scaled})), backend
        self.are_lists = issubclass(kinds[GRAD], list | tuple)
        self.names = [LABELS.get(each.name, each.name) for each in operands_of(rule)]
        weights, state = WEIGHT_FORMATS[switches.rounding](PLAIN), state_format(switches.state_dtype)
        if weights.companion or state.companion:
            name, value = ("rounding", switches.rounding) if weights.companion else ("state_dtype", state.dtype)
            raise ValueError(f"{name}: expected {value!r} in a class, which keeps its arrays; found it in a function")
        passed = [kind is not NoneType for kind in kinds]
        if not passed[GRAD]:
            raise TypeError("grad: expected an array or a list of arrays, found None")
        if not passed[PARAM] and not passed[UPDATE]:
            raise TypeError("param: expected an array or a list of arrays, or else update_out=; found None")
        if not passed[PARAM] and rule.needs_weights:
            raise ValueError(f"param: expected the weights, which {rule.name} reads; found None")
        if passed[UPDATE] and rule.transform:
            raise ValueError(f"update_out: expected None, since {rule.name} transforms its steps; found an array")
        if passed[-1] and not switches.states[-1]:
            raise TypeError("ema_decay: expected a number, since ema= was passed; found None")
        self._unused = []  #: the states that were passed although no option calls for them
        for k, (each, is_needed) in enumerate(zip(rule.all_states, switches.states, strict=True), KEPT):
            if is_needed and not passed[k] and not each.kept_for:
                raise TypeError(
                    f"{each.name}: expected an array, which {each.needed_by or rule.name} needs; found None"
                )
            if passed[k] and not is_needed and not each.kept_if_passed:
                self._unused.append(k)
        self._kept_by_shape = [each.name for each in rule.factored if each.kept_for]

    def label(self, count: int) -> Label:
        """Return the function that names each array of a call on `count` parameters in errors."""
        return (lambda at: f"{self.names[at // count]}[{at % count}]") if self.are_lists else self.names.__getitem__

    def flatten(self, operands: Sequence[Arrays]) -> list[Array]:
        """Return all arrays in one list, operand after operand, with None for those that the step does not use."""
        used = list(operands)
        for k in self._unused:
            used[k] = None
        if not self.are_lists:
            return used
        grads = operands[GRAD]
        flat: list[Array] = []
        for name, arrays in zip(self.names, used, strict=False):
            if arrays is None:
                flat += [None] * len(grads)
                continue
            if not isinstance(arrays, list | tuple):
                raise TypeError(f"{name}: expected a list, since grad is one; found {type(arrays).__name__}")
            if len(arrays) != len(grads):
                raise ValueError(f"{name}: expected {len(grads)} arrays, as in grad; found {len(arrays)}")
            for missing in [at for at, array in enumerate(arrays) if array is None]:
                if grads[missing] is not None and name not in self._kept_by_shape:
                    raise TypeError(f"{name}[{missing}]: expected an array, found None")
            flat += arrays
        return flat


class CheckedLayouts:
    """Checks the layouts of a call's gradients and other arrays, and holds the plan for any arrays that have them."""

    def __init__(self, arguments: Arguments, grads: Layouts, targets: Layouts) -> None:
        layouts, count, label = [*grads, *targets], len(grads), arguments.label(len(grads))
        device = next(each.device for each in (*targets, *grads) if each)
        self.grads, self.written = grads, [arguments.switches.zero_grad] * count + [True] * len(targets)
        for at, layout in enumerate(layouts):
            if layout:
                check_array(layout, device, self.written[at], label, at)
        for at in range(count):
            if grads[at]:
                _check_parameter(arguments, layouts[at::count], label, range(at, len(layouts), count))
        self.backend, self.spans = backends.choose(arguments.backend, device, arguments.rule), reaches(layouts)
        self.plan = make_plan(arguments.rule, grads, targets, [arguments.switches])
        #: The parameters that are rounded stochastically.
        self.noisy = [
            at for variant, slots in self.plan.batches.items() if variant.noisy for at in slots[:, 0].tolist()
        ]

    @cached_property
    def call(self) -> Call:
        return self.backend.stateless(self.plan)


def _check_parameter(arguments: Arguments, arrays: Layouts, label: Label, places: range) -> None:
    """Check that one parameter's arrays match, and that its state has the shapes and dtypes that a class would make."""
    rule, table, state_dtype = arguments.rule, operands_of(arguments.rule), arguments.switches.state_dtype
    lead = lead_of(table.elementwise(arrays))
    check_real(rule, lead, label(places[PARAM]))
    check_matrices(rule, arguments.switches, lead.shape, label(places[PARAM]))
    if state_dtype:
        check_state_dtype(state_dtype, [lead], label, places[PARAM])
    elif computed(lead.dtype) == np.float32:  # Compact arrays tell their format.
        formats = (stored_as(layout.dtype.name) for k in table.compactable if (layout := arrays[k]))
        state_dtype = next((each.dtype for each in formats if each.dtype), None)
    expected = state_layouts(rule, arguments.switches._replace(state_dtype=state_dtype), lead)
    for k, (layout, at) in enumerate(zip(arrays, places, strict=True)):
        like = lead if k < KEPT else expected.get(table[k].name)
        if k in table.factored and bool(layout) != bool(like):
            wanted, found = (f"an array of shape {like.shape}", "None") if like else ("None", "an array")
            raise TypeError(f"{label(at)}: expected {wanted} for weights of shape {lead.shape}, found {found}")
        if layout and k in table.scalars:
            check_one_element(label(at), layout, RATE_TYPES)
        elif layout and like:
            check_match(layout, like, label, at)
            if k >= KEPT and layout.dtype != like.dtype:
                raise TypeError(f"{label(at)}: expected dtype {like.dtype}, found {layout.dtype}")
            if k in table.factored and 0 not in like.shape and spread(layout, like.shape) != spread(like, like.shape):
                raise ValueError(f"{label(at)}: expected a C-contiguous array, found one with strides {layout.strides}")


arguments_of = lru_cache(maxsize=256)(Arguments)
# A loop over a model's arrays needs many small entries, and a call on lists a few large ones.
_checked_arrays = lru_cache(maxsize=4096)(CheckedLayouts)


@lru_cache(maxsize=16)
def _checked_lists(arguments: Arguments, targets: Layouts) -> list[CheckedLayouts]:
    """Return the list of the last two checks with these weights and state: two, for gradients that alternate."""
    return []


def check_layouts(arguments: Arguments, grads: list[Layout | None], targets: Layouts) -> CheckedLayouts:
    """Check a call's layouts, or find an earlier check. In lists, an absent gradient keeps its place in the plan."""
    if not arguments.are_lists:
        return _checked_arrays(arguments, tuple(grads), tuple(targets))
    recent = _checked_lists(arguments, tuple(targets))
    for checked in recent:
        if not differing(grads, checked.grads):
            return checked
    if recent:
        grads = [new or old for new, old in zip(grads, recent[0].grads, strict=True)]
    checked = CheckedLayouts(arguments, grads, targets)
    recent[:] = [checked, *recent[:1]]
    return checked
