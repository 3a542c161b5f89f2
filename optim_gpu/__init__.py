"""Fused optimizer steps for CuPy and NumPy arrays. Importing it imports neither CuPy nor torch."""

from . import schedules
from .arrays import Masked, Rows
from .combined import Combined
from .errors import BuildError
from .factory import create, from_config
from .function import step_function
from .optimizer import Optimizer
from .rule import Rule, State, Sums, Transform
from .rules import *  # noqa: F403
from .rules import __all__ as __all__
from .scaler import LossScaler
from .threads import get_num_threads, set_num_threads

__version__ = "0.1.0"

__all__ = [
    *__all__,
    "BuildError",
    "Combined",
    "LossScaler",
    "Masked",
    "Optimizer",
    "Rows",
    "Rule",
    "State",
    "Sums",
    "Transform",
    "create",
    "from_config",
]
__all__ += ["get_num_threads", "schedules", "set_num_threads", "step_function"]
