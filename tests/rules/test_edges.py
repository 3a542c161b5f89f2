"""Inputs on which the plain formulas of Rprop, FTRL, LARS and Schedule-Free would fail."""

import numpy as np
import pytest

import optim_gpu as og

from ..model import Model
from ..support import assert_close, host, normal, ones
from ..table import PAIRED_CASES


def test_rprop_sees_the_signs_of_gradients_whose_product_underflows(xp):
    opt = og.Rprop(param := xp.zeros(3, "float32"), lr=1)
    for signs in ([1, 1, 1], [1, -1, 0]):
        opt.step(xp.array(signs, "float32") * 1e-30)
    assert host(param) == pytest.approx([-2.2, -1, -1])


def test_a_step_size_that_dwindles_does_not_begin_anew(xp):
    opt = og.Rprop(param := xp.zeros(1, "float32"), lr=1, etas=(1e-20, 1.2), step_sizes=(0, 1))
    for step in range(12):
        opt.step(ones(xp, 1) * (-1) ** step)
    assert host(param) == pytest.approx([-1])


def test_rprop_begins_at_the_rate_that_a_device_array_has(xp):
    og.Rprop(param := xp.zeros(2, "float32"), xp.array(0.25), lr_mult=2).step(ones(xp, 2))
    assert host(param).tolist() == [-0.5, -0.5]


def test_ftrl_passes_over_a_rate_of_zero_and_gives_exact_zeros_on_an_empty_accumulator(xp):
    opt = og.FTRL(param := ones(xp), 0, l1=3, l2_shrinkage=0.1, initial_accumulator_value=0)
    opt.step(grad := xp.array([0, 1, -9], "float32"))
    assert host(param).tolist() == [1, 1, 1]
    opt.lr = 1
    opt.step(grad)
    assert host(param).tolist() == [0, 0, pytest.approx(14.8 / 9)]


def test_ftrl_takes_another_kernel_when_its_power_changes(xp):
    case, rng, powers = PAIRED_CASES["ftrl"], np.random.default_rng(0), [-0.5, -0.25, -0.5, 0.0]
    start = normal(rng, 9, "float64")
    params, model, state = [xp.array(start) for _ in range(2)], Model(case, start), [xp.full(9, 0.5), xp.zeros(9)]
    scheduled = case.optimizer(params[0], lr_power=powers.__getitem__)
    for step, power in enumerate(powers, 1):
        grad = xp.array(normal(rng, 9, "float64"))
        scheduled.step(grad), model.step(grad, lr_power=power)
        og.ftrl_step(params[1], grad, *state, step=step, lr_power=power, **case.options)
    for param in params:
        assert_close(param, model.param, 4)


@pytest.mark.parametrize(("weight", "grad", "expected"), [(1e25, 1e25, 0.5e25), (1e9, 1e-36, 0.5e9), (0, 2, -2)])
def test_lars_with_norms_that_are_huge_tiny_or_zero(xp, weight, grad, expected):
    og.LARS(param := xp.full(3, weight, "float32"), trust_coefficient=0.5).step(xp.full(3, grad, "float32"))
    assert_close(param, np.full(3, expected))


def test_an_average_that_cannot_be_found_leaves_the_weights_and_ema_decay_comes_first(xp):
    opt = og.ScheduleFreeAdamW([{"params": ones(xp)}, {"params": ones(xp), "betas": (0, 0.9)}], 0.1)
    params = [group["params"][0] for group in opt.param_groups]
    for _ in range(2):
        opt.step([ones(xp), ones(xp)])
    before = [host(param).tolist() for param in params]
    with pytest.raises(ValueError, match=r"betas\[0\] > 0"), opt.averaged():
        pass
    assert [host(param).tolist() for param in params] == before
    opt.ema_decay = 0.5
    opt.step([ones(xp), ones(xp)])
    with opt.averaged():
        assert host(params[0]).tolist() == host(opt.state[0]["ema"]).tolist()


@pytest.mark.parametrize(
    ("rule", "options"),
    [
        ("Rprop", {"etas": (1, 2)}),
        ("Rprop", {"step_sizes": (2, 1)}),
        ("Adafactor", {"d": 0.5}),
        ("Adafactor", {"beta2_decay": 0.1}),
        ("Adafactor", {"eps": (1e-3, None)}),
        ("Muon", {"ns_steps": 2.5}),
        ("Muon", {"adjust_lr_fn": "adamw"}),
        ("Muon", {"ns_dtype": "int8"}),
        ("Prodigy", {"d0": 0}),
        ("Prodigy", {"beta3": 1.5}),
        ("Prodigy", {"growth_rate": 0.5}),
        ("AdEMAMix", {"betas": (0.9, 0.99)}),
        ("FTRL", {"lr_power": 0.5}),
        ("ScheduleFreeAdamW", {"decoupled_weight_decay": True}),
    ],
)
def test_a_bad_option_is_refused_by_name(rule, options):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(options))}"):
        getattr(og, rule)(np.ones((2, 2)), **options)


@pytest.mark.parametrize(
    ("name", "typed", "expected"),
    [
        (
            "muon",
            "adjust_lr_fn = Match RMS AdamW | ns_dtype=fp16",
            {"adjust_lr_fn": "match_rms_adamw", "ns_dtype": "float16"},
        ),
        ("schedule-free adamw", "Warmup Steps=1e3", {"warmup_steps": 1000}),
        ("prodigy", "growth_rate=.inf|beta3=None|decouple=no", {"growth_rate": np.inf, "beta3": None}),
        ("adafactor", "eps=(none, 1e-2)", {"eps": (None, 0.01)}),
        ("AdEMAMix", "beta3=0.5", {"betas": (0.9, 0.999, 0.5)}),
    ],
)
def test_options_as_people_type_them(name, typed, expected):
    assert og.create(name, np.ones((2, 2)), typed).param_groups[0].items() >= expected.items()


def test_ademamixs_slow_momentum_starts_without_memory_where_both_betas_are_zero(xp):
    opt = og.AdEMAMix(xp.zeros(1), betas=(0, 0.5, 0), t_beta3=4)
    opt.step(xp.array([3.0]))
    assert opt.state[0]["exp_avg_slow"].item() == 3


def test_asgds_average_is_exactly_the_weights_before_averaging_begins(xp):
    opt = og.ASGD(param := xp.array([1e20]), lambd=0)
    opt.step(xp.zeros(1))
    param[...] = 0.1
    opt.step(xp.zeros(1))
    assert opt.state[0]["ax"].item() == 0.1


def test_lars_takes_a_zero_gradient(xp):
    og.LARS(param := xp.ones(2)).step(xp.zeros(2))
    assert param.tolist() == [1, 1]


def test_averaged_leaves_out_a_parameter_whose_state_a_load_has_reset(xp):
    opt = og.ASGD(param := xp.ones(1))
    empty = opt.state_dict()
    opt.step(xp.ones(1))
    opt.load_state_dict(empty)
    param[...] = 5
    with opt.averaged():
        assert param.item() == 5


def test_row_state_takes_a_mask_only_of_whole_rows(xp):
    with pytest.raises(ValueError, match="a mask of whole rows"):
        og.RowwiseAdagrad(xp.ones((2, 3))).step(og.Masked(xp.ones((2, 3)), xp.ones((2, 3), bool)))
