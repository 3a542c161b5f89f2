"""The signatures that the rules give, the stubs that repeat them, and what callers rely on."""

import inspect
import pickle
import pydoc
import typing

import numpy as np
import pytest

import optim_gpu as og
import yogi
from optim_gpu.options import SHARED
from tools.stubs import ROOT, STUBS

#: The state that each step function takes by position, after `param` and `grad`.
STATES = {
    "adadelta": "square_avg acc_delta",
    "adafactor": "row_var col_var variance",
    "adagrad": "sum",
    "adam": "exp_avg exp_avg_sq max_exp_avg_sq",
    "adamax": "exp_avg exp_inf",
    "adamw": "exp_avg exp_avg_sq max_exp_avg_sq",
    "ademamix": "exp_avg exp_avg_sq exp_avg_slow",
    "asgd": "ax eta mu",
    "ftrl": "accumulator linear",
    "lamb": "exp_avg exp_avg_sq",
    "lars": "momentum_buffer",
    "lion": "exp_avg",
    "muon": "momentum_buffer",
    "nadam": "exp_avg exp_avg_sq mu_product",
    "normuon": "momentum_buffer second_momentum_buffer",
    "radam": "exp_avg exp_avg_sq",
    "rmsprop": "square_avg momentum_buffer grad_avg",
    "rowwiseadagrad": "sum",
    "rprop": "prev step_size",
    "schedulefreeadamw": "z exp_avg_sq lr_max weight_sum",
    "sgd": "momentum_buffer",
}
#: After `params` and `lr`, for the classes that torch lacks. tests/torch compares the others with torch's.
TORCH_ORDERS = {
    "AdEMAMix": "betas alpha t_alpha t_beta3 eps weight_decay",
    "FTRL": "lr_power initial_accumulator_value l1 l2 l2_shrinkage beta",
    "LAMB": "betas eps weight_decay",
    "FISTA": "l1 restart tol",
    "LARS": "momentum weight_decay nesterov trust_coefficient eps",
    "Lion": "betas weight_decay",
    "Prodigy": "betas beta3 eps weight_decay",
    "RowwiseAdagrad": "lr_decay weight_decay initial_accumulator_value eps",
    "ScheduleFreeAdamW": "betas eps weight_decay warmup_steps r weight_lr_power foreach",
}


@pytest.fixture
def ot():
    return pytest.importorskip("optim_gpu.torch", exc_type=ImportError)


def positional(target):
    return [x.name for x in inspect.signature(target).parameters.values() if x.kind is x.POSITIONAL_OR_KEYWORD]


def defaults(target):
    return {x.name: x.default for x in inspect.signature(target).parameters.values() if x.default is not x.empty}


@pytest.mark.parametrize("path", STUBS)
def test_a_stub_is_current(path):
    if "torch" in path:
        pytest.importorskip("torch")
    is_current = (ROOT / path).read_text(encoding="utf-8") == STUBS[path]()
    assert is_current, "run `make stubs`"


@pytest.mark.parametrize("rule", STATES)
def test_a_step_function_keeps_its_order_and_can_be_pickled(rule):
    function = getattr(og, f"{rule}_step")
    assert positional(function) == ["param", "grad", *STATES[rule].split()]
    assert function.__module__ == f"optim_gpu.rules.{og.rules._FILES[function.__name__]}"
    assert pickle.loads(pickle.dumps(function)) is function


def test_torch_classes_keep_their_orders(ot):
    torch = pytest.importorskip("torch")
    for name in ot.rules.__all__:
        order = TORCH_ORDERS[name].split() if name in TORCH_ORDERS else None
        if order or hasattr(torch.optim, name):
            expected = ["params", "lr", *order] if order else positional(getattr(torch.optim, name))
            assert positional(getattr(ot, name)) == expected


@pytest.mark.parametrize("rule", og.OptimizerType)
def test_a_class_names_every_option_and_takes_the_defaults_that_it_shows(rule):
    cls, weights = getattr(og, rule), np.ones((1, 1))
    assert positional(cls.__init__) == ["self", *positional(cls)] == ["self", "params", "lr"]
    assert defaults(cls).keys() == {"lr", "grads", *SHARED, *cls._rule.all_options}
    assert typing.get_type_hints(cls.__init__).keys() == {"params", "return", *defaults(cls)}
    assert cls(weights, **defaults(cls)).config() == cls(weights).config()


def test_a_function_takes_the_defaults_that_it_shows():
    og.sgd_step(param := np.ones(1), np.ones(1), **defaults(og.sgd_step))
    assert param == pytest.approx(0.999)


def test_help_shows_a_torch_classs_equations_and_options(ot):
    for cls in (getattr(ot, name) for name in ot.rules.__all__):
        text = pydoc.plaintext.docclass(cls).partition("Method resolution order")[0]
        described = {name for line in cls.__doc__.splitlines() for name in line.split(", ")}
        assert "p ← " in text
        assert described >= defaults(cls.__init__).keys() - {"lr", *cls._aliases}


def test_a_rule_of_ones_own_has_signatures():
    assert positional(yogi.yogi_step) == ["param", "grad", "m", "v"]
    for target in (yogi.Yogi, yogi.Yogi.__init__, yogi.yogi_step):
        assert defaults(target).items() >= {"lr": 1e-2, "eps": 1e-3, "clip_norm": None}.items()


def test_a_torch_class_of_ones_own_has_a_signature(ot):
    class Yogi(ot.Optimizer, rule=yogi.RULE):
        pass

    assert positional(Yogi) == ["params", "lr"]
    assert defaults(Yogi).items() >= {"eps": 1e-3, "clip_norm": None, "process_group": None}.items()


def test_a_constructor_of_ones_own_stays():
    class Halving(og.Optimizer):
        def __init__(self, params, rate):
            super().__init__(params, rate / 2)

    class Inheriting(Halving, rule=og.Rule("Inheriting", lr=1, cuda=None, formula=lambda *_: lambda grad: grad)):
        pass

    assert positional(Inheriting) == ["params", "rate"]
    assert Inheriting(np.ones(1), 1).lr == 0.5
