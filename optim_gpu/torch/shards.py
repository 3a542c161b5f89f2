"""Parameters that are divided among ranks, as DTensors or by FSDP1, and the sums over those ranks."""

from __future__ import annotations

import atexit
import math
import sys
import time
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..arrays.descriptors import Array
from ..plan.passes import SumKind
from ..plan.settings import Settings
from .tensors import tensor_over


def is_distributed(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # It takes long to import.
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Any:
    return tensor.to_local() if is_distributed(tensor) else tensor


def locals_of(tensors: list[Any]) -> list[Any]:
    return list(map(local, tensors))


def waited_for(tensor: Tensor) -> Tensor:
    """The plain result, if it stands for that of a collective which may still be running."""
    module = sys.modules.get("torch.distributed._functional_collectives")
    return tensor.trigger_wait() if module and isinstance(tensor, module.AsyncCollectiveTensor) else tensor


def placed_like(tensor: Any, param: Any, label: str) -> Any:
    """A gradient or state with its parameter's placements."""
    if is_distributed(tensor) != is_distributed(param):
        expected, found = ("a DTensor" if is_distributed(each) else "a plain tensor" for each in (param, tensor))
        raise TypeError(f"{label}: expected {expected} like its parameter, found {found}")
    if is_distributed(param) and (tensor.placements, tensor.device_mesh) != (param.placements, param.device_mesh):
        return tensor.redistribute(param.device_mesh, param.placements)
    return tensor


def shard_of(tensor: Tensor, param: Any, whole: Sequence[int] | None = None) -> Tensor:
    """Local state, in the form that a checkpoint of its parameter needs. `whole` is its shape, if that is another."""
    if not is_distributed(param):
        return tensor
    shape, stride = param.shape, param.stride()
    if whole is not None:
        shape, stride = torch.Size(whole), torch.empty(whole, device="meta").stride()
    elif tensor.ndim > param.ndim:  # pairs of bytes
        shape, stride = torch.Size([*shape, 2]), (*(2 * each for each in stride), 1)
    # `from_local` would copy the tensor to the mesh's device, where offloaded weights are not. It leaves a meta one.
    stand_in = torch.empty_like(tensor, device="meta")
    described = type(param).from_local(stand_in, param.device_mesh, param.placements, shape=shape, stride=stride)
    return type(param)(tensor, described._spec, requires_grad=False)


def whole_shape(tensor: Tensor, param: Any) -> list[int]:
    """The shape of some state that is sharded as its parameter is, and may have other extents along the other axes."""
    divided = {dim for _, dim in sharded_axes(param)}
    return [param.shape[dim] if dim in divided else extent for dim, extent in enumerate(tensor.shape)]


def sharded_over(param: Any) -> tuple[Any, ...]:
    """The process groups among which its elements are divided."""
    return tuple(param.device_mesh.get_group(axis) for axis, _ in sharded_axes(param))


def sharded_axes(param: Any) -> list[tuple[int, int]]:
    """Each axis of its mesh that divides it, with the tensor's axis that is divided."""
    if not is_distributed(param):
        return []
    mesh, placements = param.device_mesh, enumerate(param.placements)
    return [(axis, each.dim) for axis, each in placements if not each.is_replicate() and mesh.size(axis) > 1]


def cuts_of(param: Any, label: str) -> tuple[list[tuple[int, int, tuple[int, ...]]], tuple[slice, ...]]:
    """Find how a DTensor was cut, and the index of this rank's shard in the whole.

    Each cut has the mesh's axis, the tensor's, and the edges of its ranks' parts. They come in the order in which they
    were made: FSDP2 cuts what tensor or expert parallelism has left.
    """
    mesh, sharded = param.device_mesh, sharded_axes(param)
    factors = {axis: getattr(param.placements[axis], "split_factor", 1) for axis, _ in sharded}
    cuts, own = [], [slice(0, extent) for extent in param.shape]
    for axis, dim in sorted(sharded, key=lambda each: factors[each[0]]):
        later = math.prod(mesh.size(other) for other, same in sharded if same == dim and other > axis)
        if factors[axis] not in (1, later):
            raise ValueError(f"{label}: expected each shard to be one block of it, found {param.placements}")
        start, stop, rank = own[dim].start, own[dim].stop, mesh.get_local_rank(axis)
        chunk = -((start - stop) // mesh.size(axis))
        edges = tuple(min(start + chunk * part, stop) for part in range(mesh.size(axis) + 1))
        own[dim] = slice(edges[rank], edges[rank + 1])
        cuts.append((axis, dim, edges))
    if (found := list(local(param).shape)) != (expected := [each.stop - each.start for each in own]):
        raise ValueError(f"{label}: expected a shard of shape {expected} under {param.placements}, found {found}")
    return cuts, tuple(own)


def first_index(param: Any) -> int:
    """Where the shard's noise begins. Shards of the first axis get that of the whole, and others their own."""
    index, extents = 0, list(param.shape)
    for axis, dim in sharded_axes(param):
        extents[dim] = -(-extents[dim] // param.device_mesh.size(axis))
        index += param.device_mesh.get_local_rank(axis) * math.prod(extents)
    return index


def check_distributed(param: Any, process_group: Any, settings: Settings, label: str) -> None:
    mesh, rule = param.device_mesh, settings.rule
    if mesh.get_coordinate() is None or any(each.is_partial() for each in param.placements):
        raise ValueError(f"{label}: expected shards or replicas on a mesh with this rank, found {param.placements}")
    takes_rows = rule.steps_rows_apart or rule.transform
    row_axis = param.ndim - 2 if settings.switches.flatten is False else 0
    if rule.transform and rule.sums and rule.sums.over == "all" and sharded_over(param):
        raise ValueError(f"{label}: {rule.name} sums over all its matrices, and cannot on shards: {param.placements}")
    if rule.proximal and sharded_over(param):
        raise ValueError(f"{label}: {rule.name} needs a maximum over all elements, found shards: {param.placements}")
    if rule.factored and any(dim > row_axis or not takes_rows for _, dim in sharded_axes(param)):
        needs = "rows" if takes_rows else "matrices"
        raise ValueError(f"{label}: {rule.name} needs whole {needs}, found shards of them: {param.placements}")
    check_other_ranks("process_group", process_group, param, label)
    if mesh.device_type == "cpu":
        _let_gloo_finish_at_exit()


def check_other_ranks(name: str, group: Any, param: Any, label: str) -> None:
    """Refuse a process group that has more than this rank in common with a DTensor's mesh."""
    ranks = [] if group is None else torch.distributed.get_process_group_ranks(group)
    if len(both := {*ranks} & {*param.device_mesh.mesh.flatten().tolist()}) > 1:
        wanted = "different parameters" if name == "process_group" else "whole copies"
        raise ValueError(
            f"{name}: expected ranks that hold {wanted}, but {sorted(both)} share {label}, "
            "whose DTensor names its ranks itself"
        )


def is_flattened(param: Tensor) -> bool:
    """Whether FSDP1 manages it."""
    return getattr(param, "_fsdp_flattened", False)


def flat_shards(params: Sequence[Any]) -> list[Any]:
    """The parameters that FSDP1 has divided among ranks."""
    flattened = [param for param in params if is_flattened(param)]
    if not flattened or torch.distributed.get_world_size() == 1:
        return []
    if any(param.ndim != 1 or param.shape == getattr(param, "_unpadded_unsharded_size", None) for param in flattened):
        return []  # NO_SHARD
    return flattened


def check_flattened(params: Sequence[Any], process_group: Any, groups: Sequence[Settings], whole_norm: bool) -> None:
    """Refuse what FSDP1's shards cannot do: they tell neither their ranks nor where one array ends."""
    if not flat_shards(params):
        return
    rule, clips = groups[0].rule, any(x.options.clip_norm and x.options.clip_scope == "array" for x in groups)
    if rule.sums or rule.takes_matrices or clips:
        by_array = rule.name if rule.sums or rule.takes_matrices else "clip_scope='array'"
        raise ValueError(f"{by_array} needs whole arrays, which FSDP1's flat shards are not; use FSDP2 (fully_shard)")
    if whole_norm and process_group is None:
        raise ValueError(
            "process_group: expected the ranks that hold FSDP1's shards, such as model.process_group, or else "
            "each would apply clip_norm and skip_nonfinite to its own shard alone; found None"
        )


def add_up(sums: Tensor, groups: Sequence[Any], gpu: torch.device | None = None) -> Tensor:
    """Sum over the ranks of each process group in turn. It may overwrite `sums`.

    NCCL sends from `gpu`. Without one, it sends from the GPU of the sums, or else from the current one.
    """
    for group in groups:
        there = sendable(sums, group, gpu)
        torch.distributed.all_reduce(there, group=group)
        sums = there.to(sums.device)
    return sums


def sendable(tensor: Tensor, group: Any, gpu: torch.device | None = None) -> Tensor:
    """The tensor, or a copy where the group can send it. All ranks take the same backend, wherever theirs lies."""
    backends = torch.distributed.get_backend_config(group)
    if "nccl" in backends:
        return tensor.to(gpu or (tensor.device if tensor.is_cuda else group.bound_device_id or "cuda"))
    _let_gloo_finish_at_exit()
    return tensor if "cuda" in backends else tensor.cpu()


@cache
def _let_gloo_finish_at_exit() -> None:
    """Release the GIL for a moment before Python shuts down.

    After a collective has returned, gloo's thread takes the GIL to drop its tensors. If Python is shutting down by
    then, the process aborts. torch has no call that waits for this: a barrier does not, and a mesh keeps the thread
    alive past `destroy_process_group`.
    """
    atexit.register(time.sleep, 0.1)


def joining_sums(params: Sequence[Tensor]) -> Callable[[SumKind, Array], None] | None:
    """Make an engine's `join_shards`, which adds up each DTensor's sums over its ranks. None if none is sharded."""
    by_groups: dict[tuple[Any, ...], Any] = {}
    for row, param in enumerate(params):
        if groups := sharded_over(param):
            by_groups.setdefault(groups, []).append(row)

    def join(kind: SumKind, sums: Array) -> None:
        table = tensor_over(sums)
        for groups, rows in by_groups.items():
            by_groups[groups] = rows = torch.as_tensor(rows, device=table.device)  # It is uploaded once.
            table[rows] = add_up(table[rows], groups)
        if kind.total:
            table[-1] = table[:-1].sum(0)

    return join if by_groups else None
