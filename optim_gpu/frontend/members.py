"""The parameters of all the optimizers in a `Combined`: their keys, and the checks that they share no memory."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import TypeAlias

from ..arrays.descriptors import Array, Descriptors, describe, packed, unpacked
from ..engine.stages import Step
from ..errors import shown
from ..options import Key
from ..plan.checks import OverlapIndex, check_disjoint, reaches, spans_of
from . import Controller
from .keys import Keys

#: Parameters, each as its optimizer's number and its key there.
Order: TypeAlias = Sequence[tuple[int, Key]]


class MemberIndex:
    """Finds each key's optimizer, and checks for overlap between optimizers, since an engine checks only its own.

    It is valid until one of them has other parameters.
    """

    def __init__(
        self, controllers: Sequence[Controller], replaced: tuple[int, Key, Array] | None = None, order: Order = ()
    ) -> None:
        """Raises if names repeat or weights overlap. `replaced` is an optimizer's number, a key, and its next array.

        The parameters in `order` come first, and the others follow optimizer by optimizer.
        """
        self._controllers, self._caches = controllers, [weakref.ref(each.engine.cache) for each in controllers]
        owned = [[(number, key) for key in each.groups.params.keys] for number, each in enumerate(controllers)]
        ranks = {place: at for at, place in enumerate(dict.fromkeys(chain(order, *owned)))}
        #: For each optimizer, its parameters' positions among all.
        self.positions = [[ranks[place] for place in own] for own in owned]
        #: By a key among all: the optimizer's number, and its own key. Positions count through all of them.
        self.places: dict[Key, tuple[int, Key]] = {}
        for number, key in ranks:
            if key in self.places and isinstance(key, str):
                raise ValueError(f"params: expected each name once, found {shown(key)} in two of the optimizers")
            self.places[key if isinstance(key, str) else len(self.places)] = number, key
        by_device: dict[int, dict[str, Array]] = {each.engine.backend.device: {} for each in controllers}
        for number, each in enumerate(controllers):
            for key, array in zip(each.groups.params.keys, each.groups.params.arrays.owners, strict=True):
                weights = replaced[2] if replaced and replaced[:2] == (number, key) else array
                by_device[each.engine.backend.device][f"parameter {key!r} of optimizers[{number}]"] = weights
        self.keys = Keys()
        self.keys.add_keys(self.places)
        self.keys.reordered = any(each.groups.keys.reordered for each in controllers)
        self.weights = {device: _Weights(named) for device, named in by_device.items()}
        self._cleared: object = None  #: the gradients that last passed. Bound ones come as the same lists again

    def is_current(self) -> bool:
        return all(cache() is each.engine.cache for cache, each in zip(self._caches, self._controllers, strict=True))

    def check_gradients(self, steps: Sequence[Step]) -> None:
        """Refuse a gradient that overlaps any optimizer's weights, or another gradient where one is zeroed."""
        found = [(step.grads.addresses, step.grads.layouts, step.engine.cache.zeroed_if_any) for step in steps]
        if found != self._cleared:
            for device, weights in self.weights.items():
                weights.check_apart([step for step in steps if step.engine.backend.device == device])
            self._cleared = found


class _Weights:
    """All weights on one device."""

    def __init__(self, named: Mapping[str, Array]) -> None:
        self._names = list(named)
        self._arrays = arrays = describe([*named.values()], self._names.__getitem__, lambda _: False)
        check_disjoint(arrays, reaches(arrays.layouts), [True] * len(named), self._names.__getitem__)
        self._index = OverlapIndex(spans_of(arrays.layouts), arrays.addresses)

    def check_apart(self, steps: Sequence[Step]) -> None:
        parts = [step.grads for step in steps]
        addresses = unpacked(b"".join(packed(part.addresses) for part in parts))
        owners, layouts = [x for part in parts for x in part.owners], [x for part in parts for x in part.layouts]
        grads = Descriptors(owners, layouts, addresses)
        zeroed = [flag for step in steps for flag in step.engine.cache.zeroed]
        if not self._index.clears(grads, spans_of(grads.layouts), any(zeroed)):
            names, arrays = ["a gradient"] * len(zeroed) + self._names, grads.followed_by(self._arrays)
            check_disjoint(arrays, reaches(arrays.layouts), zeroed + [True] * len(self._names), names.__getitem__)
