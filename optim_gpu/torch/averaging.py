"""Puts the weights' average in their place: that of `ema_decay`, or else the rule's own."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from torch import Tensor

from ..plan.settings import Settings
from ..rule import AVERAGE
from . import shards
from .counts import HostCounts
from .entries import ParamInfo, Records
from .tensors import check_readable

Infos = Sequence[tuple[ParamInfo, Settings]]


@contextmanager
def averaged(infos: Infos, records: Records, swapping: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
    """Parameters without an average stay as they are. The weights are written only within `swapping()`."""
    having = [
        (x, settings)
        for x, settings in stepped(infos, records)
        if has_average(x, settings, settings.switches.states[-1])
    ]
    copies = [info.param.detach().clone() for info, _ in having]
    try:
        with swapping():
            for info, settings in having:
                weights, by_ema = info.param.detach(), settings.switches.states[-1]
                weights.copy_(info.entry[AVERAGE.name] if by_ema else own_average(info, settings, weights))
        yield
    finally:
        with swapping():
            for (info, _), copy in zip(having, copies, strict=True):
                info.param.detach().copy_(copy)


def stepped(infos: Infos, records: Records) -> Infos:
    """Those whose average a step has begun. That of any other is its weights."""
    entries = [info.entry for info, _ in infos]
    counts, found = HostCounts.of(entries), []
    for (info, settings), unmoved in zip(infos, records.copies.unmoved(entries, counts), strict=True):
        if info.entry and counts[info.entry.get("step", 1)] and not unmoved:
            records.copies.settle(info.param, info.entry)
            found.append((info, settings))
    return found


def has_average(info: ParamInfo, settings: Settings, by_ema: bool) -> bool:
    """Raises if the tensors that it is made from cannot be read."""
    rule = settings.rule
    names = (
        [AVERAGE.name] if by_ema else [each.name for each in rule.states if rule.average and each.name in rule.copies]
    )
    if not (by_ema or rule.average) or not info.entry.keys() >= {*names}:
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
