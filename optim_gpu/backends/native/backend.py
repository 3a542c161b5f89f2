"""Runs plans on a CPU with the CUDA source's own arithmetic, compiled as host C++."""

from __future__ import annotations

import ctypes
import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from ...arrays import scan
from ...arrays.descriptors import HOST, Descriptors, address_of, packed
from ...errors import BuildError
from ...plan.planner import Plan, Tuning, Variant
from ...threads import get_num_threads
from .. import tables
from ..assembly import assemble, inlined
from ..base import Call, Combine, Ledger, Program
from ..numpy.backend import NumpyBackend
from .compiler import library

_warned = False
_MEASURE, _PREPARE, _APPLY = 1, 2, 4  #: Stage in kernels/host/phases.cuh


class NativeBackend(NumpyBackend):
    """Unless it is `required`, it becomes the NumPy backend when something cannot be built."""

    name = "native"

    def __init__(self, required: bool) -> None:
        super().__init__(HOST)
        self._required = required
        self.by_address = bool(self._attempt(_runtime))

    def load(self, plan: Plan, targets: Descriptors, ledger: Ledger) -> Program:
        program = self._attempt(lambda: NativeProgram(plan, ledger, targets), plan)
        return program or super().load(plan, targets, ledger)

    def stateless(self, plan: Plan) -> Call:
        program = self._attempt(lambda: NativeProgram(plan, Ledger(), Descriptors([], [], [])), plan)
        return program.call if program else super().stateless(plan)

    def _attempt(self, build: Callable[[], Any], plan: Plan | None = None) -> Any:
        global _warned
        try:
            return build() if self.name == "native" else None
        except BuildError as error:
            # Where the runtime was built, the fault is likely in a rule of the user's own, and must not be hidden.
            if self._required or (plan and not all(variant.rule.source.built_in for variant in plan.batches)):
                raise
            if not _warned:
                _warned = True
                message = (
                    f"Steps run on NumPy, which is slower (backend='numpy' says so without this warning), as {error}"
                )
                warnings.warn(message, RuntimeWarning, stacklevel=1)
            self.name = NumpyBackend.name
            return None


class _Runtime(NamedTuple):
    step: Callable[..., int]  #: ctypes releases the GIL for it
    scratch_bytes: Callable[[bytes], int]
    part: int


@cache
def _runtime() -> _Runtime:
    loaded = library(f"#define OG_OBJECT_SIZE {object.__basicsize__}\n{inlined('host/phases.cuh', 'host/scan.cuh')}")
    scan.install(loaded)
    loaded.og_scratch_bytes.restype = ctypes.c_int64
    return _Runtime(loaded.og_step, loaded.og_scratch_bytes, ctypes.c_int64.in_dll(loaded, "og_part").value)


@cache
def _loops(variant: Variant) -> int:
    """The address of a variant's Loops. Dense arrays are strided ones without axes, so one library has both."""
    if variant.addressing == "dense":
        return _loops(variant._replace(addressing="strided"))
    source = f'{assemble(variant, "host/loops.cuh")}extern "C" const og::Loops og_loops = og::loops<V>();\n'
    return ctypes.addressof(ctypes.c_char.in_dll(library(source), "og_loops"))


class NativeProgram:
    """A plan as the Program of kernels/host/phases.cuh. A step only reads it, so threads may share a function's."""

    def __init__(self, plan: Plan, ledger: Ledger, targets: Descriptors) -> None:
        self._step, self._scratch_bytes, part = _runtime()
        self._plan, self._combine = plan, ledger.combine
        self._sparse, self._targets = tables.sparse_params(plan), packed(targets.addresses)
        batches = {each: tables.batch(each, slots, self._sparse, part, part) for each, slots in plan.batches.items()}
        words = [plan.measured, len(batches)]
        for variant, batch in batches.items():
            words += _loops(variant), address_of(batch.slots), address_of(batch.axes), len(batch.slots)
        self._program = tables.header(plan.params, ledger) + packed(words)
        self._small = sum(int(np.sum(batch.parts)) for batch in batches.values()) <= 1
        self._pointed_to = batches, ledger, targets.owners

    def run(self, grads: Descriptors, groups: Sequence[Tuning]) -> None:
        rows, selections = b"".join(map(tables.group_row, groups)), tables.selection_rows(grads, self._sparse)
        exact = any(group.settings.needs_subnormals for group in groups)
        self._take(packed(grads.addresses) + self._targets, rows, selections, not exact)

    def call(self, arrays: Descriptors, tuning: Tuning) -> None:
        self._take(packed(arrays.addresses), tables.group_row(tuning), b"", not tuning.settings.needs_subnormals)

    def _take(self, addresses: bytes, groups: bytes, selections: bytes, flush: bool) -> None:
        threads = 1 if self._small else get_num_threads()
        arguments = self._program, addresses, groups, selections, threads, flush
        if self._combine:
            self._take_in_stages(self._combine, partial(self._step, *arguments))
        elif not self._step(*arguments, _MEASURE | _PREPARE | _APPLY, None):
            raise MemoryError("there is no memory for a step's tasks")

    def _take_in_stages(self, combine: Combine, take: Callable[[int, object], int]) -> None:
        scratch, rows = np.zeros(self._scratch_bytes(self._program) // 8), self._plan.params + 1
        address = ctypes.c_void_p(address_of(scratch))
        if self._plan.measured:
            take(_MEASURE, address)
            combine.gradients(scratch[: 3 * rows].reshape(rows, 3))
        take(_PREPARE, address)
        if self._plan.tried:
            combine.trials(scratch[3 * rows :][: 6 * (rows - 1)].reshape(-1, 2, 3))
        take(_APPLY, address)
