"""Runs plans on a CPU with the CUDA source's own arithmetic, compiled as host C++."""

from __future__ import annotations

import ctypes
import math
import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from ...arrays import scan
from ...arrays.descriptors import HOST, Descriptors, address_of, packed
from ...errors import BuildError
from ...plan.passes import APPLY, FINISH_GRADIENTS, FINISH_TRIAL, PREPARE, SUM_GRADIENTS, SUM_TRIAL
from ...plan.planner import Plan, Variant, variant_of
from ...plan.settings import StepValues
from ...rule import GRADIENTS, TRIAL
from ...threads import get_num_threads
from .. import tables
from ..assembly import assemble, inlined
from ..base import Bookkeeping, Call, Combine, Program
from ..numpy.backend import NumpyBackend
from .compiler import library

_warned = False
#: Pass in kernels/host/passes.cuh.
_CODES = {
    each: n for n, each in enumerate((SUM_GRADIENTS, FINISH_GRADIENTS, PREPARE, SUM_TRIAL, FINISH_TRIAL, APPLY), 1)
}


class NativeBackend(NumpyBackend):
    """Unless it is `required`, it becomes the NumPy backend when something cannot be built."""

    name = "native"

    def __init__(self, required: bool) -> None:
        super().__init__(HOST)
        self._required = required
        self.by_address = bool(self._attempt(_runtime))

    def load(self, plan: Plan, targets: Descriptors, bookkeeping: Bookkeeping) -> Program:
        program = self._attempt(lambda: NativeProgram(plan, bookkeeping, targets), plan)
        return program or super().load(plan, targets, bookkeeping)

    def stateless(self, plan: Plan) -> Call:
        program = self._attempt(lambda: NativeProgram(plan, Bookkeeping(), Descriptors([], [], [])), plan)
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
    loaded = library(f"#define OG_OBJECT_SIZE {object.__basicsize__}\n{inlined('host/passes.cuh', 'host/scan.cuh')}")
    scan.install(loaded)
    loaded.og_scratch_bytes.restype = ctypes.c_int64
    return _Runtime(loaded.og_step, loaded.og_scratch_bytes, ctypes.c_int64.in_dll(loaded, "og_part").value)


@cache
def _loops(variant: Variant) -> int:
    """The address of a variant's Loops. Dense arrays are strided ones without axes, so one library has both."""
    if variant.addressing == "dense":
        return _loops(variant_of(variant.rule, variant.real, variant.operands, variant.conditioned, "strided"))
    source = f'{assemble(variant, "host/loops.cuh")}extern "C" const og::Loops og_loops = og::loops<V>();\n'
    return ctypes.addressof(ctypes.c_char.in_dll(library(source), "og_loops"))


class NativeProgram:
    """A plan as the Program of kernels/host/passes.cuh. A step only reads it, so threads may share a function's."""

    def __init__(self, plan: Plan, bookkeeping: Bookkeeping, targets: Descriptors) -> None:
        self._step, self._scratch_bytes, part = _runtime()
        self._plan, self._combine = plan, bookkeeping.combine
        self._sparse, self._targets = tables.sparse_params(plan), packed(targets.addresses)
        batches = {each: tables.batch(each, slots, self._sparse, part, part) for each, slots in plan.batches.items()}
        words = [SUM_GRADIENTS in plan.passes, len(batches)]
        self._passes = bytes(_CODES.get(each, 0) for each in plan.passes)  # 0 ends a call.
        for variant, batch in batches.items():
            words += _loops(variant), address_of(batch.slots), address_of(batch.axes), len(batch.slots)
        self._program = tables.header(plan.params, bookkeeping) + packed(words)
        self._small = sum(int(np.sum(batch.parts)) for batch in batches.values()) <= 1
        self._pointed_to = batches, bookkeeping, targets.owners

    def run(self, grads: Descriptors, groups: Sequence[StepValues]) -> None:
        rows, selections = b"".join(map(tables.group_row, groups)), tables.selection_rows(grads, self._sparse)
        exact = any(group.settings.needs_subnormals for group in groups)
        self._take(packed(grads.addresses) + self._targets, rows, selections, not exact)

    def call(self, arrays: Descriptors, values: StepValues) -> None:
        self._take(packed(arrays.addresses), tables.group_row(values), b"", not values.settings.needs_subnormals)

    def _take(self, addresses: bytes, groups: bytes, selections: bytes, flush: bool) -> None:
        threads = 1 if self._small else get_num_threads()
        arguments = self._program, addresses, groups, selections, threads, flush
        if self._combine:
            self._take_in_stages(self._combine, partial(self._step, *arguments))
        elif not self._step(*arguments, self._passes, None):
            raise MemoryError("there is no memory for a step's tasks")

    def _take_in_stages(self, combine: Combine, take: Callable[[bytes, object], int]) -> None:
        scratch, params = np.zeros(self._scratch_bytes(self._program) // 8), self._plan.params
        starts = {GRADIENTS: 0, TRIAL: math.prod(GRADIENTS.shape(params))}
        combined = [each.sums for each in self._plan.passes if each.action == "combine"]
        for passes, sums in zip(self._passes.split(b"\0"), [*combined, None], strict=True):
            take(passes, ctypes.c_void_p(address_of(scratch)))
            if sums:
                combine(sums, scratch[starts[sums] :][: math.prod(sums.shape(params))].reshape(sums.shape(params)))
