import array
import inspect
from collections import UserList, deque
from functools import partial

import numpy as np
import pytest

import optim_gpu as og

from ..support import host, ones
from ..table import every_case

OPTIONAL = ("state_dtype", "convention", "grad_scale", "clip_norm", "clip_value", "bounds", "ema_decay")


def refusals(case, **options):
    """The messages of the class and of the function."""
    param, messages = np.ones(2), []
    for call in (
        lambda: case.optimizer(param, **options),
        lambda: case.function(param, np.ones(2), case.new_state(np, param), step=1, **options),
    ):
        with pytest.raises((TypeError, ValueError)) as caught:
            call()
        messages.append(str(caught.value))
    assert (param == 1).all()
    return messages


@every_case
@pytest.mark.parametrize("value", [-1, float("nan"), float("inf"), "0.1", None, 1j, pytest.param(10**400, id="huge")])
def test_every_option_refuses_a_bad_value_by_name(case, value):
    for name in set(case.optimizer(np.ones(1)).param_groups[0]) - {"params"} | {"grad_scale"}:
        if (value is None and name in OPTIONAL) or (value == float("inf") and name in ("clip_norm", "clip_value")):
            continue
        for message in refusals(case, **{name: value}):
            assert message.startswith(f"{name}: expected")
            assert "found" in message


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (og.Adam, {"betas": (0.9, 1)}, r"betas\[1\]: expected a number in \[0, 1\), found 1"),
        (og.Adam, {"betas": (0.9,)}, "betas: expected a pair"),
        (og.Adam, {"betas": (False, 0.9)}, r"betas\[0\]"),
        (og.Adam, {"lr": True}, "lr: expected"),
        (og.Adam, {"amsgrad": 1}, "amsgrad: expected True or False"),
        (og.RMSprop, {"rho": 1.1}, r"rho: expected a number in \[0, 1\]"),
        (og.SGD, {"momentum": 0.9, "dampening": 0.1, "nesterov": True}, "dampening"),
        (og.SGD, {"momentum": 0.9, "dampening": 0.1, "lr_in_momentum": True}, "dampening"),
        (og.Adam, {"weight_decy": 0.1}, "no option 'weight_decy'; did you mean 'weight_decay'"),
        (og.RMSprop, {"alpha": 0.9}, "did you mean 'rho'"),
        (og.SGD, {"learning_rate": 0.1}, "did you mean 'lr'"),
        (og.SGD, {"clip_norm": 0}, "clip_norm: expected a number > 0, or None"),
        (og.SGD, {"grad_scale": 0}, "grad_scale: expected a finite number > 0"),
        (og.SGD, {"clip_scope": "layer"}, "clip_scope: expected 'global' or 'array'"),
        (og.SGD, {"skip_nonfinite": "yes"}, "skip_nonfinite: expected True or False"),
        (og.SGD, {"ema_decay": 1.5}, "ema_decay: expected"),
        (og.SGD, {"bounds": (1, 0)}, "bounds: expected low <= high"),
        (og.SGD, {"bounds": (float("inf"), None)}, "bounds: expected low <= high"),
        (og.SGD, {"bounds": (0, float("nan"))}, r"bounds\[1\]: expected"),
        (og.SGD, {"bounds": (0,)}, r"bounds: expected \(low, high\)"),
        (og.Adam, {"eps": [1e-8]}, "eps: expected"),
        (og.SGD, {"update_out": np.ones(1)}, "no option 'update_out'"),
    ],
)
def test_refusals_say_what_was_expected(make, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make(np.ones(1), **options)


@pytest.mark.parametrize(("values", "dtype"), [([0.1, 0.2], "float32"), ([1], "int64"), ([1], "float16")])
def test_a_bad_rate_array_is_refused(xp, values, dtype):
    with pytest.raises((TypeError, ValueError), match="lr: expected"):
        og.SGD(ones(xp), xp.array(values, dtype))


def test_a_host_rate_that_turns_bad_is_refused_before_any_write():
    opt = og.SGD(param := np.ones(2), lr := np.array([0.5]))
    opt.step(np.ones(2))
    lr[0] = np.nan
    with pytest.raises(ValueError, match="lr: expected"):
        opt.step(np.ones(2))
    assert (host(param)[0], opt.state[0]["step"]) == (0.5, 1)


@pytest.mark.parametrize("rule", [each for each in og.OptimizerType if each not in ("Prodigy", "FISTA")])
def test_a_class_and_its_function_name_the_same_options(rule):
    def keywords(target):
        return {p.name for p in inspect.signature(target).parameters.values() if p.kind is p.KEYWORD_ONLY}

    function = getattr(og, f"{rule.lower()}_step")
    only_functions = {"step", "lr", "ema", "update_out"}
    assert keywords(getattr(og, rule)) - {"grads", "skip_nonfinite"} == keywords(function) - only_functions


@pytest.mark.parametrize("sequence", [np.array, deque, UserList, partial(array.array, "d")])
def test_a_pair_may_be_any_sequence_of_numbers(sequence):
    given = {"betas": sequence([0.5, 0.75]), "bounds": sequence([0.0, 0.875])}
    opt = og.Adam(np.ones(1), **given)
    assert (opt.betas, opt.bounds) == ((0.5, 0.75), (0, 0.875))
    assert og.from_config({"type": "adam", **given}, np.ones(1)).config() == opt.config()
    og.adam_step(param := np.ones(1), np.ones(1), moment := np.zeros(1), np.zeros(1), step=1, **given)
    assert (param, moment) == (0.875, 0.5)


@pytest.mark.parametrize("betas", ["00", b"\0\0", {0.5, 0.75}, {0: 0.5, 1: 0.75}, np.zeros((2, 1)), np.zeros(2, bool)])
def test_what_only_resembles_a_sequence_of_numbers_is_refused(betas):
    with pytest.raises(TypeError, match="betas"):
        og.Adam(np.ones(1), betas=betas)


@pytest.mark.parametrize("rule", og.OptimizerType)
def test_signatures_show_the_defaults_that_apply(rule):
    config = getattr(og, rule)(np.ones((1, 1))).param_groups[0]
    for target in [
        getattr(og, name) for name in (rule, f"{rule.lower()}_step") if name not in ("prodigy_step", "fista_step")
    ]:
        shown = {name: x.default for name, x in inspect.signature(target).parameters.items() if name in config}
        shown.pop("params", None)
        if inspect.isfunction(target):
            assert shown.pop("rounding") == "stochastic"
        if target is og.ftrl_step:  # It has Keras's formula.
            assert shown.pop("retroactive_lr") is True
        assert shown == {name: config[name] for name in shown}


def test_a_function_takes_arrays_by_name_and_says_which_is_missing():
    arrays = {name: np.ones(1) for name in ("param", "grad", "square_avg")}
    og.rmsprop_step(**arrays, lr=0.5)
    assert arrays["param"] == pytest.approx(0.5)
    with pytest.raises(TypeError, match="'square_avg'"):
        og.rmsprop_step(arrays["param"], arrays["grad"])
    with pytest.raises(TypeError, match="multiple values for argument 'grad'"):
        og.rmsprop_step(*arrays.values(), grad=arrays["grad"])
