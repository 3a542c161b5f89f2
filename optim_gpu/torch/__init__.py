"""Every rule as a `torch.optim.Optimizer`: ``from optim_gpu.torch import AdamW``. It needs the extra ``torch``."""

from .optimizer import Optimizer
from .rules import LAMB, SGD, Adadelta, Adagrad, Adam, Adamax, AdamW, Lion, NAdam, RAdam, RMSprop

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
    "Optimizer",
    "RAdam",
    "RMSprop",
]
