"""torch.distributed.checkpoint, which loads into the live tensors of a `state_dict`."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import optim_gpu.torch as ours

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def trained(make, steps, device="cpu"):
    model = torch.nn.Linear(16, 1, device=device)
    torch.nn.init.ones_(model.weight), torch.nn.init.ones_(model.bias)
    return step(model, make(model), steps)


def step(model, opt, steps=1):
    for _ in range(steps):
        for param in model.parameters():
            param.grad = torch.ones_like(param)
        opt.step()
    return model, opt


def both(run, **options):
    saved = get_state_dict(*run, options=StateDictOptions(**options))
    return dict(zip(("model_state_dict", "optim_state_dict"), saved, strict=True))


def load(run, folder, route, planner=None):
    options = {"full_state_dict": "full" in route, "cpu_offload": "offloaded" in route}
    dcp.load(saved := both(run, **options), checkpoint_id=folder, planner=planner)
    if route != "in place":
        saved = copy.deepcopy(saved) if route == "copied" else saved
        set_state_dict(*run, **saved, options=StateDictOptions(**options))


def adam(model, **options):
    return ours.Adam(model.parameters(), 0.1, **options)


def combined(model, **options):
    return ours.Combined(ours.Adam([model.weight], 0.1, **options), ours.SGD([model.bias]))


@pytest.mark.parametrize("route", ["in place", "set", "full", "full and offloaded"])
@pytest.mark.parametrize("make", [adam, combined])
def test_the_count_loads_with_the_moments(route, make, device, tmp_path):
    dcp.save(both(trained(make, 5, device)), checkpoint_id=tmp_path)
    load(run := trained(make, 0, device), tmp_path, route)
    model, opt = step(*run)
    assert (opt.state[model.weight]["step"], model.weight[0, 0].item()) == (6, pytest.approx(0.4))


def test_a_state_dict_held_through_steps_can_be_loaded_into_and_the_optimizer_copied(device, tmp_path):
    dcp.save(both(trained(adam, 5, device)), checkpoint_id=tmp_path)
    held = both(run := trained(adam, 1, device))
    step(*run, 8)
    dcp.load(held, checkpoint_id=tmp_path)
    for model, _ in (step(*copy.deepcopy(run)), step(*run)):
        assert model.weight[0, 0].item() == pytest.approx(0.4)


def test_a_count_may_be_edited_in_a_state_dict_or_in_the_state(device):
    model, opt = trained(adam, 1, device)
    saved = opt.state_dict()
    saved["state"][0]["step"].fill_(7)
    opt.state[model.bias]["step"].fill_(3)
    step(model, opt)
    assert [entry["step"] for entry in saved["state"].values()] == [8, 4]


@pytest.mark.parametrize("route", ["in place", "set"])
def test_prodigy_keeps_its_estimate_with_an_empty_first_group(route, tmp_path):
    def make(model):
        return ours.Prodigy([{"params": []}, {"params": model.parameters()}])

    dcp.save(both(first := trained(make, 8)), checkpoint_id=tmp_path)
    load(second := trained(make, 0), tmp_path, route)
    estimates = [float(step(*run)[1].param_groups[1]["d"]) for run in (first, second)]
    assert estimates[0] == estimates[1] > 1e-5


@pytest.mark.parametrize("formats", [(None, "int8"), ("int8", None)])
@pytest.mark.parametrize("route", ["in place", "set", "full", "copied"])
@pytest.mark.parametrize(("make", "steps"), [(adam, 1), (adam, 5), (combined, 5)])
def test_a_partial_load_that_passes_over_the_moments_is_refused(formats, route, make, steps, tmp_path):
    dcp.save(both(trained(lambda model: make(model, state_dtype=formats[0]), steps)), checkpoint_id=tmp_path)
    run = trained(lambda model: make(model, state_dtype=formats[1]), 0)
    with pytest.raises(ValueError, match=r"exp_avg of parameter 0: .*allow_partial_load.*state_dtype"):  # noqa: PT012
        load(run, tmp_path, route, dcp.DefaultLoadPlanner(allow_partial_load=True))
        assert route == "in place"
        step(*run)


def partly(run, folder, route="set"):
    load(run, folder, route, dcp.DefaultLoadPlanner(allow_partial_load=True))
    return run


def in_groups(**first):
    return lambda model: ours.Adam([{"params": [model.weight], **first}, {"params": [model.bias]}])


def sgd(kind=ours.SGD, **options):
    return lambda model: kind(model.parameters(), 0.1, **options)


@pytest.mark.parametrize(
    ("saved", "live", "steps"),
    [
        (in_groups(), in_groups(state_dtype="int8"), 0),
        (in_groups(), in_groups(state_dtype="int8"), 3),
        (sgd(torch.optim.SGD, momentum=0.9), sgd(momentum=0.9, state_dtype="int8"), 0),
        (sgd(momentum=0.9, state_dtype="int8"), sgd(momentum=0.9), 0),
    ],
)
def test_moments_that_were_passed_over_show_without_a_new_count(saved, live, steps, tmp_path):
    dcp.save(both(trained(saved, 1)), checkpoint_id=tmp_path)
    with pytest.raises(ValueError, match="allow_partial_load"):
        partly(trained(live, steps), tmp_path)


@pytest.mark.parametrize("state_dtype", [None, "int8"])
def test_an_offloaded_dict_is_refused_only_if_its_moments_were_passed_over(state_dtype, device, tmp_path):
    run = trained(adam, 0, device)
    for _ in range(5):  # Zero gradients leave the moments as a partial load would.
        for param in run[0].parameters():
            param.grad = torch.zeros_like(param)
        run[1].step()
    dcp.save(both(run), checkpoint_id=tmp_path)
    model, _ = run = trained(lambda model: adam(model, state_dtype=state_dtype), 0, device)
    if state_dtype:
        with pytest.raises(ValueError, match="allow_partial_load"):
            partly(run, tmp_path, "offloaded")
    else:
        assert step(*partly(run, tmp_path, "offloaded"))[1].state[model.weight]["step"] == 6


@pytest.mark.parametrize("route", ["in place", "set", "full"])
def test_a_run_without_momentum_loads_partly_into_one_with_it(route, tmp_path):
    dcp.save(both(trained(sgd(), 5)), checkpoint_id=tmp_path)
    model, _ = step(*partly(trained(sgd(momentum=0.9), 0), tmp_path, route))
    assert model.weight[0, 0].item() == pytest.approx(0.4)


@pytest.mark.parametrize(("steps", "count"), [(0, 0), (1, 9), (3, 0), (3, 9)])
def test_a_count_may_be_edited_between_get_and_set(steps, count):
    saved = both(run := trained(adam, steps))
    for entry in saved["optim_state_dict"]["state"].values():
        entry["step"].fill_(count)
    set_state_dict(*run, **saved)
    model, opt = step(*run)
    assert opt.state[model.weight]["step"] == count + 1


def test_a_torch_optimizer_that_has_cast_our_moments_does_not_advance_our_count(device):
    model, opt = trained(lambda model: adam(model.bfloat16()), 5, device)
    twin, theirs = trained(lambda model: torch.optim.Adam(model.bfloat16().parameters()), 0, device)
    theirs.load_state_dict(opt.state_dict())
    for _ in range(2):
        step(twin, theirs, 10), step(model, opt)
    assert (opt.state[model.weight]["step"], theirs.state[twin.weight]["step"]) == (7, 25)


@pytest.mark.parametrize("route", ["in place", "set"])
@pytest.mark.parametrize("kind", [ours.Adam, ours.ASGD])
def test_an_ema_that_a_checkpoint_lacks_starts_from_the_loaded_weights(kind, route, tmp_path):
    dcp.save(both(trained(sgd(kind), 5)), checkpoint_id=tmp_path)
    model, opt = step(*partly(trained(sgd(kind, ema_decay=0.99), 0), tmp_path, route))
    assert opt.state[model.bias]["ema"].item() == pytest.approx(0.499, abs=1e-4)


@pytest.mark.parametrize("route", ["in place", "set"])
def test_lr_in_momentum_takes_its_own_run_and_not_one_of_torchs_sgd(route, tmp_path):
    make = sgd(momentum=0.5, lr_in_momentum=True)
    dcp.save(both(trained(make, 1)), checkpoint_id=tmp_path / "ours")
    dcp.save(both(trained(sgd(torch.optim.SGD, momentum=0.5), 1)), checkpoint_id=tmp_path / "torch")
    copy.deepcopy(run := partly(trained(make, 0), tmp_path / "ours", route))
    assert step(*run)[0].bias.item() == pytest.approx(0.75)
    with pytest.raises(ValueError, match="lr_in_momentum: expected it to stay False"):
        step(*partly(trained(make, 0), tmp_path / "torch", route))
