"""The engines of `step_in_backward`: one for each *bucket*, which is some parameters whose gradients come in turn."""

from __future__ import annotations

import gc
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from . import shards
from .device import DeviceEngine, StepInputs
from .engines import Engines
from .entries import Param, conform_all
from .holder import Holder
from .options import GroupValues
from .wrappers import grad_scalers

if TYPE_CHECKING:
    from .optimizer import FusedOptimizer


class Place:
    """A parameter and its bucket. It joins one when it is first stepped, and stays, so later steps find their plans."""

    def __init__(self, param: Param) -> None:
        tensor = param.tensor
        self.tensor, self.label = tensor, param.label
        self.bucket: DeviceEngine | None = None
        ranks = math.prod(tensor.device_mesh.size(axis) for axis, _ in shards.sharded_axes(tensor))
        #: The bytes of its gradient. For a shard that is the mean over the ranks, which must all decide alike.
        self.size: int = tensor.numel() * tensor.element_size() // ranks
        #: Whether its gradient is reduced when its hook runs, as under FSDP2. Offloaded weights may be on their way.
        self.is_reduced_early = (
            shards.is_distributed(tensor) and shards.local(tensor).device.type == tensor.device_mesh.device_type
        )


class Buckets(Engines):
    """Follows the groups and the state as `Engines` does, and steps by `step_some`."""

    def _make_engines(self, optimizer: Holder, params: Sequence[Param], values: Sequence[GroupValues]) -> None:
        """Make none yet, and check now all that making one would."""
        trained = [each for each in params if each.tensor.requires_grad or each.tensor.grad is not None]
        for param in trained:
            self._checked_device(param)
        conform_all([each for each in trained if each.entry])
        self._idle, self._on_meta = [], []
        self.places = [Place(each) for each in params]
        self.members: dict[DeviceEngine, list[Place]] = {}
        self.bucket_bytes: int | None = None  #: the size that they were filled to
        self._scalers: WeakSet[Any] | None = None

    def check_no_grad_scaler(self) -> None:
        """Refuse a GradScaler that is in use. Finding those takes a search, so it is done once."""
        if self._scalers is None:
            self._scalers = grad_scalers()
        if self._has_scaled():
            gc.collect()  # It may be left over from an earlier run.
        if self._has_scaled():
            raise RuntimeError(
                "step_in_backward: an enabled GradScaler has scaled a loss, and must see all gradients before one is "
                "stepped. Train in bfloat16 or float32, and delete the scaler or make it with enabled=False"
            )

    def _has_scaled(self) -> bool:
        return any(each.is_enabled() and each._scale is not None for each in self._scalers or ())

    def step_some(self, optimizer: FusedOptimizer, places: Sequence[Place], given: StepInputs) -> None:
        """Step these parameters, which are all in one bucket, or else get a new one on each device."""
        chosen, masks = {*places}, optimizer._own_masks(place.tensor for place in places)
        if places[0].bucket is None:
            self._add_buckets(optimizer, chosen)
        for bucket in filter(None, dict.fromkeys(place.bucket for place in places)):
            if not bucket.still_fits():  # A forward pass, or its recomputation, may have assigned to `.data`.
                raise RuntimeError(
                    f"step_in_backward: {places[0].label} or another of its bucket got another layout or other state "
                    "within the block. Make that change between two blocks"
                )
            self._given, self._stepping = given._replace(masks=masks), []
            self._step_on(bucket, [place.tensor.grad if place in chosen else None for place in self.members[bucket]])
            self._finish()
        self._records.outcome = None  # It has the norm of the last bucket alone.

    def _add_buckets(self, optimizer: Holder, chosen: set[Place]) -> None:
        """Make an engine for those on each device."""
        values = optimizer._checked_options(self._groups.given, self._keys)
        by_device: dict[int, dict[Place, Param]] = {}
        for place, param in zip(self.places, optimizer._params(optimizer.param_groups, values), strict=True):
            if place in chosen:
                by_device.setdefault(self._checked_device(param), {})[place] = param
        for params in by_device.values():
            bucket = self._add_engine(optimizer, [*params.values()], values, shares_norm=False)
            self.members[bucket] = [*params]
            for place in params:
                place.bucket = bucket
        self._note_entries()
