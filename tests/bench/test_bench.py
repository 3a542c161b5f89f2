"""The benchmarks' whole path, at sizes whose times mean nothing."""

import json
import re
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest

import optim_gpu as og
from bench.harness import machine, measure, workloads
from bench.scenarios import catalogue, contenders, habits, references, torch_habits
from bench.scenarios.by_hand import CASES


def bench(module, *arguments):
    return subprocess.run([sys.executable, "-m", module, *arguments], cwd=machine.ROOT, text=True, capture_output=True)


def test_the_workloads_have_the_models_sizes():
    assert workloads.elements(workloads.resnet50()) == 25_557_032
    assert workloads.elements(workloads.gpt2()) == 124_439_808


@pytest.mark.parametrize("wrong", [{"lr": 0}, {"betas": (0.8, 0.999)}, {"betas": (0.9, 0.9)}, {"weight_decay": 0}])
def test_a_contender_with_a_wrong_result_is_not_timed(wrong):
    params, grads = [np.ones(5, "float32")], [np.linspace(-3, 3, 5, dtype="float32")]
    steps = contenders.contenders(machine.Machine(np, None, "host", 0), "AdamW", params, [grads])
    with pytest.raises(AssertionError, match="wrong is off"):
        contenders.check(np, steps | {"wrong": og.AdamW(params, grads=grads, **wrong).step}, params, [grads])


def test_it_writes_a_table_json_and_a_chart(tmp_path):
    pytest.importorskip("matplotlib")
    done = bench("bench", "--cpu", "--tiny", "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    rows = json.loads((tmp_path / "bench.json").read_text())["rows"]
    dense = {(workload, rule) for workload in workloads.DENSE for rule in (*CASES, "whole AdamW")}
    others = {
        ("formats", "AdamW"),
        ("transposed", "Adam"),
        *((workload, "Adam") for workload in ("rows", "rows of 1", "rows of 3", "rows of 45")),
        ("repeated rows", "SGD"),
        ("checkpoint", "Adam"),
        ("fitting", "Adam"),
        *(("references, gpt2", rule) for rule in references.REFERENCES),
        *(("muon, gpt2 × 1 at 1/96 width", f"Muon, {dtype}") for dtype in ("float32", "bfloat16")),
        *(("growth", growth) for growth in ("arrays", "elements", "groups added")),
        *(("habits", habit) for habit in habits.HABITS),
        *((f"function{habit}", rule) for habit in ("", ", new lr", ", new ema_decay") for rule in CASES),
    }
    if find_spec("torch"):
        others |= {
            (f"torch {name}", rule) for name in ("resnet50", "small") for rule in CASES.keys() - {"Lion", "LAMB"}
        } | {("torch habits", habit) for habit in torch_habits.HABITS}
    assert {(row["workload"], row["rule"]) for row in rows} == dense | others
    assert re.search(r"\| resnet50 +\| Adam ", done.stdout)
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")


def test_the_studies_of_formats_run(tmp_path):
    pytest.importorskip("sklearn"), pytest.importorskip("matplotlib")
    assert re.search(
        r"compensated, int8 state +\| 7.25 ", bench("bench.training", "--steps", "1", "--out", tmp_path).stdout
    )
    assert re.search(r"ours +\| \d", bench("bench.codes", "--steps", "4").stdout)


@pytest.mark.usefixtures("trace")
def test_a_simulated_device_is_counted(tmp_path):
    done = bench("bench", "--tiny", "--out", tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["counts.md"]
    assert re.search(r"whole AdamW +\| 3, 0, 0 ", done.stdout)


def figures_of(done):
    """The cells after each row's target, by its name without the model's."""
    assert done.returncode == 0, done.stderr
    rows = [[cell.strip() for cell in line.split("|")] for line in done.stdout.splitlines() if line.startswith("|")]
    return {row[1].split(": ")[-1]: row[3:-1] for row in rows}


@pytest.mark.usefixtures("trace")
def test_muons_counted_work_meets_its_targets():
    figures = figures_of(bench("bench.muon", "--tiny", "--only", "counts", "memory"))
    assert figures["operations at an aspect of 4, in n³"][0] == "60"
    assert float(figures["bytes of Muon's kernels, over 32 an element"][0]) >= 1
    assert float(figures["MiB in a step"][0]) > 0
    assert [name for name, cells in figures.items() if cells[-1] == "**no**"] == []


def test_muons_memory_and_errors_are_measured_beside_torchs():
    pytest.importorskip("torch")
    figures = figures_of(bench("bench.muon", "--tiny", "--cpu"))
    stack = 2 * 48 * 192 / 2**20  # the largest matrix in 16 bits
    assert all(float(cell) > stack for cell in figures["MiB in a step"][:3])
    on_arrays, on_tensors, torchs = map(float, figures["% of error in float16, spectrum 1/i"][:3])
    assert 0 < max(on_arrays, on_tensors) < torchs < 5


@pytest.mark.usefixtures("trace")
def test_a_simulated_device_is_not_timed(tmp_path):
    done = bench("bench.gpu_check", "--out", tmp_path)
    assert (done.returncode, list(tmp_path.iterdir())) == (1, [])
    assert "simulated" in done.stderr


def test_a_failed_measurement_does_not_end_the_benchmark(monkeypatch):
    monkeypatch.setattr(catalogue.start, "seconds", lambda *_: 1 / 0)
    monkeypatch.setattr(catalogue, "optional", lambda library: None)
    host, results = machine.Machine(np, None, "host", 2**30), measure.Results({}, on_gpu=False)
    for each in catalogue.measurements(host, tiny=True, only=["start", "rows", "checkpoint"]):
        measure.attempt(each, host, results)
    assert results.failures == ["FAILED: start: ZeroDivisionError: division by zero"]
    assert results.notes == ["Left out: checkpoint Adam needs safetensors."]
    assert {row.workload for row in results.rows} == {"rows", "rows of 1", "rows of 3", "rows of 45", "repeated rows"}


def test_an_error_in_torch_leaves_our_own_rows():
    host, results = machine.Machine(np, "no real torch", "host", 2**30), measure.Results({}, on_gpu=False)
    measure.attempt(next(catalogue.measurements(host, tiny=True, only=["rows"])), host, results)
    assert len(results.failures) == 1
    assert "rows of 10^7" in [row.contender for row in results.rows]
