"""All of `torch.optim`, with fused steps: ``from optim_gpu import torch as optim``. It needs the extra ``torch``.

Every rule is here as a `torch.optim.Optimizer`. The other public names of `torch.optim`, such as `lr_scheduler`,
`swa_utils` and `LBFGS`, are torch's own.
"""

import sys
from typing import TYPE_CHECKING

import torch.optim
from torch.optim import LBFGS as LBFGS
from torch.optim import lr_scheduler as lr_scheduler
from torch.optim import swa_utils as swa_utils

from .base import Optimizer
from .combined import Combined
from .optimizer import FusedOptimizer

if TYPE_CHECKING:
    from .typed import *  # noqa: F403
    from .typed import __all__ as __all__
else:
    from .muon_adamw import MuonAdamW
    from .rules import *  # noqa: F403
    from .rules import __all__

__all__ = [*__all__, "Combined", "FusedOptimizer", "MuonAdamW", "Optimizer"]
#: What a version of torch has beyond our classes.
_PASSED_THROUGH = [name for name in torch.optim.__all__ if name not in __all__]
globals().update({name: getattr(torch.optim, name) for name in _PASSED_THROUGH})
__all__ = [*__all__, *_PASSED_THROUGH]

# For ``from optim_gpu.torch.lr_scheduler import StepLR``.
sys.modules.update({f"{__name__}.lr_scheduler": lr_scheduler, f"{__name__}.swa_utils": swa_utils})
