"""FSDP2 on one GPU, whose one rank still makes NCCL's calls. A simulated device has only gloo."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

import optim_gpu.torch as ours

OPTIONS, CLIP = {"lr": 0.01, "eps": 1e-3}, 0.1


@pytest.fixture(params=["gloo", pytest.param("nccl", marks=pytest.mark.card)])
def mesh(request, cuda):
    dist.init_process_group(request.param, store=dist.HashStore(), rank=0, world_size=1)
    yield dist.init_device_mesh(cuda, (1,))
    dist.destroy_process_group()


def network():
    return torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1)).cuda()


def train(model, opt, batches):
    for batch in batches:
        opt.zero_grad()
        model(batch).square().mean().backward()
        if not isinstance(opt, ours.AdamW):
            torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        opt.step()


@pytest.mark.parametrize("policy", [OffloadPolicy, CPUOffloadPolicy])
def test_a_sharded_run_resumes_from_a_distributed_checkpoint_and_ends_like_torchs(mesh, policy, tmp_path):
    def sharded(model):
        fully_shard(model, mesh=mesh, offload_policy=policy())
        return model, ours.AdamW(model.parameters(), clip_norm=CLIP, **OPTIONS)

    plain, batches = network(), torch.randn(6, 4, 8).cuda()
    train(*(first := sharded(copy.deepcopy(plain))), batches[:3])
    dcp.save(dict(zip(("model", "optimizer"), get_state_dict(*first), strict=True)), checkpoint_id=tmp_path)

    model, opt = sharded(network())
    weights, state = get_state_dict(model, opt)
    dcp.load({"model": weights, "optimizer": state}, checkpoint_id=tmp_path)
    set_state_dict(model, opt, model_state_dict=weights, optim_state_dict=state)
    train(model, opt, batches[3:])

    train(plain, torch.optim.AdamW(plain.parameters(), **OPTIONS), batches)
    found = [param.to_local().cpu() for param in model.parameters()]
    torch.testing.assert_close(found, [param.cpu() for param in plain.parameters()])
