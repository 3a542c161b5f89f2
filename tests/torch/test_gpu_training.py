"""Training on CUDA tensors: busy streams, GradScaler, and whole steps in a CUDA graph."""

import pytest
import torch

import optim_gpu.torch as ours

from .support import assert_agree, give_gradients, parameters, run


def test_the_step_follows_torchs_stream(cuda):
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


def test_a_scaled_step_does_not_wait_and_its_state_is_torchs(cuda):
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


def test_a_model_on_the_gpu_and_the_host(cuda):
    plain = ours.SGD(parameters("cpu"), 0.1, clip_norm=1)
    opt = ours.SGD(parameters("cuda")[:1] + parameters("cpu")[1:], 0.1, clip_norm=1)
    run(opt, plain, steps=3)
    assert_agree(opt, plain, 3)


def test_a_capture_without_a_warm_up_is_refused(cuda):
    give_gradients(opt := ours.Adam(parameters("cuda"), capturable=True), 0)
    with pytest.raises(RuntimeError, match="CUDA graph"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        opt.step()


@pytest.mark.parametrize("name", ["Adam", "AdamW", "NAdam", "RMSprop"])
@pytest.mark.parametrize("scaled", [False, True])
def test_a_whole_training_step_replays_like_torchs(name, scaled, cuda):
    """The gradients are first allocated during the capture, and a scheduler writes the tensor `lr`."""

    def train(module, **options):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1)).cuda()
        opt = getattr(module, name)(model.parameters(), torch.tensor(0.01, device="cuda"), capturable=True, **options)
        schedule, batch = torch.optim.lr_scheduler.ExponentialLR(opt, 0.5), torch.randn(4, 8, device="cuda")
        scaler = torch.amp.GradScaler(enabled=bool(options))

        def step():
            opt.zero_grad(set_to_none=True)
            scaler.scale(model(batch).square().mean()).backward()
            scaler.step(opt)
            scaler.update()

        (stream := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(3):
                step()
        torch.cuda.current_stream().wait_stream(stream)
        opt.zero_grad(set_to_none=True)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        for _ in range(4):
            batch.normal_()
            graph.replay()
            schedule.step()
        assert all(entry["step"] == 7 for entry in opt.state.values())
        return list(model.parameters())

    torch.testing.assert_close(train(ours, **{"fused": True} if scaled else {}), train(torch.optim), atol=1e-5, rtol=0)


def test_a_held_state_dict_follows_the_steps_and_no_memory_is_cupys(cuda, cupy):
    before = cupy.get_default_memory_pool().used_bytes()
    run(opt := ours.Adam(parameters("cuda"), clip_norm=1), steps=2)
    saved = opt.state_dict()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        run(opt, steps=3)
    stream.synchronize()
    assert saved["state"][0]["step"] == 5
    assert cupy.get_default_memory_pool().used_bytes() <= before
