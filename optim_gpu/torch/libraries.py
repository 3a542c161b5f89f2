"""Rewrites the `state_dict`s of Apex's, optimi's and schedulefree's optimizers in our form, which is torch's."""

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
        if group.keys() >= {"k", "weight_sum", "lr_max"}:  # schedulefree keeps these for a whole group.
            numbers = {"step": group.pop("k"), **{name: float(group.pop(name)) for name in ("weight_sum", "lr_max")}}
            entries = {number: entry | numbers for number, entry in entries.items()}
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
