"""examples/muon_fsdp.py, for a few steps on gloo."""

import pytest


def test_a_run_that_resumes_on_fewer_ranks_follows_the_uninterrupted_one(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    from muon_fsdp import plot, run

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    straight = run(1, tmp_path / "straight", "MuonAdamW", range(20), 20)
    first = run(2, tmp_path / "halves", "MuonAdamW", range(10), 20)
    resumed = run(1, tmp_path / "halves", "MuonAdamW", range(10, 20), 20)
    assert first | resumed == pytest.approx(straight, rel=1e-5)
    assert straight[20] < straight[10] < 5

    pytest.importorskip("matplotlib")
    plot({"first": first, "resumed": resumed}, path := tmp_path / "losses.png")
    assert path.read_bytes().startswith(b"\x89PNG")
