"""Lays a plan out as the tables of kernels/tables.cuh, and launches its passes on them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import NamedTuple

import cupy
import numpy as np

from ...arrays.descriptors import Array, Descriptors, packed
from ...errors import CaptureError
from ...plan.passes import APPLY, FINISH_GRADIENTS, FINISH_TRIAL, PREPARE, SUM_GRADIENTS, SUM_TRIAL, Pass
from ...plan.planner import Plan, Variant
from ...plan.values import Values
from ...rule import GRADIENTS, TRIAL
from ..base import Bookkeeping
from ..tables import HEADER, batch, header, selection_rows, sparse_params
from . import kernels
from .device_tables import Tables


class _Launch(NamedTuple):
    kernel: kernels.Kernel
    tables: tuple[Hashable, ...]  #: the keys of its arguments
    threads: int
    numbers: tuple[int, ...] = ()  #: the arguments after them


class Launches:
    """The tables and launches that follow from a plan alone, on the host."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.sparse = plan, sparse_params(plan)
        self.constants: dict[Hashable, Array] = {}
        self.scratch: dict[Hashable, int] = {}  #: the lengths of the tables that kernels write
        for action, sums in plan.passes:
            # Uncombined, a trial's sums go straight to the rule.
            if sums and (sums.total or action == "combine"):
                self.constants[sums] = np.zeros(sums.shape(plan.params), np.int64)
            if sums:
                self.constants["arrived"] = np.zeros(plan.params, np.int64)
        self.by_pass: dict[Pass, list[_Launch]] = {each: [] for each in plan.passes}
        for number, variant in enumerate(plan.batches, 1):
            self._lay_out(variant, last=number == len(plan.batches))

    def _lay_out(self, variant: Variant, last: bool) -> None:
        slots, axis_rows, chunks, parts = batch(self.plan, variant, self.sparse, kernels.CHUNK, kernels.PART)
        numbers = np.arange(len(slots))

        def constant(name: str, words: Array) -> Hashable:
            self.constants[variant, name] = words
            return variant, name

        def scratch(name: str, length: int) -> Hashable:
            self.scratch[variant, name] = length
            return variant, name

        shared = (constant("slots", slots), "addresses", "groups", "header")
        axes = constant("axes", axis_rows)
        tasks = scratch("tasks", len(slots) * kernels.task_words(variant))
        applied = (
            tasks,
            constant("chunk owners", np.repeat(numbers, chunks)),
            *[axes] * (variant.addressing != "dense"),
        )
        launches = {
            PREPARE: _Launch(kernels.prepare_kernel(variant), (*shared, axes, tasks), len(slots)),
            APPLY: _Launch(kernels.apply_kernel(variant), applied, int(chunks.sum()) * kernels.BLOCK),
        }
        # A sum's last block also finishes it, unless it is combined in between.
        passes, threads = self.plan.passes, int(parts.sum()) * kernels.BLOCK
        if SUM_GRADIENTS in passes or SUM_TRIAL in passes:
            summed = (constant("part owners", np.repeat(numbers, parts)), axes, scratch("parts", 6 * int(parts.sum())))
        if SUM_GRADIENTS in passes:
            kernel = kernels.measure_kernel(variant)
            launches[SUM_GRADIENTS] = _Launch(kernel, (*shared, *summed), threads, (len(slots) * last,))
        if Pass("combine", GRADIENTS) in passes and last:
            launches[FINISH_GRADIENTS] = _Launch(kernels.conclude_kernel(variant), shared, 1)
        if SUM_TRIAL in passes:
            launches[SUM_TRIAL] = _Launch(kernels.trial_kernel(variant), (shared[0], tasks, *summed, "header"), threads)
        if Pass("combine", TRIAL) in passes:
            launches[FINISH_TRIAL] = _Launch(kernels.adapt_kernel(variant), (shared[0], tasks, TRIAL), len(slots))
        for each, launch in launches.items():
            self.by_pass[each].append(launch)


class CudaProgram:
    """A plan's tables on the device. A step uploads only the values or addresses that changed."""

    def __init__(self, launches: Launches, targets: Descriptors, bookkeeping: Bookkeeping) -> None:
        self._launches, self._targets, self._bookkeeping = launches, targets, bookkeeping
        self._tables: Tables | None = None
        self._calls: list[Callable[[], object]] = []
        self._staged: dict[str, object] = {}  #: what each of the changing tables was last written from
        self._numbers: object = None  #: the one-element arrays that the groups point to
        self._recorded = False  #: in a graph, whose replays write the changing tables too

    def rebind(self, targets: Descriptors) -> None:
        self._targets = targets

    def run(self, grads: Descriptors, values: Values) -> None:
        if self._launches.plan.batches:
            self._tables = tables = self._tables or self._build(values)
            self._stage(tables, grads, values)
            tables.upload(stream := cupy.cuda.get_current_stream())
            try:
                for call in self._calls:
                    call()
            finally:
                tables.used_on(stream, (self._bookkeeping, self._numbers))

    def record(self, grads: Descriptors, values: Values) -> None:
        if self._tables is None:
            raise CaptureError.needing_a_warm_up()
        self._recorded = True
        self._stage(self._tables, grads, values)
        self._tables.record()
        for call in self._calls:
            call()

    def _stage(self, tables: Tables, grads: Descriptors, values: Values) -> None:
        staged, params = {} if self._recorded else self._staged, self._launches.plan.params
        if staged.get("by key") is not values.by_key_stamp:
            tables.write("by key", values.by_key or b"")
            staged["by key"] = values.by_key_stamp
        if staged.get("groups") is not values.rows_stamp:
            tables.write("groups", values.rows)
            staged["groups"], self._numbers = (
                values.rows_stamp,
                (values.grad_scale, values.step, *values.arrays.values()),
            )
        if grads.selections and staged.get("selections") is not grads.selections:
            tables.write("selections", selection_rows(grads, self._launches.sparse))
            staged["selections"] = grads.selections
        if staged.get("grads") is not grads.addresses and staged.get("grads") != grads.addresses:
            tables.write("addresses", packed(grads.addresses))
        staged["grads"] = grads.addresses
        if staged.get("weights") is not self._targets:
            tables.write("addresses", packed(self._targets.addresses[:params]), offset=params)
            staged["weights"] = self._targets

    def _build(self, values: Values) -> Tables:
        launches, params = self._launches, self._launches.plan.params
        # What changes comes first and side by side, so that no upload covers what kernels have written.
        lengths: dict[Hashable, int] = {
            "by key": len(values.by_key or b"") // 8,
            "groups": len(values.rows) // 8,
            "selections": 4 * len(launches.sparse),
            "addresses": params + len(self._targets.addresses),
            "header": HEADER.size // 8,
        }
        tables = Tables(lengths | {key: words.size for key, words in launches.constants.items()} | launches.scratch)
        tables.write("addresses", packed(self._targets.addresses), offset=params)
        for key, words in launches.constants.items():
            tables.write(key, words)

        sums = [tables.address(key) if key in launches.constants else 0 for key in (GRADIENTS, "arrived", TRIAL)]
        by_key = tables.address("by key") if values.by_key else 0
        tables.write("header", header(params, self._bookkeeping, (by_key, tables.address("selections"), *sums)))
        self._calls = [*self._list_calls(tables)]
        return tables

    def _list_calls(self, tables: Tables) -> Iterator[Callable[[], object]]:
        combine, plan = self._bookkeeping.combine, self._launches.plan
        for (action, sums), launches in self._launches.by_pass.items():
            if combine and sums and action == "sum" and not sums.total:  # An empty shard writes no sums.
                yield partial(tables.view(sums).fill, 0)
            if combine and sums and action == "combine":
                yield partial(combine, sums, tables.view(sums).view(np.float64).reshape(sums.shape(plan.params)))
            for kernel, keys, threads, numbers in launches:
                yield partial(kernel, *map(tables.view, keys), *numbers, size=threads, block_size=kernels.BLOCK)
