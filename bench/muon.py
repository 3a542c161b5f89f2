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
#: KiB for a matrix's launch tables and Python objects. Keeping the matrices in 16 bits would take over 200.
_BOOKKEEPING = 64
_SMALL = Model("gpt2", 1, 4), Model("llama", 1, 16)
#: The deeper of each pair fills its batches.
_DEPTHS = Model("gpt2", 2, 4), Model("gpt2", 20, 4), Model("llama", 1, 16), Model("llama", 4, 16), Model("gpt2")
_TINY = (Model("gpt2", 1, 16),)
#: The i-th singular value is i to the minus this.
_SPECTRA = {"flat": 0, "1/√i": 0.5, "1/i": 1, "1/i²": 2}


class Figure(NamedTuple):
    what: str
    most: float | None  #: the target, if it has one
    found: dict[str, float]  #: by contender


def _ours(machine: Machine) -> list[str]:
    return [UNBOUND, drop_in.NAME] if machine.torch else [UNBOUND]


def _all(machine: Machine) -> list[str]:
    return [*_ours(machine), TORCH] if machine.torch else [UNBOUND]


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


class Product(NamedTuple):
    operations: int
    dtype: str


class Work(NamedTuple):
    """A warm step on a simulated device."""

    operations: int  #: of its products
    products: int  #: calls, each of which may multiply a stack
    wide_products: int  #: those with more than 16 bits
    waits: int
    launches: int  #: of our own kernels
    bytes_moved: int  #: by those


def _work(machine: Machine, contender: str, shapes: list[Shape], rule: str = "Muon") -> Work:
    step = _step(machine, contender, *_arrays(machine, shapes), rule)
    step()
    with optional("cudasim").trace() as trace, _torchs_products(machine.torch) as products:
        step()
    products += [Product(each.flops, each.dtype) for each in trace.products]
    own = [launch for launch in trace.launches if launch.name.startswith("og_")]
    return Work(
        sum(each.operations for each in products),
        len(products),
        sum(not each.dtype.endswith("16") for each in products),
        trace.syncs,
        len(own),
        sum(launch.bytes_read + launch.bytes_written for launch in own),
    )


@contextmanager
def _torchs_products(torch: Any) -> Iterator[list[Product]]:
    """List the products that torch takes meanwhile."""
    products: list[Product] = []
    if not torch:
        yield products
        return

    class Counting(optional("torch.utils._python_dispatch").TorchDispatchMode):  # type: ignore[misc]
        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if operator.overloadpacket.__name__.rstrip("_") in ("mm", "addmm", "bmm", "baddbmm"):
                left, right = args[-2:]
                products.append(Product(2 * left.numel() * right.shape[-1], str(left.dtype)))
            return operator(*args, **kwargs or {})

    with Counting():
        yield products


def counts(machine: Machine, tiny: bool) -> Iterator[Figure]:
    def each(shapes: list[Shape], rule: str = "Muon") -> dict[str, Work]:
        names = _all(machine) if rule == "Muon" else _ours(machine)
        return {name: _work(machine, name, shapes, rule) for name in names}

    def column(works: dict[str, Work], field: str, unit: float = 1) -> dict[str, float]:
        return {name: getattr(work, field) / unit for name, work in works.items()}

    yield Figure("operations at an aspect of 4, in n³", 62, column(each([(32, 128)]), "operations", 32**3))
    # Narrower matrices would not do: the launch tables would be over 2% of their bytes, and how often the simulator
    # counts a table depends on its address.
    for model in _SMALL[:1] if tiny else _SMALL:
        works, deeper = each(model.shapes), each(model.shapes * 2)
        yield Figure(f"{model}: millions of operations", None, column(works, "operations", 1e6))
        yield Figure(f"{model}: products in more than 16 bits", 0, column(works, "wide_products"))
        yield Figure(f"{model}: waits", 0, column(works, "waits"))
        for what, field in {"calls of a product": "products", "launches of our kernels": "launches"}.items():
            yield Figure(f"{model}: {what}", None, column(works, field))
            yield Figure(f"{model._replace(layers=2)}: {what}", getattr(works[UNBOUND], field), column(deeper, field))
        for rule, found in {"Muon": works, "NorMuon": each(model.shapes, "NorMuon")}.items():
            ours, least = {name: found[name] for name in _ours(machine)}, LEAST_BYTES[rule]
            ratios = column(ours, "bytes_moved", least * elements(model.shapes))
            yield Figure(f"{model}: bytes of {rule}'s kernels, over {least} an element", 1.1, ratios)


@dataclass
class Usage:
    """Allocated bytes. Each library has its own allocator, and the sum of their peaks is an upper limit."""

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
    names = _all(machine)
    for name in names:  # Imports and compiled kernels are no working memory.
        _step(machine, name, *_arrays(machine, _TINY[0].shapes))()
    for model in _TINY if tiny else _DEPTHS:
        # A GPU's limit shrinks with the matrices, so that a batch holds as many as at the whole width.
        shrink = model.shrink**2 if machine.on_gpu else 1
        with patch.object(transforming, "GPU_MEMORY", transforming.GPU_MEMORY // shrink):
            usages = {name: _usage(machine, name, model.shapes) for name in names}
        largest = 4 * max(elements([shape]) for shape in model.shapes)
        limit = max((512 / shrink if machine.on_gpu else 32), 6 * largest / _MIB)
        yield Figure(f"{model}: MiB in a step", limit, {name: x.peak / _MIB for name, x in usages.items()})
        kept = {name: x.kept / 1024 / len(model.shapes) for name, x in usages.items()}
        yield Figure(f"{model}: KiB a matrix between steps", _BOOKKEEPING, kept)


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
    found = [f"{figure.found[name]:.4g}" if name in figure.found else "" for name in (UNBOUND, drop_in.NAME, TORCH)]
    if figure.most is None:
        return [figure.what, "", *found, ""]
    is_met = all(value <= figure.most for name, value in figure.found.items() if name != TORCH)
    return [figure.what, f"≤ {figure.most:.4g}", *found, "yes" if is_met else "**no**"]


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.muon", description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="measure the CPU even if there is a GPU")
    parser.add_argument("--tiny", action="store_true", help="only try the path, on tiny arrays")
    parser.add_argument("--only", nargs="+", choices=("counts", "memory", "errors"), default=())
    arguments = parser.parse_args()
    machine = (None if arguments.cpu else find_gpu()) or find_cpu()
    studies = [counts] * machine.simulated + [memory] + [errors] * bool(machine.torch)
    columns = ("figure", "target", UNBOUND, drop_in.NAME, TORCH, "met")
    for study in studies:
        if study.__name__ in arguments.only or not arguments.only:
            rows = map(_cells, study(machine, arguments.tiny))
            print(report.table(f"Muon's {study.__name__} on {machine.name}", columns, rows), end="\n\n", flush=True)
    if not machine.torch:
        print("torch is not available on this device, so its columns and the errors are left out.")


if __name__ == "__main__":
    main()
