"""Changes between a torch optimizer's steps: other parameters, and fresh state."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import backends
from ..arrays.descriptors import Array, Layout
from ..engine.carrying import Carrier, checked_rows
from ..engine.changing import STATE_LOST
from ..engine.storage import first_values
from ..plan.checks import check_match, check_param, check_state_dtype
from ..plan.operands import operands_of
from ..plan.settings import Settings
from ..rule import REMAINDER, SCALES
from . import shards
from .counts import HostCounts
from .entries import ParamInfo, Records, conformed, drop_outgrown, paired
from .options import dicts_in, rekeyed
from .state import cupy_memory
from .tensors import check_steppable, device_number, empty, layout_of, on_stream, state_view, view


def carry(info: ParamInfo, new: Tensor, rows: Any, settings: Settings, records: Records) -> None:
    """Make the parameter's entry fit `new`."""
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
    check_match(layout, (layout[0], *old[1:]), [label].__getitem__, 0)
    check_param(settings.rule, layout[0], new.is_complex(), label)
    if settings.switches.state_dtype:
        check_state_dtype(settings.switches.state_dtype, [layout], [label].__getitem__)
    entry, made = info.entry, dict[str, tuple[Tensor, Array]]()

    def enter_finished() -> None:
        entry.update({name: made.pop(name)[0] for name in [*made] if carrier.kept.get(name) is made[name][1]})

    def allocate(name: str, layout: Layout) -> Array:
        enter_finished()
        made[name] = (tensor := empty(paired(layout))), state_view(name, tensor)
        if operands_of(settings.rule).kept[name].extent == "scale":
            records.coded_shapes[tensor] = new.shape
        return made[name][1]

    with on_stream(layout[3], cupy_memory):
        rows = None if rows is None else checked_rows(_as_array(rows), old[0], view(new), sources=True)
        carrier = _carrier(info, new, settings, records)
        before = {name: id(entry[name]) for name in carrier.kept}
        try:
            carrier.carry(rows, fresh := rows is None and layout[0] != old[0], allocate)
        except BaseException as error:
            if any(id(entry[name]) != known for name, known in before.items()):
                entry.clear()
                error.add_note(STATE_LOST)
            raise
    enter_finished()
    for name in before.keys() - carrier.kept.keys():
        del entry[name]
    if REMAINDER in entry and layout[2] != old[2]:
        entry[REMAINDER].zero_()
    for state in settings.rule.all_states if fresh else ():
        if state.needed_by:  # A step would take it for begun, since the count stays. So it makes it anew.
            for name in (state.name, state.name + SCALES):
                entry.pop(name, None)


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


def _conform(info: ParamInfo, settings: Settings, records: Records) -> None:
    drop_outgrown(settings.rule, info, records)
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
