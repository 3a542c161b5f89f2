"""Inputs on which the plain formulas of Rprop, FTRL, LARS and Schedule-Free would fail."""

import numpy as np
import pytest

import optim_gpu as og

from ..support import assert_close, host, normal, ones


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


def test_nesterov_without_momentum_takes_plain_steps(xp):
    og.SGD(param := ones(xp), 0.25, nesterov=True).step(ones(xp))
    assert host(param).tolist() == [0.75] * 3


def test_ademamix_takes_none_for_no_warmup(xp):
    params = [ones(xp), ones(xp)]
    for param, steps in zip(params, (None, 0), strict=True):
        og.AdEMAMix(param, t_alpha=steps, t_beta3=steps).step(ones(xp))
    assert host(params[0]).tolist() == host(params[1]).tolist() != [1] * 3


@pytest.mark.parametrize(("shape", "ratio"), [((2, 8), 0.5), ((8, 2), 1)])
def test_muon_may_shorten_the_steps_of_wide_matrices(xp, shape, ratio):
    params, grad = [xp.zeros(shape), xp.zeros(shape)], xp.array(normal(np.random.default_rng(0), shape, "float64"))
    for param, kind in zip(params, ("spectral_unclamped", "original"), strict=True):
        og.Muon(param, adjust_lr_fn=kind, ns_dtype="float64").step(grad)
    assert_close(params[0], ratio * params[1])


@pytest.mark.parametrize("as_arrays", [False, True])
def test_rprop_leaves_a_bound_that_it_was_pushed_against(xp, as_arrays):
    bounds = (xp.zeros(2), xp.ones(2)) if as_arrays else (0, 1)
    opt, target = og.Rprop(param := xp.array([0.0, 1]), bounds=bounds), xp.array([0.1, 0.9])
    for _ in range(60):
        opt.step(xp.array([1.0, -1]))
    for _ in range(60):
        opt.step(param - target)
        assert abs(param - target).max() <= 0.1
    assert host(param) == pytest.approx([0.1, 0.9], abs=1e-5)


def test_rprops_step_sizes_wait_for_a_learning_rate(xp):
    opt = og.Rprop(param := xp.ones(2), 0.0)
    opt.step(xp.zeros(2))
    opt.lr = 0.25
    opt.step(xp.ones(2))
    assert host(param).tolist() == [0.75] * 2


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


@pytest.mark.parametrize("in_place", [False, True])
def test_rprop_refuses_a_factor_by_key_that_it_would_ignore(in_place):
    opt = og.Rprop(params := {"a": np.zeros(1), "b": np.zeros(1)}, 0.5, lr_mult={"a": 2})
    opt.step({"a": np.ones(1)})
    factors = opt.param_groups[0]["lr_mult"]

    def step_with(**changes):
        (factors if in_place else opt.param_groups[0]).update(changes if in_place else {"lr_mult": factors | changes})
        opt.step({"b": np.ones(1)})

    with pytest.raises(ValueError, match=r"lr_mult: expected it to stay 2.*parameter 'a'"):
        step_with(a=3)
    step_with(a=2, b=4)  # which has no step sizes yet
    assert params["b"] == -2
