"""The built-in rules, one to a file, and the list of them."""

from enum import StrEnum
from typing import TYPE_CHECKING

from ..lazy import export_lazily

__all__ = [
    "ASGD",
    "FTRL",
    "LAMB",
    "LARS",
    "SGD",
    "AdEMAMix",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Lion",
    "Muon",
    "NAdam",
    "OptimizerType",
    "Prodigy",
    "RAdam",
    "RMSprop",
    "RowwiseAdagrad",
    "Rprop",
    "ScheduleFreeAdamW",
    "adadelta_step",
    "adafactor_step",
    "adagrad_step",
    "adam_step",
    "adamax_step",
    "adamw_step",
    "ademamix_step",
    "asgd_step",
    "ftrl_step",
    "lamb_step",
    "lars_step",
    "lion_step",
    "muon_step",
    "nadam_step",
    "radam_step",
    "rmsprop_step",
    "rowwiseadagrad_step",
    "rprop_step",
    "schedulefreeadamw_step",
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
    RPROP = "Rprop"
    ASGD = "ASGD"
    ADAFACTOR = "Adafactor"
    MUON = "Muon"
    SCHEDULEFREEADAMW = "ScheduleFreeAdamW"
    PRODIGY = "Prodigy"
    ADEMAMIX = "AdEMAMix"
    FTRL = "FTRL"
    ROWWISEADAGRAD = "RowwiseAdagrad"
    LARS = "LARS"


def _file_of(name: str) -> str:
    """A rule's class and function stand in the file of its name, with two exceptions."""
    rule = name.lower().removesuffix("_step")
    return {"adamw": "adam", "schedulefreeadamw": "schedulefree"}.get(rule, rule)


if not TYPE_CHECKING:
    export_lazily(__name__, {name: _file_of(name) for name in __all__})
else:
    from .adadelta import Adadelta, adadelta_step
    from .adafactor import Adafactor, adafactor_step
    from .adagrad import Adagrad, adagrad_step
    from .adam import Adam, AdamW, adam_step, adamw_step
    from .adamax import Adamax, adamax_step
    from .ademamix import AdEMAMix, ademamix_step
    from .asgd import ASGD, asgd_step
    from .ftrl import FTRL, ftrl_step
    from .lamb import LAMB, lamb_step
    from .lars import LARS, lars_step
    from .lion import Lion, lion_step
    from .muon import Muon, muon_step
    from .nadam import NAdam, nadam_step
    from .prodigy import Prodigy
    from .radam import RAdam, radam_step
    from .rmsprop import RMSprop, rmsprop_step
    from .rowwiseadagrad import RowwiseAdagrad, rowwiseadagrad_step
    from .rprop import Rprop, rprop_step
    from .schedulefree import ScheduleFreeAdamW, schedulefreeadamw_step
    from .sgd import SGD, sgd_step
