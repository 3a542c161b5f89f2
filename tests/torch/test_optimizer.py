import copy
import inspect

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler

import optim_gpu as og
import optim_gpu.torch as ours
import yogi

from ..support import assert_close
from ..table import AROUND, every_case
from .support import (
    NAMES,
    assert_agree,
    bits,
    flat,
    give_gradients,
    in_torch,
    needs_the_pinned_torch,
    pair,
    parameters,
    run,
    stateful,
)


class Yogi(ours.Optimizer, rule=yogi.RULE):
    pass


@in_torch
def test_signatures_and_groups_are_torchs(name):
    needs_the_pinned_torch(name in ("Adam", "AdamW"))
    found, expected = (inspect.signature(getattr(module, name)).parameters.values() for module in (ours, torch.optim))
    found, expected = ([(x.name, x.kind, x.default) for x in each] for each in (found, expected))
    assert found[: len(expected)] == expected
    assert {kind for _, kind, _ in found[len(expected) :]} == {inspect.Parameter.KEYWORD_ONLY}
    opt, theirs = pair(name, "cpu")
    assert isinstance(opt, torch.optim.Optimizer)
    assert opt.defaults == theirs.defaults


@pytest.mark.parametrize("name", NAMES)
def test_a_signature_shows_the_defaults_that_apply(name):
    shown = {x.name: x.default for x in inspect.signature(getattr(ours, name)).parameters.values()}
    opt = getattr(ours, name)(parameters("cpu"))
    others = {"params", "foreach", "fused", "capturable", "differentiable", "grad_scale", *opt._aliases}
    assert all(getattr(opt, key) == shown[key] for key in shown.keys() - others - {"zero_grad"})
    assert all(opt.defaults[key] == shown[key] for key in opt.defaults.keys() - {"train_mode"})


@every_case
def test_every_rule_and_shared_option_gives_the_arrays_result(case, device):
    options = case.options | AROUND | {"skip_nonfinite": True, "zero_grad": True}
    spelled = {"alpha" if (case.rule, key) == ("RMSprop", "rho") else key: x for key, x in options.items()}
    opt = getattr(ours, case.rule, Yogi)(params := parameters(device), **spelled)
    plain = case.optimizer(
        arrays := [np.array(param.tolist(), "f").reshape(param.shape) for param in params], **options
    )
    for step in range(4):
        give_gradients(opt, step)
        params[1].grad[0] *= np.inf if step == 0 else 8
        plain.step([param.grad.cpu().numpy().copy() for param in params])
        opt.step()
        assert bool(opt.skipped) == (step == 0)
        assert not flat(param.grad for param in params).any()
    assert float(opt.grad_norm) == pytest.approx(plain.grad_norm, rel=1e-12)
    assert_close(flat(params), np.concatenate(arrays, None), 3)
    assert opt.state[params[0]].keys() == plain.state[0].keys()
    assert_close(flat([opt.state[params[0]]["ema"]]), plain.state[0]["ema"].ravel(), 3)


def test_a_convention_sets_only_what_was_left_out():
    assert ours.Adam(parameters("cpu"), convention="keras").defaults["eps"] == 1e-7
    opt = ours.Adam([w := torch.ones(1, dtype=torch.float64)], 0.1, (0.9, 0.999), 1e-8, convention="keras")
    w.grad = torch.full_like(w, 1e-7)
    opt.step()
    og.Adam(expected := np.ones(1), 0.1, eps=1e-8, convention="keras").step(np.full(1, 1e-7))
    assert w.item() == expected[0] != pytest.approx(1 - 0.1 / 1.1)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"differentiable": True}, ValueError, "differentiable: expected False"),
        ({"rho": 0.9}, TypeError, "no option 'rho'; did you mean 'alpha'"),
        ({"clipnorm": 1}, TypeError, "did you mean 'clip_norm'"),
        ({"alpha": 1.5}, ValueError, "alpha: expected"),
        ({"lr": lambda step: 0.1}, TypeError, "use torch.optim.lr_scheduler"),
        ({"grad_scale": og.LossScaler()}, TypeError, "use torch.amp.GradScaler"),
        ({"grad_scale": 0}, ValueError, "grad_scale: expected"),
        ({"lr_mult": {7: 0.5}}, ValueError, "lr_mult: expected a parameter"),
        ({"backend": "gpu"}, ValueError, "backend: expected"),
        ({"process_group": 0}, TypeError, "process_group: expected"),
    ],
)
def test_refused_options(options, kind, message):
    with pytest.raises(kind, match=message):
        ours.RMSprop(parameters("cpu"), **options)


def test_a_refused_edit_or_group_changes_nothing(device):
    first, second, *rest = parameters(device)
    run(opt := ours.Adam([{"params": first}, {"params": second}], clip_norm=1), steps=1)
    before = bits(opt)
    with pytest.raises(ValueError, match=r"param_groups\[2\]: clip_norm: expected 1 as in the other groups"):
        opt.add_param_group({"params": rest, "clip_norm": 2})
    for key, value in (("eps", -1), ("clip_norm", 2), ("lr", float("nan"))):
        good, opt.param_groups[1][key] = opt.param_groups[1][key], value
        for _ in range(2):
            with pytest.raises(ValueError, match=rf"param_groups\[1\]: {key}"):
                opt.step()
        opt.param_groups[1][key] = good
    assert bits(opt) == before
    opt.step()
    assert opt.state[second]["step"] == 2


SCHEDULERS = {
    "OneCycleLR": {"max_lr": 0.1, "total_steps": 10},
    "CyclicLR": {"base_lr": 0.01, "max_lr": 0.1, "step_size_up": 2},
    "LambdaLR": {"lr_lambda": lambda step: step / 4},
    "MultiplicativeLR": {"lr_lambda": lambda step: 0.7},
    "StepLR": {"step_size": 2},
    "MultiStepLR": {"milestones": [1, 4]},
    "ConstantLR": {},
    "LinearLR": {},
    "ExponentialLR": {"gamma": 0.5},
    "PolynomialLR": {},
    "CosineAnnealingLR": {"T_max": 4},
    "CosineAnnealingWarmRestarts": {"T_0": 3},
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize(("name", "as_tensor"), [("SGD", False), ("AdamW", False), ("AdamW", True)])
def test_schedulers(name, as_tensor, scheduler, device):
    opt = getattr(ours, name)(
        parameters(device), torch.tensor(0.0625, device=device) if as_tensor else 0.0625, **stateful(name)
    )
    theirs = getattr(torch.optim, name)(parameters(device), 0.0625, **stateful(name))
    schedulers = [getattr(lr_scheduler, scheduler)(each, **SCHEDULERS[scheduler]) for each in (opt, theirs)]
    for step in range(8):
        run(opt, theirs, steps=[step])
        for each in schedulers:
            each.step()
    assert_agree(opt, theirs, 8)
    needs_the_pinned_torch(name == "AdamW")
    assert opt.param_groups[0].keys() == theirs.param_groups[0].keys()


def test_bfloat16_follows_float32(device):
    narrow = parameters(device, torch.bfloat16)
    wide = [param.detach().float() for param in narrow]
    opt, other = ours.AdamW(narrow), ours.AdamW(wide)
    for step in range(5):
        run(opt, steps=[step])
        for param, twin in zip(narrow, wide, strict=True):
            twin.grad = param.grad.float()
        other.step()
    assert all(torch.equal(opt.full_precision(param), twin) for param, twin in zip(narrow, wide, strict=True))
    assert not torch.equal(narrow[0].float(), wide[0])
    assert torch.equal(other.full_precision(wide[0]), wide[0])


def test_closures_hooks_and_names(device):
    model, calls = torch.nn.Linear(2, 1, device=device), []
    opt = ours.SGD(model.named_parameters(), 0.5, lr_mult={"bias": 0})
    opt.register_step_pre_hook(lambda *_: calls.append("before"))
    opt.register_step_post_hook(lambda *_: calls.append("after"))
    weight, bias = model.weight.detach().clone(), model.bias.detach().clone()

    def closure():
        model(torch.ones(2, device=device)).backward()
        return "loss"

    with torch.no_grad():
        assert opt.step(closure) == "loss"
    assert calls == ["before", "after"]
    assert torch.equal(model.weight, weight - 0.5)
    assert torch.equal(model.bias, bias)


def test_version_counters_rise(device):
    opt = ours.SGD(params := parameters(device)[:2])
    for _ in range(3):
        losses = [(param * param).sum() for param in params]
        params[0].grad, params[1].grad = torch.ones_like(params[0]), None
        opt.step()
        losses[1].backward()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            losses[0].backward()


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.thorough)])
def test_a_compiled_model_and_a_compiled_loop_train(compiler):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    twin, x = copy.deepcopy(model), torch.randn(16, 4)
    both = [ours.SGD(model.parameters(), 0.1, 0.9), torch.optim.SGD(twin.parameters(), 0.1, 0.9)]

    def train(model, opt):
        opt.zero_grad()
        (model(x) - 1).square().mean().backward()
        opt.step()

    for _ in range(3):
        train(torch.compile(model, backend=compiler), both[0])
        torch.compile(train, backend=compiler)(model, both[0])
        train(twin, both[1]), train(twin, both[1])
    assert_agree(*both, 6)


def test_flags_may_be_numbers_and_a_scheduler_may_take_nesterovs_momentum(device):
    both = pair("SGD", device, lr=0.1, momentum=0.9, nesterov=1, maximize=0)
    for step, momentum in enumerate([0.9, 0, 0.5]):
        for opt in both:
            opt.param_groups[0]["momentum"] = momentum
        run(*both, steps=[step])
    assert_agree(*both, 3)
    with pytest.raises(ValueError, match="momentum: expected more than 0 with nesterov"):
        ours.SGD(parameters(device), nesterov=True)


def test_the_base_class_serves_as_torchs():
    class Mine(ours.Optimizer):
        def __init__(self, params, lr):
            super().__init__(params, {"lr": lr, "lr_mult": 3})
            self.skipped = 0

        def step(self):
            for group in self.param_groups:
                for param in group["params"]:
                    self.state[param]["seen"] = param.clone()
                    param -= group["lr"]

    opt = Mine([w := torch.ones(1)], 0.25)
    opt.step()
    opt.load_state_dict(opt.state_dict())
    opt.step()
    assert (w.item(), opt.state[w]["seen"].item()) == (0.5, 0.75)
    for each in (opt, ours.LBFGS([w]), torch.optim.SGD([w]), ours.SGD([w]), ours.Combined(ours.SGD([w]))):
        assert isinstance(each, ours.Optimizer)
    assert not isinstance(ours.SGD([w]), Mine)
    assert not isinstance(w, ours.Optimizer)


def test_a_rule_may_be_given_below_a_base_of_ones_own():
    class Halving(ours.Optimizer):
        def __init__(self, params, lr):
            super().__init__(params, lr / 2)

    class Mine(Halving, rule=yogi.RULE):
        pass

    run(opt := Mine(parameters("cpu"), 0.5), plain := Yogi(parameters("cpu"), 0.25), steps=2)
    assert bits(opt) == bits(plain)


def test_our_subclasses_may_call_their_base_by_the_name_optimizer():
    class Loading(ours.AdamW):
        def load_state_dict(self, saved):
            ours.Optimizer.load_state_dict(self, saved)

    class Stepping(ours.Optimizer, rule=ours.SGD._rule):
        def step(self, closure=None):
            return ours.Optimizer.step(self, closure)

    w = torch.ones(1, dtype=torch.bfloat16)
    w.grad = torch.ones_like(w)
    Stepping([w], 0.5).step()
    assert w == 0.5
    (opt := Loading([w])).step()
    opt.load_state_dict(opt.state_dict())
    assert opt.state[w]["exp_avg"].dtype == torch.float32
