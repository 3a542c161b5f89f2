"""`MuonAdamW` on several ranks, which test_muon_adamw.py starts. Each also trains the plain model, on the same data."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

import optim_gpu.torch as ours

from ..torch.test_muon_adamw import mixed_groups, network, train
from .on_gloo import FOLDER, RANK, _both, mesh  # noqa: F401

OPTIONS = {"lr": 0.1, "momentum": 0.9, "adamw": {"betas": (0.5, 0.9), "eps": 0.1}, "clip_norm": 0.1}
pytestmark = pytest.mark.usefixtures("mesh")


def listed(model):
    return [{"params": list(group["params"])} for group in mixed_groups(model)]


def zero(model, groups):
    return ZeroRedundancyOptimizer(groups, partial(ours.MuonAdamW, module=model), **OPTIONS)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected.state_dict(), rtol=1e-9, atol=1e-12)


def test_zero_builds_extends_and_schedules_it():
    found, expected = network().double(), network().double()
    plain = ours.MuonAdamW(listed(expected)[:1], module=expected, **OPTIONS)
    for model, opt in ((found, zero(found, listed(found)[:1])), (expected, plain)):
        train(model, opt)
        opt.add_param_group(listed(model)[1])
        train(model, opt, 3, ours.lr_scheduler.OneCycleLR(opt, [0.1, 0.2], total_steps=10))
    assert_close(found.state_dict(), expected)


@pytest.mark.parametrize("options", [{"split": 2}, {"split": (2, 4)}, {"flatten": False}])
def test_zero_shares_the_norm_where_a_rank_has_no_matrix(options):
    found, expected = network().double(), network().double()
    train(found, zero(found, [{"params": list(found[1:3].parameters()), **options}]))
    train(expected, ours.MuonAdamW([{"params": expected[1:3].parameters(), **options}], module=expected, **OPTIONS))
    assert_close(found.state_dict(), expected)


def test_fsdp2_equals_one_process_across_a_checkpoint():
    def made(shard):
        model = shard(network().double())
        return model, ours.MuonAdamW(model, **OPTIONS)

    train(*(expected := made(lambda model: model)), 4)
    train(*(first := made(fully_shard)))
    dcp.save(_both(*first), checkpoint_id=(folder := f"{FOLDER}/fsdp2"))
    for shard in (fully_shard, lambda model: model):
        dcp.load(saved := _both(*(second := made(shard))), checkpoint_id=folder)
        set_state_dict(*second, **saved)
        train(*second)
        assert_close(_both(*second, full_state_dict=True)["model_state_dict"], expected[0])


def test_ns_group_goes_to_muon_and_into_no_checkpoint():
    found, expected, world = network().double(), network().double(), torch.distributed.group.WORLD
    train(found, opt := ours.MuonAdamW(found, ns_group=world, **OPTIONS))
    train(expected, ours.MuonAdamW(expected, **OPTIONS))
    assert_close(found.state_dict(), expected)
    assert opt.ns_group is opt.optimizers[0].ns_group is world
    assert "ns_group" not in copy.deepcopy(opt).state_dict()["param_groups"][0]


def test_zero_resumes():
    model = network().double()
    train(model, opt := zero(model, listed(model)))
    opt.consolidate_state_dict(0)
    saved = [opt.state_dict() if RANK == 0 else None]
    torch.distributed.broadcast_object_list(saved)
    twin = zero(copied := copy.deepcopy(model), listed(copied))
    twin.load_state_dict(copy.deepcopy(saved[0]))
    train(model, opt), train(copied, twin)
    assert_close(copied.state_dict(), model)


def test_what_zero_would_keep_in_its_groups_is_refused():
    model = network()
    with pytest.raises(ValueError, match=r"functools\.partial"):
        ZeroRedundancyOptimizer(model.parameters(), ours.MuonAdamW, module=model)
    with pytest.raises(ValueError, match="eps: found it both in a group and in adamw"):
        zero(model, [{"params": list(model.parameters()), "eps": 0.5}])
