"""Reads arrays through their libraries' C interfaces.

`Scans` read NumPy arrays and torch tensors more quickly than Python can. `to_cupy` views other libraries' GPU arrays.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np


class Scans(NamedTuple):
    """The functions of kernels/host/scan.cuh, which the native backend compiles and installs.

    A *mark* is bytes that are equal only for arrays with the same shape, strides, numeric dtype, device and
    writability. Addresses come as bytes too, with an int64 for each array.
    """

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
    #: Takes dicts, a key for each, and the word of a TensorImpl that has its storage offset. Returns bytes that change
    #: when one's tensor is replaced or moves, or None if one has no plain tensor.
    entries: Callable[[tuple[Any, ...], tuple[str, ...], int], bytes | None]
    #: Takes a few of `plan.checks.reaches` as int64, and the addresses. Returns whether no two of those meet.
    apart: Callable[[bytes, bytes], bool]


compiled: Scans | None = None


def install(scans: Scans) -> None:
    """Start using the compiled scans, if they read a test array correctly. NumPy might move its struct's fields."""
    global compiled
    scans.know_arrays(np.ndarray)
    probe = np.empty((2, 3), "<f8")[::-1]
    address, kind, *axes = np.frombuffer(b"".join(scans.scan((probe,)) or ()), np.int64).tolist()
    if (address, kind >> 32, axes) == (probe.ctypes.data, probe.dtype.num, [2, -24, 3, 8]):
        compiled = scans


_DLPACK_GPUS = (2, 13)  # kDLCUDA, kDLCUDAManaged
_DLPACK_ROCM = 10
#: The packages whose arrays are immutable, though their DLPack capsules do not say so.
_IMMUTABLE = ("jax", "jaxlib", "tensorflow")


class _VersionedTensor(ctypes.Structure):
    """The head of DLPack's DLManagedTensorVersioned. Bit 0 of the flags means read-only."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
    )


_open_capsule = ctypes.PYFUNCTYPE(ctypes.POINTER(_VersionedTensor), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def is_foreign(value: object) -> bool:
    return hasattr(value, "__dlpack_device__") or hasattr(value, "__cuda_array_interface__")


def to_cupy(given: Any) -> tuple[Any, bool]:
    """Return a CuPy view that is safe to use on the current stream, and whether it is read-only.

    CuPy's own importers drop the read-only flag, and wait on the host for a stream that the array interface names.
    """
    kind = type(given).__name__
    has_dlpack = hasattr(given, "__dlpack_device__")
    if has_dlpack and (place := given.__dlpack_device__()[0]) not in _DLPACK_GPUS:
        where = "on an AMD GPU (ROCm), which is not supported" if place == _DLPACK_ROCM else "not on a CUDA device"
        raise TypeError(f"expected a NumPy array or a CUDA array, found a {kind} that is {where}")
    try:
        import cupy
    except ImportError as error:
        raise TypeError(f"a {kind} on a GPU needs CuPy; `python -m optim_gpu` says how to get it") from error
    try:
        array, read_only = _from_dlpack(cupy, given) if has_dlpack else _from_interface(cupy, given)
    except (BufferError, RuntimeError) as error:
        raise ValueError(f"expected an array that shares its memory, but this {kind} says: {error}") from error
    packages = {each.__module__.partition(".")[0] for each in type(given).__mro__}
    return array, read_only or not packages.isdisjoint(_IMMUTABLE)


def _from_dlpack(cupy: Any, given: Any) -> tuple[Any, bool]:
    flags = []

    def export(**request: Any) -> Any:
        capsule = given.__dlpack__(**request)
        try:
            flags.append(_open_capsule(capsule, b"dltensor_versioned").contents.flags & 1)
        except ValueError:  # Producers older than DLPack 1.0 can state it only in the array interface.
            flags.append(_interface_says_read_only(given))
        return capsule

    with cupy.cuda.Device(given.__dlpack_device__()[1]):
        array = cupy.from_dlpack(SimpleNamespace(__dlpack__=export, __dlpack_device__=given.__dlpack_device__))
    return array, any(flags)


def _interface_says_read_only(given: Any) -> bool:
    """Read the flag. An array that withholds its type's interface, as JAX's bfloat16 does, counts as read-only."""
    if (interface := getattr(given, "__cuda_array_interface__", None)) is None:
        return hasattr(type(given), "__cuda_array_interface__")
    return bool(interface["data"][1])


def _from_interface(cupy: Any, given: Any) -> tuple[Any, bool]:
    interface = given.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise TypeError("expected a plain array, found a masked one")
    runtime = cupy.cuda.runtime
    address, read_only = interface["data"]
    device = runtime.pointerGetAttributes(address).device if address else runtime.getDevice()
    with cupy.cuda.Device(device):
        array = cupy.asarray(SimpleNamespace(__cuda_array_interface__={**interface, "stream": None}, owner=given))
        if array.size and array.data.ptr != address:
            raise ValueError(f"expected an array that CuPy can view, found one of type {interface['typestr']}")
        if (stream := interface.get("stream")) is not None:
            ready = cupy.cuda.Event(disable_timing=True)
            runtime.eventRecord(ready.ptr, stream)
            cupy.cuda.get_current_stream().wait_event(ready)
    return array, bool(read_only)
