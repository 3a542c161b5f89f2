"""The dtypes that can be stepped, and those in which they are computed."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

DType: TypeAlias = np.dtype[Any]
#: A 1-d run of real numbers from one operand, as the NumPy formulas get it.
Chunk: TypeAlias = NDArray[Any]

REALS = ("float16", "bfloat16", "float32", "float64")
FLOATS = (*REALS, "complex64", "complex128")
#: The elements of a scaled format that share a scale: kPerScale in kernels/formats/plain.cuh.
PER_SCALE = 16


def named(name: str) -> DType:
    if name == "bfloat16":
        import ml_dtypes  # noqa: F401  # It teaches NumPy the name, and is slow to import.
    return np.dtype(name)


@lru_cache(maxsize=64)
def is_float(dtype: DType) -> bool:
    return dtype.name in FLOATS and dtype.isnative


@lru_cache(maxsize=64)
def real_type(dtype: DType) -> DType:
    """Return the dtype of a complex number's parts. A real dtype is returned as it is."""
    return np.dtype(dtype.char.lower()) if dtype.kind == "c" else dtype


def computed(dtype: DType) -> DType:
    """Return the dtype in which a parameter is stepped and its state is kept."""
    return np.dtype(np.float32) if dtype.itemsize == 2 else dtype
