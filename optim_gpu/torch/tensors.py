"""Tensors as the engine's arrays, without copies. All that differs between CPU and CUDA tensors is here."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, lru_cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..arrays.descriptors import Array, Descriptors
from ..arrays.dtypes import FLOATS, DType, named
from ..arrays.layouts import HOST, Layout, c_order, reach
from ..plan.checks import check_disjoint, reaches
from ..rule import REMAINDER, SCALES

_ON_HOST = nullcontext()
_ANY_BYTES = ctypes.c_char * 2**56


@cache
def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@cache
def numpy_dtype(dtype: torch.dtype) -> DType:
    return named(name_of(dtype))


def torch_dtype(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.name)


def device_number(tensor: Tensor) -> int:
    return HOST if tensor.is_cpu else int(tensor.get_device())


def check_steppable(tensor: Tensor, label: str) -> None:
    if not (tensor.is_cpu or tensor.is_cuda):
        raise ValueError(f"{label}: expected a CPU or CUDA tensor, found one on {tensor.device}")
    if tensor.is_cuda and torch.version.hip:  # ROCm builds of torch call their GPUs "cuda" too.
        raise ValueError(f"{label}: expected a CPU or CUDA tensor, found one on an AMD GPU; ROCm is not supported")
    if name_of(tensor.dtype) not in FLOATS:
        raise TypeError(f"{label}: expected {', '.join(FLOATS[:-1])} or {FLOATS[-1]}, found {tensor.dtype}")
    if not is_plain(tensor):
        check_readable(tensor, label)
        raise TypeError(f"{label}: expected a strided tensor with memory of its own, not lazily conjugated or negated")


def is_steppable(tensor: Tensor) -> bool:
    try:
        check_steppable(tensor, "")
    except (TypeError, ValueError):
        return False
    return True


def check_apart(named: Sequence[tuple[str, Tensor]]) -> None:
    """Raise if two of these tensors that can have gradients share memory."""
    trained = [(name, x) for name, x in named if (x.requires_grad or x.grad is not None) and is_steppable(x)]
    for device in {device_number(x) for _, x in trained}:
        names, there = zip(*((name, x) for name, x in trained if device_number(x) == device), strict=True)
        arrays = Descriptors(there, [layout_of(x) for x in there], [x.data_ptr() for x in there])
        check_disjoint(arrays, reaches(arrays.layouts), [True] * len(there), names.__getitem__)


def check_readable(tensor: Tensor, label: str) -> None:
    """Refuse a tensor without memory, which torch itself would read after it was freed."""
    if tensor.layout == torch.strided and not tensor.is_nested and not has_memory(tensor):
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            found = f"the subclass {type(tensor).__name__}, which keeps its values elsewhere"
        else:
            found = "one on the meta device" if tensor.is_meta else "one whose storage was freed, as by offloading"
        raise TypeError(f"{label}: expected a strided tensor with memory of its own, found {found}")


def is_plain(tensor: Tensor) -> bool:
    """Whether its values lie at its address."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_conj() or tensor.is_neg():
        return False
    return has_memory(tensor)


def has_memory(tensor: Tensor) -> bool:
    """Whether its storage holds all of it, which a resized one may not."""
    if not (span := tensor.numel()):
        return True
    if not tensor.is_contiguous():
        span = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    storage, needed = tensor.untyped_storage(), (tensor.storage_offset() + span) * tensor.element_size()
    return bool(storage.device.type != "meta" and tensor.data_ptr() and storage.nbytes() >= needed)


def layout_of(tensor: Tensor) -> Layout:
    dtype = numpy_dtype(tensor.dtype)
    strides = tuple([dtype.itemsize * each for each in tensor.stride()])
    return tuple.__new__(Layout, (tuple(tensor.shape), strides, dtype, device_number(tensor)))  # `Layout()` is slower.


def empty(layout: Layout) -> Tensor:
    shape, strides, dtype, device = layout
    place = "cpu" if device == HOST else f"cuda:{device}"
    with torch.inference_mode(False):  # State outlives the mode of the step that made it.
        return torch.empty_strided(
            shape, [each // dtype.itemsize for each in strides], dtype=torch_dtype(dtype), device=place
        )


def view(tensor: Tensor, keep: bool = False, layout: Layout | None = None) -> Array:
    """An array over a tensor's memory.

    By default it does not keep the tensor alive, so that a model or its state can be moved away between steps.
    `Tensor.numpy` and DLPack would, and the first also forbids resizing the storage.
    """
    layout = layout or layout_of(tensor)
    shape, strides, dtype, device = layout
    if device != HOST:
        cupy = _cupy()
        memory = cupy.cuda.UnownedMemory(tensor.data_ptr(), reach(layout)[1], tensor if keep else None, device)
        return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0), strides)
    if 0 in shape:
        return np.empty(shape, dtype)
    buffer: Any = _ANY_BYTES.from_address(tensor.data_ptr())
    buffer.owner = tensor if keep else None
    return np.ndarray(shape, dtype, buffer, 0, strides)


def state_view(name: str, tensor: Tensor) -> Array:
    """A view of some state, in which pairs of bytes are the 16-bit integers that they stand for."""
    return _unpaired(name, view(tensor))


def on_host(name: str, tensor: Tensor) -> Array:
    """The values of some state or weight as a NumPy array in C order, which may share the tensor's memory."""
    tensor = tensor.detach().cpu().resolve_neg().contiguous()
    return _unpaired(name, view(tensor, keep=True))


def _unpaired(name: str, array: Array) -> Array:
    paired = array.dtype == np.uint8 and name.endswith((REMAINDER, SCALES))
    return array.view(np.int16 if name == REMAINDER else np.uint16)[..., 0] if paired else array


def tensor_over(array: Array) -> Tensor:
    return torch.from_numpy(array) if isinstance(array, np.ndarray) else torch.from_dlpack(array)


def is_capturing(device: int) -> bool:
    """Whether torch's current stream there is being recorded into a graph."""
    if device == HOST or not (stream := torch.cuda.current_stream(device).cuda_stream):
        return False
    return bool(_cupy().cuda.runtime.streamIsCapturing(stream))


def on_stream(device: int) -> AbstractContextManager[Any]:
    """A context in which CuPy works on torch's current stream, which it yields, and takes its memory from torch."""
    return _ON_HOST if device == HOST else _on_stream(device)


@contextmanager
def _on_stream(device: int) -> Iterator[Any]:
    cuda, stream = _cupy().cuda, torch.cuda.current_stream(device)
    with cuda.Device(device), cuda.using_allocator(partial(_allocate, device)):
        callers = cuda.get_current_stream()  # Leaving a stream's `with` would forget one that `use()` has set.
        try:
            _cupy_stream(device, stream.cuda_stream).use()
            yield stream
        finally:
            callers.use()


def _allocate(device: int, size: int) -> Any:
    cuda, tensor = _cupy().cuda, empty(c_order((size,), named("uint8"), device))
    return cuda.MemoryPointer(cuda.UnownedMemory(tensor.data_ptr(), size, tensor, device), 0)


@lru_cache(maxsize=64)
def _cupy_stream(device: int, address: int) -> Any:
    """Wrap one of torch's streams for CuPy. They have `__cuda_stream__` themselves only in recent versions."""
    return _cupy().cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, address)))


@cache
def _cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise ImportError("CUDA tensors need CuPy; `python -m optim_gpu` says how to get it") from error
    return cupy
