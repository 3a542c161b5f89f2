"""Builds each variant's `cupy.ElementwiseKernel`s. CuPy compiles them on first use, and caches them."""

from __future__ import annotations

import re
import struct
from collections.abc import Callable
from functools import cache, lru_cache
from operator import attrgetter
from typing import Any, TypeAlias

import cupy
import numpy as np

from ...arrays.dtypes import named
from ...errors import BuildError
from ...formats import noise_key
from ...plan import Variant
from ...plan.settings import StepValues, numbers_of
from ...rule import Options, Tick
from ..assembly import C_TYPES, assemble, inlined
from ..base import unset_field_error
from ..numpy.step import Step

Kernel: TypeAlias = Any

BLOCK = 128  #: threads in a block
#: Real numbers for each block of the apply and of the measure pass. docs/performance.md says why.
CHUNK, PART = 2048, 16384
TALLIES = 8 * BLOCK  #: the rows for each block that joins tallies
#: As many as fit into the 4096 bytes of a launch's arguments.
WRITTEN_WORDS = 504
#: Beside 8-bit state, 2 ulps are nothing, and exact quotients and roots would take a sixth of the instructions.
_APPROXIMATE = ("--prec-div=false", "--prec-sqrt=false")

_SHARED_TABLES = "raw int64 slots, raw int64 addresses, raw int64 groups, raw int64 header"
_GROUPS, _HEADER = "(const og::Group<V>*)&groups[0]", "*(og::Header*)&header[0]"
_AXES = "(const og::Axis<V>*)&axes[0]"
#: Each word of `blocks` has a block's slot in its lower half, and above that its number among that slot's blocks.
_OWNER, _NUMBER = "unsigned(blocks[blockIdx.x])", "unsigned(blocks[blockIdx.x] >> 32)"
_TASK = f"((og::Task<V>*)&tasks[0])[{_OWNER}]"

#: 8-byte words that are enough for a Task beside its addresses, with a rule of kRuleBytes.
_TASK_WORDS = 56


def task_words(variant: Variant) -> int:
    """Return the room for a Task, in 8-byte words. The prepare kernel asserts that it is enough."""
    rule = variant.rule
    extras = (5 + len(rule.global_states) + 1) // 2 * 2 if rule.sums or rule.takes_matrices else 0
    return _TASK_WORDS + len(variant.operands) // 2 * 2 + extras


@cache
def kernel_for(variant: Variant, role: str) -> Kernel:
    """Build one of the kernels that read a program's tables. The role ends its name."""
    tables, slots = _SHARED_TABLES, "(const og::Slot*)&slots[0]"
    match role:
        case "measure":  # Sums the gradients' squares, with a block for each part. `owners` gives each part's slot.
            file, tables = "measure", f"{tables}, raw int64 owners, raw int64 axes, raw int64 parts, int32 concludes"
            body = f"""og::measure<V, {BLOCK}, {PART}>(({slots})[owners[blockIdx.x]], &addresses[0],
            {_GROUPS}, {_AXES}, (og::Squares*)&parts[0], {_HEADER}, concludes); return"""
        case "conclude":  # Decides on clipping and skipping, with one thread, after the gradients' sums were combined.
            file, body = "measure", f"og::conclude({_HEADER}, {_GROUPS})"
        case "prepare":  # Advances the counts and computes each array's scalars, with a thread for each slot.
            file, tables = "prepare", f"{tables}, raw int64 axes, raw int64 tasks"
            body = f"""static_assert(sizeof(og::Task<V>) <= 8 * {task_words(variant)}, "task_words is too small");
        og::prepare_and_route(({slots})[i], &addresses[0], {_GROUPS}, {_HEADER}, {_AXES},
                              ((og::Task<V>*)&tasks[0])[i])"""
        case "sums":  # Adds up the rule's own terms, with a block for each part, or with factored state each chunk.
            file, tables = "sums", f"{tables}, raw int64 tasks, raw int64 blocks, raw int64 axes, raw int64 parts"
            body = f"""og::sum_terms<V, {BLOCK}, {PART}>(({slots})[{_OWNER}], {_TASK}, {_NUMBER}, {_GROUPS},
            {_AXES}, (og::Squares*)&parts[0], {_HEADER}); return"""
        case "adapt":  # Gives the rule its sums, with a thread for each of `count` slots, in whole blocks.
            file, tables = "sums", f"{tables}, raw int64 tasks, int32 count"
            body = f"""og::finish_sums<V, {BLOCK}>({slots}, (og::Task<V>*)&tasks[0], count, {_GROUPS},
            {_HEADER}); return"""
        case "dense" | "strided" | "rows":  # Steps the elements. `owners` gives each block's task.
            more, axes = ("", "nullptr") if variant.addressing == "dense" else (", raw int64 axes", _AXES)
            file, tables = "apply", f"raw int64 tasks, raw int64 owners{more}"
            task = "((const og::Task<V>*)&tasks[0])[owners[blockIdx.x]]"
            body = f"og::apply<V, {BLOCK}, {CHUNK}>({task}, {axes})"
            if variant.tallied:  # The launch's blocks have the rows of `tallies` from `first` on.
                file, tables = "tally", f"{tables}, raw int64 tallies, int64 first"
                body = f"og::leave_tally<{BLOCK}>({body}, (double*)&tallies[first * V::kTallied])"
            body += "; return"
        case "tally":  # Joins the tallies of all blocks of the apply pass, and gives the rule the result.
            file, tables = "tally", f"{tables}, raw int64 tallies, raw int64 shares, raw int64 arrived, int64 rows"
            body = f"""og::finish_tally<V, {BLOCK}>((double*)&tallies[0], rows, (double*)&shares[0],
            (unsigned*)&arrived[0], {_GROUPS}, {_HEADER}); return"""
        case _:  # The role names a function for factored state.
            file, tables = "margins", "raw int64 tasks, raw int64 blocks, raw int64 axes"
            body = f"og::{role}<V, {BLOCK}>({_TASK}, {_AXES}, {_NUMBER}); return"
    return _build(variant, role, f"gpu/{file}.cuh", tables, body)


@cache
def direct_kernel(variant: Variant) -> tuple[Kernel, struct.Struct, Callable[[StepValues], bytes]]:
    """Build a dense kernel whose one task comes as arguments, and the two things that pack them.

    The first packs the size and the operands' addresses, and the second does the prepare pass on the host. CuPy takes
    no struct by value and spends half a microsecond on each argument, so the bytes travel as complex128 scalars.
    """
    shared, present = Step.read_by(variant), variant.present
    fields = [*shared, *(f"rule.{name}" for name in variant.rule.formula._fields)]
    real = C_TYPES[variant.real][0]  # struct's code is the C type's initial
    place = struct.Struct(f"{1 + len(present)}q")
    numbers = f"Q{len(fields)}{real}" if variant.noisy else f"{len(fields)}{real}"
    packing = struct.Struct(f"{numbers}{-(place.size + struct.calcsize(numbers)) % 16}x")
    words = [f"word{i}" for i in range((place.size + packing.size) // 16)]
    body = f"""struct {{ og::int64 size; char* address[{len(present)}]; {"og::Noise noise;" * variant.noisy}
                 V::T scalar[{len(fields)}]; }} in;
        const double words[] = {{{", ".join(f"{word}.real(), {word}.imag()" for word in words)}}};
        memcpy(&in, words, sizeof in);
        og::Task<V> task = {{in.size}};
        {" ".join(f"task.address[{k}] = in.address[{i}];" for i, k in enumerate(present))}
        {" ".join(f"task.step.{field} = in.scalar[{i}];" for i, field in enumerate(fields))}
        static_assert(sizeof(V::Rule) == {len(variant.rule.formula._fields)} * sizeof(V::T),
                      "a formula with prepare() must have the struct's fields, each of type T");
        {"task.step.noise = in.noise;" * variant.noisy}
        task.route = og::find_route<V>(task, nullptr);
        og::apply<V, {BLOCK}, {CHUNK}>(task, nullptr); return"""
    read_shared = attrgetter(*shared)

    @lru_cache(maxsize=8)  # A loop over a model's arrays repeats a few values.
    def scalars(values: StepValues) -> bytes:
        settings, lr, scale, count = values
        options = settings.options
        tick = Tick(lr * options.lr_mult, count, count == 1, False, 1 / scale, dtype=variant.real)
        step = Step.prepare(variant, options, tick)
        key = [noise_key(options.seed, 0, count)] if variant.noisy else []
        return packing.pack(*key, *read_shared(step), *step.rule)

    arguments = ", ".join(f"complex128 {word}" for word in words)
    return _build(variant, "direct", "gpu/apply.cuh", arguments, body), place, scalars


@cache
def coalesce_kernel(grad: str) -> Kernel:
    """Sums repeated rows of this real type. Launched for each level of carries, then with level 0 for the sums."""
    return _kernel(
        "og_coalesce",
        inlined("gpu/coalesce.cuh"),
        "raw int64 order, raw I sorted, raw uint8 values, raw float64 carries, raw int64 indices, raw T sums, "
        "int64 width, int64 radix, int32 level",
        f"""const og::Repeats<I, {C_TYPES[grad]}> repeats = {{sorted.size(), width, radix, &order[0], &sorted[0],
            (const {C_TYPES[grad]}*)&values[0], (double*)&carries[0]}};
        if (level == 1) repeats.find_carry<1>(i);
        else if (level == 2) repeats.find_carry<2>(i);
        else repeats.find_sum(i, (og::int64*)&indices[0], (T*)&sums[0])""",
    )


@cache
def write_kernel() -> Kernel:
    """Writes its argument into a table, with a thread for each word. Only a RawKernel takes a struct."""
    return cupy.RawKernel(_ascii(f"constexpr int kWords = {WRITTEN_WORDS};\n{inlined('gpu/write.cuh')}"), "og_write")


@cache
def rates_kernel() -> Kernel:
    """Advances the learning rates of `schedules.table`, with a thread for each table."""
    arguments = "raw float64 tables, int64 length, raw int64 positions, raw float64 rates"
    body = "og::advance_rate(&tables[i * length], length, *(long long*)&positions[i], *(double*)&rates[i])"
    return _kernel("og_advance_rates", inlined("gpu/rates.cuh"), arguments, body)


@cache
def _check_source(variant: Variant) -> None:
    """Compile a user's rule now. CuPy would at the launch, when the step's earlier launches have written already."""
    try:
        _kernel("og_check_rule", assemble(variant, "step.cuh"), "int32 unused", "")(0, size=1)
    except cupy.cuda.compiler.CompileException as error:
        raise BuildError(f"the rule {variant.rule.name} cannot be built: {error}") from None


def check_fields(variant: Variant, options: Options) -> None:
    """Raise if a user's struct reads a field that it has not set. It synchronizes."""
    body = "*(bool*)&sound[0] = og_check(*(const V::Options*)&options[0])"
    kernel = _kernel("og_check_fields", assemble(variant, "step.cuh"), "raw float64 options, raw bool sound", body)
    sound = cupy.empty(1, bool)
    kernel(cupy.asarray(np.frombuffer(numbers_of(variant.rule, options))), sound, size=1)
    if not sound.item():
        raise unset_field_error(variant.rule)


def _resident_threads(variant: Variant) -> int:
    """Choose how many threads a multiprocessor must hold. 1024 leave each 64 registers, and 512 twice as many.

    Each of the features below needs more registers, and a kernel that lacks them spills.
    """
    sizes = [named(variant.operands[k].dtype or variant.real).itemsize for k in variant.walked]
    operands, long_runs = len(sizes) + variant.conditioned, max(sizes) == 2
    tiled, masked = variant.addressing == "strided", variant.operands.row("mask", "mask") >= 0
    needs = [operands >= 6, operands >= 9, operands >= 12, long_runs, variant.scaled, tiled or masked]
    needs.append(variant.conditioned and bool(variant.copies))
    needs.append(tiled and variant.conditioned and variant.real == "float64")
    level = sum(needs) + 2 * bool(variant.factored) + variant.modulus
    return (1024, 768, 640, 512, 384, 256)[min(level, 5)]


def _build(variant: Variant, role: str, driver: str, arguments: str, body: str) -> Kernel:
    if not variant.rule.source.built_in:
        _check_source(variant)
    blocks = max(_resident_threads(variant) // BLOCK, 1)
    name = f"og_{variant.rule.name.lower()}_{variant.real}_{role}"
    # ElementwiseKernel has no argument for launch bounds, so they ride in on the kernel's name.
    bounds = f"#define {name} __launch_bounds__({BLOCK}, {blocks}) {name}\n"
    return _kernel(name, assemble(variant, driver) + bounds, arguments, body, _APPROXIMATE if variant.scaled else ())


def _kernel(name: str, preamble: str, arguments: str, body: str, options: tuple[str, ...] = ()) -> Kernel:
    return cupy.ElementwiseKernel(
        arguments, "", body, name, preamble=_ascii(preamble), no_return=True, options=("--fmad=false", *options)
    )


def _ascii(source: str) -> str:
    """Escape what is not ASCII. CuPy writes source in the locale's encoding, which NVRTC up to 12.6.20 resets."""
    return re.sub(rb"[\x80-\xff]", lambda byte: b"\\%o" % ord(byte[0]), source.encode()).decode()
