"""What only CUDA tensors show: devices, streams, waits and graphs."""

import copy
import gc

import pytest
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map

import optim_gpu.torch as ours

from .support import flat

pytestmark = pytest.mark.usefixtures("cuda")


@pytest.fixture
def mesh():
    torch.cuda.init()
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


def test_offloaded_weights_are_swapped_only_after_their_upload(mesh):
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    torch.nn.init.zeros_((model := torch.nn.Linear(1, 1, bias=False)).weight)
    fully_shard(model, mesh=mesh, offload_policy=CPUOffloadPolicy())
    opt, x = ours.SGD(model.parameters(), 1, ema_decay=0.5), torch.ones(1, device="cuda")
    for _ in range(2):
        model(x).backward()
        opt.step()
        opt.zero_grad()
    with torch.no_grad():
        outputs = [model(x)]
        with opt.averaged(model):
            outputs.append(model(x))
        outputs.append(model(x))
    assert flat(outputs).tolist() == [-2, -1.5, -2]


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


def stepped(kind, count=1, **options):
    params = [torch.zeros(1000, device="cuda") for _ in range(count)]
    for param in params:
        param.grad = torch.ones_like(param)
    (opt := kind(params, **options)).step()
    return opt, params[0]


def captured(opt):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        opt.step()
    return graph


@pytest.mark.parametrize("place", [None, "cpu", "cuda"])
def test_a_save_a_load_and_the_next_step_wait_a_few_times(place, trace):
    opt, w = stepped(ours.AdamW, 50)
    with trace() as saving:
        saved = opt.state_dict()
    if place:
        saved["state"] = tree_map(lambda tensor: tensor.to(place, copy=True), saved["state"])
    with trace() as loading:
        opt.load_state_dict(saved)
        opt.step()
    assert saving.syncs + loading.syncs <= 10  # five downloads, each of two blocking calls
    assert opt.state[w]["step"] == 2


def test_torchs_class_steps_without_a_wait_after_it_loads_our_state(trace):
    theirs, _ = stepped(torch.optim.AdamW, 3)
    opt, _ = stepped(ours.AdamW, 3)
    theirs.load_state_dict(opt.state_dict())
    opt.step()
    with trace() as counts:
        theirs.step()
    assert counts.syncs == 0


@pytest.mark.parametrize("then", ["step", "reset", "a load in place"])
def test_a_snapshot_on_the_cpu_keeps_its_count_and_a_held_dict_follows(then):
    opt, w = stepped(ours.AdamW)
    held = opt.state_dict()["state"][0]
    snapshot = {name: tensor.cpu() for name, tensor in held.items()}
    if then == "a load in place":
        for tensor in opt.state_dict()["state"][0].values():
            tensor.fill_(7)
    if then == "reset":
        opt.reset()
    opt.step(), opt.step()
    assert (snapshot["step"].is_cpu, snapshot["step"]) == (True, 1)
    assert held["step"] == opt.state[w]["step"] == {"step": 3, "reset": 2, "a load in place": 9}[then]


def test_a_state_dict_from_before_a_capture_follows_the_replays():
    opt, _ = stepped(ours.AdamW)
    saved = opt.state_dict()
    captured(opt).replay()
    assert saved["state"][0]["step"] == 2


def test_a_state_dict_from_after_a_reset_follows_the_replays():
    opt, _ = stepped(ours.AdamW)
    graph = captured(opt)
    opt.reset()
    saved = opt.state_dict()
    graph.replay()
    assert saved["state"][0]["step"] == 1


@pytest.mark.parametrize("eager_between", [False, True])
def test_a_replay_after_a_reset_is_a_first_step_and_reports_its_norm(eager_between):
    opt, w = stepped(ours.SGD, lr=1, momentum=0.9, dampening=0.5, skip_nonfinite=True)
    graph = captured(opt)
    opt.reset()
    opt.step() if eager_between else graph.replay()
    assert w[0] == -2
    w.grad.fill_(2)
    graph.replay()
    assert (w[0].item(), opt.grad_norm.item()) == pytest.approx((-3.9, 4000**0.5))


def test_replays_show_in_prodigys_groups():
    (opt, _), (twin, _) = (stepped(ours.Prodigy) for _ in range(2))
    graph = captured(opt)
    for _ in range(4):
        graph.replay(), twin.step()
    assert opt.param_groups[0]["d"] == twin.param_groups[0]["d"] > 1e-6


def test_logging_the_norm_and_the_estimate_does_not_wait(trace):
    opt, _ = stepped(ours.Prodigy, clip_norm=1)
    with trace() as counts:
        opt.step()
        assert opt.grad_norm.is_cuda and opt.skipped.is_cuda and opt.param_groups[0]["d"].is_cuda  # noqa: PT018
    assert counts.syncs == 0


def test_capturing_and_reloading_again_and_again_takes_no_more_memory():
    (opt, _), taken = stepped(ours.AdamW), []
    for _ in range(4):
        captured(opt).replay()
        opt.load_state_dict(copy.deepcopy(opt.state_dict()))
        opt.step()
        gc.collect()
        taken.append(torch.cuda.memory_allocated())
    assert taken[3] <= taken[1]
