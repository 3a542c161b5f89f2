"""What the torch classes of earlier releases stored."""

import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from ..fixtures import release_2, release_torch
from ..support import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
FORMS = ["state_dict", "pickle", "distributed"]
CASES = [(n, case) for n, cases in release_torch.CASES.items() for case in cases if case not in release_2.COMPACT]


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    return {n: release_2.unpacked(f"release_{n}_torch", tmp_path_factory.mktemp("release")) for n in (1, 2)}


def opened(folder, case, form):
    """An optimizer that has what a release stored, its model, and the record of that run."""
    recorded = torch.load(folder / f"{case}.pt", weights_only=False)
    if form == "pickle":
        return *pickle.loads(recorded["pickle"]), recorded
    net = release_torch.model(recorded["weights"] if form == "state_dict" else release_2.first_weights(case))
    own = {"lr_mult": 0.5} if (case, form) == ("lr_mult", "distributed") else {}  # It loads only the keys that we have.
    opt = release_torch.optimizer(case, net, **own)
    if form == "state_dict":
        opt.load_state_dict(torch.load(folder / f"{case}.state_dict.pt", weights_only=True))
    else:
        both = dict(zip(("model", "optimizer"), get_state_dict(net, opt), strict=True))
        dcp.load(both, checkpoint_id=folder / case)
        set_state_dict(net, opt, model_state_dict=both["model"], optim_state_dict=both["optimizer"])
    return opt, net, recorded


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("release", "case"), CASES)
def test_what_a_release_stored_opens_and_goes_on(releases, release, case, form):
    opt, net, recorded = opened(releases[release], case, form)
    release_torch.step(opt, net, release_2.STEPS)
    for key, expected in recorded["next"].items():
        assert_close(net[key].detach().numpy(), expected.numpy())
    for key, expected in recorded["next_ema"].items():
        assert_close(opt.state[net[key]]["ema"].numpy(), expected.numpy())


@pytest.mark.parametrize("case", release_2.COMPACT)
def test_compact_state_of_the_second_release_loads_in_place_too(releases, case):
    opt, net, _ = opened(releases[2], case, "distributed")
    twin = release_torch.optimizer(case, other := release_torch.model(release_2.first_weights(case)))
    dcp.load(
        dict(zip(("model", "optimizer"), get_state_dict(other, twin), strict=True)), checkpoint_id=releases[2] / case
    )
    for each in ((opt, net), (twin, other)):
        release_torch.step(*each, release_2.STEPS)
    assert all(torch.equal(net[key], other[key]) for key in net)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("case", release_2.COMPACT)
def test_compact_state_of_the_second_release_keeps_its_values(releases, case, form):
    opt, net, recorded = opened(releases[2], case, form)
    for key, tensors in recorded["decoded"].items():
        for name, expected in tensors.items():
            assert torch.equal(opt.full_precision(net[key], name), expected), name
    release_torch.step(opt, net, release_2.STEPS)
    assert all(x.isfinite().all() and not torch.equal(x, recorded["weights"][key]) for key, x in net.items())
