"""Small inputs whose results are known from other frameworks, or by hand."""

import numpy as np
import pytest

import optim_gpu as og

from ..support import host, ones


def run(xp, make, start, grads, edits=(), dtype="float64", **options):
    param = xp.array(start, dtype)
    opt = make(param, **options)
    for step, grad in enumerate(grads):
        opt.param_groups[0].update(edits[step] if edits else {})
        opt.step(xp.array(grad, dtype))
    return host(param), opt


@pytest.mark.parametrize(
    ("make", "options", "expected"),
    [
        (og.SGD, {"momentum": 0.5, "lr_in_momentum": True}, [0.0975, 0.195, 0.2925, 0.39]),
        (og.SGD, {"momentum": 0.5, "lr_in_momentum": True, "nesterov": True}, [0.09675, 0.1935, 0.29025, 0.387]),
        (og.Adagrad, {"eps": 1e-8, "eps_in_sqrt": True}, [-0.0707039, 0.0292910, 0.1292901, 0.2292897]),
        (og.RMSprop, {"rho": 0.9, "eps_in_sqrt": True}, [-0.4454252, -0.3455889, -0.2456192, -0.1456298]),
    ],
)
def test_the_set_up_of_singas_own_tests(xp, make, options, expected):
    found, _ = run(xp, make, [0.1, 0.2, 0.3, 0.4], [[0.01, 0.02, 0.03, 0.04]] * 2, lr=0.1, **options)
    assert found == pytest.approx(expected, abs=5e-8)


@pytest.mark.parametrize(
    ("make", "options", "grads", "edits", "expected", "digits"),
    [
        (og.SGD, {"momentum": 0.9}, [1, 1], [{"lr": 1}, {"lr": 0.1}], -1.19, 14),
        (og.SGD, {"momentum": 0.9, "lr_in_momentum": True}, [1, 1], [{"lr": 1}, {"lr": 0.1}], -2.0, 14),
        (og.Adam, {"lr": 1}, [1e-8], (), -0.5, 14),
        (og.Adam, {"lr": 1, "eps_hat": True}, [1e-8], (), -0.030653, 6),
        (og.Adadelta, {"lr": 0.5}, [1, 1], (), -0.00320334, 8),
        (og.SGD, {"lr": 1, "dampening": 0.5}, [1, 1], [{"momentum": 0}, {"momentum": 0.9}], -2.0, 14),
    ],
)
def test_values_from_zero(xp, make, options, grads, edits, expected, digits):
    assert round(float(run(xp, make, 0, grads, edits, **options)[0]), digits) == expected


def test_sgd_leaves_its_buffer_alone_while_momentum_is_zero(xp):
    found, opt = run(xp, og.SGD, 0, [1, 4, 1], [{"momentum": 0.5}, {"momentum": 0}, {"momentum": 0.5}], lr=1)
    assert (found, host(opt.state[0]["momentum_buffer"])) == (-6.5, 1.5)


def test_sgd_decays_weights_without_momentum(xp):
    assert run(xp, og.SGD, 1, [0], dtype="float32", lr=0.1, weight_decay=0.5)[0] == pytest.approx(0.95)


def test_sgd_does_not_dampen_its_first_step(xp):
    assert run(xp, og.SGD, 1, [1], dtype="float32", lr=0.1, momentum=0.9, dampening=0.5)[0] == pytest.approx(0.9)


def test_one_minus_beta2_is_formed_in_double(xp):
    param, m, v = ones(xp), xp.zeros(3, "float32"), xp.zeros(3, "float32")
    og.adam_step(param, ones(xp), m, v, step=1)
    for found in (v, run(xp, og.Adam, 1, [1], dtype="float32")[1].state[0]["exp_avg_sq"]):
        assert (abs(host(found) - np.float32(0.001)) <= np.spacing(np.float32(0.001))).all()


def test_centered_rmsprop_stays_finite_on_steady_gradients(xp):
    param, grad = ones(xp, 200), xp.array(np.geomspace(0.01, 10, 200), "float32")
    opt = og.RMSprop(param, rho=0.9, centered=True, grads=grad)
    for _ in range(2500):
        opt.step()
    assert np.isfinite(host(param)).all()


def test_moments_decay_through_the_subnormals_and_leave_the_floating_point_mode(xp):
    param, before = ones(xp), np.geterr()
    opt = og.Adam(param, lr=0.1)
    opt.step(ones(xp))
    zeros = xp.zeros(3, "float32")
    for _ in range(2000):
        opt.step(zeros)
    assert np.isfinite(host(param)).all()
    assert (host(opt.state[0]["exp_avg"]) < 1e-38).all()
    assert np.geterr() == before
    assert np.float32(1e-38) / np.float32(8) > 0


def test_complex_numbers_are_pairs_of_reals(xp):
    assert run(xp, og.Adam, 0, [3 + 4j], dtype="complex64", lr=0.1)[0] == pytest.approx(-0.1 - 0.1j)


def test_adam_with_both_betas_zero_is_sign_descent(xp):
    assert run(xp, og.Adam, [0, 0], [[5, -2], [-1, -7]], lr=1, betas=(0, 0), eps=0)[0].tolist() == [0, 2]


def test_amsgrad_keeps_a_nan(xp):
    _, opt = run(xp, og.Adam, 1, [1, np.nan, 1], amsgrad=True)
    assert np.isnan(host(opt.state[0]["max_exp_avg_sq"]))


def test_lion_stands_still_where_its_terms_cancel(xp):
    param, grad, moment = (xp.full(3, each, "float32") for each in (1, -0.9, 1 - 0.9))
    og.lion_step(param, grad, moment, lr=0.5, weight_decay=0)
    assert (host(param) == 1).all()
