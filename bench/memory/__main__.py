"""Measures the memory of training GPT-2 through torch, on the GPU if there is one."""

from __future__ import annotations

import argparse

import torch

import optim_gpu as og

from ..harness.machine import find_cpu, find_gpu
from ..report import table
from ..scenarios.formats import FLOAT32
from ..scenarios.in_backward import LEAST, MOST_TIME
from . import formats, in_backward, shards
from .model import TINY, Size

STUDIES = ("formats", "peak", "work", "time", "shards")


def show_formats(size: Size, device: str, rules: list[str]) -> None:
    columns = ("rule", "weights", "optimizer", "state", "held", "peak", "peak in backward")
    rows = [row for rule in rules for row in formats.rows(rule, size, device)]
    print(table("Bytes for each parameter", columns, rows), end="\n\n")


def show_peaks(size: Size, device: str) -> None:
    rows = []
    for name, tied in (("tied", True), ("untied", False)):
        peaks = in_backward.peaks(size, device, tied)
        rows.append((name, *(f"{each:.3f}" for each in peaks), "yes" if peaks.in_backward <= peaks.goal else "**no**"))
    columns = ("embeddings", "ordinary", "in backward", "target", "met")
    print(table(f"Peak bytes for each parameter: bfloat16, {LEAST}", columns, rows), end="\n\n")


def show_work(size: Size) -> None:
    rows = [[*map(str, (step, *counts))] for step, counts in enumerate(in_backward.counted_steps(size, 4), 1)]
    print(table("Work of step_in_backward", ("step", "buckets", "launches", "waits", "plans"), rows), end="\n\n")


def show_times(size: Size, tokens: int, rounds: int) -> None:
    torch.set_num_threads(1)  # Threads that wait would count as CPU time.
    og.set_num_threads(1)
    rows = []
    for name in (FLOAT32, LEAST):
        seconds, (low, median, high) = in_backward.cpu_times(size, name, tokens, rounds)
        rows.append((name, f"{seconds * 1e3:.1f}", f"{median:.3f}", f"{low:.3f} to {high:.3f}", f"≤ {MOST_TIME}"))
    columns = ("format", "ordinary, ms", "in backward, over that", "quartiles", "target")
    print(table(f"CPU time of backward and step, for {tokens} tokens on one thread", columns, rows), end="\n\n")


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.memory", description=__doc__)
    parser.add_argument("--studies", nargs="+", choices=STUDIES, default=STUDIES, help="time and shards use the CPU")
    parser.add_argument("--rules", nargs="+", choices=formats.RULES, default=formats.RULES, help="for formats")
    parser.add_argument("--shrink", type=int, choices=(1, 2, 4, 8), default=1, help="divides each matrix's sides")
    parser.add_argument("--tokens", type=int, default=8, help="for time")
    parser.add_argument("--cpu", action="store_true", help="use the CPU even if there is a GPU")
    parser.add_argument("--tiny", action="store_true", help="only try the path, on a tiny model")
    arguments = parser.parse_args()
    gpu = None if arguments.cpu else find_gpu()
    machine = gpu if gpu and gpu.torch else find_cpu()
    size, device = TINY if arguments.tiny else Size().shrunk(arguments.shrink), "cuda" if machine.on_gpu else "cpu"

    print(f"# Memory on {machine.name}, with torch {torch.__version__}\n\n{size}\n", flush=True)
    if "formats" in arguments.studies:
        show_formats(size, device, arguments.rules)
    if "peak" in arguments.studies:
        show_peaks(size, device)
    if "work" in arguments.studies:
        show_work(size) if machine.simulated else print("Only a simulated device counts the work.\n")
    if "time" in arguments.studies:
        show_times(size, arguments.tokens, 2 if arguments.tiny else 9)
    if "shards" in arguments.studies:
        shards.measure(size, 3 if arguments.tiny else 300)


if __name__ == "__main__":
    main()
