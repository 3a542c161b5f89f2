"""`Combined` against torch's own optimizers under `clip_grad_norm_`."""

import copy
import warnings

import pytest
import torch

import optim_gpu.torch as ours

from ..support import assert_close
from .support import bits, flat, give_gradients, needs_the_pinned_torch, parameters, run, through_a_file, weights

SHAPES = [(5, 8), (8, 3), (7,)]


def pair(module, params, **options):
    return module.Adafactor(params[:2], 0.1, **options), module.Adam(params[2:], 0.1, eps=1, **options)


def made(device, **options):
    return ours.Combined(*pair(ours, parameters(device, shapes=SHAPES)), **options)


@pytest.mark.parametrize("fused", [False, True])
def test_under_a_scheduler_and_a_grad_scaler_it_clips_and_skips_as_one(device, fused):
    params, twins = (parameters(device, shapes=SHAPES) for _ in range(2))
    opt, theirs = ours.Combined(*pair(ours, params, fused=fused), clip_norm=1), pair(torch.optim, twins)
    schedulers = [ours.lr_scheduler.ExponentialLR(each, 0.5) for each in (opt, *theirs)]
    scaler = torch.amp.GradScaler(device, 4)
    for step in range(4):
        opt.zero_grad()
        loss = sum((x**2).sum() * (torch.inf if step == 1 and x.ndim == 1 else 1) for x in params)
        scaler.scale(loss).backward()
        scaler.step(opt), scaler.update()
        if step != 1:
            for twin in twins:
                twin.grad = 2 * twin.detach()
            assert float(opt.grad_norm) == pytest.approx(float(torch.nn.utils.clip_grad_norm_(twins, 1)))
            for each in theirs:
                each.step()
        for scheduler in schedulers:
            scheduler.step()
    assert scaler.get_scale() == 2
    assert_close(flat(params), flat(twins), 3)


def test_its_checkpoint_has_torchs_form_and_resumes_to_the_bit(device):
    run(opt := made(device, clip_norm=1), steps=2)
    saved = through_a_file(opt.state_dict())
    assert ([*saved["state"]], [group["params"] for group in saved["param_groups"]]) == ([0, 1, 2], [[0, 1], [2]])
    resumed = ours.Combined(*pair(ours, copy.deepcopy(weights(opt))))
    resumed.load_state_dict(saved)
    run(opt, resumed, copied := copy.deepcopy(opt), steps=range(2, 4))
    assert flat(weights(opt)).tolist() == flat(weights(resumed)).tolist() == flat(weights(copied)).tolist()
    assert resumed.clip_norm == 1
    assert resumed.param_groups[1] is resumed.optimizers[1].param_groups[0]
    assert [int(entry["step"]) for entry in resumed.state.values()] == [4] * 3


def test_a_checkpoint_that_the_last_optimizer_refuses_changes_none(device):
    run(saved := made(device), steps=1)
    (broken := saved.state_dict())["state"][2]["exp_avg"] = torch.zeros(2)
    with pytest.raises(ValueError, match=r"optimizers\[1\]: exp_avg"):
        (opt := made(device)).load_state_dict(broken)
    assert not opt.state


@pytest.mark.parametrize("options", [{}, {"clip_norm": 1}])
def test_a_parameter_that_the_last_optimizer_refuses_changes_none(device, options):
    good, bad = torch.ones(2, device=device), torch.ones(2, 2, dtype=torch.complex64, device=device)
    give_gradients(opt := ours.Combined(ours.SGD([good]), ours.Muon([bad]), **options), 0)
    with pytest.raises(RuntimeError, match="complex"):
        opt.step()
    assert good.tolist() == [1, 1]


def test_closures_hooks_masks_and_modes_reach_the_optimizers(device):
    x, y = (torch.zeros(2, device=device) for _ in range(2))
    opt, calls = ours.Combined(ours.SGD([x], 1), ours.ScheduleFreeAdamW([y], 1)), []
    opt.register_step_post_hook(lambda *_: calls.append("step"))
    opt.register_state_dict_post_hook(lambda *_: calls.append("saved"))
    x.grad, y.grad = torch.ones_like(x), torch.ones_like(y)
    for _ in range(2):
        assert opt.step(lambda: 7, masks={x: torch.tensor([True, False], device=device)}) == 7
    with opt.averaged():
        average = y.tolist()
    opt.eval(), opt.state_dict()
    assert (x.tolist(), y.tolist(), calls) == ([-2, 0], average, ["step", "step", "saved"])
    with pytest.raises(RuntimeError, match=r"train\(\)"):
        opt.step()
    opt.train()
    assert (x.tolist(), y.tolist(), average) == ([-2, 0], pytest.approx([-1.55] * 2), pytest.approx([-1.5] * 2))


def test_what_it_refuses():
    p, q = torch.ones(2), torch.ones(2)
    opt = ours.Combined(first := ours.SGD([p]), ours.SGD([q]), clip_norm=1)
    for message, call in [
        ("found torch.optim", lambda: ours.Combined(torch.optim.SGD([p]))),
        ("one in two", lambda: ours.Combined(ours.SGD([p]), ours.Adam([p]))),
        ("as an option of Combined", lambda: ours.Combined(ours.SGD([p], clip_norm=2), clip_norm=1)),
        ("clip_norm: expected a number > 0", lambda: setattr(opt, "clip_norm", -1)),
        ("one of its optimizers", lambda: opt.add_param_group({"params": torch.ones(1)})),
        ("step that instead", first.step),
        ("clip_norm: expected 2 in all", lambda: (setattr(first, "clip_norm", 2), opt.step())),
    ]:
        with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
            call()


def test_on_the_cuda_backend_it_equals_the_host(put):
    def made(params):
        matrices = ours.Muon(params[:1], ns_dtype=torch.float32, ns_steps=1), ours.Adafactor(params[1:2])
        return ours.Combined(*matrices, ours.Prodigy(params[2:], d0=0.1), clip_norm=1)

    plain = made(twins := parameters("cpu", shapes=SHAPES))
    opt = made(params := [put(twin, 0) for twin in twins])
    for step in range(3):
        give_gradients(plain, step)
        for param, twin in zip(params, twins, strict=True):
            param.grad = put(twin.grad, 0)
        opt.step(), plain.step()
    assert_close(flat(params), flat(twins), 3)
    assert float(opt.param_groups[2]["k"]) == 3


def test_its_state_may_be_swapped_out_and_back(device):
    needs_the_pinned_torch()
    matrix, bias = parameters(device, shapes=[(2, 3), (3,)])
    run(opt := ours.Combined(ours.Muon([matrix]), ours.AdamW([bias]), clip_norm=1), steps=2)
    before, twin = bits(opt), copy.deepcopy(opt)
    copies = {name: param.detach().clone() for name, param in (("matrix", matrix), ("bias", bias))}
    with ours.swap_in_optimizer_params_and_state(opt, copies, copy.deepcopy(opt.state_dict())):
        run(opt, twin, steps=[2])
    assert bits(opt) == before
    assert all(map(torch.equal, copies.values(), weights(twin)))
    opt.state = {}
    run(opt, steps=1)
    assert [int(entry["step"]) for entry in opt.state.values()] == [1, 1]


def test_options_are_attributes_of_all_that_have_them(device):
    matrix, bias = parameters(device, shapes=[(2, 3), (3,)])
    opt = ours.Combined(ours.Muon([matrix], 0.1), ours.AdamW([bias], 0.2))
    assert (opt.lr, opt.betas) == (0.1, (0.9, 0.999))
    with pytest.raises(ValueError, match="param_groups"):
        opt.lr *= 0.5
    opt.optimizers[1].lr = 0.1
    opt.lr, opt.momentum = 0.0, 0.5
    assert [(group["lr"], group.get("momentum")) for group in opt.param_groups] == [(0, 0.5), (0, None)]
    with pytest.raises(ValueError, match="lr_mult"):
        opt.lr_mult = {1: 2.0}
    with pytest.warns(UserWarning, match="did you mean 'lr'"):
        opt.learning_rate = 1
    before = flat(weights(opt))
    run(opt, steps=1)
    assert (flat(weights(opt)) == before).all()


def test_two_optimizers_may_not_share_memory(device):
    (a,) = parameters(device, shapes=[(3,)])
    with pytest.raises(ValueError, match=r"overlaps a parameter of optimizers\[1\]"):
        ours.Combined(ours.SGD([a]), ours.SGD([torch.nn.Parameter(a.data[1:])]))


def test_it_takes_any_number_of_optimizers_with_their_hooks_and_schedulers(device):
    count, stepped = 400 if device == "cpu" else 40, []
    members = [ours.SGD([param]) for param in parameters(device, shapes=[(1,)] * count)]
    schedulers = [torch.optim.lr_scheduler.StepLR(each, 1) for each in members]
    for each in members:
        each.register_step_post_hook(lambda opt, *_: stepped.append(opt))
    run(opt := ours.Combined(*members, clip_norm=1), steps=1)
    with warnings.catch_warnings(action="error"):  # A scheduler warns unless its optimizer has stepped.
        schedulers[0].step()
    assert stepped == members
    assert opt.grad_norm.item() == pytest.approx(torch.cat([param.grad for param in weights(opt)]).norm().item())


def test_grad_scalers_scale_does_not_outlive_its_step(device):
    (param,), scaler = parameters(device, shapes=[(1,)]), torch.amp.GradScaler(device, 4)
    opt, start = ours.Combined(ours.SGD([param], 1, fused=True)), param.item()
    scaler.scale(param.sum()).backward()
    scaler.step(opt)
    opt.step()  # The gradient is still scaled.
    assert param.item() == pytest.approx(start - 1 - 4)


def test_groups_may_be_assigned_one_by_one_or_all_at_once():
    a, b, c = params = [torch.ones(1) for _ in range(3)]
    opt = ours.Combined(ours.SGD([{"params": [a]}, {"params": [b]}], 1), ours.SGD([c], 1))
    for param in params:
        param.grad = torch.ones(1)
    opt.param_groups[2] = opt.param_groups[2] | {"lr": 2}
    opt.step()
    opt.param_groups = [group | {"lr": 10 * group["lr"]} for group in opt.param_groups]
    del opt.param_groups[1]
    opt.step()
    assert flat(params).tolist() == [-10, 0, -21]
    for edit in (lambda groups: groups.append({"params": [torch.ones(1)]}), lambda groups: groups.reverse()):
        with pytest.raises(ValueError, match="param_groups"):
            edit(opt.param_groups)
    assert [group["lr"] for group in copy.deepcopy(opt.param_groups)] == [10, 20]


class Doubling(ours.SGD):
    """Doubles its gradients before the step, and adds 100 to its weights after it."""

    @torch.no_grad()
    def step(self, closure=None):
        for param in weights(self):
            param.grad *= 2
        super().step(closure)
        for param in weights(self):
            param += 100


@pytest.mark.parametrize("doubling", [[0], [1], [2], [0, 2], [0, 1, 2]])
@pytest.mark.parametrize("clip_norm", [None, 1])
def test_members_may_edit_gradients_before_their_step_and_weights_after_it(device, doubling, clip_norm):
    params = [torch.zeros(1, device=device) for _ in range(3)]
    members = [(Doubling if at in doubling else ours.SGD)([param], 1) for at, param in enumerate(params)]
    opt = ours.Combined(*members, clip_norm=clip_norm)
    grads = torch.tensor([(at + 1.0) * (2 if at in doubling else 1) for at in range(3)])
    change = torch.tensor([100.0 * (at in doubling) for at in range(3)]) - grads / (grads.norm() if clip_norm else 1)
    for steps in (1, 2):
        for at, param in enumerate(params):
            param.grad = torch.full_like(param, at + 1)
        opt.step()
        assert flat(params).tolist() == pytest.approx((steps * change).tolist(), abs=1e-4)
        assert [int(opt.state[param]["step"]) for param in params] == [steps] * 3
    if clip_norm:
        assert opt.grad_norm.item() == pytest.approx(grads.norm().item())


@pytest.mark.parametrize("overriding", [[], [0], [1], [0, 2]])
@pytest.mark.parametrize("clip_norm", [None, 100])
def test_members_post_step_hooks_see_all_weights_stepped(device, overriding, clip_norm):
    class Overriding(ours.SGD):
        def step(self, closure=None):
            return super().step(closure)

    params, seen = [torch.zeros(1, device=device) for _ in range(3)], {}
    members = [(Overriding if at in overriding else ours.SGD)([param], 1) for at, param in enumerate(params)]
    for at, (each, param) in enumerate(zip(members, params, strict=True)):
        param.grad = torch.ones_like(param)
        each.register_step_post_hook(lambda *_, at=at: seen.setdefault(at, []).append(flat(params).tolist()))
    ours.Combined(*members, clip_norm=clip_norm).step()
    assert sorted(seen) == [0, 1, 2]
    assert all(found == [-1, -1, -1] for calls in seen.values() for found in calls)


def test_shared_options_are_assigned_to_all_or_to_none():
    opt = ours.Combined(ours.SGD([torch.ones(1)]), ours.Adam([torch.ones(1)]))
    opt.clip_norm, opt.skip_nonfinite = None, False
    assert (opt.clip_norm, opt.skip_nonfinite) == (None, False)
    assert not any(group.keys() & {"clip_norm", "skip_nonfinite"} for group in opt.param_groups)
    opt.clip_norm, opt.skip_nonfinite = 2, True
    assert [(each.defaults["clip_norm"], each.skip_nonfinite) for each in opt.optimizers] == [(2, True)] * 2
    first = ours.SGD([torch.ones(1)])
    with pytest.raises(TypeError, match="skip_nonfinite"):
        ours.Combined(first, clip_norm=1, skip_nonfinite="yes")
    assert first.clip_norm is None
    by_array = ours.Combined(ours.SGD([torch.ones(1)], clip_norm=1, clip_scope="array"), first)
    by_array.clip_norm = None
    assert (by_array.clip_norm, by_array.optimizers[0].clip_norm) == (None, 1)
    with pytest.raises(ValueError, match="clip_scope='array'"):
        by_array.clip_norm = 1
