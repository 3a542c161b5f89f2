import numpy as np
import pytest

import optim_gpu as og
from optim_gpu import schedules

from .model import Model
from .support import assert_follows, host, normal, ones
from .table import CASES


@pytest.mark.parametrize(
    ("schedule", "values"),
    [
        (schedules.constant(2), [2] * 6),
        (schedules.exponential(8, 0.25, 2), [8, 4, 2, 1, 0.5, 0.25]),
        (schedules.exponential(8, 0.25, 2, staircase=True), [8, 8, 2, 2, 0.5, 0.5]),
        (schedules.piecewise([1, 4], [3, 2, 1]), [3, 2, 2, 2, 1, 1]),
        (schedules.linear(1, 3, 4.0), [1, 1.5, 2, 2.5, 3, 3]),
        (schedules.cosine(4, 3), [4, 3, 1, 0, 0, 0]),
        (schedules.cosine(4, 2, end=2), [4, 3, 2, 2, 2, 2]),
        (schedules.warmup(schedules.exponential(4, 0.5, 1), 2), [0, 2, 4, 2, 1, 0.5]),
        (schedules.warmup(4, 4), [0, 1, 2, 3, 4, 4]),
        (schedules.warmup(lambda step: step + 1, 0), [1, 2, 3, 4, 5, 6]),
    ],
)
def test_values(schedule, values):
    assert [schedule(step) for step in range(6)] == pytest.approx(values, rel=1e-15, abs=0)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: schedules.constant(-1), "value"),
        (lambda: schedules.exponential(1, float("nan"), 1), "rate"),
        (lambda: schedules.linear(1, 0, 0), "steps"),
        (lambda: schedules.cosine(1, 2.5), "steps"),
        (lambda: schedules.piecewise([2, 2], [1, 1, 1]), "boundaries"),
        (lambda: schedules.piecewise([2], [1]), "values"),
        (lambda: schedules.piecewise(2, [1, 1]), "boundaries"),
        (lambda: schedules.warmup("cosine", 1), "schedule"),
    ],
)
def test_bad_arguments_are_refused(make, name):
    with pytest.raises((TypeError, ValueError), match=f"{name}: expected"):
        make()


@pytest.mark.parametrize("name", ["sgd-dampened", "sgd-all", "rmsprop-momentum", "adamw"])
def test_lr_momentum_and_decay_follow_their_schedules(xp, name):
    """The momentum is 0 at first and again later."""
    case, rng = CASES[name], np.random.default_rng(0)
    plans = {"lr": schedules.cosine(0.1, 9), "weight_decay": lambda step: step % 2 / 4}
    plans |= {"momentum": lambda step: step % 4 / 4} if "momentum" in case.options else {}
    param, grad = xp.array(start := normal(rng, 9)), xp.zeros(9, "float32")
    opt, model = case.optimizer(param, grads=grad, **plans), Model(case, start)
    for step in range(10):
        grad[...] = xp.array(normal(rng, 9))
        assert opt.lr == plans["lr"](step)
        opt.step()
        model.step(grad, **{option: plan(step) for option, plan in plans.items()})
    assert_follows(model, param, opt.state[0])


def test_it_is_asked_once_a_step_with_the_number_of_earlier_calls(xp):
    asked = []
    opt = og.SGD([ones(xp)], lambda step: asked.append(step) or np.array(0.5), skip_nonfinite=True)
    opt.step([xp.full(3, np.inf, "float32")])
    opt.step([None])
    with pytest.raises(ValueError, match="shape"):
        opt.step([ones(xp, 4)])
    opt.add_param_group({"params": ones(xp)})
    opt.step([ones(xp), ones(xp)])
    assert asked == [0, 1, 2, 2]


def test_setting_lr_replaces_a_schedule_or_installs_one(xp):
    opt = og.SGD(param := xp.zeros(3, "float32"), schedules.constant(1), grads=ones(xp))
    opt.step()
    opt.lr = 10
    opt.step()
    opt.lr = rising = schedules.linear(0, 400, 4)
    opt.step()
    assert (host(param)[0], opt.lr, opt.param_groups[0]["lr"]) == (-211, 300, rising)


@pytest.mark.parametrize("value", [-1, float("nan"), None, "0.1"])
def test_a_bad_value_stops_the_step_before_any_write(xp, value):
    groups = [{"params": (param := ones(xp))}, {"params": ones(xp), "lr": lambda step: value}]
    with pytest.raises((TypeError, ValueError), match=r"param_groups\[1\]: lr from its schedule at 0: expected"):
        og.SGD(groups).step([ones(xp), ones(xp)])
    assert (host(param) == 1).all()


@pytest.mark.parametrize("name", ["lr", "lr_mult"])
def test_rprop_refuses_a_schedule_that_it_would_ignore(name):
    schedule, cause = og.schedules.warmup(0.1, 2), f"{name}: expected a fixed value, since Rprop cannot follow"
    with pytest.raises(TypeError, match=cause):
        og.Rprop(np.ones(1), **{name: schedule})
    opt = og.Rprop(w := np.ones(1), 0.25)
    with pytest.raises(TypeError, match=cause):
        setattr(opt, name, schedule)
    opt.step(np.ones(1))
    assert w == 0.75


def test_an_earlier_pickle_of_rprop_with_a_schedule_opens_with_its_first_value():
    (source := og.Rprop(np.ones(1), 0.25)).step(np.ones(1))
    pickled = source.__getstate__()
    pickled["params"][0]["lr"] = pickled["options"]["lr"] = og.schedules.linear(0.25, 0, 4)
    pickled["checkpoint"]["param_groups"][0]["lr"] = pickled["checkpoint"]["defaults"]["lr"] = "schedule"
    with pytest.warns(UserWarning, match="only one of the two runs has a schedule"):
        (opt := og.Rprop.__new__(og.Rprop)).__setstate__(pickled)
    assert (opt.lr, opt.state[0]["step_size"]) == (0.25, 0.25)
