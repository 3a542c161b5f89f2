"""What only CUDA tensors show: devices, streams, waits and graphs."""

import pytest
import torch
import torch.distributed as dist

import optim_gpu.torch as ours

from .support import flat

pytestmark = pytest.mark.usefixtures("cuda")


@pytest.fixture
def mesh():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.device_mesh.init_device_mesh("cuda", (1,))
    dist.destroy_process_group()


def test_fsdp_with_offloaded_weights_keeps_the_state_beside_them(mesh):
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    found = []
    for kind in (ours.AdamW, torch.optim.AdamW):
        torch.manual_seed(0)
        model = fully_shard(torch.nn.Linear(4, 3), mesh=mesh, offload_policy=CPUOffloadPolicy())
        opt = kind(model.parameters(), 0.1)
        for _ in range(3):
            model(torch.ones(2, 4, device="cuda")).square().sum().backward()
            opt.step()
            opt.zero_grad()
            opt.load_state_dict(opt.state_dict())
        tensors = [x.to_local() for param in model.parameters() for x in (param, opt.state[param]["exp_avg"])]
        assert all(each.is_cpu for each in tensors)
        found.append(flat(tensors))
    assert found[0] == pytest.approx(found[1], rel=1e-5)


def test_a_step_leaves_cupy_on_the_callers_stream(cupy):
    opt = ours.SGD([w := torch.ones(1, device="cuda")])
    w.grad, stream = torch.ones_like(w), cupy.cuda.Stream()
    try:
        stream.use()
        opt.step()
        assert cupy.cuda.get_current_stream() == stream
    finally:
        cupy.cuda.Stream.null.use()


@pytest.mark.parametrize("devices", [("cpu", "cuda"), ("cuda", "cpu")])
@pytest.mark.parametrize("options", [{}, {"clip_norm": 1, "clip_scope": "array"}])
@pytest.mark.parametrize("combined", [False, True])
def test_a_gradient_that_does_not_fit_stops_every_device(devices, options, combined):
    first, second = params = [torch.ones(2, device=device) for device in devices]
    opt = ours.Combined(*(ours.SGD([x], 1, **options) for x in params)) if combined else ours.SGD(params, 1, **options)
    first.grad, second.grad = torch.ones_like(first), second.detach()
    with pytest.raises(ValueError, match="gradient"):
        opt.step()
    assert flat(params).tolist() == [1] * 4
