"""The quick way to read NumPy arrays' places and layouts, which the native backend brings: kernels/host/scan.cuh."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np

#: Gives each array's address as an int64, then bytes that stand for all layouts. It gives no bytes
#: before `install`, nor for anything but plain NumPy arrays and None.
scan: Callable[[tuple[Any, ...]], bytes] = lambda arrays: b""  # noqa: E731


def install(runtime: ctypes.CDLL) -> None:
    global scan
    runtime.og_introduce(ctypes.py_object(None), ctypes.py_object(np.ndarray))
    candidate = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(("og_scan", runtime))
    # Should NumPy ever move its fields, the slow way is still right.
    probe = np.empty((2, 3), "<f8")[::-1]
    words = np.frombuffer(candidate((probe,)), np.int64).tolist()
    if words[:1] + words[2:] == [probe.ctypes.data, 2, -24, 3, 8] and words[1] >> 32 == probe.dtype.num:
        scan = candidate
