"""Makes, views and copies the tensors of `optimizer.state` for the engine."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import backends
from ..arrays.descriptors import Array
from ..arrays.dtypes import DType, named
from ..arrays.layouts import Layout, c_order
from ..backends.base import in_every_part
from ..engine.entry import Entry, Memory
from ..plan.operands import operands_of
from ..rule import Rule
from . import codes, shards
from .tensors import device_number, empty, on_host, state_view, tensor_over, torch_dtype


class TensorMemory(Memory):
    """State is torch's tensors, sharded as their parameters are. The engine steps views of them."""

    exposed = False

    def allocate(self, name: str, wanted: Sequence[tuple[Any, Layout]], value: float) -> list[Any]:
        made = []
        for param, layout in wanted:
            tensor = empty(paired(layout))
            state_view(name, tensor).fill(in_every_part(value, layout.dtype))
            made.append(sharded_like(name, tensor, param, self.rule))
        return made

    def enter(self, state: dict[str, Any], made: Mapping[str, Any]) -> None:
        """Add new state, and a count if there is none. It is one update, so that nothing leaves half a state."""
        count = {} if "step" in state else {"step": empty(c_order((), named("int64"), self.backend.device)).zero_()}
        state.update({**count, **made})

    def view(self, name: str, kept: Any) -> Array:
        array = state_view(name, shards.local(kept))
        return array.reshape(-1) if array.dtype == np.uint16 else array  # A shard's scales have its rows.

    settings_for = staticmethod(codes.settings_for)

    def copy(self, target: Any, source: Any) -> None:
        target.detach().copy_(source.detach())

    def fill(self, kept: Any, value: float) -> None:
        tensor = shards.local(kept)
        if tensor.dtype == torch.uint8:  # pairs of bytes
            tensor[..., 0], tensor[..., 1] = int(value) & 0xFF, int(value) >> 8
        else:
            tensor.fill_(complex(value, value) if tensor.is_complex() else value)

    def copies(self, kept: Sequence[Any]) -> list[Any]:
        return [tensor.detach().clone() for tensor in kept]

    def converted(self, kept: Any, dtype: DType) -> Any:
        return kept.detach().to(torch_dtype(dtype), copy=True)

    def download(self, name: str, kept: Any) -> Array:
        return on_host(name, shards.local(kept))

    @staticmethod
    def for_transform(array: Array) -> Tensor:
        """View an array as a tensor. It goes by the bits, since not every library hands over bfloat16."""
        return tensor_over(array.view(f"int{8 * array.itemsize}")).view(torch_dtype(array.dtype))


def entry_of(rule: Rule, param: Tensor, state: dict[str, Any]) -> Entry:
    """A parameter and its dict in `optimizer.state`, for an edit between steps."""
    return Entry(TensorMemory(rule, backends.for_copies(device_number(shards.local(param)))), param, state)


def paired(layout: Layout) -> Layout:
    """Lay 16-bit integers out as pairs of bytes along a last axis, since neither gloo nor NCCL can send them."""
    shape, strides, dtype, device = layout
    return Layout((*shape, 2), (*strides, 1), named("uint8"), device) if dtype.name.endswith("int16") else layout


def sharded_like(name: str, tensor: Tensor, param: Tensor, rule: Rule) -> Tensor:
    """Shard state as its parameter is, if it has a number for each weight, row or column."""
    if (extent := operands_of(rule).kept[name].extent) in ("row", "column"):
        return shards.shard_of(tensor, param, shards.whole_shape(tensor, param))
    if extent == "scale":
        return codes.sharded_scales(tensor, param)
    return shards.shard_of(tensor, param) if extent == "element" else tensor
