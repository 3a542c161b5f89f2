"""Results and pickles of earlier releases."""

import pickle
from pathlib import Path

import numpy as np
import pytest

from .fixtures import release_2, results, version_1_pickles
from .support import assert_close, host

FIXTURES = Path(results.__file__).parent
RECORDED = [line.split() for line in (FIXTURES / "results.txt").read_text().splitlines()]


@pytest.mark.parametrize(("rule", "name", "kind", "digest"), RECORDED)
def test_results_on_numpy_keep_their_bits(rule, name, kind, digest):
    assert results.digest(results.run(np, "numpy", rule, name, kind)) == digest


def test_pickles_of_the_first_release_load_and_go_on():
    optimizers, others = pickle.loads((FIXTURES / "version_1.pickle").read_bytes())
    expected, expected_others = version_1_pickles.objects()
    assert others == expected_others
    for opt, twin in zip(optimizers, expected, strict=True):
        opt.step(), twin.step()
        assert (type(opt), opt.config(), opt.weight_decay) == (type(twin), twin.config(), twin.weight_decay)
        assert_close(opt.state["w"]["ema"], twin.state["w"]["ema"], 2)


@pytest.fixture(scope="module")
def second_release(tmp_path_factory):
    return release_2.unpacked("release_2", tmp_path_factory.mktemp("release_2"))


def opened(xp, folder, case, form):
    """An optimizer that has what the second release stored, its weights, and the record of that run."""
    recorded = pickle.loads((folder / f"{case}.pickle").read_bytes())
    if form == "pickle":
        return *pickle.loads(recorded["pickle"]), recorded
    weights = {key: xp.array(x) for key, x in recorded["weights"].items()}
    opt = release_2.optimizer(case, weights)
    opt.load(folder / f"{case}.safetensors") if form == "file" else opt.load_state_dict(recorded["state_dict"])
    return opt, weights, recorded


def assert_has_the_recorded_state(opt, recorded):
    for key, arrays in recorded["decoded"].items():
        assert opt.state[key]["step"] == release_2.STEPS
        for name, expected in arrays.items():
            assert (host(opt.full_precision(key, name)) == expected).all(), name


def step_once_more(xp, opt):
    xp = xp if hasattr(opt.param_groups[0]["params"][0], "get") else np  # A pickle brings NumPy's arrays.
    opt.step({key: xp.asarray(x) for key, x in release_2.gradients(release_2.STEPS).items()})


@pytest.mark.parametrize("case", [*release_2.CASES, "Combined"])
def test_what_the_second_release_stored_opens_whole_and_goes_on(xp, second_release, case):
    for form in ("file", "state_dict", "pickle"):
        opt, weights, recorded = opened(xp, second_release, case, form)
        assert_has_the_recorded_state(opt, recorded)
        step_once_more(xp, opt)
        for key, expected in recorded["next"].items():
            assert_close(host(weights[key]), expected)
            assert_close(host(opt.state[key]["ema"]), recorded["next_ema"][key])


@pytest.mark.parametrize("form", ["file", "state_dict", "pickle"])
@pytest.mark.parametrize("case", release_2.COMPACT)
def test_compact_state_of_the_second_release_keeps_its_values(second_release, case, form):
    opt, weights, recorded = opened(np, second_release, case, form)
    assert_has_the_recorded_state(opt, recorded)
    step_once_more(np, opt)
    assert all(np.isfinite(x).all() and (x != recorded["weights"][key]).any() for key, x in weights.items())
