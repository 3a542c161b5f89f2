"""A `state_dict` that is held while steps go on, or that passes between us and other optimizers."""

import copy
import pickle
from pathlib import Path

import pytest
import torch

import optim_gpu.torch as ours
from bench.harness.measure import peak_bytes

from ..fixtures import version_1_torch
from .support import assert_agree, bits, flat, in_torch, parameters, run, stateful, through_a_file, weights


def twin(opt, kind, **options):
    return kind([torch.nn.Parameter(param.detach().clone()) for param in weights(opt)], **options)


@in_torch
@pytest.mark.parametrize("between", [lambda opt: None, lambda opt: opt.load_state_dict(opt.state_dict())])
def test_a_held_state_dict_is_one_moment_in_time(name, between, device):
    run(opt := getattr(ours, name)(parameters(device), **stateful(name)), steps=2)
    held = opt.state_dict()
    between(opt)
    run(opt, steps=range(2, 5))
    assert [entry["step"] for entry in held["state"].values()] == [5] * 4
    (other := twin(opt, type(opt))).load_state_dict(held)
    assert bits(other) == bits(opt)


def test_a_held_state_dict_stands_still_once_the_state_is_replaced():
    run(opt := ours.Adam(parameters("cpu")), steps=2)
    held = opt.state_dict()
    opt.load_state_dict(saved := copy.deepcopy(held))
    run(opt, steps=3)
    assert held["state"][0]["step"] == 2
    assert torch.equal(held["state"][0]["exp_avg"], saved["state"][0]["exp_avg"])


@pytest.mark.parametrize("step", [torch.zeros(()), torch.zeros(1), torch.tensor(0), torch.tensor(0, dtype=torch.int32)])
@pytest.mark.parametrize("backend", ["numpy", "native"], indirect=True)  # Shared memory is the host's.
def test_optimizers_that_share_their_state_share_its_count(step, backend):
    entry = {"step": step.clone(), "exp_avg": torch.zeros(1), "exp_avg_sq": torch.zeros(1)}
    w, optimizers = torch.ones(1), []
    for tensor in entry.values():
        tensor.share_memory_()
    for _ in range(2):
        optimizers.append(ours.Adam([w], 0.1))
        optimizers[-1].state[w] = dict(entry)
    w.grad = torch.ones(1)
    for opt in optimizers * 2:
        opt.step()
    assert (entry["step"].item(), w.item()) == (4, pytest.approx(0.6))


def test_parameters_that_were_given_one_count_each_get_their_own():
    opt, step = ours.SGD(params := parameters("cpu")), torch.tensor(3)
    opt.state.update({param: {"step": step} for param in params})
    run(opt, steps=2)
    assert [opt.state[param]["step"] for param in params] == [5] * 4


@in_torch
@pytest.mark.parametrize("how", [{"foreach": False}, {"foreach": True}])
def test_torch_cannot_take_int8_codes_for_moments(name, how):
    run(opt := getattr(ours, name)(parameters("cpu"), state_dtype="int8", **how, **stateful(name)), steps=2)
    theirs = twin(opt, getattr(torch.optim, name), **stateful(name))
    theirs.load_state_dict(through_a_file(opt.state_dict()))
    with pytest.raises((TypeError, AttributeError, RuntimeError)):
        run(theirs, steps=1)
    assert flat(weights(theirs)) == pytest.approx(flat(weights(opt)), rel=1e-4)


@pytest.mark.parametrize("route", ["state_dict", "pickle"])
def test_what_the_first_release_wrote_loads_whole(route):
    saved = torch.load(Path(version_1_torch.__file__).with_suffix(".pt"), weights_only=True)
    opt = version_1_torch.stepped()
    if route == "pickle":
        other = pickle.loads(saved["pickle"].numpy().tobytes())
    else:
        groups = [{"params": [each.detach().clone() for each in group["params"]]} for group in opt.param_groups]
        (other := ours.NAdam(groups)).load_state_dict(saved["state_dict"])
    assert bits(other) == bits(opt)
    run(opt, other, steps=2)
    assert bits(other) == bits(opt)


@pytest.mark.parametrize(
    ("theirs", "mine", "unknown"),
    [("Adam", "SGD", "exp_avg"), ("Adagrad", "SGD", "sum"), ("Adadelta", "RMSprop", "acc_delta")],
)
def test_another_rules_state_is_refused_by_name(theirs, mine, unknown):
    run(source := getattr(torch.optim, theirs)(parameters("cpu")), steps=1)
    run(opt := twin(source, getattr(ours, mine), momentum=0.9), steps=1)
    before = bits(opt)
    with pytest.raises(ValueError, match=rf"unknown \['{unknown}'.* without \['momentum_buffer'\]"):
        opt.load_state_dict(source.state_dict())
    assert bits(opt) == before


def test_other_keys_stay_beside_whole_state_and_before_a_first_step():
    opt = ours.SGD(params := parameters("cpu"), momentum=0.9)
    opt.state[params[0]]["old_p"] = torch.ones(2)
    run(opt, steps=1)
    (other := twin(opt, ours.SGD)).load_state_dict(opt.state_dict())
    assert other.state[weights(other)[0]].keys() == {"step", "momentum_buffer", "old_p"}


def test_a_count_may_stand_in_the_group_or_be_missing_where_it_does_not_matter():
    run(theirs := torch.optim.Adam(parameters("cpu")), steps=3)
    saved = through_a_file(theirs.state_dict())
    for entry in saved["state"].values():
        saved["param_groups"][0]["step"] = entry.pop("step")
    (opt := twin(theirs, ours.Adam)).load_state_dict(saved)
    run(opt, theirs, steps=[3])
    assert_agree(opt, theirs, 4)
    lion = ours.Lion([w := torch.ones(1)])
    lion.load_state_dict({"state": {0: {"exp_avg": torch.ones(1)}}, "param_groups": [{"params": [0]}]})
    assert lion.state[w]["exp_avg"] == 1


@pytest.mark.parametrize("saved_as", ["module.w", None])
@pytest.mark.parametrize(("name", "where"), [("w", "live"), (None, "live"), ("w", "saved"), ("w", "both")])
def test_factors_follow_their_parameters_whatever_the_saved_names(saved_as, name, where):
    def stepped(name, with_factor, saved=None):
        w = torch.ones(1)
        opt = ours.Adam([(name, w) if name else w], 0.1, **{"lr_mult": {name or 0: 2}} if with_factor else {})
        if saved:
            opt.load_state_dict(saved)
        w.grad = torch.ones(1)
        opt.step()
        return opt.state_dict(), w.item()

    saved, _ = stepped(saved_as, where != "live")
    assert stepped(name, where != "saved", saved)[1] == pytest.approx(0.8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_load_into_int8_takes_little_memory(dtype):
    size = 1 << 21
    run(theirs := torch.optim.Adam(parameters("cpu", dtype, [(size,)])), steps=1)
    opt = twin(theirs, ours.Adam, state_dtype="int8")
    assert peak_bytes(lambda: opt.load_state_dict(theirs.state_dict())) < 4 * size


def test_saved_int8_entries_may_be_put_straight_into_the_state_as_zero_does():
    run(opt := ours.Adam(parameters("cpu"), state_dtype="int8"), steps=2)
    other = twin(opt, ours.Adam, state_dtype="int8")
    other.state.update(zip(weights(other), copy.deepcopy(opt.state_dict())["state"].values(), strict=True))
    run(opt, other, steps=1)
    assert flat(weights(other)).tolist() == flat(weights(opt)).tolist()


@pytest.mark.parametrize("live", [{"lr_in_momentum": True}, {"convention": "keras"}])
def test_a_buffer_that_a_live_option_would_misread_is_refused(live):
    run(theirs := torch.optim.SGD(parameters("cpu"), 0.01, 0.5), steps=1)
    opt = twin(theirs, ours.SGD, momentum=0.5, **live)
    with pytest.raises(ValueError, match=r"lr_in_momentum: .*momentum_buffer"):
        opt.load_state_dict(theirs.state_dict())
    run(opt, steps=1)
    (other := twin(opt, ours.SGD)).load_state_dict(opt.state_dict())
    assert bits(other) == bits(opt)


@pytest.mark.parametrize("d", [0.0, 10**400, torch.zeros(())], ids=["0", "huge", "a tensor"])
def test_a_saved_estimate_that_prodigy_cannot_step_with_is_refused(d):
    run(opt := ours.Prodigy(parameters("cpu")), steps=1)
    (saved := opt.state_dict())["param_groups"][0]["d"] = d
    with pytest.raises(ValueError, match="'d'"):
        opt.load_state_dict(saved)
