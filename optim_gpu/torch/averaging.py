"""Puts the weights' average in their place: that of `ema_decay`, or else the rule's own."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from ..plan.settings import Settings
from ..rule import AVERAGE
from . import shards
from .entries import ParamInfo
from .tensors import check_readable


@contextmanager
def averaged(infos: Sequence[tuple[ParamInfo, Settings]]) -> Iterator[None]:
    """Parameters without an average stay as they are."""
    having = [(info, settings) for info, settings in infos if has_average(info, settings, settings.switches.states[-1])]
    copies = [info.param.detach().clone() for info, _ in having]
    try:
        for info, settings in having:
            weights = info.param.detach()
            weights.copy_(
                info.entry[AVERAGE.name] if settings.switches.states[-1] else own_average(info, settings, weights)
            )
        yield
    finally:
        for (info, _), copy in zip(having, copies, strict=True):
            info.param.detach().copy_(copy)


def has_average(info: ParamInfo, settings: Settings, by_ema: bool) -> bool:
    """Raises if the tensors that it is made from cannot be read."""
    rule = settings.rule
    names = (
        [AVERAGE.name] if by_ema else [each.name for each in rule.states if rule.average and each.name in rule.copies]
    )
    if not (by_ema or rule.average) or not (info.entry and info.entry.get("step", 1) and info.entry.keys() >= {*names}):
        return False
    check_readable(shards.local(info.param.detach()), "a parameter")
    for average in map(info.entry.__getitem__, names):
        check_readable(shards.local(average), "the average")
        if average.shape != info.param.shape:
            raise ValueError(f"the average: expected shape {tuple(info.param.shape)}, found {tuple(average.shape)}")
    return True


def own_average(info: ParamInfo, settings: Settings, weights: Tensor) -> Tensor:
    assert settings.rule.average
    return settings.rule.average(settings.options, weights, info.entry)
