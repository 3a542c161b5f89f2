"""Decides whether `torch.amp.GradScaler` leaves unscaling and skipping to the step."""

from __future__ import annotations

import sys
from typing import Any


class FusedUnscaling:
    """The attribute `_step_supports_amp_scaling`. As in torch, it takes ``fused=True``.

    It is also true where a step must run even when it is skipped: to zero the gradients, or to meet other ranks.
    """

    def __get__(self, optimizer: Any, owner: type) -> bool:
        # GradScaler gives its scale to the object that it asks. A wrapper that passes on only reads would keep it.
        forwarded = sys._getframe(1).f_code.co_name in ("__getattr__", "__getattribute__")
        if optimizer is None or "defaults" not in vars(optimizer) or forwarded:
            return False
        zeroes = any(group.get("zero_grad") for group in optimizer.param_groups)
        return bool(optimizer.defaults.get("fused") or zeroes or optimizer._process_group is not None)
