"""`from_config` on the blocks that other frameworks write."""

import numpy as np
import pytest

import optim_gpu as og

#: What Keras 3 writes for every optimizer.
KERAS = {"name": "adam", "learning_rate": 0.25, "weight_decay": None, "use_ema": False, "ema_momentum": 0.99}
KERAS |= dict.fromkeys(["clipnorm", "global_clipnorm", "clipvalue", "ema_overwrite_frequency", "loss_scale_factor"])
KERAS |= {"gradient_accumulation_steps": None}
KERAS_ADAM = KERAS | {"type": "Adam", "beta_1": 0.5, "beta_2": 0.999, "epsilon": 1e-7, "amsgrad": False}


def config(mapping):
    return og.from_config(mapping, np.ones((1, 1), "float32")).config()


def ours(rule, **options):
    return rule(np.ones((1, 1), "float32"), **options).config()


@pytest.mark.parametrize(
    ("theirs", "meant"),
    [
        ({}, {}),
        ({"clipnorm": 2.0}, {"clip_norm": 2, "clip_scope": "array"}),
        ({"global_clipnorm": "2", "clipnorm": "null"}, {"clip_norm": 2}),
        ({"clipvalue": 2.0, "weight_decay": 0.5}, {"clip_value": 2, "weight_decay": 0.5}),
        ({"use_ema": True, "loss_scale_factor": 8}, {"ema_decay": 0.99, "grad_scale": 8}),
        ({"jit_compile": True, "convention": None}, {"convention": None}),
    ],
)
def test_a_keras_block_brings_its_convention(theirs, meant):
    usual = {"lr": 0.25, "betas": (0.5, 0.999), "eps": 1e-7, "convention": "keras"}
    assert config(KERAS_ADAM | theirs) == ours(og.Adam, **usual | meant)


def test_a_keras_rule_whose_formula_we_lack_needs_a_word():
    with pytest.raises(ValueError, match="add convention: None"):
        config(KERAS | {"type": "Nadam"})
    assert config(KERAS | {"type": "Nadam", "convention": None}) == ours(og.NAdam, lr=0.25)


@pytest.mark.parametrize("rule", [each for each in og.OptimizerType if "torch" in getattr(og, each)._rule.conventions])
def test_torchs_defaults(rule):
    torch = pytest.importorskip("torch", "2.9" if rule == "Muon" else None)
    options = {"lr": 0.25} | ({} if rule == "Rprop" else {"weight_decay": 0.5})
    theirs = getattr(torch.optim, rule)([torch.ones(1, 1)], **options, **{} if rule == "Muon" else {"foreach": True})
    assert config({"type": rule, **theirs.defaults}) == ours(getattr(og, rule), **options)


@pytest.mark.parametrize(
    ("rule", "theirs", "meant"),
    [
        (og.Adam, {"weight_decay": "3e-7"}, {"weight_decay": 3e-7, "decoupled_weight_decay": True}),
        (og.Adam, {"adam_w_mode": False, "torch_adam": True, "betas": [0.5, 0.75]}, {"betas": (0.5, 0.75)}),
        (og.AdamW, {"adam_w_mode": False}, {"weight_decay": 0}),
        (og.AdamW, {"torch_adam": True, "fused": True}, {}),
        (og.Lion, {}, {"weight_decay": 0, "betas": (0.9, 0.999)}),
        (og.SGD, {"momentum": 0.5}, {"momentum": 0.5}),
    ],
)
def test_a_deepspeed_block_brings_its_decay(rule, theirs, meant):
    assert config({"type": rule.__name__, "params": {"lr": 0.25, **theirs}}) == ours(rule, lr=0.25, **meant)


@pytest.mark.parametrize(
    ("block", "causes"),
    [
        (
            KERAS_ADAM | {"gradient_accumulation_steps": 4, "ema_overwrite_frequency": 9, "learning_rate": {"a": 1}},
            ["gradient_accumulation_steps", "ema_overwrite_frequency", "lr: expected one key 'type'"],
        ),
        (
            {"type": "Lamb", "params": {"lr": "auto", "eps": "auto", "max_coeff": 1, "min_coeff": 0}},
            ["trust ratio", "lr: expected", "eps: expected", "'max_coeff'", "'min_coeff'"],
        ),
        ({"type": "Adam", "lr": -1, "eps": "-1", "foo": 1}, ["lr: expected", "eps: expected", "'foo'"]),
        ({"type": "SGD", "differentiable": True, "wd": 1, "foo": 1}, ["differentiable", "'weight_decay'", "'foo'"]),
    ],
)
def test_all_that_stands_in_the_way_is_listed_at_once(block, causes):
    with pytest.raises(ValueError, match=f"has {len(causes)} problems") as caught:
        config(block)
    assert [cause for cause in causes if cause not in str(caught.value)] == []


@pytest.mark.parametrize(
    ("name", "theirs", "meant"),
    [("state_dtype", "BF16", "bfloat16"), ("convention", "PyTorch", "torch"), ("convention", "tf", "tensorflow")],
)
def test_usual_spellings_of_values(name, theirs, meant):
    assert config({"type": "adam", name: theirs})[name] == meant
    with pytest.raises(ValueError, match=f"did you mean '{meant}'"):
        ours(og.Adam, **{name: theirs})


@pytest.mark.parametrize(
    ("rule", "theirs", "meant"),
    [
        (og.Adam, {}, {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "decoupled_weight_decay": True}),
        (og.Adagrad, {}, {"lr": 1e-2, "eps": 1e-10, "weight_decay": 0}),
        (og.Lion, {}, {"lr": 1e-3, "betas": (0.9, 0.999), "weight_decay": 0}),
        (og.Lion, {"learning_rate": 0.5, "betas": [0.5, 0.75]}, {"lr": 0.5, "betas": (0.5, 0.75), "weight_decay": 0}),
        (og.Muon, {}, {"lr": 0.02, "momentum": 0.95, "weight_decay": 0}),
        (og.Muon, {"lr": 0.25, "weight_decay": 0.5}, {"lr": 0.25, "weight_decay": 0.5}),
        (og.Muon, {"lr": 1, "muon_lr": 0.5, "adam_lr": 2, "betas": [0, 0], "eps": 1}, {"lr": 0.5, "weight_decay": 0}),
    ],
)
def test_a_deepspeed_block_has_the_defaults_of_its_classes(rule, theirs, meant):
    assert config({"type": rule.__name__, "params": theirs}) == ours(rule, **meant)


KERAS_2 = {"name": "mine", "learning_rate": 0.25, "decay": 0.0}


@pytest.mark.parametrize(
    ("rule", "theirs", "meant"),
    [
        (og.Adam, {name: value for name, value in KERAS_ADAM.items() if name != "type"}, {"betas": (0.5, 0.999)}),
        (og.Adam, KERAS_2 | {"beta_1": 0.5, "epsilon": 1e-7, "amsgrad": False}, {"betas": (0.5, 0.999)}),
        (og.SGD, KERAS_2 | {"momentum": 0.5, "clipnorm": 2}, {"momentum": 0.5, "clip_norm": 2, "clip_scope": "array"}),
        (og.RMSprop, KERAS_2 | {"momentum": 0.5}, {"momentum": 0.5}),
        (og.RMSprop, KERAS_2 | {"momentum": 0.0}, {"eps_in_sqrt": False}),
        (og.Adagrad, KERAS_2, {"eps_in_sqrt": False}),
        (og.Adagrad, KERAS, {}),
    ],
)
def test_what_keras_saves_gives_its_optimizer(rule, theirs, meant):
    name, expected = rule.__name__, ours(rule, lr=0.25, convention="keras", **meant)
    assert config({"type": name, **theirs}) == expected
    assert config({"class_name": f"Custom>{name}", "config": theirs}) == expected
    saved = {"module": "keras.optimizers", "class_name": name, "config": theirs, "registered_name": None}
    assert config(saved) == expected


def test_a_saved_keras_optimizer_has_keras_defaults_and_no_falling_rate():
    assert config({"class_name": "SGD", "config": {}}) == ours(og.SGD, convention="keras")
    with pytest.raises(ValueError, match=r"decay: expected 0, found 0\.5"):
        config({"class_name": "SGD", "config": KERAS_2 | {"decay": 0.5}})
