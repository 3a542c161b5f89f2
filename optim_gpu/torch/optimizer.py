"""The base of the torch optimizers. Everything lives in `param_groups` and `state`, and engines only cache them."""

from __future__ import annotations

import math
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..engine.editing import averaged, check_has_average, keeping_proportions
from ..errors import AveragedError
from ..interface import refused, stepped_alone
from ..options import DEFAULT
from ..plan.settings import Settings
from ..rule.signatures import add_torch_constructor
from . import saving, wrappers
from .device import StepInputs
from .editing import in_full_precision, replace_tensor, reset_entry, total_magnitude, with_an_average
from .engines import Engines
from .entries import ParamInfo, entry_of, follow_resizing
from .global_state import checked_numbers, first_numbers
from .option_holder import OptionHolder
from .options import (
    IMPLEMENTATIONS,
    check_no_factor,
    frame,
    with_tensors,
)
from .records import Records
from .saving import in_torchs_form, infos_of, keys_of
from .tracking import GroupTracker, WatchedState
from .wrappers import FusedUnscaling


class FusedOptimizer(OptionHolder):
    """The base class of our torch optimizers. For a rule of your own, derive from it or `Optimizer` with ``rule=``.

    They take torch's arguments, and the options that `optim_gpu.Optimizer` lists. Schedules are left to
    `torch.optim.lr_scheduler`, and loss scalers to `torch.amp.GradScaler`.

    Other Parameters
    ----------------
    fused
        Lets GradScaler leave unscaling and skipping to the step. The step itself is always fused.
    foreach, capturable
        Accepted, and without effect. A step can be captured in a CUDA graph either way, after an ordinary one.
    differentiable
        Must be False.
    lr_mult
        Also says what a number under a group's ``"lr_mult"`` means: None leaves that key to the caller, and any other
        value makes it this option. Without either, a number other than 1 there is refused.
    process_group
        Ranks that each hold other parameters of one model, such as the stages of a pipeline. They then share the
        global norm and the decision to skip. Under ZeroRedundancyOptimizer, the default is that wrapper's.
    """

    #: State whose mere presence tells torch's class that a step was taken, which a skipped one was not.
    #: With "step" among it, that is all of the state.
    _begun_by_a_step: ClassVar[tuple[str, ...]] = ()
    #: The arguments after `lr` that are always among `defaults`, in torch's order. Those after "*" are keyword-only.
    _arguments: ClassVar[str] = ""
    _shown_defaults: ClassVar[tuple[tuple[str, Any], ...]] = ()  #: where `_with_defaults` departs from the rule
    _aliases: ClassVar[tuple[str, ...]] = ()  #: those of the rule's that the constructor takes
    _step_supports_amp_scaling = FusedUnscaling()
    state: defaultdict[Tensor, Any]
    _engines: Engines | None
    _groups: GroupTracker  #: has the options that `_engines` has taken
    _averaging = False  #: whether the weights hold their average
    _in_combined = False
    #: Set while a `Combined` calls a subclass's own `step`: it takes this optimizer's step together with the others'.
    _step_with_others: Callable[[Mapping[Tensor, Tensor] | None], None] | None = None
    _zero_ref: weakref.ref[Any] | None = None  #: the ZeroRedundancyOptimizer that made it
    _outline: object  #: the lengths of its groups, and whether it unscales

    def __init_subclass__(cls, **arguments: Any) -> None:
        super().__init_subclass__(**arguments)
        if arguments.get("rule") is not None:
            add_torch_constructor(cls, FusedOptimizer, torch)

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = DEFAULT,
        *,
        backend: str | None = None,
        process_group: Any = None,
        **options: Any,
    ) -> None:
        if zero := wrappers.zero_under_construction():
            self._zero_ref, process_group = weakref.ref(zero), process_group or zero.process_group
        if not hasattr(self, "_rule"):
            raise TypeError(f"{type(self).__name__} has no rule; use a class such as AdamW, or derive one with rule=")
        self._engines, self._lock, self._records = None, threading.RLock(), Records(self._rule)
        super().__init__(params, {"lr": lr, **options}, backend, process_group)
        self.state = WatchedState.of(self.state, self._drop_engines)
        self._note_origins()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "state" and value is not vars(self).get("state"):
            self._drop_engines()
        self._assign(name, value)

    config = refused("config", "a torch optimizer's options stand in its param_groups and defaults")
    save = refused("save", "a torch optimizer is saved with torch.save(opt.state_dict(), path)")
    load = refused("load", "a torch optimizer is loaded with opt.load_state_dict(torch.load(path))")

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        for param in self.param_groups[-1]["params"]:
            self._records.resizing.note(self._rule, param, {})

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None, *, masks: Mapping[Tensor, Tensor] | None = None) -> Any:
        """Take one step, after calling `closure` if there is one, and return what that returned.

        `masks` may have for some parameters a boolean tensor over their leading axes, as in `optim_gpu.Masked`.
        """
        self._check_not_averaged("step")
        is_alone = self._step_with_others is None
        if is_alone and self._in_combined and any(x is not None for x in self._shared_options().values()):
            raise stepped_alone(type(self).__name__)
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if self._step_with_others:
            self._step_with_others(masks)
            return loss
        with self._lock, torch.set_grad_enabled(False):
            engines, params, given = self._begin_step(masks)
            engines.step(params, given)
            self._end_step(engines)
        return loss

    def _check_not_averaged(self, call: str) -> None:
        if self._averaging:
            raise AveragedError.of(call)

    def _masks(self, given: Mapping[Tensor, Tensor] | None) -> Mapping[Tensor, Tensor] | None:
        """The masks that a step uses."""
        return given

    def _begin_step(self, masks: Mapping[Tensor, Tensor] | None) -> tuple[Engines, list[Tensor], StepInputs]:
        """Return engines that fit the groups and the state as they are now, and what those are to step."""
        groups, params = self.param_groups, self._listed_params()
        self._take_edits()
        self._records.in_place.before_step()
        self._records.skipped_by_scaler = False
        attributes: Any = vars(self)  # Writing here spares `__setattr__`.
        # GradScaler sets these two for the length of a step.
        outer_scale, found_inf = attributes.get("grad_scale"), attributes.get("found_inf")
        # Until the step has ended, an error or Ctrl-C may leave the engines with views of tensors that are gone.
        engines, attributes["_engines"] = self._engines, None
        engines = self._brought_up_to_date(engines, params, outer_scale is not None or found_inf is not None)
        scale = 1 if (own := groups[0].get("grad_scale")) is None else own
        if outer_scale is not None:
            scale = outer_scale * scale
        return engines, params, StepInputs(groups, scale, found_inf, self._masks(masks))

    def _end_step(self, engines: Engines) -> None:
        self.__dict__["_engines"] = engines
        if self._rule.global_states:
            self._show_global_state()

    def _zero_wrapper(self) -> Any:
        return self._zero_ref and self._zero_ref()

    def _drop_engines(self) -> None:
        self._engines = None

    def _take_edits(self) -> None:
        """Apply what was written into a `state_dict`, as torch.distributed.checkpoint does when it loads."""
        if self._records.in_place.take_edits():
            self._drop_engines()
            self._show_global_state()
            if self._records.in_place.was_torchs:  # Its run had the defaults of the options that torch lacks.
                self._records.shaping.note(self.param_groups, lambda _, name: self._option_in({}, name))
                self._records.shaping.check(self.param_groups, self.state, self._option_in)

    def _show_global_state(self) -> None:
        if self._records.global_state.is_entered(self.param_groups[0]):
            self._records.global_state.show(self.param_groups, live=bool(self._records.graphs))

    def _brought_up_to_date(self, engines: Engines | None, params: list[Tensor], scaled: bool) -> Engines:
        """Find what has changed since the last step, and make the cheapest repair. The dearest is new engines."""
        groups = self.param_groups
        outline = [len(group["params"]) for group in groups], scaled
        if not (engines and outline == self._outline and engines.follow(params, self.state)):
            engines = None
        if self._rule.global_states and not self._records.global_state.is_entered(groups[0]):
            engines = None
        edits = self._groups.edits(groups) if engines else None
        if edits is None:
            self._groups = GroupTracker(self._rule, self._names, groups)
        if self._owns_lr_mult is None and (edits is None or "lr_mult" in edits):
            check_no_factor(groups)
        if edits is None or not self._rule.held_by.keys().isdisjoint(edits):
            self._records.shaping.check(groups, self.state, self._option_in)
        if engines and edits is not None and (not edits or engines.overwrite(edits)):
            return engines

        common, values = self._checked_options(self._groups.given, engines.keys if engines else keys_of(groups), scaled)
        if engines and frame(common, values) == engines.frame:
            engines.edit(values, range(len(groups)) if edits is None else set().union(*edits.values()))
            return engines
        self._outline, more = outline, (self._backend, self._process_group, self._records, groups, self._in_combined)
        return Engines(infos_of(groups, self.state), self.state, common, values, *more)

    def _set_option(self, name: str, value: Any) -> None:
        super()._set_option(name, value)
        if any(each.start == name for each in self._rule.global_states):
            self._records.global_state.follow_options(self.param_groups, self._check(self.param_groups)[0].settings)

    def _note_origins(self) -> None:
        """Record that the state was made under the options as they are now."""
        self._records.shaping.note(self.param_groups, self._option_in)
        if self._rule.global_states:
            self._records.global_state.first = first_numbers(self._check(self.param_groups)[0].settings)
            self._records.global_state.note_sizes(self.state)

    @property
    def grad_norm(self) -> Tensor | None:
        """The norm of the last step's gradients, unscaled and before clipping: a 0-d float64 tensor.

        It is a copy, made without synchronizing, or None unless that step had gradients, and `clip_norm` or
        `skip_nonfinite`.
        """
        return self._outcome(0)

    @property
    def skipped(self) -> Tensor | None:
        """Whether the last step was skipped: a 0-d bool tensor, and otherwise like `grad_norm`."""
        return self._outcome(1)

    def _outcome(self, at: int) -> Tensor | None:
        records, groups = self._records, self.param_groups
        if records.skipped_by_scaler and any(x.get("clip_norm") is not None or x.get("skip_nonfinite") for x in groups):
            device = next((param.device for param in self._listed_params()), "cpu")
            return torch.full((), (math.inf, True)[at], dtype=(torch.float64, torch.bool)[at], device=device)
        return records.outcome[at].clone() if records.outcome else None

    def _await_grad_scaler(self) -> None:
        """Count the step as skipped until it is called, since GradScaler skips one by not calling it."""
        self._records.skipped_by_scaler = True

    def replace(self, param: Tensor, new: Tensor, rows: Any = None) -> None:
        """Put another tensor in a parameter's place, with state for its rows as in `optim_gpu.Optimizer.replace`."""
        with self._editing("replace", param) as ((info, settings),):
            if new is not param and any(new is each for each in self._listed_params()):
                raise ValueError("new: expected each tensor once, found one of this optimizer's other parameters")
            replace_tensor(self, info, new, rows, settings, self._records)

    def reset(self, param: Tensor | None = None, rows: Any = None) -> None:
        """Return state to its starting values, as in `optim_gpu.Optimizer.reset`."""
        if param is None and rows is not None:
            raise ValueError("param: expected the parameter that the rows belong to, found None")
        with self._editing("reset", param) as chosen:
            for info, settings in chosen:
                reset_entry(info, rows, settings, self._records)
            if rows is None:
                self._records.graphs.restart({id(info.param) for info, _ in chosen})
            if param is None and chosen and self._rule.global_states:
                self._records.global_state.restart(self.param_groups, chosen[0][1])
                self._show_global_state()

    @contextmanager
    def averaged(self, model: torch.nn.Module | None = None) -> Iterator[None]:
        """A context in which the weights hold their average, as in `optim_gpu.Optimizer.averaged`.

        Sharded weights need their `model`, so that FSDP gathers them anew. Under ZeRO, all ranks must enter it.
        """
        check_has_average([self._rule], self.param_groups)
        with self._averaged(model):
            yield

    @contextmanager
    def _averaged(self, model: torch.nn.Module | None) -> Iterator[None]:
        self._check_not_averaged("averaged")
        wrappers.check_model("averaged", model, self._listed_params())
        having = with_an_average(self._with_fitting_state(), self._records)
        chosen = [(entry_of(self._rule, info.param, info.entry), settings.options) for info, settings in having]
        with averaged(chosen, partial(wrappers.swapping_weights, model, self._zero_wrapper())):
            try:
                self._averaging = True
                yield
            finally:
                del self._averaging

    def _with_settings(self) -> list[tuple[ParamInfo, Settings]]:
        self._take_edits()
        values = self._check(self.param_groups)
        return [(each, values[each.group].settings) for each in infos_of(self.param_groups, self.state)]

    def _with_fitting_state(self) -> list[tuple[ParamInfo, Settings]]:
        for info, _ in (infos := self._with_settings()):
            follow_resizing(self._rule, info, self._records)
        return infos

    @contextmanager
    def _editing(self, call: str, param: Tensor | None) -> Iterator[list[tuple[ParamInfo, Settings]]]:
        """Yields one parameter, or with None all, each with its group's settings. The next step makes new engines."""
        self._check_not_averaged(call)
        with self._lock, torch.no_grad():
            if param is not None:
                self._check_is_ours(param)
            chosen, self._engines = [x for x in self._with_settings() if param is None or x[0].param is param], None
            self._records.count_copies.end_loan()
            shared = self._records.global_state
            if param is not None:
                shared.follow_sizes(self.param_groups, chosen[0][1], self.state)

            def scale(name: str, factor: float) -> None:
                shared.scale(self.param_groups, chosen[0][1], name, factor)
                self._show_global_state()

            with keeping_proportions(self._rule, partial(total_magnitude, self._rule, self.state), scale):
                yield chosen
                shared.note_sizes(self.state)

    def _check_is_ours(self, param: Tensor) -> None:
        if not any(param is each for each in self._listed_params()):
            raise ValueError(f"param: expected one of this optimizer's tensors, found another {type(param).__name__}")

    def full_precision(self, param: Tensor, name: str | None = None) -> Tensor:
        """Return a copy of a parameter's master weights: float32 for 16-bit weights, with their remainder added.

        With `name`, return that state instead, decoded if it is int8.
        """
        self._check_is_ours(param)
        return in_full_precision(self._rule, param, self.state.get(param, {}), name, not self._averaging)

    def state_dict(self) -> dict[str, Any]:
        """The state and the groups. As in torch, the tensors are the live ones, which later steps change."""
        self._check_not_averaged("state_dict")
        with self._lock, self.register_state_dict_post_hook(type(self)._export, prepend=True):
            saved: dict[str, Any] = super().state_dict()
        return saved

    def _export(self, saved: dict[str, Any]) -> None:
        self._take_edits()
        infos, copies = infos_of(self.param_groups, self.state), self._records.count_copies
        live = self._records.global_state.unedited(self.param_groups[0])
        saved["param_groups"] = [each | live for each in saving.by_keys(saved["param_groups"], self.param_groups)]
        copies.end_loan()
        saved["state"] = saving.exported(self._rule, saved["state"], infos, self._records, self._begun_by_a_step)
        self._records.in_place.watch(saved["param_groups"], [(info.group, info.entry) for info in infos])
        if self._rule.narrowest:
            for number, (info, settings) in enumerate(self._with_settings()):
                saving.with_keys_of_int8(saved["state"].get(number, {}), info.param, settings.switches, self._records)
        # A graph's replays must keep the new copies up too, and no step may come before them.
        if copies.has_new:
            self._records.graphs.place_counts(self.state, copies)
            if self._engines:
                self._engines.place_counts([info.param for info in infos], self.state)
        copies.has_new = False

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a copy of our `state_dict` or of torch's. Options that it lacks stay. A misfit changes nothing."""
        self._check_not_averaged("load")
        with self.register_load_state_dict_pre_hook(FusedOptimizer._checked), torch.no_grad():
            super().load_state_dict(state_dict)

    def _checked(self, saved: dict[str, Any]) -> dict[str, Any]:
        self._take_edits()
        saved = in_torchs_form(saved)
        live, listed = self.param_groups, saving.with_shared_values(saved["param_groups"], self._rule)
        if [len(group["params"]) for group in listed] != [len(group["params"]) for group in live]:
            return saved  # which torch refuses
        groups = saving.with_fitting_names([self._merged(*x) for x in zip(listed, live, strict=True)], listed, live)
        as_live = [
            group | with_tensors(own) | {"params": own["params"]} for group, own in zip(groups, live, strict=True)
        ]
        settings = [each.settings for each in self._check(as_live)]
        checked_numbers(groups[0], settings[0])
        state = saving.imported(saved, infos_of(as_live, self.state), settings, self._records)
        groups = list(map(saving.with_live_objects, groups, listed, live))
        return {**saved, "state": state, "param_groups": groups}

    def _merged(self, saved: Mapping[str, Any], live: Mapping[str, Any]) -> dict[str, Any]:
        known = {*self._names, *IMPLEMENTATIONS, "param_names"}
        return {key: value for key, value in live.items() if key in known} | dict(saved)

    def __getstate__(self) -> dict[str, Any]:
        self._check_not_averaged("pickle")
        self._take_edits()
        for param, entry in self.state.items():
            self._records.copies.settle(param, entry)
        notes = self._records.copies.for_a_pickle(self.state)
        alone = {"_process_group": None} if self._zero_ref else {}  # A copy is no part of ZeRO.
        return {**super().__getstate__(), **alone, "state": defaultdict(dict, self.state), "_notes": notes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """`load_state_dict` ends here too."""
        super().__setstate__(state)
        self._engines, self._lock = None, threading.RLock()
        self._records = vars(self).get("_records") or Records(self._rule)
        self._records.count_copies.end_loan()
        entries = {param: x.entry if isinstance(x, saving.Loaded) else x for param, x in self.state.items()}
        self.state = WatchedState.of(entries, self._drop_engines)
        self._note_origins()
        for entry, (whole, rows) in zip(entries.values(), self.__dict__.pop("_notes", ()), strict=False):
            self._records.copies.note(entry, whole=whole, fresh_rows=rows)
        for param in self._listed_params():
            self._records.resizing.note(self._rule, param, entries.get(param, {}))
