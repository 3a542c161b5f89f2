"""Nested parameters and gradients, and schedules for any number."""

import copy
import json

import numpy as np
import pytest

import optim_gpu as og

from ..support import everything, host, normal
from ..table import CASES


def tree(fill):
    return {"params": {"dense": [np.full(1, fill), np.full(2, fill)], "norm": {0: np.full((), fill)}}}


def test_nested_keys_are_joined_and_gradients_come_in_any_form():
    opt = og.SGD(params := tree(0.0), 1, lr_mult={"params/dense/1": 2})
    assert list(opt.state) == ["params/dense/0", "params/dense/1", "params/norm/0"]
    opt.step(tree(1.0))
    opt.step({"params": {"dense": (None, np.ones(2)), "norm": None}})
    opt.step({"params/dense": [np.ones(1)]})
    opt.step([np.ones(1), None, np.ones(())])
    assert [x.tolist() for x in opt.param_groups[0]["params"]] == [[-3], [-4, -4], -2]
    assert opt.param_groups[0]["params"][0] is params["params"]["dense"][0]
    copy.deepcopy(opt).step(tree(1.0))
    with pytest.raises(ValueError, match="found 'params/dens/0'"):
        opt.step({"params": {"dens": [np.ones(1)]}})


@pytest.mark.parametrize(
    ("make", "keys"),
    [
        (lambda x: [[x(), x()], x()], ["0/0", "0/1", "1"]),
        (lambda x: [{"w": x()}, {"w": x()}], ["0/w", "1/w"]),
        (lambda x: iter([("a", x()), ("b", [x()])]), ["a", "b/0"]),
        (lambda x: (x(), x()), [0, 1]),
    ],
)
def test_lists_and_pairs(make, keys):
    opt = og.SGD(make(lambda: np.zeros(1)), 1)
    opt.step(make(lambda: np.ones(1)))
    assert (list(opt.state), [x[0] for x in opt.param_groups[0]["params"]]) == (keys, [-1] * len(keys))


def test_joined_keys_that_collide_are_refused():
    for params in ({"a": {"b": np.ones(1)}, "a/b": np.ones(1)}, [("a", np.ones(1)), ("a", np.ones(1))]):
        with pytest.raises(ValueError, match="expected each name once"):
            og.SGD(params)


FALLING = og.schedules.linear(0.8, 0.2, 3)
SCHEDULED = [
    *(
        ("adam-l2", name)
        for name in ("eps", "clip_norm", "clip_value", "ema_decay", "lr_mult", "grad_scale", "betas", "bounds")
    ),
    ("sgd-dampened", "dampening"),
    ("rmsprop-momentum", "rho"),
    ("adagrad-decayed", "lr_decay"),
]


@pytest.mark.sampled("betas|grad_scale")
@pytest.mark.parametrize(("case", "name"), SCHEDULED)
def test_any_number_may_be_a_schedule_also_through_a_checkpoint_and_a_configuration(xp, case, name):
    def value(x):
        return (x, 0.9) if name in ("betas", "bounds") else x

    def groups():
        return [{"params": xp.ones(3)}, {"params": xp.ones(2), "lr": 0.05}]

    rng, case = np.random.default_rng(0), CASES[case]
    by_hand, opt = (case.optimizer(groups(), **{name: value(x)}) for x in (0.5, FALLING))
    for step in range(4):
        if step == 2:
            saved, params = opt.state_dict(), [group["params"][0] for group in opt.param_groups]
            opt = og.from_config(json.loads(json.dumps(opt.config())), params)
            opt.load_state_dict(saved)
        setattr(by_hand, name, value(FALLING(step)))
        assert getattr(opt, name) == getattr(by_hand, name)
        grads = [xp.asarray(normal(rng, n)) for n in (3, 2)]
        for each in (opt, by_hand):
            each.step(grads)
    assert (everything(opt)[0], everything(opt)[1]["state"]) == (
        everything(by_hand)[0],
        everything(by_hand)[1]["state"],
    )


def test_a_schedule_that_leaves_its_range_stops_the_step():
    opt = og.SGD(
        param := np.zeros(1), 1, momentum=0.5, nesterov=True, dampening=lambda i: i / 2, clip_value=lambda i: 2 - i
    )
    opt.step(np.ones(1))
    with pytest.raises(ValueError, match=r"param_groups\[0\]: dampening: expected 0 with nesterov"):
        opt.step(np.ones(1))
    opt.dampening, opt.clip_value = 0, lambda i: 1 - i
    with pytest.raises(ValueError, match="clip_value from its schedule at 1: expected a number > 0"):
        opt.step(np.ones(1))
    assert host(param) == -1.5
    with pytest.raises(TypeError, match="initial_accumulator_value"):
        og.Adagrad(param, initial_accumulator_value=FALLING)


def test_a_group_with_a_misspelt_key_is_not_taken_for_a_branch():
    with pytest.raises(ValueError, match=r"expected a group with the key 'params', found the keys \['param', 'lr'\]"):
        og.SGD([{"param": [np.ones(1)], "lr": 0.1}])
