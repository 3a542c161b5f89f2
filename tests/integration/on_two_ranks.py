"""The recipes for several ranks give the weights of one process on all their data. test_recipes.py starts the ranks."""

import os

import pytest
import torch
import torch.distributed as dist

from optim_gpu.torch import AdamW, MuonAdamW

from ..test_manual import run_recipe

RANK = int(os.environ["RANK"])


@pytest.fixture(scope="module", autouse=True)
def _ranks():
    dist.init_process_group("gloo", f"file://{os.environ['SHARED_FOLDER']}/meeting", rank=RANK, world_size=2)
    yield
    dist.destroy_process_group()


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Linear(6, 6), torch.nn.Linear(6, 4)).double()


def batches(ranks):
    torch.manual_seed(1)
    return [(x[ranks], 9 * y[ranks]) for x, y in torch.randn(3, 2, 2, 8, 4, dtype=torch.float64)]


def trained_alone(model, opt):
    for x, y in batches([0, 1]):
        opt.zero_grad()
        (model(x) - y).square().mean().backward()
        opt.step()
    assert opt.grad_norm > 1
    return list(model.parameters())


def test_fsdp2():
    run_recipe("FSDP2", model=(model := network()), batches=batches(RANK))
    expected = trained_alone(alone := network(), AdamW(alone.parameters(), lr=1e-2, clip_norm=1.0))
    torch.testing.assert_close([param.full_tensor() for param in model.parameters()], expected)


def test_zero_with_muon():
    recipe = run_recipe("ZeRO with Muon", model=(model := network()), batches=batches(RANK))
    expected = trained_alone(alone := network(), MuonAdamW(alone, lr=1e-2, clip_norm=1.0))
    torch.testing.assert_close(list(model.parameters()), expected)
    assert sum("momentum_buffer" in entry for entry in recipe["opt"].optim.state.values()) == 1
