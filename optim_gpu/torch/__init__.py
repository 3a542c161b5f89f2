"""Every rule as a `torch.optim.Optimizer`: ``from optim_gpu.torch import AdamW``. It needs the extra ``torch``."""

from .rules import *  # noqa: F403
from .rules import __all__ as __all__
