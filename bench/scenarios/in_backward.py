"""`step_in_backward` on a GPU, beside an ordinary step. It imports `bench.memory` only once torch is known to exist."""

from __future__ import annotations

from collections.abc import Callable

from ..harness.machine import Machine
from ..harness.measure import Comparison, Results, Unavailable

NAME, ORDINARY, IN_BACKWARD = "in backward", "backward, then step", "step_in_backward"
LEAST = "stochastic, int8 state"
MOST_TIME = 1.05
#: The timed batch, as rows and their length, and the memory that it takes with two models.
_BATCH, _BYTES_NEEDED = (4, 1024), 8 << 30


def take(
    tiny: bool, compare: Callable[[Comparison, Machine, Results], None], machine: Machine, results: Results
) -> None:
    if not machine.torch:
        raise Unavailable("needs torch on this device")
    if machine.memory < _BYTES_NEEDED and not tiny:
        raise Unavailable("needs more memory")
    from ..memory import in_backward, model

    size = model.TINY if tiny else model.Size()
    for name, tied in (("tied", True), ("untied", False)):
        results.peaks[f"{NAME}, {name} embeddings"] = in_backward.peaks(size, "cuda", tied)
    steps = in_backward.checked_contenders(size, "cuda", (1, 2) if tiny else _BATCH)
    compare(Comparison(NAME, f"AdamW, {LEAST}", 0, lambda _: steps), machine, results)
