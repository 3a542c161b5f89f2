"""Notices when tensors are no longer laid out as they were, at little cost for each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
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
