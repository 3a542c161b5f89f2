"""Notices when tensors have moved or changed their layout. With small ones, this is most of a step's time."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Sequence
from operator import getitem
from typing import Any

import torch
from torch import Tensor

from ..arrays.changes import Change, Tracker
from ..arrays.descriptors import ABSENT, Array, Descriptors
from .tensors import layout_of, view


class TensorTracker(Tracker):
    """Some of the tensors may be None."""

    def __init__(self, tensors: Sequence[Any]) -> None:
        self._present = [at for at, tensor in enumerate(tensors) if tensor is not None]
        present = [tensors[at] for at in self._present]
        self._looks, self._quick = list(map(_look, present)), _quick_check(present)
        addresses = [ABSENT if tensor is None else tensor.data_ptr() for tensor in tensors]
        self._empty = addresses.count(0)
        super().__init__(Descriptors((), [None if each is None else layout_of(each) for each in tensors], addresses))

    def recognise(self, arrays: Sequence[Any]) -> Descriptors | None:
        present = arrays
        if len(self._present) < len(arrays):
            if [at for at, tensor in enumerate(arrays) if tensor is not None] != self._present:
                return None
            present = [arrays[at] for at in self._present]
        if not (self._quick(*present) or list(map(_look, present)) == self._looks):
            return None
        addresses = list(map(Tensor.data_ptr, present))
        if addresses.count(0) != self._empty:  # A tensor's memory may have been freed.
            return None
        if present is not arrays:
            by_position = dict(zip(self._present, addresses, strict=True))
            addresses = [by_position.get(at, ABSENT) for at in range(len(arrays))]
        return Descriptors(_Views(arrays), self._first, addresses)


class _Views(Sequence[Array]):
    """Most steps need only the addresses."""

    def __init__(self, tensors: Sequence[Tensor | None]) -> None:
        self._tensors = tensors

    def __len__(self) -> int:
        return len(self._tensors)

    def __getitem__(self, at: Any) -> Array:
        return None if (tensor := self._tensors[at]) is None else view(tensor)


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
    ) -> None:
        self._entries = [entry for entry in entries for name in entry if name in names]
        self._names = [name for entry in entries for name in entry if name in names]
        self._local, self._others, self._freed = local, others, list[object]()
        self._places = self._where(tensors := self._tensors())
        watched = [*tensors, *(each.untyped_storage() for each in local(tensors))]
        self._alive = [weakref.ref(each, self._freed.append) for each in watched]

    def _tensors(self) -> list[Any]:
        return list(map(getitem, self._entries, self._names)) + self._others

    def _where(self, tensors: list[Any]) -> tuple[list[int], list[int]]:
        return list(map(id, tensors)), list(map(Tensor.data_ptr, self._local(tensors)))

    def change(self) -> Change:
        try:
            same = not self._freed and self._where(self._tensors()) == self._places
        except (KeyError, TypeError, RuntimeError):  # It is gone, or no strided tensor.
            return Change.LAYOUT
        return Change.NOTHING if same else Change.ADDRESSES


def _look(tensor: object) -> object:
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
        return None
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.is_conj(), tensor.is_neg()


def _quick_check(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """torch.compile's own test, which is ten times as quick as `_look`. It is private, so only its yes counts."""
    try:
        guards = torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        check: Callable[..., bool] = guards.check
    except (AttributeError, TypeError):
        return lambda *tensors: False
    return check
