"""Muon against recorded runs of timm's and HeavyBall's. fixtures/record_muon_peers.py made those."""

import json
from pathlib import Path

import pytest

import optim_gpu as og

from ..support import assert_close

RECORDED = json.loads((Path(__file__).parents[1] / "fixtures/muon_peers.json").read_text())


@pytest.mark.parametrize("run", RECORDED["runs"], ids=lambda run: run["name"])
def test_muon_follows_its_peer(xp, run):
    count = len(run["weights"])
    params = {f"layer{at}": xp.array(start) for at, start in enumerate(RECORDED["start"][:count])}
    opt = getattr(og, run["rule"])(params, ns_dtype="float64", **run["options"])
    for grads, opt.lr in zip(RECORDED["grads"], RECORDED["rates"], strict=True):
        opt.step(list(map(xp.array, grads[:count])))
    for param, expected in zip(params.values(), run["weights"], strict=True):
        assert_close(param, expected, len(RECORDED["rates"]), run["dtype"])
