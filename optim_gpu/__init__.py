"""Fused optimizer steps for CuPy and NumPy arrays. Importing it imports neither CuPy nor torch."""

from . import schedules
from .arrays import Rows
from .factory import OptimizerType, create, from_config
from .optimizer import Optimizer
from .rules.adadelta import Adadelta, adadelta_step
from .rules.adagrad import Adagrad, adagrad_step
from .rules.adam import Adam, AdamW, adam_step, adamw_step
from .rules.rmsprop import RMSprop, rmsprop_step
from .rules.sgd import SGD, sgd_step
from .scaler import LossScaler
from .threads import get_num_threads, set_num_threads

__version__ = "0.1.0"

__all__ = [
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "LossScaler",
    "Optimizer",
    "OptimizerType",
    "RMSprop",
    "Rows",
    "adadelta_step",
    "adagrad_step",
    "adam_step",
    "adamw_step",
    "create",
    "from_config",
    "get_num_threads",
    "rmsprop_step",
    "schedules",
    "set_num_threads",
    "sgd_step",
]
