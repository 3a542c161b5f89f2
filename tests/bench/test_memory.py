"""The memory benchmark, on a tiny model. The GPU check's trial takes it on CUDA tensors."""

import re
from functools import partial

import pytest
import torch

from bench.harness import workloads
from bench.memory import footprint, formats, in_backward
from bench.memory.model import GPT2, TINY, Size
from bench.scenarios.formats import FLOAT32

from .test_bench import bench


def test_the_model_has_gpt2s_shapes():
    with torch.device("meta"):
        assert [param.shape for param in GPT2(Size()).parameters()] == workloads.gpt2()


def test_the_meter_sees_a_temporary_and_a_later_free():
    meter = footprint.Meter("cpu", 5)
    with meter.watching():
        kept = [torch.empty(100, dtype=torch.uint8)]
        torch.empty(1000, dtype=torch.uint8)
    assert (meter.now, meter.peak) == (105, 1105)
    with meter.watching():
        kept.clear()
    assert (meter.now, meter.peak) == (5, 105)


def test_momentum_takes_the_bytes_of_the_weights():
    found = footprint.footprint(GPT2(TINY), TINY, partial(torch.optim.SGD, momentum=0.9), in_backward=False)
    assert (found.state, found.held) == (4, 12)
    assert found.peak > 12


def test_muon_is_measured_on_the_hidden_matrices_and_a_missing_library_is_named(monkeypatch):
    absent = formats.Contender("bench.no_such_library", "Muon", {})
    monkeypatch.setattr(formats, "contenders", lambda *_: [formats.Contender("torch.optim", "Muon", {}), absent])
    found = [row[3:5] for row in formats.rows("Muon", TINY, "cpu")]
    assert found == [("4.00", "12.00"), ("not installed", ""), ("2.00", "6.00"), ("not installed", "")]


def test_a_way_that_does_not_step_is_not_timed(monkeypatch):
    usual = footprint.backward_and_step
    monkeypatch.setattr(in_backward, "backward_and_step", lambda *given: given[-1] or usual(*given))
    with pytest.raises(AssertionError, match="lowered the loss"):
        in_backward.checked_runs(TINY, "cpu", FLOAT32, (1, 2))


def test_each_study_runs():
    done = bench("bench.memory", "--cpu", "--tiny", "--rules", "Adafactor")
    assert done.returncode == 0, done.stderr
    for row in (
        r"Adafactor +\| bfloat16 +\| ours +\| 2\.",
        r"untied .*\| yes",
        r"float32 +\| \d",
        r"\| 0\.5\d+ +\| 0\.5,",
    ):
        assert re.search(row, done.stdout)
