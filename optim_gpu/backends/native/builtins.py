"""Makes Python functions of the runtime's entry points: kernels/host/python.cuh."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

_FASTCALL = 0x80


class _Definition(ctypes.Structure):
    """PyMethodDef."""

    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


def builtin(runtime: ctypes.CDLL, name: str) -> Callable[..., Any]:
    code = ctypes.cast(getattr(runtime, f"og_{name}"), ctypes.c_void_p)
    definition = _Definition(name.encode(), code, _FASTCALL)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition))  # The function points to it, also while Python exits.
    make = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(("PyCFunction_NewEx", ctypes.pythonapi))
    function: Callable[..., Any] = make(ctypes.addressof(definition), None, None)
    return function
