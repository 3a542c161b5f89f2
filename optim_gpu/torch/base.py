"""What `torch.optim.Optimizer` becomes when ``optim_gpu.torch`` is imported in place of `torch.optim`."""

from __future__ import annotations

from abc import ABC
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from .optimizer import FusedOptimizer


def _inherited(name: str) -> Callable[..., Any]:
    """A method that is ours for our optimizers, also where it is called as ``Optimizer.step(self)``."""

    @wraps(getattr(torch.optim.Optimizer, name), updated=())
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if Optimizer in type(self).__mro__:
            return getattr(super(Optimizer, self), name)(*args, **kwargs)
        base = FusedOptimizer if isinstance(self, FusedOptimizer) else torch.optim.Optimizer
        return getattr(base, name)(self, *args, **kwargs)

    return method


class Optimizer(torch.optim.Optimizer, ABC):  # type: ignore[misc]
    """Stands for `torch.optim.Optimizer`: every torch optimizer is an instance, and a subclass brings its own `step`.

    A subclass with ``rule=`` is a `FusedOptimizer` of that rule instead.
    """

    step = _inherited("step")
    add_param_group = _inherited("add_param_group")
    state_dict = _inherited("state_dict")
    load_state_dict = _inherited("load_state_dict")
    __getstate__ = _inherited("__getstate__")
    __setstate__ = _inherited("__setstate__")

    def __init_subclass__(cls, **arguments: Any) -> None:
        if arguments.get("rule") is not None and not issubclass(cls, FusedOptimizer):
            bases = cls.__bases__
            after = 1 + max(at for at, base in enumerate(bases) if Optimizer in base.__mro__)
            cls.__bases__ = (*bases[:after], FusedOptimizer, *bases[after:])
        super().__init_subclass__(**arguments)

    def __init__(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Takes the arguments of torch's class, or with a rule those of `FusedOptimizer`."""
        _inherited("__init__")(self, params, *args, **kwargs)

    @classmethod
    def __subclasshook__(cls, other: type) -> Any:
        return issubclass(other, torch.optim.Optimizer) if cls is Optimizer else NotImplemented
