"""A message names the option that was meant, or else only the nearest name."""

import numpy as np
import pytest

import optim_gpu as og
from optim_gpu.formats import STATE_FORMATS
from optim_gpu.options import CONVENTIONS
from optim_gpu.options.names import OTHER_NAMES


def messages(rule, name):
    """Of the class and of `from_config`, unless that accepts the name."""
    with pytest.raises(TypeError) as caught:
        rule(np.ones(1), **{name: 0.5})
    yield str(caught.value)
    try:
        og.from_config({"type": rule.__name__, name: 0.5}, np.ones(1))
    except ValueError as error:
        yield str(error)


@pytest.mark.parametrize(
    ("rule", "name", "meant"),
    [
        *((og.Adam, name, "clip_norm") for name in ("grad_clip", "max_grad_norm", "clipnorm", "clip_nrom")),
        *((og.Adam, name, "rounding") for name in ("kahan_sum", "master_weights", "bf16_stochastic_round")),
        *((og.Adam, name, "weight_decay") for name in ("wd", "WeightDecay", "weight_dekay", "weight_decays")),
        (og.Adam, "base_lr", "lr"),
        (og.Adam, "b1", "betas"),
        (og.Adam, "esp", "eps"),
        (og.Adam, "optim_bits", "state_dtype"),
        (og.Adam, "adam_w_mode", "decoupled_weight_decay"),
        (og.Adam, "correct_bias", "bias_correction"),
        (og.RMSprop, "rms_decay", "rho"),
        (og.Adagrad, "lr_decai", "lr_decay"),
    ],
)
def test_the_right_name_is_given(rule, name, meant):
    assert all(f"did you mean {meant!r}?" in message for message in messages(rule, name))


UNLIKE = (
    "rms_decay lr_decay lr_min momentum2 fused correct_bias minimize speed l1 eps2 grad_norm lr_max ema momentum_decay"
)


@pytest.mark.parametrize("name", UNLIKE.split())
def test_a_name_with_another_meaning_is_not(name):
    assert not any("did you mean" in message for message in messages(og.SGD, name))


@pytest.mark.parametrize("name", ["AdaBelief", "Shampoo", "Adan", "LARC"])
def test_nor_is_another_rule(name):
    with pytest.raises(ValueError, match=f"found '{name}'$"):
        og.create(name, np.ones(1))


def test_every_name_in_the_table_leads_to_one_of_ours():
    options = {name for rule in og.OptimizerType for name in og.create(rule, np.ones((1, 1))).config()}
    assert {each.ours for each in OTHER_NAMES.values()} <= {
        None,
        "beta1",
        "beta2",
        "beta3",
        "float16",
        *options,
        *CONVENTIONS,
        *STATE_FORMATS,
    }


def test_a_key_of_the_wrong_kind_says_how_parameters_are_known():
    with pytest.raises(ValueError, match="have no names: pass a dict"):
        og.SGD([np.ones(1)], lr_mult={"w": 2})
    with pytest.raises(ValueError, match="go by name, such as 'w'"):
        og.SGD({"w": np.ones(1)}, lr_mult={0: 2})


def in_torch(name, **options):
    torch = pytest.importorskip("torch")
    return getattr(pytest.importorskip("optim_gpu.torch"), name)([torch.ones(1, requires_grad=True)], **options)


def edit_a_group(**options):
    opt = og.Adam(np.ones(1))
    opt.param_groups[0].update(options)
    opt.step(np.ones(1))


PLACES = {
    "class": lambda **options: og.Adam(np.ones(1), **options),
    "group": lambda **options: og.Adam([{"params": np.ones(1), **options}]),
    "added group": lambda **options: og.Adam([]).add_param_group({"params": np.ones(1), **options}),
    "edited group": edit_a_group,
    "function": lambda **options: og.sgd_step(np.ones(1), np.ones(1), **options),
    "MuonAdamW": lambda **options: og.MuonAdamW(np.ones(1), **options),
    "adamw": lambda **options: og.MuonAdamW(np.ones(1), adamw=options),
    "LBFGS": lambda **options: og.LBFGS(np.ones(1), **options),
    "minimize": lambda **options: og.minimize(lambda x: (0, x), np.ones(1), **options),
    "torch": lambda **options: in_torch("AdamW", **options),
    "torch's MuonAdamW": lambda **options: in_torch("MuonAdamW", **options),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("box_bounds", "the nearest name is 'bounds', which may mean something else"),
        ("xyz", r"help\(\) on the class lists the options"),
    ],
)
def test_an_unknown_option_gets_the_nearest_name_and_no_list(place, name, advice):
    with pytest.raises(TypeError, match=f"has no option '{name}'; {advice}$"):
        PLACES[place](**{name: 1})
