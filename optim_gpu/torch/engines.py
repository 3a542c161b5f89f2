"""An optimizer's engines, one for each device: keeps them up to date with its groups and state, and steps them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor

from ..engine.stages import Totals, step_together
from ..errors import CaptureError
from ..options import Switches
from ..signals import Uninterrupted
from . import shards
from .device import DeviceEngine, StepInputs, check_masks
from .entries import Param
from .holder import Holder
from .options import ON_GPU, GroupValues, keys_of
from .tensors import check_steppable, device_number, is_capturing, tensor_over
from .tracking import GroupTracker

_ONLY_ON_ONE_GPU = "a step can be captured in a CUDA graph only on one GPU, and without a sum over ranks"


class Engines:
    """The engines for the parameters that have state or a gradient. The others may be of any kind."""

    def __init__(self, optimizer: Holder, under_scaler: bool) -> None:
        """`under_scaler` says whether GradScaler leaves unscaling to the steps."""
        groups, rule, records = optimizer.param_groups, optimizer._rule, optimizer._records
        self._records, self._process_group, self._state = records, optimizer._process_group, optimizer.state
        self._tensors, self._keys = optimizer._tensors(), keys_of(groups)
        self._under_scaler, self._sizes = under_scaler, [len(group["params"]) for group in groups]
        self._groups = GroupTracker(rule, optimizer._names, groups)
        optimizer._check_no_factor()
        optimizer._check_held_options()
        values = optimizer._checked_options(self._groups.given, self._keys)
        self._common = common = self._common_switches(values)
        self._fixed = _fixed_options(values)
        shards.check_flattened(self._tensors, self._process_group, [each.settings for each in values], common.measured)
        if any(map(is_capturing, {device_number(x) for x in shards.locals_of(self._tensors) if x.is_cuda})):
            raise CaptureError.needing_a_warm_up()

        records.graphs.forget_stale()
        records.in_place.primed = not any(self._state.values()) and all(each.lr in (0, ON_GPU) for each in values)
        records.resizing.forget_all_but(self._tensors)
        records.global_state.follow_options(groups, values[0].settings)
        records.global_state.follow_sizes(groups, self._state)
        self._devices: list[DeviceEngine] = []
        self._make_engines(optimizer, optimizer._params(groups, values), values)
        self._note_entries()

    def _make_engines(self, optimizer: Holder, params: Sequence[Param], values: Sequence[GroupValues]) -> None:
        rule, common, by_device = optimizer._rule, self._common, self._sort_by_device(params)
        has_ranks = self._process_group is not None
        if rule.sums and rule.sums.over == "all" and (len(by_device) > 1 or has_ranks):
            found = "a process_group, as under ZeRO" if has_ranks else "parameters on several devices"
            raise ValueError(f"{rule.name} sums over all parameters, on one device or under FSDP2; found {found}")

        several = len(by_device) > 1 or (has_ranks and (common.measured or common.scaled))
        shares_norm = common.measured and (several or optimizer._in_combined)
        for device, there in by_device.items():
            self._records.global_state.move_to(optimizer.param_groups, device)
            self._add_engine(optimizer, there, values, shares_norm)
        #: Takes part in the other ranks' sum where this rank has no gradient.
        self._stand_in = None
        if common.measured and has_ranks:
            split = values[0].settings.switches.split  # A matrix without columns still needs the rows that this names.
            rows = sum(split) if isinstance(split, tuple) else 0
            shape = (rows, 0) if rule.transform else (0,)
            nothing = Param(0, 0, torch.empty(shape, device="cpu"), {}, values[0].settings, self._records)
            nothing.tensor.grad = torch.empty(shape, device="cpu")
            self._stand_in = DeviceEngine([nothing], values, common, None, shares_norm=True)
        #: The GPU of this rank's parameters, which NCCL must send from, and which need not be the current one.
        self._gpu = next((tensor.device for tensor in self._tensors if tensor.is_cuda), None)
        has_sums = common.measured or bool(rule.sums)
        #: Whether a step needs more than one engine, or other ranks.
        self._in_stages = several or (has_sums and any(each.engine.combined for each in self._devices))
        self._is_capturable = not (several or any(each.engine.join_shards for each in self._devices))

    def _add_engine(
        self, optimizer: Holder, params: Sequence[Param], values: Sequence[GroupValues], shares_norm: bool
    ) -> DeviceEngine:
        for param in params:
            param.entry = self._state.setdefault(param.tensor, {})
        engine = DeviceEngine(params, values, self._common, optimizer._backend, shares_norm, optimizer._ns_group)
        self._devices.append(engine)
        return engine

    def _common_switches(self, values: Sequence[GroupValues]) -> Switches:
        """The switches that are on in all groups. Each device and rank takes part in the norm, whichever it holds."""
        first = self._groups.given[0]
        scaled = self._under_scaler or first.get("grad_scale") is not None
        outside = Switches.of({"grad_scale": scaled, "skip_nonfinite": bool(first.get("skip_nonfinite"))})
        return outside.joined(Switches(measured=any(each.settings.switches.measured for each in values)))

    def _sort_by_device(self, params: Sequence[Param]) -> dict[int, list[Param]]:
        """Check the parameters that need an engine, and set the others aside."""
        self._idle: list[Tensor] = []
        self._on_meta: list[Param] = []
        by_device: dict[int, list[Param]] = {}
        for param in params:
            if param.tensor.grad is None and (not param.entry or param.is_offloaded()):
                self._idle.append(param.tensor)
            elif param.tensor.is_meta:
                self._on_meta.append(param)
            else:
                by_device.setdefault(self._checked_device(param), []).append(param)
        return by_device

    def _checked_device(self, param: Param) -> int:
        if shards.is_distributed(param.tensor):
            shards.check_distributed(param.tensor, self._process_group, param.settings, param.label)
        check_steppable(local := shards.local(param.tensor), param.label)
        return device_number(local)

    def _note_entries(self) -> None:
        self._known = [*self._tensors, *self._state, *self._state.values()]
        self._entries = [entry for entry in self._state.values() if isinstance(entry, dict)]
        self._name_count = sum(map(len, self._entries))
        self._records.global_state.note_sizes(self._state)

    def follow(self, optimizer: Holder, under_scaler: bool) -> bool:
        """Take up what has changed since the last step. Return False if that calls for new engines."""
        groups = optimizer.param_groups
        if under_scaler != self._under_scaler or [len(group["params"]) for group in groups] != self._sizes:
            return False
        if optimizer._rule.global_states and not self._records.global_state.is_current(groups[0]):
            return False
        return self._follow_tensors(optimizer) and self._follow_options(optimizer)

    def _follow_tensors(self, optimizer: Holder) -> bool:
        """Follow weights that have only moved. Return False if the parameters or the state are others."""
        state = optimizer.state
        known = [*optimizer._tensors(), *state, *state.values()]
        if state is not self._state or len(known) != len(self._known) or not all(map(is_, known, self._known)):
            return False
        if self._on_meta or (self._idle and any(tensor.grad is not None for tensor in self._idle)):
            return False
        return sum(map(len, self._entries)) == self._name_count and all(map(DeviceEngine.still_fits, self._devices))

    def _follow_options(self, optimizer: Holder) -> bool:
        """Write new numbers into the engines' tables, or else check all options and replace the edited groups."""
        groups, rule = optimizer.param_groups, optimizer._rule
        edits = self._groups.edits(groups)
        if edits is None:  # The groups have other keys.
            self._groups = GroupTracker(rule, optimizer._names, groups)
        elif not edits:
            return True
        if edits is None or not edits.keys().isdisjoint(("lr_mult", *rule.held_by)):
            optimizer._check_no_factor()
            optimizer._check_held_options()
        if edits and self._devices and all(x.overwrite(*edit) for x in self._devices for edit in edits.items()):
            return True
        values = optimizer._checked_options(self._groups.given, self._keys)
        if self._common_switches(values) != self._common or _fixed_options(values) != self._fixed:
            return False
        edited = range(len(groups)) if edits is None else set().union(*edits.values())
        for device in self._devices:
            device.put_groups({number: values[number] for number in edited})
        return True

    def follow_count_copies(self, optimizer: Holder) -> bool:
        """Have steps advance the counts' copies that a `state_dict` has made. Return False as `follow` does."""
        if not self._follow_tensors(optimizer):
            return False
        for device in self._devices:
            device.watch_state()
        return True

    def step(self, given: StepInputs) -> None:
        """Take a whole step, without another optimizer."""
        if self._in_stages:
            self.check(given)
            return measure_and_write([self])
        self._begin(given)
        for device in self._devices:  # at most one
            self._step_on(device)
        self._finish()

    def _step_on(self, device: DeviceEngine, grads: list[Any] | None = None) -> None:
        with device.engine.stage_context() as stream:
            self._check_on(device, stream, grads)
            if device.checked_step:
                with device.engine.uninterrupted():
                    device.checked_step.run()

    def check(self, given: StepInputs) -> None:
        """Take a step's first stage on every device. `measure_and_write` takes the others."""
        self._begin(given)
        for device in self._devices:
            with device.engine.stage_context() as stream:
                self._check_on(device, stream)

    def _begin(self, given: StepInputs) -> None:
        """Check what concerns all devices, and keep the inputs until the step ends."""
        if not self._records.graphs:  # Otherwise a replay may come next.
            self._records.outcome = None
        if self._in_stages and not self._is_capturable and any(is_capturing(each.device) for each in self._devices):
            raise CaptureError(_ONLY_ON_ONE_GPU)
        if given.masks is not None:
            check_masks(given.masks, self._tensors)
        if given.found_inf is not None:
            given = given._replace(found_inf=self._over_ranks(torch.as_tensor(given.found_inf, dtype=torch.float32)))
        self._given = given
        self._stepping: list[DeviceEngine] = []  #: those with gradients

    def _check_on(self, device: DeviceEngine, stream: Any, grads: list[Any] | None = None) -> None:
        programs = device.engine.cache.programs
        device.check(self._given, stream, grads)
        if device.checked_step:
            self._stepping.append(device)
        if device.engine.cache.programs is not programs:  # A new plan may have made state.
            self._note_entries()

    def _finish(self) -> None:
        for device in self._stepping:
            device.finish()
        del self._given
        for param in self._on_meta:
            param.entry = self._state.setdefault(param.tensor, {})
            param.step_on_meta()

    def _over_ranks(self, own: Tensor) -> Tensor:
        group = self._process_group
        return own if group is None else shards.add_up(own.clone(), [group], self._gpu)


def _fixed_options(values: Sequence[GroupValues]) -> object:
    """For each group, the options whose change calls for new engines."""
    names = (name for name in values[0].settings.rule.fixed if name != "backend")
    fixed = attrgetter("clip_scope", "seed", *names)
    return [(fixed(x.settings.options), x.settings.switches.narrowest, x.lr is ON_GPU) for x in values]


def measure_and_write(checked: Sequence[Engines]) -> None:
    """Measure and write the steps that some optimizers' engines have checked, with one gradient norm."""
    has_norm = any(x.engine.combined and x.engine.cache.measured for each in checked for x in each._stepping)
    for each in checked:
        if each._stand_in and not has_norm:
            each._check_on(each._stand_in, None)
            break
    stepping = [device for each in checked for device in each._stepping]
    if has_norm and len({each.device for each in stepping}) > 1 and any(is_capturing(x.device) for x in stepping):
        raise CaptureError(_ONLY_ON_ONE_GPU)
    steps = [device.checked_step for device in stepping if device.checked_step]
    with Uninterrupted():
        step_together(steps, partial(_add_up, checked))
        for each in checked:
            each._finish()


def _add_up(checked: Sequence[Engines], totals: Totals) -> None:
    """Give each engine the sum of all totals, in this process and on the process group's other ranks."""
    if len(totals) == 1 and checked[0]._process_group is None:
        return
    tensors = []
    for engine, total in totals:
        with engine.stage_context():
            tensors.append(tensor_over(total))
    own = torch.stack([each.to(tensors[-1].device) for each in tensors]).sum(0)
    total = next((each for each in checked if each._gpu), checked[0])._over_ranks(own)
    for each in tensors:
        each.copy_(total)
