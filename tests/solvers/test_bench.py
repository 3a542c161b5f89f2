"""L-BFGS beside SciPy's L-BFGS-B, and the benchmark's own parts."""

from statistics import median

import numpy as np
import pytest

from bench.solvers.problems import HELD_OUT, TUNING


def test_each_problems_gradient_is_its_losss():
    for name, make in (TUNING | HELD_OUT).items():
        function, start, _ = make(rng := np.random.default_rng(0))
        x, nudge = start + rng.random(len(start)), 1e-6 * rng.normal(size=len(start))
        difference = (function(x + nudge)[0] - function(x - nudge)[0]) / 2
        assert difference == pytest.approx(function(x)[1] @ nudge, rel=1e-5), name


def test_it_needs_about_as_many_evaluations_as_scipy(native):
    pytest.importorskip("scipy")
    from bench.solvers.evaluations import needed

    counts = {name: needed(make(np.random.default_rng(0)), 700) for name, make in HELD_OUT.items()}
    assert {name: str(each) for name, each in counts.items() if not each.meet_the_target} == {}
    assert median(each.ours / each.theirs for each in counts.values()) <= 1.1


def test_the_timing_and_the_chart_run(native, tmp_path, monkeypatch):
    pytest.importorskip("scipy"), pytest.importorskip("matplotlib")
    from bench.solvers import chart, speed

    monkeypatch.setattr(speed, "optional", lambda _: None)  # torch.optim takes ten seconds to load.
    assert "float64, SciPy" in speed.report(20_000)
    chart.draw(tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
