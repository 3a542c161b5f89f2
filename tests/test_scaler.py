import numpy as np
import pytest

import optim_gpu as og

from .support import host, ones


def scales(xp, scaler, finite):
    opt, found = og.SGD(ones(xp), grad_scale=scaler), []
    for each in finite:
        opt.step(ones(xp) if each else xp.full(3, np.inf, "float32"))
        found.append(float(scaler.scale))
    return found


def test_it_backs_off_at_once_and_grows_after_an_unbroken_interval(xp):
    scaler = og.LossScaler(64, growth=4, backoff=0.5, interval=3)
    assert scales(xp, scaler, [1, 1, 0, 1, 1, 1, 1, 1, 1, 0, 0]) == [64, 64, 32, 32, 32, 128, 128, 128, 512, 256, 128]
    assert (type(scaler.scale), scaler.scale.shape, scaler.scale.dtype) == (xp.ndarray, (), "float32")


def test_it_never_reaches_zero_or_inf(xp):
    assert scales(xp, og.LossScaler(2.0**-125), [0] * 3) == [2.0**-126] * 3
    assert scales(xp, og.LossScaler(2.0**126, interval=1), [1] * 3) == [2.0**127] * 3


def test_a_step_unscales_by_the_scale_that_its_gradients_carry(xp):
    """The scale grows in every step, while two kernel variants read it."""
    params, scaler = [xp.zeros(3, "float32"), xp.zeros(3, "float64")], og.LossScaler(interval=1)
    opt = og.SGD(params, 1, grad_scale=scaler)
    for _ in range(3):
        opt.step([ones(xp, 3, param.dtype) * scaler.scale for param in params])
        assert float(opt.grad_norm) == pytest.approx(6**0.5)
    assert [host(param)[0] for param in params] == [-3, -3]
    assert float(scaler.scale) == 2**19


def test_a_step_without_gradients_does_not_count(xp):
    scaler = og.LossScaler(1, interval=1)
    opt = og.SGD([ones(xp)], grad_scale=scaler)
    for grad in (None, ones(xp), None):
        opt.step([grad])
    assert float(scaler.scale) == 2


def test_the_scale_may_be_set_and_survives_a_new_group(xp):
    scaler = og.LossScaler()
    opt = og.SGD(a := ones(xp), 1, grad_scale=scaler)
    scaler.scale = 4
    scaler.scale = og.LossScaler(scaler.scale / 2).scale
    scaler.scale *= 2
    opt.add_param_group({"params": (b := ones(xp))})
    opt.step([ones(xp), ones(xp)])
    assert (host(a)[0], host(b)[0]) == (0.75, 0.75)


def test_it_serves_one_optimizer_and_a_refused_one_does_not_count(xp):
    scaler = og.LossScaler()
    with pytest.raises(ValueError, match="shape"):
        og.SGD(ones(xp), grad_scale=scaler, grads=ones(xp, 4))
    og.SGD(ones(xp), grad_scale=scaler)
    with pytest.raises(ValueError, match=r"grad_scale: .*another"):
        og.SGD(ones(xp), grad_scale=scaler)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("scale", 0),
        ("scale", 1e39),
        ("scale", np.nan),
        ("growth", 0.5),
        ("backoff", 0),
        ("backoff", 2),
        ("interval", 0),
    ],
)
def test_bad_arguments_are_refused(name, value):
    with pytest.raises(ValueError, match=f"{name}: expected"):
        og.LossScaler(**{name: value})
