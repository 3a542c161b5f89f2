"""Chooses the backend for a device."""

from __future__ import annotations

from functools import cache

from ..arrays import HOST, device_name
from .base import Backend
from .numpy import NumpyBackend

NAMES = ("cuda", "numpy")


def check_name(name: object) -> None:
    if name is not None and not isinstance(name, str):
        raise TypeError(f"backend: expected 'cuda', 'numpy' or None, found {type(name).__name__} {name!r}")
    if name is not None and name not in NAMES:
        raise ValueError(f"backend: expected 'cuda', 'numpy' or None, found {name!r}")


def choose(name: object, device: int) -> Backend:
    """The backend for arrays on a device. Arrays are never copied to suit a name."""
    check_name(name)
    backend = _for_device(device)
    if name not in (None, backend.name):
        raise ValueError(f"backend: expected {backend.name!r} for arrays on {device_name(device)}, found {name!r}")
    return backend


@cache
def _for_device(device: int) -> Backend:
    if device == HOST:
        return NumpyBackend(device)
    from .cuda import CudaBackend

    return CudaBackend(device)
