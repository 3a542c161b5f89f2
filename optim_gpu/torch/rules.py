"""Each rule as a torch optimizer. `_arguments` has torch's order, and the rule gives the defaults."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor

from .. import rules
from ..engine.editing import keep_average
from ..errors import AveragedError, ComplexError
from ..options import SHARED, Key
from ..rule.signatures import AS_FOR_EVERY_CLASS
from . import wrappers
from .device import StepInputs
from .editing import enter_eval_mode, leave_eval_mode
from .engines import Engines
from .optimizer import FusedOptimizer
from .options import GroupValues


class SGD(FusedOptimizer, rule=rules.sgd.RULE):
    """`optim_gpu.SGD`, in place of `torch.optim.SGD`."""

    _begun_by_a_step = ("momentum_buffer",)
    _signed = ("weight_decay", "momentum")
    _arguments = "momentum dampening weight_decay nesterov * maximize foreach differentiable fused"

    def _check(self, groups: list[dict[str, Any]]) -> list[GroupValues]:
        """Refuse nesterov without momentum, but as in torch only in the constructor: a scheduler may reach 0."""
        if not self._built and any(group["nesterov"] and not group["momentum"] for group in groups):
            raise ValueError("momentum: expected more than 0 with nesterov, found 0")
        return super()._check(groups)


class RMSprop(FusedOptimizer, rule=rules.rmsprop.RULE, renamed={"alpha": "rho"}):
    """`optim_gpu.RMSprop`, in place of `torch.optim.RMSprop`."""

    _arguments = "alpha eps weight_decay momentum centered capturable foreach maximize differentiable"

    def _checked_options(self, given: list[dict[str, Any]], keys: list[Key]) -> list[GroupValues]:
        """Count a momentum below 0 as none, as torch does once the constructor has passed."""
        negative = [self._built and type(x.get("momentum")) is float and x["momentum"] < 0 for x in given]
        given = [x | {"momentum": 0} if below else x for x, below in zip(given, negative, strict=True)]
        return super()._checked_options(given, keys)


class Adam(FusedOptimizer, rule=rules.adam.ADAM):
    """`optim_gpu.Adam`, in place of `torch.optim.Adam`."""

    _arguments = (
        "betas eps weight_decay amsgrad * foreach maximize capturable differentiable fused decoupled_weight_decay"
    )


class AdamW(Adam, rule=rules.adam.ADAMW):
    """`optim_gpu.AdamW`, in place of `torch.optim.AdamW`."""

    _arguments = "betas eps weight_decay amsgrad * maximize foreach capturable differentiable fused"
    _own_defaults: ClassVar = {"decoupled_weight_decay": True}

    def _merged(self, saved: Mapping[str, Any], live: Mapping[str, Any]) -> dict[str, Any]:
        """As in torch, it stays AdamW when it loads Adam's groups."""
        return super()._merged(saved, live) | {"decoupled_weight_decay": live["decoupled_weight_decay"]}


class Adadelta(FusedOptimizer, rule=rules.adadelta.RULE):
    """`optim_gpu.Adadelta`, in place of `torch.optim.Adadelta`."""

    _arguments = "rho eps weight_decay foreach * capturable maximize differentiable"


class Adagrad(FusedOptimizer, rule=rules.adagrad.RULE):
    """`optim_gpu.Adagrad`, in place of `torch.optim.Adagrad`."""

    _arguments = "lr_decay weight_decay initial_accumulator_value eps foreach * maximize differentiable fused"


class Adamax(FusedOptimizer, rule=rules.adamax.RULE):
    """`optim_gpu.Adamax`, in place of `torch.optim.Adamax`."""

    _arguments = "betas eps weight_decay foreach * maximize differentiable capturable"


class NAdam(FusedOptimizer, rule=rules.nadam.RULE):
    """`optim_gpu.NAdam`, in place of `torch.optim.NAdam`."""

    _arguments = (
        "betas eps weight_decay momentum_decay decoupled_weight_decay * foreach maximize capturable differentiable"
    )


class RAdam(FusedOptimizer, rule=rules.radam.RULE):
    """`optim_gpu.RAdam`, in place of `torch.optim.RAdam`."""

    _arguments = "betas eps weight_decay decoupled_weight_decay * foreach maximize capturable differentiable"


class Rprop(FusedOptimizer, rule=rules.rprop.RULE):
    """`optim_gpu.Rprop`, in place of `torch.optim.Rprop`."""

    _begun_by_a_step = ("step",)
    _arguments = "etas step_sizes * capturable foreach maximize differentiable"


class ASGD(FusedOptimizer, rule=rules.asgd.RULE):
    """`optim_gpu.ASGD`, in place of `torch.optim.ASGD`."""

    _begun_by_a_step = ("step",)
    _arguments = "lambd alpha t0 weight_decay foreach maximize differentiable capturable"


class Adafactor(FusedOptimizer, rule=rules.adafactor.RULE):
    """`optim_gpu.Adafactor`, in place of `torch.optim.Adafactor`."""

    _arguments = "beta2_decay eps d weight_decay * foreach maximize"


class Muon(FusedOptimizer, rule=rules.muon.MUON):
    """`optim_gpu.Muon`, in place of `torch.optim.Muon`."""

    _arguments = "weight_decay momentum nesterov ns_coefficients eps ns_steps adjust_lr_fn"
    _own_defaults: ClassVar = {"ns_steps": 5}  # torch's class needs an int when it loads these groups.


class NorMuon(FusedOptimizer, rule=rules.muon.NORMUON):
    """`optim_gpu.NorMuon`, with the arguments of `Muon` and then `beta2`."""

    _arguments = "weight_decay momentum nesterov ns_coefficients eps ns_steps adjust_lr_fn beta2"
    _own_defaults: ClassVar = {"ns_steps": 5}


class SparseAdam(FusedOptimizer, rule=rules.adam.ADAM):
    """`optim_gpu.Adam` with `eps_hat`, in place of `torch.optim.SparseAdam`. It takes dense gradients too."""

    _arguments = "betas eps maximize"
    _own_defaults: ClassVar = {"eps_hat": True}
    _counts_with_ints = True

    def _check_param(self, param: Tensor, label: str) -> None:
        if param.is_sparse:
            raise ValueError(f"{label}: found a sparse tensor, but SparseAdam requires dense parameter tensors")
        if param.is_complex():
            raise ComplexError(f"{label}: expected a real dtype, since SparseAdam does not support complex parameters")

    def _own_masks(self, params: Iterable[Tensor]) -> dict[Tensor, Tensor]:
        """Step a gradient that is sparse in several axes as a dense one under a mask."""
        sparse = (param for param in params if getattr(param.grad, "is_sparse", False))
        return {param: _mask_of(param.grad) for param in sparse if param.grad.sparse_dim() > 1}

    def _begin_step(self, masks: Mapping[Tensor, Tensor] | None, kind: Any = Engines) -> tuple[Any, StepInputs]:
        found = self._own_masks(self._tensors())
        return super()._begin_step({**found, **(masks or {})} if found else masks, kind)


def _mask_of(grad: Tensor) -> Tensor:
    mask = torch.zeros(grad.shape[: grad.sparse_dim()], dtype=torch.bool, device=grad.device)
    return mask.index_put_(tuple(grad._indices()), mask.new_ones(()))


class Lion(FusedOptimizer, rule=rules.lion.RULE):
    """`optim_gpu.Lion`, which torch lacks."""

    _arguments = "betas weight_decay * maximize"


class LAMB(FusedOptimizer, rule=rules.lamb.RULE):
    """`optim_gpu.LAMB`, which torch lacks."""

    _arguments = "betas eps weight_decay * maximize"


class AdEMAMix(FusedOptimizer, rule=rules.ademamix.RULE):
    """`optim_gpu.AdEMAMix`, which torch lacks."""

    _arguments = "betas alpha t_alpha t_beta3 eps weight_decay * maximize"


class FTRL(FusedOptimizer, rule=rules.ftrl.RULE):
    """`optim_gpu.FTRL`, which torch lacks."""

    _arguments = "lr_power initial_accumulator_value l1 l2 l2_shrinkage beta * maximize"


class LARS(FusedOptimizer, rule=rules.lars.RULE):
    """`optim_gpu.LARS`, which torch lacks."""

    _arguments = "momentum weight_decay nesterov trust_coefficient eps * maximize"


class RowwiseAdagrad(FusedOptimizer, rule=rules.rowwiseadagrad.RULE):
    """`optim_gpu.RowwiseAdagrad`, in place of TorchRec's `RowWiseAdagrad`. It takes sparse gradients too."""

    _arguments = "lr_decay weight_decay initial_accumulator_value eps * maximize"


class Prodigy(FusedOptimizer, rule=rules.prodigy.RULE):
    """`optim_gpu.Prodigy`, in place of prodigyopt's, whose `use_bias_correction` and `decouple` it also takes.

    As there, each group has the estimate under ``"d"``. From the first step on, that is a 0-d tensor.
    """

    _arguments = "betas beta3 eps weight_decay * safeguard_warmup d0 d_coef growth_rate maximize"
    _aliases = tuple(rules.prodigy.RULE.aliases)

    def _with_defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return super()._with_defaults(self._renamed(given))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(self._renamed(param_group) if isinstance(param_group, dict) else param_group)

    def _renamed(self, given: Mapping[str, Any]) -> Any:
        """Options under our names. Without any of prodigyopt's, it is the same dict, as torch's groups are."""
        aliases = self._rule.aliases
        for theirs in (theirs for theirs, ours in aliases.items() if given.keys() >= {theirs, ours}):
            raise TypeError(f"{aliases[theirs]}: expected it once, found it also as {theirs!r}")
        return {aliases.get(key, key): x for key, x in given.items()} if given.keys() & aliases else given


class FISTA(FusedOptimizer, rule=rules.fista.RULE):
    """`optim_gpu.FISTA`, which torch lacks. The loss that is differentiated must leave out the L1 penalty."""

    _arguments = "l1 restart tol * maximize"

    def finish(self) -> None:
        """Put the solution x into the weights. Later steps go on from there."""
        self._check_not_averaged("finish")
        with self._lock, self._swapping_weights(None):
            for each in self._with_an_average(self._current_params(), use_ema=False):
                keep_average(each.for_engine(), each.settings.options)

    @property
    def done(self) -> Tensor:
        """Whether the run has converged or can make no progress: a 0-d tensor, made without synchronizing."""
        return self._number("done") != 0

    @property
    def converged(self) -> Tensor:
        """Whether `residual` has fallen to `tol` times the first one."""
        return self._number("converged") != 0

    @property
    def residual(self) -> Tensor:
        """The largest magnitude in the last step's proximal gradient. NaN before the first step, or if not finite."""
        return self._number("residual").nan_to_num(posinf=torch.nan)

    def _number(self, name: str) -> Tensor:
        group, shared = self.param_groups[0], self._records.global_state
        number = (shared.first | group | shared.unedited(group))[name]
        return torch.as_tensor(number, dtype=torch.float64)


class ScheduleFreeAdamW(FusedOptimizer, rule=rules.schedulefree.RULE):
    """`optim_gpu.ScheduleFreeAdamW`, in place of schedulefree's `AdamWScheduleFree`. It starts in training mode."""

    _arguments = "betas eps weight_decay warmup_steps r weight_lr_power foreach * maximize"
    _own_defaults: ClassVar = {"train_mode": True}

    def eval(self, model: torch.nn.Module | None = None) -> None:
        """Put the average into the weights, to evaluate or export the model. A step is refused until `train`.

        Sharded weights need their `model`, as in `averaged`.
        """
        super()._check_not_averaged("eval")
        self._change_mode("eval", model)

    def train(self, model: torch.nn.Module | None = None) -> None:
        """Put the weights back at which gradients are taken. Unless they were edited or loaded, that is to the bit."""
        if not all(map(_is_training, self.param_groups)):
            self._change_mode("train", model)

    def _change_mode(self, call: str, model: torch.nn.Module | None) -> None:
        wrappers.check_model(call, model, self._tensors())
        groups, to_training = self.param_groups, call == "train"
        with self._swapping_weights(model):
            changing = [each for each in self._current_params() if _is_training(groups[each.group]) != to_training]
            having = self._with_an_average(changing, use_ema=False)
            if to_training:
                leave_eval_mode(having)
                self._records.training_weights.clear()
            else:
                enter_eval_mode(having)
        zero = self._zero_ref and self._zero_ref()
        for group in (*groups, *(zero.param_groups if zero else ())):  # ZeRO copies its own over ours.
            group["train_mode"] = to_training

    def _check_not_averaged(self, call: str) -> None:
        super()._check_not_averaged(call)
        if call not in ("load", "state_dict", "pickle") and not all(map(_is_training, self.param_groups)):
            raise AveragedError(f"{call}: expected it in training mode; call the optimizer's train() first")


def _is_training(group: Mapping[str, Any]) -> bool:
    return bool(group.get("train_mode", True))


@cache
def _shared_section() -> str:
    """The options of every class, as a section of a docstring. Schedules and loss scalers are for arrays only."""
    docs = {name: option.doc for name, option in SHARED.items() if name != "lr_mult"}
    docs["grad_scale"] = "Divides the gradients: a number or a tensor."
    _, heading, torchs = inspect.cleandoc(FusedOptimizer.__doc__ or "").partition("Other Parameters\n----------------")
    return "".join([heading, *(f"\n{name}\n    {doc}" for name, doc in docs.items()), torchs])


def _docstring(cls: type[FusedOptimizer]) -> str:
    """Join a class's docstring, its array class's without the example, and the shared options."""
    array = (getattr(rules, cls._rule.name).__doc__ or "").partition("\n\nExamples\n")[0]
    for theirs, ours in cls._names.items():
        array = array.replace(f"\n{ours}\n", f"\n{theirs}\n")
    array = array.replace(AS_FOR_EVERY_CLASS, f"\nparams, lr\n    As in `torch.optim`.\n\n{_shared_section()}")
    return "\n\n".join([inspect.cleandoc(cls.__doc__ or ""), array])


_CLASSES = [each for each in globals().values() if isinstance(each, type) and each.__module__ == __name__]
__all__ = [each.__name__ for each in _CLASSES]
for _each in _CLASSES:
    _each.__doc__ = _each.__doc__ and _docstring(_each)
