"""Runs plans on a GPU: for each variant, one launch that prepares and one that applies."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from contextlib import AbstractContextManager
from operator import itemgetter
from typing import Any, NamedTuple

import cupy
import numpy as np

from ..arrays import Array, Descriptors, Layout
from ..checks import NUMBER_TYPES
from ..plan import Plan, Slot, Tuning
from . import cuda_kernels as kernels
from .base import Backend, Call, in_every_part
from .cuda_tables import Tables

#: Elements for each block, and how many blocks each multiprocessor should get before chunks grow.
MIN_CHUNK, MAX_CHUNK, BLOCKS_PER_SM = 2048, 4096, 64

_STATE_ALIGNMENT = 256
_WORD = np.dtype(np.complex128)


class CudaBackend(Backend):
    name = "cuda"

    def __init__(self, device: int) -> None:
        super().__init__(device)
        self._multiprocessors = cupy.cuda.Device(device).attributes["MultiProcessorCount"]

    def active(self) -> AbstractContextManager[object]:
        _refuse_capture(cupy.cuda.get_current_stream(self.device))
        context: AbstractContextManager[object] = cupy.cuda.Device(self.device)
        return context

    def wait(self) -> None:
        cupy.cuda.Device(self.device).synchronize()

    def allocate(self, layouts: Sequence[Layout], value: float) -> list[Array]:
        # One allocation and one fill for each dtype, however many arrays there are.
        ends: dict[np.dtype[Any], int] = {}
        offsets = []
        for shape, _, dtype, _ in layouts:
            offsets.append(_round_up(ends.get(dtype, 0), _STATE_ALIGNMENT))
            ends[dtype] = offsets[-1] + math.prod(shape) * dtype.itemsize
        slabs = {
            dtype: cupy.full(end // dtype.itemsize, in_every_part(value, dtype), dtype) for dtype, end in ends.items()
        }
        return [
            cupy.ndarray(shape, dtype, slabs[dtype].data + offset, strides)
            for (shape, strides, dtype, _), offset in zip(layouts, offsets, strict=True)
        ]

    def load(self, plan: Plan, targets: Descriptors, counts: Array | None) -> CudaProgram:
        return CudaProgram(self, plan, targets, counts)

    def chunk_for(self, elements: int) -> int:
        """Large chunks save set-up work, and small ones spread little work over the whole card."""
        chunk = MIN_CHUNK
        while chunk < MAX_CHUNK and 2 * chunk * BLOCKS_PER_SM * self._multiprocessors <= elements:
            chunk *= 2
        return chunk

    def stateless(self, plan: Plan) -> Call:
        """One dense array with host scalars is prepared here: one launch and no upload."""
        through_tables = super().stateless(plan)
        if plan.params != 1 or not plan.batches:
            return through_tables
        ((variant, (slot,)),) = plan.batches.items()
        if not variant.dense:
            return through_tables
        kernel, place, scalars = kernels.direct_kernel(variant)
        size, chunk, device, block = slot.walk.size, self.chunk_for(slot.walk.size), self.device, kernels.BLOCK
        threads = -(-size // chunk) * block
        present = itemgetter(*(k for k, kind in enumerate(variant.stored) if kind))
        current_device, current_stream = cupy.cuda.runtime.getDevice, cupy.cuda.get_current_stream

        def call(arrays: Descriptors, tuning: Tuning) -> None:
            if type(tuning.lr) is not float or type(tuning.step) is not int:
                return through_tables(arrays, tuning)
            if current_device() != device:
                with cupy.cuda.Device(device):
                    return call(arrays, tuning)
            _refuse_capture(current_stream(device))
            words = np.frombuffer(place.pack(size, *present(arrays.addresses), chunk) + scalars(tuning), _WORD)
            kernel(*words.tolist(), size=threads, block_size=block)

        return call


class _Launch(NamedTuple):
    kernel: kernels.Kernel
    arguments: tuple[Any, ...]
    threads: int


class CudaProgram:
    """A plan's tables on the device. A step uploads only the groups or gradients that changed."""

    def __init__(self, backend: CudaBackend, plan: Plan, targets: Descriptors, counts: Array | None) -> None:
        self._plan, self._backend = plan, backend
        self._targets, self._counts = targets, counts
        self._tables: Tables | None = None
        self._launches: list[_Launch] = []
        self._groups: Sequence[Tuning] | None = None
        self._grad_addresses: list[int] | None = None

    def run(self, grads: Descriptors, groups: Sequence[Tuning]) -> None:
        if not self._plan.batches:
            return
        if groups is not self._groups:
            rows = np.frombuffer(b"".join(map(_group_row, groups)), np.int64)
            self._tables = self._tables or self._build(rows.size)
            self._tables.write(_GROUPS, rows)
            self._groups = groups
        assert self._tables is not None
        if grads.addresses is not self._grad_addresses and grads.addresses != self._grad_addresses:
            self._tables.write(_ADDRESSES, grads.addresses)
        self._grad_addresses = grads.addresses
        stream = cupy.cuda.get_current_stream()
        self._tables.upload(stream)
        for kernel, arguments, threads in self._launches:
            kernel(*arguments, size=threads, block_size=kernels.BLOCK)
        self._tables.used_on(stream)

    def _build(self, group_words: int) -> Tables:
        batches = [(variant, *self._lay_out(slots)) for variant, slots in self._plan.batches.items()]
        constant = [table for _, _, tables in batches for table in tables]
        task_words = [len(slots) * kernels.task_words(variant) for variant, slots in self._plan.batches.items()]
        operands = self._plan.params + len(self._targets.addresses)
        tables = Tables([group_words, operands, *(table.size for table in constant), *task_words])
        tables.write(_ADDRESSES, self._targets.addresses, offset=self._plan.params)
        for number, table in enumerate(constant, _BATCHES):
            tables.write(number, table)

        groups, addresses, *views = tables.views
        counts = 0 if self._counts is None else self._counts.data.ptr
        prepares, applies = [], []
        for number, (variant, chunk, (slot_rows, _, _)) in enumerate(batches):
            slots, owners, axes = views[3 * number : 3 * number + 3]
            tasks = views[len(constant) + number]
            inputs = (slots, addresses, groups, tasks, counts)
            prepares.append(_Launch(kernels.prepare_kernel(variant), inputs, len(slot_rows)))
            arguments = (tasks, owners, chunk) if variant.dense else (tasks, owners, axes, chunk)
            applies.append(_Launch(kernels.apply_kernel(variant), arguments, owners.size * kernels.BLOCK))
        # Every rate is read before any array is written, in case one lies inside the other.
        self._launches = prepares + applies
        return tables

    def _lay_out(self, slots: list[Slot]) -> tuple[int, tuple[Array, Array, Array]]:
        """A batch's chunk size, with its Slot rows, each chunk's slot, and its Axis rows."""
        columns = [(s.param, s.member.group, s.walk.size, len(s.walk.axes)) for s in slots]
        params, groups, sizes, ranks = np.array(columns, np.int64).T
        chunk = self._backend.chunk_for(int(sizes.sum()))
        chunks = -(-sizes // chunk)
        lr_mults = np.array([s.member.lr_mult for s in slots], np.float64).view(np.int64)
        rows = np.stack([params, groups, sizes, chunks.cumsum() - chunks, ranks.cumsum() - ranks, ranks, lr_mults], 1)
        axes = np.array([axis for s in slots for axis in s.walk.axes], np.int64)
        return chunk, (rows, np.repeat(np.arange(len(slots)), chunks), axes)


# The tables that change come first and side by side, the gradients' addresses leading the others.
_GROUPS, _ADDRESSES, _BATCHES = range(3)


def _group_row(group: Tuning) -> bytes:
    """A Group of kernels/tables.cuh."""
    options = group.settings.numbers
    return _number(group.lr) + _number(group.step) + struct.pack(f"{len(options)}d", *options)


def _number(number: float | Array) -> bytes:
    if isinstance(number, cupy.ndarray):
        return struct.pack("qq", 1 + NUMBER_TYPES.index(number.dtype), number.data.ptr)
    return struct.pack("qd", 0, number)


def _refuse_capture(stream: Any) -> None:
    if stream.ptr and stream.is_capturing():
        raise RuntimeError("optim_gpu cannot be captured in a CUDA graph; call it outside the capture")


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
