"""Muon on the shards and replicas of real ranks, beside one process. test_launch.py runs it on every rank."""

from collections import Counter

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import optim_gpu.torch as ours
from optim_gpu.backends import transforming
from optim_gpu.rules import newton_schulz

from ..support import assert_close
from . import on_gloo
from .on_gloo import COUNT, FOLDER, RANK, _both, set_state_dict, whole

mesh = on_gloo.mesh

#: Shapes and their options. Most divide unevenly, and some leave a rank nothing.
GROUPS = [
    ([(7, 5), (5, 7), (7, 5), (1, 4), (2, 9), (0, 3), (5, 2, 3, 2)], {}),
    ([(9, 4), (9, 4), (12, 4)], {"split": 3}),
    ([(8, 5)], {"split": [6, 1, 1]}),
    ([(5, 4, 6), (2, 6, 4)], {"flatten": False, "split": 2}),
]
OPTIONS = {"lr": 0.1, "ns_steps": 3, "clip_norm": 1.0, "ema_decay": 0.5, "skip_nonfinite": True}


def stepped(name, place, steps=range(3), **options):
    """`place` turns a whole tensor into this rank's. In each step, another parameter has no gradient."""
    random = torch.Generator().manual_seed(0)

    def drawn(shape):
        return place(torch.randn(shape, dtype=torch.float64, generator=random))

    groups = [{"params": [drawn(shape) for shape in shapes], **own} for shapes, own in GROUPS]
    opt, params = getattr(ours, name)(groups, **OPTIONS | options), [x for each in groups for x in each["params"]]
    for step in steps:
        for at, param in enumerate(params):
            param.grad = None if at == step else drawn(param.shape)
        opt.step()
    return opt, params


def assert_like_one_process(name, place, **options):
    (opt, params), (plain, expected) = stepped(name, place, **options), stepped(name, lambda x: x)
    assert_close(whole(params), whole(expected), 3)
    for key in plain.state[expected[0]]:
        assert_close(
            *(whole(x.state[p][key].double() for p in own) for x, own in ((opt, params), (plain, expected))), 3
        )


@pytest.fixture
def products(monkeypatch):
    """The operations of this rank's products."""
    counted, multiply = Counter(), newton_schulz.multiply

    def counting(left, right, *arguments):
        counted["operations"] += left.numel() * right.shape[2]
        return multiply(left, right, *arguments)

    monkeypatch.setattr(newton_schulz, "multiply", counting)
    return counted


@pytest.mark.parametrize("limit", [1, 1 << 20])
@pytest.mark.parametrize("name", ["Muon", "NorMuon"])
def test_shards_of_the_first_axis(name, limit, mesh, monkeypatch):
    monkeypatch.setattr(transforming, "CPU_MEMORY", limit)
    for first in [Shard(0), Replicate()][: mesh.ndim]:
        placements = [first, Shard(0)][: mesh.ndim]
        assert_like_one_process(name, lambda x, placements=placements: distribute_tensor(x, mesh, placements))


def test_shards_of_later_axes(mesh):
    assert_like_one_process("Muon", lambda x: distribute_tensor(x, mesh, [Shard(x.ndim - 1), Shard(0)][: mesh.ndim]))
    assert_like_one_process("Muon", lambda x: distribute_tensor(x, mesh, [Shard(1)] * mesh.ndim))

    def by_rows(x):
        return distribute_tensor(x, mesh, [Shard(int(x.ndim == 3)), Shard(0)][: mesh.ndim])

    assert_like_one_process("NorMuon", by_rows, backend="numpy")
    with pytest.raises(ValueError, match="NorMuon needs whole rows"):
        stepped("NorMuon", lambda x: distribute_tensor(x, mesh, [Shard(1)] * mesh.ndim))


@pytest.mark.parametrize("name", ["Muon", "NorMuon"])
def test_replicas_divide_the_matrices(name, mesh):
    assert_like_one_process(name, lambda x: x, ns_group=dist.group.WORLD)
    assert_like_one_process(name, lambda x: distribute_tensor(x, mesh, [Replicate()] * mesh.ndim))


@pytest.mark.parametrize("kind", ["shards", "ns_group", "experts"])
def test_each_matrix_is_orthogonalised_once_and_all_ranks_do_as_much(kind, mesh, products, monkeypatch):
    line, sent = init_device_mesh("cpu", (COUNT,)), []

    def one_step(place, **options):
        shapes = [(COUNT, 6, 4)] if kind == "experts" else [(6, 4)] * (COUNT + 1) + [(4, 6)] * (2 * COUNT - 1)
        opt = ours.Muon(params := [place(torch.ones(x)) for x in shapes], ns_dtype="float16", flatten=False, **options)
        for _ in range(2):
            for param in params:
                param.grad = torch.ones_like(param)
            products.clear(), sent.clear()
            opt.step()
        return products["operations"]

    for call in ("all_to_all_single", "all_reduce", "broadcast"):

        def noting(tensor, *arguments, call=call, original=getattr(dist, call), **named):  # noqa: B008
            sent.append((call, tensor.dtype))
            return original(tensor, *arguments, **named)

        monkeypatch.setattr(dist, call, noting)
    alone = one_step(lambda x: x)
    if kind == "ns_group":
        assert one_step(lambda x: x, ns_group=dist.group.WORLD) == alone / COUNT
        assert {*sent} == {("broadcast", torch.float16)}
    else:
        assert one_step(lambda x: distribute_tensor(x, line, [Shard(0)])) == alone / COUNT
        exchanges = [("all_reduce", torch.float64), *[("all_to_all_single", torch.float16)] * 4]
        assert sent == ([] if kind == "experts" else exchanges)


def test_one_shards_overflow_skips_the_step_on_all(mesh):
    opt, params = stepped("NorMuon", lambda x: distribute_tensor(x, mesh, [Shard(0)] * mesh.ndim))
    before = whole([*params, *(opt.state[x]["second_momentum_buffer"] for x in params)])
    params[0].grad.to_local()[0] = torch.inf if RANK == 0 else 1
    opt.step()
    assert opt.skipped
    assert (whole([*params, *(opt.state[x]["second_momentum_buffer"] for x in params)]) == before).all()


def test_a_checkpoint_resumes_on_fewer_ranks_and_beside_tensor_parallelism(mesh):
    def made(shard):
        torch.manual_seed(0)
        model = shard(torch.nn.Sequential(*(torch.nn.Linear(*x, bias=False) for x in [(5, 12), (12, 6)])).double())
        return model, ours.NorMuon(model.parameters(), 0.1, split=3)

    def train(model, opt, steps):
        for step in steps:
            opt.zero_grad()
            x = torch.randn(7, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(step))
            (model(x) - 1).square().mean().backward()
            opt.step()

    def in_two_ways(model):
        if mesh.ndim == 1:
            return model
        parallelize_module(model, mesh["b"], {"0": ColwiseParallel(output_layouts=Replicate())})
        parallelize_module(model, mesh["b"], {"1": ColwiseParallel(output_layouts=Replicate())})
        return fully_shard(model, mesh=mesh["a"])

    train(*(plain := made(lambda model: model)), range(4))
    train(*(first := made(lambda model: fully_shard(model, mesh=init_device_mesh("cpu", (COUNT,))))), range(2))
    dcp.save(_both(*first), checkpoint_id=(folder := f"{FOLDER}/normuon"))
    for shard in (in_two_ways, lambda model: fully_shard(model, mesh=mesh)):
        dcp.load(saved := _both(*(second := made(shard))), checkpoint_id=folder)
        set_state_dict(*second, **saved)
        train(*second, range(2, 4))
        assert_close(whole(second[0].parameters()), whole(plain[0].parameters()), 4)


def test_a_group_that_cannot_divide_the_matrices_is_refused(mesh):
    with pytest.raises(ValueError, match="ns_group: expected ranks that hold whole copies"):
        stepped("Muon", lambda x: distribute_tensor(x, mesh, [Shard(0)] * mesh.ndim), ns_group=dist.group.WORLD)
    with pytest.raises(ValueError, match="ns_group: expected ranks that step the same parameters"):
        ZeroRedundancyOptimizer([torch.ones(2, 2) for _ in range(COUNT)], ours.Muon, ns_group=dist.group.WORLD)
    with pytest.raises(TypeError, match="ns_group: expected a ProcessGroup"):
        ours.Muon([torch.ones(2, 2)], ns_group=mesh)


def test_ranks_with_unequal_numbers_of_experts_agree_on_who_takes_the_other_matrices(mesh):
    def stepped(place):
        random = torch.Generator().manual_seed(0)
        params = [place(torch.randn(x, dtype=torch.float64, generator=random)) for x in [(3, 8, 8), (4, 4)]]
        for param in params:
            param.grad = param.clone()
        ours.Muon(params, 0.1, flatten=False).step()
        return whole(params)

    placements = [Replicate(), Shard(0)][-mesh.ndim :]
    assert_close(stepped(lambda x: distribute_tensor(x, mesh, placements)), stepped(lambda x: x))
