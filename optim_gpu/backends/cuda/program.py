"""Lays a plan out as the tables of kernels/tables.cuh, keeps them on the device, and launches its passes."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import cupy
import numpy as np
from numpy.typing import NDArray

from ...arrays.descriptors import Array, Descriptors, packed
from ...errors import CaptureError
from ...plan import Plan, Variant
from ...plan.operands import UPDATE
from ...plan.passes import COMBINED_SUMS, GRADIENTS, OWN, Pass
from ...plan.settings import Values
from ..base import Bookkeeping, Pause, Program, check_users_rule
from ..tables import HEADER, Patches, batch, ceil_div, header, selection_rows
from . import kernels
from .kernels import WRITTEN_WORDS, write_kernel


class Launch(NamedTuple):
    kernel: kernels.Kernel
    tables: tuple[Hashable, ...]  #: the keys of its arguments
    threads: int
    numbers: tuple[int, ...]  #: the arguments after them


class Launches:
    """The tables and launches that follow from a plan alone, on the host."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self._patches = plan, Patches(plan, kernels.BLOCK, on_gpu=True)
        self.constants: dict[Hashable, Array] = {}
        self.scratch: dict[Hashable, int] = {}  #: the lengths of the tables that kernels write
        # A sum's last block also finishes it, unless it is combined in between, or the rule's is over all arrays.
        over_all = bool(plan.sums and plan.sums.over == "all")
        self._finishes_apart = plan.combined or over_all
        for kind in (GRADIENTS, OWN):
            if f"sum_{kind.name}" in plan.passes:
                self.constants["arrived"] = np.zeros(plan.params, np.int64)
                if kind == GRADIENTS or self._finishes_apart:
                    self.constants[kind] = np.zeros(plan.shape_of(kind), np.int64)
        if len(self._patches.table):
            self.constants["matrices"], self.scratch["work"] = self._patches.table, self._patches.work_bytes // 8
        self._tallies = 0  #: one for each block of the apply launches so far
        self.by_pass: dict[Pass, list[Launch]] = {each: [] for each in plan.passes}
        for number, variant in enumerate(plan.prepared, 1):
            self._lay_out(variant, last=number == len(plan.prepared))

    def _lay_out(self, variant: Variant, last: bool) -> None:
        """Add a variant's tables and launches."""
        plan = self.plan.prepared[variant]
        slots, axis_rows, chunks, parts = batch(plan, variant, kernels.CHUNK, kernels.PART, self._patches)
        count, following = len(slots), variant.stage == "Following"

        def constant(name: str, words: Array) -> Hashable:
            self.constants[variant, name] = words
            return variant, name

        def scratch(name: str, length: int) -> Hashable:
            self.scratch[variant, name] = length
            return variant, name

        def launch(during: Pass, role: str, tables: tuple[Hashable, ...], threads: int, *numbers: int) -> None:
            self.by_pass[during].append(Launch(kernels.kernel_for(variant, role), tables, threads, numbers))

        shared = (constant("slots", slots), "addresses", "groups", "header")
        axes, tasks = constant("axes", axis_rows), scratch("tasks", count * kernels.task_words(variant))
        launch("prepare", "prepare", (*shared, axes, tasks), count)

        if "sum_gradients" in self.by_pass and not following:
            summed = constant("part owners", _owners(parts)), axes, scratch("parts", 3 * int(parts.sum()))
            launch("sum_gradients", "measure", (*shared, *summed), _threads(parts), count * last)
            if self.plan.combined and last:
                launch("finish_gradients", "conclude", shared, 1)

        if plan.only_counts:
            return

        if variant.sums:
            blocks = np.maximum(chunks, 1) if variant.factored else parts  # An empty array has to report too.
            room = scratch("own parts", 3 * variant.sums.number * int(blocks.sum()))
            summing = constant("summing", _numbered(blocks))
            launch("sum_own", "sums", (*shared, tasks, summing, axes, room), _threads(blocks))
            if self._finishes_apart:
                launch("finish_own", "adapt", (*shared, tasks), ceil_div(count, kernels.BLOCK) * kernels.BLOCK, count)

        if variant.factored:
            finishing, means = self._patches.finishing[slots[:, 0]].T
            for role, table, blocks in (
                ("sum_margins", "patches", chunks),
                ("finish_margins", "finishing", finishing),
                ("find_row_means", "means", means),
                ("apply_with_margins", "patches", chunks),
            ):
                if blocks.any():
                    during: Pass = "apply" if role == "apply_with_margins" else "advance_factored"
                    launch(during, role, (tasks, constant(table, _numbered(blocks)), axes), _threads(blocks))
        else:
            owners = constant("chunk owners", _owners(chunks))
            applied = (tasks, owners) if variant.addressing == "dense" else (tasks, owners, axes)
            if variant.tallied:
                launch("apply_and_tally", variant.addressing, (*applied, "tallies"), _threads(chunks), self._tallies)
                self._tallies += int(chunks.sum())
            else:
                launch("follow" if following else "apply", variant.addressing, applied, _threads(chunks))

        if variant.tallied and last:
            self.scratch["tallies"] = variant.tallied * self._tallies
            shares = ceil_div(self._tallies, kernels.TALLIES)
            room, arrived = scratch("shares", variant.tallied * shares), constant("arrived", np.zeros(1, np.int64))
            joining = (*shared, "tallies", room, arrived)
            launch("apply_and_tally", "tally", joining, shares * kernels.BLOCK, self._tallies)


def _threads(blocks: Array) -> int:
    return int(blocks.sum()) * kernels.BLOCK


def _owners(blocks: Array) -> Array:
    """Return each block's slot, given how many blocks each slot has."""
    return np.repeat(np.arange(len(blocks)), blocks)


def _numbered(blocks: Array) -> Array:
    """As `_owners`, with each block's number among its slot's in the upper half."""
    owners = _owners(blocks)
    return owners | (np.arange(len(owners)) - (blocks.cumsum() - blocks)[owners]) << 32


class CudaProgram(Program):
    """A plan's tables on the device. A step uploads only the values or addresses that changed."""

    def __init__(self, launches: Launches, targets: Descriptors, bookkeeping: Bookkeeping) -> None:
        self._launches, self._targets, self._bookkeeping = launches, targets, bookkeeping
        self._tables: Tables | None = None
        self._calls: list[Callable[[], object] | Pause] = []
        self._staged: dict[str, object] = {}  #: what each of the changing tables was last written from
        self._numbers: object = None  #: the one-element arrays that the groups point to
        self._recorded = False  #: in a graph, whose replays write the changing tables too

    def start(self, grads: Descriptors, values: Values) -> Iterator[Pause]:
        if not self._launches.plan.batches:
            return iter(())
        self._tables = self._tables or self._build(values)
        return self._launch(self._tables, grads, values)

    def _launch(self, tables: Tables, grads: Descriptors, values: Values) -> Iterator[Pause]:
        self._write_tables(tables, grads, values)
        tables.upload(stream := cupy.cuda.get_current_stream())
        try:
            yield from self._call_all()
        finally:
            tables.used_on(stream, (self._bookkeeping, self._numbers))

    def lags(self, values: Values) -> bool:
        uploaded = self._staged.get("groups"), self._staged.get("by key")
        return bool(self._staged) and uploaded != (values.rows_stamp, values.by_key_stamp)

    def record(self, grads: Descriptors, values: Values) -> Iterator[Pause]:
        if self._tables is None:
            raise CaptureError.needing_a_warm_up()
        self._recorded = True
        self._write_tables(self._tables, grads, values)
        self._tables.record()
        return self._call_all()

    def _call_all(self) -> Iterator[Pause]:
        for call in self._calls:
            if isinstance(call, tuple):
                yield call
            else:
                call()

    def _write_tables(self, tables: Tables, grads: Descriptors, values: Values) -> None:
        staged, params = {} if self._recorded else self._staged, self._launches.plan.params
        if staged.get("by key") is not values.by_key_stamp:
            tables.write("by key", values.by_key or b"")
            staged["by key"] = values.by_key_stamp
        if staged.get("groups") is not values.rows_stamp:
            tables.write("groups", values.rows)
            staged["groups"] = values.rows_stamp
            self._numbers = values.grad_scale, values.step, *values.arrays.values()
        if grads.selections and staged.get("selections") is not grads.selections:
            tables.write("selections", selection_rows(grads, self._launches.plan.sparse))
            staged["selections"] = grads.selections
        if staged.get("grads") is not grads.addresses and staged.get("grads") != grads.addresses:
            tables.write("addresses", packed(grads.addresses))
        staged["grads"] = grads.addresses
        if staged.get("weights") is not self._targets:
            tables.write("addresses", packed(self._targets.addresses[: UPDATE * params]), offset=params)
            staged["weights"] = self._targets

    def _build(self, values: Values) -> Tables:
        launches, params = self._launches, self._launches.plan.params
        check_users_rule(launches.plan, values.groups, kernels.check_fields)
        # What changes comes first and side by side, so that no upload covers what kernels have written.
        lengths: dict[Hashable, int] = {
            "by key": len(values.by_key or b"") // 8,
            "groups": len(values.rows) // 8,
            "selections": 4 * len(launches.plan.sparse),
            "addresses": params + len(self._targets.addresses),
            "header": HEADER.size // 8,
        }
        tables = Tables(lengths | {key: words.size for key, words in launches.constants.items()} | launches.scratch)
        tables.write("addresses", packed(self._targets.addresses), offset=params)
        for key, words in launches.constants.items():
            tables.write(key, words)

        made = launches.constants.keys() | launches.scratch.keys()
        sums = [tables.address(key) if key in made else 0 for key in (GRADIENTS, "arrived", OWN, "matrices", "work")]
        by_key = tables.address("by key") if values.by_key else 0
        tables.write("header", header(params, self._bookkeeping, (by_key, tables.address("selections"), *sums)))
        self._calls = [*self._list_calls(tables)]
        return tables

    def _list_calls(self, tables: Tables) -> Iterator[Callable[[], object] | Pause]:
        for each, launches in self._launches.by_pass.items():
            if kind := COMBINED_SUMS.get(each):
                yield kind, tables.view(kind).view(np.float64).reshape(self._launches.plan.shape_of(kind))
            for kernel, keys, threads, numbers in launches:
                yield partial(kernel, *map(tables.view, keys), *numbers, size=threads, block_size=kernels.BLOCK)


_WORDS = np.dtype([("word", np.int64, WRITTEN_WORDS)])
_in_use: deque[tuple[Any, object]] = deque()
_in_use_lock = threading.Lock()


class Tables:
    """int64 tables in one device allocation that never moves. One upload carries every change, without a wait."""

    def __init__(self, lengths: Mapping[Hashable, int]) -> None:
        self._places: dict[Hashable, slice] = {}
        end = 0
        for key, length in lengths.items():
            self._places[key] = slice(end, end + length)
            end += length + length % 2  # keeps each aligned to 16 bytes
        self._host = np.zeros(end, np.int64)
        self._device = cupy.empty(end, np.int64)
        self._home = cupy.cuda.get_current_stream().ptr
        self._low, self._high = end, 0

    def view(self, table: Hashable) -> Array:
        return self._device[self._places[table]]

    def address(self, table: Hashable) -> int:
        return int(self._device.data.ptr + 8 * self._places[table].start)

    def write(self, table: Hashable, words: bytes | bytearray | NDArray[np.int64], offset: int = 0) -> None:
        """Stage words for the next `upload`. It also sends whatever lies between the staged runs."""
        flat = words.ravel() if isinstance(words, np.ndarray) else np.frombuffer(words, np.int64)
        start = self._places[table].start + offset
        self._host[start : start + flat.size] = flat
        self._low, self._high = min(self._low, start), max(self._high, start + flat.size)

    def upload(self, stream: Any) -> None:
        if self._low < self._high:
            changed = self._host[self._low : self._high]
            pinned = cupy.cuda.alloc_pinned_memory(changed.nbytes)
            np.frombuffer(pinned, np.int64, changed.size)[:] = changed
            (self._device.data + 8 * self._low).copy_from_host_async(pinned.ptr, changed.nbytes, stream)
            _keep_until_done(stream, pinned)
            self._low, self._high = len(self._host), 0

    def record(self) -> None:
        """Record the upload during a graph capture. Each replay then writes the staged words again."""
        for start in range(self._low, self._high, WRITTEN_WORDS):
            changed, words = self._host[start : self._high][:WRITTEN_WORDS], np.zeros(1, _WORDS)
            words["word"][0, : len(changed)] = changed
            write_kernel()((1,), (WRITTEN_WORDS,), (self._device[start:], np.int32(len(changed)), words))
        self._low, self._high = len(self._host), 0

    def used_on(self, stream: Any, beside: object) -> None:
        """Keep the memory until another stream is done with it. A pool orders reuse only on the allocating stream."""
        if stream.ptr != self._home and not (stream.ptr and stream.is_capturing()):
            _keep_until_done(stream, (self._device, beside))


def _keep_until_done(stream: Any, memory: object) -> None:
    done = cupy.cuda.Event(disable_timing=True)
    done.record(stream)
    with _in_use_lock:
        while _in_use and _in_use[0][0].done:
            _in_use.popleft()
        _in_use.append((done, memory))
