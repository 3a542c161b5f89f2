"""`step_in_backward` beside an ordinary step: its peak, its launches and its time."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator
from functools import partial
from time import process_time
from typing import Any, NamedTuple
from unittest import mock

import torch

from optim_gpu.plan import Plan
from optim_gpu.torch import AdamW
from optim_gpu.torch.buckets import Buckets

from ..harness.machine import optional
from ..harness.measure import REFILL
from ..harness.timing import Step
from ..scenarios.formats import FORMATS
from ..scenarios.in_backward import IN_BACKWARD, LEAST, ORDINARY
from .footprint import TOKENS, backward_and_step, footprint
from .model import GPT2, Size, random_tokens

#: A bfloat16 weight, and two int8 moments with a 2-byte scale for every 16 elements.
_WEIGHT_AND_STATE = 2 + 2 * (1 + 2 / 16)


class Peaks(NamedTuple):
    """Bytes for each parameter."""

    ordinary: float
    in_backward: float
    goal: float  #: the weights and the state, one bucket and the largest gradient


class Run:
    """A model in one of the formats, with its AdamW and a batch."""

    def __init__(self, size: Size, device: str, name: str, batch: tuple[int, int], in_backward: bool) -> None:
        self.model = GPT2(size).to(device, getattr(torch, FORMATS[name].dtype))
        self.opt = AdamW(self.model.parameters(), **FORMATS[name].options)
        self._tokens = random_tokens(size, *batch, device)
        self._bucket_bytes = size.bucket_bytes if in_backward else None

    def forward(self) -> Any:
        return self.model(self._tokens)

    def finish(self, loss: Any) -> None:
        backward_and_step(loss, self.opt, self._bucket_bytes)
        if self._bucket_bytes is None:
            self.opt.zero_grad()

    def step(self) -> None:
        self.finish(self.forward())


def peaks(size: Size, device: str, tied: bool) -> Peaks:
    model = GPT2(size, tied).to(device, torch.bfloat16)
    make = partial(AdamW, **FORMATS[LEAST].options)
    ordinary, early = (footprint(model, size, make, in_backward).peak for in_backward in (False, True))
    spare = size.bucket_bytes + max(each.nbytes for each in model.parameters())
    return Peaks(ordinary, early, _WEIGHT_AND_STATE + spare / sum(each.numel() for each in model.parameters()))


def counted_steps(size: Size, steps: int) -> Iterator[tuple[int, int, int, int]]:
    """Each step's buckets, launches, waits and new plans, on a simulated device."""
    cudasim = optional("cudasim")
    run = Run(size, "cuda", LEAST, (1, TOKENS), in_backward=True)
    for _ in range(steps):
        loss = run.forward()
        with _counting(Buckets, "step_some") as buckets, _counting(Plan, "moved") as plans, cudasim.trace() as trace:
            run.finish(loss)
        yield buckets.call_count, len(trace.launches), trace.syncs, plans.call_count


def _counting(owner: type, method: str) -> Any:
    return mock.patch.object(owner, method, autospec=True, side_effect=getattr(owner, method))


def checked_runs(size: Size, device: str, name: str, batch: tuple[int, int]) -> dict[str, Run]:
    """A step must lower the loss alike in both ways. A GPU's gradients need not repeat to the bit."""
    runs = {way: Run(size, device, name, batch, way == IN_BACKWARD) for way in (ORDINARY, IN_BACKWARD)}
    gains = []
    for run in runs.values():
        run.finish(before := run.forward())
        gains.append((before - run.forward()).item())
    if not (gains[0] and math.isclose(*gains, rel_tol=0.02 if device == "cuda" else 0)):
        raise AssertionError(f"the two ways lowered the loss by {gains}")
    return runs


def checked_contenders(size: Size, device: str, batch: tuple[int, int]) -> dict[str, Step]:
    """The forward pass is timed alone too, and taken off the others."""
    runs = checked_runs(size, device, LEAST, batch)
    return {way: run.step for way, run in runs.items()} | {REFILL: runs[ORDINARY].forward}


def cpu_times(size: Size, name: str, tokens: int, rounds: int) -> tuple[float, list[float]]:
    """The CPU seconds of an ordinary backward pass and step, and the quartiles of the other way's time over them."""
    runs = checked_runs(size, "cpu", name, (1, tokens))
    seconds: dict[str, list[float]] = {way: [] for way in runs}
    for number in range(rounds):
        for way in sorted(runs, reverse=number % 2 == 1):
            loss = runs[way].forward()
            start = process_time()
            runs[way].finish(loss)
            seconds[way].append(process_time() - start)
    ratios = [early / late for early, late in zip(seconds[IN_BACKWARD], seconds[ORDINARY], strict=True)]
    return statistics.median(seconds[ORDINARY]), statistics.quantiles(ratios, method="inclusive")
