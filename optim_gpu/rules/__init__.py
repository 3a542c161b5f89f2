"""The built-in rules, one to a file, and the list of them. A file is imported at the first use of its rule."""

from enum import StrEnum
from importlib import import_module
from importlib.util import find_spec
from typing import Any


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
    NORMUON = "NorMuon"
    FISTA = "FISTA"


#: The file of each class and step function. It has the rule's name, unless it is among these.
_SHARED_FILES = {"adamw": "adam", "schedulefreeadamw": "schedulefree", "normuon": "muon"}
_FILES = {
    name: _SHARED_FILES.get(rule.lower(), rule.lower())
    for rule in OptimizerType
    for name in (rule.value, f"{rule.lower()}_step")
    if name not in ("prodigy_step", "fista_step")
}
__all__ = ["OptimizerType"]
__all__ += _FILES


def __getattr__(name: str) -> Any:
    if name in _FILES:
        return globals().setdefault(name, getattr(import_module(f"{__name__}.{_FILES[name]}"), name))
    if name.isidentifier() and find_spec(f"{__name__}.{name}"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
