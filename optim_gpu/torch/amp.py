"""Decides whether `torch.amp.GradScaler` leaves unscaling and skipping to the step."""

from __future__ import annotations

import sys
from typing import Any

import torch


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
