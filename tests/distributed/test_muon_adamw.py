"""Runs on_gloo_muon_adamw.py on two ranks."""

import sys

import pytest

from .test_launch import HERE, PYTEST, run_together


def test_on_gloo(tmp_path):
    pytest.importorskip("torch")
    command = [sys.executable, *PYTEST, HERE / "on_gloo_muon_adamw.py"]
    output = run_together([(command, {"RANK": str(at), "WORLD_SIZE": "2"}) for at in range(2)], tmp_path)
    assert output.count(" passed") == 2
