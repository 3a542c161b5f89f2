"""Brings each sharded or replicated matrix to one rank for a rule's transform, and the result back."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..plan.pieces import Cut, Shard
from . import shards


class GroupRanks(NamedTuple):
    """A process group as the engine's `Ranks`."""

    group: Any
    size: int
    rank: int

    @classmethod
    def of(cls, group: Any) -> GroupRanks:
        return cls(group, torch.distributed.get_world_size(group), torch.distributed.get_rank(group))

    def add_up(self, tables: Sequence[Tensor]) -> None:
        sums = shards.add_up(torch.cat(tables), [self.group])
        for table, part in zip(tables, sums.split(list(map(len, tables))), strict=True):
            table.copy_(part)

    def divide(self, work: Callable[[Tensor], None], stack: Tensor, cut: Cut, counts: Sequence[int]) -> None:
        there = shards.sendable(stack, self.group)
        if cut.axis is None:
            self._among_replicas(work, there, counts)
        else:
            self._among_shards(work, there, 1 + cut.axis, [end - start for start, end in pairwise(cut.edges)], counts)
        if there is not stack:
            stack.copy_(there)

    def _among_replicas(self, work: Callable[[Tensor], None], stack: Tensor, counts: Sequence[int]) -> None:
        parts = stack.split(counts)
        work(parts[self.rank])
        # An all-gather needs equal parts, and would copy them.
        sending = [
            torch.distributed.broadcast(part, group=self.group, group_src=rank, async_op=True)
            for rank, part in enumerate(parts)
            if part.numel()
        ]
        for each in sending:
            each.wait()

    def _among_shards(
        self, work: Callable[[Tensor], None], stack: Tensor, axis: int, lengths: list[int], counts: Sequence[int]
    ) -> None:
        """`lengths` has each rank's extent along the axis."""
        shape = [counts[self.rank], *stack.shape[1:axis], sum(lengths), *stack.shape[axis + 1 :]]
        whole = stack.new_empty(shape)
        parts = whole.split(lengths, axis)
        shard_sizes, part_sizes = [count * math.prod(stack.shape[1:]) for count in counts], [x.numel() for x in parts]

        received = stack.new_empty(whole.numel())
        torch.distributed.all_to_all_single(received, stack.view(-1), part_sizes, shard_sizes, self.group)
        for part, flat in zip(parts, received.split(part_sizes), strict=True):
            part.copy_(flat.view(part.shape))
        del received, flat  # The transform needs their memory.

        work(whole)

        sent = stack.new_empty(whole.numel())
        for part, flat in zip(parts, sent.split(part_sizes), strict=True):
            flat.view(part.shape).copy_(part)
        torch.distributed.all_to_all_single(stack.view(-1), sent, shard_sizes, part_sizes, self.group)


def shard_of_matrices(param: Any, ns_group: Any, label: str) -> Shard:
    """Describe how a DTensor's mesh divides it, and which ranks have the same."""
    cuts = [] if ns_group is None else [Cut(GroupRanks.of(ns_group), None)]
    if shards.is_distributed(param):
        shards.check_other_ranks("ns_group", ns_group, param, label)
        ranks = [GroupRanks.of(group) for group in param.device_mesh.get_all_groups()]
        cuts += [Cut(ranks[axis], None) for axis, each in enumerate(param.placements) if each.is_replicate()]
        cuts += [Cut(ranks[axis], dim, edges) for axis, dim, edges in reversed(shards.cuts_of(param, label)[0])]
    return Shard(tuple(param.shape), tuple(cut for cut in cuts if cut.ranks.size > 1))
