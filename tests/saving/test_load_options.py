"""Whose options hold after a load."""

import numpy as np
import pytest

import optim_gpu as og
from optim_gpu.arrays.dtypes import named

from ..support import everything, host, ones

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def saved_run(xp=np, **options):
    opt = og.SGD(ones(xp, 1), **{"lr": 1} | options)
    opt.step(ones(xp, 1))
    return opt.state_dict()


def test_the_chosen_options_that_a_load_replaces_are_listed(xp):
    opt = og.SGD(param := 6 * ones(xp, 1), 1, clip_norm=1, ema_decay=0.75)
    with pytest.warns(UserWarning, match=r"replace clip_norm=1.0 by None, ema_decay=0.75 by None\. .*options=False"):
        opt.load_state_dict(saved_run(xp))
    opt.step(2 * ones(xp, 1))
    assert host(param) == 4


@pytest.mark.parametrize(
    ("choose", "name"),
    [
        (lambda param: og.SGD([{"params": param, "weight_decay": 0.5}]), "weight_decay"),
        (lambda param: og.SGD(param, momentum=0), "momentum"),
        (lambda param: og.SGD(param, grad_scale=8), "grad_scale"),
        (lambda param: og.SGD(param, skip_nonfinite=True), "skip_nonfinite"),
        (lambda param: setattr(opt := og.SGD(param, 1), "lr", 0.5) or opt, "lr"),
        (lambda param: (opt := og.SGD(param)).param_groups[0].update(maximize=True) or opt, "maximize"),
    ],
)
def test_an_option_is_chosen_wherever_it_was_stated(choose, name):
    with pytest.warns(UserWarning, match=f"replace {name}=[^,]*If you meant"):
        choose(ones(np, 1)).load_state_dict(saved_run(momentum=0.5))


def test_a_plain_resume_and_options_that_were_left_out_give_no_warning():
    source = og.SGD(np.ones(1), 1, momentum=0.5)
    source.lr = 0.25
    for target in (og.SGD(np.ones(1), 1, momentum=0.5), og.SGD(np.ones(1))):
        target.load_state_dict(source.state_dict())
        assert (target.lr, target.momentum) == (0.25, 0.5)


def test_options_false_keeps_them_all(xp, tmp_path):
    pytest.importorskip("safetensors")
    source = og.SGD(ones(xp, 1), 1, momentum=0.5)
    source.step(ones(xp, 1))
    source.save(tmp_path / "opt")
    opt = og.SGD(param := 6 * ones(xp, 1), lr := xp.array(2.0), momentum=0.25, clip_norm=1, ema_decay=0.75)
    config = opt.config()
    opt.load(tmp_path / "opt", options=False)
    opt.step(2 * ones(xp, 1))
    assert (opt.config(), opt.state[0]["step"], float(lr)) == (config, 2, 2)
    assert [host(param), host(opt.state[0]["ema"])] == pytest.approx([3.5, 3.5], abs=1e-5)


def test_options_false_takes_other_groups_and_a_scalers_state():
    source = og.SGD({"a": np.ones(1), "b": np.ones(1)}, grad_scale=og.LossScaler(8))
    source.step({"a": np.full(1, np.inf)})
    for scaler in (og.LossScaler(interval=5), None):
        opt = og.SGD([{"params": {name: np.ones(1)}} for name in "ba"], og.schedules.linear(0, 4, 4), grad_scale=scaler)
        opt.load_state_dict(source.state_dict(), options=False)
        assert opt.lr == 1
        assert scaler is None or (scaler.scale, scaler.interval) == (4, 5)


FORMATS = [{}, {"state_dtype": "int8"}, {"state_dtype": "bfloat16", "rounding": "stochastic"}]


@pytest.mark.parametrize("saved", FORMATS)
@pytest.mark.parametrize("live", FORMATS)
def test_options_false_converts_the_state_to_the_live_formats(xp, saved, live):
    pytest.importorskip("ml_dtypes")
    weights, grad = (xp.asarray(np.linspace(1, 2, 40).astype(named("bfloat16"))) for _ in range(2))
    source, target, alike = (
        og.NAdam(each, **x) for each, x in ((weights, saved), (weights, live), (grad.copy(), live))
    )
    source.step(grad), alike.step(grad)
    target.load_state_dict(source.state_dict(), options=False)
    for name in ("exp_avg", "exp_avg_sq", "mu_product"):
        assert target.state[0][name].dtype == alike.state[0][name].dtype
        assert host(target.full_precision(0, name)) == pytest.approx(host(source.full_precision(0, name)), rel=2**-7)
    if "rounding" not in saved | live:
        assert host(target.full_precision(0)) == pytest.approx(host(source.full_precision(0)), abs=2**-14)
    target.step(grad)
    assert set(target.state[0]) == set(alike.state[0])


def test_what_does_not_fit_still_changes_nothing():
    opt = og.SGD(np.ones(2))
    before = everything(opt)
    with pytest.raises(ValueError, match="shape"):
        opt.load_state_dict(saved_run(), options=False)
    with pytest.raises(TypeError, match="options: expected True or False"):
        opt.load_state_dict(opt.state_dict(), options="no")
    assert everything(opt) == before


MEANINGS = [
    (og.SGD, {"momentum": 0.5}, "lr_in_momentum", True),
    (og.SGD, {"momentum": 0.5, "convention": "keras"}, "lr_in_momentum", False),
    (og.RMSprop, {"momentum": 0.5}, "lr_in_momentum", True),
    (og.FTRL, {}, "lr_power", -0.25),
    (og.Prodigy, {}, "d0", 1e-3),
]


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(("rule", "options", "name", "value"), MEANINGS)
def test_options_false_refuses_state_that_would_change_its_meaning(rule, options, name, value, strict):
    source, opt = rule(np.ones(1), **options), rule(np.ones(1), **options | {name: value})
    opt.load_state_dict(source.state_dict(), options=False)  # It has no state yet.
    source.step(np.ones(1))
    before = everything(opt)
    with pytest.raises(ValueError, match=f"{name}: expected the saved .* means something else"):
        opt.load_state_dict(source.state_dict(), options=False, strict=strict)
    assert everything(opt) == before


def test_a_partial_load_refuses_to_put_two_meanings_into_one_group():
    groups = [{"params": {"a": np.ones(1)}}, {"params": {"b": np.ones(1)}, "lr_in_momentum": True}]
    (source := og.SGD(groups, momentum=0.5)).step([np.ones(1)] * 2)
    with pytest.raises(ValueError, match="lr_in_momentum: expected the saved True for 'b'"):
        og.SGD({"a": np.ones(1), "b": np.ones(1)}).load_state_dict(source.state_dict(), strict=False)


def test_without_momentum_no_state_depends_on_lr_in_momentum():
    (source := og.RMSprop(np.ones(1))).step(np.ones(1))
    (opt := og.RMSprop(np.ones(1), convention="keras")).load_state_dict(source.state_dict(), options=False)
    assert opt.state[0]["square_avg"] == source.state[0]["square_avg"]


@pytest.mark.parametrize(
    ("rule", "options", "name", "value"), [*MEANINGS, (og.Rprop, {}, "lr", 0.5), (og.Rprop, {}, "lr_mult", 0)]
)
def test_an_edit_that_the_state_would_ignore_or_be_misread_under_is_refused(rule, options, name, value):
    opt = rule(np.ones(1), grads=np.ones(1), **options)
    opt.step()
    before, old, cause = everything(opt), getattr(opt, name), f"{name}: expected it to stay .*reset"
    with pytest.raises(ValueError, match=cause):
        setattr(opt, name, value)
    opt.param_groups[0][name] = value
    with pytest.raises(ValueError, match=cause):
        opt.step()
    opt.param_groups[0][name] = old
    assert everything(opt) == before
    opt.reset()
    setattr(opt, name, value)
    opt.step()
    assert opt.config()[name] == value
