"""Each rule under torch's signature."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from typing import Any, TypeAlias, TypeVar, cast

import torch
from torch import Tensor

from ..errors import AveragedError, ComplexError
from ..options.table import DEFAULT
from ..rules import (
    adadelta,
    adafactor,
    adagrad,
    adam,
    adamax,
    ademamix,
    asgd,
    ftrl,
    lamb,
    lars,
    lion,
    muon,
    nadam,
    prodigy,
    radam,
    rmsprop,
    rowwiseadagrad,
    rprop,
    schedulefree,
    sgd,
)
from . import wrappers
from .editing import change_mode
from .optimizer import FusedOptimizer
from .options import IMPLEMENTATIONS, GroupValues

__all__ = [
    "ASGD",
    "FTRL",
    "LAMB",
    "LARS",
    "SGD",
    "AdEMAMix",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Lion",
    "Muon",
    "NAdam",
    "Prodigy",
    "RAdam",
    "RMSprop",
    "RowwiseAdagrad",
    "Rprop",
    "ScheduleFreeAdamW",
    "SparseAdam",
]

Params: TypeAlias = Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[dict[str, Any]]
Betas: TypeAlias = tuple[float | Tensor, float | Tensor]
F = TypeVar("F", bound=Callable[..., None])


def _passed_on(declared: F) -> F:
    """Makes a constructor of a signature. It tells what was given from what was left out, which a convention sets."""
    signature = inspect.signature(declared)
    named = [each for each in signature.parameters.values() if each.default is not each.empty]
    left_out = {each.name: each.default if each.name in IMPLEMENTATIONS else DEFAULT for each in named}

    @wraps(declared)
    def construct(self: FusedOptimizer, /, *args: Any, **kwargs: Any) -> None:
        given = signature.bind(self, *args, **kwargs).arguments
        shared = given.pop("shared", {})
        FusedOptimizer.__init__(**left_out | given | shared)

    return cast(F, construct)


class SGD(FusedOptimizer, rule=sgd.RULE):
    """`optim_gpu.SGD`, in place of `torch.optim.SGD`."""

    _begun_by_a_step = ("momentum_buffer",)
    _signed = ("weight_decay", "momentum")

    @_passed_on
    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        **shared: Any,
    ) -> None: ...

    def _check(self, groups: list[dict[str, Any]]) -> list[GroupValues]:
        """As in torch, only the constructor refuses this. A scheduler may bring the momentum to 0."""
        if not self._built and any(group["nesterov"] and not group["momentum"] for group in groups):
            raise ValueError("momentum: expected more than 0 with nesterov, found 0")
        return super()._check(groups)


class RMSprop(FusedOptimizer, rule=rmsprop.RULE, renamed={"alpha": "rho"}):
    """`optim_gpu.RMSprop`, in place of `torch.optim.RMSprop`."""

    @_passed_on
    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **shared: Any,
    ) -> None: ...

    def _as_torch_takes(self, options: dict[str, Any]) -> dict[str, Any]:
        """A momentum below 0 counts as none."""
        return options | {"momentum": 0} if type(x := options.get("momentum")) is float and x < 0 else options


class Adam(FusedOptimizer, rule=adam.ADAM):
    """`optim_gpu.Adam`, in place of `torch.optim.Adam`."""

    @_passed_on
    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        **shared: Any,
    ) -> None: ...


class AdamW(Adam, rule=adam.ADAMW):
    """`optim_gpu.AdamW`, in place of `torch.optim.AdamW`."""

    @_passed_on
    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **shared: Any,
    ) -> None: ...

    def _with_defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return super()._with_defaults({"decoupled_weight_decay": DEFAULT, **given})

    def _merged(self, saved: Mapping[str, Any], live: Mapping[str, Any]) -> dict[str, Any]:
        """As in torch, it stays AdamW when it loads Adam's groups."""
        return super()._merged(saved, live) | {"decoupled_weight_decay": live["decoupled_weight_decay"]}


class Adadelta(FusedOptimizer, rule=adadelta.RULE):
    """`optim_gpu.Adadelta`, in place of `torch.optim.Adadelta`."""

    @_passed_on
    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
        **shared: Any,
    ) -> None: ...


class Adagrad(FusedOptimizer, rule=adagrad.RULE):
    """`optim_gpu.Adagrad`, in place of `torch.optim.Adagrad`."""

    @_passed_on
    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **shared: Any,
    ) -> None: ...


class Adamax(FusedOptimizer, rule=adamax.RULE):
    """`optim_gpu.Adamax`, in place of `torch.optim.Adamax`."""

    @_passed_on
    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 2e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        **shared: Any,
    ) -> None: ...


class NAdam(FusedOptimizer, rule=nadam.RULE):
    """`optim_gpu.NAdam`, in place of `torch.optim.NAdam`."""

    @_passed_on
    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 2e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        **shared: Any,
    ) -> None: ...


class RAdam(FusedOptimizer, rule=radam.RULE):
    """`optim_gpu.RAdam`, in place of `torch.optim.RAdam`."""

    @_passed_on
    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        **shared: Any,
    ) -> None: ...


class Rprop(FusedOptimizer, rule=rprop.RULE):
    """`optim_gpu.Rprop`, in place of `torch.optim.Rprop`."""

    _begun_by_a_step = ("step",)

    @_passed_on
    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
        *,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **shared: Any,
    ) -> None: ...


class ASGD(FusedOptimizer, rule=asgd.RULE):
    """`optim_gpu.ASGD`, in place of `torch.optim.ASGD`."""

    _begun_by_a_step = ("step",)

    @_passed_on
    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        **shared: Any,
    ) -> None: ...


class Adafactor(FusedOptimizer, rule=adafactor.RULE):
    """`optim_gpu.Adafactor`, in place of `torch.optim.Adafactor`."""

    @_passed_on
    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        **shared: Any,
    ) -> None: ...


class Muon(FusedOptimizer, rule=muon.RULE):
    """`optim_gpu.Muon`, in place of `torch.optim.Muon`."""

    @_passed_on
    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        **shared: Any,
    ) -> None: ...

    def _with_defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """torch's class needs an int when it loads these groups."""
        defaults = super()._with_defaults(given)
        return defaults | {"ns_steps": int(defaults["ns_steps"])} if given["ns_steps"] is DEFAULT else defaults


class SparseAdam(FusedOptimizer, rule=adam.ADAM):
    """`optim_gpu.Adam` with `eps_hat`, in place of `torch.optim.SparseAdam`. It takes dense gradients too."""

    @_passed_on
    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
        **shared: Any,
    ) -> None: ...

    def _with_defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return super()._with_defaults({"eps_hat": True, **given})

    def _check_param(self, param: Tensor, label: str) -> None:
        if param.is_sparse:
            raise ValueError(f"{label}: found a sparse tensor, but SparseAdam requires dense parameter tensors")
        if param.is_complex():
            raise ComplexError(f"{label}: expected a real dtype, since SparseAdam does not support complex parameters")

    def _masks(self, given: Mapping[Tensor, Tensor] | None) -> Mapping[Tensor, Tensor] | None:
        """A gradient that is sparse in several axes is stepped as a dense one under a mask."""
        params = self._listed_params()
        found = {p: _mask_of(p.grad) for p in params if getattr(p.grad, "is_sparse", False) and p.grad.sparse_dim() > 1}
        return {**found, **(given or {})} if found else given

    def _export(self, saved: dict[str, Any]) -> None:
        """torch's class counts with an int."""
        super()._export(saved)
        for entry in saved["state"].values():
            entry.update({"step": int(entry["step"])} if "step" in entry else {})


def _mask_of(grad: Tensor) -> Tensor:
    mask = torch.zeros(grad.shape[: grad.sparse_dim()], dtype=torch.bool, device=grad.device)
    return mask.index_put_(tuple(grad._indices()), mask.new_ones(()))


class Lion(FusedOptimizer, rule=lion.RULE):
    """`optim_gpu.Lion`, which torch lacks."""

    @_passed_on
    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-4,
        betas: Betas = (0.9, 0.99),
        weight_decay: float = 1e-3,
        *,
        maximize: bool = False,
        **shared: Any,
    ) -> None: ...


class LAMB(FusedOptimizer, rule=lamb.RULE):
    """`optim_gpu.LAMB`, which torch lacks."""

    @_passed_on
    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        **shared: Any,
    ) -> None: ...


class AdEMAMix(FusedOptimizer, rule=ademamix.RULE):
    """`optim_gpu.AdEMAMix`, which torch lacks."""

    @_passed_on
    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        t_alpha: float | None = 0,
        t_beta3: float | None = 0,
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        **shared: Any,
    ) -> None: ...


class FTRL(FusedOptimizer, rule=ftrl.RULE):
    """`optim_gpu.FTRL`, which torch lacks."""

    @_passed_on
    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        lr_power: float = -0.5,
        initial_accumulator_value: float = 0.1,
        l1: float = 0,
        l2: float = 0,
        l2_shrinkage: float = 0,
        beta: float = 0,
        *,
        maximize: bool = False,
        **shared: Any,
    ) -> None: ...


class LARS(FusedOptimizer, rule=lars.RULE):
    """`optim_gpu.LARS`, which torch lacks."""

    @_passed_on
    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1.0,
        momentum: float = 0.9,
        weight_decay: float = 0,
        nesterov: bool = False,
        trust_coefficient: float = 1e-3,
        eps: float = 0,
        *,
        maximize: bool = False,
        **shared: Any,
    ) -> None: ...


class RowwiseAdagrad(FusedOptimizer, rule=rowwiseadagrad.RULE):
    """`optim_gpu.RowwiseAdagrad`, in place of TorchRec's `RowWiseAdagrad`. It takes sparse gradients too."""

    @_passed_on
    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
        **shared: Any,
    ) -> None: ...


class Prodigy(FusedOptimizer, rule=prodigy.RULE):
    """`optim_gpu.Prodigy`, in place of prodigyopt's, whose `use_bias_correction` and `decouple` it also takes.

    As there, each group has the estimate under ``"d"``. From the first step on, that is a 0-d tensor.
    """

    @_passed_on
    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1.0,
        betas: Betas = (0.9, 0.999),
        beta3: float | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        safeguard_warmup: bool = False,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        growth_rate: float = math.inf,
        maximize: bool = False,
        **shared: Any,
    ) -> None: ...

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


class ScheduleFreeAdamW(FusedOptimizer, rule=schedulefree.RULE):
    """`optim_gpu.ScheduleFreeAdamW`, in place of schedulefree's `AdamWScheduleFree`. It starts in training mode."""

    @_passed_on
    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 2.5e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        **shared: Any,
    ) -> None: ...

    def eval(self, model: torch.nn.Module | None = None) -> None:
        """Put the average into the weights, to evaluate or export the model. A step is refused until `train`.

        Sharded weights need their `model`, as in `averaged`.
        """
        super()._check_not_averaged("eval")
        self._change_mode("eval", model)

    def train(self, model: torch.nn.Module | None = None) -> None:
        """Put the weights back at which gradients are taken. Unless they were edited or loaded, that is to the bit."""
        if not all(group.get("train_mode", True) for group in self.param_groups):
            self._change_mode("train", model)

    def _change_mode(self, call: str, model: torch.nn.Module | None) -> None:
        wrappers.check_model(call, model, self._listed_params())
        zero = self._zero_wrapper()
        with wrappers.swapping_weights(model, zero):
            change_mode(call == "train", self._with_fitting_state(), self.param_groups, self._records)
        for group in (*self.param_groups, *(zero.param_groups if zero else ())):  # ZeRO copies its own over ours.
            group["train_mode"] = call == "train"

    def _with_defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return super()._with_defaults(given) | {"train_mode": True}

    def _check_not_averaged(self, call: str) -> None:
        super()._check_not_averaged(call)
        if call not in ("load", "state_dict", "pickle") and not all(
            group.get("train_mode", True) for group in self.param_groups
        ):
            raise AveragedError(f"{call}: expected it in training mode; call the optimizer's train() first")
