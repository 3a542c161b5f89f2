"""The device that a benchmark runs on, and what a report must say about it."""

from __future__ import annotations

import datetime
import hashlib
import importlib
import os
import platform
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import optim_gpu as og
from optim_gpu.backends.native.compiler import compiler

ROOT = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class Machine:
    xp: Any  #: numpy or cupy
    torch: Any  #: None unless torch can run on this device
    name: str
    memory: int  #: bytes

    @property
    def on_gpu(self) -> bool:
        return self.xp is not np

    @property
    def simulated(self) -> bool:
        return "simulated" in self.name

    def wait(self) -> None:
        if self.on_gpu:
            self.xp.cuda.Device().synchronize()

    def release(self) -> None:
        """CuPy and torch each keep freed memory from the other."""
        if self.on_gpu:
            self.xp.get_default_memory_pool().free_all_blocks()
            if self.torch:
                self.torch.cuda.empty_cache()

    def facts(self) -> dict[str, str]:
        facts = {
            "date": datetime.date.today().isoformat(),
            "device": self.name,
            "host": f"{_processor()}, {os.cpu_count()} cores",
            "source hash": source_hash(),
            "optim_gpu": og.__version__,
            "Python": platform.python_version(),
            "NumPy": np.__version__,
            "torch": self.torch.__version__ if self.torch else "not available on this device",
        }
        if not self.on_gpu:
            version = subprocess.check_output([*compiler(os.environ.get("CXX", "")), "--version"], text=True)
            return facts | {"compiler": version.splitlines()[0], "threads, torch's too": str(og.get_num_threads())}
        driver = self.xp.cuda.runtime.driverGetVersion()
        return facts | {
            "CuPy": self.xp.__version__,
            "NVRTC": ".".join(map(str, self.xp.cuda.nvrtc.getVersion())),
            "driver's CUDA": f"{driver // 1000}.{driver % 1000 // 10}",
        }


def find_cpu() -> Machine:
    if torch := optional("torch"):
        torch.set_num_threads(og.get_num_threads())
    return Machine(np, torch, _processor(), os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))


def find_gpu() -> Machine | None:
    if (cupy := optional("cupy")) is None:
        return None
    try:
        found = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.runtime.getDevice())
    except cupy.cuda.runtime.CUDARuntimeError:
        return None
    torch = optional("torch")
    usable = torch is not None and torch.cuda.is_available()
    return Machine(cupy, torch if usable else None, found["name"].decode(), found["totalGlobalMem"])


def optional(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except (ImportError, OSError):  # The second is for a shared library that does not load.
        return None


def source_hash() -> str:
    """Identifies the library's source where there is no git."""
    digest = hashlib.sha256()
    for path in sorted([*ROOT.glob("kernels/**/*.cuh"), *ROOT.glob("optim_gpu/**/*.py")]):
        digest.update(path.relative_to(ROOT).as_posix().encode() + b"\0" + path.read_bytes() + b"\0")
    return digest.hexdigest()[:16]


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())
