"""The quick ways to read arrays' places and layouts, which the native runtime brings: kernels/host/scan.cuh.

A *mark* is bytes that are equal only for arrays with the same shape, strides, numeric dtype, device and writability.
Addresses come as bytes too, with an int64 for each array.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Scans(NamedTuple):
    #: Takes the type `numpy.ndarray`.
    know_arrays: Callable[[type], None]
    #: Takes torch's Tensor and Parameter, and their DLPack exchange API. Returns whether it can use that.
    know_tensors: Callable[[type, type, object], bool]
    #: For plain NumPy arrays and None: their addresses, and their marks joined. None for anything else.
    scan: Callable[[tuple[Any, ...]], tuple[bytes, bytes] | None]
    #: Each array's or tensor's mark, or None where it is of another kind.
    marks: Callable[[tuple[Any, ...]], list[bytes | None]]
    #: Takes arrays, marks and layouts. Returns the addresses and the layouts of the arrays that have their marks, with
    #: the others as absent, and the positions of those others that are not None.
    compare: Callable[[tuple[Any, ...], list[Any], list[Any]], tuple[bytes, list[Any], list[int]]]
    #: The tensors' addresses, or None if one is of another kind.
    addresses: Callable[[tuple[Any, ...]], bytes | None]
    #: Takes dicts and a key for each. Returns the id and the address of each one's tensor, or None if one has none.
    entries: Callable[[tuple[Any, ...], tuple[str, ...]], bytes | None]
    #: Takes a few of `overlap.reaches` as int64, and the addresses. Returns whether no two of those meet.
    apart: Callable[[bytes, bytes], bool]


compiled: Scans | None = None


def install(scans: Scans) -> None:
    """Should NumPy ever move its fields, the slow ways are still right."""
    global compiled
    scans.know_arrays(np.ndarray)
    probe = np.empty((2, 3), "<f8")[::-1]
    address, kind, *axes = np.frombuffer(b"".join(scans.scan((probe,)) or ()), np.int64).tolist()
    if (address, kind >> 32, axes) == (probe.ctypes.data, probe.dtype.num, [2, -24, 3, 8]):
        compiled = scans
