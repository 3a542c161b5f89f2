"""Notices when tensors have moved or changed their layout. With small ones, this is most of a step's time."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Sequence
from operator import getitem
from typing import Any

import torch
from torch import Tensor


class Watch:
    """It holds no reference to the tensors."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._looks, self._quick = list(map(_look, tensors)), _quick_check(tensors)

    def addresses(self, tensors: Sequence[Any]) -> list[int] | None:
        """Theirs, if they have the first ones' shapes, strides, dtypes and devices."""
        if len(tensors) == len(self._looks) and (self._quick(*tensors) or list(map(_look, tensors)) == self._looks):
            return list(map(Tensor.data_ptr, tensors))
        return None


class Kept:
    """A cheaper watch on the tensors in entries of `optimizer.state`.

    The same tensor at the same address is taken to have its layout still. Holding the tensors or their storages would
    keep state on a device that its owner has moved it from.
    """

    def __init__(
        self, entries: Sequence[dict[str, Any]], names: Collection[str], local: Callable[[list[Any]], list[Any]]
    ) -> None:
        self._entries = [entry for entry in entries for name in entry if name in names]
        self._names = [name for entry in entries for name in entry if name in names]
        self._local, self._freed = local, list[object]()
        self._places = self._where(tensors := self._tensors())
        watched = [*tensors, *(each.untyped_storage() for each in local(tensors))]
        self._alive = [weakref.ref(each, self._freed.append) for each in watched]

    def _tensors(self) -> list[Any]:
        return list(map(getitem, self._entries, self._names))

    def _where(self, tensors: list[Any]) -> tuple[list[int], list[int]]:
        return list(map(id, tensors)), list(map(Tensor.data_ptr, self._local(tensors)))

    def in_place(self) -> bool:
        try:
            return not self._freed and self._where(self._tensors()) == self._places
        except (KeyError, TypeError, RuntimeError):  # It is gone, or no strided tensor.
            return False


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
