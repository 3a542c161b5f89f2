"""An optimizer whose state is divided among MPI ranks. It needs the extra ``mpi``."""

from .sharded import Sharded

__all__ = ["Sharded"]
