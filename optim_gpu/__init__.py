"""Fused optimizer steps for CuPy and NumPy arrays. Importing it imports neither CuPy nor torch."""

from . import schedules
from .arrays import Rows
from .errors import BuildError
from .factory import OptimizerType, create, from_config
from .function import step_function
from .optimizer import Optimizer
from .rule import Rule, State
from .rules.adadelta import Adadelta, adadelta_step
from .rules.adagrad import Adagrad, adagrad_step
from .rules.adam import Adam, AdamW, adam_step, adamw_step
from .rules.adamax import Adamax, adamax_step
from .rules.lamb import LAMB, lamb_step
from .rules.lion import Lion, lion_step
from .rules.nadam import NAdam, nadam_step
from .rules.radam import RAdam, radam_step
from .rules.rmsprop import RMSprop, rmsprop_step
from .rules.sgd import SGD, sgd_step
from .scaler import LossScaler
from .threads import get_num_threads, set_num_threads

__version__ = "0.1.0"

__all__ = [
    "LAMB",
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "BuildError",
    "Lion",
    "LossScaler",
    "NAdam",
    "Optimizer",
    "OptimizerType",
    "RAdam",
    "RMSprop",
    "Rows",
    "Rule",
    "State",
    "adadelta_step",
    "adagrad_step",
    "adam_step",
    "adamax_step",
    "adamw_step",
    "create",
    "from_config",
    "get_num_threads",
    "lamb_step",
    "lion_step",
    "nadam_step",
    "radam_step",
    "rmsprop_step",
    "schedules",
    "set_num_threads",
    "sgd_step",
    "step_function",
]
