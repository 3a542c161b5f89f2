"""Notices what wraps an optimizer or its model: another `step`, GradScaler, ZeroRedundancyOptimizer and FSDP."""

from __future__ import annotations

import gc
import inspect
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from . import shards

#: The code of the wrapper that torch puts around each class's `step`, to run the hooks.
_HOOKED = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__


def has_its_own_step(optimizer: Any) -> bool:
    """Whether anything but torch's wrappers for hooks and schedulers stands around our `step`."""
    patched = vars(optimizer).get("step")
    if patched is not None:
        by_scheduler = getattr(patched, "__code__", _HOOKED).co_filename == torch.optim.lr_scheduler.__file__
        if not by_scheduler or patched.__wrapped__ is not type(optimizer).step:
            return True
    unhooked = inspect.unwrap(type(optimizer).step, stop=lambda each: getattr(each, "__code__", None) is not _HOOKED)
    return unhooked is not optimizer._our_step


class FusedUnscaling:
    """The attribute `_step_supports_amp_scaling`. As in torch, it takes ``fused=True``.

    It is also true where only the step can do the job: GradScaler refuses to unscale float16, and a step that it
    leaves out would neither zero the gradients nor meet the other ranks.
    """

    def __get__(self, optimizer: Any, owner: type) -> bool:
        if optimizer is None:
            return False
        if (given := _given_to_grad_scaler(optimizer)) is not None:
            optimizer._await_grad_scaler()
            # GradScaler gives its scale to the object that it was given. A wrapper that passes on only reads keeps it.
            if given is not optimizer or "defaults" not in vars(optimizer):
                return False
        groups = optimizer.param_groups
        if optimizer.defaults.get("fused") or vars(optimizer).get("_process_group") is not None:
            return True
        return any(x.get("zero_grad") or any(param.dtype is torch.float16 for param in x["params"]) for x in groups)


def _given_to_grad_scaler(optimizer: object) -> object:
    """The optimizer, or its wrapper, that `GradScaler.step` is about to step or skip. None if another caller asks."""
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if frame.f_code.co_name == "step" and "_step_supports_amp_scaling" in frame.f_code.co_consts:
            return frame.f_locals.get("optimizer", optimizer)
    return None


def grad_scalers() -> WeakSet[Any]:
    """All GradScalers in the process. Nothing leads from a gradient to its scale, so this searches the heap."""
    kinds = [torch.amp.GradScaler]
    for kind in kinds:
        kinds += kind.__subclasses__()
    return WeakSet(each for each in gc.get_referrers(*kinds) if type(each) in kinds)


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
    """Check the model of a call that swaps the weights. Sharded weights need it."""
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
    """Free FSDP's gathered weights, which the root module keeps after a forward pass, and others may."""
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is None:
        return
    for module in model.modules():
        if isinstance(module, fsdp.FSDPModule):
            module.reshard()
        elif isinstance(module, fsdp.FullyShardedDataParallel):  # It has no public way.
            handle = module._handle
            if handle and handle.uses_sharded_strategy and not handle.needs_unshard():
                handle.reshard(free_unsharded_flat_param=True)
