"""int8 state in torch: which parameters can have it, and the keys of its codes and scales in a `state_dict`.

An unsharded parameter's scales are one list. On shards they have the parameter's rows, so that a checkpoint can
divide them anew. A `state_dict` then has those beside the codes, and an empty tensor in the list's place: torch's
`set_state_dict` hands a whole list to all ranks only if it finds a plain tensor there. That tensor's shape says
whether there are codes, so that `dcp.load` refuses a checkpoint of another form.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ..arrays.dtypes import PER_SCALE
from ..formats import companion_length, decoded, state_format
from ..plan.settings import Settings
from ..rule import SCALES
from . import shards
from .tensors import on_host

#: In a `state_dict`, codes stand in a dict under this key. As a tensor, torch's optimizers would take them for moments.
CODES = "int8_codes"
_ROW_SCALES = "row_scales"
_INT8 = state_format("int8")
#: The shapes of the empty tensor, beside codes and beside wider state.
_FOR_CODES, _FOR_FLOATS = (0, 2), (0,)


def settings_for(param: Tensor, settings: Settings) -> Settings:
    """A group's settings for one parameter. It keeps float32 in place of int8 if a scale would span its shards."""
    return _widened(settings) if settings.switches.state_dtype == "int8" and _cuts_blocks(param) else settings


def _cuts_blocks(param: Tensor) -> bool:
    """Whether some number of ranks would divide elements that share a scale."""
    return any(dim > 0 or math.prod(param.shape[1:]) % PER_SCALE for _, dim in shards.sharded_axes(param))


@lru_cache(maxsize=256)
def _widened(settings: Settings) -> Settings:
    narrowest = tuple((name, "float32") for name in settings.rule.compactable)
    return replace(settings, switches=settings.switches._replace(narrowest=narrowest))


def sharded_scales(scales: Tensor, param: Tensor) -> Tensor:
    """Turn the list of a shard's scales into a DTensor with the parameter's rows."""
    if not shards.sharded_axes(param):
        return scales
    row = math.prod(param.shape[1:]) // PER_SCALE, 2
    return shards.shard_of(scales.view(len(shards.local(param)), *row), param, (len(param), *row))


def add_keys(saved: dict[str, Any], param: Tensor, settings: Settings, unused_scales: Any) -> None:
    """Give an exported entry the keys of codes and scales, also for state that stays wider.

    torch.distributed.checkpoint loads only into the keys that it finds, and a checkpoint may have codes for that state.
    """
    if shards.is_flattened(param):
        return
    for name in saved.keys() & settings.rule.compactable:
        values = without_wrapper(saved[name])
        is_wide = settings.switches.state_dtype == "int8" and name in dict(settings.switches.narrowest)
        if shards.sharded_axes(param) and name + SCALES in saved:
            saved[name] = {CODES: values, _ROW_SCALES: saved[name + SCALES]}
            saved[name + SCALES] = _zeros(_FOR_CODES, values)
        elif shards.sharded_axes(param) and is_wide:
            saved[name], saved[name + SCALES] = {CODES: values}, _zeros(_FOR_FLOATS, values)
        elif is_wide and isinstance(saved[name], Tensor):
            zeros = _zeros((companion_length(_INT8, values.numel()), 2), values)
            saved[name], saved[name + SCALES] = {CODES: values}, unused_scales.setdefault(values, zeros)


def _zeros(shape: tuple[int, ...], beside: Tensor) -> Tensor:
    with torch.inference_mode(False):
        return torch.zeros(shape, dtype=torch.uint8, device=shards.local(beside).device)


def without_wrapper(value: Any) -> Any:
    return value[CODES] if isinstance(value, Mapping) and CODES in value else value


def scales_of(value: Any, scales: Any, param: Tensor, label: str) -> Any:
    """The scales that go with some saved state: those in their own place, unless that has the empty tensor."""
    if getattr(scales, "shape", None) != _FOR_CODES or not param.numel():
        return scales
    if not (isinstance(value, Mapping) and _ROW_SCALES in value):
        raise ValueError(
            f"{label}: expected the {_ROW_SCALES} of a sharded run beside its codes, found none. broadcast_from_rank0 "
            "does not send them to an unsharded model, so load the state_dict on every rank"
        )
    return value[_ROW_SCALES]


def for_shard(codes: Tensor, scales: Tensor, param: Tensor, label: str) -> tuple[Tensor, Tensor | None]:
    """Given a shard's codes and the scales of the whole, return them with the shard's scales, or else their values."""
    _, own = shards.cuts_of(param, label)
    if not _cuts_blocks(param):
        return codes, scales.reshape(len(param), -1, 2)[own[0]].flatten(0, 1)
    whole = torch.zeros(param.shape, dtype=torch.int8, device="cpu")
    whole[own] = codes
    return torch.from_numpy(decoded(_INT8, whole.numpy(), on_host(SCALES, scales)))[own], None
