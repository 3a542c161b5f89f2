"""The CUDA backend: devices, streams, memory, and the single launch of a function on one array."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import zip_longest
from operator import itemgetter
from typing import Any

import cupy
import numpy as np

from ...arrays.descriptors import Addresses, Array, Descriptors
from ...arrays.dtypes import real_type
from ...arrays.layouts import Layout, is_aligned
from ...errors import CaptureError
from ...plan import Plan, Slot
from ...plan.settings import StepValues
from ...plan.settings import Values as Values
from ..base import Backend, Bookkeeping, Call, Program, in_every_part
from ..tables import ceil_div
from . import kernels
from .program import CudaProgram, Launches

_STATE_ALIGNMENT = 256
_OWN_ALLOCATION = 1 << 20  #: bytes
_PIECE = 1 << 18  #: elements
_LEAST_RADIX = 32  #: So few terms take less time than one more launch.
_WORD = np.dtype(np.complex128)


class CudaBackend(Backend):
    name = "cuda"
    _launches: Launches | None = None  #: of the last plan, which a step function loads again at each call

    def active(self, capturable: bool = False) -> AbstractContextManager[object]:
        if not capturable and self.capturing():
            raise CaptureError("only opt.step() with bound gradients can be captured in a CUDA graph")
        context: AbstractContextManager[object] = cupy.cuda.Device(self.device)
        return context

    def capturing(self) -> bool:
        stream = cupy.cuda.get_current_stream(self.device)
        return bool(stream.ptr and stream.is_capturing())

    def wait(self) -> None:
        cupy.cuda.Device(self.device).synchronize()

    def allocate(self, layouts: Sequence[Layout], value: float, beside: Iterable[int] = ()) -> list[Array]:
        # Small arrays share one allocation and one fill for each dtype. A large one can be freed by itself.
        ends: dict[tuple[np.dtype[Any], int], int] = {}
        places = []
        for number, ((shape, _, dtype, _), neighbour) in enumerate(zip_longest(layouts, beside)):
            size = math.prod(shape) * dtype.itemsize
            slab = dtype, (number if size >= _OWN_ALLOCATION else -1)
            # A run is one word of each operand, so all must reach a boundary at the same element.
            shift = (neighbour or 0) % 16 // dtype.itemsize * dtype.itemsize
            offset = ceil_div(ends.get(slab, 0), _STATE_ALIGNMENT) * _STATE_ALIGNMENT + shift
            places.append((slab, offset))
            ends[slab] = offset + size
        slabs = {
            slab: cupy.full(end // slab[0].itemsize, in_every_part(value, slab[0]), slab[0])
            for slab, end in ends.items()
        }
        return [
            cupy.ndarray(shape, dtype, slabs[slab].data + offset, strides)
            for (shape, strides, dtype, _), (slab, offset) in zip(layouts, places, strict=True)
        ]

    def scratch(self, size: int) -> Array:
        return cupy.empty(size, np.uint8)

    def aligned(self, array: Array) -> Array:
        if _is_aligned(array):
            return array
        copy = cupy.empty(array.shape, array.dtype)
        _octets(copy)[...] = _octets(array)
        return copy

    def copy(self, target: Array, source: Array) -> None:
        if _is_aligned(target):
            target[...] = self.aligned(source)
        else:
            _octets(target)[...] = _octets(self.aligned(source).astype(target.dtype))

    def download(self, array: Array) -> Array:
        values = np.empty(array.shape, array.dtype)
        for there, here in _pieces(array, values, "writeonly"):
            there.get(out=here)
        return values

    def upload(self, array: Array, values: Array) -> None:
        for there, here in _pieces(array, values, "readonly"):
            there.set(here)

    def coalesce(self, indices: Array, values: Array, dtype: np.dtype[Any]) -> tuple[Array, Array, tuple[int, int]]:
        """Sort the indices and sum repeated rows, as kernels/gpu/coalesce.cuh explains."""
        order, rows = cupy.argsort(indices, kind="stable"), len(indices)
        distinct, sums = cupy.empty(rows + 2, np.int64), cupy.empty(values.shape, dtype)
        given, summed = cupy.ascontiguousarray(values).ravel().view(np.uint8), sums.ravel().view(real_type(dtype))
        width, radix = summed.size // rows, max(math.ceil(rows ** (1 / 3)), _LEAST_RADIX)
        counts = {1: ceil_div(rows, radix), 2: ceil_div(rows, radix**2), 0: rows}
        arrays = order, indices.take(order), given, cupy.empty((counts[1] + counts[2]) * width), distinct, summed
        kernel = kernels.coalesce_kernel(real_type(values.dtype).name)
        for level, count in counts.items():
            if level == 0 or (count > 1 and width):
                kernel(*arrays, width, radix, level, size=count * max(ceil_div(width, 4), 1))
        least, greatest = distinct[rows:].get().tolist()
        return distinct[:rows], sums, (least, greatest)

    def program(self, plan: Plan, targets: Descriptors, bookkeeping: Bookkeeping) -> Program:
        launches = self._launches
        if launches is None or launches.plan is not plan:
            launches = self._launches = Launches(plan)
        return CudaProgram(launches, targets, bookkeeping)

    def get_ready_to_record(self) -> None:
        kernels.write_kernel().compile()

    def stateless(self, plan: Plan) -> Call:
        through_tables = super().stateless(plan)
        if plan.params == 1 and plan.batches and plan.passes == ("prepare", "apply"):
            (variant,) = plan.batches
            if variant.addressing == "dense" and variant.rule.prepares_on_host and not variant.operands.scalars:
                return self._direct(plan, through_tables)
        return through_tables

    def _direct(self, plan: Plan, otherwise: Call) -> Call:
        """Return a step of one dense array whose scalars the host computes: one launch and no upload."""
        ((variant, (slot,)),) = plan.batches.items()
        with self.active():
            kernel, place, scalars = kernels.direct_kernel(variant)
        size, block = int(Slot(*slot).size), kernels.BLOCK
        threads = ceil_div(size, kernels.CHUNK) * block
        present = itemgetter(*variant.present)
        device, current_device, current_stream = self.device, cupy.cuda.runtime.getDevice, cupy.cuda.get_current_stream

        def call(arrays: Sequence[Array], addresses: Addresses, values: StepValues) -> None:
            _, lr, scale, step = values
            if type(lr) is not float or type(scale) is not float or type(step) is not int:
                return otherwise(arrays, addresses, values)
            if current_device() != device or (current_stream(device).ptr and self.capturing()):
                with self.active():
                    return call(arrays, addresses, values)
            words = np.frombuffer(place.pack(size, *present(addresses)) + scalars(values), _WORD)
            kernel(*words.tolist(), size=threads, block_size=block)

        return call


def _pieces(array: Array, values: Array, mode: str) -> Iterator[tuple[Array, Array]]:
    """Yield runs of a gapless array's memory with the matching host values. NumPy reorders them in a small buffer."""
    flat, start = cupy.ndarray(array.size, array.dtype, array.data), 0
    ordered = values.transpose(sorted(range(array.ndim), key=array.strides.__getitem__, reverse=True))
    flags: Any = ["external_loop", "buffered", "grow_inner", "zerosize_ok"]
    modes: Any = [mode, "contig"]
    with np.nditer(ordered, flags, modes, order="C", buffersize=_PIECE) as pieces:
        for piece in pieces:
            yield flat[start : start + len(piece)], piece
            start += len(piece)


def _is_aligned(array: Array) -> bool:
    return is_aligned(array.data.ptr, array.strides, array.itemsize)


def _octets(array: Array) -> Array:
    """View an array's bytes along one more axis. CuPy makes no view with negative strides, so those are flipped."""
    flips = (*(slice(None, None, -1 if stride < 0 else 1) for stride in array.strides), ...)
    forwards = array[flips]
    return cupy.ndarray((*array.shape, array.itemsize), np.uint8, forwards.data, (*forwards.strides, 1))[flips]
