import weakref

import numpy as np
import pytest

import optim_gpu as og

from ..support import host, ones, without_collector
from ..table import every_case


@every_case
def test_state_is_made_at_the_first_gradient(xp, case):
    opt = case.optimizer([ones(xp), ones(xp)])
    opt.step([ones(xp), None])
    assert set(opt.state[0]) == {"step", *case.states}
    assert dict(opt.state[1]) == {"step": 0}


def test_the_arrays_are_live(xp):
    opt = og.SGD(param := ones(xp), 1, momentum=0.5)
    opt.step(ones(xp))
    buffer = opt.state[0]["momentum_buffer"]
    buffer[...] = 8
    opt.step(ones(xp))
    assert (host(buffer)[0], host(param)[0]) == (5, -5)


def test_assigning_an_array_writes_through(xp):
    opt = og.Adagrad(ones(xp))
    opt.step(ones(xp))
    live = opt.state[0]["sum"]
    opt.state[0]["sum"] = xp.array([1, 2, 3], "float64")
    assert opt.state[0]["sum"] is live
    assert host(live).tolist() == [1, 2, 3]


@pytest.mark.parametrize("count", [2**24, 2**31, 2**53])
def test_counts_have_64_bits(xp, count):
    opt = og.Adam(param := ones(xp), lr=0.1)
    opt.state[0]["step"] = count
    opt.step(ones(xp))
    assert type(opt.state[0]["step"]) is int
    assert opt.state[0]["step"] == count + 1
    assert host(param) == pytest.approx(1 - 0.1 * 0.1 / np.sqrt(0.001))


@pytest.mark.parametrize(("name", "value"), [("step", -1), ("step", 1.5), ("sum", None), ("sum", 0), ("exp_avg", 0)])
def test_a_bad_assignment_is_refused(xp, name, value):
    opt = og.Adagrad(ones(xp))
    opt.step(ones(xp))
    with pytest.raises((TypeError, ValueError), match=f"state.0..'{name}'.: expected"):
        opt.state[0][name] = value
    assert (opt.state[0]["step"], host(opt.state[0]["sum"])[0]) == (1, 1)


def test_groups_start_their_accumulators_at_their_own_values(xp):
    groups = [{"params": ones(xp), "initial_accumulator_value": 2}, {"params": ones(xp, 3, "complex64")}]
    opt = og.Adagrad(groups, initial_accumulator_value=4)
    opt.step([ones(xp), ones(xp, 3, "complex64")])
    assert (host(opt.state[0]["sum"])[0], host(opt.state[1]["sum"])[0]) == (3, 5 + 4j)


def test_state_that_is_assigned_after_a_skipped_first_step_counts_as_used(xp):
    opt = og.SGD(xp.zeros(3, "float32"), 1, momentum=0.5, ema_decay=0.5, skip_nonfinite=True)
    opt.step(xp.full(3, np.inf, "float32"))
    opt.state[0]["momentum_buffer"] = opt.state[0]["ema"] = 10 * ones(xp)
    opt.step(ones(xp))
    assert (host(opt.state[0]["momentum_buffer"])[0], host(opt.state[0]["ema"])[0]) == (6, 2)


def test_the_average_of_a_parameter_that_was_never_stepped_says_why_it_is_missing():
    opt = og.SGD({"w": np.ones(1)}, ema_decay=0.5)
    with pytest.raises(KeyError, match="parameter 'w' has no 'ema': state is made at a parameter's first gradient"):
        opt.state["w"]["ema"]
    with pytest.raises(ValueError, match="first gradient, and only with ema_decay"):
        opt.full_precision("w", "ema")


def test_dropping_an_optimizer_frees_its_state_without_the_garbage_collector(xp):
    opt = og.Adam({"w": ones(xp)}, grads=ones(xp), ema_decay=0.5, lr_mult={"w": 2}, grad_scale=og.LossScaler())
    with without_collector():
        opt.step(), opt.load_state_dict(opt.state_dict()), opt.step(), opt.zero_grad()
        moment = weakref.ref(opt.state["w"]["exp_avg"])
        del opt
        assert moment() is None
