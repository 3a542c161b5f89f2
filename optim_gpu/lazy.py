"""Imports a package's public names at their first use, so that a program pays only for the rules that it takes."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from importlib.util import find_spec


def lazy_exports(package: str, homes: Mapping[str, str]) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """The package's `__getattr__` and `__dir__`. `homes` gives the submodule that defines each name."""
    known = vars(sys.modules[package])

    def find(name: str) -> object:
        if name in homes:
            return known.setdefault(name, getattr(import_module(f"{package}.{homes[name]}"), name))
        # These two need an extra, and `import optim_gpu.torch` says so better than a failed `hasattr`.
        if name.isidentifier() and name not in ("torch", "distributed", "__main__") and find_spec(f"{package}.{name}"):
            return import_module(f"{package}.{name}")
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find, lambda: sorted({*known, *known["__all__"]})
