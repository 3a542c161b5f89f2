"""Every way to install carries the CUDA source, and runs the README's example away from the checkout."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tools.stubs import STUBS

from .test_manual import code_of

ROOT = Path(__file__).resolve().parents[1]
EXAMPLE = code_of("README.md").replace("import cupy as xp", "import numpy as xp")
USE = f"""{EXAMPLE}
import sys
from optim_gpu.rule import KERNELS
print(round(float(w[0]), 4), KERNELS, {{"cupy", "torch"}} & set(sys.modules), sep="\\n")
"""

#: Each library that CuPy loads, and what makes it do so. A simulated device hides the lack of most.
LOADED_BY = {
    "cudart": r"import cupy",
    "nvrtc": r"import cupy",
    "cublas": r" @=? |\.(matmul|dot|vdot|tensordot|einsum|asfortranarray)\(|cublas",
    "curand": r"\b(xp|cupy)\.random\b",
    "cufft": r"\b(xp|cupy|cupyx\.scipy)\.fft\b",
    "cusolver": r"\b(xp|cupy|cupyx\.scipy)\.linalg\.(?!norm)",
    "cusparse": r"\bcupyx\.scipy\.sparse\b",
}


@pytest.mark.parametrize("extra", ["cuda12", "cuda13"])
def test_a_cuda_extra_brings_each_library_that_the_package_and_its_examples_load(extra):
    files = [path for name in ("optim_gpu", "examples", "bench") for path in (ROOT / name).rglob("*.py")]
    source = "".join(path.read_text(encoding="utf-8") for path in files)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    brought = re.search(r"cuda-toolkit\[(.*?)\]", " ".join(project["optional-dependencies"][extra]))[1]
    assert {*brought.split(",")} == {library for library, use in LOADED_BY.items() if re.search(use, source)}


def run(*command, **more):
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, **more).stdout


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_an_installed_copy_is_whole(tmp_path, source):
    pytest.importorskip("hatchling")
    tree, site = tmp_path / "tree", tmp_path / "site"
    for name in ("optim_gpu", "kernels", "bench", "tests"):
        shutil.copytree(ROOT / name, tree / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, tree)
    if source == "git":
        if not shutil.which("git"):
            pytest.skip("needs git")
        for command in ("init -q", "add -A", "-c user.name=test -c user.email=test -c commit.gpgsign=no commit -qm x"):
            run("git", *command.split(), cwd=tree)
        what = f"git+{tree.as_uri()}"
    else:
        run(sys.executable, "-m", "build", "--no-isolation", f"--{source}", tree)
        (what,) = (tree / "dist").iterdir()
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "-t", site, what)

    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["optim_gpu"]
    assert (site / "optim_gpu/py.typed").exists()
    assert {path.relative_to(site).as_posix() for path in site.rglob("*.pyi")} == {*STUBS}
    shipped = {path.relative_to(site / "optim_gpu") for path in site.rglob("*.cuh")}
    assert shipped == {path.relative_to(ROOT) for path in ROOT.glob("kernels/**/*.cuh")}
    elsewhere = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert run(sys.executable, "-c", USE, **elsewhere).splitlines() == ["0.9", str(site / "optim_gpu/kernels"), "set()"]
    assert "backend numpy: available" in run(sys.executable, "-m", "optim_gpu", **elsewhere)
