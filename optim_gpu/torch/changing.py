"""Changes between a torch optimizer's steps: other parameters, and fresh state."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import backends
from ..arrays.descriptors import Array, Layout
from ..engine.by_key import PARTS, mapped
from ..engine.carrying import Carrier, checked_rows
from ..engine.changing import fresh_after
from ..engine.storage import first_values
from ..plan.checks import check_match, check_param, check_state_dtype
from ..plan.operands import operands_of
from ..plan.settings import Settings
from ..rule import REMAINDER, SCALES
from . import shards
from .counts import HostCounts
from .entries import ParamInfo, Records, conformed, follow_resizing, paired
from .options import dicts_in, rekeyed
from .state import cupy_memory, decoded_state
from .tensors import check_steppable, device_number, empty, layout_of, on_stream, state_view, tensor_over, view


def carry(info: ParamInfo, group: dict[str, Any], new: Tensor, rows: Any, settings: Settings, records: Records) -> None:
    """Make the parameter's entry, and its tensors in the group's options, fit `new`."""
    label = f"the new {info.label}"
    if not isinstance(new, Tensor):
        raise TypeError(f"{label}: expected a tensor, found {type(new).__name__}")
    for tensor in (info.param, new):
        _check_whole(tensor, "replace", label if tensor is new else info.label)
    old, layout = layout_of(info.param), layout_of(new)
    if not (new.is_leaf or new.retains_grad):
        raise ValueError(f"{label}: expected a leaf tensor, found the result of an operation; wrap it in nn.Parameter")
    if layout[3] != old[3]:
        raise ValueError(f"{label}: expected a tensor on {info.param.device}, found one on {new.device}")
    check_match(layout, old._replace(shape=layout.shape), [label].__getitem__, 0)
    check_param(settings.rule, layout[0], new.is_complex(), label)
    if settings.switches.state_dtype:
        check_state_dtype(settings.switches.state_dtype, [layout], [label].__getitem__)
    entry, made = info.entry, dict[str, Tensor]()

    def allocate(name: str, layout: Layout) -> Array:
        made[name] = empty(paired(layout))
        return state_view(name, made[name])

    with on_stream(layout[3], cupy_memory):
        rows = None if rows is None else checked_rows(_as_array(rows), old[0], view(new), sources=True)
        options = {} if rows is None else _options_for_rows(group, info, tensor_over(rows))
        carrier = _carrier(info, new, settings, records)
        before, note = {*carrier.kept}, records.copies.note_of(entry)
        carrier.carry(rows, fresh := rows is None and layout[0] != old[0], allocate)
        fresh_rows = fresh_after(note.fresh_rows, None if rows is None else tensor_over(rows), fresh)

    # Nothing has changed so far, and nothing takes memory from here on.
    group.update(options)
    entry.update(made)
    for name in before - carrier.kept.keys():
        del entry[name]
    if REMAINDER in entry and layout[2] != old[2]:
        entry[REMAINDER].zero_()
    for state in settings.rule.all_states if fresh else ():
        if state.needed_by:  # A step would take it for begun, since the count stays. So it makes it anew.
            for name in (state.name, state.name + SCALES):
                entry.pop(name, None)
    records.resizing.note(settings.rule, new, entry)
    if fresh and new.ndim:
        fresh_rows = torch.ones(len(new), dtype=torch.bool, device=new.device)
    records.copies.note(entry, note, fresh_rows=fresh_rows)


def _options_for_rows(group: dict[str, Any], info: ParamInfo, rows: Tensor) -> dict[str, Any]:
    """A group's `lr_mult` and `bounds`, where their tensors for this parameter have to follow its rows."""

    def follow(name: str, part: Any) -> Any:
        by_key = part if isinstance(part, Mapping) else dict.fromkeys(group["params"], part)
        key = info.param if info.param in by_key else info.key
        tensor = by_key.get(key)
        if not isinstance(tensor, Tensor) or tensor.ndim < info.param.ndim or len(tensor) == 1:
            return part
        if len(tensor) == len(info.param) and not (rows < 0).any():
            followed.add(name)
            return {**by_key, key: tensor.detach()[rows]}
        if len(tensor) == len(info.param) == len(rows):  # Another size is refused by the next step.
            raise ValueError(
                f"{name}: its tensor for {info.label} has no values for the new rows. Take it out of the option "
                "before replace, and assign the new one afterwards"
            )
        return part

    followed: set[str] = set()
    options = {name: mapped(name, group[name], partial(follow, name)) for name in PARTS if name in group}
    return {name: options[name] for name in followed}


def put_in_place(optimizer: torch.optim.Optimizer, info: ParamInfo, new: Tensor) -> None:
    """In its group, in `state`, and wherever it is the key of an option."""
    listed = optimizer.param_groups[info.group]["params"]
    listed[[each is info.param for each in listed].index(True)] = new
    if optimizer.state.pop(info.param, None):
        optimizer.state[new] = info.entry
    for options in (optimizer.defaults, *optimizer.param_groups):
        if any(info.param in part for part in dicts_in(options)):
            options.update(rekeyed(options, lambda key: new if key is info.param else key))


def restart_rows(info: ParamInfo, rows: Any, settings: Settings, records: Records) -> None:
    _check_whole(info.param, "reset with rows", info.label)
    with on_stream(device_number(info.param), cupy_memory):
        rows = checked_rows(_as_array(rows), tuple(info.param.shape), view(info.param), sources=False)
        _carrier(info, info.param, settings, records).restart(rows)
        mask = records.copies.note_of(info.entry).fresh_rows
        # An earlier one may have been made in inference mode.
        mask = (
            torch.zeros(len(info.param), dtype=torch.bool, device=info.param.device) if mask is None else mask.clone()
        )
        mask[tensor_over(rows)] = True
    records.copies.note(info.entry, fresh_rows=None if records.graphs else mask)


def restart(info: ParamInfo, settings: Settings, records: Records) -> None:
    """In place, so that a CUDA graph or a `state_dict` that holds the tensors follows."""
    _conform(info, settings, records)
    for name in info.entry.keys() & operands_of(settings.rule).kept.keys():
        tensor, start = shards.local(info.entry[name]), first_values(settings)[name]
        if name in settings.rule.copies:
            tensor.copy_(shards.local(info.param))
        elif tensor.dtype == torch.uint8:  # pairs of bytes
            tensor[..., 0], tensor[..., 1] = int(start) & 0xFF, int(start) >> 8
        else:
            tensor.fill_(complex(start, start) if tensor.is_complex() else start)
    if "step" in info.entry:
        records.count_copies.write(info.entry["step"], 0)
    records.copies.note(info.entry, whole=True, counts=None, fresh_rows=None)


def magnitude(name: str, state: Mapping[Tensor, Any]) -> float:
    """Σ|x| of some state, over all parameters and their shards."""
    total = 0.0
    for param, entry in state.items():
        if isinstance(entry.get(name), Tensor):
            values = shards.local(decoded_state(name, entry))
            own = (torch.view_as_real(values) if values.is_complex() else values).abs().sum(dtype=torch.float64)
            total += float(shards.add_up(own.reshape(1), shards.sharded_over(param)))
    return total


def _conform(info: ParamInfo, settings: Settings, records: Records) -> None:
    follow_resizing(settings.rule, info, records)
    entry = conformed(settings, info, info.entry, records, HostCounts([]))
    info.entry.clear()
    info.entry.update(entry)


def _carrier(info: ParamInfo, weights: Tensor, settings: Settings, records: Records) -> Carrier:
    _conform(info, settings, records)
    kept = {name: state_view(name, x) for name, x in info.entry.items() if name in operands_of(settings.rule).kept}
    return Carrier(backends.for_copies(device_number(weights)), settings, view(weights), layout_of(weights), kept)


def _check_whole(tensor: Tensor, call: str, label: str) -> None:
    if shards.is_distributed(tensor) or shards.is_flattened(tensor):
        raise ValueError(f"{call}: expected a whole tensor as {label}, found a shard, whose rows lie on several ranks")
    check_steppable(tensor, label)


def _as_array(rows: Any) -> Any:
    return view(rows.contiguous(), keep=True) if isinstance(rows, Tensor) else rows
