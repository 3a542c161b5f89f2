"""CUDA tensors without CUDA in torch: CPU tensors that mirror the memory of CuPy arrays."""

from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from optim_gpu.torch import changing, entries, global_state, state, tensors

#: These read no values, and so need no copies, which a capture would refuse.
LOOKS = {"__get__", "__set__", "stride", "numel", "element_size", "storage_offset", "untyped_storage", "record_stream"}
LOOKS |= {"resolve_conj", "resolve_neg"}
BLOCKS = {}  #: by a storage's address: its bytes on the host and on the GPU


def block_of(tensor):
    return BLOCKS.get(tensor.untyped_storage().data_ptr()) if isinstance(tensor, Tensor) else None


class Mirror(Tensor):
    """It gives the GPU's address. torch's operations on it begin with a download and end with an upload."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            blocks = [block for each in tree_leaves((args, kwargs)) if (block := block_of(each))]
            if blocks and func in (Tensor.data_ptr, Tensor.get_device, Tensor.is_cpu.__get__):
                here, there = blocks[0]
                offset = args[0].data_ptr() - here.ctypes.data
                return {Tensor.data_ptr: there.data.ptr + offset, Tensor.get_device: there.device.id}.get(func, False)
            blocks = [] if func.__name__ in LOOKS or func.__name__.startswith("is_") else blocks
            for here, there in blocks:
                with there.device:
                    there.get(out=here)
            result = args[0].clone() if func is Tensor.cpu else func(*args, **kwargs or {})
            for here, there in blocks:
                with there.device:
                    there.set(here)
            results = list(result) if func is Tensor.unbind else [result]
            for each in filter(block_of, results):
                each.__class__ = cls
            return results if func is Tensor.unbind else result


def mirror(tensor, there):
    here = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()
    BLOCKS[here.ctypes.data] = here, there(here)
    tensor.__class__ = Mirror
    return tensor


def install(cupy, monkeypatch):
    """Returns what copies a tensor to a GPU, or to the host for -1."""
    empty = tensors.empty

    def put(tensor, device):
        with cupy.cuda.Device(max(device, 0)), cupy.cuda.using_allocator(cupy.get_default_memory_pool().malloc):
            return tensor.detach().clone() if device < 0 else mirror(tensor.detach().clone(), cupy.asarray)

    def tensor_over(array):
        if isinstance(array, np.ndarray):
            return torch.from_numpy(array)
        return mirror(torch.tensor(array.get()), lambda _: array.reshape(-1).view(np.uint8))

    monkeypatch.setattr(state, "empty", lambda layout: put(empty((*layout[:3], -1)), layout[3]))
    for module in (changing, entries, global_state):
        monkeypatch.setattr(module, "empty", state.empty)
    monkeypatch.setattr(tensors, "tensor_over", tensor_over)
    monkeypatch.setattr(Mirror, "is_cuda", True)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=0))
    return put
