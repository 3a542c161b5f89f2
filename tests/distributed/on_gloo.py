"""What test_launch.py runs on every rank. Each rank also trains the plain model on all ranks' data."""

import copy
import os
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import optim_gpu.torch as ours

from ..support import assert_close
from ..table import each_claim, with_options
from ..torch.support import flat

RANK, COUNT, FOLDER = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), os.environ["SHARED_FOLDER"]
#: With a large eps, the step shows the gradient's size.
OPTIONS = [
    ("AdamW", {"lr": 0.1, "eps": 0.1, "clip_norm": 0.1, "skip_nonfinite": True}),
    ("NAdam", {"lr": 0.1, "eps": 0.1, "clip_norm": 0.1, "clip_scope": "array", "ema_decay": 0.5}),
    ("LAMB", {"lr": 0.1, "eps": 0.1}),
]
each_rule = pytest.mark.parametrize(("name", "options"), OPTIONS)


@pytest.fixture(scope="module")
def mesh():
    meeting = f"file://{FOLDER}/meeting"
    dist.init_process_group("gloo", meeting, timeout=timedelta(seconds=90), world_size=COUNT, rank=RANK)
    # Four ranks are two replicas of two shards.
    yield (
        init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b")) if COUNT == 4 else init_device_mesh("cpu", (COUNT,))
    )
    dist.destroy_process_group()


def network():
    """The last layer has one row, so that some shards are empty."""
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(6, 5), torch.nn.Tanh(), torch.nn.Linear(5, 1)).double()


def train(model, opt, steps, ranks=(RANK,)):
    for step in steps:
        opt.zero_grad()
        for rank in ranks:
            x = torch.randn(4, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(10 * step + rank))
            ((model(x) - x[:, :1]).square().mean() / len(ranks)).backward()
        opt.step()


def whole(tensors):
    return flat(each.full_tensor() if isinstance(each, DTensor) else each for each in tensors)


def optimizer(model, name, options):
    return getattr(ours, name)([x for x in model.parameters() if x.ndim == 2 or "Muon" not in name], **options)


def assert_trained_like_one_process(model, name, options, steps):
    opt = optimizer(plain := network(), name, options)
    train(plain, opt, range(steps), range(COUNT))
    assert_close(whole(model.parameters()), whole(plain.parameters()), steps)
    return opt


@each_rule
@pytest.mark.parametrize("views", [False, True])
def test_ddp(name, options, views, mesh):
    model = DistributedDataParallel(network(), gradient_as_bucket_view=views)
    train(model, getattr(ours, name)(model.parameters(), **options), range(4))
    assert_trained_like_one_process(model, name, options, 4)


@each_rule
def test_zero_and_its_checkpoint(name, options, mesh):
    model, kind = DistributedDataParallel(network()), getattr(ours, name)
    train(model, opt := ZeroRedundancyOptimizer(model.parameters(), kind, **options), range(2))
    for rank in range(COUNT):
        opt.consolidate_state_dict(rank)
        if rank == RANK:
            saved = copy.deepcopy(opt.state_dict())
    assert len(copy.deepcopy(opt.optim).state) == len(opt.optim.state)
    kind = partial(kind, process_group=dist.group.WORLD)  # which is the default there
    (opt := ZeroRedundancyOptimizer(model.parameters(), kind, **options)).load_state_dict(saved)
    train(model, opt, range(2, 4))
    plain = assert_trained_like_one_process(model, name, options, 4)
    assert name == "LAMB" or float(opt.optim.grad_norm) == pytest.approx(float(plain.grad_norm), rel=1e-9)


AVERAGES = [("SGD", {"lr": 0.1, "ema_decay": 0.5}), ("ScheduleFreeAdamW", {"lr": 0.1, "eps": 0.1})]


def outputs_around_averages(model, opt, *arguments):
    """Passes without gradients, which leave FSDP's root gathered, before, inside and after each swap."""
    found, x = [], torch.ones(6, dtype=torch.float64)
    with torch.no_grad():
        found.append(model(x))
        with opt.averaged(*arguments):
            found.append(model(x))
        found.append(model(x))
        for change in (opt.eval, opt.train) if hasattr(opt, "eval") else ():
            change(*arguments)
            found.append(model(x))
    return whole(found)


def outputs_of_one_process(name, options):
    train(plain := network(), opt := getattr(ours, name)(plain.parameters(), **options), range(3), range(COUNT))
    return outputs_around_averages(plain, opt)


@pytest.mark.parametrize(("name", "options"), AVERAGES)
def test_fsdp_evaluates_the_average_and_goes_back(name, options, mesh):
    fully_shard((model := network())[0], mesh=mesh, reshard_after_forward=False)
    fully_shard(model, mesh=mesh)
    train(model, opt := getattr(ours, name)(model.parameters(), **options), range(3))
    for wrong, cause in ((None, r"opt\.averaged\(model\)"), (model[0], "the whole model")):
        with pytest.raises(ValueError, match=cause), opt.averaged(wrong):
            pass
    opt = ours.Combined(opt) if hasattr(opt, "eval") else opt
    assert_close(outputs_around_averages(model, opt, model), outputs_of_one_process(name, options), 3)


@pytest.mark.parametrize(("name", "options"), AVERAGES)
def test_zero_averages_the_parameters_of_all_ranks(name, options, mesh):
    model = DistributedDataParallel(network())
    train(model, opt := ZeroRedundancyOptimizer(model.parameters(), getattr(ours, name), **options), range(3))
    assert_close(outputs_around_averages(model, opt.optim), outputs_of_one_process(name, options), 3)
    if name == "ScheduleFreeAdamW":
        opt.optim.eval()
        with pytest.raises(RuntimeError, match="training mode"):
            opt.step()


def test_a_rank_without_parameters_or_gradients_joins_in(mesh):
    w = torch.zeros(2)
    opt = ours.SGD([{"params": [w] if RANK == 0 else []}], 1, clip_norm=1, process_group=dist.group.WORLD)
    for grad, norm in ((torch.tensor([3.0, 4.0]), 5), (None, 0)):
        w.grad = grad
        opt.step()
        assert opt.grad_norm == norm
    assert w.tolist() == pytest.approx([-0.6, -0.8] if RANK == 0 else [0, 0])


def test_a_skip_by_one_ranks_scaler_is_shared(mesh):
    w, scaler = torch.ones(2, requires_grad=True), torch.amp.GradScaler("cpu")
    opt = ours.AdamW([w], clip_norm=1, process_group=dist.group.WORLD)
    scaler.scale((w * (torch.nan if RANK == 0 else 1)).sum()).backward()
    scaler.step(opt)
    assert (bool(opt.skipped), w.tolist()) == (True, [1, 1])


def _both(model, opt, **options):
    saved = get_state_dict(model, opt, options=StateDictOptions(**options))
    return dict(zip(("model_state_dict", "optim_state_dict"), saved, strict=True))


def test_the_remainders_of_16_bit_shards_are_gathered_and_scattered(mesh):
    def stepped(model, opt=None):
        for param in model.parameters():
            param.grad = torch.ones_like(param)
        (opt := opt or ours.AdamW(model.parameters())).step()
        return model, opt

    sharded = stepped(fully_shard(network().bfloat16(), mesh=mesh))
    saved, found = _both(*sharded, full_state_dict=True), []
    for both in (
        stepped(*stepped(each)) for each in (network().bfloat16(), fully_shard(network().bfloat16(), mesh=mesh))
    ):
        set_state_dict(*both, **copy.deepcopy(saved), options=StateDictOptions(full_state_dict=True))
        found.append(both)
    for model, opt in (sharded, *found):
        stepped(model, opt)
    weights = [whole(map(opt.full_precision, model.parameters())).tolist() for model, opt in (sharded, *found)]
    assert weights[0] == weights[1] == weights[2]


@each_rule
def test_fsdp_and_its_checkpoint(name, options, mesh):
    def made():
        fully_shard(model := network(), mesh=mesh)
        return model, getattr(ours, name)(model.parameters(), **options)

    train(*(first := made()), range(2))
    dcp.save(_both(*first), checkpoint_id=(folder := f"{FOLDER}/{name}"))
    dcp.load(saved := _both(*(second := made())), checkpoint_id=folder)
    set_state_dict(*second, **saved)
    for model, opt in (first, second):
        train(model, opt, range(2, 4))
    assert (whole(first[0].parameters()) == whole(second[0].parameters())).all()
    plain = assert_trained_like_one_process(model, name, options, 4)
    assert name == "LAMB" or float(opt.grad_norm) == pytest.approx(float(plain.grad_norm), rel=1e-9)

    # The same checkpoint without shards.
    opt = getattr(ours, name)((model := network()).parameters(), **options)
    dcp.load(saved := _both(model, opt), checkpoint_id=folder)
    set_state_dict(model, opt, **saved)
    train(model, opt, range(2, 4), range(COUNT))
    assert_trained_like_one_process(model, name, options, 4)


@pytest.mark.parametrize("full", [False, True])
def test_shards_resume_from_a_load_in_place_or_into_whole_tensors(full, mesh):
    def made():
        fully_shard(model := network(), mesh=mesh)
        return model, ours.AdamW(model.parameters(), **OPTIONS[0][1])

    train(*(first := made()), range(3))
    dcp.save(_both(*first), checkpoint_id=(folder := f"{FOLDER}/full {full}"))
    dcp.load(saved := _both(*(second := made()), full_state_dict=full), checkpoint_id=folder)
    if full:
        set_state_dict(*second, **saved, options=StateDictOptions(full_state_dict=True))
    train(*second, [3])
    assert_trained_like_one_process(second[0], *OPTIONS[0], 4)


def test_one_shards_overflow_skips_the_step_on_all(mesh):
    w = distribute_tensor(torch.ones(8), mesh, [Shard(0)] * mesh.ndim)
    w.grad = torch.ones_like(w)
    w.grad.to_local()[0] = torch.inf if RANK == 0 else 1
    (opt := ours.LAMB([w], skip_nonfinite=True)).step()
    assert opt.skipped
    assert (w.to_local() == 1).all()


def test_replicas_count_once_and_partial_gradients_are_summed(mesh):
    kinds = [Shard(1), Replicate()]
    params = [*(distribute_tensor(torch.zeros(1, 4), mesh, [each] * mesh.ndim) for each in kinds), torch.zeros(1)]
    opt = ours.SGD(params, 1, clip_norm=1.5, zero_grad=True)
    params[0].grad, params[2].grad = torch.ones_like(params[0]), torch.ones(1)
    params[1].grad = DTensor.from_local(torch.full((1, 4), 1 / COUNT), mesh, [Partial()] * mesh.ndim)
    versions = [each._version for each in params]
    opt.step()
    assert opt.grad_norm == 3
    assert whole(params).tolist() == pytest.approx([-0.5] * 9)
    assert not whole(each.grad for each in params).any()
    assert all(each._version > version for each, version in zip(params, versions, strict=True))


@pytest.mark.parametrize("options", [{}, {"rounding": "stochastic", "state_dtype": "bfloat16"}])
def test_bfloat16_shards_have_the_bits_of_the_whole(options, mesh):
    torch.manual_seed(0)
    plain, grad = torch.randn(2, 7, 9, dtype=torch.bfloat16).unbind()
    placements = [*[Replicate()] * (mesh.ndim - 1), Shard(0)]
    w = distribute_tensor(plain.clone(), mesh, placements)
    w.grad, plain.grad, found = distribute_tensor(grad, mesh, placements), grad, []
    for param in (w, plain):
        opt = ours.AdamW([param], **options)
        opt.step(), opt.step()
        found.append(whole([opt.full_precision(param)]))
    assert (found[0] == found[1]).all()


def test_shards_of_a_later_axis_have_their_own_noise(mesh):
    w = distribute_tensor(torch.ones(8, 64, dtype=torch.bfloat16), mesh, [*[Replicate()] * (mesh.ndim - 1), Shard(1)])
    w.grad = torch.ones_like(w)
    ours.SGD([w], 2**-9, rounding="stochastic").step()
    assert len({tuple(half) for half in w.full_tensor().view(16, 32).tolist()}) == 16


def test_what_cannot_be_sharded_is_refused(mesh):
    w = distribute_tensor(torch.ones(64), mesh, [Shard(0)] * mesh.ndim)
    w.grad = torch.ones_like(w)
    with pytest.raises(ValueError, match="process_group: expected ranks that hold different parameters"):
        ours.Adam([w], process_group=dist.group.WORLD).step()
    with pytest.raises(ValueError, match="lr_mult: expected names"):
        ours.Adam([torch.ones(1)], lr_mult={0: 2}, process_group=dist.group.WORLD)


@each_claim("FSDP2")
def test_each_rule_equals_one_process_across_a_checkpoint_or_is_refused(rule, works, mesh):
    options = {
        "alpha" if name == "rho" and rule == "RMSprop" else name: x for name, x in with_options(rule).options.items()
    }

    def made():
        fully_shard(model := network(), mesh=mesh)
        return model, optimizer(model, rule, options)

    if not works:
        with pytest.raises(ValueError, match=f"{rule} needs (whole matrices|a maximum)"):
            train(*made(), [0])
        return
    train(*(first := made()), range(2))
    dcp.save(_both(*first), checkpoint_id=(folder := f"{FOLDER}/each {rule}"))
    dcp.load(saved := _both(*(second := made())), checkpoint_id=folder)
    set_state_dict(*second, **saved)
    train(*second, range(2, 4))
    assert_trained_like_one_process(second[0], rule, options, 4)


def test_a_combined_shares_its_norm_over_the_shards_and_resumes(mesh):
    def made(model):
        matrices, vectors = ([x for x in model.parameters() if x.ndim == ndim] for ndim in (2, 1))
        return model, ours.Combined(ours.LARS(matrices, 10), ours.AdamW(vectors, 0.1, eps=0.1), clip_norm=0.1)

    train(*(first := made(fully_shard(network(), mesh=mesh))), range(2))
    dcp.save(_both(*first), checkpoint_id=(folder := f"{FOLDER}/combined"))
    dcp.load(saved := _both(*(second := made(fully_shard(network(), mesh=mesh)))), checkpoint_id=folder)
    set_state_dict(*second, **saved)
    train(*second, range(2, 4))
    train(*(plain := made(network())), range(4), range(COUNT))
    assert_close(whole(second[0].parameters()), whole(plain[0].parameters()), 4)
    assert float(second[1].grad_norm) == pytest.approx(float(plain[1].grad_norm), rel=1e-9)


def test_prodigy_refuses_a_process_group(mesh):
    with pytest.raises(ValueError, match=r"Prodigy sums over all parameters.*process_group"):
        train(model := network(), ours.Prodigy(model.parameters(), process_group=dist.group.WORLD), [0])
    with pytest.raises(ValueError, match=r"Prodigy sums over all parameters.*ZeRO"):
        train(model, ZeroRedundancyOptimizer(model.parameters(), ours.Prodigy), [0])
