import copy
import pickle

import pytest
import torch

import optim_gpu.torch as ours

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
    through_a_file,
    weights,
)


def resumed(opt, make, **options):
    other = make([torch.nn.Parameter(param.detach().clone()) for param in weights(opt)], **options)
    other.load_state_dict(through_a_file(opt.state_dict()))
    return other


@in_torch
@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("foreach", [False, True])
def test_state_loads_in_both_directions(name, steps, foreach, device):
    needs_the_pinned_torch(name == "Adagrad" and not steps)
    opt, theirs = pair(name, device, lr=0.05, foreach=foreach, **stateful(name))
    run(opt, theirs, steps=steps)
    swapped = resumed(theirs, type(opt)), resumed(opt, type(theirs))
    run(theirs, *swapped, steps=range(3, 6))
    for each in swapped:
        assert_agree(each, theirs, 6)


FORMATS = [{}, {"rounding": "stochastic", "state_dtype": torch.bfloat16, "seed": 5}, {"state_dtype": "int8"}]


@pytest.mark.parametrize("name", ["SGD", "NAdam"])
@pytest.mark.parametrize("options", FORMATS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_resumed_run_has_the_same_bits_and_dtypes(name, options, dtype, device):
    opt = getattr(ours, name)(parameters(device, dtype), ema_decay=0.5, clip_norm=1, **stateful(name), **options)
    run(opt, steps=2)
    others = [resumed(opt, type(opt)), copy.deepcopy(opt), pickle.loads(pickle.dumps(opt))]
    assert all(bits(each) == bits(opt) for each in others)
    run(opt, *others, steps=range(2, 4))
    assert all(bits(each) == bits(opt) for each in others)


def test_a_run_whose_first_step_was_skipped_resumes(device):
    opt = ours.SGD(params := parameters(device), 0.1, 0.9, dampening=0.5, skip_nonfinite=True)
    give_gradients(opt, 0)
    params[0].grad[0] = torch.inf
    opt.step()
    run(opt, other := resumed(opt, ours.SGD), theirs := resumed(opt, torch.optim.SGD), steps=2)
    assert bits(opt) == bits(other)
    assert_agree(opt, theirs, 2)


@pytest.mark.parametrize("name", NAMES)
def test_a_load_shares_no_memory_with_its_source(name, device):
    opt, other = (getattr(ours, name)(parameters(device), **stateful(name)) for _ in range(2))
    run(opt, other, steps=2)
    other.load_state_dict(opt.state_dict())
    before = bits(opt)
    run(other, steps=1)
    assert bits(opt) == before


def test_options_that_a_torch_checkpoint_lacks_stay(device):
    run(theirs := torch.optim.Adam(parameters(device), 0.5, weight_decay=0.1), steps=1)
    group = resumed(theirs, ours.AdamW, clip_norm=2).param_groups[0]
    assert [group[key] for key in ("lr", "weight_decay", "clip_norm", "decoupled_weight_decay")] == [0.5, 0.1, 2, True]


def test_state_goes_into_int8_and_out_again(device):
    run(theirs := torch.optim.Adam(parameters(device)), steps=2)
    opt = resumed(theirs, ours.Adam, state_dtype="int8")
    assert opt.state[param := weights(opt)[0]]["exp_avg_sq"].dtype == torch.int8
    opt.param_groups[0]["state_dtype"] = None
    opt.step()
    assert opt.state[param].keys() == {"step", "exp_avg", "exp_avg_sq"}
    assert torch.allclose(opt.state[param]["exp_avg_sq"], theirs.state[weights(theirs)[0]]["exp_avg_sq"], 0.04, 0)


def test_a_remainder_that_torch_has_cast_is_dropped(device):
    run(opt := ours.Adam(parameters(device, torch.bfloat16)), steps=2)
    back = resumed(resumed(opt, torch.optim.Adam), ours.Adam)
    assert back.state[weights(back)[0]].keys() == {"step", "exp_avg", "exp_avg_sq"}


def test_a_large_count_survives(device):
    run(opt := ours.Adam(params := parameters(device)), steps=1)
    opt.state[params[0]]["step"].fill_(2**24)
    opt.step()
    assert (other := resumed(opt, ours.Adam)).state[weights(other)[0]]["step"] == 2**24 + 1


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda saved: saved["state"][1].pop("exp_avg_sq"), r"expected that of Adam, .* without \['exp_avg_sq'\]"),
        (lambda saved: saved["state"][1].pop("step"), r"without \['step'\]"),
        (lambda saved: saved["state"][1].update(exp_avg=torch.ones(1)), r"exp_avg of parameter 1: .* shape \(33,\)"),
        (lambda saved: saved["state"][1].update(exp_avg=torch.ones(33, dtype=torch.int8)), "with their exp_avg_scale"),
        (lambda saved: saved["state"][1].update(step=-1), "step of parameter 1"),
        (lambda saved: saved["param_groups"][0].update(eps=-1), "eps: expected"),
        (lambda saved: saved["param_groups"][0]["params"].pop(), "doesn't match the size"),
    ],
)
def test_a_bad_state_dict_changes_nothing(damage, message):
    run(opt := ours.Adam(parameters("cpu")), steps=1)
    damage(saved := through_a_file(opt.state_dict()))
    run(opt, steps=1)
    before = bits(opt)
    with pytest.raises(ValueError, match=message):
        opt.load_state_dict(saved)
    assert bits(opt) == before


def test_hooks_see_plain_state():
    run(opt := ours.Adam(params := parameters("cpu", torch.bfloat16)), steps=1)
    seen = []
    opt.register_state_dict_post_hook(lambda _, saved: seen.append(saved["state"][0]["step"].dtype))
    opt.register_load_state_dict_pre_hook(lambda _, saved: saved["state"][0].update(step=7))
    opt.register_load_state_dict_post_hook(lambda _: seen.append(opt.state[params[0]]["remainder"].dtype))
    opt.load_state_dict(opt.state_dict())
    assert seen == [torch.float32, torch.uint8]
    assert opt.state[params[0]]["step"] == 7


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_remainder_changes_its_width_with_the_state(dtype, device):
    run(opt := ours.SGD(params := parameters(device, dtype), 1e-3, state_dtype="int8"), steps=3)
    before = flat(map(opt.full_precision, params))
    for state_dtype in (None, "int8"):
        opt.param_groups[0].update(state_dtype=state_dtype, lr=0)
        opt.step()
        assert (flat(map(opt.full_precision, params)) == before).all()
