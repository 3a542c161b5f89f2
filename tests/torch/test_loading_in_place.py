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
@pytest.mark.parametrize("route", ["in place", "set", "full"])
@pytest.mark.parametrize(("make", "steps"), [(adam, 1), (adam, 5), (combined, 5)])
def test_a_partial_load_that_passes_over_the_moments_is_refused(formats, route, make, steps, tmp_path):
    dcp.save(both(trained(lambda model: make(model, state_dtype=formats[0]), steps)), checkpoint_id=tmp_path)
    run = trained(lambda model: make(model, state_dtype=formats[1]), 0)
    with pytest.raises(ValueError, match=r"exp_avg of parameter 0: .*allow_partial_load.*state_dtype"):  # noqa: PT012
        load(run, tmp_path, route, dcp.DefaultLoadPlanner(allow_partial_load=True))
        assert route == "in place"
        step(*run)
