"""What an optimizer keeps from step to step, and the mappings through which callers reach them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from .arrays import Array, Descriptors, Layout, describe
from .backends.base import AVERAGE_USED, RULE_STATE_USED, STEPS, USED, Backend, Ledger, in_every_part
from .checks import check_array, check_count, check_match, check_scale
from .geometry import packed_like
from .options import Key
from .rule import AVERAGE, Options, Rule, State
from .scaler import LossScaler
from .settings import Settings


class StateStore(Mapping[Key, "ParamState"]):
    """`opt.state`: each parameter's state by its key. Memory is taken at the first gradient."""

    def __init__(self, rule: Rule, backend: Backend, grad_scale: object) -> None:
        self.rule, self.backend = rule, backend
        self.positions: Mapping[Key, int] = {}
        #: For each of the rule's states, the arrays by their parameter's position.
        self.arrays: dict[str, dict[int, Array]] = {state.name: {} for state in rule.all_states}
        #: The arrays that a loaded checkpoint lacked. Like new ones, they get their first values at their first use.
        self.reset: set[tuple[str, int]] = set()
        self.counts: Array | None = None
        self.calls = 0  #: of `step`, which schedules go by
        self.scaler = grad_scale if isinstance(grad_scale, LossScaler) else None
        self.scaling = self.scaler._copy_to(backend) if self.scaler else None
        given = self.scaling.scale if self.scaling else grad_scale
        self.grad_scale = 1.0 if given is None else check_scale(given, backend.device)

    def __getitem__(self, key: Key) -> ParamState:
        return ParamState(self, key, self.positions[key])

    def __iter__(self) -> Iterator[Key]:
        return iter(self.positions)

    def __len__(self) -> int:
        return len(self.positions)

    def __repr__(self) -> str:
        return f"<state of {len(self)} parameters>"

    def provide(self, params: Descriptors, stepped: Mapping[int, Settings]) -> Descriptors:
        """Make what these parameters lack. Return the state that they use, as a plan's operands."""
        operands: list[Array] = []
        for k, state in enumerate(self.rule.all_states):
            arrays = self.arrays[state.name]
            users = {at: settings for at, settings in stepped.items() if settings.needs[k]}
            lacking: dict[float, dict[int, Layout]] = {}
            for at, settings in users.items():
                if (state.name, at) in self.reset:
                    self.start_again(state, at, settings.options, params.owners[at])
                    self.reset.remove((state.name, at))
                if at not in arrays and (layout := params.layouts[at]):
                    lacking.setdefault(state.first_value(settings.options), {})[at] = layout_of(state, layout)
            for start, layouts in lacking.items():
                made = self.backend.allocate(list(layouts.values()), start, [params.addresses[at] for at in layouts])
                for at, array in zip(layouts, made, strict=True):
                    if state is AVERAGE:  # The first step may be skipped, or reach only some rows.
                        self.backend.copy(array, params.owners[at])
                    arrays[at] = array
            operands += [arrays[at] if at in users else None for at in range(len(self))]
        return describe(operands, lambda _: "state", lambda _: True)

    def start_again(self, state: State, at: int, options: Options, weights: Array) -> None:
        array = self.arrays[state.name][at]
        if state is AVERAGE:
            self.backend.copy(array, weights)
        else:
            array.fill(in_every_part(state.first_value(options), array.dtype))

    def grow_counts(self) -> Array:
        """The counts, with a row for every parameter. A program that held the old ones is stale."""
        if self.counts is None or len(self.counts) < len(self):
            counts = self.backend.new((len(self), 2), "int64")
            if self.counts is not None:
                counts[: len(self.counts)] = self.counts
            self.counts = counts
        return self.counts

    @cached_property
    def outcome(self) -> tuple[Array, Array]:
        """The last step's gradient norm, and whether it was skipped."""
        with self.backend.active():
            return self.backend.new((), "float64"), self.backend.new((), "bool")

    def clear_outcome(self) -> None:
        for array in vars(self).get("outcome", ()):  # which starts as zeros
            array.fill(0)

    def ledger(self, measured: bool, skip_nonfinite: bool) -> Ledger:
        grad_norm, skipped = self.outcome if measured else (None, None)
        return Ledger(self.grow_counts(), skip_nonfinite, grad_norm, skipped, self.scaling)


def layout_of(state: State, param: Layout) -> Layout:
    return ((), (), np.dtype(np.float64), param[3]) if state.scalar else packed_like(param)


def used_bit(name: str) -> int:
    """The bit of a parameter's count that says whether a step has written this state."""
    return AVERAGE_USED if name == AVERAGE.name else RULE_STATE_USED


class ParamState(Mapping[str, Any]):
    """One parameter's live state arrays by name, and its count under "step".

    Assigning a count or an array writes its value through; the arrays themselves never change.
    """

    def __init__(self, store: StateStore, key: Key, position: int) -> None:
        self._store, self._key, self._at = store, key, position

    def __getitem__(self, name: str) -> Any:
        store = self._store
        if name != "step":
            if name not in self:
                raise KeyError(name)
            return store.arrays[name][self._at]
        if store.counts is None or self._at >= len(store.counts):
            return 0
        with store.backend.active():
            store.backend.wait()
            return int(store.counts[self._at, STEPS])

    def __setitem__(self, name: str, value: Any) -> None:
        backend, label = self._store.backend, f"state[{self._key!r}][{name!r}]"
        if name == "step":
            count = check_count(label, value, 0)
            with backend.active():
                backend.wait()  # on both sides, since steps may run on other streams
                self._store.grow_counts()[self._at, STEPS] = count
                backend.wait()
            return
        if name not in self:
            raise ValueError(f"{label}: expected one of {list(self)}; state is made at a parameter's first gradient")
        live = self[name]
        (_, given), (lead, layout), *_ = describe([live, value], lambda _: label, lambda _: False)
        if lead is None or layout is None:
            raise TypeError(f"{label}: expected an array, found None")
        check_array(layout, backend.device, False, lambda _: label, 0)
        check_match(layout, lead, False, lambda _: label, 0)
        with backend.active():
            backend.copy(live, given)
            # Otherwise a first step, after skipped ones, would overwrite it.
            self._store.grow_counts()[self._at, USED] |= used_bit(name)
        self._store.reset -= {(each, self._at) for each in self if used_bit(each) == used_bit(name)}

    def __contains__(self, name: object) -> bool:
        return name in self._names()

    def __iter__(self) -> Iterator[str]:
        return iter(self._names())

    def __len__(self) -> int:
        return len(self._names())

    def __repr__(self) -> str:
        return repr(dict(self))

    def _names(self) -> Sequence[str]:
        return ["step", *(name for name, arrays in self._store.arrays.items() if self._at in arrays)]
