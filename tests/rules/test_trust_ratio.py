"""`trust_ratio=False`, with which LAMB and LARS leave a group's steps unscaled."""

import numpy as np
import pytest

import optim_gpu as og

from ..model import Model
from ..support import assert_close, assert_follows, normal
from ..table import BUFFER, MOMENTS, Case

LAMB = Case("LAMB", {"lr": 0.1, "eps": 0.1, "weight_decay": 0.1}, MOMENTS)
LARS = Case("LARS", {"lr": 0.5, "trust_coefficient": 0.1, "weight_decay": 0.1}, BUFFER)
each_case = pytest.mark.parametrize("case", [LAMB, LARS], ids=lambda case: case.rule)


@each_case
def test_each_group_follows_its_own_flag_also_after_an_edit(xp, case):
    rng = np.random.default_rng(0)
    params = [xp.asarray(normal(rng, 37)) for _ in range(2)]
    opt = case.optimizer([{"params": params[:1]}, {"params": params[1:], "trust_ratio": False}])
    models = [Model(case, param) for param in params]
    for flags in [(True, False)] * 3 + [(False, True)]:
        for group, flag in zip(opt.param_groups, flags, strict=True):
            if group["trust_ratio"] != flag:
                group["trust_ratio"] = flag
        opt.step([xp.asarray(grad := normal(rng, 37)), xp.asarray(grad)])
        for model, flag in zip(models, flags, strict=True):
            model.step(grad, trust_ratio=flag)
    for at, model in enumerate(models):
        assert_follows(model, params[at], opt.state[at])


@pytest.mark.parametrize(
    ("rule", "plain", "options"),
    [(og.LAMB, og.AdamW, {"eps": 1e-3}), (og.LARS, og.SGD, {"momentum": 0.9, "nesterov": True})],
)
def test_without_the_ratio_lamb_is_adamw_and_lars_is_sgd(rule, plain, options):
    rng, options = np.random.default_rng(0), {"lr": 0.1, "weight_decay": 0.2, **options}
    found, expected = np.ones(9), np.ones(9)
    both = rule(found, trust_ratio=False, **options), plain(expected, **options)
    for _ in range(4):
        grad = rng.standard_normal(9)
        both[0].step(grad), both[1].step(grad)
    assert_close(found, expected, 4)


@each_case
def test_a_checkpoint_from_before_the_option_opens(case):
    saved = case.optimizer(np.ones(2)).state_dict()
    del saved["param_groups"][0]["trust_ratio"]
    (opt := case.optimizer(np.ones(2))).load_state_dict(saved)
    assert opt.trust_ratio is True


@pytest.mark.parametrize("rule", ["LAMB", "LARS"])
def test_a_torch_state_dict_has_the_key_only_where_it_was_given(rule):
    torch, ours = pytest.importorskip("torch"), pytest.importorskip("optim_gpu.torch")
    opt = getattr(ours, rule)([{"params": [torch.ones(2)]}, {"params": [torch.ones(2)], "trust_ratio": False}])
    assert [group.get("trust_ratio") for group in opt.state_dict()["param_groups"]] == [None, False]
