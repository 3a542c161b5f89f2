"""Which of a process group's backends carries the sums. Real ranks are in tests/distributed."""

import pytest
import torch

from optim_gpu.torch import shards


@pytest.mark.parametrize(
    ("backends", "moved"), [("cpu:gloo,cuda:nccl", True), ("cuda:nccl", True), ("cpu:gloo,cuda:gloo", False)]
)
def test_sums_go_through_nccl_wherever_a_group_has_it(backends, moved, monkeypatch):
    there, reduced = torch.ones(3), []
    monkeypatch.setattr(torch.distributed, "get_backend", lambda group: "undefined")  # as for the default group
    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda group: backends)
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda tensor, group: reduced.append(tensor))
    monkeypatch.setattr(torch.Tensor, "cuda", lambda _: there)
    shards.add_up(torch.ones(3), [object()])
    assert (reduced[0] is there) == moved
