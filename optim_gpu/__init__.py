"""Fused optimizer steps for CuPy and NumPy arrays. Importing it imports neither CuPy nor torch."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from . import rules

__version__ = "0.1.0"

#: The submodule that defines each public name. `make stubs` writes typed.pyi from it.
_HOMES = {
    **dict.fromkeys(rules.__all__, "rules"),
    **dict.fromkeys(("Masked", "Rows"), "arrays"),
    **dict.fromkeys(("Rule", "State", "Sums", "Transform"), "rule"),
    **dict.fromkeys(("create", "from_config"), "factory"),
    **dict.fromkeys(("get_num_threads", "set_num_threads"), "threads"),
    **dict.fromkeys(("LBFGS", "minimize"), "solvers"),
    "BuildError": "errors",
    "Combined": "combined",
    "LossScaler": "scaler",
    "MuonAdamW": "muon_adamw",
    "Optimizer": "optimizer",
    "batched_product": "products",
    "step_function": "function",
}


def _load(name: str) -> object:
    """Import a public name or a submodule at its first use. Submodules that need an extra take an `import`."""
    if name in _HOMES:
        return globals().setdefault(name, getattr(import_module(f"{__name__}.{_HOMES[name]}"), name))
    if name.isidentifier() and name not in ("torch", "distributed", "__main__") and find_spec(f"{__name__}.{name}"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


if TYPE_CHECKING:
    from .typed import *  # noqa: F403
    from .typed import __all__ as __all__
else:
    __all__ = [*_HOMES, "schedules"]  # noqa: F405
    __getattr__, __dir__ = _load, lambda: sorted({*globals(), *__all__})
