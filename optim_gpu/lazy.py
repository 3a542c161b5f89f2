"""Imports a package's public names at their first use, so that a program pays only for the rules that it takes."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any


def export_lazily(package: str, homes: Mapping[str, str]) -> None:
    """`homes` gives the submodule that defines each name."""
    known = vars(sys.modules[package])

    class LazyPackage(ModuleType):
        def __getattr__(self, name: str) -> object:
            if name in homes:
                return known.setdefault(name, getattr(import_module(f"{package}.{homes[name]}"), name))
            is_loadable = name.isidentifier() and name not in ("torch", "distributed", "__main__")  # without an extra
            if is_loadable and find_spec(f"{package}.{name}"):
                return import_module(f"{package}.{name}")
            raise AttributeError(f"module {package!r} has no attribute {name!r}")

        @property
        def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
            """Whole, for `dir(og)` and for programs that choose a class with ``og.__dict__[name]``."""
            for name in known["__all__"]:
                getattr(self, name)
            return known

    sys.modules[package].__class__ = LazyPackage
