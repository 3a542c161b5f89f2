"""The GPU check's workers, on a copy of the tree whose tests and measurements go wrong in every way."""

import shutil
import time
from textwrap import dedent

import pytest

from bench.gpu_check import supervisor
from bench.gpu_check.parts import PARTS
from bench.harness.machine import ROOT
from bench.scenarios import habits, torch_habits

pytestmark = pytest.mark.usefixtures("trace")  # so that the check does not run these itself
OTHER_TESTS, OTHER_TIMINGS = PARTS[2][-1], PARTS[3][-1]


@pytest.fixture
def run(tmp_path, monkeypatch):
    for name in ("bench", "kernels", "optim_gpu"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__", "results"))
    (tmp_path / "tests").mkdir()
    for name in ("pyproject.toml", "tests/__init__.py", "tests/conftest.py", "tests/tiers.py"):
        shutil.copy(ROOT / name, tmp_path / name)
    (tmp_path / "torch.py").write_text("raise ImportError(\"No module named 'torch'\")")
    monkeypatch.setattr(supervisor, "ROOT", tmp_path)

    def run(stage, additions, tiny=False, workers=1, seconds=300):
        for name, code in additions.items():
            with (tmp_path / name).open("a") as file:
                file.write(dedent(code))
        saves = []
        supervisor.run_stage(stage, tiny, workers, time.monotonic() + seconds, saves.append)
        return {each.case.split("::")[-1]: each for each in saves[-1] if each.paths}

    return run


def statuses(outcomes):
    return {case: each.status for case, each in outcomes.items()}


def test_no_test_hides_another(run):
    tests = """
        import ctypes, signal, time
        def test_fails(cupy): assert 1 + 1 == 3
        def test_crashes(cupy): ctypes.string_at(1)
        def test_breaks_the_gpu(cupy): cupy.cuda.Device = None
        def test_hangs_beyond_signals(cupy):
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            time.sleep(1000)
        def test_passes(cupy): cupy.cuda.Device().synchronize()
    """
    files = {
        "tests/test_mixed.py": tests,
        "tests/test_crash_on_import.py": "import os; os.abort()\ndef test_it(cupy): ...",
        "tests/test_error_on_import.py": "import no_such_module\ndef test_it(cupy): ...",
        "tests/test_library.py": "import torch\ndef test_it(cupy): ...",
    }
    found = run(OTHER_TESTS._replace(patience=15), files)
    assert found.pop("test_passes").status == "passed"
    assert found.pop("tests/test_library.py")[2:4] == ("skipped", "needs torch")
    reasons = {
        "test_fails": "assert (1 + 1) == 3",
        "test_crashes": "in test_crashes",
        "test_breaks_the_gpu": "The GPU is unusable",
        "test_hangs_beyond_signals": "Stopped after 15 s",
        "tests/test_crash_on_import.py": "Aborted",
        "tests/test_error_on_import.py": "no_such_module",
    }
    assert statuses(found) == dict.fromkeys(reasons, "failed")
    for case, reason in reasons.items():
        assert reason in found[case].detail


def test_workers_share_the_tests_and_run_each_once(run, tmp_path):
    tests = """
        import pytest
        @pytest.mark.parametrize("number", range(30))
        def test_it(cupy, number): open(f"ran-{number}", "x").close()
    """
    found = run(OTHER_TESTS, {"tests/test_many.py": tests}, workers=2)
    assert list(statuses(found).values()) == ["passed"] * len(list(tmp_path.glob("ran-*"))) == ["passed"] * 30


def test_a_stage_ends_on_time_and_keeps_what_it_has(run):
    tests = """
        import time
        def test_first(cupy): ...
        def test_long(cupy): time.sleep(1000)
        def test_last(cupy): ...
    """
    found = run(OTHER_TESTS, {"tests/test_slowly.py": tests}, seconds=20)
    assert statuses(found) == {"test_first": "passed", "test_long": "not run", "test_last": "not run"}


def test_a_worker_that_cannot_start_fails_every_path_of_its_stage(run):
    (found,) = run(OTHER_TESTS, {"tests/conftest.py": "raise OSError('no luck')"}).values()
    assert (found.status, found.paths) == ("failed", [path.name for path in OTHER_TESTS.paths])
    assert "no luck" in found.detail


def test_no_measurement_hides_another(run):
    stage = OTHER_TIMINGS._replace(paths=[path for path in OTHER_TIMINGS.paths if "GPT-2" not in path.name])
    faults = {
        "bench/scenarios/host_time.py": "def seconds(*_): 1 / 0",
        "bench/scenarios/start.py": "def seconds(*_): os.abort()",
    }
    found = run(stage, faults, tiny=True)
    assert statuses(found) == {
        **{f"habits {name}": "passed" for name in habits.HABITS},
        **{f"torch habits {name}": "skipped" for name in torch_habits.HABITS},
        "host time": "failed",
        "start": "failed",
        "peers, large bitsandbytes": "skipped",
        "peers, large torchao": "skipped",
        "references, gpt2 ASGD": "skipped",
        "checkpoint Adam": "passed",
        "sweep large Adam": "passed",
        "sweep resnet50 Adam": "passed",
    }
    assert found["peers, large torchao"].detail == "needs torch on this device"
    assert found["references, gpt2 ASGD"].detail == "beside its reference, which needs torch on this device"
    assert found["references, gpt2 ASGD"].figures["rows"]
    assert found["sweep large Adam"].figures["rows"]
