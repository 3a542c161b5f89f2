"""Rewrites the `state_dict`s of Apex's and optimi's optimizers in torch's form."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def in_torchs_form(saved: Mapping[str, Any]) -> dict[str, Any]:
    """The given dict stays as it is."""
    state, groups = dict(saved["state"]), [dict(group) for group in saved["param_groups"]]
    for group in groups:
        entries = {number: dict(state[number]) for number in group["params"] if state.get(number)}
        if "step" in group:  # Both count a group's steps, and not each parameter's.
            for entry in entries.values():
                entry.setdefault("step", group["step"])
        if group.keys() >= {"beta1", "beta2", "kahan_sum"}:
            _from_optimi(group, list(entries.values()))
        state |= entries
    return {**saved, "state": state, "param_groups": groups}


def _from_optimi(group: dict[str, Any], entries: list[dict[str, Any]]) -> None:
    group["betas"] = group.pop("beta1"), group.pop("beta2")
    group["decoupled_weight_decay"] = group.get("decouple_wd", True)
    if group.get("decouple_lr"):  # Its decay then goes by lr / max_lr.
        group.update(decoupled_weight_decay=True, weight_decay=group["weight_decay"] / group["max_lr"])
    for entry in entries:
        if "exp_avg_sq" in entry and "step" in entry:  # Its Adam and RAdam store the moments after bias correction.
            for name, beta in zip(("exp_avg", "exp_avg_sq"), group["betas"], strict=True):
                wide = entry[name].float() if entry[name].element_size() == 2 else entry[name]
                entry[name] = wide * (1 - beta ** int(entry["step"]))
