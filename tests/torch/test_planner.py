"""`LoadPlanner`, which passes over the keys that a checkpoint lacks unless state would be lost."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp

import optim_gpu.torch as ours
from optim_gpu.torch.checkpoint import LoadPlanner

from .support import NAMES
from .test_loading_in_place import adam, both, combined, load, sgd, step, trained

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def with_options(make, **options):
    return lambda model: make(model, **options)


def weights(run):
    return [each.tolist() for each in run[0].parameters()]


@pytest.mark.parametrize(
    "make",
    [
        *(sgd(getattr(ours, name)) for name in NAMES),
        with_options(adam, state_dtype="int8", ema_decay=0.9, amsgrad=True),
        with_options(combined, state_dtype="int8"),
        sgd(momentum=0.9, lr_in_momentum=True),
        sgd(momentum=0.9, convention="keras"),
        sgd(ours.Prodigy),
        sgd(ours.MuonAdamW),
    ],
)
@pytest.mark.parametrize("route", ["in place", "set"])
def test_a_run_resumes(make, route, tmp_path):
    dcp.save(both(first := trained(make, 3)), checkpoint_id=tmp_path)
    load(second := trained(make, 0), tmp_path, route, LoadPlanner())
    assert weights(step(*second, 2)) == weights(step(*first, 2))


@pytest.mark.parametrize("kind", ["SGD", "RMSprop"])
@pytest.mark.parametrize("route", ["in place", "set", "full and offloaded"])
def test_a_run_of_torchs_goes_on_with_options_that_it_lacked(kind, route, tmp_path):
    dcp.save(both(first := trained(sgd(getattr(torch.optim, kind), momentum=0.9), 3)), checkpoint_id=tmp_path)
    make = sgd(getattr(ours, kind), momentum=0.9, clip_norm=100, ema_decay=0.9, lr_in_momentum=False)
    load(second := trained(make, 0), tmp_path, route, LoadPlanner())
    assert step(*second)[0].bias.item() == pytest.approx(step(*first)[0].bias.item())
    assert second[1].clip_norm == 100


TORCHS = sgd(torch.optim.SGD, momentum=0.9)


@pytest.mark.parametrize(
    ("saved", "live", "message"),
    [
        (adam, with_options(adam, state_dtype="int8"), "exp_avg: .*would be lost.*state_dtype"),
        (with_options(adam, state_dtype="int8"), adam, "int8_codes: .*would be lost.*state_dtype"),
        (TORCHS, sgd(momentum=0.9, state_dtype="int8"), "momentum_buffer: .*would be lost"),
        (TORCHS, adam, "momentum_buffer: .*would be lost.*class"),
        (with_options(adam, ema_decay=0.9), adam, "ema: .*would be lost"),
        (TORCHS, sgd(momentum=0.9, lr_in_momentum=True), "lr_in_momentum: .*only the optimizer"),
        (sgd(momentum=0.9, lr_in_momentum=True), sgd(momentum=0.9), "lr_in_momentum: .*only the checkpoint"),
        (sgd(momentum=0.9), sgd(momentum=0.9, convention="keras"), "convention: .*only the optimizer"),
    ],
)
@pytest.mark.parametrize(
    "how", [{}, {"full_state_dict": True, "cpu_offload": True}, {"flatten_optimizer_state_dict": True}]
)
def test_state_that_would_be_lost_or_misread_is_refused_before_anything_is_read(saved, live, message, how, tmp_path):
    dcp.save(both(trained(saved, 5), **how), checkpoint_id=tmp_path)
    run, untouched = trained(live, 2), trained(live, 2)
    with pytest.raises(dcp.CheckpointException, match=message):
        dcp.load(both(run, **how), checkpoint_id=tmp_path, planner=LoadPlanner())
    assert weights(step(*run)) == weights(step(*untouched))


@pytest.mark.parametrize("lacking", ["model_state_dict", "optim_state_dict"])
def test_a_checkpoint_must_have_the_model_and_the_optimizer(lacking, tmp_path):
    dcp.save({key: x for key, x in both(trained(adam, 1)).items() if key != lacking}, checkpoint_id=tmp_path)
    with pytest.raises(dcp.CheckpointException, match=f"{lacking}.*: expected it in the checkpoint"):
        load(trained(adam, 0), tmp_path, "set", LoadPlanner())


def test_codes_that_were_saved_as_plain_tensors_load_only_as_codes(tmp_path):
    make = with_options(adam, state_dtype="int8")
    saved = copy.deepcopy(both(first := trained(make, 3)))
    for entry in saved["optim_state_dict"]["state"].values():
        entry.update({name: x["int8_codes"] for name, x in entry.items() if isinstance(x, dict)})
    dcp.save(saved, checkpoint_id=tmp_path)
    load(second := trained(make, 0), tmp_path, "set", LoadPlanner())
    assert weights(step(*second)) == weights(step(*first))
    with pytest.raises(dcp.CheckpointException, match=r"exp_avg_scale: .*would be lost"):
        load(trained(adam, 0), tmp_path, "set", LoadPlanner())
