"""Asks the NVIDIA driver which CuPy suits it. The Makefile runs this file before anything is installed."""

from __future__ import annotations

import ctypes
import sys

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # CUdevice_attribute
_OLDEST_FOR_CUDA_13 = (7, 5)


class NoDriver(Exception):
    """No extra would work here. The message gives the reason, then the cure."""


def extra() -> str:
    """`"cuda12"` or `"cuda13"`."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        raise NoDriver("no NVIDIA driver was found; install one on a machine with an NVIDIA GPU") from None

    def ask(function: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        getattr(driver, function)(ctypes.byref(answer), *arguments)
        return answer.value

    version = ask("cuDriverGetVersion") // 1000
    if version < 12:
        raise NoDriver(f"the NVIDIA driver supports only CUDA {version}; update it to one for CUDA 12 or later")
    if driver.cuInit(0) or not ask("cuDeviceGetCount"):
        raise NoDriver("the NVIDIA driver sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES")
    capability = (ask("cuDeviceGetAttribute", _CAPABILITY_MAJOR, 0), ask("cuDeviceGetAttribute", _CAPABILITY_MINOR, 0))
    return "cuda13" if version >= 13 and capability >= _OLDEST_FOR_CUDA_13 else "cuda12"


if __name__ == "__main__":
    try:
        print(extra())
    except NoDriver as reason:
        print(f"CuPy is left out: {reason}", file=sys.stderr)
