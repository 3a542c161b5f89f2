"""Fits torch's tensors to the engine's edits of state: `replace`, `reset`, `averaged` and Schedule-Free's modes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ..engine.editing import check_replacement, checked_rows, replaced, restart_rows
from ..engine.entry import Entry
from ..engine.per_parameter import PerParameter
from ..plan.checks import check_state_dtype
from ..plan.settings import Settings
from ..rule import Rule
from ..rule.parts import AVERAGE, REMAINDER, SCALES
from . import shards
from .counts import HostCounts
from .entries import ParamInfo, conformed, entry_of, follow_resizing
from .options import dicts_in, rekeyed
from .records import Records
from .tensors import check_readable, check_steppable, device_number, layout_of, on_stream, tensor_over, view

#: Parameters, each with its group's settings.
Infos: TypeAlias = Sequence[tuple[ParamInfo, Settings]]


def replace_tensor(
    optimizer: torch.optim.Optimizer, info: ParamInfo, new: Tensor, rows: Any, settings: Settings, records: Records
) -> None:
    """Put `new` in a parameter's place: in its group, in `state`, and wherever it is the key of an option."""
    _check_new(info, new, settings)
    group, shape, options = optimizer.param_groups[info.group], tuple(info.param.shape), dict[str, Any]()
    with on_stream(device_number(new)):
        if rows is not None:
            rows = checked_rows(_as_array(rows), shape, view(new), sources=True)
            for each in PerParameter.among(group):
                options |= each.after_rows([info.param, info.key], group["params"], shape, tensor_over(rows), _detached)
        old, note = _conformed(info, settings, records), records.copies.note_of(info.entry)
        entry, mask = replaced(old, settings, new, rows, _as_array(note.fresh_rows))
        fresh_rows = None if mask is None else tensor_over(mask)
    if rows is None and new.shape != shape:
        # A step would take optional state for begun, since the count stays. So it is left to make that anew.
        for name in (state.name for state in settings.rule.all_states if state.needed_by):
            entry.state.pop(name, None)
            entry.state.pop(name + SCALES, None)
        fresh_rows = torch.ones(len(new), dtype=torch.bool, device=new.device) if new.ndim else None

    # Nothing has changed so far, and nothing takes memory from here on.
    group.update(options)
    info.entry.clear()
    info.entry.update(entry.state)
    records.resizing.note(settings.rule, new, info.entry)
    records.copies.note(info.entry, note, fresh_rows=fresh_rows)
    group["params"][[each is info.param for each in group["params"]].index(True)] = new
    if optimizer.state.pop(info.param, None):
        optimizer.state[new] = info.entry
    for options in (optimizer.defaults, *optimizer.param_groups):
        if any(info.param in by_key for by_key in dicts_in(options)):
            options.update(rekeyed(options, lambda key: new if key is info.param else key))


def _check_new(info: ParamInfo, new: Tensor, settings: Settings) -> None:
    label = f"the new {info.label}"
    if not isinstance(new, Tensor):
        raise TypeError(f"{label}: expected a tensor, found {type(new).__name__}")
    _check_whole(info.param, "replace", info.label)
    _check_whole(new, "replace", label)
    if not (new.is_leaf or new.retains_grad):
        raise ValueError(f"{label}: expected a leaf tensor, found the result of an operation; wrap it in nn.Parameter")
    if new.device != info.param.device:
        raise ValueError(f"{label}: expected a tensor on {info.param.device}, found one on {new.device}")
    check_replacement(settings.rule, layout_of(info.param), layout_of(new), label)
    if settings.switches.state_dtype:
        check_state_dtype(settings.switches.state_dtype, [layout_of(new)], [label].__getitem__)


def reset_entry(info: ParamInfo, rows: Any, settings: Settings, records: Records) -> None:
    """Restart a parameter's state or some rows of it, in place, so that a CUDA graph or a `state_dict` follows."""
    if rows is not None:
        _check_whole(info.param, "reset with rows", info.label)
        with on_stream(device_number(info.param)):
            entry, earlier = _conformed(info, settings, records), records.copies.note_of(info.entry).fresh_rows
            mask = tensor_over(restart_rows(entry, settings, _as_array(rows), _as_array(earlier)))
        records.copies.note(info.entry, fresh_rows=None if records.graphs else mask)
    elif info.entry:
        _conformed(info, settings, records).restart(settings)
        if "step" in info.entry:
            records.count_copies.write(info.entry["step"], 0)
        records.copies.note(info.entry, whole=True, counts=None, fresh_rows=None)


def _conformed(info: ParamInfo, settings: Settings, records: Records) -> Entry:
    follow_resizing(settings.rule, info, records)
    state = conformed(settings, info, info.entry, records, HostCounts([]))
    info.entry.clear()
    info.entry.update(state)
    return entry_of(settings.rule, info.param, info.entry)


def _check_whole(tensor: Tensor, call: str, label: str) -> None:
    if shards.is_distributed(tensor) or shards.is_flattened(tensor):
        raise ValueError(f"{call}: expected a whole tensor as {label}, found a shard, whose rows lie on several ranks")
    check_steppable(tensor, label)


def _as_array(rows: Any) -> Any:
    return view(rows.contiguous(), keep=True) if isinstance(rows, Tensor) else rows


def _detached(array: Any) -> Tensor | None:
    return array.detach() if isinstance(array, Tensor) else None


def in_full_precision(rule: Rule, param: Tensor, state: dict[str, Any], name: str | None, with_remainder: bool) -> Any:
    """A copy of the master weights or of some state. A remainder counts only while it fits the weights."""
    weights, remainder = shards.local(param.detach()), shards.local(state.get(REMAINDER))
    fits = remainder is not None and weights.element_size() == 2 and remainder.shape[: weights.ndim] == weights.shape
    if name is None:
        check_readable(weights, "param")
        if fits and with_remainder:
            check_readable(remainder, "the parameter's remainder")
    elif isinstance(state.get(name), Tensor):
        check_readable(shards.local(state[name]), name)
    with on_stream(device_number(weights)), torch.no_grad():
        return entry_of(rule, param, state).full_precision(name, fits and with_remainder)


def total_magnitude(rule: Rule, state: Mapping[Tensor, Any], name: str) -> float:
    """Σ|x| of some state, over all parameters and their shards."""
    total = 0.0
    for param, entry in state.items():
        if isinstance(entry.get(name), Tensor):
            values = shards.local(in_full_precision(rule, param, entry, name, False))
            own = (torch.view_as_real(values) if values.is_complex() else values).abs().sum(dtype=torch.float64)
            total += float(shards.add_up(own.reshape(1), shards.sharded_over(param)))
    return total


def with_an_average(infos: Infos, records: Records, use_ema: bool = True) -> Infos:
    """Find the parameters whose average a step has begun. That of any other is its weights."""
    entries = [info.entry for info, _ in infos]
    counts, found = HostCounts.of(entries), []
    for (info, settings), unmoved in zip(infos, records.copies.unmoved(entries, counts), strict=True):
        if info.entry and counts[info.entry.get("step", 1)] and not unmoved:
            records.copies.settle(info.param, info.entry)
            if _has_average(info, settings.rule, use_ema and settings.options.ema_decay is not None):
                found.append((info, settings))
    return found


def _has_average(info: ParamInfo, rule: Rule, by_ema: bool) -> bool:
    """Raises if the tensors that it is made from cannot be read."""
    names = {AVERAGE.name} if by_ema else rule.copies - {AVERAGE.name}
    if not (by_ema or rule.average) or not info.entry.keys() >= names:
        return False
    check_readable(shards.local(info.param.detach()), "a parameter")
    for average in map(info.entry.__getitem__, names):
        check_readable(shards.local(average), "the average")
        if average.shape != info.param.shape:
            raise ValueError(f"the average: expected shape {tuple(info.param.shape)}, found {tuple(average.shape)}")
    return True


def change_mode(to_training: bool, infos: Infos, groups: list[dict[str, Any]], records: Records) -> None:
    """Put Schedule-Free's average into the weights, or take it out again, in the groups that are in the other mode."""
    changing = [each for each in infos if bool(groups[each[0].group].get("train_mode", True)) != to_training]
    chosen = with_an_average(changing, records, use_ema=False)
    if to_training:
        for info, settings in chosen:
            info.param.detach().copy_(_training_weights(info, settings, records.training_weights.get(info.param)))
        records.training_weights.clear()
        return
    for _, settings in chosen:  # A group that the rule refuses leaves all as they are.
        _own_average(settings, 0, {"z": 0})
    for info, settings in chosen:
        records.training_weights[info.param] = weights = info.param.detach().clone()
        info.param.detach().copy_(_own_average(settings, weights, info.entry))


def _training_weights(info: ParamInfo, settings: Settings, copy: Tensor | None) -> Tensor:
    """Where a weight is still the average that was written, its `copy` returns. Elsewhere the formula is inverted."""
    average, z = info.param.detach(), info.entry["z"]
    weights = z + (average - z) * settings.options.betas[0]
    if copy is None or copy.shape != average.shape:
        return weights
    copy = copy.to(average)
    return torch.where(_own_average(settings, copy, info.entry).to(average) == average, copy, weights)


def _own_average(settings: Settings, weights: Any, state: Mapping[str, Any]) -> Any:
    assert settings.rule.average
    return settings.rule.average(settings.options, weights, state)
