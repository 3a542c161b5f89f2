"""Steps an optimizer's engines, one for each device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from operator import is_
from typing import Any

import torch
from torch import Tensor

from ..arrays.changes import Change
from ..plan.settings import Settings, StepValues
from . import shards
from .combine import DeviceSums, ShardSums
from .device import DeviceEngine
from .entries import ParamInfo, Records
from .options import frame
from .state import step_on_meta
from .tensors import check_steppable, device_number, is_plain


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
        self.common, self.values, self.keys, self._state = common, values, [each.key for each in infos], state
        self._params, self._idle, self._on_meta = [each.param for each in infos], [], dict[int, ParamInfo]()
        self.frame, self._process_group, self._records = frame(common, values), process_group, records
        self._check_flattened()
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
        self.reporting: DeviceEngine | None = None  #: an engine that took the last step, if that measured the gradients
        self._note_entries()

    def _check_flattened(self) -> None:
        options = [each.settings.options for each in self.values]
        by_array = self.common.rule.trial or any(each.clip_norm and each.clip_scope == "array" for each in options)
        shards.check_flattened(self._params, self._process_group, self.common.switches.measured, by_array)

    def _note_entries(self) -> None:
        self._known = [*self._state, *self._state.values()]
        self._entries = [entry for entry in self._state.values() if isinstance(entry, dict)]
        self._names = sum(map(len, self._entries))

    def change(self, params: list[Tensor], grads: list[Any], state: Mapping[Tensor, Any]) -> Change:
        """In the parameters and the state since the last step. Any calls for new engines."""
        if not (
            state is self._state
            and _same(params, self._params)
            and _same([*state, *state.values()], self._known)
            and sum(map(len, self._entries)) == self._names
            and all(grads[at] is None for at in self._idle)
            and all(each.param.is_meta for each in self._on_meta.values())
        ):
            return Change.LAYOUT
        return max((engine.change() for engine in self._engines), default=Change.NOTHING)

    def edit(self, values: Sequence[StepValues]) -> None:
        for engine in self._engines:
            engine.edit(values)
        self.values = values

    def step(self, grads: list[Any], groups: Sequence[Mapping[str, Any]], scale: Any, found_inf: Tensor | None) -> None:
        """The arguments are those of `DeviceEngine.step`."""
        if self._records.has_new_copies:
            for engine in self._engines:
                engine.take_note(new_copies=True)
            self._records.has_new_copies = False
        if found_inf is not None:
            found_inf = self._sums.over_ranks(torch.as_tensor(found_inf, dtype=torch.float32))

        def take(engine: DeviceEngine, own: list[Any]) -> None:
            if any(grad is not None for grad in own):
                self.reporting = engine if self.common.switches.measured else None
                engine.step(own, groups, scale, found_inf)

        self.reporting = None
        shares = [grads if len(places) == len(grads) else [grads[at] for at in places] for places in self._places]
        self._sums.run([partial(take, *each) for each in zip(self._engines, shares, strict=True)])
        if self._stand_in and self._sums.total is None:
            self._sums.run([partial(take, self._stand_in, [self._stand_in.infos[0].param])])
        for at, each in self._on_meta.items():
            if grads[at] is not None:
                step_on_meta(self.values[each.group].settings, each)
        for engine in self._engines:
            if engine.store.entered:
                engine.take_note()
                self._note_entries()


def _is_offloaded(info: ParamInfo) -> bool:
    """Offloading takes the memory of a parameter or of its state away for a while, and leaves the entry."""
    tensors = [shards.local(each) for each in (info.param, *info.entry.values()) if isinstance(each, Tensor)]
    return not (info.param.numel() and all(map(is_plain, tensors)))


def _same(new: list[Any], old: list[Any]) -> bool:
    return len(new) == len(old) and all(map(is_, new, old))
