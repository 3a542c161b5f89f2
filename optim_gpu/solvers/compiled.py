"""Runs kernels/lbfgs/ on a CPU or a GPU, and chooses the backend."""

from __future__ import annotations

import ctypes
import warnings
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from ..arrays.descriptors import Array, address_of, is_array, packed
from ..arrays.layouts import HOST, device_name
from ..backends.assembly import C_TYPES, inlined
from ..backends.native.compiler import library
from ..errors import BuildError
from ..options import SHARED
from ..threads import get_num_threads
from .passes import Passes
from .space import Bounds, Space

#: These are kMostPairs, kTotals, kBlock and kTileBytes in kernels/lbfgs/.
MOST_PAIRS, _TOTALS, _BLOCK, _TILE_BYTES = 100, 12, 128, 8192
#: The most rows of partial sums: eight blocks for each multiprocessor of an H100. No result depends on the machine.
_MOST_ROWS = 1056
_WORDS = "record vectors low high limits tiles parts sums system addresses loss_at loss_bytes stride history tile_count"
_WORDS += " rows width arrays finishing"
#: Job in kernels/lbfgs/job.cuh.
_JOB = np.dtype([(x, np.int64) for x in _WORDS.split()] + [(x, float) for x in ("loss", "tol", "eps", "largest")])


def passes_for(name: object, space: Space, history: int, tol: float, bounds: Bounds) -> Passes:
    """Make the passes of the backend with this name, or else of the best one for the arrays."""
    if SHARED["backend"].check("backend", name) and (name == "cuda") != (space.device != HOST):
        expected = "'numpy' or 'native'" if space.device == HOST else "'cuda'"
        raise ValueError(f"backend: expected {expected} for arrays on {device_name(space.device)}, found {name!r}")
    kind = Passes if name == "numpy" else NativePasses if space.device == HOST else CudaPasses
    try:
        return kind(space, history, tol, bounds)
    except BuildError as error:
        if name:
            raise
        message = f"Steps run on NumPy, which is slower (backend='numpy' says so without this warning), as {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return Passes(space, history, tol, bounds)


def _source(driver: str, real: str) -> str:
    return f"using Real = {C_TYPES[real]};\n{inlined(f'lbfgs/{driver}.cuh')}"


class CompiledPasses(Passes):
    """The Job that both compiled backends read, and the scratch memory that it points to."""

    def __init__(self, space: Space, history: int, tol: float, bounds: Bounds) -> None:
        super().__init__(space, history, tol, bounds, _TILE_BYTES // space.real.itemsize)
        memory, size, narrowest = space.memory, 2 * history, space.narrowest
        is_bounded = np.isfinite(self.limits).any() or any(side is not None for side in self.sides)
        width = _TOTALS + 3 * size + (size * (size + 1) // 2 if is_bounded else 0)
        self._rows, self._width = min(max(len(self.tiles), 1), _MOST_ROWS), width
        lengths = {"parts": self._rows * width, "sums": width, "system": size * (size + 1)}
        self._tables = {name: memory.new((length,), "float64") for name, length in lengths.items()}
        for name, values in {"limits": self.limits, "tiles": self.tiles}.items():
            self._tables[name] = memory.new(values.shape, values.dtype.name)
            memory.upload(self._tables[name], values)
        self._tables |= {"record": self.record, "vectors": self.vectors, "low": self.sides[0], "high": self.sides[1]}
        fields = {name: address_of(array) for name, array in self._tables.items() if array is not None}
        fields |= {"stride": space.length, "history": history, "tile_count": len(self.tiles)}
        numbers = {"tol": tol, "eps": narrowest.eps, "largest": narrowest.max}
        self._job = np.zeros(1, _JOB)
        self._set(**fields, **numbers, rows=self._rows, width=width, arrays=len(space.keys))

    def _set(self, **fields: Any) -> None:
        for name, value in fields.items():
            self._job[name] = value


class NativePasses(CompiledPasses):
    name = "native"

    def __init__(self, space: Space, history: int, tol: float, bounds: Bounds) -> None:
        self._run = library(_source("host", space.real.name)).og_lbfgs
        super().__init__(space, history, tol, bounds)

    def step(self, arrays: Sequence[Array], loss: Any, bound: bool) -> None:
        addresses = np.array([*map(address_of, arrays)], np.int64)
        self._set(addresses=address_of(addresses), loss=loss or 0, finishing=loss is None)
        self._run(ctypes.c_void_p(address_of(self._job)), get_num_threads())


@cache
def _kernels(real: str, device: int) -> list[Any]:
    """Compile and load the kernels for the current device. CuPy writes source in the locale's encoding."""
    import cupy

    source = _source("gpu", real).encode("ascii", "replace").decode()
    module = cupy.RawModule(code=source, options=("--std=c++17", "--fmad=false"))
    return [module.get_function(f"og_lbfgs_{role}") for role in ("measure", "gather", "decide", "move")]


class CudaPasses(CompiledPasses):
    """Bound gradients have a table of addresses to themselves, so other steps never change what a graph reads."""

    name = "cuda"

    def __init__(self, space: Space, history: int, tol: float, bounds: Bounds) -> None:
        import cupy

        from ..backends.cuda.program import Tables

        super().__init__(space, history, tol, bounds)
        self._kernels, self._stream = _kernels(space.real.name, space.device), cupy.cuda.get_current_stream
        self._addresses = Tables(dict.fromkeys([False, True], 2 * len(space.keys)))
        self._uploaded: dict[bool, list[int]] = {}

    def bind(self, arrays: Sequence[Array], bound: bool = True) -> None:
        if (addresses := [*map(address_of, arrays)]) != self._uploaded.get(bound):
            self._addresses.write(bound, packed(addresses))
            self._addresses.upload(self._stream())
            self._uploaded[bound] = addresses

    def step(self, arrays: Sequence[Array], loss: Any, bound: bool) -> None:
        self.bind(arrays, bound)
        self._set(addresses=self._addresses.address(bound), finishing=loss is None)
        if is_array(loss):
            self._set(loss_at=address_of(loss), loss_bytes=loss.itemsize)
        else:
            self._set(loss=loss or 0, loss_bytes=0)
        launches = [
            *zip(
                self._kernels, (self._rows, -(-self._width // (_BLOCK // 32)), 1, max(len(self.tiles), 1)), strict=True
            )
        ]
        for kernel, blocks in launches[-1:] if loss is None else launches:
            kernel((blocks,), (_BLOCK,), (self._job,))
        self._addresses.used_on(self._stream(), (self._tables, arrays, loss))
