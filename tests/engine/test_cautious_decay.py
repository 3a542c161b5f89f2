"""`cautious_weight_decay`."""

import numpy as np
import pytest

import optim_gpu as og

from ..model import Model
from ..support import assert_close, host, normal
from ..table import CASES, PAIRED_CASES


@pytest.mark.kernel_family
def test_adamw_gives_the_check_values_as_a_class_and_as_a_function(xp):
    options = {"lr": 0.1, "weight_decay": 0.1, "betas": (0.9, 0.99), "cautious_weight_decay": True}
    params, state = [xp.array([1.0, -2, 3, -4]) for _ in range(2)], [xp.zeros(4), xp.zeros(4)]
    opt = og.AdamW(params[0], **options)
    for step, grad in enumerate([(0.1, 0.2, -0.3, -0.4), (-0.05, 0.4, -0.1, 0.1), (1, -0.1, 0.2, -2)], 1):
        opt.step(xp.array(grad))
        og.adamw_step(params[1], xp.array(grad), *state, step=step, **options)
    for param in params:
        assert host(param) == pytest.approx([0.780403, -2.255287, 3.210024, -3.667017], abs=1e-6)


def follow_the_model(xp, case):
    case = case.but(weight_decay=0.2, decoupled_weight_decay=True, cautious_weight_decay=True)
    rng = np.random.default_rng(0)
    param = xp.array(start := normal(rng, (5, 8), "float64"))
    opt, model = case.optimizer(param, **{"ns_dtype": "float64"} if "Muon" in case.rule else {}), Model(case, start)
    for _ in range(3):
        opt.step(xp.array(grad := normal(rng, (5, 8), "float64")))
        model.step(grad)
    assert_close(param, model.param, 3)


BY_RULE = {case.rule: case for case in (CASES | PAIRED_CASES).values()}
WITHOUT = ["LAMB", "ScheduleFreeAdamW", "FTRL", "FISTA"]


@pytest.mark.parametrize("rule", [rule for rule in BY_RULE if rule not in WITHOUT])
def test_every_rule_with_decoupled_decay_has_it(rule):
    follow_the_model(np, BY_RULE[rule].but(backend="numpy"))


@pytest.mark.parametrize("rule", ["Prodigy", "LARS"])
def test_so_have_the_kernels_of_those_that_read_the_weights(xp, rule):
    follow_the_model(xp, BY_RULE[rule])


def test_a_product_that_underflows_keeps_its_sign_and_the_option_can_be_turned_off(xp):
    param = xp.array([1e-25, 1e-25, 1e-25], "float32")
    opt = og.SGD(param, lr=1, weight_decay=0.5, decoupled_weight_decay=True, cautious_weight_decay=True)
    opt.step(xp.array([-1e-25, 0, 0.25e-25], "float32"))
    assert host(param) * 1e25 == pytest.approx([2, 0.5, 0.25])
    opt.cautious_weight_decay = False
    opt.step(-param)
    assert host(param) * 1e25 == pytest.approx([3, 0.75, 0.375])


def test_a_complex_number_decays_as_a_whole_under_modulus(xp):
    options = {"lr": 1, "weight_decay": 0.5, "eps": 1e30, "complex_mode": "modulus", "cautious_weight_decay": True}
    og.AdamW(param := xp.array([2 + 4j, 2 + 4j]), **options).step(xp.array([-1 + 1j, 1 - 1j]))
    assert host(param).tolist() == [1 + 2j, 2 + 4j]


@pytest.mark.parametrize("rule", ["Adam", *WITHOUT])
def test_it_is_refused_without_decoupled_decay(rule):
    with pytest.raises(ValueError, match="cautious_weight_decay: expected"):
        getattr(og, rule)(np.ones(2), cautious_weight_decay=True)
