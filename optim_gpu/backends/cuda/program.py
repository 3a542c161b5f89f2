"""Lays a plan out as the tables of kernels/tables.cuh, and launches its phases on them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import cupy
import numpy as np

from ...arrays.descriptors import Array, Descriptors, packed
from ...plan.planner import Plan, Slot, Tuning, Variant
from ..base import Ledger
from ..tables import HEADER, batch, group_row, header, selection_rows, sparse_params
from . import kernels
from .device_tables import Tables

_PHASES = ("measure", "conclude", "prepare", "trial", "adapt", "apply")


class _Launch(NamedTuple):
    kernel: kernels.Kernel
    tables: tuple[Hashable, ...]  #: the keys of its arguments
    threads: int
    numbers: tuple[int, ...] = ()  #: the arguments after them


class Blueprint:
    """The tables and launches that follow from a plan alone, on the host."""

    def __init__(self, plan: Plan, combined: bool = False) -> None:
        self.plan, self._combined = plan, combined
        self.constants: dict[Hashable, Array] = {}
        self.scratch: dict[Hashable, int] = {}  #: the lengths of the tables that kernels write
        self.sparse = sparse_params(plan)
        if plan.measured:
            self.constants["squares"] = np.zeros(3 * (plan.params + 1), np.int64)
        if plan.measured or plan.tried:
            self.constants["arrived"] = np.zeros(plan.params, np.int64)
        if plan.tried and combined:
            self.constants["tried"] = np.zeros(6 * plan.params, np.int64)
        # Phase by phase: prepare needs every norm, and a rate may lie inside an array that apply writes.
        self.launches: dict[str, list[_Launch]] = {phase: [] for phase in _PHASES}
        for number, (variant, slots) in enumerate(plan.batches.items(), 1):
            self._lay_out(variant, slots, last=number == len(plan.batches))

    def _lay_out(self, variant: Variant, slots: list[Slot], last: bool) -> None:
        rows, axis_rows, chunks, parts = batch(variant, slots, self.sparse, kernels.CHUNK, kernels.PART)
        numbers = np.arange(len(slots))

        def constant(name: str, words: Array) -> Hashable:
            self.constants[variant, name] = words
            return variant, name

        def scratch(name: str, length: int) -> Hashable:
            self.scratch[variant, name] = length
            return variant, name

        shared = (constant("slots", rows), "addresses", "groups", "header")
        axes = constant("axes", axis_rows)
        tasks = scratch("tasks", len(slots) * kernels.task_words(variant))
        applied = (
            tasks,
            constant("chunk owners", np.repeat(numbers, chunks)),
            *[axes] * (variant.addressing != "dense"),
        )
        launches = {
            "prepare": _Launch(kernels.prepare_kernel(variant), (*shared, tasks), len(slots)),
            "apply": _Launch(kernels.apply_kernel(variant), applied, int(chunks.sum()) * kernels.BLOCK),
        }
        if self.plan.measured or variant.trial:
            blocks = int(parts.sum())
            summed = (constant("part owners", np.repeat(numbers, parts)), axes, scratch("parts", 6 * blocks))
        if self.plan.measured:
            kernel = kernels.measure_kernel(variant)
            launches["measure"] = _Launch(kernel, (*shared, *summed), blocks * kernels.BLOCK, (len(slots) * last,))
            if self._combined and last:
                launches["conclude"] = _Launch(kernels.conclude_kernel(variant), shared, 1)
        if variant.trial:
            tried = (shared[0], tasks, *summed, "header")
            launches["trial"] = _Launch(kernels.trial_kernel(variant), tried, blocks * kernels.BLOCK)
            if self._combined:
                launches["adapt"] = _Launch(kernels.adapt_kernel(variant), (shared[0], tasks, "tried"), len(slots))
        for phase, launch in launches.items():
            self.launches[phase].append(launch)


class CudaProgram:
    """A blueprint's tables on the device. A step uploads only the groups or gradients that changed."""

    def __init__(self, blueprint: Blueprint, targets: Descriptors, ledger: Ledger) -> None:
        self._blueprint, self._targets, self._ledger = blueprint, targets, ledger
        self._tables: Tables | None = None
        self._calls: list[Callable[[], object]] = []
        self._groups: Sequence[Tuning] | None = None
        self._addresses: list[int] | None = None
        self._selections: object = None

    def run(self, grads: Descriptors, groups: Sequence[Tuning]) -> None:
        if not self._blueprint.plan.batches:
            return
        if groups is not self._groups:
            rows = b"".join(map(group_row, groups))
            self._tables = self._tables or self._build(len(rows) // 8)
            self._tables.write("groups", rows)
            self._groups = groups
        tables = self._tables
        assert tables is not None
        if grads.addresses is not self._addresses and grads.addresses != self._addresses:
            tables.write("addresses", packed(grads.addresses))
        self._addresses = grads.addresses
        if grads.selections and grads.selections is not self._selections:
            tables.write("selections", selection_rows(grads, self._blueprint.sparse))
            self._selections = grads.selections
        stream = cupy.cuda.get_current_stream()
        tables.upload(stream)
        try:
            for call in self._calls:
                call()
        finally:
            tables.used_on(stream, (self._ledger, groups))

    def _build(self, group_words: int) -> Tables:
        blueprint, params = self._blueprint, self._blueprint.plan.params
        # What changes comes first and side by side, so that no upload covers what kernels have written.
        lengths: dict[Hashable, int] = {
            "groups": group_words,
            "selections": 4 * len(blueprint.sparse),
            "addresses": params + len(self._targets.addresses),
            "header": HEADER.size // 8,
        }
        tables = Tables(lengths | {key: words.size for key, words in blueprint.constants.items()} | blueprint.scratch)
        tables.write("addresses", packed(self._targets.addresses), offset=params)
        for key, words in blueprint.constants.items():
            tables.write(key, words)

        sums = [tables.address(key) if key in blueprint.constants else 0 for key in ("squares", "arrived", "tried")]
        tables.write("header", header(params, self._ledger, (tables.address("selections"), *sums)))
        self._calls = [*self._list_calls(tables)]
        return tables

    def _list_calls(self, tables: Tables) -> Iterator[Callable[[], object]]:
        combine = self._ledger.combine
        for phase, launches in self._blueprint.launches.items():
            if combine and launches and phase == "conclude":
                yield partial(combine.gradients, tables.view("squares").view(np.float64).reshape(-1, 3))
            if combine and launches and phase == "trial":  # An empty shard writes no sums.
                yield partial(tables.view("tried").fill, 0)
            if combine and launches and phase == "adapt":
                yield partial(combine.trials, tables.view("tried").view(np.float64).reshape(-1, 2, 3))
            for kernel, keys, threads, numbers in launches:
                yield partial(kernel, *map(tables.view, keys), *numbers, size=threads, block_size=kernels.BLOCK)
