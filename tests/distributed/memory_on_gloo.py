"""int8 state on shards, and steps in the backward pass, on real ranks. test_launch.py runs it on every rank."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import optim_gpu.torch as ours
from optim_gpu.torch.checkpoint import LoadPlanner

from . import on_gloo
from .on_gloo import COUNT, FOLDER, RANK, _both, network, set_state_dict, train, whole

mesh = on_gloo.mesh
#: With the second, some state stays wider also in one process, and some starts at a value.
RULES = [("AdamW", {}), ("RMSprop", {"centered": True, "momentum": 0.5, "initial_accumulator_value": 0.5})]
each_rule = pytest.mark.parametrize(("name", "options"), RULES)


def made(name, options, mesh=None, state_dtype="int8"):
    """Two weights' rows divide into blocks, unevenly among the ranks. Those of the third and of the biases do not."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(*each) for each in [(32, 7), (16, 1), (7, 5)]))
    if mesh:
        fully_shard(model, mesh=mesh)
    return model, getattr(ours, name)(model.parameters(), 0.1, state_dtype=state_dtype, **options)


def stepped(model, opt, steps):
    for step in steps:
        random = torch.Generator().manual_seed(step)
        for param in model.parameters():
            grad = torch.randn(param.shape, generator=random)
            is_sharded = isinstance(param, DTensor)
            param.grad = distribute_tensor(grad, param.device_mesh, param.placements) if is_sharded else grad
        opt.step()
    opt.zero_grad()
    return model, opt


def moments(model, opt, which=slice(None)):
    params = [*model.parameters()][which]
    return whole(opt.full_precision(x, name) for x in params for name in opt._rule.compactable if name in opt.state[x])


IN_BLOCKS, OTHERS = slice(0, 3, 2), slice(3, None)


@each_rule
def test_rows_in_blocks_have_the_bits_of_one_process_and_the_others_keep_float32(name, options, mesh):
    sharded, plain = (stepped(*made(name, options, each), range(3)) for each in (mesh, None))
    wide = stepped(*made(name, options, state_dtype=None), range(3))
    for expected, which in ((plain, IN_BLOCKS), (wide, OTHERS)):
        assert (moments(*sharded, which) == moments(*expected, which)).all()
        assert (whole([*sharded[0].parameters()][which]) == whole([*expected[0].parameters()][which])).all()
    for each in (sharded, plain, wide):
        each[1].reset()
    assert (moments(*sharded, IN_BLOCKS) == moments(*plain, IN_BLOCKS)).all()
    assert (moments(*sharded, OTHERS) == moments(*wide, OTHERS)).all()


@each_rule
def test_a_distributed_checkpoint_resumes_on_another_number_of_ranks(name, options, mesh):
    first = stepped(*made(name, options, init_device_mesh("cpu", (COUNT,))), range(2))
    dcp.save(_both(*first), checkpoint_id=(folder := f"{FOLDER}/int8 {name}"))
    stepped(*first, [2])
    for in_place, planner in ((False, None), (True, None), (True, LoadPlanner())):
        dcp.load(saved := _both(*(second := made(name, options, mesh))), checkpoint_id=folder, planner=planner)
        if not in_place:
            set_state_dict(*second, **saved)
        stepped(*second, [2])
        assert (whole(second[0].parameters()) == whole(first[0].parameters())).all()
    with pytest.raises(dcp.CheckpointException, match="Size mismatch"):
        dcp.load(
            _both(*made(name, options)), checkpoint_id=folder, planner=dcp.DefaultLoadPlanner(allow_partial_load=True)
        )


@each_rule
@pytest.mark.parametrize("broadcast", [False, True])
def test_a_full_state_dict_passes_to_the_shards_and_back(name, options, broadcast, mesh):
    plain = stepped(*made(name, options), range(2))
    saved = copy.deepcopy(_both(*plain, full_state_dict=True))["optim_state_dict"]
    how = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcast)
    set_optimizer_state_dict(*(sharded := made(name, options, mesh)), {} if broadcast and RANK else saved, options=how)
    assert (moments(*sharded) == moments(*plain)).all()

    saved = copy.deepcopy(_both(*stepped(*sharded, [2]), full_state_dict=True))
    for target in (None, mesh):
        set_state_dict(
            *(again := made(name, options, target)),
            **copy.deepcopy(saved),
            options=StateDictOptions(full_state_dict=True),
        )
        assert (moments(*again, IN_BLOCKS) == moments(*sharded, IN_BLOCKS)).all()
        assert moments(*again) == pytest.approx(moments(*sharded), rel=0.15, abs=1e-3)


def test_state_converts_between_int8_and_floats_on_the_shards(mesh):
    model, opt = stepped(*made("AdamW", {}, mesh), range(2))
    before = moments(model, opt)
    for state_dtype, dtype in ((None, torch.float32), ("int8", torch.int8)):
        opt.state_dtype = state_dtype
        opt.load_state_dict(copy.deepcopy(opt.state_dict()))
        assert opt.state[model[0].weight]["exp_avg"].dtype == dtype
        assert moments(model, opt) == pytest.approx(before, rel=0.05 * (dtype == torch.int8), abs=0)


def in_backward(model, opt, steps):
    """As `train`. It returns whether the last layer's gradient was gone when the first layer's came."""
    freed, layers = [], getattr(model, "module", model)
    last = layers[2].weight
    layers[0].weight.register_post_accumulate_grad_hook(lambda _: freed.append(last.grad is None))
    for step in steps:
        x = torch.randn(4, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(10 * step + RANK))
        with opt.step_in_backward(bucket_bytes=0):
            (model(x) - x[:, :1]).square().mean().backward()
    return {*freed}


@pytest.mark.parametrize("name", ["AdamW", "LAMB", "NorMuon"])
def test_fsdp_steps_each_layer_once_it_is_reduced(name, mesh):
    def sharded():
        for layer in (model := network())[::2]:
            fully_shard(layer, mesh=mesh)
        return fully_shard(model, mesh=mesh), on_gloo.optimizer(model, name, {"lr": 0.1})

    train(*(plain := sharded()), range(1))
    early = sharded()
    assert in_backward(*early, range(1)) == {True}
    for each in (plain, early):
        each[0].zero_grad()
    train(*plain, range(1, 3))
    in_backward(*early, range(1, 3))
    assert (whole(early[0].parameters()) == whole(plain[0].parameters())).all()


def test_ddp_steps_when_the_block_ends_and_zero_is_refused(mesh):
    model = DistributedDataParallel(network())
    assert in_backward(model, ours.AdamW(model.parameters(), 0.1, eps=0.1), range(3)) == {False}
    on_gloo.assert_trained_like_one_process(model, "AdamW", {"lr": 0.1, "eps": 0.1}, 3)
    zero = ZeroRedundancyOptimizer(model.parameters(), ours.AdamW)
    with pytest.raises(ValueError, match="ZeroRedundancyOptimizer"), zero.optim.step_in_backward():
        pass
