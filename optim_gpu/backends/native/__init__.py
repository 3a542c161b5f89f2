"""The native backend: runs plans on a CPU with the CUDA source's own arithmetic, compiled as host C++."""

from __future__ import annotations

import ctypes
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np

from ...arrays import scan
from ...arrays.descriptors import Addresses, Array, Descriptors, address_of, packed
from ...arrays.layouts import HOST
from ...errors import BuildError
from ...plan import Plan, Variant
from ...plan.passes import COMBINED_SUMS, GRADIENTS, OWN
from ...plan.settings import StepValues, Values, numbers_of, row
from ...rule import Options
from ...threads import get_num_threads
from .. import tables
from ..assembly import assemble, has_contract, inlined
from ..base import Bookkeeping, Call, Pause, Program, check_users_rule, unset_field_error
from ..numpy import NumpyBackend
from .compiler import library

_warned = False
#: Pass in kernels/host/passes.cuh.
_COMPILED = "sum_gradients finish_gradients prepare advance_factored sum_own finish_own apply follow apply_and_tally"
_CODES = {each: code for code, each in enumerate(_COMPILED.split(), 1)}


class NativeBackend(NumpyBackend):
    """Steps through compiled C++. Unless `required`, it becomes the NumPy backend when something cannot be built."""

    name = "native"

    def __init__(self, required: bool) -> None:
        super().__init__(HOST)
        self._required = required
        self.by_address = bool(self._attempt(runtime))

    def program(self, plan: Plan, targets: Descriptors, bookkeeping: Bookkeeping) -> Program:
        program = self._attempt(lambda: NativeProgram(plan, bookkeeping, targets), plan)
        return program or super().program(plan, targets, bookkeeping)

    def stateless(self, plan: Plan) -> Call:
        if plan.only_counts:
            return super().stateless(plan)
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
                advice = "backend='numpy' says so without this warning"
                message = f"Steps run on NumPy, which is slower ({advice}), as {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
            self.name = NumpyBackend.name
            return None


@cache
def runtime() -> tuple[Callable[..., None], Callable[[bytes], int], int]:
    """Load the library with the passes and threads, and install its scans. Raises BuildError.

    Returns the functions that run passes and that size their scratch memory, and the elements in a thread's part.
    """
    loaded = library(f"#define OG_OBJECT_SIZE {object.__basicsize__}\n{inlined('host/passes.cuh', 'host/scan.cuh')}")
    scan.install(scan.Scans(*(builtin(loaded, name) for name in scan.Scans._fields)))
    part = ctypes.c_int64.in_dll(loaded, "og_part").value
    return builtin(loaded, "step"), builtin(loaded, "scratch_bytes"), part


def _library(variant: Variant) -> ctypes.CDLL:
    """Build a variant's loops. Dense arrays are strided ones without axes, so one library has both."""
    if variant.addressing == "dense":
        return _library(variant.but("strided"))
    source = f'{assemble(variant, "host/loops.cuh")}extern "C" const og::Loops og_loops = og::loops<V>();\n'
    if has_contract(variant):
        source += 'extern "C" bool og_sets_its_fields(const V::Options* options) { return og_check(*options); }\n'
    return library(source)


@cache
def _loops(variant: Variant) -> int:
    """Return the address of a variant's Loops."""
    return ctypes.addressof(ctypes.c_char.in_dll(_library(variant), "og_loops"))


def _check_fields(variant: Variant, options: Options) -> None:
    sets_its_fields = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_char_p)(("og_sets_its_fields", _library(variant)))
    if not sets_its_fields(numbers_of(variant.rule, options)):
        raise unset_field_error(variant.rule)


class NativeProgram(Program):
    """A plan as the Program of kernels/host/passes.cuh. A step only reads it, so threads may share a function's."""

    def __init__(self, plan: Plan, bookkeeping: Bookkeeping, targets: Descriptors) -> None:
        self._step, self._scratch_bytes, part = runtime()
        self._plan, self._bookkeeping = plan, bookkeeping  # The header points into the second.
        self._sparse, patches, sums = plan.sparse, tables.Patches(plan, part, on_gpu=False), plan.sums
        batches = {variant: tables.batch(own, variant, part, part, patches) for variant, own in plan.prepared.items()}
        words = ["sum_gradients" in plan.passes, *((sums.number, sums.over == "all") if sums else (plan.tallied, 0))]
        words += patches.work_bytes, len(batches)
        self._passes = bytes(_CODES.get(each, 0) for each in plan.passes)  # 0 ends a call.
        self._pauses = [COMBINED_SUMS[each] for each in plan.passes if each not in _CODES]
        for variant, batch in batches.items():
            words += _loops(variant), address_of(batch.slots), address_of(batch.axes), len(batch.slots)
        places = 0, 0, 0, 0, 0, address_of(patches.table), 0  # `og_step` sets the others.
        self._program = tables.header(plan.params, bookkeeping, places) + packed(words)
        self._small = sum(int(batch.parts.sum()) for batch in batches.values()) <= 1
        self._pointed_to, self._unchecked = (batches, patches), not plan.rule.source.built_in
        self.rebind(targets)

    def rebind(self, targets: Descriptors) -> None:
        self._targets, self._addresses = targets, packed(targets.addresses)

    def run(self, grads: Descriptors, values: Values) -> None:
        if self._pauses or self._unchecked:
            return super().run(grads, values)
        self._run(grads, values, self._passes, None)

    def start(self, grads: Descriptors, values: Values) -> Iterator[Pause]:
        if self._unchecked:
            self._check_rule(values.groups)
        return self._run_with_pauses(grads, values)

    def _run(self, grads: Descriptors, values: Values, codes: bytes, scratch: bytearray | None) -> None:
        selections = tables.selection_rows(grads, self._sparse) if self._sparse else None
        addresses, threads = packed(grads.addresses) + self._addresses, 1 if self._small else get_num_threads()
        self._step(
            self._program, addresses, values.rows, values.by_key, selections, codes, scratch, threads, not values.exact
        )

    def call(self, arrays: Sequence[Array], addresses: Addresses, values: StepValues) -> None:
        settings, lr, scale, step = values
        if self._unchecked:
            self._check_rule([settings.options])
        threads, group = 1 if self._small else get_num_threads(), row(lr, scale, step, settings.numbers)
        places, flush = addresses if type(addresses) is bytes else packed(addresses), not settings.needs_subnormals
        self._step(self._program, places, group, None, None, self._passes, None, threads, flush)

    def _check_rule(self, groups: Sequence[Options]) -> None:
        check_users_rule(self._plan, groups, _check_fields)
        self._unchecked = False

    def _run_with_pauses(self, grads: Descriptors, values: Values) -> Iterator[Pause]:
        scratch, plan = bytearray(self._scratch_bytes(self._program)), self._plan
        starts = {GRADIENTS: 0, OWN: 8 * math.prod(plan.shape_of(GRADIENTS))}
        for codes, kind in zip(self._passes.split(b"\0"), [*self._pauses, None], strict=True):
            self._run(grads, values, codes, scratch)
            if kind:
                yield kind, np.ndarray(plan.shape_of(kind), np.float64, scratch, starts[kind])


_FASTCALL = 0x80


class _Definition(ctypes.Structure):
    """PyMethodDef."""

    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


def builtin(runtime: ctypes.CDLL, name: str) -> Callable[..., Any]:
    """Wrap one of the runtime's entry points as a Python function: see kernels/host/python.cuh."""
    code = ctypes.cast(getattr(runtime, f"og_{name}"), ctypes.c_void_p)
    definition = _Definition(name.encode(), code, _FASTCALL)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition))  # The function points to it, also while Python exits.
    make = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(("PyCFunction_NewEx", ctypes.pythonapi))
    function: Callable[..., Any] = make(ctypes.addressof(definition), None, None)
    return function
