"""The collectives, on arrays of either device, and how ranks fail together instead of waiting for each other."""

from __future__ import annotations

import ctypes
import hashlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from ..arrays.descriptors import Array
from ..plan.passes import SumKind

try:
    from mpi4py import MPI
except ImportError as error:
    raise ImportError("optim_gpu.distributed needs mpi4py: pip install 'optim_gpu[mpi]'") from error
except RuntimeError as error:
    raise ImportError("mpi4py finds no MPI library. If the machine has none: pip install mpich") from error

_MOST = 1 << 30  #: bytes in one call, since counts are 32-bit before MPI 4


class Ranks:
    def __init__(self, comm: Any) -> None:
        self._comm = MPI.COMM_WORLD if comm is None else comm
        if not isinstance(self._comm, MPI.Intracomm) or self._comm == MPI.COMM_NULL:
            raise TypeError(f"comm: expected an mpi4py Intracomm or None, found {comm!r}")
        self.own, self.count = self._comm.Get_rank(), self._comm.Get_size()
        self.cuda_aware = False
        self._pinned = np.empty(0, np.uint8)
        self._all_know = False  #: of the error that is being raised

    @contextmanager
    def together(self) -> Iterator[None]:
        """If any rank raises inside, all do. Each collective inside must follow a call of `agree`."""
        self._all_know = False
        try:
            yield
        except Exception as error:
            if not self._all_know:
                self._meet((), error)
            raise
        self.agree()

    def agree(self, facts: Sequence[tuple[str, Any]] = ()) -> None:
        """Raise on every rank if one has failed, or if their facts differ. Each is a name and a plain value."""
        self._meet(facts, None)

    def _meet(self, facts: Sequence[tuple[str, Any]], failure: Exception | None) -> None:
        digest = int.from_bytes(hashlib.sha256(repr(facts).encode(errors="replace")).digest()[:7])
        flags = np.array([failure is not None, digest, -digest], np.int64)
        self._comm.Allreduce(MPI.IN_PLACE, flags, MPI.MAX)
        if not flags[0] and flags[1] == -flags[2]:
            return
        told = self._comm.allgather((failure and (_plain_kind(failure), str(failure)), facts))
        self._all_know = True
        if failure is None:
            for rank, (kind, text) in ((rank, each) for rank, (each, _) in enumerate(told) if each):
                raise kind(f"rank {rank}: {text}")
            raise ValueError(_difference([each for _, each in told]))

    def combine(self, kind: SumKind, sums: Array) -> None:
        """Add up a step's sums over the ranks, in place. Every rank has a piece of every array."""
        self.agree()
        with self._reachable(sums.reshape(-1), sums.reshape(-1)) as (buffer, _):
            self._comm.Allreduce(MPI.IN_PLACE, buffer)

    def add_up(self, number: float) -> float:
        self.agree()
        return float(self._comm.allreduce(number))

    def reduce_scatter(self, blocks: Array, own: Array) -> None:
        """`blocks` holds one for each rank, and `own` takes this rank's sum."""
        with self._reachable(blocks, own, apart=True) as buffers:
            self._comm.Reduce_scatter_block(*buffers)

    def all_gather(self, blocks: Array) -> None:
        """Each rank has filled its own block."""
        with self._reachable(blocks, blocks) as (buffer, _):
            self._comm.Allgather(MPI.IN_PLACE, buffer)

    @contextmanager
    def _reachable(self, sent: Array, received: Array, apart: bool = False) -> Iterator[tuple[Array, Array]]:
        """1-d arrays as MPI can take them."""
        if isinstance(sent, np.ndarray):
            yield sent, received
            return
        import cupy
        import cupyx

        stream = cupy.cuda.get_current_stream()
        if self.cuda_aware:
            stream.synchronize()  # MPI knows no streams.
            yield sent, received
            return
        if len(self._pinned) < (size := sent.nbytes + apart * received.nbytes):
            self._pinned = cupyx.empty_pinned(size, np.uint8)
        source, target = self._pinned[: sent.nbytes], self._pinned[size - received.nbytes : size]
        yield sent.get(out=source.view(sent.dtype)), target.view(received.dtype)
        received.set(target.view(received.dtype))
        stream.synchronize()

    def collect(self, own: Array, runs: Sequence[tuple[int, int]], whole: Array | None, root: int | None) -> None:
        """Join each rank's run of a 1-d host array, given by its ends, at `root` or else on every rank."""
        ends = np.array(runs, np.int64) * own.itemsize
        for start in range(0, ends.max(), _MOST):
            low, high = ends.clip(start, start + _MOST).T
            skipped = low[self.own] - ends[self.own, 0]
            sent = own.view(np.uint8)[max(skipped, 0) :][: high[self.own] - low[self.own]]
            target = None if whole is None else [whole.view(np.uint8)[start:], high - low, low - start, MPI.BYTE]
            if root is None:
                self._comm.Allgatherv(sent, target)
            else:
                self._comm.Gatherv(sent, target, root)


def is_cuda_aware() -> bool:
    """Whether MPI says at run time that it takes GPU memory. Open MPI before 5 only says how it was built."""
    library = MPI.Get_library_version()
    if "CRAY MPICH" in library:
        return os.environ.get("MPICH_GPU_SUPPORT_ENABLED") == "1"
    if re.match(r"Open MPI v[5-9]\.|MPICH ", library):
        with suppress(AttributeError, OSError):  # The function is optional.
            return bool(ctypes.CDLL(MPI.__file__).MPIX_Query_cuda_support())
    return False


def _plain_kind(error: Exception) -> Callable[[str], Exception]:
    """A class that takes a message, and that every rank can unpickle."""
    kinds = (TypeError, ValueError, FileNotFoundError, OSError, MemoryError)
    return next((kind for kind in kinds if isinstance(error, kind)), RuntimeError)


def _difference(facts: Sequence[Sequence[tuple[str, Any]]]) -> str:
    rank = next(rank for rank, each in enumerate(facts) if repr(each) != repr(facts[0]))
    for (name, value), (other_name, other) in zip(facts[0], facts[rank], strict=False):
        if name == other_name and repr(value) != repr(other):
            return f"{name}: expected the same on every rank, found {value!r} on rank 0 and {other!r} on rank {rank}"
    return f"expected the same calls, parameters and groups on every rank, but ranks 0 and {rank} differ"
