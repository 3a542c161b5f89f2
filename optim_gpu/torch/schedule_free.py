"""Schedule-Free's two modes. Each group's is under "train_mode", so that a checkpoint taken in either one resumes."""

from __future__ import annotations

from typing import Any

import torch

from .averaging import Infos, has_average, own_average, stepped
from .entries import Records


def to_eval(infos: Infos, groups: list[dict[str, Any]], records: Records) -> None:
    chosen = _in_mode(True, infos, groups, records)
    for info, settings in chosen:  # A group that the rule refuses leaves all as they are.
        own_average(info._replace(entry={"z": 0}), settings, 0)
    for info, settings in chosen:
        records.training_weights[info.param] = weights = info.param.detach().clone()
        info.param.detach().copy_(own_average(info, settings, weights))


def to_train(infos: Infos, groups: list[dict[str, Any]], records: Records) -> None:
    """Where a weight is still the average that `to_eval` wrote, its copy returns. Elsewhere the formula is inverted."""
    for info, settings in _in_mode(False, infos, groups, records):
        average, z = info.param.detach(), info.entry["z"]
        weights = z + (average - z) * settings.options.betas[0]
        if (copy := records.training_weights.get(info.param)) is not None and copy.shape == average.shape:
            copy = copy.to(average)
            weights = torch.where(own_average(info, settings, copy).to(average) == average, copy, weights)
        average.copy_(weights)
    records.training_weights.clear()


def _in_mode(training: bool, infos: Infos, groups: list[dict[str, Any]], records: Records) -> Infos:
    chosen = (
        each for each in stepped(infos, records) if bool(groups[each[0].group].get("train_mode", True)) == training
    )
    return [each for each in chosen if has_average(*each, by_ema=False)]
