"""Building and caching, each in processes of its own with a compiler that counts its runs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from optim_gpu.backends.native import compiler as native_compiler

pytestmark = pytest.mark.usefixtures("native")

STEP = """
import numpy as np, optim_gpu as og
(opt := og.SGD(w := np.ones(3), lr=0.25, backend={backend!r})).step(np.ones(3))
og.SGD(w, lr=0.25, backend={backend!r}).step(np.ones(3))
og.sgd_step(w, np.ones(3), lr=0.25, backend={backend!r})
print(opt.backend, w[0])
"""
#: The runtime, and one variant.
BUILDS = 2


class Home:
    def __init__(self, folder):
        self.folder, self.cache, self.cxx = folder, folder / "home/.cache/optim_gpu", folder / "cxx"
        (folder / "tmp").mkdir()
        self.real = " ".join(native_compiler.compiler(os.environ.get("CXX", "")))
        self.install(f'exec {self.real} "$@" -O0')

    def install(self, line):
        self.cxx.write_text(f"#!/bin/sh\necho >> {self.folder}/runs\n{line}\n")
        self.cxx.chmod(0o700)

    def start(self, backend=None, first="", **variables):
        environment = {name: value for name, value in os.environ.items() if name != "XDG_CACHE_HOME"}
        environment |= {"HOME": self.folder / "home", "TMPDIR": self.folder / "tmp", "CXX": self.cxx} | variables
        command = [sys.executable, "-W", "always", "-c", first + STEP.format(backend=backend)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, env=environment, cwd=Path(__file__).parents[2], **pipes)

    def compiler_runs(self, processes=1, **more):
        (runs := self.folder / "runs").write_text("")
        for process in [self.start(**more) for _ in range(processes)]:
            assert process.communicate(timeout=120) == ("native 0.25\n", "")
        return len(runs.read_text())


@pytest.fixture
def home(tmp_path):
    return Home(tmp_path)


def test_a_second_process_runs_no_compiler(home):
    assert [home.compiler_runs(), home.compiler_runs()] == [BUILDS, 0]
    assert len(list(home.cache.iterdir())) == BUILDS
    assert home.cache.stat().st_mode & 0o777 == 0o700


def test_the_cache_follows_xdg(home):
    home.compiler_runs(XDG_CACHE_HOME=home.folder / "xdg")
    assert len(list((home.folder / "xdg/optim_gpu").iterdir())) == BUILDS


def test_other_source_flags_compiler_or_cpu_get_libraries_of_their_own(home):
    home.compiler_runs()
    assert home.compiler_runs(CXX=f"{home.cxx} -g") == BUILDS
    edited = "from optim_gpu.backends import assembly as s; d = s._declare; s._declare = lambda v: d(v) + '//\\n'"
    assert home.compiler_runs(first=edited) == 1
    if "-mavx2" in native_compiler.flags():
        older = "from numpy._core._multiarray_umath import __cpu_features__ as f; f['AVX2'] = False"
        assert home.compiler_runs(first=older) == BUILDS
    assert home.compiler_runs() == 0
    home.install(f'exec {home.real} "$@" -O0  # upgraded')
    assert home.compiler_runs() == BUILDS


def test_flags_in_cxx_cannot_change_the_arithmetic_or_hide_the_entry_points(home):
    skips = """import numpy as np, optim_gpu as og
(opt := og.SGD(np.ones(40), skip_nonfinite=True)).step(np.full(40, np.nan))
assert opt.skipped and np.float32(1e-38) / np.float32(8) > 0"""
    assert home.compiler_runs(first=skips, CXX=f"{home.cxx} -ffast-math -fvisibility=hidden") == BUILDS + 1


def test_many_processes_may_start_at_once(home):
    assert home.compiler_runs(processes=6) >= BUILDS
    assert {path.suffix for path in home.cache.iterdir()} == {".so"}
    assert home.compiler_runs() == 0


def test_a_truncated_library_is_built_again(home):
    home.compiler_runs()
    for path, size in zip(home.cache.iterdir(), (0, 5000), strict=True):
        os.truncate(path, size)
    assert [home.compiler_runs(), home.compiler_runs()] == [BUILDS, 0]


@pytest.mark.parametrize("opened", ["folder", "parent", "files"])
def test_nothing_that_others_can_write_is_loaded(home, opened):
    home.compiler_runs()
    for path in {"folder": [home.cache], "parent": [home.cache.parent], "files": home.cache.iterdir()}[opened]:
        path.chmod(0o777)
    assert [home.compiler_runs(), home.compiler_runs()] == [BUILDS, 0]


def test_without_a_usable_home_the_temporary_folder_serves(home):
    (home.folder / "home").write_text("Permissions would not stop root.")
    assert [home.compiler_runs(), home.compiler_runs()] == [BUILDS, 0]
    (shared,) = (home.folder / "tmp").iterdir()
    shared.chmod(0o777)
    assert [home.compiler_runs(), home.compiler_runs()] == [BUILDS, BUILDS]
    assert list((home.folder / "tmp").iterdir()) == [shared]


@pytest.mark.parametrize(
    ("line", "variables", "cause"),
    [
        ("", {"CXX": "", "PATH": "/nowhere"}, "no C++ compiler was found"),
        ("", {"CXX": "absent++"}, "'absent++', which was not found"),
        ("echo out of order; exit 3", {}, "status 3: out of order"),
        ("exit 0", {}, "no message and no library"),
        ('[ "$(wc -l < $(dirname $0)/runs)" = 1 ] && exec {real} "$@" -O0; echo tired; exit 1', {}, "tired"),
    ],
)
def test_without_a_working_compiler_it_warns_once_or_raises(home, line, variables, cause):
    home.install(line.format(real=home.real))
    out, err = home.start(**variables).communicate(timeout=120)
    assert (out, err.count("RuntimeWarning: "), cause in err) == ("numpy 0.25\n", 1, True)
    out, err = home.start("native", **variables).communicate(timeout=120)
    assert (out, "BuildError" in err, cause in err) == ("", True, True)
    assert home.start("numpy", **variables).communicate(timeout=120) == ("numpy 0.25\n", "")
