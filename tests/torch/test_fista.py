"""FISTA's torch class. test_other_rules.py compares its steps with the array class's."""

import copy

import pytest
import torch

from optim_gpu import torch as ours


def step(opt, target):
    opt.zero_grad()
    sum(((x - target).abs() ** 2).sum() / 2 for x in opt.param_groups[0]["params"]).backward()
    opt.step()


def test_it_solves_a_lasso_with_l1_by_parameter(device):
    x, y, z = (torch.zeros(3, dtype=torch.float64, device=device, requires_grad=True) for _ in range(3))
    target, rates = (torch.tensor(each, dtype=x.dtype, device=device) for each in ([4, -3, 0.25], [0, 2, 9]))
    opt = ours.FISTA([x, y, z], 0.5, {x: 1, y: rates}, tol=1e-12, bounds=(None, 3.5))
    opt.finish()
    assert (bool(opt.done), bool(opt.converged), bool(opt.residual.isnan())) == (False, False, True)
    step(opt, target)
    first = opt.residual
    (resumed := ours.FISTA(copy.deepcopy([x, y, z]))).load_state_dict(copy.deepcopy(opt.state_dict()))
    assert resumed.residual == first == 4
    for each in (opt, resumed):
        while not each.done:
            step(each, target)
        each.finish()
        assert each.converged
        found = torch.stack(each.param_groups[0]["params"]).flatten().tolist()
        assert found == pytest.approx([3, -2, 0, 3.5, -1, 0, 3.5, -3, 0.25])
        assert found[2] == found[5] == 0
    assert (first, first.device) == (4, x.device)
    opt.reset()
    assert not opt.done


def test_finish_replaces_the_extrapolated_weights_and_their_remainder():
    x = torch.ones(2, dtype=torch.bfloat16, requires_grad=True)
    opt = ours.FISTA([x], 0.1, 3.0, ema_decay=0.5, backend="numpy")
    for _ in range(3):
        step(opt, torch.tensor([-0.5, 9]))
    assert x[0] < 0
    opt.finish()
    assert opt.full_precision(x).tolist() == x.tolist() == opt.state[x]["x"].bfloat16().tolist()
    assert x[0] == 0


def test_in_another_class_a_groups_l1_is_the_callers():
    x, y = torch.ones(2), torch.ones(2)
    opt = ours.SGD([{"params": [x], "l1": torch.ones(2)}, {"params": [y], "l1": {torch.ones(1): 1}}])
    saved = copy.deepcopy(opt.state_dict())
    opt.param_groups[0]["l1"] = torch.zeros(2)
    opt.load_state_dict(saved)
    assert opt.param_groups[0]["l1"].tolist() == [1, 1]
