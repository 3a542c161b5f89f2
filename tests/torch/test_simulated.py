"""The torch layer on the CUDA backend, without CUDA in torch: CPU tensors mirror the memory of CuPy arrays."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

import optim_gpu.torch as ours
from optim_gpu.torch import state, tensors

from ..support import assert_close
from .support import flat, give_gradients, parameters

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


@pytest.fixture
def put(cupy, trace, monkeypatch):
    """Copies a tensor to a GPU, or to the host for -1."""
    empty = tensors.empty

    def put(tensor, device):
        with cupy.cuda.Device(max(device, 0)), cupy.cuda.using_allocator(cupy.get_default_memory_pool().malloc):
            return tensor.detach().clone() if device < 0 else mirror(tensor.detach().clone(), cupy.asarray)

    def tensor_over(array):
        if isinstance(array, np.ndarray):
            return torch.from_numpy(array)
        return mirror(torch.tensor(array.get()), lambda _: array.reshape(-1).view(np.uint8))

    monkeypatch.setattr(state, "empty", lambda layout: put(empty((*layout[:3], -1)), layout[3]))
    monkeypatch.setattr(tensors, "tensor_over", tensor_over)
    monkeypatch.setattr(Mirror, "is_cuda", True)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=0))
    yield put
    BLOCKS.clear()


SHAPES = [(5, 32), (33,), (3, 7)]


@pytest.mark.parametrize(("name", "dtype"), [("AdamW", torch.bfloat16), ("LAMB", torch.float32)])
def test_a_model_over_two_gpus_and_the_host_shares_its_norm_and_its_skips(name, dtype, put):
    devices, options = [1, -1, 0], {"lr": 0.1, "clip_norm": 1.0, "clip_value": 0.05, "skip_nonfinite": True}
    plain = getattr(ours, name)(twins := parameters("cpu", dtype, SHAPES), **options)
    opt = getattr(ours, name)(params := list(map(put, twins, devices)), **options)
    for step in range(4):
        give_gradients(plain, step)
        twins[2].grad[0] *= np.inf if step == 1 else 1
        twins[0].grad = None if step == 2 else twins[0].grad
        for param, twin, device in zip(params, twins, devices, strict=True):
            param.grad = None if twin.grad is None else put(twin.grad, device)
        opt.step(), plain.step()
        assert bool(opt.skipped) == (step == 1)
        assert float(opt.grad_norm) == pytest.approx(float(plain.grad_norm), rel=1e-12)
    assert_close(flat(map(opt.full_precision, params)), flat(map(plain.full_precision, twins)), 3)
    assert [tensors.device_number(opt.state[param]["exp_avg"]) for param in params] == devices
    assert [int(opt.state[param]["step"]) for param in params] == [2, 3, 3]


def test_a_scaled_step_is_two_launches_on_torchs_stream(put, cupy, trace, monkeypatch):
    stream = cupy.cuda.Stream(non_blocking=True)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=stream.ptr))
    opt = ours.SGD([w := put(torch.zeros(3), 0)], 1)
    for found_inf in (0.0, 1.0, 0.0):
        w.grad = put(torch.full((3,), 8.0), 0)
        opt.grad_scale, opt.found_inf = torch.tensor(4.0), torch.tensor(found_inf)
        with trace() as counted:
            opt.step()
    assert [launch.stream for launch in counted.launches] == [stream.ptr] * 2
    assert counted.allocated_bytes == 0
    assert w.tolist() == [-4] * 3
    assert cupy.cuda.get_current_stream().ptr == 0


def test_all_memory_is_torchs_and_is_recorded_on_each_other_stream(put, cupy, monkeypatch):
    recorded, streams = [], [cupy.cuda.Stream(non_blocking=True) for _ in range(2)]
    monkeypatch.setattr(Mirror, "record_stream", lambda _, stream: recorded.append(stream.cuda_stream))
    opt, pool = ours.Adam([w := put(torch.ones(3), 0)], 0.1, clip_norm=9), cupy.cuda.MemoryPool()
    w.grad, counts = put(torch.ones(3), 0), []
    for stream in (*streams, *streams):
        monkeypatch.setattr(torch.cuda, "current_stream", lambda _, ptr=stream.ptr: SimpleNamespace(cuda_stream=ptr))
        with cupy.cuda.using_allocator(pool.malloc):
            opt.step()
        counts.append(len(recorded))
    assert pool.total_bytes() == 0
    assert 0 == counts[0] < counts[1] == counts[3]
    assert set(recorded) == {streams[1].ptr}
    assert w.tolist() == pytest.approx([0.6] * 3)


def test_a_step_on_the_gpu_advances_the_count_and_a_copy_of_it(put):
    opt = ours.Adam([w := put(torch.ones(3), 0)])
    w.grad = put(torch.ones(3), 0)
    opt.step()
    opt._records.count_copies[opt.state[w]["step"]] = put(torch.zeros(()), 0)  # A mirror cannot be cast.
    opt._records.has_new_copies, saved = True, opt.state_dict()
    opt.state[w]["step"].add_(5)
    opt.step()
    assert saved["state"][0]["step"].item() == opt.state[w]["step"].item() == 7


def test_a_rocm_tensor_is_refused_by_name(put, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.2")
    opt = ours.SGD([w := put(torch.ones(3), 0)])
    w.grad = put(torch.ones(3), 0)
    with pytest.raises(ValueError, match=r"parameter 0: .*ROCm"):
        opt.step()
