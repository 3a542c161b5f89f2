"""Lays a plan out as the tables of kernels/tables.cuh, and launches its phases on them."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import cupy
import numpy as np

from ..arrays import Array, Descriptors, packed
from ..plan import Plan, Slot, Tuning, Variant
from . import cuda_kernels as kernels
from .base import Ledger
from .cuda_tables import Tables
from .tables import HEADER, batch, group_row, header, selection_rows, sparse_params


class _Launch(NamedTuple):
    kernel: kernels.Kernel
    tables: tuple[Hashable, ...]  #: the keys of its arguments
    threads: int
    numbers: tuple[int, ...] = ()  #: the arguments after them


class Blueprint:
    """The tables and launches that follow from a plan alone, on the host."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.constants: dict[Hashable, Array] = {}
        self.scratch: dict[Hashable, int] = {}  #: the lengths of the tables that kernels write
        self.sparse = sparse_params(plan)
        if plan.measured:
            self.constants["squares"] = np.zeros(3 * plan.params, np.int64)
        if plan.measured or any(variant.trial for variant in plan.batches):
            self.constants["arrived"] = np.zeros(plan.params, np.int64)
        phases = [self._lay_out(*batch, last=n == len(plan.batches)) for n, batch in enumerate(plan.batches.items(), 1)]
        # Phase by phase: prepare needs every norm, and a rate may lie inside an array that apply writes.
        self.launches = [launch for phase in zip(*phases, strict=True) for launch in phase]

    def _lay_out(self, variant: Variant, slots: list[Slot], last: bool) -> list[_Launch]:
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
        launches = [
            _Launch(kernels.prepare_kernel(variant), (*shared, tasks), len(slots)),
            _Launch(kernels.apply_kernel(variant), applied, int(chunks.sum()) * kernels.BLOCK),
        ]
        if self.plan.measured or variant.trial:
            blocks = int(parts.sum())
            summed = (constant("part owners", np.repeat(numbers, parts)), axes, scratch("parts", 6 * blocks))
            if variant.trial:
                tried = (shared[0], tasks, *summed, "arrived")
                launches.insert(1, _Launch(kernels.trial_kernel(variant), tried, blocks * kernels.BLOCK))
            if self.plan.measured:
                kernel = kernels.measure_kernel(variant)
                launches.insert(0, _Launch(kernel, (*shared, *summed), blocks * kernels.BLOCK, (len(slots) * last,)))
        return launches


class CudaProgram:
    """A blueprint's tables on the device. A step uploads only the groups or gradients that changed."""

    def __init__(self, blueprint: Blueprint, targets: Descriptors, ledger: Ledger) -> None:
        self._blueprint, self._targets, self._ledger = blueprint, targets, ledger
        self._tables: Tables | None = None
        self._launches: list[tuple[kernels.Kernel, tuple[Any, ...], int]] = []
        self._groups: Sequence[Tuning] | None = None
        self._addresses: list[int] | None = None
        self._selections: object = None

    def run(self, grads: Descriptors, groups: Sequence[Tuning]) -> None:
        if not self._blueprint.launches:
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
        for kernel, arguments, threads in self._launches:
            kernel(*arguments, size=threads, block_size=kernels.BLOCK)
        tables.used_on(stream)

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

        sums = (tables.address("squares"), tables.address("arrived")) if blueprint.plan.measured else ()
        tables.write("header", header(params, self._ledger, tables.address("selections"), *sums))
        self._launches = [
            (kernel, (*map(tables.view, keys), *numbers), threads)
            for kernel, keys, threads, numbers in blueprint.launches
        ]
        return tables
