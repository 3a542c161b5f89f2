"""`python -m optim_gpu`, and the choice of CuPy that it shares with the Makefile."""

import ctypes
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from optim_gpu import __main__ as command
from optim_gpu import driver


@pytest.fixture
def pretend(monkeypatch):
    """Stands in for the driver's library."""

    def install(version=None, capability=(9, 0), devices=1):
        def answering(value):
            return lambda out, *arguments: setattr(out._obj, "value", value(*arguments))

        def load(name):
            if version is None:
                raise OSError(name)
            return SimpleNamespace(
                cuInit=lambda flags: 0 if devices else 100,
                cuDriverGetVersion=answering(lambda: version),
                cuDeviceGetCount=answering(lambda: devices),
                cuDeviceGetAttribute=answering(lambda attribute, device: capability[attribute - 75]),
            )

        monkeypatch.setattr(ctypes, "CDLL", load)

    return install


@pytest.mark.parametrize(
    ("machine", "cure"),
    [
        ({"version": 13000}, "run: pip install '.[cuda13]' (uninstall"),
        ({"version": 12080}, "run: pip install '.[cuda12]' (uninstall"),
        ({"version": 13000, "capability": (7, 0)}, "run: pip install '.[cuda12]' (uninstall"),
        ({"version": 11080}, "supports only CUDA 11; update"),
        ({"version": 13000, "devices": 0}, "sees no GPU"),
        ({}, "no NVIDIA driver"),
    ],
)
def test_without_cupy_it_gives_the_reason_and_the_cure(monkeypatch, pretend, machine, cure):
    pretend(**machine)
    monkeypatch.setitem(sys.modules, "cupy", None)
    status = command.cuda_status()
    assert "reason: CuPy is not installed" in status
    assert cure in status


@pytest.mark.usefixtures("native")
def test_it_names_the_compiler_or_why_there_is_none():
    assert command.native_status().startswith("available (/")
    environment = os.environ | {"CXX": "absent++"}
    code = "from optim_gpu.__main__ import native_status; print(native_status())"
    assert "'absent++', which was not" in subprocess.check_output(
        [sys.executable, "-c", code], env=environment, text=True
    )


def test_an_old_cupy_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(__version__="13.6.0"))
    assert "CuPy 13.6.0 is older than 14" in command.cuda_status()


def test_with_a_gpu_it_names_the_device(cupy):
    assert command.cuda_status().startswith(f"available (CuPy {cupy.__version__}")
    assert "GPU 0: " in command.cuda_status()


@pytest.mark.card
@pytest.mark.usefixtures("cupy")
def test_a_real_driver_is_understood():
    assert driver.extra() in ("cuda12", "cuda13")
