"""The torch layer on the CUDA backend without CUDA in torch: CPU tensors stand over simulated devices' memory."""

import ctypes
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import optim_gpu.torch as ours
from optim_gpu.geometry import c_order, reach
from optim_gpu.torch import part, run, state, tensors

from ..support import assert_close
from .support import flat, give_gradients, parameters


class Memory:
    def __init__(self, cupy):
        self.cupy, self.blocks, self.stream = cupy, [], None

    def empty(self, layout):
        shape, strides, dtype, device = layout
        size = max(reach(layout)[1], 16)
        with self.cupy.cuda.Device(max(device, 0)):
            self.blocks.append(block := self.cupy.empty(size, np.uint8) if device >= 0 else np.empty(size, np.uint8))
        memory = self.over(block.data.ptr if device >= 0 else block.ctypes.data, size, tensors.torch_dtype(dtype))
        return memory.as_strided(shape, [each // dtype.itemsize for each in strides])

    def over(self, address, size, dtype):
        return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=dtype)

    def device_number(self, tensor):
        start = tensor.untyped_storage().data_ptr()
        return next((x.device.id for x in self.blocks if not isinstance(x, np.ndarray) and x.data.ptr == start), -1)

    def tensor_over(self, array):
        if isinstance(array, np.ndarray):
            return torch.from_numpy(array)
        return self.over(array.data.ptr, array.nbytes, torch.float64).view(array.shape)

    def put(self, tensor, device):
        return self.empty(c_order(tuple(tensor.shape), tensors.numpy_dtype(tensor.dtype), device)).copy_(
            tensor.detach()
        )


@pytest.fixture
def memory(cupy, trace, monkeypatch):
    memory = Memory(cupy)
    for module in (tensors, state, part, run):
        for name in {"empty", "device_number", "tensor_over"} & {*vars(module)}:
            monkeypatch.setattr(module, name, getattr(memory, name))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=memory.stream or 0))
    return memory


SHAPES = [(5, 32), (33,), (3, 7)]


@pytest.mark.parametrize(("name", "dtype"), [("AdamW", torch.bfloat16), ("LAMB", torch.float32)])
def test_a_model_over_two_gpus_and_the_host_shares_its_norm_and_its_skips(name, dtype, memory):
    devices, options = [1, -1, 0], {"lr": 0.1, "clip_norm": 1.0, "clip_value": 0.05, "skip_nonfinite": True}
    plain = getattr(ours, name)(twins := parameters("cpu", dtype, SHAPES), **options)
    opt = getattr(ours, name)(params := list(map(memory.put, twins, devices)), **options)
    for step in range(4):
        give_gradients(plain, step)
        twins[2].grad[0] *= np.inf if step == 1 else 1
        twins[0].grad = None if step == 2 else twins[0].grad
        for param, twin, device in zip(params, twins, devices, strict=True):
            param.grad = None if twin.grad is None else memory.put(twin.grad, device)
        opt.step(), plain.step()
        assert bool(opt.skipped) == (step == 1)
        assert float(opt.grad_norm) == pytest.approx(float(plain.grad_norm), rel=1e-12)
    assert_close(flat(map(opt.full_precision, params)), flat(map(plain.full_precision, twins)), 3)
    assert [memory.device_number(opt.state[param]["exp_avg"]) for param in params] == devices
    assert [int(opt.state[param]["step"]) for param in params] == [2, 3, 3]


def test_a_scaled_step_is_two_launches_on_torchs_stream_without_a_wait(memory, cupy, trace):
    stream = cupy.cuda.Stream(non_blocking=True)
    memory.stream = stream.ptr
    opt = ours.SGD([w := memory.put(torch.zeros(3), 0)], 1)
    for found_inf in (0.0, 1.0, 0.0):
        w.grad = memory.put(torch.full((3,), 8.0), 0)
        opt.grad_scale, opt.found_inf = torch.tensor(4.0), torch.tensor(found_inf)
        with trace() as counted:
            opt.step()
    assert [launch.stream for launch in counted.launches] == [stream.ptr] * 2
    assert (counted.syncs, counted.allocated_bytes) == (0, 0)
    assert w.tolist() == [-4] * 3
    assert cupy.cuda.get_current_stream().ptr == 0
