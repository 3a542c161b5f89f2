"""`python -m optim_gpu` prints the versions and each backend's status."""

from __future__ import annotations

import argparse
import os
import platform
from typing import Any

import numpy as np

from . import __version__, driver
from .backends.native.compiler import compiler
from .errors import BuildError
from .rules.sgd import sgd_step
from .threads import get_num_threads


def native_status() -> str:
    try:
        sgd_step(np.ones(1), np.ones(1), backend="native")
    except BuildError as error:
        cure = "install GCC or Clang, or name a working one in CXX. Until then, steps on NumPy arrays are slower"
        return f"not available\n  reason: {_gist(error)}\n  cure: {cure}"
    return f"available ({compiler(os.environ.get('CXX', ''))[0]}, up to {get_num_threads()} threads)"


def cuda_status() -> str:
    try:
        import cupy
    except ImportError as error:
        missing = isinstance(error, ModuleNotFoundError) and error.name == "cupy"
        return _unavailable("CuPy is not installed" if missing else f"CuPy does not import: {_gist(error)}")
    if int(cupy.__version__.split(".")[0]) < 14:
        return _unavailable(f"CuPy {cupy.__version__} is older than 14")
    try:
        # Only a real step shows that the compiler and its headers are there too.
        sgd_step(cupy.ones(1), cupy.ones(1))
        cupy.cuda.Device().synchronize()
        devices = "".join(f"\n  {_describe(cupy, device)}" for device in range(cupy.cuda.runtime.getDeviceCount()))
    except Exception as error:  # CuPy's errors share no narrower base
        return _unavailable(f"CuPy {cupy.__version__} cannot run a kernel: {_gist(error)}")
    major, minor = cupy.cuda.nvrtc.getVersion()
    return f"available (CuPy {cupy.__version__}, NVRTC {major}.{minor}){devices}"


def _describe(cupy: Any, device: int) -> str:
    found = cupy.cuda.runtime.getDeviceProperties(device)
    memory = found["totalGlobalMem"] / 2**30
    return f"GPU {device}: {found['name'].decode()}, sm_{found['major']}{found['minor']}, {memory:.0f} GiB"


def _unavailable(reason: str) -> str:
    try:
        cure = f"in the checkout, run: pip install '.[{driver.extra()}]' (uninstall any other CuPy first)"
    except driver.NoDriver as obstacle:
        cure = f"{obstacle}. Then, in the checkout, run: pip install '.[cuda13]' (or '.[cuda12]' for CUDA 12)"
    return f"not available\n  reason: {reason}\n  cure: {cure}"


def _gist(error: Exception) -> str:
    return " ".join(str(error).replace("==", "").split())[:300] or type(error).__name__


def main() -> None:
    argparse.ArgumentParser("python -m optim_gpu", description="Print versions and backend status.").parse_args()
    print(f"optim_gpu {__version__}, Python {platform.python_version()}")
    print(f"backend numpy: available (NumPy {np.__version__})")
    print(f"backend native: {native_status()}")
    print(f"backend cuda: {cuda_status()}")


if __name__ == "__main__":
    main()
