"""Rewrites the `state_dict`s of Apex, optimi, schedulefree and prodigyopt in our form, which is torch's."""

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
        if group.keys() >= {"d0", "use_bias_correction", "decouple"}:
            _from_prodigyopt(group, list(entries.values()))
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


def _from_prodigyopt(group: dict[str, Any], entries: list[dict[str, Any]]) -> None:
    if (stride := group.pop("slice_p", 1)) != 1:
        raise ValueError(f"slice_p: expected a run of prodigyopt with 1, which keeps all of its state; found {stride}")
    group["bias_correction"], group["decoupled_weight_decay"] = group.pop("use_bias_correction"), group.pop("decouple")
    for entry in entries:  # It flattens these two, and keeps a single 0 for weights that start as zeros.
        like = entry["exp_avg_sq"]
        entry |= {name: entry[name].reshape(-1).expand(like.numel()).reshape(like.shape) for name in ("s", "p0")}
        entry.setdefault("exp_avg", like.new_zeros(like.shape))  # It has none at β₁ = 0.
