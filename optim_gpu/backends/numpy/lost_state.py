"""Refuses a user's formula that writes ``m = 0.5 * m + grad``, which leaves the state `m` as it was."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from ...plan import Variant

_STATEMENT_ENDS = ("STORE_", "POP_", "RETURN_")
_sound: set[Variant] = set()


def check_formula(variant: Variant, made: Any) -> None:
    """Look at each method that may write state. `made` is what the rule's `formula` has returned."""
    if variant in _sound or variant.stage in ("Following", "AfterTransform"):
        return
    rule, table = variant.rule, variant.operands
    prepare = rule.formula.prepare if rule.prepares_on_host else rule.formula
    _refuse(_lost(prepare, [False, False, *[True] * len(table.scalars)]))
    if rule.global_states and rule.sums:
        _refuse(_lost(made.adapt, [False] * (1 + rule.sums.number) + [True] * len(rule.global_states)))
    for per in {each.per for each in rule.factored}:
        _refuse(_lost(getattr(made, f"update_{per}"), [False, *(True for each in rule.factored if each.per == per)]))

    states = [k not in table.factored and variant.has(k) for k in table.states if table[k].read]
    step = partial(made.apply, out=np.ones(1), spare=np.ones(1)) if rule.prepares_on_host else made
    means = [False for each in rule.factored if each.with_mean]
    _check_with_a_trial(step, [False] * (1 + rule.reads_weights) + states + means)
    if rule.follows_weights:
        _check_with_a_trial(made.follow, [False, *states])
    _sound.add(variant)


def _check_with_a_trial(method: Callable[..., Any], are_states: list[bool]) -> None:
    """Refuse lost state, unless a helper writes it, as in ``m = helper(m, grad)``. A read-only `m` then raises."""
    for place, name in _lost(method, are_states).items():
        arguments = [np.ones(1) for _ in are_states]
        arguments[place].flags.writeable = False
        try:
            method(*arguments)
        except ValueError:
            continue
        except AttributeError:  # It reads what `adapt` is yet to set.
            pass
        _refuse({place: name})


def _refuse(lost: dict[int, str]) -> None:
    for name in lost.values():
        raise TypeError(
            f"formula: expected it to update its state in place, as in `{name}[...] = ` or `{name} += `; found "
            f"`{name} = `, which leaves the state as it was. A value that is not to be kept needs another name"
        )


def _lost(method: Any, are_states: list[bool]) -> dict[int, str]:
    """Find the states whose name a method assigns to before it has written them, by their place among its arguments."""
    function = method
    while isinstance(function, partial):
        function = function.func
    if not inspect.isroutine(function):
        function = getattr(function, "__init__" if isinstance(function, type) else "__call__")
    if not hasattr(function := inspect.unwrap(function), "__code__"):
        return {}
    written, assigned = set[str](), set[str]()
    for loaded, stored, writes in _statements(function):
        written |= loaded if writes else set()
        assigned |= stored - written
    names = zip(inspect.signature(method).parameters, are_states, strict=False)
    return {place: name for place, (name, is_state) in enumerate(names) if is_state and name in assigned}


def _statements(function: Any) -> Iterator[tuple[set[str], set[str], bool]]:
    """Yield for each statement the local names that it reads and assigns, and whether it may write into the first."""
    loaded, writes = set[str](), False
    for each in dis.get_instructions(function):
        # From Python 3.13 on, one instruction may load or store two names.
        names = each.argval if isinstance(each.argval, tuple) else (each.argval,)
        names = names if "FAST" in each.opname or "DEREF" in each.opname else ()
        stores = each.opname.count("STORE")
        keywords = function.__code__.co_consts[each.arg] if each.opname in ("KW_NAMES", "LOAD_CONST") else ()
        writes |= isinstance(keywords, tuple) and "out" in keywords
        writes |= each.opname in ("STORE_SUBSCR", "STORE_SLICE", "POP_TOP")  # The last ends a call for its effect.
        writes |= each.opname == "BINARY_OP" and each.argrepr.endswith("=")
        if each.opname.startswith(_STATEMENT_ENDS):
            yield loaded, {*names[:stores]}, writes
            loaded, writes = set(), False
        loaded.update(names[stores:])
