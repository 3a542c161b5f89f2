"""A planner for torch.distributed.checkpoint, which is too slow to import for `optim_gpu.torch` to include it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.checkpoint import DefaultLoadPlanner, LoadPlan, TensorStorageMetadata

from .codes import CODES

__all__ = ["LoadPlanner"]
#: The options that decide what a momentum buffer means. A group has them only if they were given.
_SHAPE_MOMENTUM = ".lr_in_momentum", ".convention"


class LoadPlanner(DefaultLoadPlanner):  # type: ignore[misc]
    """Lets ``dcp.load`` read a run that lacks some of our optimizers' keys, such as a run of torch's optimizers.

    State and options that the checkpoint lacks stay as they are. It raises before anything is read if the checkpoint
    has state for a parameter that the optimizer would drop or misread, as under another class, `state_dtype` or
    `lr_in_momentum`, or if it lacks a key outside the optimizers.
    """

    def __init__(self) -> None:
        super().__init__(allow_partial_load=True)

    def create_local_plan(self) -> LoadPlan:
        saved = self.metadata.state_dict_metadata
        for key, each in saved.items():  # Format 1 also has codes as plain tensors.
            if _is_array(each) and each.properties.dtype == torch.int8 and f"{key}.{CODES}" in self.state_dict:
                self.state_dict[key] = self.state_dict.pop(f"{key}.{CODES}")
        plan = super().create_local_plan()
        _check(self.state_dict, saved)
        return plan


def _is_array(saved: Any) -> bool:
    return isinstance(saved, TensorStorageMetadata) and len(saved.size) > 0


def _entry(key: str) -> str:
    """The key of the parameter's entry, or of the group, that holds this one."""
    return key.removesuffix(f".{CODES}").rpartition(".")[0]


def _check(live: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    """Compare a flattened `state_dict` with a checkpoint's metadata."""
    optimizers = {key.partition("param_groups")[0] for key in saved if "param_groups" in key}
    states, groups = (tuple(f"{each}{part}." for each in optimizers) for part in ("state", "param_groups"))
    entries = set(map(_entry, live))
    for key in sorted(live.keys() ^ saved.keys()):
        if key in live and not key.startswith(states + groups):
            raise ValueError(f"{key}: expected it in the checkpoint, which lacks it")
        if key.startswith(states) and _is_array(saved.get(key)) and _entry(key) in entries:
            raise ValueError(
                f"{key}: expected the optimizer to have this state of the checkpoint, which would be lost. Make it "
                "with the saved run's class and options, such as state_dtype, and assign new ones after loading"
            )
        is_unmatched = key.endswith(_SHAPE_MOMENTUM) and live.get(key, True)
        if is_unmatched and key.startswith(groups) and f"{_entry(key)}.momentum" in live:
            raise ValueError(
                f"{key}: expected the saved run's value, since it gives the momentum its meaning, but only "
                f"the {'optimizer' if key in live else 'checkpoint'} sets it. Make the optimizer as that run did"
            )
