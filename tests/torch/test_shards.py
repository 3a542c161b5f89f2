"""Which of a process group's backends carries the sums, and from where. Real ranks are in tests/distributed."""

from types import SimpleNamespace

import pytest
import torch

import optim_gpu.torch as ours
from optim_gpu.torch import shards


@pytest.fixture
def reduced(monkeypatch):
    """The devices of the tensors that are sent. A group's backends are NCCL, unless it names others."""
    devices = []
    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda group: getattr(group, "config", "cuda:nccl"))
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda tensor, group: devices.append(tensor.device))
    return devices


@pytest.mark.parametrize(
    ("config", "kind"), [("cpu:gloo,cuda:nccl", "cuda"), ("cuda:nccl", "cuda"), ("cpu:gloo,cuda:gloo", "cpu")]
)
def test_sums_go_through_nccl_wherever_a_group_has_it(config, kind, reduced, cuda):
    shards.add_up(torch.ones(3), [SimpleNamespace(config=config, bound_device_id=None)])
    assert reduced[0].type == kind


def test_nccl_sends_from_the_parameters_gpu_and_not_the_current_one(reduced, cuda):
    w, group = torch.ones(2, device=torch.cuda.device_count() - 1), torch.distributed.ProcessGroup(0, 1)
    opt = ours.SGD([w], clip_norm=1, process_group=group)
    opt.grad_scale, opt.found_inf = torch.ones(()), torch.zeros(())
    for grad in (torch.ones_like(w), None):
        w.grad = grad
        opt.step()
    assert reduced == [w.device] * 4
