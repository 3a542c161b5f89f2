"""Refuses memory that two optimizers of a `Combined` share. Each engine checks only its own arrays."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from ..arrays.descriptors import Array, Descriptors, describe
from ..backends.base import Backend
from ..plan.checks import OverlapIndex, check_disjoint, reaches, spans_of
from .engine import Engine


class _Weights(NamedTuple):
    """Those on one device."""

    arrays: Descriptors
    names: list[str]
    places: OverlapIndex


class Memory:
    def __init__(self, engines: Sequence[Engine], replaced: tuple[Engine, int, Array] | None = None) -> None:
        """Raises if weights overlap. `replaced` is an engine, a position, and the array that is to stand there."""
        self._weights: dict[int, _Weights] = {}
        for device in {engine.backend.device for engine in engines}:
            names, owners = [], []
            for number, engine in enumerate(engines):
                for at, key in enumerate(engine.params.keys if engine.backend.device == device else ()):
                    names.append(f"parameter {key!r} of optimizers[{number}]")
                    is_new = replaced and replaced[:2] == (engine, at)
                    owners.append(replaced[2] if replaced and is_new else engine.params.arrays.owners[at])
            arrays = describe(owners, names.__getitem__, lambda _: False)
            check_disjoint(arrays, reaches(arrays.layouts), [True] * len(names), names.__getitem__)
            self._weights[device] = _Weights(arrays, names, OverlapIndex(spans_of(arrays.layouts), arrays.addresses))
        #: Each engine's gradients so far in this step, with their device and whether each is zeroed.
        self._grads: list[tuple[int, Descriptors, Sequence[bool] | None]] = []
        #: What each turn of the last step was checked with. Bound gradients come as the same lists again.
        self._cleared: list[tuple[object, ...]] = []

    def check_gradients(self, backend: Backend, grads: Descriptors, written: Sequence[bool] | None) -> None:
        """Against all weights, and against the earlier engines' gradients where either side is zeroed."""
        turn, looks = len(self._grads), (grads.addresses, grads.layouts, written)
        self._grads.append((backend.device, grads._replace(selections={}), written))
        if self._cleared[turn : turn + 1] == [looks] or not (weights := self._weights.get(backend.device)):
            return
        del self._cleared[turn:]
        there = [each[1:] for each in self._grads if each[0] == backend.device]
        zeroes = any(flags for _, flags in there)
        arrays = reduce(Descriptors.followed_by, [each for each, _ in (there if zeroes else there[-1:])])
        if not weights.places.clears(arrays, spans_of(arrays.layouts), zeroes):
            flags = [x for each, own in (there if zeroes else there[-1:]) for x in own or [False] * len(each.layouts)]
            names, arrays = ["a gradient"] * len(flags) + weights.names, arrays.followed_by(weights.arrays)
            check_disjoint(arrays, reaches(arrays.layouts), flags + [True] * len(weights.names), names.__getitem__)
        self._cleared.append(looks)

    def forget_gradients(self) -> None:
        self._grads = []
