"""Steps an optimizer's engines, one for each device, and adds up their sums over devices, shards and ranks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from itertools import repeat
from operator import is_, is_not
from typing import Any

import torch
from torch import Tensor

from ..arrays.descriptors import Array
from ..engine.entry import needed_names
from ..engine.stages import Step, Totals, step_together
from ..errors import CaptureError
from ..plan.passes import SumKind
from ..plan.settings import Settings
from ..signals import Uninterrupted
from . import shards
from .device import DeviceEngine, StepInputs
from .entries import ParamInfo, as_entered, entered_layouts
from .options import ON_GPU, GroupValues, frame
from .records import Records
from .tensors import check_steppable, device_number, is_capturing, is_plain, tensor_over, torch_dtype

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
        in_combined: bool,
    ) -> None:
        """`groups` are torch's."""
        self.common, self._values, self.keys, self._state = common, values, [each.key for each in infos], state
        self._params, self._idle, self._on_meta = [each.param for each in infos], [], dict[int, ParamInfo]()
        self.frame: object = frame(common, values)
        self._process_group, self._records = process_group, records
        #: Between the stages of a step: what it was given, and each device's checked step.
        self._given: StepInputs | None = None
        self._steps: list[tuple[DeviceEngine, Step]] = []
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
        #: The GPU of this rank's parameters, which NCCL must send from, and which need not be the current one.
        self._gpu = next((param.device for param in self._params if param.is_cuda), None)
        several = len(self._engines) > 1 or (process_group is not None and (measured or common.switches.scaled))
        for device_engine in self._engines:
            sharded = [shards.sharded_over(each.param) for each in device_engine.infos]
            device_engine.engine.combined = any(sharded) or (measured and (several or in_combined))
            device_engine.engine.join_shards = _ShardSums(sharded) if any(sharded) else None
        #: Takes part in the other ranks' sum where this rank has no gradient.
        self._stand_in = None
        if measured and process_group is not None:
            nothing = ParamInfo(0, 0, torch.empty(0, device="cpu"), {})
            self._stand_in = DeviceEngine([nothing], common, values, None, records)
            self._stand_in.engine.combined = True
        has_sums = measured or bool(common.rule.sums)
        #: Whether a step needs more than one engine, or other ranks.
        self._shared = several or (has_sums and any(each.engine.combined for each in self._engines))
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
        """Follow weights that have moved. False if the parameters or the state call for new engines."""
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
        """Have steps keep up the copies of the counts that a `state_dict` has made."""
        if not self.follow(params, state):
            self._known = []  # New engines will place them.
            return
        for engine in self._engines:
            engine.watch_state(new_copies=True)

    def step(self, params: list[Tensor], given: StepInputs) -> None:
        """Take a whole step, without another optimizer."""
        if self._shared:
            self.check(params, given)
            return step_as_one([self])
        for device, grads in self._begin(params, given):
            with device.engine.active() as stream:
                step = self._check(device, grads, stream)
                with device.engine.uninterrupted():
                    step.run()
        self._finish()

    def check(self, params: list[Tensor], given: StepInputs) -> None:
        """Take a step's first stage on every device. `step_as_one` takes the others."""
        for device, grads in self._begin(params, given):
            with device.engine.active() as stream:
                self._check(device, grads, stream)

    def _begin(self, params: list[Tensor], given: StepInputs) -> list[tuple[DeviceEngine, list[Any]]]:
        """Check what concerns all devices. Return the engines that have gradients, each with its own."""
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
            found_inf = torch.as_tensor(given.found_inf, dtype=torch.float32)
            given = given._replace(found_inf=_over_ranks(found_inf, self._process_group, self._gpu))
        self._given, self._steps, found = given, [], []
        for device, places in zip(self._engines, self._places, strict=True):
            own = grads if len(places) == len(grads) else [grads[at] for at in places]
            if any(map(is_not, own, _NONES)):
                found.append((device, own))
        return found

    def _check(self, device: DeviceEngine, grads: list[Any], stream: Any) -> Step:
        assert self._given
        if self.common.switches.measured:
            self._records.outcome = self._records.outcomes[device.device]
        programs = device.engine.cache.programs
        self._steps.append((device, step := device.check(grads, self._given, stream)))
        if device.engine.cache.programs is not programs:  # A new plan may have made state.
            self._note_entries()
        return step

    def _finish(self) -> None:
        for device, step in self._steps:
            device.finish(step)
        self._given, self._steps = None, []
        for each in self._on_meta.values():
            if each.param.grad is not None:
                _step_on_meta(self._values[each.group].settings, each)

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


def step_as_one(checked: Sequence[Engines]) -> None:
    """Measure and write the steps that some optimizers' engines have checked, with one gradient norm."""
    has_norm = any(step.engine.combined and step.engine.cache.measured for each in checked for _, step in each._steps)
    for each in checked:
        if each._stand_in and not has_norm:
            each._check(each._stand_in, [each._stand_in.infos[0].param], None)
            break
    gpu = next((each._gpu for each in checked if each._gpu), None)
    with Uninterrupted():
        steps = [step for each in checked for _, step in each._steps]
        step_together(steps, partial(_add_up, checked[0]._process_group, gpu))
        for each in checked:
            each._finish()


def _add_up(process_group: Any, gpu: torch.device | None, totals: Totals) -> None:
    """Give each engine the sum of all totals, in this process and on the group's other ranks."""
    if len(totals) == 1 and process_group is None:
        return
    tensors = []
    for engine, total in totals:
        with engine.active():
            tensors.append(tensor_over(total))
    total = _over_ranks(torch.stack([each.to(tensors[-1].device) for each in tensors]).sum(0), process_group, gpu)
    for each in tensors:
        each.copy_(total)


def _over_ranks(own: Tensor, process_group: Any, gpu: torch.device | None) -> Tensor:
    return own if process_group is None else shards.add_up(own.clone(), [process_group], gpu)


class _ShardSums:
    """An engine's `join_shards`: it adds up each DTensor's sums over the ranks that hold its shards."""

    def __init__(self, sharded_over: Sequence[tuple[Any, ...]]) -> None:
        """`sharded_over` has the process groups of each parameter."""
        self._rows: dict[tuple[Any, ...], Any] = {}
        for row, groups in enumerate(sharded_over):
            if groups:
                self._rows.setdefault(groups, []).append(row)

    def __call__(self, kind: SumKind, sums: Array) -> None:
        table = tensor_over(sums)
        for groups, rows in self._rows.items():
            self._rows[groups] = rows = torch.as_tensor(rows, device=table.device)  # It is uploaded once.
            table[rows] = shards.add_up(table[rows], groups)
        if kind.total:
            table[-1] = table[:-1].sum(0)


def _step_on_meta(settings: Settings, info: ParamInfo) -> None:
    """A meta tensor has no values, so a step only makes its state and counts, as torch's does."""
    rule, needed = settings.rule, needed_names(settings.rule, settings.switches.states)
    for name, (shape, _, dtype, _) in entered_layouts(settings, info.param).items():
        if name in needed and name not in info.entry:
            tensor = torch.empty(shape, dtype=torch_dtype(dtype), device="meta")
            info.entry[name] = as_entered(name, tensor, info.param, rule)
    info.entry["step"] = info.entry.get("step", torch.tensor(0, device="cpu")) + 1


def _is_offloaded(info: ParamInfo) -> bool:
    """Offloading takes the memory of a parameter or of its state away for a while, and leaves the entry."""
    tensors = [shards.local(each) for each in (info.param, *info.entry.values()) if isinstance(each, Tensor)]
    return not (info.param.numel() and all(map(is_plain, tensors)))
