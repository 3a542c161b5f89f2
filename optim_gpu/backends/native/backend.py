"""Runs plans on a CPU with the CUDA source's own arithmetic, compiled as host C++."""

from __future__ import annotations

import ctypes
import math
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ...arrays import scan
from ...arrays.descriptors import HOST, Addresses, Array, Descriptors, address_of, packed
from ...errors import BuildError
from ...plan.passes import APPLY, FINISH_GRADIENTS, FINISH_TRIAL, PREPARE, SUM_GRADIENTS, SUM_TRIAL
from ...plan.planner import Plan, Variant, variant_of
from ...plan.settings import StepValues
from ...plan.values import Values, row
from ...rule import GRADIENTS, TRIAL
from ...threads import get_num_threads
from .. import tables
from ..assembly import assemble, inlined
from ..base import Bookkeeping, Call, Combine, Program
from ..numpy.backend import NumpyBackend
from .builtins import builtin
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
        self.by_address = bool(self._attempt(runtime))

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
    step: Callable[..., None]
    scratch_bytes: Callable[[bytes], int]
    part: int


@cache
def runtime() -> _Runtime:
    """It brings the compiled scans too. Raises BuildError."""
    loaded = library(f"#define OG_OBJECT_SIZE {object.__basicsize__}\n{inlined('host/passes.cuh', 'host/scan.cuh')}")
    scan.install(scan.Scans(*(builtin(loaded, name) for name in scan.Scans._fields)))
    part = ctypes.c_int64.in_dll(loaded, "og_part").value
    return _Runtime(builtin(loaded, "step"), builtin(loaded, "scratch_bytes"), part)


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
        self._step, self._scratch_bytes, part = runtime()
        self._plan, self._combine = plan, bookkeeping.combine
        self._sparse = tables.sparse_params(plan)
        batches = {variant: tables.batch(plan, variant, self._sparse, part, part) for variant in plan.batches}
        words = [SUM_GRADIENTS in plan.passes, len(batches)]
        self._passes = bytes(_CODES.get(each, 0) for each in plan.passes)  # 0 ends a call.
        for variant, batch in batches.items():
            words += _loops(variant), address_of(batch.slots), address_of(batch.axes), len(batch.slots)
        self._program = tables.header(plan.params, bookkeeping) + packed(words)
        self._small = sum(int(batch.parts.sum()) for batch in batches.values()) <= 1
        self._pointed_to = batches, bookkeeping
        self.rebind(targets)

    def rebind(self, targets: Descriptors) -> None:
        self._targets, self._owners = packed(targets.addresses), targets.owners

    def run(self, grads: Descriptors, values: Values) -> None:
        selections = tables.selection_rows(grads, self._sparse) if self._sparse else None
        read = self._program, packed(grads.addresses) + self._targets, values.rows, values.by_key, selections
        how = 1 if self._small else get_num_threads(), not values.exact
        if self._combine:
            self._run_in_stages(self._combine, lambda passes, scratch: self._step(*read, passes, scratch, *how))
        else:
            self._step(*read, self._passes, None, *how)

    def call(self, arrays: Sequence[Array], addresses: Addresses, values: StepValues) -> None:
        settings, lr, scale, step = values
        threads, group = 1 if self._small else get_num_threads(), row(lr, scale, step, settings.numbers)
        places, flush = addresses if type(addresses) is bytes else packed(addresses), not settings.needs_subnormals
        self._step(self._program, places, group, None, None, self._passes, None, threads, flush)

    def _run_in_stages(self, combine: Combine, take: Callable[[bytes, bytearray], None]) -> None:
        scratch, params = bytearray(self._scratch_bytes(self._program)), self._plan.params
        starts = {GRADIENTS: 0, TRIAL: math.prod(GRADIENTS.shape(params))}
        combined = [each.sums for each in self._plan.passes if each.action == "combine"]
        for passes, sums in zip(self._passes.split(b"\0"), [*combined, None], strict=True):
            take(passes, scratch)
            if sums:
                combine(sums, np.ndarray(sums.shape(params), np.float64, scratch, 8 * starts[sums]))
