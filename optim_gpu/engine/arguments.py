"""What the kinds and dtypes of a step function's arguments ask for, and the refusals that follow from those."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from types import NoneType
from typing import TypeAlias

import numpy as np

from ..arrays.descriptors import Array, Descriptors, Label, Layout, c_order, computed, named, real_type, spread
from ..formats import PLAIN, WEIGHT_FORMATS, state_format, stored_as
from ..options import Switches
from ..plan import lead_of
from ..plan.checks import check_param, check_state_dtype
from ..plan.operands import GRAD, KEPT, PARAM, UPDATE, operands_of
from ..plan.settings import Settings
from ..plan.walk import factored_shape
from ..rule import Rule

#: One array, or a list with one for each parameter.
Arrays: TypeAlias = Array | Sequence[Array]


@dataclass(frozen=True, eq=False, slots=True)
class Arguments:
    """What follows from the kinds of a call's arguments."""

    rule: Rule
    names: tuple[str, ...]
    unused: tuple[int, ...]  #: the states that were passed although no option calls for them
    listed: bool
    switches: Switches
    backend: str | None

    def label(self, count: int) -> Label:
        return partial(_in_lists, self.names, count) if self.listed else self.names.__getitem__


@lru_cache(maxsize=256)
def arguments_of(rule: Rule, switches: Switches, scaled: bool, backend: str | None, *kinds: type) -> Arguments:
    """`kinds` has the type of the argument for each operand up to the average."""
    formats = {"rounding": WEIGHT_FORMATS[switches.rounding](PLAIN), "state_dtype": state_format(switches.state_dtype)}
    for name, format in formats.items():
        if format.companion:
            value = getattr(switches, name)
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
    unused = []
    for k, (state, needed) in enumerate(zip(rule.all_states, switches.states, strict=True), KEPT):
        if needed and not passed[k] and not state.kept_for:
            raise TypeError(f"{state.name}: expected an array, which {state.needed_by or rule.name} needs; found None")
        if passed[k] and not needed and not state.kept_if_passed:
            unused.append(k)
    if len(kinds) - 1 in unused:
        raise TypeError("ema_decay: expected a number, since ema= was passed; found None")
    names = tuple(each.name for each in operands_of(rule)[: len(kinds)])
    switches = switches.joined(Switches.of({"grad_scale": scaled}))
    return Arguments(rule, names, tuple(unused), issubclass(kinds[GRAD], list | tuple), switches, backend)


def without(operands: Sequence[Arrays], unused: tuple[int, ...]) -> list[Arrays]:
    return [None if k in unused else each for k, each in enumerate(operands)]


def flatten(operands: Sequence[Arrays], arguments: Arguments) -> list[Array]:
    grads, names = operands[GRAD], arguments.names
    by_shape = [each.name for each in arguments.rule.factored if each.kept_for]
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
            if grads[missing] is not None and name not in by_shape:
                raise TypeError(f"{name}[{missing}]: expected an array, found None")
        flat += arrays
    return flat


def _in_lists(names: tuple[str, ...], count: int, at: int) -> str:
    return f"{names[at // count]}[{at % count}]"


def check_weightless(settings: Settings, arrays: Collection[str] = ()) -> None:
    """`arrays` names the options that are arrays."""
    options = settings.options
    needs = {"weight_decay": options.weight_decay and not options.decoupled_weight_decay, "bounds": options.bounds}
    needs |= {"ema_decay": options.ema_decay is not None, "complex_mode": settings.switches.modulus}
    for name, on in (needs | dict.fromkeys(arrays, True)).items():
        if on:
            raise ValueError(f"param: expected the weights, which {name} needs; found None")


def check_formats(arguments: Arguments, arrays: Sequence[Layout | None], label: Label, places: range) -> None:
    """Check the dtypes of one parameter's state. Without `state_dtype`, compact arrays tell their format."""
    table, asked = operands_of(arguments.rule), arguments.switches.state_dtype
    lead = lead_of(table.elementwise(arrays))
    usual = computed(lead[2])
    dtypes = {k: layout[2] for k in (*table.states, table.average) if (layout := arrays[k])}
    if asked:
        check_state_dtype(asked, [lead], label, places[PARAM])
    told = (
        stored_as(dtype.name).dtype for k, dtype in dtypes.items() if k in table.compactable and usual == np.float32
    )
    compact = state_format(asked).dtype if asked else next(filter(None, told), None)
    for k, dtype in dtypes.items():
        own = real_type(usual) if arguments.switches.modulus and table[k].name in arguments.rule.squares else usual
        format = state_format(compact, dict(arguments.switches.narrowest).get(table[k].name))
        if dtype != (expected := named(format.dtype) if format.dtype and k in table.compactable else own):
            raise TypeError(f"{label(places[k])}: expected dtype {expected}, found {dtype}")


def check_factored(rule: Rule, arrays: Sequence[Layout | None], label: Label, places: range) -> None:
    """Check one parameter's row and column state, and that the rule takes the parameter."""
    if not (weights := arrays[PARAM]):
        return
    check_param(rule, weights[0], weights[2].kind == "c", label(places[PARAM]))
    for k, state in zip(operands_of(rule).factored, rule.factored, strict=True):
        layout, name, shape = arrays[k], label(places[k]), factored_shape(rule, state.per, weights[0])
        if bool(layout) != state.is_kept(weights[0]):
            expected, found = ("None", "an array") if layout else (f"an array of shape {shape}", "None")
            raise TypeError(f"{name}: expected {expected} for weights of shape {weights[0]}, found {found}")
        if layout and layout[0] != shape:
            raise ValueError(f"{name}: expected shape {shape}, found {layout[0]}")
        if layout and 0 not in shape and spread(layout, shape) != spread(c_order(shape, *layout[2:]), shape):
            raise ValueError(f"{name}: expected a C-contiguous array, found one with strides {layout[1]}")


def check_factored_aligned(rule: Rule, arrays: Descriptors, count: int, label: Label) -> None:
    for at in (k * count + n for k in operands_of(rule).factored for n in range(count)):
        if (layout := arrays.layouts[at]) and arrays.addresses[at] % layout[2].itemsize:
            raise ValueError(f"{label(at)}: expected an array that is aligned to its dtype, found a misaligned one")
