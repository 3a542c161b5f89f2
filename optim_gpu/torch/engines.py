"""Steps an optimizer's engines, one for each device."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from itertools import repeat
from operator import is_, is_not
from typing import Any

import torch
from torch import Tensor

from ..errors import CaptureError
from ..plan.settings import Settings
from ..signals import Uninterrupted
from . import shards
from .device import DeviceEngine, StepInputs
from .entries import ParamInfo, Records
from .options import ON_GPU, GroupValues, frame
from .state import step_on_meta
from .sums import DeviceSums, ShardSums
from .tensors import check_steppable, device_number, is_capturing, is_plain

_NONES = repeat(None)


class Engines:
    """The engines for the parameters that have state or a gradient. The others may be of any kind."""

    def __init__(
        self,
        infos: Sequence[ParamInfo],
        state: dict[Tensor, Any],
        common: Settings,
        values: Sequence[GroupValues],
        backend: str | None,
        process_group: Any,
        records: Records,
        groups: Sequence[dict[str, Any]],
        joint: DeviceSums | None,
    ) -> None:
        """`groups` are torch's, and `joint` is that of a `Combined`."""
        self.common, self._values, self.keys, self._state = common, values, [each.key for each in infos], state
        self._params, self._idle, self._on_meta = [each.param for each in infos], [], dict[int, ParamInfo]()
        self.frame: object = frame(common, values)
        self._process_group, self._records = process_group, records
        self._check_flattened()
        if any(map(is_capturing, {device_number(x) for x in shards.locals_of(self._params) if x.is_cuda})):
            raise CaptureError.needing_a_warm_up()
        records.graphs.forget_stale()
        records.in_place.primed = not any(state.values()) and all(each.lr in (0, ON_GPU) for each in values)
        records.resizing.forget_all_but(self._params)
        if common.rule.global_states:
            records.global_state.follow_options(groups, values[0].settings)
            records.global_state.follow_sizes(groups, values[0].settings, state)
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
                shards.check_distributed(each.param, process_group, values[each.group].settings, each.label)
            check_steppable(tensor := shards.local(each.param), each.label)
            by_device.setdefault(device_number(tensor), []).append(at)
        self._places = list(by_device.values())
        if common.rule.sums and common.rule.sums.over == "all" and (len(by_device) > 1 or process_group is not None):
            found = "a process_group, as under ZeRO" if process_group is not None else "parameters on several devices"
            raise ValueError(
                f"{common.rule.name} sums over all parameters, on one device or under FSDP2; found {found}"
            )
        for device in by_device if common.rule.global_states else ():
            records.global_state.enter(groups, values[0].settings, device)
        entered = [
            [infos[at]._replace(entry=state.setdefault(infos[at].param, {})) for at in ats] for ats in self._places
        ]
        self._engines = [DeviceEngine(each, common, values, backend, records) for each in entered]
        self._sums = sums = joint or DeviceSums(process_group)
        sums.gpu = next((param.device for param in self._params if param.is_cuda), sums.gpu)
        several = len(self._engines) > 1 or (process_group is not None and (measured or common.switches.scaled))
        for engine in self._engines:
            sharded = [shards.sharded_over(each.param) for each in engine.infos]
            if any(sharded) or (measured and (several or joint)):
                engine.store.combine = ShardSums(self._sums, sharded)
            if (joint or several) and not measured:  # Otherwise the others go on when this one has measured.
                engine.store.before_writing = lambda *_: sums.go_on()
        #: Takes part in the others' sum where this rank has no gradient.
        self._stand_in = None
        if measured and process_group is not None:
            self._stand_in = DeviceEngine(
                [ParamInfo(0, 0, torch.empty(0, device="cpu"), {})], common, values, None, records
            )
            self._stand_in.store.combine = ShardSums(self._sums, [()])
        combined = (measured or bool(common.rule.sums)) and any(engine.store.combine for engine in self._engines)
        #: Whether a step needs more than one engine, or other ranks.
        self._shared = several or combined
        self._note_entries()

    def _check_flattened(self) -> None:
        options = [each.settings.options for each in self._values]
        rule, clips = self.common.rule, any(each.clip_norm and each.clip_scope == "array" for each in options)
        by_array = rule.name if rule.sums or rule.takes_matrices else "clip_scope='array'" if clips else None
        shards.check_flattened(self._params, self._process_group, self.common.switches.measured, by_array)

    def _note_entries(self) -> None:
        self._known = [*self._params, *self._state, *self._state.values()]
        self._entries = [entry for entry in self._state.values() if isinstance(entry, dict)]
        self._names = sum(map(len, self._entries))
        self._records.global_state.note_sizes(self._state)

    def follow(self, params: list[Tensor], state: Mapping[Tensor, Any]) -> bool:
        """Take up weights that have moved. False if the parameters or the state call for new engines."""
        known = [*params, *state, *state.values()]
        if state is not self._state or len(known) != len(self._known) or not all(map(is_, known, self._known)):
            return False
        if (self._idle or self._on_meta) and not self._others_stay():
            return False
        return sum(map(len, self._entries)) == self._names and all(map(DeviceEngine.follow, self._engines))

    def _others_stay(self) -> bool:
        idle = all(self._params[at].grad is None for at in self._idle)
        return idle and all(each.param.is_meta for each in self._on_meta.values())

    def overwrite(self, edits: Mapping[str, Mapping[int, Any]]) -> bool:
        """Write new numbers into the engines' tables. False if the options have to be checked as a whole."""
        if "clip_norm" in edits:  # The frame has the old one, which a later edit may bring back.
            self.frame = None
        return bool(self._engines) and all(x.overwrite(*edit) for x in self._engines for edit in edits.items())

    def edit(self, values: Sequence[GroupValues], edited: Iterable[int]) -> None:
        for engine in self._engines:
            engine.edit(values, edited)
        self._values = values

    def place_counts(self, params: list[Tensor], state: Mapping[Tensor, Any]) -> None:
        """After a `state_dict` has made copies of the counts, which steps must keep up."""
        if not self.follow(params, state):
            self._known = []  # New engines will place them.
            return
        for engine in self._engines:
            engine.take_note(new_copies=True)

    def step(self, params: list[Tensor], given: StepInputs) -> None:
        grads = [param.grad for param in params]
        if not self._records.graphs:  # Otherwise a replay may come next.
            self._records.outcome = None
        if self._shared and any(is_capturing(engine.device) for engine in self._engines):
            raise CaptureError(
                "a step can be captured in a CUDA graph only on one GPU, and without a sum over ranks or optimizers"
            )
        if given.masks is not None:
            self._check_masks(given.masks)
        if given.found_inf is not None:
            found_inf = self._sums.over_ranks(torch.as_tensor(given.found_inf, dtype=torch.float32))
            given = given._replace(found_inf=found_inf)
        if self._shared:
            with Uninterrupted():
                self._step_together(grads, given)
        elif self._engines and (program := self._take(0, grads, given)):
            self._engines[0].store.keep_for_a_graph(program)
        for at, each in self._on_meta.items():
            if grads[at] is not None:
                step_on_meta(self._values[each.group].settings, each)
        for engine in self._engines:
            if engine.store.entered:
                engine.take_note()
                self._note_entries()

    @cached_property
    def _ids(self) -> set[int]:
        return {*map(id, self._params)}

    def _check_masks(self, masks: object) -> None:
        if not isinstance(masks, Mapping):
            raise TypeError(f"masks: expected a dict by parameter, found {type(masks).__name__}")
        for param, mask in masks.items():
            if id(param) not in self._ids:
                raise ValueError(
                    f"masks: expected this optimizer's tensors as keys, found another {type(param).__name__}"
                )
            if not (isinstance(mask, Tensor) and mask.dtype == torch.bool and is_plain(mask)):
                raise TypeError(
                    f"masks: expected strided tensors of bool, found {getattr(mask, 'dtype', type(mask).__name__)}"
                )
            as_rows = getattr(param.grad, "is_sparse", False) and param.grad.sparse_dim() == 1
            if shards.is_distributed(param) or shards.is_flattened(param) or as_rows:
                raise ValueError(
                    "masks: expected them for whole parameters with dense gradients, found one for another"
                )

    def _take(self, number: int, grads: list[Any], given: StepInputs) -> object:
        engine, places = self._engines[number], self._places[number]
        own = grads if len(places) == len(grads) else [grads[at] for at in places]
        if not any(map(is_not, own, _NONES)):
            return None
        if self.common.switches.measured:
            self._records.outcome = self._records.outcomes[engine.device]
        return engine.step(own, given)

    def _step_together(self, grads: list[Any], given: StepInputs) -> None:
        self._sums.run([partial(self._take, number, grads, given) for number in range(len(self._engines))])
        if self._stand_in and self._sums.total is None:
            self._records.outcome = self._records.outcomes[self._stand_in.device]
            self._sums.run([partial(self._stand_in.step, [self._stand_in.infos[0].param], given)])


def _is_offloaded(info: ParamInfo) -> bool:
    """Offloading takes the memory of a parameter or of its state away for a while, and leaves the entry."""
    tensors = [shards.local(each) for each in (info.param, *info.entry.values()) if isinstance(each, Tensor)]
    return not (info.param.numel() and all(map(is_plain, tensors)))
