"""Each rule under torch's signature."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from typing import Any, TypeAlias, TypeVar, cast

from torch import Tensor

from ..options.table import DEFAULT
from ..rules import adadelta, adagrad, adam, adamax, lamb, lion, nadam, radam, rmsprop, sgd
from .optimizer import Optimizer
from .options import IMPLEMENTATIONS

__all__ = [
    "LAMB",
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Lion",
    "NAdam",
    "Optimizer",
    "RAdam",
    "RMSprop",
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
    def construct(self: Optimizer, /, *args: Any, **kwargs: Any) -> None:
        given = signature.bind(self, *args, **kwargs).arguments
        shared = given.pop("shared", {})
        Optimizer.__init__(**left_out | given | shared)

    return cast(F, construct)


class SGD(Optimizer, rule=sgd.RULE):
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

    def _as_torch_takes(self, options: dict[str, Any]) -> dict[str, Any]:
        """A scheduler may bring Nesterov's momentum to 0."""
        return options | {"nesterov": False} if options.get("nesterov") and options.get("momentum") == 0 else options


class RMSprop(Optimizer, rule=rmsprop.RULE, renamed={"alpha": "rho"}):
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


class Adam(Optimizer, rule=adam.ADAM):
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


class Adadelta(Optimizer, rule=adadelta.RULE):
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


class Adagrad(Optimizer, rule=adagrad.RULE):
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


class Adamax(Optimizer, rule=adamax.RULE):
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


class NAdam(Optimizer, rule=nadam.RULE):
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


class RAdam(Optimizer, rule=radam.RULE):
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


class Lion(Optimizer, rule=lion.RULE):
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


class LAMB(Optimizer, rule=lamb.RULE):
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
