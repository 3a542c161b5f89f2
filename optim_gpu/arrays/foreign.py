"""Views other libraries' GPU arrays as CuPy arrays, and finds out whether they are read-only.

CuPy's importers drop the read-only flag, and wait on the host for a stream that the CUDA array
interface names. Both are handled here.
"""

from __future__ import annotations

import ctypes
from types import SimpleNamespace
from typing import Any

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
    """Return a CuPy view that is safe to use on the current stream, and whether it is read-only."""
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
    """A type that has the interface but withholds it, as JAX does for bfloat16, gives no leave to write."""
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
