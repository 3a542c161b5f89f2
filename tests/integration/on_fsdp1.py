"""What test_checkpoints.py runs on every rank, with torch's first FullyShardedDataParallel."""

import copy

import pytest
import torch
from torch.distributed.fsdp import FullOptimStateDictConfig, FullyShardedDataParallel, ShardingStrategy, StateDictType
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

import optim_gpu.torch as ours

from ..distributed.on_gloo import (
    AVERAGES,
    RANK,
    assert_trained_like_one_process,
    mesh,  # noqa: F401
    network,
    outputs_around_averages,
    outputs_of_one_process,
    train,
)
from ..support import assert_close
from ..torch.support import bits

pytestmark = [pytest.mark.usefixtures("mesh"), pytest.mark.parametrize("use_orig_params", [False, True])]
CLIPPED = {"lr": 0.1, "eps": 0.1, "clip_norm": 0.1}


def wrapped(use_orig_params, dtype=torch.float64, **more):
    model = network().to(dtype)
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=use_orig_params, **more)


@pytest.mark.parametrize("sharded", [True, False])
def test_the_norm_is_that_of_all_shards(use_orig_params, sharded):
    model = wrapped(use_orig_params, sharding_strategy=None if sharded else ShardingStrategy.NO_SHARD)
    opt = ours.AdamW(model.parameters(), process_group=model.process_group if sharded else None, **CLIPPED)
    train(model, opt, range(3))
    with FullyShardedDataParallel.summon_full_params(model):
        assert_trained_like_one_process(model, "AdamW", CLIPPED, 3)


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("AdamW", {"clip_norm": 1}, "process_group: expected the ranks"),
        ("SGD", {"skip_nonfinite": True}, "process_group: expected the ranks"),
        ("SGD", {"clip_norm": 1, "clip_scope": "array"}, "use FSDP2"),
        ("LAMB", {}, "use FSDP2"),
    ],
)
def test_a_norm_of_one_shard_is_refused(use_orig_params, name, options, cause):
    model = wrapped(use_orig_params)
    with pytest.raises(ValueError, match=cause):
        train(model, getattr(ours, name)(model.parameters(), **options), range(1))


@pytest.mark.parametrize(("name", "options"), AVERAGES)
def test_the_average_is_evaluated_and_the_weights_come_back(use_orig_params, name, options):
    model = wrapped(use_orig_params)
    train(model, opt := getattr(ours, name)(model.parameters(), **options), range(3))
    assert_close(outputs_around_averages(model, opt, model), outputs_of_one_process(name, options), 3)


def test_one_ranks_overflow_skips_the_step_on_all(use_orig_params):
    model, scaler = wrapped(use_orig_params, torch.float32), ShardedGradScaler("cpu")
    opt = ours.SGD(model.parameters(), 0.1)
    before = bits(opt)
    scaler.scale(model(torch.ones(6)).sum()).backward()
    for param in model.parameters():
        if RANK == 0 and param.grad is not None:
            param.grad.fill_(torch.inf)
    scaler.step(opt), scaler.update()
    assert bits(opt) == before


@pytest.mark.parametrize("options", [{}, {"state_dtype": "int8"}, {"state_dtype": "bfloat16", "ema_decay": 0.5}])
def test_16_bit_runs_are_gathered_and_resume(use_orig_params, options):
    def step(model, opt):
        opt.zero_grad()
        model(torch.full((6,), 1 + RANK, dtype=torch.bfloat16)).sum().backward()
        opt.step()

    models = [wrapped(use_orig_params, torch.bfloat16) for _ in range(2)]
    first, second = ((model, ours.NAdam(model.parameters(), **options)) for model in models)
    step(*first), step(*first)
    # On a CPU, the offloading of torch 2.13 gives every moment the memory of the last one, for any optimizer.
    kept = FullOptimStateDictConfig(offload_to_cpu=False)
    FullyShardedDataParallel.set_state_dict_type(models[0], StateDictType.FULL_STATE_DICT, optim_state_dict_config=kept)
    gathered = copy.deepcopy(FullyShardedDataParallel.optim_state_dict(*first))
    models[1].load_state_dict(models[0].state_dict())
    second[1].load_state_dict(FullyShardedDataParallel.optim_state_dict_to_load(*second, gathered))
    step(*first), step(*second)
    assert bits(first[1]) == bits(second[1])
