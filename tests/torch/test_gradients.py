"""Gradients that are absent, lazy, pending or sparse."""

import copy

import pytest
import torch

import optim_gpu.torch as ours

from .support import assert_agree, bits, give_gradients, pair, parameters, run, stateful, weights


@pytest.mark.parametrize("name", ["SGD", "Adam"])
def test_gradients_that_come_and_go_and_groups_that_are_added(name, device):
    both = pair(name, device, lr=0.1, **stateful(name))
    for opt in both:
        for step, present in enumerate([[], [1], [1], [0, 1], [0], [0], [2], [0, 1, 2, 3, 4], [4], [0, 1, 2, 3, 4]]):
            if step == 6:
                opt.add_param_group({"params": parameters(device, shapes=[(4,)]), "weight_decay": 0.5, "tag": object()})
            give_gradients(opt, step)
            for at, param in enumerate(weights(opt)):
                param.grad = param.grad if at in present else None
            opt.step()
    assert_agree(*both, 6)
    assert [int(both[0].state[param]["step"]) for param in weights(both[0])] == [5, 5, 3, 2, 3]


def test_parameters_without_gradients_may_be_anything_and_take_no_state(device):
    others = [torch.zeros(3, dtype=torch.uint8), torch.ones(2, device="meta"), torch.ones(2).to_sparse()]
    opt = ours.SGD([w := torch.ones(2, device=device), w[:1], *others], 0.5)
    w.grad = torch.ones_like(w)
    opt.step()
    assert w.tolist() == [0.5, 0.5]
    assert len(opt.state) == 1
    others[2].grad = others[2].clone()
    with pytest.raises(TypeError, match="parameter 4: expected a strided tensor"):
        opt.step()
    assert w.tolist() == [0.5, 0.5]


@pytest.mark.parametrize("lazily", [torch.conj, lambda x: x.conj().imag], ids=["conjugated", "negated"])
def test_lazy_gradients(lazily, device):
    values = torch.tensor([1 + 2j, 3 - 4j], device=device)
    opt = ours.SGD([w := torch.zeros_like(lazily(values))], 1, zero_grad=True)
    for grad in (torch.zeros_like(w), lazily(values.clone()), lazily(values.clone())):
        w.grad = grad
        opt.step()
    assert torch.equal(w, -2 * lazily(values))
    assert not w.grad.any()


@pytest.mark.filterwarnings("ignore:Sparse invariant")
@pytest.mark.parametrize(
    ("name", "theirs", "options"),
    [("SGD", "SGD", {}), ("SGD", "SGD", {"momentum": 0.9}), ("Adagrad", "Adagrad", {}), ("Adam", "SparseAdam", {})],
)
def test_sparse_embeddings(name, theirs, options, device):
    table = torch.nn.Embedding(20, 3, sparse=True, device=device)
    twin, more = copy.deepcopy(table), {"eps_hat": True} if name == "Adam" else {}
    both = [
        getattr(ours, name)(table.parameters(), 0.1, **options, **more),
        getattr(torch.optim, theirs)(twin.parameters(), 0.1, **options),
    ]
    for rows in ([3, 7, 3], [], [19, 0], [7]):
        for model, opt in zip((table, twin), both, strict=True):
            opt.zero_grad()
            if rows:
                model(torch.tensor(rows, device=device)).square().sum().backward()
            opt.step()
    assert_agree(*both, 3)


@pytest.mark.parametrize("sparse_dim", [1, 2])
def test_sparse_gradients_are_zeroed(sparse_dim, device):
    opt = ours.SGD([w := torch.zeros(3, 2, device=device)], 1, zero_grad=True)
    w.grad = (dense := torch.tensor([[0, 1.0], [0, 0], [2, 3]], device=device)).to_sparse(sparse_dim)
    opt.step()
    opt.step()
    assert torch.equal(w, -dense)


def _embeddings(make, batches):
    torch.manual_seed(0)
    table = torch.nn.Embedding(5, 3, padding_idx=0, sparse=True)
    opt = make(table.parameters())
    for batch in batches:
        if not opt.defaults.get("zero_grad"):
            opt.zero_grad()
        table(torch.tensor(batch)).square().sum().backward()
        opt.step()
    return opt


def test_a_sparse_gradient_that_the_step_zeroes_loses_its_rows():
    batches = [[1], [2], [3]]
    zeroing = _embeddings(lambda params: ours.Adam(params, 0.1, zero_grad=True), batches)
    assert bits(zeroing) == bits(_embeddings(lambda params: ours.Adam(params, 0.1), batches))
    assert weights(zeroing)[0].grad._nnz() == 0


@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_a_sparse_gradient_without_rows_counts_as_a_step():
    makers = [lambda params, m=module: m.Adagrad(params, 0.1, lr_decay=0.5) for module in (ours, torch.optim)]
    assert_agree(*(_embeddings(make, [[1, 1, 2], [0], [2]]) for make in makers), 3)


def test_a_later_gradient_without_memory_is_refused(device):
    run(opt := ours.SGD(params := parameters(device)), steps=2)
    params[0].grad.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="gradient of parameter 0: expected a strided tensor with memory"):
        opt.step()


@pytest.mark.parametrize("zero_grad", [False, True])
def test_the_pending_result_of_a_collective_is_waited_for(zero_grad):
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    opt = ours.SGD([w := torch.ones(3)], 0.25, zero_grad=zero_grad)
    for wrap in (AsyncCollectiveTensor, torch.clone, AsyncCollectiveTensor, AsyncCollectiveTensor):
        w.grad = wrap(torch.ones(3))
        opt.step()
        assert w.grad.tolist() == [not zero_grad] * 3
    assert w.tolist() == [0] * 3
