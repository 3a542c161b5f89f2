"""Options as attributes, and in the forms that other libraries leave in `param_groups`."""

import copy
from functools import partial

import numpy as np
import pytest
import torch

import optim_gpu.torch as ours

from .support import assert_agree, in_torch, pair, parameters, run, stateful, through_a_file, weights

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


def test_an_option_in_which_the_groups_differ_cannot_be_assigned():
    a, b, *_ = parameters("cpu")
    opt = ours.SGD([{"params": a}, {"params": b, "lr": 1e-3, "clip_value": 1}], 1)
    for name in ("lr", "clip_value"):
        with pytest.raises(ValueError, match=f"{name}: .*param_groups"):
            setattr(opt, name, 0.5)
    assert [group["lr"] for group in opt.param_groups] == [1, 1e-3]


def with_own_factor(**options):
    w, other = torch.ones(1), torch.ones(1)
    w.grad = torch.ones(1)
    return ours.SGD([{"params": [other]}, {"params": [w], "lr": 5e-3, "lr_mult": 10}], 5e-4, **options)


@pytest.mark.parametrize(("lr_mult", "expected"), [(None, 0.995), (1, 0.95), (2, 0.95)])
@pytest.mark.parametrize("copied", [lambda opt: opt, copy.deepcopy])
def test_the_constructor_says_whose_a_groups_factor_is(lr_mult, expected, copied):
    opt = copied(with_own_factor(lr_mult=lr_mult))
    opt.load_state_dict(opt.state_dict())
    (w := weights(opt)[1]).grad = torch.ones(1)
    opt.step()
    assert w.item() == pytest.approx(expected)
    assert [group.get("lr_mult", "none") for group in opt.param_groups] == [2 if lr_mult == 2 else "none", 10]


def test_a_factor_that_nobody_has_claimed_is_refused_wherever_it_comes():
    refused = partial(pytest.raises, ValueError, match=r"param_groups\[\d\]: lr_mult: .*lr_mult=None.*lr_mult=1")
    with refused():
        with_own_factor()
    run(opt := ours.SGD([{"params": parameters("cpu"), "lr_mult": 1.0}]), steps=1)
    with refused():
        opt.add_param_group({"params": [torch.ones(1)], "lr_mult": 0.1})
    opt.param_groups[0]["lr_mult"] = 0.5
    for _ in range(2):
        with refused():
            opt.step()


@pytest.mark.parametrize("how", ["assigned", "loaded"])
def test_a_factor_that_is_assigned_or_loaded_applies(how):
    opt, w = ours.SGD(params := [torch.ones(1)], 1), params[0]
    if how == "assigned":
        opt.lr_mult = 0.5
    else:
        opt.load_state_dict(ours.SGD([torch.ones(1)], 1, lr_mult=0.5).state_dict())
    w.grad = torch.ones(1)
    opt.step()
    assert w == 0.5


@pytest.mark.parametrize("name", ["lr_mult", "bounds"])
def test_options_by_parameter_stay_through_a_load_that_lacks_them(name):
    w = torch.ones(1)
    opt, w.grad = ours.SGD([w], 1, **{name: {w: 0.5} if name == "lr_mult" else ({w: 0.5}, None)}), torch.ones(1)
    opt.load_state_dict(torch.optim.SGD([torch.ones(1)], 1).state_dict())
    opt.step()
    assert w == 0.5


@pytest.mark.parametrize("wrap", [False, True])
def test_a_new_clip_norm_keeps_the_plan_and_may_return_with_another_edit(wrap, work):
    w = torch.zeros(1)
    opt = ours.Combined(ours.SGD([w], 1), clip_norm=1.0) if wrap else ours.SGD([w], 1, clip_norm=1.0)
    w.grad = torch.full((1,), 8.0)
    opt.step()
    plans = work["plans"]
    for opt.clip_norm in (2.0, 4.0):
        opt.step()
    assert work["plans"] == plans
    opt.param_groups[0].update(maximize=True, clip_norm=1.0)
    opt.step()
    assert w.item() == pytest.approx(-6, abs=1e-4)


def test_factors_by_name_need_named_parameters():
    with pytest.raises(ValueError, match=r"no names: .*named_parameters\(\)"):
        ours.SGD(parameters("cpu"), lr_mult={"bias": 2})


def test_a_subclasss_method_assigns_options_like_any_caller():
    class Logged(ours.SGD):
        def step(self):
            self.lr, self.maximize = self.param_groups[0]["lr"], True
            super().step()

    opt = Logged([{"params": [torch.ones(1)]}, {"params": [w := torch.ones(1)], "lr": 0.25}], 0.5)
    w.grad = torch.ones(1)
    with pytest.raises(ValueError, match="lr: expected the same value in all groups"):
        opt.step()
    opt.param_groups[0]["lr"] = 0.25
    opt.step()
    assert w.item() == 1.25


def test_a_dict_by_key_may_be_assigned_over_groups_that_differ():
    params = [torch.ones(1), torch.ones(1)]
    opt = ours.SGD([{"params": params[:1], "lr_mult": 2}, {"params": params[1:], "bounds": (0.9, None)}], 1, lr_mult=1)
    with pytest.raises(ValueError, match="param_groups"):
        opt.lr_mult = 3
    opt.lr_mult, opt.bounds = {1: 0.5}, ({params[0]: 0.25}, None)
    for param in params:
        param.grad = torch.ones(1)
    opt.step()
    assert params == [0.25, 0.5]


def test_the_model_may_be_bound_to_eval_and_train():
    model = torch.nn.Linear(1, 1)
    opt = ours.ScheduleFreeAdamW(model.parameters())
    opt.eval, opt.train = partial(opt.eval, model), partial(opt.train, model)
    for call, training in ((opt.eval, False), (opt.train, True)):
        call()
        assert opt.param_groups[0]["train_mode"] is training


@pytest.mark.parametrize("combined", [False, True])
def test_an_assignment_reaches_the_groups_through_a_wrapper_like_lightnings(combined):
    opt = ours.SGD([torch.ones(1)], 1)
    opt = ours.Combined(opt) if combined else opt
    methods = {"__init__": lambda self: None, "__getattr__": lambda self, name: getattr(opt, name)}
    wrapper = type("Wrapper", (type(opt),), methods)()
    wrapper.lr, wrapper.clip_norm = 0.5, 2
    assert (opt.param_groups[0]["lr"], opt.param_groups[0]["clip_norm"]) == (0.5, 2)


def test_a_combined_subclasss_constructor_may_set_the_shared_limit():
    class Clipped(ours.Combined):
        def __init__(self, param):
            super().__init__(ours.SGD([param], 1))
            self.clip_norm = 1.0

    opt = Clipped(w := torch.zeros(1))
    w.grad = torch.full((1,), 100.0)
    opt.step()
    assert w.item() == pytest.approx(-1)


def test_a_refused_method_gives_way_to_that_of_another_base():
    class Storing:
        config = "mine"

        def save(self):
            return "saved"

    opt = type("Mine", (ours.AdamW, Storing), {})([torch.ones(1)])
    assert (opt.config, opt.save()) == ("mine", "saved")
