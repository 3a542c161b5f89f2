"""What every format provides, and the plain one: kernels/formats/plain.cuh."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ..arrays.dtypes import Chunk, DType


@dataclass(frozen=True)
class Format:
    """How one operand lies in memory. This plain one stores values in their dtype, rounded to nearest.

    A format may keep a second array, its *companion*. Its arithmetic takes and gives 1-d chunks of float32.
    """

    dtype: str | None = None  #: of state. None is the type that a step computes in
    companion: str | None = None  #: its dtype
    remainder: str = "int16"  #: the dtype for the remainders of compensated weights beside such state
    noisy: bool = False  #: whether it is rounded stochastically
    #: Whether the companion has a scale for every PER_SCALE elements in C order, and not a number for each element.
    scaled: bool = False
    #: A template in kernels/formats/, in the file of its name. It takes the stored type, and then the companion's.
    struct: ClassVar[str] = "Plain"

    def decode(self, stored: Chunk, companion: Any) -> Chunk:
        return stored.astype(np.float32)

    def encode(self, values: Chunk, noise: Any, dtype: DType) -> tuple[Chunk, Any]:
        """What is stored, and the companion's values."""
        return values.astype(dtype), None


PLAIN = Format()
