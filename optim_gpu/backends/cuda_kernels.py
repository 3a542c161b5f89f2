"""Builds each variant's `cupy.ElementwiseKernel`s. CuPy compiles them on first use, and caches them."""

from __future__ import annotations

import struct
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, NamedTuple, TypeAlias

import cupy

from ..plan import Tuning, Variant
from ..rule import Tick
from .numpy import shared_scalars
from .source import C_TYPES, assemble

Kernel: TypeAlias = Any

BLOCK = 128  #: threads in a block
MIN_BLOCKS = 8  #: that fit on a multiprocessor at once, which caps a thread at 64 registers
_SHARED_SCALARS = ("sign", "l2", "decay")


def task_words(variant: Variant) -> int:
    """8-byte words that are enough for a Task. The prepare kernel asserts it."""
    words = 3 + len(variant.stored) + len(_SHARED_SCALARS) + len(variant.rule.formula._fields)
    return words + words % 2


@cache
def prepare_kernel(variant: Variant) -> Kernel:
    """Launched with a thread for each slot. `counts` is an address, since it may be null."""
    return _build(
        variant,
        "prepare",
        "prepare.cuh",
        "raw int64 slots, raw int64 addresses, raw int64 groups, raw int64 tasks, int64 counts",
        f"""static_assert(sizeof(og::Task<V>) <= 8 * {task_words(variant)}, "task_words is too small");
        og::prepare(((const og::Slot*)&slots[0])[i], &addresses[0], addresses.size() / V::kOperands,
                    (const og::Group<V>*)&groups[0], (og::Count*)counts, ((og::Task<V>*)&tasks[0])[i])""",
    )


@cache
def apply_kernel(variant: Variant) -> Kernel:
    """Launched with a block for each chunk. `owners` gives each chunk's task."""
    task = "((const og::Task<V>*)&tasks[0])[owners[blockIdx.x]]"
    tables = "raw int64 tasks, raw int64 owners"
    if variant.dense:
        call = f"og::apply_dense<V, {BLOCK}>({task}, chunk); return"
        return _build(variant, "dense", "apply.cuh", f"{tables}, int32 chunk", call)
    call = f"og::apply_strided<V, {BLOCK}>({task}, (const og::Axis<V>*)&axes[0], chunk); return"
    return _build(variant, "strided", "apply.cuh", f"{tables}, raw int64 axes, int32 chunk", call)


class Direct(NamedTuple):
    """A dense kernel whose one task comes as arguments: the bytes of `place`, then those of `scalars`.

    CuPy takes no struct by value and spends half a microsecond on each argument, so the bytes travel
    in its widest scalar, complex128.
    """

    kernel: Kernel
    place: struct.Struct  #: the size, the address of each operand that exists, and the chunk
    scalars: Callable[[Tuning], bytes]  #: the prepare phase, done on the host


@cache
def direct_kernel(variant: Variant) -> Direct:
    fields = [*_SHARED_SCALARS, *(f"rule.{name}" for name in variant.rule.formula._fields)]
    present = [k for k, kind in enumerate(variant.stored) if kind]
    real = C_TYPES[variant.real][0]  # struct's code is the C type's initial
    place, numbers = struct.Struct(f"{1 + len(present)}qi0{real}"), f"{len(fields)}{real}"
    packing = struct.Struct(f"{numbers}{-(place.size + struct.calcsize(numbers)) % 16}x")
    words = [f"word{i}" for i in range((place.size + packing.size) // 16)]
    body = f"""struct {{ og::int64 size; char* address[{len(present)}]; int chunk; V::T scalar[{len(fields)}]; }} in;
        const double words[] = {{{", ".join(f"{word}.real(), {word}.imag()" for word in words)}}};
        memcpy(&in, words, sizeof in);
        og::Task<V> task = {{in.size}};
        {" ".join(f"task.address[{k}] = in.address[{i}];" for i, k in enumerate(present))}
        {" ".join(f"task.step.{field} = in.scalar[{i}];" for i, field in enumerate(fields))}
        og::apply_dense<V, {BLOCK}>(task, in.chunk); return"""

    @lru_cache(maxsize=8)  # A loop over a model's arrays repeats a few tunings.
    def scalars(tuning: Tuning) -> bytes:
        settings, lr, step = tuning
        options = settings.options
        lr *= options.lr_mult
        formula = variant.rule.formula.prepare(options, Tick(lr, step, step == 1))
        return packing.pack(*shared_scalars(options, lr), *formula)

    arguments = ", ".join(f"complex128 {word}" for word in words)
    return Direct(_build(variant, "direct", "apply.cuh", arguments, body), place, scalars)


def _build(variant: Variant, role: str, driver: str, arguments: str, body: str) -> Kernel:
    name = f"og_{variant.rule.name.lower()}_{variant.real}_{role}"
    # ElementwiseKernel has no argument for launch bounds, so they ride in on the kernel's name.
    bounds = f"#define {name} __launch_bounds__({BLOCK}, {MIN_BLOCKS}) {name}\n"
    preamble = assemble(variant, driver) + bounds
    return cupy.ElementwiseKernel(
        arguments, "", body, name, preamble=preamble, no_return=True, options=("--fmad=false",)
    )
