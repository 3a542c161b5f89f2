"""The rules that torch lacks, against recorded runs of their references. fixtures/record_references.py made those."""

import json
from pathlib import Path

import numpy as np
import pytest

import optim_gpu as og

from ..support import assert_close, host

RECORDED = json.loads((Path(__file__).parents[1] / "fixtures/references.json").read_text())


def joined(arrays):
    return np.concatenate([host(each).ravel() for each in arrays])


@pytest.mark.parametrize("run", RECORDED["runs"], ids=lambda run: "-".join([run["rule"], *run["options"]]))
def test_a_rule_follows_its_reference_under_the_references_names(xp, run):
    params, steps = list(map(xp.array, RECORDED["start"])), len(run["rates"])
    opt = og.create(run["rule"], params, convention="keras" if run["rule"] == "FTRL" else None, **run["options"])
    for grads, opt.lr in zip(RECORDED["grads"], run["rates"], strict=True):
        opt.step(list(map(xp.array, grads)))
    assert_close(joined(params), joined(run["weights"]), steps, run.get("dtype"))
    if "average" in run:
        with opt.averaged():
            assert_close(joined(params), joined(run["average"]), steps)
    if "d" in run:
        assert float(opt.state[1]["d"]) == pytest.approx(run["d"], rel=1e-9)


KNOWN = {
    "Rprop": ({}, [0.78, 2.05, 2.636, 3.636]),
    "ASGD": ({"lambd": 0.5, "t0": 0}, [0.772549, 1.720708, 2.03716, 3.172692]),
    "Adafactor": ({}, [0.863748, 1.89212, 2.314571, 3.491282]),
    "Muon": ({"ns_dtype": "float64"}, [0.931787, 1.977681, 2.690866, 3.769742]),
    "ScheduleFreeAdamW": ({}, [0.87, 2.02743, 2.826561, 3.79]),
    "Prodigy": ({"d0": 0.5}, [0.56456, 2.196618, 2.414525, 3.381895]),
    "AdEMAMix": ({"betas": (0.5, 0.9, 0.99), "t_alpha": 4, "t_beta3": 4}, [0.779392, 2.083018, 2.683954, 3.655171]),
    "FTRL": ({"l1": 2.5, "convention": "keras"}, [0.352566, 1.57819, 2.421302, 2.33444]),
    "RowwiseAdagrad": ({}, [0.930443, 2.025898, 2.758507, 3.884464]),
    "LARS": ({"trust_coefficient": 0.5}, [0.741614, 2.065554, 1.915195, 3.490676]),
}
AVERAGES = {"ASGD": [0.742584, 1.811537, 2.135714, 3.298966], "ScheduleFreeAdamW": [0.866667, 2.034254, 2.832263, 3.8]}


@pytest.mark.parametrize("rule", KNOWN)
def test_known_values(xp, rule):
    options, expected = KNOWN[rule]
    opt = getattr(og, rule)(param := xp.array([[1.0, 2], [3, 4]]), 0.1, **options)
    for grad in ([[1, -2], [3, 1]], [[1, 1], [2, 1]], [[-1, 1], [1, 1]]):
        opt.step(xp.array(grad, float))
    stepped = host(param)
    assert stepped.ravel() == pytest.approx(expected, abs=1e-6)
    if rule in AVERAGES:
        with opt.averaged():
            assert host(param).ravel() == pytest.approx(AVERAGES[rule], abs=1e-6)
        assert (host(param) == stepped).all()
