"""What only CUDA tensors can show. The other files' tests also run on them."""

import pytest
import torch

import optim_gpu.torch as ours

from .support import assert_agree, parameters, run

pytestmark = [pytest.mark.card, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA build of torch")]


def test_the_step_follows_torchs_stream(cupy):
    opt = ours.SGD([w := torch.zeros(1 << 20, device="cuda")], 1)
    w.grad = torch.zeros_like(w)
    opt.step()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        w.grad.fill_(1)
        opt.step()
        assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()
    assert (w == -1).all()


def test_a_scaled_step_does_not_wait_and_its_state_is_torchs(cupy):
    w, lr = torch.ones(1 << 22, device="cuda", requires_grad=True), torch.tensor(0.1, device="cuda")
    opt, scaler = ours.Adam([w], lr, clip_norm=1e9, fused=True), torch.amp.GradScaler()
    before = torch.cuda.memory_allocated()
    for step in range(3):
        opt.zero_grad()
        scaler.scale(w.sum()).backward()
        torch.cuda._sleep(1_000_000_000 * (step == 2))
        scaler.step(opt)
        scaler.update()
    assert not torch.cuda.current_stream().query()
    assert torch.allclose(w, torch.tensor(0.7, device="cuda"))
    assert torch.cuda.memory_allocated() - before >= 3 * w.nbytes


def test_a_model_on_the_gpu_and_the_host(cupy):
    plain = ours.SGD(parameters("cpu"), 0.1, clip_norm=1)
    opt = ours.SGD(parameters("cuda")[:1] + parameters("cpu")[1:], 0.1, clip_norm=1)
    run(opt, plain, steps=3)
    assert_agree(opt, plain, 3)


def test_a_capture_is_refused(cupy):
    run(opt := ours.SGD(parameters("cuda")), steps=2)
    with pytest.raises(RuntimeError, match="CUDA graph"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        opt.step()


def test_a_held_state_dict_follows_the_steps_and_no_memory_is_cupys(cupy):
    before = cupy.get_default_memory_pool().used_bytes()
    run(opt := ours.Adam(parameters("cuda"), clip_norm=1), steps=2)
    saved = opt.state_dict()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        run(opt, steps=3)
    stream.synchronize()
    assert saved["state"][0]["step"] == 5
    assert cupy.get_default_memory_pool().used_bytes() <= before
