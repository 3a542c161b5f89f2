"""Fine-tunes distilgpt2 in bfloat16 with int8 state, stepping after the backward pass and during it.

It prints each way's peak of memory, and checks that their losses are equal. It needs `transformers`, and downloads the
model.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from optim_gpu.torch import AdamW

MODEL, STEPS, LENGTH = "distilbert/distilgpt2", 4, 8
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def train(model: torch.nn.Module, tokens: torch.Tensor, in_backward: bool) -> list[float]:
    """Return each step's loss."""
    torch.manual_seed(0)  # for dropout
    opt = AdamW(model.train().parameters(), lr=1e-4, rounding="stochastic", state_dtype="int8")
    losses = []
    for _ in range(STEPS):
        loss = model(tokens, labels=tokens).loss
        if in_backward:
            with opt.step_in_backward():
                loss.backward()
        else:
            loss.backward()
            opt.step()
            opt.zero_grad()
        losses.append(loss.item())
    return losses


def with_peak(work: Callable[[], list[float]]) -> tuple[list[float], int]:
    """Return its result, and the most bytes that torch allocates meanwhile."""
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return work(), torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        result = work()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return result, max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def run(name: str, tokens: torch.Tensor, in_backward: bool) -> list[float]:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(DEVICE)
    losses, peak = with_peak(lambda: train(model, tokens.to(DEVICE), in_backward))
    peak += sum(param.nbytes for param in model.parameters())
    way = "in backward" if in_backward else "ordinary"
    print(f"{way:12} peak {peak / 1e6:.1f} MB, {peak / model.num_parameters():.2f} bytes a parameter;", end=" ")
    print("losses", *(f"{loss:.4f}" for loss in losses))
    return losses


def compare(name: str, tokens: torch.Tensor) -> None:
    if run(name, tokens, in_backward=False) != run(name, tokens, in_backward=True):
        raise SystemExit("The losses differ.")
    print("The losses are equal.")


if __name__ == "__main__":
    compare(
        MODEL,
        AutoTokenizer.from_pretrained(MODEL)(topics["assignment"][:200], return_tensors="pt").input_ids[:, :LENGTH],
    )
