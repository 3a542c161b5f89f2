"""FTRL against the paper's algorithm, which keeps each weight's last rate, and in Keras's form."""

import numpy as np
import pytest

import optim_gpu as og

from ..model import Model
from ..support import assert_close, host, normal
from ..table import PAIRED_CASES

PENALTIES = {"l1": 0.7, "l2": 0.3, "beta": 0.2}


def by_the_paper(grads, rates, l1, l2, beta):
    """From zeros. A gradient of NaN stands for a weight that is not in the step."""
    w, z, n, inverse = np.zeros((4, grads.shape[1]), np.longdouble)  # z cancels when the rate rises.
    n += 0.1
    for grad, rate in zip(grads, rates, strict=True):
        at = ~np.isnan(grad)
        n[at] += grad[at] ** 2
        sigma = (now := (beta + np.sqrt(n[at])) / rate) - inverse[at]
        z[at], inverse[at] = z[at] + grad[at] - sigma * w[at], now
        w[at] = np.where(abs(z[at]) <= l1, 0, (np.sign(z[at]) * l1 - z[at]) / (now + 2 * l2))
    return w, z


@pytest.mark.parametrize("sparse", [False, True])
def test_each_step_has_its_own_rate_as_in_the_paper(xp, sparse):
    rng, rates = np.random.default_rng(0), [1.0, 0.01, 0.5, 0.5, 2.0, 0.1] * 3
    grads = np.where(rng.random((18, 200)) < 0.7 * sparse, np.nan, rng.standard_normal((18, 200)))
    opt = og.FTRL(param := xp.zeros(200), rates.__getitem__, **PENALTIES)
    for grad in grads:
        (rows,) = np.nonzero(~np.isnan(grad))
        opt.step(og.Rows(xp.array(rows), xp.array(grad[rows])) if sparse else xp.array(grad))
    weights, linear = by_the_paper(grads, rates, **PENALTIES)
    assert_close(param, weights, 18)
    assert_close(opt.state[0]["linear"], linear, 18)
    assert ((host(param) == 0) == (weights == 0)).all()
    assert (weights == 0).any()


def test_it_goes_on_from_trained_weights(xp):
    og.FTRL(param := xp.array([-2, 1, 3], "float32")).step(xp.array([0, 0.01, 1], "float32"))
    assert host(param) == pytest.approx([-2, 0.999968, 2.999047], abs=1e-6)


@pytest.mark.parametrize("start", [0, 0.1])
def test_without_a_gradient_the_weights_keep_their_bits(xp, start):
    values = normal(np.random.default_rng(0), 50)
    opt = og.FTRL(param := xp.array(values), initial_accumulator_value=start, l2=0.3)
    for _ in range(3):
        opt.step(xp.zeros(50, "float32"))
    assert (host(param) == values).all()


@pytest.mark.parametrize(("options", "expected"), [({}, 0.953463), ({"convention": "keras"}, 0.00953463)])
def test_a_new_rate_rescales_the_weights_only_in_keras(xp, options, expected):
    opt = og.FTRL(param := xp.zeros(1), 1, **options)
    opt.step(-xp.ones(1))
    opt.lr = 0.01
    opt.step(xp.zeros(1))
    assert float(param[0]) == pytest.approx(expected, rel=1e-5)


def test_the_function_has_the_formula_of_keras(xp):
    param, state = xp.zeros(1), (xp.full(1, 0.1), xp.zeros(1))
    for step, (lr, grad) in enumerate([(1, -1.0), (0.01, 0.0)], 1):
        og.ftrl_step(param, xp.full(1, grad), *state, lr=lr, step=step)
    assert float(param[0]) == pytest.approx(0.00953463, rel=1e-5)


def test_penalties_change_only_where_the_weights_follow_them():
    with pytest.raises(ValueError, match="l1: expected a fixed value, or else retroactive_lr=True"):
        og.FTRL(np.zeros(1), l1=lambda i: i)
    for retroactive in (False, True):
        opt = og.FTRL(param := np.zeros(1), 1, retroactive_lr=retroactive)
        opt.step(-np.ones(1))
        if not retroactive:
            with pytest.raises(ValueError, match="l1: expected it to stay 0"):
                opt.l1 = 2
    opt.l1 = 2
    opt.step(np.zeros(1))
    assert param == 0


def test_what_was_stored_without_the_flag_opens_with_a_scheduled_penalty():
    opt = og.FTRL(np.zeros(1), l1=og.schedules.linear(0, 1, 9), retroactive_lr=True)
    opt.step(np.ones(1))
    pickled = opt.__getstate__()
    saved = pickled["checkpoint"]
    for options in (pickled["options"], *pickled["params"], saved["defaults"], *saved["param_groups"]):
        del options["retroactive_lr"]
    (twin := og.FTRL.__new__(og.FTRL)).__setstate__(pickled)
    opt.load_state_dict(saved)
    assert [(x.retroactive_lr, x.state[0]["step"]) for x in (opt, twin)] == [(True, 1)] * 2


@pytest.mark.parametrize(("retroactive", "expected"), [(False, 1 + 8.8 / 9), (True, 14.8 / 9)])
def test_it_passes_over_a_rate_of_zero_and_steps_on_an_empty_accumulator(xp, retroactive, expected):
    options = {"l1": 3, "l2_shrinkage": 0.1, "initial_accumulator_value": 0, "retroactive_lr": retroactive}
    opt = og.FTRL(param := xp.array([0, 0, 1], "float32"), 0, **options)
    before = host(param).tolist()
    opt.step(grad := xp.array([0, 1, -9], "float32"))
    assert host(param).tolist() == before
    opt.lr = 1
    opt.step(grad)
    assert host(param).tolist() == [0, 0, pytest.approx(expected)]


@pytest.mark.parametrize("retroactive", [False, True])
def test_it_takes_another_kernel_when_its_power_changes(xp, retroactive):
    case, rng, powers = (
        PAIRED_CASES["ftrl"].but(retroactive_lr=retroactive),
        np.random.default_rng(0),
        [-0.5, -0.25, -0.5, 0.0],
    )
    start = normal(rng, 9, "float64")
    params, model, state = [xp.array(start) for _ in range(2)], Model(case, start), [xp.full(9, 0.5), xp.zeros(9)]
    scheduled = case.optimizer(params[0], lr_power=powers.__getitem__)
    for step, power in enumerate(powers, 1):
        grad = xp.array(normal(rng, 9, "float64"))
        scheduled.step(grad), model.step(grad, lr_power=power)
        og.ftrl_step(params[1], grad, *state, step=step, lr_power=power, **case.options)
    for param in params:
        assert_close(param, model.param, 4)
