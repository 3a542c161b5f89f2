"""Fused optimizer steps for CuPy and NumPy arrays. Importing it imports neither CuPy nor torch."""

from typing import TYPE_CHECKING

from .lazy import export_lazily
from .rules import __all__ as __all__

__version__ = "0.1.0"

_HOMES = {
    **dict.fromkeys(__all__, "rules"),
    **dict.fromkeys(("Masked", "Rows"), "arrays"),
    **dict.fromkeys(("Rule", "State", "Sums", "Transform"), "rule"),
    **dict.fromkeys(("create", "from_config"), "factory"),
    **dict.fromkeys(("get_num_threads", "set_num_threads"), "threads"),
    "BuildError": "errors",
    "Combined": "combined",
    "LossScaler": "scaler",
    "Optimizer": "optimizer",
    "step_function": "function",
}

if not TYPE_CHECKING:
    __all__ = [*_HOMES, "schedules"]
    export_lazily(__name__, _HOMES)
else:
    from . import schedules as schedules
    from .arrays import Masked as Masked
    from .arrays import Rows as Rows
    from .combined import Combined as Combined
    from .errors import BuildError as BuildError
    from .factory import create as create
    from .factory import from_config as from_config
    from .function import step_function as step_function
    from .optimizer import Optimizer as Optimizer
    from .rule import Rule as Rule
    from .rule import State as State
    from .rule import Sums as Sums
    from .rule import Transform as Transform
    from .rules import *  # noqa: F403
    from .scaler import LossScaler as LossScaler
    from .threads import get_num_threads as get_num_threads
    from .threads import set_num_threads as set_num_threads
