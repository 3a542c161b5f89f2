"""Lays a plan out as the tables of kernels/tables.cuh, and launches its phases on them."""

from __future__ import annotations

import struct
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import cupy
import numpy as np

from ..arrays import Array, Descriptors, packed
from ..checks import NUMBER_TYPES
from ..geometry import real_size
from ..plan import Plan, Slot, Tuning, Variant
from . import cuda_kernels as kernels
from .base import Ledger
from .cuda_tables import Tables

#: Header, as far as the host writes it, then zeros.
_HEADER = struct.Struct("5q 3q 2q2dq 40x")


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
        self.sparse = [
            s.param for variant, slots in plan.batches.items() if variant.addressing == "rows" for s in slots
        ]
        if plan.measured:
            self.constants |= {
                "squares": np.zeros(3 * plan.params, np.int64),
                "arrived": np.zeros(plan.params, np.int64),
            }
        phases = [self._lay_out(*batch, last=n == len(plan.batches)) for n, batch in enumerate(plan.batches.items(), 1)]
        # Phase by phase: prepare needs every norm, and a rate may lie inside an array that apply writes.
        self.launches = [launch for phase in zip(*phases, strict=True) for launch in phase]

    def _lay_out(self, variant: Variant, slots: list[Slot], last: bool) -> list[_Launch]:
        columns = [(s.param, s.member.group, s.walk.size, len(s.walk.axes)) for s in slots]
        params, groups, sizes, ranks = np.array(columns, np.int64).T
        # Even an empty array has a part, since the measure phase ends when every array has reported.
        chunks, parts = -(-sizes // kernels.CHUNK), np.maximum(-(-sizes // kernels.PART), 1)
        numbers = np.arange(len(slots))
        selections = numbers + (self.sparse.index(slots[0].param) if variant.addressing == "rows" else 0)
        lr_mults = np.array([s.member.lr_mult for s in slots], np.float64).view(np.int64)
        rows = [
            params,
            groups,
            sizes,
            _starts(chunks),
            _starts(parts),
            parts,
            _starts(ranks),
            ranks,
            selections,
            lr_mults,
        ]

        def constant(name: str, words: Array) -> Hashable:
            self.constants[variant, name] = words
            return variant, name

        def scratch(name: str, length: int) -> Hashable:
            self.scratch[variant, name] = length
            return variant, name

        shared = (constant("slots", np.stack(rows, 1)), "addresses", "groups", "header")
        axes = constant("axes", np.array([axis for s in slots for axis in s.walk.axes], np.int64))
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
        if not self.plan.measured:
            return launches
        blocks = int(parts.sum())
        measured = (*shared, constant("part owners", np.repeat(numbers, parts)), axes, scratch("parts", 3 * blocks))
        return [
            _Launch(kernels.measure_kernel(variant), measured, blocks * kernels.BLOCK, (len(slots) * last,)),
            *launches,
        ]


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
            rows = b"".join(map(_group_row, groups))
            self._tables = self._tables or self._build(len(rows) // 8)
            self._tables.write("groups", rows)
            self._groups = groups
        tables = self._tables
        assert tables is not None
        if grads.addresses is not self._addresses and grads.addresses != self._addresses:
            tables.write("addresses", packed(grads.addresses))
        self._addresses = grads.addresses
        if grads.selections and grads.selections is not self._selections:
            tables.write("selections", _selection_rows(grads, self._blueprint.sparse))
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
            "header": _HEADER.size // 8,
        }
        tables = Tables(lengths | {key: words.size for key, words in blueprint.constants.items()} | blueprint.scratch)
        tables.write("addresses", packed(self._targets.addresses), offset=params)
        for key, words in blueprint.constants.items():
            tables.write(key, words)

        counts, skip_nonfinite, grad_norm, skipped, scaling = self._ledger
        sums = (tables.address("squares"), tables.address("arrived")) if blueprint.plan.measured else (0, 0)
        scaler = (_address(scaling.scale), _address(scaling.streak), *scaling[2:]) if scaling else (0,) * 5
        guard = (skip_nonfinite, _address(grad_norm), _address(skipped), *scaler)
        tables.write("header", _HEADER.pack(params, _address(counts), tables.address("selections"), *sums, *guard))
        self._launches = [
            (kernel, (*map(tables.view, keys), *numbers), threads)
            for kernel, keys, threads, numbers in blueprint.launches
        ]
        return tables


def _starts(lengths: Array) -> Array:
    return lengths.cumsum() - lengths


def _address(array: Array | None) -> int:
    return 0 if array is None else int(array.data.ptr)


def _group_row(group: Tuning) -> bytes:
    options = group.settings.numbers
    return b"".join(map(_number, (group.lr, group.grad_scale, group.step))) + struct.pack(f"{len(options)}d", *options)


def _number(number: float | Array) -> bytes:
    if isinstance(number, cupy.ndarray):
        return struct.pack("qq", 1 + NUMBER_TYPES.index(number.dtype), number.data.ptr)
    return struct.pack("qd", 0, number)


def _selection_rows(grads: Descriptors, params: list[int]) -> bytes:
    words: list[int] = []
    for param in params:
        rows, values = grads.selections.get(param), grads.layouts[param]
        words += (
            (real_size(values), rows.address, *rows.layout[1], rows.layout[2].itemsize) if rows and values else [0] * 4
        )
    return packed(words)
