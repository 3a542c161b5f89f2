"""Lays a plan out as the tables of kernels/tables.cuh, and lists the launches of each pass."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from ...arrays.descriptors import Array
from ...plan import Plan, Variant, passes
from ...plan.passes import GRADIENTS, OWN, Pass
from ..tables import Cut, Patches, batch, ceil_div, for_gpu
from . import kernels


class Launch(NamedTuple):
    kernel: kernels.Kernel
    tables: tuple[Hashable, ...]  #: the keys of its arguments
    threads: int
    numbers: tuple[int, ...] = ()  #: the arguments after them


class Launches:
    """The tables and launches that follow from a plan alone, on the host."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self._patches = plan, Patches(plan, _cut_for_gpu, kernels.BLOCK)
        self.constants: dict[Hashable, Array] = {}
        self.scratch: dict[Hashable, int] = {}  #: the lengths of the tables that kernels write
        # A sum's last block also finishes it, unless it is combined in between, or the rule's is over all arrays.
        over_all = bool(plan.rule.sums and plan.rule.sums.over == "all")
        self._finishes_apart = plan.combined or over_all
        for _, sums in plan.passes:
            if sums:
                self.constants["arrived"] = np.zeros(plan.params, np.int64)
            if sums == GRADIENTS or (sums == OWN and self._finishes_apart):
                self.constants[sums] = np.zeros(plan.shape_of(sums), np.int64)
        if len(self._patches.table):
            self.constants["matrices"], self.scratch["work"] = self._patches.table, self._patches.work_bytes // 8
        self.by_pass: dict[Pass, list[Launch]] = {each: [] for each in plan.passes}
        for number, variant in enumerate(plan.prepared, 1):
            for each, launch in self._lay_out(variant, last=number == len(plan.prepared)):
                self.by_pass[each].append(launch)

    def _lay_out(self, variant: Variant, last: bool) -> Iterator[tuple[Pass, Launch]]:
        plan = self.plan.prepared[variant]
        slots, axis_rows, chunks, parts = batch(plan, variant, kernels.CHUNK, kernels.PART, self._patches)
        count, listed, following = len(slots), self.plan.passes, variant.stage == "Following"

        def constant(name: str, words: Array) -> Hashable:
            self.constants[variant, name] = words
            return variant, name

        def scratch(name: str, length: int) -> Hashable:
            self.scratch[variant, name] = length
            return variant, name

        shared = (constant("slots", slots), "addresses", "groups", "header")
        axes, tasks = constant("axes", axis_rows), scratch("tasks", count * kernels.task_words(variant))
        yield passes.PREPARE, Launch(kernels.prepare_kernel(variant), (*shared, axes, tasks), count)

        if passes.SUM_GRADIENTS in listed and not following:
            summed = constant("part owners", _owners(parts)), axes, scratch("parts", 3 * int(parts.sum()))
            kernel = kernels.measure_kernel(variant)
            yield passes.SUM_GRADIENTS, Launch(kernel, (*shared, *summed), _threads(parts), (count * last,))
            if self.plan.combined and last:
                yield passes.FINISH_GRADIENTS, Launch(kernels.conclude_kernel(variant), shared, 1)

        if variant.sums:
            blocks = np.maximum(chunks, 1) if variant.factored else parts  # An empty array has to report too.
            room = scratch("own parts", 3 * variant.sums.number * int(blocks.sum()))
            tables = *shared, tasks, constant("summing", _numbered(blocks)), axes, room
            yield passes.SUM_OWN, Launch(kernels.sums_kernel(variant), tables, _threads(blocks))
            if self._finishes_apart:
                kernel, threads = kernels.adapt_kernel(variant), ceil_div(count, kernels.BLOCK) * kernels.BLOCK
                yield passes.FINISH_OWN, Launch(kernel, (*shared, tasks), threads, (count,))

        if variant.factored:
            finishing, means = self._patches.finishing[slots[:, 0]].T
            for each, function, table, blocks in (
                (passes.FACTORED, "sum_margins", "patches", chunks),
                (passes.FACTORED, "finish_margins", "finishing", finishing),
                (passes.FACTORED, "find_row_means", "means", means),
                (passes.APPLY, "apply_with_margins", "patches", chunks),
            ):
                if blocks.any():
                    arguments = tasks, constant(table, _numbered(blocks)), axes
                    yield each, Launch(kernels.factored_kernel(variant, function), arguments, _threads(blocks))
        else:
            owners = constant("chunk owners", _owners(chunks))
            applied = (tasks, owners) if variant.addressing == "dense" else (tasks, owners, axes)
            each = passes.FOLLOW if following else passes.APPLY
            yield each, Launch(kernels.apply_kernel(variant), applied, _threads(chunks))
            if passes.SUBTRACT in listed:
                yield passes.SUBTRACT, Launch(kernels.apply_kernel(variant.subtracting), applied, _threads(chunks))


def _cut_for_gpu(variant: Variant, rows: int, columns: int) -> Cut:
    return for_gpu(kernels.BLOCK, variant, rows, columns)


def _threads(blocks: Array) -> int:
    return int(blocks.sum()) * kernels.BLOCK


def _owners(blocks: Array) -> Array:
    """Return each block's slot, given how many blocks each slot has."""
    return np.repeat(np.arange(len(blocks)), blocks)


def _numbered(blocks: Array) -> Array:
    """As `_owners`, with each block's number among its slot's in the upper half."""
    owners = _owners(blocks)
    return owners | (np.arange(len(owners)) - (blocks.cumsum() - blocks)[owners]) << 32
