"""Converts between `optimizer.state` and a `state_dict`, also one of torch's or of another library's."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..engine.parameters import held_by_state
from ..formats import companion_length, decoded, in_other_width, state_format, stored_as
from ..options import Key, Switches
from ..plan.operands import operands_of
from ..plan.settings import Settings, settle
from ..rule import REMAINDER, SCALES, Rule
from . import shards
from .counts import HostCounts, float_for
from .entries import CODES, ParamInfo, check_loaded, conformed, follow_resizing
from .options import WHOLE, dicts_in, rekeyed, with_tensors
from .records import Records
from .tensors import is_plain, numpy_dtype, on_host


class Loaded:
    """Carries a parameter's state past torch's casts, which would give it all the parameter's dtype."""

    def __init__(self, entry: dict[str, Any]) -> None:
        self.entry = entry


class _Staying:
    """Carries a live option past torch's deep copy, which would copy the parameters that are its keys."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __deepcopy__(self, memo: object) -> Any:
        return self._value


def with_live_objects(merged: Mapping[str, Any], saved: Mapping[str, Any], live: Mapping[str, Any]) -> dict[str, Any]:
    """A group to load, in which what stays is the live object, which the caller may go on editing in place."""
    staying = {key: value for key, value in live.items() if key not in saved and merged.get(key) is value}
    return {**merged, **{key: _Staying(value) for key, value in (staying | with_tensors(live)).items()}}


def imported(
    saved: Mapping[str, Any], infos: Sequence[ParamInfo], settings: Sequence[Settings], records: Records
) -> dict[Any, Any]:
    """A `state_dict`'s state, checked and in the formats of each group's settings. `infos` have the live entries."""
    state, numbers = dict(saved["state"]), (number for group in saved["param_groups"] for number in group["params"])
    counts = HostCounts.of([*state.values(), *(live.entry for live in infos)])
    loaded, steps = [], []
    for number, live in zip(numbers, infos, strict=True):
        if entry := state.get(number):
            _check_is_ours(settings[live.group], info := live._replace(entry=entry))
            _check_meaning(settings[live.group], saved["param_groups"][live.group], info, counts)
            check_loaded(settings[live.group], info, live.entry, records)
            if not (info.param.is_meta and any(getattr(each, "is_meta", False) for each in entry.values())):
                entry = conformed(settings[live.group], info, live.entry, records, counts)
                records.copies.pass_on(live.entry, entry)
                loaded.append((info.param, entry, settings[live.group]))
                steps.append(counts[info.entry.get("step")] or 0)
            state[number] = Loaded(entry)
    records.copies.note_if_unmoved(loaded, steps)
    return state


def exported(
    rule: Rule, state: Mapping[Any, Any], infos: Sequence[ParamInfo], records: Records, begun_by_a_step: Collection[str]
) -> dict[Any, Any]:
    """The state of torch's own `state_dict`, in a form that other optimizers and checkpointers can take."""
    saved, counts = dict(state), HostCounts.of(state.values())
    for number, info in enumerate(infos):
        if isinstance(entry := saved.get(number), dict):
            follow_resizing(rule, info, records)
            records.copies.settle(info.param, entry)
            saved[number] = dict(entry)
            step = entry.get("step")
            is_offloaded = isinstance(step, Tensor) and not is_plain(step)
            if step is not None and not is_offloaded:
                saved[number] = _exported_entry(rule, info.param, entry, int(counts[step]), records, begun_by_a_step)
    return saved


def with_keys_of_int8(entry: dict[str, Any], param: Tensor, switches: Switches, records: Records) -> None:
    """Give state that stays wider than int8 the keys of codes, with scales of 0.

    torch.distributed.checkpoint loads only into the keys that it finds, and a checkpoint may have codes for that state.
    """
    format = state_format(switches.state_dtype)
    for name, _ in switches.narrowest if format.scaled and not shards.is_flattened(param) else ():
        if isinstance(values := entry.get(name), Tensor):
            local = shards.local(values)
            with torch.inference_mode(False):
                zeros = torch.zeros(companion_length(format, local.numel()), 2, dtype=torch.uint8, device=local.device)
            entry[name], entry[name + SCALES] = {CODES: values}, records.unused_scales.setdefault(values, zeros)


def _exported_entry(
    rule: Rule, param: Tensor, entry: Mapping[str, Any], count: int, records: Records, begun_by_a_step: Collection[str]
) -> dict[str, Any]:
    """An entry as `state_dict` gives it. Its tensors are all live, as torch's are, or else all copies."""
    saved, step = dict(entry), entry["step"]
    elementwise = [name for name in operands_of(rule).kept if getattr(saved.get(name), "ndim", 0)]
    dtypes = {saved[name].dtype for name in elementwise}
    if not count and "step" in begun_by_a_step:
        return {}
    unbegun = () if count else saved.keys() & begun_by_a_step
    flattened = shards.is_flattened(param) and (len(dtypes) > 1 or not dtypes.isdisjoint((torch.uint8, torch.int8)))
    if flattened:
        saved = _in_float32(saved, elementwise, param)
    elif unbegun:
        saved = {name: x.clone() if isinstance(x, Tensor) else x for name, x in saved.items()}
    saved = {name: value for name, value in saved.items() if name not in unbegun}

    if flattened or unbegun or not isinstance(step, Tensor):
        saved["step"] = torch.tensor(count, dtype=float_for(count), device="cpu")
    elif not step.is_floating_point():  # torch's optimizers need a float.
        saved = records.count_copies.with_copy(saved, count, on_host=not records.graphs)
    for each in rule.states:
        if isinstance(values := saved.get(each.name), Tensor) and not (
            values.is_floating_point() or values.is_complex()
        ):
            saved[each.name] = {CODES: saved[each.name]}
    return saved


def _in_float32(entry: Mapping[str, Any], elementwise: Sequence[str], param: Tensor) -> dict[str, Any]:
    """Decode an entry for FSDP1, which gathers only tensors that have their parameter's shape, and one dtype."""
    saved = {name: x.clone() if isinstance(x, Tensor) and name not in elementwise else x for name, x in entry.items()}
    for name in [name for name in elementwise if not (name.endswith(SCALES) and entry[name].dtype == torch.uint8)]:
        values = on_host(name, entry[name])
        if name == REMAINDER and entry[name].dtype == torch.int8:
            values = in_other_width(values, numpy_dtype(param.dtype))
        elif name != REMAINDER:
            scales = on_host(name + SCALES, saved.pop(name + SCALES)) if name + SCALES in saved else None
            values = decoded(stored_as(values.dtype.name), values, scales)
        saved[name] = torch.from_numpy(values.astype("float32")).to(param.device)
    return saved


def _check_is_ours(settings: Settings, info: ParamInfo) -> None:
    """Refuse a saved entry of another rule, since ours would silently start again."""
    rule, entry = settings.rule, info.entry
    switched = zip(rule.states, settings.switches.states, strict=False)
    needed = [state.name for state, on in switched if on and state.is_kept(info.param.shape)]
    unknown = [name for name, x in entry.items() if name not in ("step", *operands_of(rule).kept) and x is not None]
    if unknown and (lacking := [name for name in needed if name not in entry]) and entry.get("step", 1) != 0:
        raise ValueError(
            f"state of {info.label}: expected that of {rule.name}, found the unknown {unknown} without {lacking}"
        )


def _check_meaning(settings: Settings, group: Mapping[str, Any], info: ParamInfo, counts: HostCounts) -> None:
    """Refuse state that was made with an option's default, where the saved group lacks it and the live one differs."""
    for name, option in settings.rule.all_options.items():
        is_held = option.shapes_state in info.entry and not settings.rule.is_free(name, settings.options)
        if is_held and name not in group and counts[info.entry.get("step", 1)]:
            saved = getattr(settle(settings.rule, {"convention": group.get("convention")}).options, name)
            if (live := getattr(settings.options, name)) != saved:
                raise held_by_state(settings.rule, name, saved, live, info.label, loaded=True)


def keys_of(groups: Sequence[Mapping[str, Any]]) -> list[Key]:
    """The parameters' names if each has its own, else their positions."""
    count = sum(len(group["params"]) for group in groups)
    names = [name for group in groups for name in group.get("param_names", ())]
    return names if len(names) == len({*names}) == count else [*range(count)]


def infos_of(groups: Sequence[Mapping[str, Any]], state: Mapping[Tensor, Any]) -> list[ParamInfo]:
    places = [(number, param) for number, group in enumerate(groups) for param in group["params"]]
    return [ParamInfo(key, *place, state.get(place[1], {})) for key, place in zip(keys_of(groups), places, strict=True)]


def with_shared_values(saved: Sequence[Mapping[str, Any]], rule: Rule) -> list[dict[str, Any]]:
    """Give an empty group back the values that all share, which torch.distributed.checkpoint drops."""
    full = next((group for group in saved if group["params"]), {})
    names = [*WHOLE, *(each.name for each in rule.global_states)]
    if full.get("clip_scope", "global") == "global":
        names.append("clip_norm")
    shared = {name: full[name] for name in names if name in full}
    return [dict(group) if group["params"] else shared | dict(group) for group in saved]


def with_fitting_names(
    merged: list[dict[str, Any]], saved: Sequence[Mapping[str, Any]], live: Sequence[Mapping[str, Any]]
) -> list[dict[str, Any]]:
    """As in torch, saved names replace the live ones, unless an option goes by those. A saved one follows."""
    if any(map(dicts_in, live)):
        for group, own in zip(merged, live, strict=True):
            group.pop("param_names", None)
            group.update({"param_names": own["param_names"]} if "param_names" in own else {})
    renamed = dict(zip(keys_of(saved), keys_of(merged), strict=True))
    for group, own in zip(merged, saved, strict=True):
        group.update(rekeyed(own, lambda key: renamed.get(key, key)))
    return merged


def by_keys(options: Sequence[Mapping[str, Any]], groups: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Some groups' options, where a parameter of these `groups` that stood for its key has given way to that."""
    kinds = {kind for each in options for part in dicts_in(each) for kind in {*map(type, part)}}
    if not any(issubclass(kind, Tensor) for kind in kinds):
        return [dict(each) for each in options]
    keys = dict(zip((id(param) for group in groups for param in group["params"]), keys_of(groups), strict=True))

    def key_of(key: Any) -> Any:
        if isinstance(key, Tensor) and id(key) not in keys:
            raise ValueError(
                f"expected a parameter as the key of an option, found another tensor of shape {tuple(key.shape)}"
            )
        return keys[id(key)] if isinstance(key, Tensor) else key

    return [{**each, **rekeyed(each, key_of)} for each in options]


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
