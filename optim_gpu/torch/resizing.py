"""Follows a parameter that the caller has resized by hand with its state, as Gaussian splatting code does."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..formats import companion_length, state_format
from ..plan.operands import operands_of
from ..rule import AVERAGE, REMAINDER, SCALES, Rule
from . import shards
from .tensors import is_plain


class _Origin(NamedTuple):
    """What a tensor of state was last seen with."""

    shape: torch.Size
    param: int  #: its id
    moment: weakref.ref[Tensor] | None


class Resizing:
    """Code that was written for torch's optimizers knows nothing of the EMA, int8 scales and remainders."""

    def __init__(self) -> None:
        #: By a parameter's id. A weak reference to it would stop `torch.utils.swap_tensors`.
        self._shapes: dict[int, torch.Size] = {}
        self._origins: Any = WeakIdKeyDictionary()  #: by an EMA or a tensor of scales

    def note(self, rule: Rule, param: Tensor, entry: dict[str, Any]) -> None:
        """Record that a parameter and its state belong together."""
        self._shapes[id(param)] = param.shape
        if beside := _beside_the_moments(entry):
            moment = next(map(weakref.ref, _moments(rule, entry).values()), None)
            self._origins.update(dict.fromkeys(beside.values(), _Origin(param.shape, id(param), moment)))

    def forget_all_but(self, params: Iterable[Tensor]) -> None:
        self._shapes = {key: self._shapes[key] for key in map(id, params) if key in self._shapes}

    def follow(self, rule: Rule, param: Tensor, entry: dict[str, Any], label: str) -> None:
        """Mend what the caller has left out of an entry, or raise if that would lose state."""
        moments = _moments(rule, entry)
        offloaded = not (moments or param.numel()) and param.grad is None
        if not entry or offloaded or any(each.shape != param.shape for each in moments.values()):
            return  # A step leaves it out, or refuses it.
        for name, tensor in _beside_the_moments(entry).items():
            if self._was_left_behind(name, tensor, param, [*moments.values()]):
                raise ValueError(
                    f"{name} of {label}: expected it to follow the parameter's rows, which were changed by hand. "
                    "Use opt.replace(param, new, rows), which carries all of the state along"
                )
        if isinstance(remainder := entry.get(REMAINDER), Tensor):
            pair = (2,) if remainder.dtype == torch.uint8 else ()
            if remainder.shape != (*param.shape, *pair):
                del entry[REMAINDER]
        if self._shapes.get(id(param)) != param.shape:
            _start_padded_copies(rule, param, entry)
        self.note(rule, param, entry)

    def _was_left_behind(self, name: str, tensor: Tensor, param: Tensor, moments: list[Tensor]) -> bool:
        if name == AVERAGE.name:
            fits = tensor.shape == param.shape
        else:
            fits = tensor.numel() == 2 * companion_length(state_format("int8"), shards.local(param).numel())
        if not fits or (origin := self._origins.get(tensor)) is None:
            return not fits
        if origin.shape != param.shape:
            return True
        # A new parameter with new moments has its rows in another order, unless those are zeros, as in a reset.
        is_new = origin.param != id(param) and origin.moment is not None and bool(moments)
        return is_new and origin.moment() is not moments[0] and bool(moments[0].any())


def _moments(rule: Rule, entry: dict[str, Any]) -> dict[str, Tensor]:
    """The rule's own state with a number for each weight."""
    operands = operands_of(rule)
    names = (operands[k].name for k in operands.rows("state", "element"))
    return {name: entry[name] for name in names if isinstance(entry.get(name), Tensor)}


def _beside_the_moments(entry: dict[str, Any]) -> dict[str, Tensor]:
    tensors = {name: x for name, x in entry.items() if isinstance(name, str) and isinstance(x, Tensor)}
    scales = {name + SCALES for name, x in tensors.items() if x.dtype == torch.int8}
    return {name: x for name, x in tensors.items() if name == AVERAGE.name or name in scales}


@torch.no_grad()  # type: ignore[untyped-decorator]
def _start_padded_copies(rule: Rule, param: Tensor, entry: dict[str, Any]) -> None:
    """An element whose state is all zeros is new. State that starts as a copy of the weights must do so there."""
    tensors = _moments(rule, entry) | {name: x for name, x in _beside_the_moments(entry).items() if name in rule.copies}
    copies = [tensor for name, tensor in tensors.items() if name in rule.copies]
    if not copies or not all(is_plain(each) and each.device == param.device for each in (param, *tensors.values())):
        return
    is_new = torch.ones_like(param, dtype=torch.bool)
    for tensor in tensors.values():
        is_new &= tensor == 0
    for tensor in copies:
        tensor.copy_(torch.where(is_new, param.to(tensor.dtype), tensor))
