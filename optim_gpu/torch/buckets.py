"""The engines of `step_in_backward`: one for each *bucket*, which is some parameters whose gradients come in turn."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from .device import DeviceEngine, StepInputs
from .engines import Engines
from .entries import Param, conform_all
from .holder import Holder
from .options import GroupValues

if TYPE_CHECKING:
    from .optimizer import FusedOptimizer


class Buckets(Engines):
    """Parameters join a bucket when they are first stepped, and stay in it. So later steps find their plans."""

    def _make_engines(self, optimizer: Holder, params: Sequence[Param], values: Sequence[GroupValues]) -> None:
        """Make none yet, and check now all that making one would."""
        trained = [each for each in params if each.tensor.requires_grad or each.tensor.grad is not None]
        for param in trained:
            self._checked_device(param)
        conform_all([each for each in trained if each.entry])
        self._idle, self._on_meta = [], []
        self._bucket_of: dict[Tensor, DeviceEngine] = {}
        self.members: dict[DeviceEngine, list[Tensor]] = {}
        self.bucket_bytes: int | None = None  #: the size that they were filled to

    def bucket_of(self, param: Tensor) -> DeviceEngine | None:
        return self._bucket_of.get(param)

    def step_some(self, optimizer: FusedOptimizer, params: Sequence[Tensor], given: StepInputs) -> None:
        """Step these parameters, which are all in one bucket, or else get a new one on each device."""
        if params[0] not in self._bucket_of:
            self._add_buckets(optimizer, params)
        for bucket in dict.fromkeys(map(self._bucket_of.__getitem__, params)):
            chosen = {*params}
            grads = [tensor.grad if tensor in chosen else None for tensor in self.members[bucket]]
            self._given, self._stepping = given._replace(masks=optimizer._own_masks(params)), []
            self._step_on(bucket, grads)
            self._finish()
        self._records.outcome = None  # It has the norm of the last bucket alone.

    def _add_buckets(self, optimizer: Holder, tensors: Sequence[Tensor]) -> None:
        """Make an engine for those on each device."""
        values, chosen = optimizer._checked_options(self._groups.given, self._keys), {*tensors}
        by_device: dict[int, list[Param]] = {}
        for param in optimizer._params(optimizer.param_groups, values):
            if param.tensor in chosen:
                by_device.setdefault(self._checked_device(param), []).append(param)
        for params in by_device.values():
            bucket = self._add_engine(optimizer, params, values, shares_norm=False)
            self.members[bucket] = [each.tensor for each in params]
            self._bucket_of |= dict.fromkeys(self.members[bucket], bucket)
        self._note_entries()
