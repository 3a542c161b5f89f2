import copy
import gc
import inspect
import weakref

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler

import optim_gpu as og
import optim_gpu.torch as ours
import yogi

from ..support import assert_close
from ..table import AROUND, every_case
from .support import NAMES, assert_agree, bits, flat, give_gradients, in_torch, pair, parameters, run, stateful, weights


class Yogi(ours.Optimizer, rule=yogi.RULE):
    pass


@in_torch
def test_signatures_and_groups_are_torchs(name):
    found, expected = (inspect.signature(getattr(module, name)).parameters.values() for module in (ours, torch.optim))
    assert [(x.name, x.kind, x.default) for x in found][:-1] == [(x.name, x.kind, x.default) for x in expected]
    opt, theirs = pair(name, "cpu")
    assert isinstance(opt, torch.optim.Optimizer)
    assert opt.defaults == theirs.defaults


@pytest.mark.parametrize("name", NAMES)
def test_a_signature_shows_the_defaults_that_apply(name):
    shown = {x.name: x.default for x in inspect.signature(getattr(ours, name)).parameters.values()}
    opt = getattr(ours, name)(parameters("cpu"), foreach=True, fused=True, capturable=True)
    assert all(
        opt.defaults[key] == shown[key] for key in shown.keys() - {"params", "shared", "foreach", "fused", "capturable"}
    )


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
    assert opt.param_groups[0].keys() == theirs.param_groups[0].keys()


@pytest.mark.parametrize("name", ["SGD", "Adam"])
def test_gradients_that_come_and_go_and_groups_that_are_added(name, device):
    both = pair(name, device, lr=0.1, **stateful(name))
    for opt in both:
        for step, present in enumerate([[], [1], [1], [0, 1], [0], [0], [2], [0, 1, 2, 3, 4], [4], [0, 1, 2, 3, 4]]):
            if step == 6:
                opt.add_param_group({"params": parameters(device, shapes=[(4,)]), "weight_decay": 0.5, "tag": object()})
            give_gradients(opt, step)
            for at, param in enumerate(weights(opt)):
                param.grad = param.grad if at in present else None
            opt.step()
    assert_agree(*both, 6)
    assert [int(both[0].state[param]["step"]) for param in weights(both[0])] == [5, 5, 3, 2, 3]


def test_parameters_without_gradients_may_be_anything_and_take_no_state(device):
    others = [torch.zeros(3, dtype=torch.uint8), torch.ones(2, device="meta"), torch.ones(2).to_sparse()]
    opt = ours.SGD([w := torch.ones(2, device=device), w[:1], *others], 0.5)
    w.grad = torch.ones_like(w)
    opt.step()
    assert w.tolist() == [0.5, 0.5]
    assert len(opt.state) == 1
    others[1].grad = others[1].clone()
    with pytest.raises(ValueError, match="parameter 3: expected a CPU or CUDA tensor, found one on meta"):
        opt.step()
    assert w.tolist() == [0.5, 0.5]


def _replace_state(opt, param):
    opt.state[param] = {name: 2 * value for name, value in opt.state[param].items()}


def _replace_parameter(opt, param):
    """As when a point cloud is pruned."""
    entry, new = opt.state.pop(param), torch.nn.Parameter(param.detach()[:3].clone())
    opt.state[new] = {name: value[:3] if value.ndim else value for name, value in entry.items()}
    opt.param_groups[0]["params"][0] = new


EDITS = {
    "data": lambda opt, p: setattr(p, "data", p.data * 2),
    "strides": lambda opt, p: setattr(p, "data", p.data.as_strided((5, 32), (1, 5))),
    "shared memory": lambda opt, p: p.share_memory_(),
    "state's data": lambda opt, p: setattr(opt.state[p]["exp_avg"], "data", torch.ones_like(p)),
    "state in place": lambda opt, p: (opt.state[p]["exp_avg"].zero_(), opt.state[p]["step"].add_(5)),
    "state's tensor": lambda opt, p: opt.state[p].update(exp_avg=torch.ones_like(p), step=torch.tensor(9.0)),
    "entry": _replace_state,
    "cleared entry": lambda opt, p: opt.state[p].clear(),
    "cleared state": lambda opt, p: opt.state.clear(),
    "parameter": _replace_parameter,
    "frozen": lambda opt, p: p.requires_grad_(False),
    "options": lambda opt, p: opt.param_groups[0].update(betas=[0.5, 0.6], maximize=True, weight_decay=0.5),
    "amsgrad": lambda opt, p: (
        opt.param_groups[0].update(amsgrad=True),
        [entry.update(max_exp_avg_sq=torch.ones_like(entry["exp_avg"])) for entry in opt.state.values()],
    ),
}


@pytest.mark.parametrize("edit", EDITS)
def test_what_users_change_between_steps_is_seen(edit, device):
    run(*(both := pair("Adam", device, lr=0.1)), steps=3)
    for opt in both:
        EDITS[edit](opt, weights(opt)[0])
    run(*both, steps=range(3, 6))
    assert_agree(*both, 6)
    assert_close(*(flat(opt.state[p]["exp_avg"] for p in weights(opt)) for opt in both), 6)


def test_without_torchs_private_check_changes_are_still_seen(monkeypatch):
    monkeypatch.delattr(torch._C._dynamo.guards, "TensorGuards")
    test_what_users_change_between_steps_is_seen("strides", "cpu")


def test_state_follows_a_model_that_changes_its_dtype_and_format(device):
    model = torch.nn.Conv2d(3, 4, 2, device=device)
    run(opt := ours.Adam(model.parameters()), steps=1)
    before = opt.state[model.weight]["exp_avg"].clone()
    model.to(torch.float64, memory_format=torch.channels_last)
    model.weight.grad.zero_()
    opt.step()
    moment = opt.state[model.weight]["exp_avg"]
    assert moment.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(moment, before.double() * 0.9)


def test_tensors_that_no_longer_fit_are_refused_before_a_write(device):
    run(opt := ours.Adam(params := parameters(device)), steps=2)
    before, grad = bits(opt), params[1].grad
    grad.data = grad.data[:5]
    with pytest.raises(ValueError, match=r"gradient of parameter 1: expected shape \(33,\)"):
        opt.step()
    run(ours.SGD(params, 0), steps=1)
    params[1].grad.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="gradient of parameter 1: expected a strided tensor with memory"):
        opt.step()
    give_gradients(opt, 0)
    assert bits(opt) == before
    params[1].data, params[1].grad = params[1].data[:5], None
    with pytest.raises(ValueError, match=r"exp_avg of parameter 1: expected .* shape \(5,\)"):
        opt.step()
    assert bits(opt)[0] == before[0]


def test_it_keeps_no_memory_that_the_caller_has_dropped(device):
    run(opt := ours.Adam(params := parameters(device)), steps=3)
    storages = [weakref.ref(x.untyped_storage()) for x in (params[0], params[0].grad, opt.state[params[0]]["exp_avg"])]
    opt.zero_grad()
    params[0].data, opt.state[params[0]]["exp_avg"] = params[0].data.clone(), torch.zeros_like(params[0])
    gc.collect()
    assert [each() for each in storages] == [None] * 3


@pytest.mark.parametrize("lazily", [torch.conj, lambda x: x.conj().imag], ids=["conjugated", "negated"])
def test_lazy_gradients(lazily, device):
    values = torch.tensor([1 + 2j, 3 - 4j], device=device)
    opt = ours.SGD([w := torch.zeros_like(lazily(values))], 1, zero_grad=True)
    for grad in (torch.zeros_like(w), lazily(values.clone()), lazily(values.clone())):
        w.grad = grad
        opt.step()
    assert torch.equal(w, -2 * lazily(values))
    assert not w.grad.any()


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


@pytest.mark.filterwarnings("ignore:Sparse invariant")
@pytest.mark.parametrize(
    ("name", "theirs", "options"),
    [("SGD", "SGD", {}), ("SGD", "SGD", {"momentum": 0.9}), ("Adagrad", "Adagrad", {}), ("Adam", "SparseAdam", {})],
)
def test_sparse_embeddings(name, theirs, options, device):
    table = torch.nn.Embedding(20, 3, sparse=True, device=device)
    twin, more = copy.deepcopy(table), {"eps_hat": True} if name == "Adam" else {}
    both = [
        getattr(ours, name)(table.parameters(), 0.1, **options, **more),
        getattr(torch.optim, theirs)(twin.parameters(), 0.1, **options),
    ]
    for rows in ([3, 7, 3], [], [19, 0], [7]):
        for model, opt in zip((table, twin), both, strict=True):
            opt.zero_grad()
            if rows:
                model(torch.tensor(rows, device=device)).square().sum().backward()
            opt.step()
    assert_agree(*both, 3)


@pytest.mark.parametrize("sparse_dim", [1, 2])
def test_sparse_gradients_are_zeroed(sparse_dim, device):
    opt = ours.SGD([w := torch.zeros(3, 2, device=device)], 1, zero_grad=True)
    w.grad = (dense := torch.tensor([[0, 1.0], [0, 0], [2, 3]], device=device)).to_sparse(sparse_dim)
    opt.step()
    opt.step()
    assert torch.equal(w, -dense)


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


@pytest.mark.parametrize("options", [{}, {"clip_norm": 100.0}])
@pytest.mark.parametrize("unscale_first", [False, True])
def test_grad_scaler(options, unscale_first, device):
    make = {"lr": 0.1, "momentum": 0.9, "dampening": 0.5}
    both = [ours.SGD(parameters(device), **make, **options), torch.optim.SGD(parameters(device), **make)]
    for opt in both:
        scaler = torch.amp.GradScaler(device, init_scale=1024, growth_interval=2)
        for factor in (np.inf, 1, 2, np.nan, 1):
            opt.zero_grad()
            scaler.scale(sum((param * param).sum() for param in weights(opt)) * factor).backward()
            if unscale_first:
                scaler.unscale_(opt)
            grad = weights(opt)[0].grad.clone()
            scaler.step(opt)
            scaler.update()
            if opt is both[0]:
                assert factor != 1 or torch.equal(weights(opt)[0].grad, grad)
                assert not options or bool(opt.skipped) != np.isfinite(factor)
        assert scaler.get_scale() == 512
    assert_agree(*both, 3)
    assert both[0].state[weights(both[0])[0]]["step"] == 3
    assert not {"grad_scale", "found_inf"} & {*dir(both[0])}
    run(*both, steps=1)
    assert_agree(*both, 4)


def test_a_grad_scaler_that_has_fallen_to_zero_goes_on_skipping():
    opt, scaler = ours.SGD([w := torch.ones(1, requires_grad=True)]), torch.amp.GradScaler("cpu", init_scale=0)
    scaler.scale(w * np.inf).backward()
    scaler.step(opt)
    assert w.item() == 1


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


def _embeddings(make, batches):
    torch.manual_seed(0)
    table = torch.nn.Embedding(5, 3, padding_idx=0, sparse=True)
    opt = make(table.parameters())
    for batch in batches:
        if not opt.defaults.get("zero_grad"):
            opt.zero_grad()
        table(torch.tensor(batch)).square().sum().backward()
        opt.step()
    return opt


def test_a_sparse_gradient_that_the_step_zeroes_loses_its_rows():
    batches = [[1], [2], [3]]
    zeroing = _embeddings(lambda params: ours.Adam(params, 0.1, zero_grad=True), batches)
    assert bits(zeroing) == bits(_embeddings(lambda params: ours.Adam(params, 0.1), batches))
    assert weights(zeroing)[0].grad._nnz() == 0


@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_a_sparse_gradient_without_rows_counts_as_a_step():
    makers = [lambda params, m=module: m.Adagrad(params, 0.1, lr_decay=0.5) for module in (ours, torch.optim)]
    assert_agree(*(_embeddings(make, [[1, 1, 2], [0], [2]]) for make in makers), 3)


def test_flags_may_be_numbers_and_a_scheduler_may_take_nesterovs_momentum(device):
    both = pair("SGD", device, lr=0.1, momentum=0.9, nesterov=1, maximize=0)
    for step, momentum in enumerate([0.9, 0, 0.5]):
        for opt in both:
            opt.param_groups[0]["momentum"] = momentum
        run(*both, steps=[step])
    assert_agree(*both, 3)
    with pytest.raises(ValueError, match="momentum: expected more than 0 with nesterov"):
        ours.SGD(parameters(device), nesterov=True)


def test_a_later_gradient_without_memory_is_refused(device):
    run(opt := ours.SGD(params := parameters(device)), steps=2)
    params[0].grad.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="gradient of parameter 0: expected a strided tensor with memory"):
        opt.step()
