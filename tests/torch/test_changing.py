"""Masks, tensors as options, moduli and changing models in the torch classes, beside the classes on arrays."""

import copy
import pickle

import numpy as np
import pytest
import torch

import optim_gpu as og
import optim_gpu.torch as ours
from optim_gpu.torch import memory

from ..support import assert_close
from .support import bits, flat, give_gradients, parameters, run, through_a_file


def array(tensor):
    return tensor.detach().cpu().numpy().copy()


def test_masks_rates_bounds_and_replacements_give_the_result_on_arrays(device):
    params, rows = parameters(device, shapes=[(5, 3), (4,)]), [4, -1, 0]
    rate, high = torch.rand(3, device=device), torch.rand(4, device=device)
    opt = ours.Adam(params, 0.1, ema_decay=0.5, lr_mult={params[0]: rate}, bounds=({0: -0.5}, {params[1]: high}))
    twins, host_rate = list(map(array, params)), array(rate)
    plain = og.Adam(twins, 0.1, ema_decay=0.5, lr_mult={0: host_rate}, bounds=({0: -0.5}, {1: array(high)}))
    for step in range(5):
        if step == 2:
            opt.replace(params[0], new := torch.nn.Parameter(params[0].detach()[rows]), torch.tensor(rows))
            params[0], twins[0] = new, twins[0][rows]
            plain.replace(0, twins[0], rows)
        if step == 3:
            opt.reset(params[0], [0]), opt.reset(params[1])
            plain.reset(0, [0]), plain.reset(1)
            rate.data, host_rate[...] = rate * 2, host_rate * 2
        give_gradients(opt, step)
        mask = torch.arange(len(params[0]), device=device) % 2 == step % 2
        opt.step(masks={params[0]: mask})
        plain.step([og.Masked(array(params[0].grad), array(mask)), array(params[1].grad)])
    assert_close(flat(params), np.concatenate([x.ravel() for x in twins]), 5)
    for at, param in enumerate(params):
        assert opt.state[param]["step"] == plain.state[at]["step"]
        assert_close(array(opt.state[param]["ema"]), plain.state[at]["ema"], 5)
    resumed = ours.Adam([torch.nn.Parameter(x.detach().clone()) for x in params])
    resumed.load_state_dict(through_a_file(opt.state_dict()))
    run(opt, resumed, steps=1)
    assert bits(opt) == bits(resumed)


@pytest.mark.parametrize("width", [16, 5])
def test_int8_state_and_remainders_follow_their_rows(width, device):
    run(opt := ours.Adam(params := parameters(device, torch.bfloat16, [(6, width)]), state_dtype="int8"), steps=2)
    before = opt.full_precision(params[0])
    opt.replace(params[0], new := torch.nn.Parameter(params[0].detach()[[5, 0]]), [5, 0])
    assert torch.equal(opt.full_precision(new), before[[5, 0]])
    run(opt, steps=1)
    assert (list(opt.state), opt.state[new]["step"]) == ([new], 3)
    opt.reset()
    fresh = ours.Adam([torch.nn.Parameter(new.detach().clone())], state_dtype="int8")
    run(opt, fresh, steps=1)
    assert bits(opt) == bits(fresh)


def test_the_modulus_has_real_second_moments_and_resumes(device):
    opt = ours.Adam(params := parameters(device, torch.complex64), 0.1, complex_mode="modulus", bounds=(None, 0.5))
    run(opt, steps=2)
    resumed = copy.deepcopy(opt)
    resumed.load_state_dict(through_a_file(opt.state_dict()))
    run(opt, resumed, steps=1)
    assert bits(opt) == bits(resumed)
    assert (opt.state[params[0]]["exp_avg_sq"].dtype, params[0].abs().max().item()) == (
        torch.float32,
        pytest.approx(0.5),
    )
    opt.complex_mode = "pairs"
    with pytest.raises(ValueError, match="complex_mode"):
        opt.step()


def test_the_average_stands_in_the_weights_and_leaves_no_trace(device):
    run(opt := ours.SGD(params := parameters(device, torch.bfloat16), 0.1, ema_decay=0.5), steps=3)
    before = bits(opt)
    with pytest.raises(RuntimeError, match="averaged"), opt.averaged():  # noqa: PT012
        assert torch.equal(params[0], opt.state[params[0]]["ema"].bfloat16())
        opt.step()
    assert bits(opt) == before
    opt.step()


@pytest.mark.parametrize("wrap", [lambda opt: opt, ours.Combined])
@pytest.mark.parametrize("save", [lambda opt: opt.state_dict(), pickle.dumps, copy.deepcopy])
def test_a_save_is_refused_while_the_weights_are_averaged_but_not_after_eval(wrap, save):
    run(opt := wrap(ours.ScheduleFreeAdamW(parameters("cpu"))), steps=2)
    with opt.averaged(), pytest.raises(RuntimeError, match=r"outside `with opt\.averaged"):
        save(opt)
    opt.eval()
    assert save(opt)


def test_one_moment_may_be_assigned_before_the_first_step(device):
    opt = ours.Adam([w := torch.zeros(1, device=device)], 1, betas=(0.5, 0), eps=0)
    opt.state[w]["exp_avg"], w.grad = torch.full_like(w, 2), torch.ones_like(w)
    opt.step()
    assert w.item() == -3


def _set(opt, **options):
    opt.param_groups[0].update(options)
    opt.step()


BAD = {
    "mask's shape": (lambda opt, p: opt.step(masks={p: torch.ones(4, dtype=bool, device=p.device)}), "leading axes"),
    "mask's dtype": (lambda opt, p: opt.step(masks={p: torch.ones(5)}), "tensors of bool"),
    "mask's key": (lambda opt, p: opt.step(masks={p.detach(): torch.ones(5, dtype=bool)}), "this optimizer's tensors"),
    "rate": (lambda opt, p: _set(opt, lr_mult={p: -torch.ones_like(p)}), "finite numbers >= 0"),
    "rate's key": (lambda opt, p: _set(opt, lr_mult={p.detach(): 1}), "expected a parameter as the key"),
    "bound": (lambda opt, p: _set(opt, bounds=({p: torch.ones_like(p)}, 0)), "low <= high"),
    "row": (lambda opt, p: opt.replace(p, p.detach()[:1], [5]), "from -1 to 4"),
    "twice": (lambda opt, p: opt.replace(p, opt.param_groups[0]["params"][1]), "each tensor once"),
    "no leaf": (lambda opt, p: opt.replace(p, p.exp()), "leaf"),
    "no average": (lambda opt, p: opt.averaged().__enter__(), "without ema_decay"),
}


@pytest.mark.parametrize(("call", "message"), BAD.values(), ids=BAD.keys())
def test_bad_input_changes_nothing(call, message, device):
    run(opt := ours.Adam(params := parameters(device)), steps=1)
    before = bits(opt)
    with pytest.raises((TypeError, ValueError), match=message):
        call(opt, params[0])
    assert bits(opt) == before


def test_on_a_gpu_a_mask_and_a_rate_are_read_there_and_rows_are_carried(put):
    rate, mask = put(torch.tensor([1.0, 2.0]), 0), put(torch.tensor([True, False, True]), 0)
    opt = ours.SGD([w := put(torch.zeros(3, 2), 0)], 1, momentum=0.5, lr_mult=rate)
    w.grad = put(torch.ones(3, 2), 0)
    opt.step(masks={w: mask})
    assert w.tolist() == [[-1, -2], [0, 0], [-1, -2]]
    opt.replace(w, new := put(torch.zeros(2, 2), 0), [1, 2])
    new.grad = put(torch.ones(2, 2), 0)
    opt.step()
    assert new.tolist() == [[-1, -2], [-1.5, -3]]


def test_another_shape_without_rows_starts_afresh_as_on_arrays(device):
    opt = ours.SGD([w := torch.ones(3, device=device)], 1, momentum=0.9, dampening=0.5, ema_decay=0.5)
    run(opt, steps=2)
    opt.replace(w, new := torch.ones(4, device=device))
    new.fill_(5).grad = torch.ones_like(new)
    opt.step()
    assert {name: x.flatten()[0].item() for name, x in opt.state[new].items()} == {
        "step": 3,
        "momentum_buffer": 1,
        "ema": 4,
    }


def test_a_load_leaves_a_live_rate_in_its_place(device):
    w, rate = torch.zeros(2, device=device), torch.ones(2, device=device)
    opt, w.grad = ours.SGD([w], 1, lr_mult={w: rate}), torch.ones_like(w)
    opt.step()
    opt.load_state_dict(through_a_file(opt.state_dict()))
    rate[0] = 0
    opt.step()
    assert w.tolist() == [-1, -2]


@pytest.mark.parametrize("keyed", [lambda w, x: x, lambda w, x: {w: x}, lambda w, x: {0: x}])
def test_tensors_in_options_follow_their_rows(keyed, device):
    w, other, high, rate = (torch.tensor(x, device=device) for x in ([1.0, 10], [1.0, 10], [2.0, 20], [1.0, 3]))
    opt = ours.SGD([w, other], 1, bounds=(None, keyed(w, high)), lr_mult=keyed(w, rate))
    with pytest.raises(ValueError, match="no values for the new rows"):
        opt.replace(w, w.clone(), [1, -1])
    opt.replace(w, new := w[[1, 1]], [1, 1])
    new.grad, other.grad = -torch.ones_like(w), -torch.ones_like(w)
    opt.step()
    assert new.tolist() == [13, 13]
    assert other.tolist() == [2, 13 if keyed(w, rate) is rate else 11]


@pytest.mark.parametrize("failing", range(3))
def test_a_replace_that_runs_out_of_memory_changes_nothing(failing, device, monkeypatch):
    run(opt := ours.Adam(params := parameters(device, shapes=[(4, 3)]), ema_decay=0.5), steps=2)
    before, left, empty = bits(opt), iter(range(failing)), memory.empty

    def allocate(layout):
        if next(left, None) is None:
            raise torch.OutOfMemoryError
        return empty(layout)

    monkeypatch.setattr(memory, "empty", allocate)
    with pytest.raises(torch.OutOfMemoryError):
        opt.replace(params[0], params[0].detach()[:2].clone(), [0, 1])
    assert bits(opt) == before
