"""The torch classes on CUDA tensors: devices, streams and memory."""

import numpy as np
import pytest
import torch

import optim_gpu.torch as ours

from ..support import assert_close
from .support import flat, give_gradients, parameters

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
    assert [opt.state[param]["exp_avg"].get_device() for param in params] == devices
    assert [int(opt.state[param]["step"]) for param in params] == [2, 3, 3]


def test_a_scaled_step_is_two_launches_on_torchs_stream(put, cupy, trace):
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        opt = ours.SGD([w := put(torch.zeros(3), 0)], 1)
        for found_inf in (0.0, 1.0, 0.0):
            w.grad = put(torch.full((3,), 8.0), 0)
            opt.grad_scale, opt.found_inf = torch.tensor(4.0), torch.tensor(found_inf)
            with trace() as counted:
                opt.step()
        assert w.tolist() == [-4] * 3
    assert [launch.stream for launch in counted.launches] == [stream.cuda_stream] * 2
    assert counted.allocated_bytes == counted.syncs == 0
    assert cupy.cuda.get_current_stream().ptr == 0


def test_all_memory_is_torchs_and_is_recorded_on_each_other_stream(put, cupy, monkeypatch):
    recorded, streams, record = [], [torch.cuda.Stream() for _ in range(2)], torch.Tensor.record_stream
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda x, stream: recorded.append(stream) or record(x, stream))
    opt, pool = ours.Adam([w := put(torch.ones(3), 0)], 0.1, clip_norm=9), cupy.cuda.MemoryPool()
    w.grad, counts = put(torch.ones(3), 0), []
    for stream in (*streams, *streams):
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream), cupy.cuda.using_allocator(pool.malloc):
            opt.step()
        torch.cuda.current_stream().wait_stream(stream)
        counts.append(len(recorded))
    assert pool.total_bytes() == 0
    assert 0 == counts[0] < counts[1] == counts[3]
    assert set(recorded) == {streams[1]}
    assert w.tolist() == pytest.approx([0.6] * 3)


def test_a_step_on_the_gpu_advances_the_count_and_a_copy_of_it(put):
    opt = ours.Adam([w := put(torch.ones(3), 0)])
    w.grad = put(torch.ones(3), 0)
    opt.step()
    saved = opt.state_dict()
    opt.state[w]["step"].add_(5)
    opt.step()
    assert saved["state"][0]["step"].item() == opt.state[w]["step"].item() == 7


def test_a_rocm_tensor_is_refused_by_name(put, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.2")
    opt = ours.SGD([w := put(torch.ones(3), 0)])
    w.grad = put(torch.ones(3), 0)
    with pytest.raises(ValueError, match=r"parameter 0: .*ROCm"):
        opt.step()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_a_rate_on_the_gpu_is_read_at_each_step_also_when_it_is_another_tensor(dtype, put):
    opt = ours.SGD([w := put(torch.zeros(3), 0)], put(torch.tensor(1.0, dtype=dtype), 0))
    w.grad = put(torch.ones(3), 0)
    opt.step()
    opt.param_groups[0]["lr"].fill_(2)
    opt.step()
    opt.param_groups[0]["lr"] = put(torch.tensor([4.0]), 0)
    opt.step()
    opt.param_groups[0].update(lr=put(torch.tensor(8.0), 1), maximize=True)
    opt.step()
    opt.param_groups[0]["lr"] = 16.0
    opt.step()
    assert w.tolist() == [17] * 3


def test_a_rebound_weight_and_an_absent_gradient_cost_one_upload(put, trace):
    opt = ours.SGD(params := [put(torch.zeros(3), 0) for _ in range(3)], 1)
    for param in params:
        param.grad = put(torch.ones(3), 0)
    opt.step()
    params[0].data, params[1].grad = put(torch.full((3,), 5.0), 0), None
    with trace() as counts:
        opt.step()
    assert (len(counts.launches), counts.uploads, counts.syncs, counts.allocated_bytes) == (2, 1, 0, 0)
    assert [param[0].item() for param in params] == [4, -1, -2]


def test_a_number_may_replace_a_rate_that_no_step_has_read(put):
    opt = ours.SGD([w := put(torch.zeros(3), 0)], put(torch.tensor(1.0), 0), momentum=0.5)
    opt.state[w]["momentum_buffer"] = put(torch.zeros(3), 0)
    opt.step()
    opt.param_groups[0]["lr"], w.grad = 2.0, put(torch.ones(3), 0)
    opt.step()
    assert w.tolist() == [-2] * 3
