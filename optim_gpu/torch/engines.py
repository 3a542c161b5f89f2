"""Steps an optimizer's engines, one for each device."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import repeat
from operator import is_, is_not
from typing import Any

import torch
from torch import Tensor

from ..errors import CaptureError
from ..plan.settings import Settings, StepValues
from . import shards
from .combine import DeviceSums, ShardSums
from .device import DeviceEngine
from .entries import ParamInfo, Records
from .options import frame
from .state import step_on_meta
from .tensors import check_steppable, device_number, is_capturing, is_plain

_NONES = repeat(None)


class Engines:
    """The engines for the parameters that have state or a gradient. The others may be of any kind."""

    def __init__(
        self,
        infos: Sequence[ParamInfo],
        state: dict[Tensor, Any],
        common: Settings,
        values: Sequence[StepValues],
        backend: str | None,
        process_group: Any,
        records: Records,
    ) -> None:
        self.common, self._values, self.keys, self._state = common, values, [each.key for each in infos], state
        self._params, self._idle, self._on_meta = [each.param for each in infos], [], dict[int, ParamInfo]()
        self.frame, self._process_group, self._records = frame(common, values), process_group, records
        self._check_flattened()
        if any(map(is_capturing, {device_number(x) for x in shards.locals_of(self._params) if x.is_cuda})):
            raise CaptureError.needing_a_warm_up()
        measured = common.switches.measured
        by_device: dict[int, list[int]] = {}
        for at, each in enumerate(infos):
            if each.param.grad is None and (not each.entry or _is_offloaded(each)):
                self._idle.append(at)
                continue
            if each.param.is_meta:
                self._on_meta[at] = each._replace(entry=state.setdefault(each.param, {}))
                continue
            if shards.is_distributed(each.param):
                shards.check_distributed(
                    each.param, process_group, values[each.group].settings.switches.state_dtype, each.label
                )
            check_steppable(tensor := shards.local(each.param), each.label)
            by_device.setdefault(device_number(tensor), []).append(at)
        self._places = list(by_device.values())
        entered = [
            [infos[at]._replace(entry=state.setdefault(infos[at].param, {})) for at in ats] for ats in self._places
        ]
        self._engines = [DeviceEngine(each, common, values, backend, records) for each in entered]
        self._sums = DeviceSums(process_group)
        for engine in self._engines:
            sharded = [shards.sharded_over(each.param) for each in engine.infos]
            if any(sharded) or (measured and (process_group is not None or len(self._engines) > 1)):
                engine.store.combine = ShardSums(self._sums, sharded)
        #: Takes part in the others' sum where this rank has no gradient.
        self._stand_in = None
        if measured and process_group is not None:
            self._stand_in = DeviceEngine(
                [ParamInfo(0, 0, torch.empty(0, device="cpu"), {})], common, values, None, records
            )
            self._stand_in.store.combine = ShardSums(self._sums, [()])
        combined = (measured or common.rule.trial) and any(engine.store.combine for engine in self._engines)
        #: Whether a step needs more than one engine, or other ranks.
        self._shared = len(self._engines) > 1 or process_group is not None or combined
        self.reporting: DeviceEngine | None = None  #: an engine that took the last step, if that measured the gradients
        self._note_entries()

    def _check_flattened(self) -> None:
        options = [each.settings.options for each in self._values]
        by_array = self.common.rule.trial or any(each.clip_norm and each.clip_scope == "array" for each in options)
        shards.check_flattened(self._params, self._process_group, self.common.switches.measured, by_array)

    def _note_entries(self) -> None:
        self._known = [*self._state, *self._state.values()]
        self._entries = [entry for entry in self._state.values() if isinstance(entry, dict)]
        self._names = sum(map(len, self._entries))

    def follow(self, params: list[Tensor], state: Mapping[Tensor, Any]) -> bool:
        """Take up weights that have moved. False if the parameters or the state call for new engines."""
        return (
            state is self._state
            and _same(params, self._params)
            and _same([*state, *state.values()], self._known)
            and sum(map(len, self._entries)) == self._names
            and all(params[at].grad is None for at in self._idle)
            and all(each.param.is_meta for each in self._on_meta.values())
            and all(map(DeviceEngine.follow, self._engines))
        )

    def overwrite(self, edits: Mapping[str, Mapping[int, Any]]) -> bool:
        """Write new numbers into the engines' tables. False if the options have to be checked as a whole."""
        return bool(self._engines) and all(x.overwrite(*edit) for x in self._engines for edit in edits.items())

    def edit(self, values: Sequence[StepValues], edited: Iterable[int]) -> None:
        for engine in self._engines:
            engine.edit(values, edited)
        self._values = values

    def place_counts(self) -> None:
        """After a `state_dict` has made copies of the counts, which steps must keep up."""
        for engine in self._engines:
            engine.take_note(new_copies=True)
        self._records.has_new_copies = False

    def step(
        self, params: list[Tensor], groups: Sequence[Mapping[str, Any]], scale: Any, found_inf: Tensor | None
    ) -> dict[object, object]:
        """The last three arguments are those of `DeviceEngine.step`. In a capture, it returns what the graph reads."""
        grads, recorded, self.reporting = [param.grad for param in params], {}, None
        if self._shared and any(is_capturing(engine.device) for engine in self._engines):
            raise CaptureError("a step can be captured in a CUDA graph only on one GPU, and without a sum over ranks")
        if found_inf is not None:
            found_inf = self._sums.over_ranks(torch.as_tensor(found_inf, dtype=torch.float32))

        def take(engine: DeviceEngine, own: list[Any]) -> None:
            if any(map(is_not, own, _NONES)):
                self.reporting = engine if self.common.switches.measured else None
                if program := engine.step(own, groups, scale, found_inf):
                    recorded[program] = engine.store

        shares = [grads if len(places) == len(grads) else [grads[at] for at in places] for places in self._places]
        if self._shared or not shares:
            self._sums.run([partial(take, *each) for each in zip(self._engines, shares, strict=True)])
        else:
            take(self._engines[0], shares[0])
        if self._stand_in and self._sums.total is None:
            self._sums.run([partial(take, self._stand_in, [self._stand_in.infos[0].param])])
        for at, each in self._on_meta.items():
            if grads[at] is not None:
                step_on_meta(self._values[each.group].settings, each)
        for engine in self._engines:
            if engine.store.entered:
                engine.take_note()
                self._note_entries()
        return recorded


def _is_offloaded(info: ParamInfo) -> bool:
    """Offloading takes the memory of a parameter or of its state away for a while, and leaves the entry."""
    tensors = [shards.local(each) for each in (info.param, *info.entry.values()) if isinstance(each, Tensor)]
    return not (info.param.numel() and all(map(is_plain, tensors)))


def _same(new: list[Any], old: list[Any]) -> bool:
    return len(new) == len(old) and all(map(is_, new, old))
