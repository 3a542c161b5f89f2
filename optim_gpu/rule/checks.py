"""Checks that the parts of a rule's declaration go together."""

from __future__ import annotations

import keyword
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ..arrays.dtypes import REALS
from ..options import OUTSIDE_GROUPS, SHARED, Option
from ..options.checks import check_count, flag, one_of, within
from ..options.names import squeezed
from .parts import REMAINDER, SCALES, State, Sums, Transform

#: The arguments and keys that stand beside a rule's options and state, or that later releases will put there.
_TAKEN = {"lr", "step", "param", "params", "grad", "grads", "update_out", "ema", "type", "param_groups"}
_TAKEN |= {*OUTSIDE_GROUPS, REMAINDER, "process_group", "self"}
_MOST_STATES = 12  #: Kernels have a bit for each operand, in 32.
_MOST_SUMS = 8


def identifier(what: str, name: Any) -> str:
    if not (isinstance(name, str) and name.isascii() and name.isidentifier()) or keyword.iskeyword(name):
        raise (ValueError if isinstance(name, str) else TypeError)(f"{what}: expected an identifier, found {name!r}")
    return name


def free(what: str, name: Any) -> str:
    if identifier(what, name) in _TAKEN:
        raise ValueError(f"{what}: expected a name that optim_gpu does not use itself, found {name!r}")
    return str(name)


def as_state(given: str | State) -> State:
    """Make a `State` whose `scalar` and `per` agree."""
    state = given if isinstance(given, State) else State(given)
    one_of("element", "row", "column", "array", "optimizer")(f"per of {state.name}", state.per)
    if state.scalar and state.per not in ("element", "array"):
        raise ValueError(f"state {state.name}: expected scalar=False beside per={state.per!r}")
    return state._replace(scalar=True, per="array") if state.scalar or state.per == "array" else state


def check_names(options: Collection[str], conventions: Mapping[str, Mapping[str, Any]], **naming: Any) -> None:
    """Check the options' names, and that each argument in `naming` names only options."""
    spellings = {squeezed(name): name for name in _TAKEN}
    for name in options:
        if (other := spellings.setdefault(squeezed(name), name)) != name:
            raise ValueError(f"options: expected names that differ in more than case or _, found {other} and {name}")
    for convention, defaults in conventions.items():
        SHARED["convention"].check("conventions", convention)
        naming[f"conventions[{convention!r}]"] = defaults.keys() - {"lr"}
    for argument, names in naming.items():
        if unknown := {*names} - {*options}:
            raise ValueError(f"{argument}: expected the name of an option, found {unknown.pop()!r}")


def check_states(states: Sequence[State], options: Collection[str]) -> None:
    if len(states) > _MOST_STATES:
        raise ValueError(f"states: expected at most {_MOST_STATES}, found {len(states)}")
    names: list[str] = []
    for state in states:
        if free("states", state.name) in (*names, *options):
            raise ValueError(f"states: expected a name that no other state or option has, found {state.name!r}")
        if {state.name + SCALES, state.name.removesuffix(SCALES)} & {*names}:
            raise ValueError(f"states: expected no name that is another with {SCALES}, found {state.name!r}")
        names.append(state.name)
        _check_state(state, options)
        if state.proportional_to not in (None, *(each.name for each in states if each.per == "element")):
            raise ValueError(f"state {state.name}: expected a state for each element, found {state.proportional_to!r}")
    ranks = [{"array": 1, "optimizer": 2}.get(state.per, 0) for state in states]
    for state, rank, expected in zip(states, ranks, sorted(ranks), strict=True):
        if rank != expected or (rank and state.needed_by):
            order = "scalars last and without needed_by, and those of the whole optimizer after the others"
            raise ValueError(f"states: expected {order}; found {state.name!r}")
    if sum(state.with_mean for state in states) > 1:
        raise ValueError("states: expected with_mean for at most one, found more")


def _check_state(state: State, options: Collection[str]) -> None:
    for option in (state.needed_by, state.start if isinstance(state.start, str) and state.start != "param" else None):
        if option is not None and option not in options:
            raise ValueError(f"state {state.name}: expected the name of an option, found {option!r}")
    if not isinstance(state.start, str):
        within("a number or an option's name", lambda x: x == x)(f"start of {state.name}", state.start)
    for what, is_set, allowed in (
        ("start='param'", state.start == "param", ["element"]),
        ("only_summed", state.only_summed, ["element"]),
        ("needed_by", state.needed_by and state.is_factored, ["element"]),
        ("kept_for", state.kept_for, ["row", "column"]),
        ("with_mean", state.with_mean, ["row"]),
        ("proportional_to", state.proportional_to, ["optimizer"]),
    ):
        if is_set and state.per not in allowed:
            raise ValueError(f"state {state.name}: expected {what} only with per in {allowed}, found {state.per!r}")


def check_sums(sums: Sums | None, states: Sequence[State]) -> None:
    if any(state.per == "optimizer" for state in states) and not (sums and sums.over == "all"):
        raise ValueError("sums: expected Sums(..., over='all'), whose adapt advances the state of the whole optimizer")
    if sums is None:
        return
    if check_count("the number of sums", sums.number, 1) > _MOST_SUMS:
        raise ValueError(f"sums: expected at most {_MOST_SUMS}, found {sums.number}")
    one_of("array", "all")("over of sums", sums.over)
    flag("norms of sums", sums.norms)
    readable = ["param", *(state.name for state in states if state.per not in ("array", "optimizer"))]
    if list(sums.reads) != [name for name in readable if name in sums.reads]:
        raise ValueError(f"reads of sums: expected some of {readable} in that order, found {sums.reads!r}")


def check_transform(
    transform: Transform, options: Mapping[str, Option], states: Sequence[State], clashing: Mapping[str, object]
) -> None:
    """Check a transform, and that the rule has none of the features in `clashing`."""
    if not callable(transform.function):
        raise TypeError(f"transform: expected a function, found {type(transform.function).__name__}")
    words = options[transform.dtype].words if transform.dtype else REALS
    if not words or any(word not in REALS for word in words):
        raise ValueError(f"transform: expected the option {transform.dtype} to take words out of {[*REALS]}")
    if transform.sums is not None:
        if not isinstance(transform.sums, Sums) or transform.sums.over != "array":
            raise ValueError(f"transform: expected og.Sums over each array, or None; found {transform.sums!r}")
        check_sums(transform.sums, [each for each in states if each.per == "row"])
    across_rows = any(each.per == "column" or each.with_mean or each.kept_for for each in states)
    for name, is_set in {**clashing, "column state, with_mean or kept_for": across_rows}.items():
        if is_set:
            raise ValueError(f"transform: expected None beside {name}")
