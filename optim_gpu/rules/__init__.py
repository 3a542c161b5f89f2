"""The built-in rules, one to a file, and the list of them."""

from enum import StrEnum

from .adadelta import Adadelta, adadelta_step
from .adagrad import Adagrad, adagrad_step
from .adam import Adam, AdamW, adam_step, adamw_step
from .adamax import Adamax, adamax_step
from .lamb import LAMB, lamb_step
from .lion import Lion, lion_step
from .nadam import NAdam, nadam_step
from .radam import RAdam, radam_step
from .rmsprop import RMSprop, rmsprop_step
from .sgd import SGD, sgd_step

__all__ = [
    "LAMB",
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Lion",
    "NAdam",
    "OptimizerType",
    "RAdam",
    "RMSprop",
    "adadelta_step",
    "adagrad_step",
    "adam_step",
    "adamax_step",
    "adamw_step",
    "lamb_step",
    "lion_step",
    "nadam_step",
    "radam_step",
    "rmsprop_step",
    "sgd_step",
]


class OptimizerType(StrEnum):
    """The built-in rules, as `create` takes them."""

    SGD = "SGD"
    RMSPROP = "RMSprop"
    ADAM = "Adam"
    ADAMW = "AdamW"
    ADADELTA = "Adadelta"
    ADAGRAD = "Adagrad"
    ADAMAX = "Adamax"
    NADAM = "NAdam"
    RADAM = "RAdam"
    LION = "Lion"
    LAMB = "LAMB"
