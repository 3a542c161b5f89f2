"""Chooses CuPy if it sees a GPU, else NumPy."""

from typing import Any

import numpy as np


def array_module() -> Any:
    try:
        import cupy
    except ImportError:
        return np
    try:
        return cupy if cupy.cuda.runtime.getDeviceCount() else np
    except cupy.cuda.runtime.CUDARuntimeError:
        return np


def on_host(array: Any) -> Any:
    return array if isinstance(array, np.ndarray) else array.get()
