"""Muon's targets that need no clock, beside torch's Muon: python -m bench.muon

Any device gives the working memory and the error of 16-bit products. A simulated one also counts the work.
"""

from __future__ import annotations

import argparse
import gc
import itertools
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np

import optim_gpu as og
from optim_gpu.backends import transforming

from . import report
from .harness.machine import Machine, find_cpu, find_gpu, optional
from .harness.timing import Step
from .harness.workloads import Shape, elements, random
from .scenarios import drop_in, references
from .scenarios.contenders import UNBOUND, tensor_of
from .scenarios.muon import LEAST_BYTES, TORCH, Model, plain_iteration

_MIB = 2**20
_SMALL = Model("gpt2", 1, 4), Model("llama", 1, 16)
_TINY = (Model("gpt2", 1, 16),)
#: The i-th singular value is i to the minus this.
_SPECTRA = {"flat": 0, "1/√i": 0.5, "1/i": 1, "1/i²": 2}


class Figure(NamedTuple):
    what: str
    most: float  #: the target
    found: dict[str, float]  #: by contender


def _ours(machine: Machine) -> list[str]:
    return [UNBOUND, drop_in.NAME] if machine.torch else [UNBOUND]


def _step(
    machine: Machine, contender: str, params: list[Any], grads: list[Any], rule: str = "Muon", **options: Any
) -> Step:
    """Make an optimizer that steps these arrays in place."""
    if contender == UNBOUND:
        opt = getattr(og, rule)(params, grads=grads, **options)
    else:
        tensors = [tensor_of(machine.torch, each) for each in params]
        for tensor, grad in zip(tensors, grads, strict=True):
            tensor.grad = tensor_of(machine.torch, grad)
        opt = getattr(optional("torch.optim" if contender == TORCH else "optim_gpu.torch"), rule)(tensors, **options)
    step: Step = opt.step
    return step


def _arrays(machine: Machine, shapes: list[Shape]) -> tuple[list[Any], list[Any]]:
    return random(machine.xp, shapes), references.gradients(machine.xp, shapes)


class Work(NamedTuple):
    """A warm step on a simulated device."""

    operations: int  #: of its products
    wide_products: int  #: those with more than 16 bits
    waits: int
    launches: int  #: our kernels, cuBLAS's calls and torch's operators
    bytes_moved: int  #: by the kernels that CuPy launches


def _work(machine: Machine, contender: str, shapes: list[Shape], rule: str = "Muon") -> Work:
    step = _step(machine, contender, *_arrays(machine, shapes), rule)
    step()
    with optional("cudasim").trace() as trace, _torchs_products(machine.torch) as products:
        step()
    products += [(each.flops, each.dtype) for each in trace.products]
    return Work(
        sum(operations for operations, _ in products),
        sum(not dtype.endswith("16") for _, dtype in products),
        trace.syncs,
        len(trace.launches) + len(trace.products) + len(trace.operators),
        trace.bytes_moved,
    )


@contextmanager
def _torchs_products(torch: Any) -> Iterator[list[tuple[int, str]]]:
    """List the operations and the dtype of each product that torch takes meanwhile."""
    products: list[tuple[int, str]] = []
    if not torch:
        yield products
        return

    class Counting(optional("torch.utils._python_dispatch").TorchDispatchMode):  # type: ignore[misc]
        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if operator.overloadpacket.__name__.rstrip("_") in ("mm", "addmm", "bmm", "baddbmm"):
                left, right = args[-2:]
                products.append((2 * left.numel() * right.shape[-1], str(left.dtype)))
            return operator(*args, **kwargs or {})

    with Counting():
        yield products


def counts(machine: Machine, tiny: bool) -> Iterator[Figure]:
    names, side = _ours(machine) + [TORCH] * bool(machine.torch), 32

    def each_work(shapes: list[Shape]) -> dict[str, Work]:
        return {name: _work(machine, name, shapes) for name in names}

    def column(works: dict[str, Work], field: str, unit: float = 1) -> dict[str, float]:
        return {name: getattr(work, field) / unit for name, work in works.items()}

    yield Figure(
        "operations at an aspect of 4, in n³", 62, column(each_work([(side, 4 * side)]), "operations", side**3)
    )
    for model in _TINY if tiny else _SMALL:
        works, deeper = each_work(model.shapes), each_work(model.shapes * 3)
        plain = sum(10 * min(shape) ** 2 * (2 * max(shape) + min(shape)) for shape in model.shapes)
        yield Figure(f"{model}: operations over the plain iteration's", 1, column(works, "operations", plain))
        yield Figure(f"{model}: products in more than 16 bits", 0, column(works, "wide_products"))
        yield Figure(f"{model}: waits", 0, column(works, "waits"))
        yield Figure(f"{model}: launches", np.inf, column(works, "launches"))
        more = {name: deeper[name].launches / works[name].launches for name in names}
        yield Figure(f"{model}: launches for three layers over one", 1, {**more})
        for rule, least in LEAST_BYTES.items():
            # The simulator counts no bytes for torch's operators, which copy what the CuPy class copies with kernels.
            own = {name: _work(machine, name, model.shapes, rule) for name in _ours(machine)}
            ratios = column(own, "bytes_moved", least * elements(model.shapes))
            yield Figure(f"{model}: {rule}'s bytes outside the products, over {least} an element", 1.1, ratios)


@dataclass
class Usage:
    """Bytes that a block allocated. Each library has its own allocator, and the sum of their peaks is an upper limit."""

    peak: int = 0
    kept: int = 0

    def add(self, changes: list[int]) -> None:
        self.peak += max(itertools.accumulate(changes, initial=0))
        self.kept += sum(changes)


def _usage_on_cpu(torch: Any, work: Callable[[], object]) -> Usage:
    usage = Usage()

    def traced() -> None:
        tracemalloc.start()
        work()
        gc.collect()
        usage.kept, usage.peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()

    if not torch:
        traced()
        return usage
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        traced()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    usage.add([event.nbytes() for event in events if event.name() == "[memory]"])
    return usage


def _usage_on_gpu(machine: Machine, work: Callable[[], object]) -> Usage:
    usage, changes, torch = Usage(), list[int](), machine.torch

    class Listing(machine.xp.cuda.MemoryHook):  # type: ignore[misc, name-defined]
        def malloc_postprocess(self, mem_size: int, **_: Any) -> None:
            changes.append(mem_size)

        def free_postprocess(self, mem_size: int, **_: Any) -> None:
            changes.append(-mem_size)

    if torch:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    with Listing():
        work()
        gc.collect()
    if torch:
        usage = Usage(torch.cuda.max_memory_allocated() - before, torch.cuda.memory_allocated() - before)
    usage.add(changes)
    return usage


def _usage(machine: Machine, contender: str, shapes: list[Shape]) -> Usage:
    """What an optimizer allocates from its construction to the end of its first step, beyond its momentum."""
    # Each further iteration of torch's allocates as the second does, and takes long on a CPU.
    options: dict[str, Any] = {"ns_steps": 2} if contender == TORCH else {}
    arrays, alive = _arrays(machine, shapes), list[Step]()

    def first_step() -> None:
        alive.append(_step(machine, contender, *arrays, **options))
        alive[0]()

    gc.collect()
    usage = _usage_on_gpu(machine, first_step) if machine.on_gpu else _usage_on_cpu(machine.torch, first_step)
    momentum = 4 * elements(shapes)
    return Usage(usage.peak - momentum, usage.kept - momentum)


def memory(machine: Machine, tiny: bool) -> Iterator[Figure]:
    names = _ours(machine) + [TORCH] * bool(machine.torch)
    for name in names:  # Imports and compiled kernels are no working memory.
        _usage(machine, name, _TINY[0].shapes)
    models = [model._replace(layers=layers) for model in (_TINY if tiny else _SMALL) for layers in (2, 24)]
    for model in models + [Model("gpt2")] * (not tiny):
        # A GPU's limit shrinks with the matrices, so that a batch holds as many as at the whole width.
        shrink = model.shrink**2 if machine.on_gpu else 1
        with patch.object(transforming, "GPU_MEMORY", transforming.GPU_MEMORY // shrink):
            usages = {name: _usage(machine, name, model.shapes) for name in names}
        largest = 4 * max(elements([shape]) for shape in model.shapes)
        limit = max((512 / shrink if machine.on_gpu else 32), 6 * largest / _MIB)
        yield Figure(f"{model}: MiB in a step", limit, {name: x.peak / _MIB for name, x in usages.items()})
        kept = {name: x.kept / (4 * elements(model.shapes)) for name, x in usages.items()}
        yield Figure(f"{model}: kept between steps, over the weights' bytes", 0.01, kept)


def errors(machine: Machine, tiny: bool) -> Iterator[Figure]:
    """The distance from the iteration in float64, over that result's norm: its mean over a layer's matrices."""
    xp, rng = machine.xp, np.random.default_rng(0)

    def gradient(shape: Shape, decay: float) -> Any:
        left, right = (np.linalg.qr(rng.standard_normal((side, min(shape))))[0] for side in shape)
        return ((left * np.arange(1.0, 1 + min(shape)) ** -decay) @ right.T).astype("float32")

    def error(contender: str, grads: list[Any], **options: Any) -> float:
        params = [xp.zeros(grad.shape, "float32") for grad in grads]
        _step(machine, contender, params, [xp.array(grad) for grad in grads], lr=1, **options)()
        shares = []
        for param, grad in zip(params, grads, strict=True):
            exact = -(max(1, grad.shape[0] / grad.shape[1]) ** 0.5) * plain_iteration(
                machine.torch.tensor(grad).double()
            )
            shares.append(float((tensor_of(machine.torch, param).cpu() - exact).norm() / exact.norm()))
        return 100 * float(np.mean(shares))

    for model, (spectrum, decay) in itertools.product(_TINY if tiny else _SMALL, _SPECTRA.items()):
        grads = [gradient(shape, decay) for shape in model.shapes]
        torchs = error(TORCH, grads)
        for dtype in ("float16", "bfloat16"):
            found = {name: error(name, grads, ns_dtype=dtype) for name in _ours(machine)}
            yield Figure(f"{model}: % of error in {dtype}, spectrum {spectrum}", torchs, found | {TORCH: torchs})


def _cells(figure: Figure) -> list[str]:
    found = [f"{figure.found[name]:.3g}" if name in figure.found else "" for name in (UNBOUND, drop_in.NAME, TORCH)]
    if figure.most == np.inf:
        return [figure.what, "", *found, ""]
    is_met = all(value <= figure.most for name, value in figure.found.items() if name != TORCH)
    return [figure.what, f"≤ {figure.most:.3g}", *found, "yes" if is_met else "**no**"]


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.muon", description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="measure the CPU even if there is a GPU")
    parser.add_argument("--tiny", action="store_true", help="only try the path, on tiny arrays")
    arguments = parser.parse_args()
    machine = (None if arguments.cpu else find_gpu()) or find_cpu()
    studies = [counts] * machine.simulated + [memory] + [errors] * bool(machine.torch)
    figures = [figure for study in studies for figure in study(machine, arguments.tiny)]
    columns = ("figure", "target", UNBOUND, drop_in.NAME, TORCH, "met")
    print(report.table(f"Muon on {machine.name}", columns, map(_cells, figures)))
    if not machine.torch:
        print("\ntorch is not available on this device, so its columns and the errors are left out.")


if __name__ == "__main__":
    main()
