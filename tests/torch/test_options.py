"""Options as attributes, and in the forms that other libraries leave in `param_groups`."""

import numpy as np
import pytest
import torch

import optim_gpu.torch as ours

from .support import assert_agree, in_torch, pair, parameters, run, stateful, through_a_file

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [("weight_decay", 0.5, 0.55), ("clip_norm", 2, 0.8), ("maximize", True, 1.4), ("lr", 0.2, 0.2)],
)
def test_an_assignment_changes_the_next_step(name, value, expected, device):
    w, other, later = (torch.ones(1, device=device) for _ in range(3))
    opt = ours.SGD([{"params": [other]}, {"params": [w]}], 0.1)
    w.grad = torch.zeros_like(w)
    opt.step()
    setattr(opt, name, value)
    opt.add_param_group({"params": [later]})
    w.grad.fill_(4)
    opt.step()
    assert (getattr(opt, name), w.item()) == (value, pytest.approx(expected, abs=1e-6))


def test_attributes_have_torchs_names_and_refuse_what_a_step_would():
    opt = ours.RMSprop(parameters("cpu"), convention="keras")
    opt.alpha = 0.5
    assert (opt.alpha, opt.eps_in_sqrt, opt.clip_norm, opt.skip_nonfinite) == (0.5, True, None, False)
    assert not hasattr(opt, "grad_scale")
    before = dict(opt.param_groups[0])
    for name, value in (("alpha", 2), ("convention", "torch"), ("backend", "numpy"), ("process_group", None)):
        with pytest.raises(ValueError, match=name):
            setattr(opt, name, value)
    assert opt.param_groups[0] == before


def test_a_subclass_keeps_a_name_that_its_constructor_assigns():
    class Mine(ours.SGD):
        def __init__(self, params):
            super().__init__(params, 0.25)
            self.lr, self.clip_norm = "mine", 1e-9

    opt = Mine([w := torch.ones(1)])
    w.grad, opt.clip_norm = torch.ones(1), 1e-8
    opt.step()
    assert (opt.lr, opt.clip_norm, w.item()) == ("mine", 1e-8, 0.75)


@pytest.mark.parametrize("sequence", [np.array, torch.tensor])
def test_a_pair_may_be_an_array_wherever_it_is_given(sequence):
    a, b, c, _ = parameters("cpu")
    opt = ours.Adam([{"params": a}, {"params": b, "betas": sequence([0.5, 0.5])}], betas=sequence([0.25, 0.5]))
    opt.add_param_group({"params": c, "bounds": sequence([0.0, 1.0])})
    groups = through_a_file(opt.state_dict())["param_groups"]
    assert [groups[0]["betas"], groups[1]["betas"], groups[2]["bounds"]] == [(0.25, 0.5), (0.5, 0.5), (0, 1)]
    opt.param_groups[0]["betas"] = sequence([0.75, 0.5])
    run(opt, steps=1)
    assert torch.equal(opt.state[a]["exp_avg"], a.grad / 4)


@in_torch
@pytest.mark.parametrize("key", ["lr", "weight_decay", "momentum"])
def test_a_scheduler_may_take_a_value_below_zero(name, key, device):
    both = pair(name, device, lr=0.1, weight_decay=0.1, **stateful(name))
    for step, value in enumerate((0.1, -1e-3, -0.1)):
        for opt in both:
            opt.param_groups[0][key] = value
            opt.load_state_dict(opt.state_dict())
        run(*both, steps=[step])
    assert_agree(*both, 3)
    if key in both[1].defaults:
        with pytest.raises(ValueError, match=f"{key}: expected a finite number >= 0"):
            getattr(ours, name)(parameters(device), **{key: -1e-3})


@pytest.mark.parametrize("group", [{"lr": 0.01, "lr_mult": 0.1}, {"lr_mult": 0.1, "wd_mult": 1.0}])
def test_a_factor_that_is_in_the_rate_already_gets_one_warning(group):
    a, b, *_ = parameters("cpu")
    with pytest.warns(UserWarning, match=r"param_groups\[1\]: .*lr_mult.*applied twice"):
        opt = ours.SGD([{"params": a}, {"params": b, **group}], 0.1)
    run(opt, steps=2)


def test_a_factor_that_a_scheduler_multiplies_in_gets_it_too():
    a, b, *_ = parameters("cpu")
    run(opt := ours.SGD([{"params": a}, {"params": b, "lr_mult": 0.5}], 0.1), steps=1)
    for group in opt.param_groups:
        group["lr"] = 0.07 * group.get("lr_mult", 1)
    with pytest.warns(UserWarning, match="applied twice"):
        opt.step()


def test_factors_by_name_need_named_parameters():
    with pytest.raises(ValueError, match=r"no names: .*named_parameters\(\)"):
        ours.SGD(parameters("cpu"), lr_mult={"bias": 2})


def test_a_subclasss_method_may_note_an_option_or_set_one():
    class Logged(ours.SGD):
        def step(self):
            self.lr, self.maximize = self.param_groups[0]["lr"], True
            super().step()

    opt = Logged([{"params": [torch.ones(1)]}, {"params": [w := torch.ones(1)], "lr": 0.25}], 0.5)
    w.grad = torch.ones(1)
    opt.step()
    assert w.item() == 1.25
