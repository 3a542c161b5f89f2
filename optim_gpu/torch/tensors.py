"""Tensors as the engine's arrays, without copies. All that differs between CPU and CUDA tensors is here."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

from ..arrays import HOST, Array, Layout
from ..dtypes import FLOATS, DType, named
from ..geometry import reach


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
    if name_of(tensor.dtype) not in FLOATS:
        raise TypeError(f"{label}: expected {', '.join(FLOATS[:-1])} or {FLOATS[-1]}, found {tensor.dtype}")
    if not is_plain(tensor):
        raise TypeError(f"{label}: expected a strided tensor with memory of its own, not lazily conjugated or negated")


def is_plain(tensor: Tensor) -> bool:
    """Whether its values lie at its address."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_conj() or tensor.is_neg():
        return False
    return bool(not tensor.numel() or (tensor.data_ptr() and tensor.untyped_storage().nbytes()))


def layout_of(tensor: Tensor) -> Layout:
    dtype = numpy_dtype(tensor.dtype)
    return tuple(tensor.shape), tuple([dtype.itemsize * each for each in tensor.stride()]), dtype, device_number(tensor)


def empty(layout: Layout) -> Tensor:
    shape, strides, dtype, device = layout
    place = "cpu" if device == HOST else f"cuda:{device}"
    with torch.inference_mode(False):  # State outlives the mode of the step that made it.
        return torch.empty_strided(
            shape, [each // dtype.itemsize for each in strides], dtype=torch_dtype(dtype), device=place
        )


def view(tensor: Tensor) -> Array:
    """It does not keep the tensor alive, so that a model or its state can be moved away between steps.

    `Tensor.numpy` and DLPack would, and the first also forbids resizing the storage.
    """
    shape, strides, dtype, device = layout = layout_of(tensor)
    if device != HOST:
        import cupy

        memory = cupy.cuda.UnownedMemory(tensor.data_ptr(), reach(layout)[1], None, device)
        return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0), strides)
    if 0 in shape:
        return np.empty(shape, dtype)
    interface = {"version": 3, "shape": shape, "strides": strides, "typestr": f"V{dtype.itemsize}"}
    return np.asarray(SimpleNamespace(__array_interface__=interface | {"data": (tensor.data_ptr(), False)})).view(dtype)


def tensor_over(array: Array) -> Tensor:
    return torch.from_numpy(array) if isinstance(array, np.ndarray) else torch.from_dlpack(array)


@contextmanager
def on_stream(device: int) -> Iterator[None]:
    """Gives CuPy's work to torch's current stream."""
    if device == HOST:
        yield
        return
    try:
        import cupy
    except ImportError as error:
        raise ImportError("CUDA tensors need CuPy; `python -m optim_gpu` says how to get it") from error
    # torch's own streams have this method only in recent versions.
    stream = SimpleNamespace(__cuda_stream__=lambda: (0, torch.cuda.current_stream(device).cuda_stream))
    with cupy.cuda.Device(device), cupy.cuda.Stream.from_external(stream):
        yield
