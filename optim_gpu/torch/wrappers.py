"""What wraps an optimizer or its model and keeps copies of the weights: ZeroRedundancyOptimizer and FSDP."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from . import shards


def zero_under_construction() -> Any:
    """The ZeroRedundancyOptimizer of several ranks that is making its local optimizer in this call, or None.

    It tells that optimizer nothing of itself, not even its process group, so it is looked for among the callers.
    """
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    frame: Any = sys._getframe(1)
    while module and (frame := frame.f_back):
        caller = frame.f_locals.get("self") if frame.f_globals is vars(module) else None
        if isinstance(caller, module.ZeroRedundancyOptimizer) and caller.world_size > 1:
            return caller
    return None


def check_model(call: str, model: Any, params: Sequence[Tensor]) -> None:
    """Sharded weights can be swapped only with their model at hand."""
    if model is not None and not isinstance(model, torch.nn.Module):
        raise TypeError(f"{call}: expected a torch.nn.Module as the model, found {type(model).__name__}")
    if not (sharded := [*filter(shards.is_distributed, params), *shards.flat_shards(params)]):
        return
    if model is None:
        raise ValueError(
            f"{call}: expected the model, as in opt.{call}(model), since its parameters are sharded, and FSDP "
            "would go on using the weights that it has gathered"
        )
    _reshard(model)
    if not {*map(id, sharded)} <= {*map(id, model.parameters())}:
        raise ValueError(f"{call}: expected the whole model, found one that lacks some of this optimizer's parameters")


@contextmanager
def swapping_weights(model: Any, zero: Any) -> Iterator[None]:
    """A block that writes other values into the weights. No copy of the old ones is used after it."""
    if model is not None:
        _reshard(model)
        if torch.cuda.is_initialized() and any(shards.local(param).is_pinned() for param in model.parameters()):
            torch.cuda.synchronize()  # FSDP may still be uploading offloaded weights.
    yield
    if zero is not None:
        zero._sync_params()


def _reshard(model: torch.nn.Module) -> None:
    """The root module keeps its gathered weights after a forward pass, and others may."""
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is None:
        return
    for module in model.modules():
        if isinstance(module, fsdp.FSDPModule):
            module.reshard()
        elif isinstance(module, fsdp.FullyShardedDataParallel):  # It has no public way.
            handle = module._handle
            if handle and handle.uses_sharded_strategy and not handle.needs_unshard():
                handle.reshard(free_unsharded_flat_param=True)
