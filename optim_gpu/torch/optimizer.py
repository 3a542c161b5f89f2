"""The step of a torch optimizer.

Everything lives in `param_groups` and `state`, and engines only cache them. A step goes through these:

1. `FusedOptimizer.step` has `Engines.follow` compare them with the last step's, and makes new engines if it must.
2. `Engines.step` hands each device's gradients to `DeviceEngine.check`, which has `Engine.check` find their kernels.
3. `Step.run` launches those. Where devices, ranks or optimizers share a sum, `measure_and_write` does so in stages.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from ..interface import stepped_alone
from .backward import BUCKET_BYTES, StepInBackward
from .device import StepInputs
from .editing import Editing
from .engines import Engines
from .saving import Saving
from .wrappers import FusedUnscaling


class FusedOptimizer(Editing, Saving):
    """The base class of our torch optimizers. For a rule of your own, derive from it or `Optimizer` with ``rule=``.

    They take torch's arguments, and the options that `optim_gpu.Optimizer` lists. Schedules are left to
    `torch.optim.lr_scheduler`, and loss scalers to `torch.amp.GradScaler`.

    Between steps, `param_groups` and `state` are yours to edit:

    - `skip_nonfinite`, `grad_scale`, `seed`, `convention` and a global `clip_norm` appear in every group, and must be
      the same in all. Only `convention`, `backend` and the process groups are fixed at construction.
    - State may be offloaded, also by resizing its storage. A step that needs it then raises. As in torch, shrinking a
      gradient's storage goes unnoticed.
    - Clearing `state` frees its memory at once, or at the next step if you have assigned a dict of your own.
    - A tensor that you assign as a ``"step"``, such as one in shared memory, is kept.
    - A tensor as `lr_mult` or in `bounds` is checked at the next step. One with a single element is read as a number.
    - If you resize a parameter and its moments by hand, its remainders start afresh, and so does the EMA of rows whose
      state you pad with zeros. If the EMA or the scales of int8 state are left behind, the next step raises.

    As in torch, an optimizer without parameters is made from ``[{"params": []}]``.

    Other Parameters
    ----------------
    fused
        Lets GradScaler leave unscaling and skipping to the step. The step itself is always fused.
    foreach, capturable
        Accepted, and without effect. A step can be captured in a CUDA graph either way, after an ordinary one.
    differentiable
        Must be False.
    lr_mult
        Multiplies the learning rate: a number, a tensor, or a dict of those by parameter. It also says what a number
        under a group's ``"lr_mult"`` means: None leaves that key to the caller, and any other value makes it this
        option. Without either, a number other than 1 there is refused.
    process_group
        Ranks that each hold other parameters of one model, such as the stages of a pipeline. They then share the
        global norm and the decision to skip. Under ZeroRedundancyOptimizer, the default is that wrapper's.
    ns_group
        For `Muon` and other rules with a transform: ranks that hold the same parameters and gradients, as under DDP.
        They divide the matrices among them.
    """

    _step_supports_amp_scaling = FusedUnscaling()
    #: Set while a `Combined` calls a subclass's own `step`: it takes this optimizer's step together with the others'.
    _rest_of_combined_step: Callable[[Mapping[Tensor, Tensor] | None], None] | None = None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None, *, masks: Mapping[Tensor, Tensor] | None = None) -> Any:
        """Take one step, after calling `closure` if there is one, and return what that returned.

        `masks` may have for some parameters a boolean tensor over their leading axes, as in `optim_gpu.Masked`.

        GradScaler's own search for inf and NaN also covers the hidden gradients.
        """
        self._check_may_step(is_alone=self._rest_of_combined_step is None)
        loss = evaluate(closure)
        if self._rest_of_combined_step:
            self._rest_of_combined_step(masks)
            return loss
        with self._lock, torch.set_grad_enabled(False):
            engines, given = self._begin_step(masks)
            engines.step(given)
            self._end_step(engines)
        return loss

    _our_step = staticmethod(step)

    def step_in_backward(self, bucket_bytes: int = BUCKET_BYTES) -> AbstractContextManager[None]:
        """Return a block that steps and frees the gradients of a backward pass as they become final.

        It stands in for `step` and `zero_grad`, and gives the same weights. Gradients are stepped together until they
        take `bucket_bytes`. Entering it raises for what needs all of them first, such as a global `clip_norm`.

        The block is one step for schedulers and hooks, and can be captured in a CUDA graph. It reads the options and
        runs pre-step hooks on entering, and leaves no gradient for `clip_grad_norm_`. A bucket takes two launches, and
        nothing synchronizes.

        A parameter waits for the block's end while another tensor shares its memory, such as ``w.data`` or a
        `state_dict` that you hold. So do plain tensors in a process that has a process group, since DDP has not
        averaged them before. A second gradient for a parameter is refused, so checkpoint shared weights with
        ``use_reentrant=False``. After an exception, a note on it says how many parameters have stepped. The others keep
        their gradients.
        """
        return StepInBackward(self, lambda: [self], bucket_bytes)

    def _check_may_step(self, is_alone: bool) -> None:
        self._check_not_averaged("step")
        if is_alone and self._in_combined and any(x is not None for x in self._shared_options().values()):
            raise stepped_alone(type(self).__name__)

    def _own_masks(self, params: Iterable[Tensor]) -> dict[Tensor, Tensor]:
        """The masks that the class itself puts on some of these parameters' gradients."""
        return {}

    def _begin_step(self, masks: Mapping[Tensor, Tensor] | None, kind: Any = Engines) -> tuple[Any, StepInputs]:
        """Return engines that fit the groups and the state as they are now, and what those need beside gradients."""
        self._take_in_place_edits()
        self._records.in_place.before_step()
        self._records.skipped_by_scaler = False
        attributes: Any = vars(self)  # Writing here spares `__setattr__`.
        # GradScaler sets these two for the length of a step.
        outer_scale, found_inf = attributes.get("grad_scale"), attributes.get("found_inf")
        under_scaler = outer_scale is not None or found_inf is not None
        # Until the step has ended, an error or Ctrl-C may leave the engines with views of tensors that are gone.
        engines, attributes["_engines"] = self._engines, None
        if not (type(engines) is kind and engines and engines.follow(self, under_scaler)):
            del engines  # The new ones may need its memory.
            engines = kind(self, under_scaler)
        own_scale = self.param_groups[0].get("grad_scale")
        scale = 1 if own_scale is None else own_scale
        if outer_scale is not None:
            scale = outer_scale * scale
        return engines, StepInputs(self.param_groups, scale, found_inf, masks)

    def _end_step(self, engines: Engines) -> None:
        self.__dict__["_engines"] = engines
        if self._rule.global_states:
            self._records.global_state.refresh(self.param_groups)

    @property
    def grad_norm(self) -> Tensor | None:
        """The norm of the last step's gradients, unscaled and before clipping: a 0-d float64 tensor.

        It is a copy, made without synchronizing, or None unless that step had gradients, and `clip_norm` or
        `skip_nonfinite`.
        """
        return self._outcome("grad_norm", math.inf, torch.float64)

    @property
    def skipped(self) -> Tensor | None:
        """Whether the last step was skipped: a 0-d bool tensor, and otherwise like `grad_norm`.

        It is also True if GradScaler left the step out, and `grad_norm` is then inf.
        """
        return self._outcome("skipped", True, torch.bool)

    def _outcome(self, name: str, if_not_called: float, dtype: torch.dtype) -> Tensor | None:
        records, groups = self._records, self.param_groups
        if records.skipped_by_scaler and any(x.get("clip_norm") is not None or x.get("skip_nonfinite") for x in groups):
            device = next((tensor.device for tensor in self._tensors()), "cpu")
            return torch.full((), if_not_called, dtype=dtype, device=device)
        return records.outcome[name].clone() if records.outcome else None

    def _await_grad_scaler(self) -> None:
        """Count the step as skipped until it is called, since GradScaler skips one by not calling it."""
        self._records.skipped_by_scaler = True


def evaluate(closure: Callable[[], Any] | None) -> Any:
    """Call a step's closure, if there is one, with gradients on."""
    if closure is None:
        return None
    with torch.enable_grad():
        return closure()
