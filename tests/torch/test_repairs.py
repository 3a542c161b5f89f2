"""What a torch loop changes between steps costs only its own repair, and gives torch's result."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import optim_gpu.torch as ours

from .support import assert_agree, give_gradients, parameters, run, weights

SHAPES = [(5, 32), (33,), (3, 7), (4, 4), (), (0, 2)]


@pytest.fixture(params=["compiled scans", "torch's guards"])
def scans(request, monkeypatch):
    if request.param == "torch's guards":
        monkeypatch.delattr(torch.Tensor, "__dlpack_c_exchange_api__", raising=False)


def in_groups(device, dtype=torch.float32, **options):
    """Ours and torch's, with a group for each tensor."""
    made = [[{"params": [each]} for each in parameters(device, dtype, SHAPES)] for _ in range(2)]
    return [module.AdamW(groups, 0.1, **options) for module, groups in zip((ours, torch.optim), made, strict=True)]


def test_rebinding_gaps_and_schedulers_need_no_plan(device, scans, work):
    both = in_groups(device)
    schedules = [torch.optim.lr_scheduler.OneCycleLR(opt, 0.1, total_steps=9) for opt in both]
    run(*both, steps=1)
    work.clear()
    for step in range(1, 7):
        for opt, schedule in zip(both, schedules, strict=True):
            schedule.step()
            give_gradients(opt, step)
            rebound, weights(opt)[step % 4].grad = weights(opt)[step % 6], None
            rebound.data = rebound.data.clamp(-1, 1)
            opt.step()
    assert not work
    assert_agree(*both, 7)


def test_a_transposed_or_sparse_gradient_moves_only_its_array(device, scans, work):
    run(opt := ours.Adagrad(params := parameters(device, shapes=SHAPES)), steps=1)
    work.clear()
    params[0].grad = params[0].grad.t().contiguous().t()
    opt.step()
    params[2].grad = params[2].grad.to_sparse(1)
    opt.step()
    assert work == {"plans": 2, "arrays planned": 2}


def test_a_weight_that_is_rebound_onto_another_or_onto_too_little_is_refused(device, scans):
    run(opt := ours.Adam(params := parameters(device, shapes=[(4,)] * 6)), steps=3)
    own, small = params[1].data, torch.ones(4, device=device)
    small.untyped_storage().resize_(8)
    for other, message in (
        (params[0], "overlaps"),
        (opt.state[params[2]]["exp_avg"], "overlaps"),
        (params[3].grad, "overlaps"),
        (small, "memory of its own"),
    ):
        params[1].data = other.data
        with pytest.raises((TypeError, ValueError), match=message):
            opt.step()
        params[1].data = own
        opt.step(), opt.step()
    assert opt.state[params[0]]["step"] == 11


@pytest.mark.parametrize("gap", [False, True])
@pytest.mark.parametrize("lazy", [torch.conj, torch._neg_view])
def test_a_lazy_view_in_the_place_of_a_known_gradient_is_seen(lazy, gap, device, scans):
    run(*(both := in_groups(device, torch.complex64, foreach=False)), steps=3)
    for opt, resolve in zip(both, (lambda x: x, lambda x: x.resolve_conj().resolve_neg()), strict=True):
        first, second, *_ = weights(opt)
        first.grad, second.grad = resolve(lazy(first.grad)), None if gap else second.grad
        opt.step()
    assert_agree(*both, 4)


def test_a_scheduled_number_out_of_range_is_refused_under_torchs_name(device):
    run(opt := ours.RMSprop([{"params": [each]} for each in parameters(device)]), steps=2)
    opt.param_groups[1]["alpha"] = 1.5
    for _ in range(2):
        with pytest.raises(ValueError, match=r"param_groups\[1\]: alpha: expected"):
            opt.step()


def _transposed_gradient(opt, param, value):
    param.grad = param.grad.t().contiguous().t() if param.grad is not None else None


HABITS = [
    lambda opt, param, value: setattr(param, "data", param.data * (1 - value)),
    lambda opt, param, value: setattr(param, "grad", None),
    _transposed_gradient,
    lambda opt, param, value: opt.param_groups[0].update(lr=value),
    lambda opt, param, value: opt.param_groups[1].update(lr=torch.tensor(value, dtype=torch.float64)),
    lambda opt, param, value: opt.param_groups[2].update(weight_decay=value, betas=[value, 0.9]),
    lambda opt, param, value: opt.param_groups[0].update(maximize=value > 0.2, eps=value / 100 + 1e-3),
    lambda opt, param, value: opt.param_groups[0].update(note=value),
    lambda opt, param, value: opt.state_dict(),
]


@pytest.mark.usefixtures("native", "scans")
@given(
    st.lists(
        st.lists(st.tuples(st.sampled_from(HABITS), st.integers(0, 5), st.sampled_from([0.0, 0.1, 0.5])), max_size=3),
        min_size=4,
        max_size=9,
    )
)
def test_any_mix_of_habits_gives_torchs_float64_result(steps):
    both = in_groups("cpu", torch.float64, foreach=False)
    for seed, habits in enumerate(steps):
        for opt in both:
            give_gradients(opt, seed)
            for habit, at, value in habits:
                habit(opt, weights(opt)[at], value)
            opt.step()
    assert_agree(*both, len(steps))


def test_adding_a_group_checks_two_and_still_names_a_bad_one(monkeypatch):
    opt, checked = ours.SGD([{"params": torch.ones(1)} for _ in range(5)], clip_norm=1), []
    with pytest.raises(ValueError, match=r"param_groups\[5\]: clip_norm"):
        opt.add_param_group({"params": torch.ones(1), "clip_norm": 2})
    monkeypatch.setattr(opt, "_check", checked.append)
    opt.add_param_group({"params": torch.ones(1)})
    assert list(map(len, checked)) == [2]
