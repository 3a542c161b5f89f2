"""Notices when tensors have moved or changed their layout. With small ones, this is most of a step's time."""

from __future__ import annotations

import weakref
from collections import UserList
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from itertools import compress
from operator import getitem
from typing import Any

import torch
from torch import Tensor

from ..arrays import scan
from ..arrays.changes import Comparison, CompiledTracker, Tracker
from ..arrays.descriptors import ABSENT, Array, Layout
from ..backends.native.backend import runtime
from ..errors import BuildError
from .tensors import view

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def scans_for(tensors: Sequence[Tensor], may_compile: bool) -> scan.Scans | None:
    """The compiled scans, if they can read these. That takes a compiler, and torch's DLPack exchange API."""
    exchange = getattr(Tensor, "__dlpack_c_exchange_api__", None)
    if not (may_compile and exchange and {*map(type, tensors)} <= {*_PLAIN_TYPES}):
        return None
    with suppress(BuildError):
        runtime()
    return scan.compiled if scan.compiled and scan.compiled.know_tensors(*_PLAIN_TYPES, exchange) else None


def tensor_tracker(length: int, scans: scan.Scans | None) -> Tracker:
    return _DlpackTracker(length, scans) if scans else _GuardTracker(length)


class _DlpackTracker(CompiledTracker):
    """DLPack does not show that a tensor is lazily negated or conjugated."""

    _any_complex = False

    def _marks_of(self, arrays: tuple[Any, ...]) -> list[Any]:
        self._any_complex |= any(each is not None and each.is_complex() for each in arrays)
        return super()._marks_of(arrays)

    def _compare(self, arrays: tuple[Any, ...], marks: list[Any], layouts: list[Layout | None]) -> Comparison:
        found = super()._compare(arrays, marks, layouts)
        lazy = any(map(Tensor.is_neg, compress(arrays, found[1])))
        if lazy or (self._any_complex and any(map(Tensor.is_conj, compress(arrays, found[1])))):
            return Tracker._compare(self, arrays, marks, layouts)
        return found


class _GuardTracker(Tracker):
    """A tensor's mark is a test of it. One test of them all is quicker, while all are there and pass."""

    _whole: tuple[object, Callable[..., bool], int] | None = None  #: the marks that it is for, and the empty tensors

    def _marks_of(self, arrays: tuple[Any, ...]) -> list[Any]:
        return [None if each is None else _test_of(each) for each in arrays]

    def _compare(self, arrays: tuple[Any, ...], marks: list[Any], layouts: list[Layout | None]) -> Comparison:
        known, test, empty = self._whole or (None, bool, 0)
        if known is marks and test(*arrays) and (addresses := list(map(Tensor.data_ptr, arrays))).count(0) == empty:
            return addresses, layouts, []
        addresses, present, others = [ABSENT] * len(arrays), layouts.copy(), []
        for at, (tensor, mark) in enumerate(zip(arrays, marks, strict=True)):
            # A tensor's memory may have been freed.
            if mark and tensor is not None and mark(tensor) and ((address := tensor.data_ptr()) or not tensor.numel()):
                addresses[at] = address
            else:
                present[at] = None
                others += [at] * (tensor is not None)
        if known is not marks and all(present):
            self._whole = marks, _test_of(*arrays), addresses.count(0)
        return addresses, present, others


def _test_of(*tensors: Tensor) -> Callable[..., bool]:
    """torch.compile's own test is ten times as quick as `_look`, but it is private."""
    try:
        guards = torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        check: Callable[..., bool] = guards.check
    except (AttributeError, TypeError):
        looks = list(map(_look, tensors))
        return lambda *others: list(map(_look, others)) == looks
    return check


def _look(tensor: object) -> object:
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
        return None
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.is_conj(), tensor.is_neg()


class Views(UserList[Array]):
    """Tensors among its items come out as arrays. Most steps need only their addresses."""

    def __getitem__(self, at: Any) -> Array:
        return view(item) if isinstance(item := self.data[at], Tensor) else item


class StateTracker:
    """A cheaper tracker for the tensors in entries of `optimizer.state`, and for some `others`.

    The same tensor at the same address is taken to have its layout still. Holding the tensors or their storages would
    keep state on a device that its owner has moved it from.
    """

    def __init__(
        self,
        entries: Sequence[dict[str, Any]],
        names: Collection[str],
        local: Callable[[list[Any]], list[Any]],
        others: list[Tensor],
        scans: scan.Scans | None,
    ) -> None:
        self._entries = [entry for entry in entries for name in entry if name in names]
        self._names = [name for entry in entries for name in entry if name in names]
        self._local, self._others, self._freed = local, others, list[object]()
        tensors = self._tensors()
        self._scan = scans.places if scans and scans.places(tuple(tensors)) is not None else None
        self._places = self._where(tensors)
        watched = [*tensors, *(each.untyped_storage() for each in local(tensors))]
        self._alive = [weakref.ref(each, self._freed.append) for each in watched]

    def _tensors(self) -> list[Any]:
        return [*map(getitem, self._entries, self._names), *self._others]

    def _where(self, tensors: list[Any]) -> object:
        if self._scan:
            return self._scan(tuple(tensors))
        return list(map(id, tensors)), list(map(Tensor.data_ptr, self._local(tensors)))

    def finds_unchanged(self) -> bool:
        try:
            return not self._freed and self._where(self._tensors()) == self._places
        except (KeyError, TypeError, RuntimeError):  # It is gone, or no strided tensor.
            return False
