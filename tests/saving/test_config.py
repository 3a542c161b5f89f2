"""`create`, `from_config` and `config`."""

import json

import numpy as np
import pytest

import optim_gpu as og
from optim_gpu import schedules

from ..support import host, normal, ones
from ..table import AROUND, every_case


def through_json(opt):
    config = opt.config()
    assert json.loads(json.dumps(config, allow_nan=False)) == config
    return config


def named(xp=np):
    return {name: ones(xp) for name in "abc"}


@every_case
def test_from_config_makes_an_optimizer_that_takes_the_same_steps(xp, case):
    first, second, rng = ones(xp), ones(xp), np.random.default_rng(0)
    opt = case.optimizer(first, **AROUND)
    copy = og.from_config(through_json(opt), second)
    assert (type(copy), copy.config()) == (type(opt), opt.config())
    for _ in range(3):
        opt.step(grad := xp.array(8 * normal(rng, 3)))
        copy.step(grad)
    assert host(first).tobytes() == host(second).tobytes()


@pytest.mark.parametrize(
    "options",
    [
        {"lr": schedules.warmup(schedules.cosine(0.1, 90), 10), "weight_decay": schedules.linear(1, 0, 5)},
        {"lr": schedules.piecewise([2, 5], [3, 2, 1]), "momentum": schedules.exponential(0.9, 0.5, 7, True)},
        {"lr": schedules.warmup(0.1, 10), "momentum": schedules.constant(0.5), "nesterov": True},
        {"clip_norm": np.inf, "bounds": (-np.inf, 2), "skip_nonfinite": True, "convention": "keras"},
        {"lr_mult": {"b": 2}, "lr": np.float32(0.5), "maximize": np.True_, "bounds": [None, 1]},
    ],
)
def test_schedules_and_odd_values_come_back(options):
    params = named()
    opt = og.SGD(params, **options)
    assert og.from_config(through_json(opt), params).param_groups == opt.param_groups


def test_arrays_and_a_scaler_are_given_by_their_values(xp):
    opt = og.SGD(ones(xp), xp.array([0.5]), grad_scale=og.LossScaler(64, interval=5))
    opt.step(xp.full(3, np.inf, "float32"))
    config = through_json(opt)
    assert config["lr"] == 0.5
    assert config["grad_scale"] == {"type": "LossScaler", "scale": 32, "growth": 2, "backoff": 0.5, "interval": 5}
    assert og.from_config(config, ones(xp)).config() == config


@pytest.mark.parametrize("lr", [lambda step: 1, schedules.warmup(lambda step: 1, 5)])
def test_other_callables_are_refused(lr):
    with pytest.raises(TypeError, match=r"lr: expected one of og\.schedules"):
        og.SGD(np.ones(1), lr).config()


@pytest.mark.parametrize("regroup", [lambda groups: groups, lambda groups: [p for g in groups for p in g["params"]]])
def test_groups_and_their_edits_come_back(regroup):
    groups = [
        {"params": [np.ones(1)], "clip_scope": "array", "lr": 0.5},
        {"params": []},
        {"params": [np.ones(1), np.ones(1)], "weight_decay": 0},
    ]
    opt = og.AdamW(groups, clip_norm=2, lr_mult={2: 3})
    opt.param_groups[0]["lr"] = 0.25
    copy = og.from_config(through_json(opt), regroup(groups))
    assert (copy.param_groups, copy.config()) == (opt.param_groups, opt.config())


def test_a_written_group_needs_only_what_is_special():
    groups = [{"params": ["b"], "Weight Decay": "0", "beta2": 0.5}]
    opt = og.from_config({"type": "adamw", "beta1": 0.7, "param_groups": groups}, named())
    assert list(opt.state) == ["a", "c", "b"]
    assert [(g["weight_decay"], g["betas"]) for g in opt.param_groups] == [(0.01, (0.7, 0.999)), (0, (0.7, 0.5))]


def test_a_sequence_of_gradients_is_refused_once_groups_have_changed_the_order():
    config, grads = {"type": "sgd", "lr": 1, "param_groups": [{"params": "a"}]}, named()
    opt = og.from_config(config, params := named())
    for call in (opt.step, lambda listed: og.from_config(config, params, grads=listed)):
        with pytest.raises(TypeError, match="expected a dict by name"):
            call(list(grads.values()))
    opt.step(grads)
    og.from_config(config | {"param_groups": [{"params": "c"}]}, params).step(list(grads.values()))
    assert (params["a"] == -1).all()


def test_from_config_binds_gradients():
    og.from_config({"type": "sgd", "lr": 1}, param := np.ones(1), grads=np.ones(1)).step()
    assert param == 0


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ({" Learning Rate ": " 1E-3 ", "EPSILON": "1.e-7"}, {"lr": 1e-3, "eps": 1e-7}),
        (
            {"learningRate": "+.5", "weight-decay": "1e\N{MINUS SIGN}2\N{NO-BREAK SPACE}"},
            {"lr": 0.5, "weight_decay": 0.01},
        ),
        ({"beta_1": "0.8"}, {"betas": (0.8, 0.999)}),
        ({"b1": 0.5, "Beta2": "0.6"}, {"betas": (0.5, 0.6)}),
        *(({"betas": each}, {"betas": (0.8, 0.9)}) for each in ([0.8, "9e-1"], "(0.8, 0.9)", "[.8,.9]", "0.8 0.9")),
        *(({"AMSGrad": each}, {"amsgrad": True}) for each in (True, "True", " TRUE", "yes", "on", 1, "1")),
        *(({"bias_correction": each}, {"bias_correction": False}) for each in (False, "False", "no", "OFF", 0)),
        (
            {"clip_norm": ".inf", "clip_scope": " Array", "clip_value": "None"},
            {"clip_norm": np.inf, "clip_scope": "array"},
        ),
        ({"bounds": "(0, None)", "ema_decay": "null", "convention": None}, {"bounds": (0, None)}),
        ({"convention": "Keras", "backend": "NumPy"}, {"convention": "keras"}),
        ({"lr_mult": {"b": "2"}, "weight_decay": None}, {"lr_mult": {"b": 2}}),
        ({"lr": {"Type": "Cosine", "START": "1e-2", "steps": "1e4"}}, {"lr": schedules.cosine(0.01, 10_000)}),
        (
            {"lr": {"type": "piecewise", "boundaries": "10_000, 2e4", "values": ["1", 2, 3]}},
            {"lr": schedules.piecewise([10_000, 20_000], [1, 2, 3])},
        ),
    ],
)
def test_what_people_type(typed, meant):
    assert og.from_config({"TYPE": " adam ", **typed}, named()).config() == og.Adam(named(), **meant).config()


def test_torchs_alpha_is_rmsprops_rho_and_nothing_else():
    assert og.from_config({"type": "RMSProp", "alpha": "0.5"}, named()).config()["rho"] == 0.5
    with pytest.raises(ValueError, match="Adadelta has no option 'alpha'"):
        og.from_config({"type": "adadelta", "alpha": 0.5}, named())


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ({"lr": "0,001"}, "lr: .*'0,001', whose comma is ambiguous"),
        ({"lr": "1,5e-3"}, "comma is ambiguous"),
        *(
            ({"lr": text}, "lr: expected a number such as")
            for text in ("", "1e", "1 000", "10**-3", "1%", "0x10", "１")
        ),
        ({"lr": "nan"}, "lr: expected a finite"),
        ({"lr": True}, "lr: expected a finite"),
        ({"lr": None}, "lr: expected a finite"),
        ({"lr": [0.1]}, "lr: expected a finite"),
        *(({"betas": text}, "betas: expected two numbers") for text in ("0,9, 0,99", "0.9", "0,9 0,99", "")),
        ({"amsgrad": "maybe"}, "amsgrad: expected true or false"),
        ({"amsgrad": 2}, "amsgrad: expected true or false"),
        ({"lr": 1, "learning_rate": 1}, "lr: expected it once, found it as 'lr' and as 'learning_rate'"),
        ({"betas": [0.9, 0.9], "beta_1": 0.5}, "betas: expected it once"),
        ({"eps_hat": True, "torch_ref": True}, "eps_hat: expected it once"),
        ({"lerning_rate": 1}, "no option 'lerning_rate'; did you mean 'lr'"),
        ({"momentum": 0.9}, "Adam has no option 'momentum'; help"),
        ({"params": ["a"]}, "no option 'params'"),
        ({"clipnorm": 1}, "Keras's limits each array"),
        ({"decay": 0.1}, "may mean rho, weight_decay or a falling lr"),
        ({"decay_rate": 0.5}, "expected both or neither"),
        ({"Type": "sgd"}, "expected one key 'type'"),
        ({"type": "adma"}, "type: expected one of SGD, .*did you mean 'Adam'"),
        ({"type": None}, "type: expected one of"),
        ({"clip_scope": "layer"}, "clip_scope: expected one of global, array"),
        ({"lr": {"start": 1}}, "lr: expected one key 'type'"),
        ({"lr": {"type": "cosine", "start": 1}}, "lr: .*'steps'"),
        ({"lr": {"type": "cosine", "start": 1, "steps": "10.000"}}, "lr: steps: .*point is ambiguous"),
        ({"lr": {"type": "cosine", "start": 1, "step": 5}}, "did you mean 'steps'"),
        ({"lr_mult": [["a", 1], ["a", 2]]}, "each key once"),
        ({"param_groups": [{"params": ["a"]}, {"params": ["a"]}]}, r"param_groups\[1\]: .*no other group has"),
        ({"param_groups": [{"lr": 1}]}, "expected under 'params'"),
        ({"param_groups": [{"params": "a", "skip_nonfinite": True}]}, "option of the whole optimizer"),
        ({"param_groups": "a"}, "expected a list of dicts"),
    ],
)
def test_what_is_ambiguous_or_unknown_is_refused_with_its_cause(typed, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        og.from_config({"type": "adam", **typed}, named())


def test_groups_may_not_renumber_parameters_or_drop_an_option():
    config, a, b = {"type": "sgd", "param_groups": [{"params": [0]}]}, np.ones(1), np.ones(1)
    with pytest.raises(ValueError, match="positions in their order"):
        og.from_config(config, [a, b])
    with pytest.raises(ValueError, match="momentum: expected it in the configuration"):
        og.from_config(config, [{"params": a, "momentum": 0.5}])


def test_no_text_is_evaluated(tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    for name in og.Adam(named()).config():
        with pytest.raises(ValueError, match=name):
            og.from_config({"type": "adam", name: code}, named())
    assert not list(tmp_path.iterdir())


def test_create_takes_every_rule_by_any_name():
    public = [getattr(og, name) for name in og.__all__]
    classes = {each for each in public if isinstance(each, type) and og.Optimizer in each.__bases__}
    for spell in (lambda kind: kind, str.upper, lambda kind: f" {kind.lower()} "):
        assert {type(og.create(spell(kind), np.ones((1, 1)))) for kind in og.OptimizerType} == classes


def test_nntrainers_properties(xp):
    properties = "Learning_Rate = 0.1 | beta1=0.8|BETA2=0.9|", "epsilon=1E-3", "decay_rate=0.5 | decay_steps=2"
    opt = og.create(og.OptimizerType.ADAM, param := ones(xp), *properties, convention="nntrainer", grads=ones(xp))
    expected = og.Adam(ones(xp), schedules.exponential(0.1, 0.5, 2), betas=(0.8, 0.9), eps=1e-3, convention="nntrainer")
    assert opt.config() == expected.config()
    opt.step()
    assert host(param) == pytest.approx(1 - 0.1 / (1 + 1e-3 / 0.1**0.5))
    assert opt.lr == pytest.approx(0.1 * 0.5**0.5)


@pytest.mark.parametrize(("text", "hat"), [("torch_ref=true", False), ("torch_ref=False", True), ("", True)])
def test_torch_ref_turns_eps_hat_off(text, hat):
    assert og.create("adam", np.ones(1), text, "convention=nntrainer").config()["eps_hat"] is hat


def test_decay_starts_from_the_conventions_rate():
    assert og.create("sgd", np.ones(1), "decay_rate=0.5|decay_steps=1", convention="nntrainer").lr == 1e-4


@pytest.mark.parametrize(
    ("properties", "cause"),
    [
        (["lr"], "expected key=value"),
        (["=1"], "expected key=value"),
        (["lr=1, eps=2"], "with | between"),
        (["lr="], "lr: expected a number"),
        (["eps=1"], "eps: expected it once"),
        ([0.1], "expected strings of key=value"),
        (["decay_rate=-1|decay_steps=2"], "make no schedule"),
    ],
)
def test_bad_properties_are_refused(properties, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        og.create("adam", np.ones(1), *properties, eps=1)


def test_an_unknown_option_gets_the_nearest_name_and_no_list():
    with pytest.raises(ValueError, match="no option 'clip_norm_max'; the nearest name is 'clip_norm'") as caught:
        og.from_config({"type": "adam", "clip_norm_max": 1}, np.ones(1))
    assert "weight_decay" not in str(caught.value)
