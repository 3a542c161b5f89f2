"""Measures what torch's allocator holds while a model trains, on a GPU or a CPU."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from optim_gpu.backends.base import Backend

from .model import GPT2, Size, random_tokens

#: So few that the activations take next to nothing.
TOKENS = 2


class Meter:
    """The bytes that are allocated. It misses whatever is allocated or freed outside `watching`."""

    def __init__(self, device: str, start: int) -> None:
        self._device = device
        self.now = self.peak = start  #: the peak is that of the last block

    @contextmanager
    def watching(self) -> Iterator[None]:
        if self._device == "cuda":
            torch.cuda.reset_peak_memory_stats()
            before = _requested("current")
            yield
            changes = [_requested("peak") - before, _requested("current") - _requested("peak")]
        else:  # The CPU's allocator keeps no statistics, but reports to the profiler.
            seen_scratch = mock.patch.object(Backend, "scratch", _scratch_from_torch)
            # On some processors, oneDNN makes a 16-bit gradient through a float32 copy.
            plain_products = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)
            with seen_scratch, plain_products, torch.autograd.profiler.profile(profile_memory=True) as profile:
                yield
            events = [each for each in profile.kineto_results.events() if each.name() == "[memory]"]
            changes = [each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]
        levels = [*accumulate(changes, initial=self.now)]
        self.now, self.peak = levels[-1], max(levels)


def _scratch_from_torch(backend: Backend, size: int) -> Any:
    """Muon's batches on a CPU would come from NumPy, which the profiler does not see."""
    return torch.empty(size, dtype=torch.uint8).numpy()


def _requested(which: str) -> int:
    return int(torch.cuda.memory_stats()[f"requested_bytes.all.{which}"])


class Footprint(NamedTuple):
    """Bytes for each trained parameter."""

    state: float  #: all that the optimizer keeps between steps
    held: float  #: the weights, the state and the gradients that are left after a step
    peak: float  #: in the second forward pass, backward pass and step


def trained(model: GPT2) -> list[Tensor]:
    return [param for param in model.parameters() if param.requires_grad]


def backward_and_step(loss: Tensor, opt: Any, bucket_bytes: int | None) -> None:
    """Step in the backward pass. Without a bucket's size, step after it and leave the gradients."""
    if bucket_bytes is None:
        loss.backward()
        opt.step()
    else:
        with opt.step_in_backward(bucket_bytes=bucket_bytes):
            loss.backward()


def footprint(model: GPT2, size: Size, make: Callable[[list[Tensor]], Any], in_backward: bool) -> Footprint:
    """Take two steps with a new optimizer, since the first one allocates the state."""
    params, device = trained(model), model.embedding.device.type
    weights, count = sum(each.nbytes for each in params), sum(each.numel() for each in params)
    tokens = random_tokens(size, 1, TOKENS, device)
    if device == "cuda":  # cuBLAS takes a workspace at its first use in each thread.
        model(tokens).backward()
        model.zero_grad()
    gc.collect()
    meter = Meter(device, weights)
    with meter.watching():
        opt = make(params)
    for _ in range(2):
        with meter.watching():
            backward_and_step(model(tokens), opt, size.bucket_bytes if in_backward else None)
        held, peak = meter.now, meter.peak
        with meter.watching():
            opt.zero_grad()
    return Footprint((meter.now - weights) / count, held / count, peak / count)
