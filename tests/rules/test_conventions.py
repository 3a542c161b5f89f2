"""Other frameworks' numbers: recorded from the real ones where they install, else from their formulas."""

import json
from pathlib import Path

import numpy as np
import pytest

import optim_gpu as og

from ..model import Model
from ..support import assert_close, budget, host, ones, ulps
from ..table import Case

RECORDED = json.loads((Path(__file__).parents[1] / "fixtures/frameworks.json").read_text())
every_run = pytest.mark.parametrize(
    "run", RECORDED["runs"], ids=lambda run: "-".join([run["options"]["convention"], run["rule"], *run["options"]])
)
STEPS = len(RECORDED["rates"])


def follow(xp, rule, options):
    opt = getattr(og, rule)(weights := xp.array(RECORDED["start"]), **options)
    for grad, opt.lr in zip(RECORDED["grads"], RECORDED["rates"], strict=True):
        opt.step(xp.array(grad))
    return weights, opt


@every_run
def test_a_class_follows_the_real_framework(xp, run):
    assert_close(follow(xp, run["rule"], run["options"])[0], run["weights"], STEPS)
    if run["default_lr"]:
        assert getattr(og, run["rule"])(ones(xp), **run["options"]).lr == run["default_lr"]


@every_run
def test_a_function_follows_the_real_framework(xp, run):
    opt = follow(np, run["rule"], run["options"])[1]
    start = {"initial_accumulator_value": opt.param_groups[0].get("initial_accumulator_value", 0)}
    case = Case(run["rule"], run["options"], tuple(opt.state[0])[1:])
    weights = xp.array(RECORDED["start"])
    state = case._replace(options=start).new_state(xp, weights)
    for step, (grad, lr) in enumerate(zip(RECORDED["grads"], RECORDED["rates"], strict=True), 1):
        case.function(weights, xp.array(grad), state, step=step, lr=lr)
    assert_close(weights, run["weights"], STEPS)


def test_every_default_and_switch_shows_in_some_recorded_run():
    """Otherwise a wrong one could pass the tests above."""
    shows = {}
    for run in RECORDED["runs"]:
        rule, options = run["rule"], run["options"]
        theirs = follow(np, rule, options)[1].param_groups[0]
        for name, ours in follow(np, rule, options | {"convention": None})[1].param_groups[0].items():
            if name not in ("params", "convention") and ours != theirs[name]:
                error = ulps(follow(np, rule, options | {name: ours})[0], run["weights"], "float64")
                shows.setdefault((options["convention"], rule, name), []).append(error > 1000 * budget(STEPS))
    assert len(shows) > 30
    assert [key for key, found in shows.items() if not any(found)] == []


INSIDE = {"eps_in_sqrt": True}
UNRECORDED = {
    ("caffe2", "SGD"): {"lr_in_momentum": True},
    ("caffe2", "RMSprop"): {"rho": 0.9, "eps": 1e-5, "lr_in_momentum": True, **INSIDE},
    ("singa", "SGD"): {"lr_in_momentum": True},
    ("singa", "RMSprop"): {"rho": 0.95, "eps": 1e-8, **INSIDE},
    ("singa", "Adagrad"): {"eps": 1e-8, **INSIDE},
    ("nntrainer", "SGD"): {"lr": 1e-4},
    ("nntrainer", "RMSprop"): {"lr": 1e-3, "rho": 0.9, "eps": 1e-7},
    ("nntrainer", "Adam"): {"eps": 1e-7, "eps_hat": True},
}
RULES = ["SGD", "RMSprop", "Adam", "AdamW", "Adadelta", "Adagrad"]


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("convention", ["torch", "caffe2", "singa", "nntrainer", "tensorflow"])
def test_the_other_pairs_have_their_documented_defaults_or_are_refused(convention, rule):
    make, param = getattr(og, rule), np.ones(1)
    if convention == "torch" or (convention, rule) in UNRECORDED:
        expected = make(param, **UNRECORDED.get((convention, rule), {})).param_groups[0] | {"convention": convention}
        assert make(param, convention=convention).param_groups[0] == expected
    elif convention != "tensorflow" or rule == "AdamW":
        with pytest.raises(ValueError, match=f"convention: expected one that has {rule} .torch, .*'{convention}'"):
            make(param, convention=convention)


@pytest.mark.parametrize("rule", ["Adamax", "NAdam", "RAdam", "Lion", "LAMB"])
def test_the_other_rules_have_one_convention_each(rule):
    own, other = ("optax", "torch") if rule in ("Lion", "LAMB") else ("torch", "optax")
    assert og.create(rule, np.ones(1), convention=own).config() == og.create(rule, np.ones(1)).config() | {
        "convention": own
    }
    with pytest.raises(ValueError, match=f"expected one that has {rule} .{own}., found"):
        og.create(rule, np.ones(1), convention=other)


def test_a_function_takes_the_conventions_rate(xp):
    og.sgd_step(param := ones(xp), ones(xp), convention="keras")
    assert host(param) == pytest.approx(0.99)


def test_explicit_options_win_and_a_group_may_have_its_own_convention():
    groups = [{"params": np.ones(1)}, {"params": np.ones(1), "convention": "optax"}]
    opt = og.RMSprop(groups, convention="keras", rho=0.99, eps_in_sqrt=False)
    opt.add_param_group({"params": np.ones(1), "convention": "torch"})
    found = [[group[name] for name in ("lr", "eps", "rho", "eps_in_sqrt")] for group in opt.param_groups]
    assert found == [[1e-3, 1e-7, 0.99, False], [1e-2, 1e-8, 0.99, False], [1e-2, 1e-8, 0.99, False]]


def test_refusals():
    with pytest.raises(ValueError, match="found 'Keras'; did you mean 'keras'"):
        og.Adam(np.ones(1), convention="Keras")
    with pytest.raises(ValueError, match=r"amsgrad: .*optax"):
        og.AdamW(np.ones(1), convention="optax", amsgrad=True)
    opt = og.Adam(np.ones(1))
    opt.param_groups[0]["convention"] = "keras"
    with pytest.raises(ValueError, match="convention: expected it to stay None"):
        opt.step(np.ones(1))


@pytest.mark.parametrize("momentum", [0, 0.7])
@pytest.mark.parametrize("overwrite", [False, True])
def test_caffe2s_operator(xp, momentum, overwrite):
    square, buffer, lr = xp.zeros(6), xp.zeros(6), xp.zeros(1)
    v = b = np.zeros(6)
    for values, lr[0] in zip(np.array(RECORDED["grads"]), RECORDED["rates"], strict=True):
        grad = xp.array(values)
        out = grad if overwrite else xp.empty(6)
        og.rmsprop_step(None, grad, square, buffer, lr=lr, momentum=momentum, convention="caffe2", update_out=out)
        v = v + (1 - 0.9) * (values**2 - v)
        b = momentum * b + float(lr[0]) * values / np.sqrt(1e-5 + v)
        for found, expected in ((out, b), (buffer, b), (square, v), (grad, b if overwrite else values)):
            assert_close(found, expected, STEPS)


@pytest.mark.parametrize(
    ("make", "options", "expected"),
    [
        (og.SGD, {"momentum": 0.5}, [0.0975, 0.195, 0.2925, 0.39]),
        (og.SGD, {"momentum": 0.5, "nesterov": True}, [0.09675, 0.1935, 0.29025, 0.387]),
        (og.Adagrad, {}, [-0.0707039, 0.0292910, 0.1292901, 0.2292897]),
        (og.RMSprop, {"rho": 0.9}, [-0.4454252, -0.3455889, -0.2456192, -0.1456298]),
    ],
)
def test_the_set_up_of_singas_own_tests(xp, make, options, expected):
    opt = make(param := xp.array([0.1, 0.2, 0.3, 0.4]), 0.1, convention="singa", **options)
    for _ in range(2):
        opt.step(xp.array([0.01, 0.02, 0.03, 0.04]))
    assert host(param) == pytest.approx(expected, abs=5e-8)


def test_singas_sgd_with_all_of_its_parts(xp):
    factors, rates, momenta = {"w": 1, "b": 2}, RECORDED["rates"], [0.5, 0.9, 0, 0.9, 0.7]
    params = {name: xp.array(RECORDED["start"]) for name in factors}
    limits = {"weight_decay": 0.1, "clip_norm": 0.3, "clip_scope": "array"}
    opt = og.SGD(
        params, rates.__getitem__, momentum=momenta.__getitem__, lr_mult={"b": 2}, convention="singa", **limits
    )
    models = {name: Model(Case("SGD", {"lr_in_momentum": True, **limits}, ()), RECORDED["start"]) for name in factors}
    for step, grad in enumerate(np.array(RECORDED["grads"])):
        grads = {"w": grad} if step == 1 else {"w": grad, "b": -grad / 3}
        opt.step({name: xp.array(values) for name, values in grads.items()})
        for name, values in grads.items():
            models[name].step(values, lr=rates[step] * factors[name], momentum=momenta[step])
    for name, model in models.items():
        assert_close(params[name], model.param, STEPS)
