"""Runs the files that end in on_mpi.py and on_gloo.py under pytest, in several real processes at once."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from ..mpi import skip_without_mpi
from ..test_manual import code_of

HERE = Path(__file__).resolve().parent
PYTEST = ["-m", "pytest", "-x", "-q", "--tb=short", "-p", "no:cacheprovider"]
SECONDS = 600
#: Unless told so, Open MPI runs neither as root, which is usual in a container, nor with more ranks than cores.
OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",  # version 4
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",  # version 5
    "OMPI_MCA_btl": "^tcp",  # The ranks share one machine, which may have no network.
}


def run_together(commands, tmp_path):
    """Each is a command and its variables. The time limit is for ranks that wait for each other."""
    with open(log := tmp_path / "log", "w") as output:
        shared = {"cwd": HERE.parents[1], "stdout": output, "stderr": output, "start_new_session": True}
        variables = os.environ | {"SHARED_FOLDER": str(tmp_path), "OMP_NUM_THREADS": "1"}
        variables["PYTHONPATH"] = os.pathsep.join([str(HERE.parents[1]), variables.get("PYTHONPATH", "")])
        started = [subprocess.Popen(command, env=variables | more, **shared) for command, more in commands]
    try:
        with suppress(subprocess.TimeoutExpired):
            for process in started:
                process.wait(SECONDS)
    finally:
        for process in started:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert [process.wait() for process in started] == [0] * len(started), log.read_text()
    return log.read_text()


def mpiexec(ranks, *arguments):
    skip_without_mpi()
    pytest.importorskip("safetensors")
    program = shutil.which("mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]))
    if not program:
        pytest.skip("needs mpiexec")
    return [([program, "-n", str(ranks), sys.executable, "-m", "mpi4py", *arguments], OPEN_MPI)]


@pytest.mark.parametrize("ranks", [2, 3])
def test_on_mpi(ranks, backend, tmp_path):
    output = run_together(mpiexec(ranks, *PYTEST, HERE / "on_mpi.py", "-k", backend), tmp_path)
    assert output.count(" passed") == ranks
    assert "skipped" not in output


@pytest.mark.parametrize(
    ("file", "ranks"),
    [
        ("on_gloo.py", 2),
        ("memory_on_gloo.py", 2),
        ("matrices_on_gloo.py", 3),
        *(pytest.param(file, 4, marks=pytest.mark.thorough) for file in ("on_gloo.py", "matrices_on_gloo.py")),
        pytest.param("memory_on_gloo.py", 4, marks=pytest.mark.thorough),
    ],
)
def test_on_gloo(file, ranks, tmp_path):
    pytest.importorskip("torch")
    command = [sys.executable, *PYTEST, HERE / file]
    output = run_together([(command, {"RANK": str(at), "WORLD_SIZE": str(ranks)}) for at in range(ranks)], tmp_path)
    assert output.count(" passed") == ranks


def test_the_mpi_example_learns(tmp_path):
    output = run_together(mpiexec(2, HERE.parents[1] / "examples/sharded.py"), tmp_path)
    assert float(output.split("error ")[-1]) < 0.01


def test_the_code_in_the_manual_runs(tmp_path):
    (script := tmp_path / "page.py").write_text(
        f"import os; os.chdir({str(tmp_path)!r})\n{code_of('docs/distributed.md')}"
    )
    run_together(mpiexec(2, script), tmp_path)
    assert (tmp_path / "adamw.safetensors").exists()


@pytest.mark.parametrize("backend", ["numpy", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_the_mpi_benchmark_runs(backend, tmp_path):
    flags = ["--tiny"] if backend == "cuda" else ["--tiny", "--cpu"]
    assert "| Sharded" in run_together(mpiexec(2, "-m", "bench.sharded", *flags), tmp_path)


def test_the_fsdp_example_learns(tmp_path):
    pytest.importorskip("torch")
    command = [sys.executable, HERE.parents[1] / "examples/fsdp.py", f"file://{tmp_path}/meeting"]
    variables = [{"RANK": str(at), "WORLD_SIZE": "2", "CUDA_VISIBLE_DEVICES": ""} for at in range(2)]
    assert float(run_together([(command, each) for each in variables], tmp_path).split("loss ")[-1].split()[0]) < 0.05


def test_ranks_that_end_right_after_a_collective_over_gloo_exit_cleanly(tmp_path):
    pytest.importorskip("torch")
    output = run_together([([sys.executable, HERE / "exits_on_gloo.py"], {"CUDA_VISIBLE_DEVICES": ""})], tmp_path)
    assert output.count("exits: 0 0") == 20, output
