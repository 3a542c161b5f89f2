"""Chooses the backend for a device."""

from __future__ import annotations

from ..arrays.layouts import HOST, device_name
from ..options import SHARED
from ..rule import Rule
from .base import Backend
from .numpy import NumpyBackend


def choose(name: object, device: int, rule: Rule) -> Backend:
    """Return the backend for arrays on a device. Arrays are never copied to suit a name."""
    SHARED["backend"].check("backend", name)
    if name is not None and (name == "cuda") != (device != HOST):
        expected = "'numpy' or 'native'" if device == HOST else "'cuda'"
        raise ValueError(f"backend: expected {expected} for arrays on {device_name(device)}, found {name!r}")
    if not rule.source.text and (device != HOST or name == "native"):
        found = "'native'" if device == HOST else f"arrays on {device_name(device)}"
        raise ValueError(f"backend: expected NumPy, since {rule.name} was declared with cuda=None; found {found}")
    if device != HOST:
        return for_copies(device)
    if name == "numpy" or not rule.source.text:
        if rule.formula is None:
            raise ValueError(f"backend: expected 'native', since {rule.name} has no NumPy formula; found 'numpy'")
        return NumpyBackend(device)
    from .native import NativeBackend

    return NativeBackend(required=name == "native" or rule.formula is None)


def for_copies(device: int) -> Backend:
    """Return a backend for allocating and copying only, which compiles nothing."""
    if device == HOST:
        return NumpyBackend(HOST)
    from .cuda import CudaBackend

    return CudaBackend(device)
