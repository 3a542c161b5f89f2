"""What `torch.optim.Optimizer` becomes when ``optim_gpu.torch`` is imported in place of `torch.optim`."""

from __future__ import annotations

from abc import ABC
from typing import Any

import torch

from .optimizer import FusedOptimizer


class Optimizer(torch.optim.Optimizer, ABC):  # type: ignore[misc]
    """Stands for `torch.optim.Optimizer`: every torch optimizer is an instance, and a subclass brings its own `step`.

    A subclass with ``rule=`` is a `FusedOptimizer` of that rule instead.
    """

    def __init_subclass__(cls, **arguments: Any) -> None:
        if arguments.get("rule") is not None and not issubclass(cls, FusedOptimizer):
            bases = cls.__bases__
            after = 1 + max(at for at, base in enumerate(bases) if Optimizer in base.__mro__)
            cls.__bases__ = (*bases[:after], FusedOptimizer, *bases[after:])
        super().__init_subclass__(**arguments)

    def __init__(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Takes the arguments of torch's class, or with a rule those of `FusedOptimizer`."""
        super().__init__(params, *args, **kwargs)

    @classmethod
    def __subclasshook__(cls, other: type) -> Any:
        return issubclass(other, torch.optim.Optimizer) if cls is Optimizer else NotImplemented
