"""Assembles a variant's C++ source: the files in kernels/, and the types that they are given."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path

from ..arrays.dtypes import REALS, named
from ..plan import Variant
from ..plan.operands import GRAD, PARAM, SPREAD
from ..rule import KERNELS
from .base import used_bits

C_TYPES = {"float32": "float", "float64": "double", "float16": "og::Float16", "bfloat16": "og::BFloat16"}
C_TYPES |= {"int8": "signed char", "uint8": "unsigned char", "int16": "short", "uint16": "unsigned short"}
C_TYPES |= {"bool": "bool"}

# <math.h> takes the host longer than all the rest, so built-in rules do without. The pragmas catch a missing return.
_BEFORE_USERS_RULE = """#ifdef __CUDACC__
#pragma nv_diag_error implicit_return_from_non_void_function
#else
#include <math.h>
#pragma GCC diagnostic error "-Wreturn-type"
#endif
"""
_AFTER_USERS_RULE = "INLINE bool og_check(const V::Options& options) { return og::sets_its_fields<V>(options); }\n"


def has_contract(variant: Variant) -> bool:
    """Whether the source checks a user's struct. A variant without a gradient leaves that to the one with it."""
    return not variant.rule.source.built_in and variant.has(GRAD)


def assemble(variant: Variant, driver: str) -> str:
    """Join a driver from kernels/, the variant's rule, and the struct `V` that describes the variant."""
    text, file, line, built_in = variant.rule.source
    rule = f"namespace og::rules {{\n#line {line} {json.dumps(file, ensure_ascii=False)}\n{text}\n}}\n"
    declared = f'#line 1 "the declaration of {variant.rule.name}"\n{_declare(variant)}'
    formats = sorted({f"formats/{each.format.struct.lower()}.cuh" for each in variant.operands})
    if built_in:
        return inlined(driver, *formats) + rule + declared
    checked = _AFTER_USERS_RULE if has_contract(variant) else ""
    return _BEFORE_USERS_RULE + inlined(driver, *formats, "contract.cuh") + rule + declared + checked


def _declare(variant: Variant) -> str:
    """Write the struct `V`, which kernels/operands.cuh describes."""
    rule, table = variant.rule, variant.operands
    switches = "".join(", true" if on else ", false" for on in variant.flags)
    values = {name: each.encode(each.default) for name, each in rule.all_options.items()}
    arrays = {name for name, x in rule.all_options.items() if isinstance(x.default, tuple) or values[name][1:]}
    options = ", ".join(f"{name}[{len(each)}]" if name in arrays else name for name, each in values.items() if each)
    sizes = {k: named(each.dtype).itemsize for k, each in enumerate(table) if each.dtype}
    companions = {k: each.companion for k, each in enumerate(table) if each.format.companion and each.companion}
    types = {k: C_TYPES[each.dtype or variant.real] for k, each in enumerate(table)}
    stored = [f"{types[k]}, {types[companions[k]]}" if k in companions else types[k] for k in types]
    formats = ", ".join(f"og::{each.format.struct}<{kinds}>" for each, kinds in zip(table, stored, strict=True))
    dtypes = {table[k].dtype for k in variant.walked}
    rate, low, high, l1 = (
        k if k >= 0 and variant.has(k) else -1 for k in (table.row("option", name) for name in SPREAD)
    )
    mask = table.row("mask", "mask")
    addressed = {*variant.present} - {*table.scalars, mask}
    halved = [k for k, each in enumerate(table) if each.halved]
    return f"""struct V {{
  using T = {C_TYPES[variant.real]};
  using Grad = {types[GRAD]};
  using Weight = {types[PARAM]};
  using Rule = og::rules::{rule.struct}<T{switches}>;
  struct Options {{ double {options}; }};
  template <int k> using Format = og::Nth<k, {formats}>;
  static INLINE constexpr int size(int k) {{ return {_cases(sizes)}0; }}
  static INLINE constexpr int companion(int k) {{ return {_cases(companions)}k; }}
  static INLINE constexpr bool has(int k) {{ return {_bits(variant.walked)} >> k & 1; }}
  static INLINE constexpr bool is_addressed(int k) {{ return {_bits(addressed)} >> k & 1; }}
  static INLINE constexpr bool is_halved(int k) {{ return {_bits(halved)} >> k & 1; }}
  static constexpr unsigned kRead = {_bits(k for k in variant.walked if table[k].read)};
  static constexpr unsigned kWritten = {_bits(k for k in variant.present if table[k].written)};
  static constexpr unsigned kCopies = {_bits(variant.copies)};
  static constexpr int kUsed = {used_bits(variant)};
  static constexpr int kOperands = {len(table) + variant.noisy}, kIndex = {len(table) if variant.noisy else -1};
  static constexpr int kScalars = {[*table.scalars, table.average][0]}, kAverage = {table.average};
  static constexpr int kRate = {rate}, kLow = {low}, kHigh = {high}, kL1 = {l1}, kMask = {mask};
  static constexpr int kParamType = {REALS.index(table[PARAM].dtype or variant.real)};
  static constexpr bool kReadsWeights = {rule.reads_weights:d}, kOwnsDecay = {rule.owns_weight_decay:d};
  static constexpr bool kScaled = {variant.scaled:d}, kModulus = {variant.modulus:d}, kCautious = {variant.cautious:d};
  static constexpr bool kTakesComplex = kModulus && {rule.takes_complex:d};
  static constexpr bool kHasFloat16 = {"float16" in dtypes:d}, kAllBFloat16 = {dtypes == {"bfloat16"}:d};
  static constexpr bool kZeroGrad = {variant.zero_grad:d}, kConditioned = {variant.conditioned:d};
  static constexpr og::Addressing kAddressing = og::k{variant.addressing.title()};
{_declare_passes(variant)}}};
"""


def _declare_passes(variant: Variant) -> str:
    """Write the part of `V` about what the rule needs beyond one pass over the elements."""
    rule, table, sums, weighted = variant.rule, variant.operands, variant.sums, variant.has(PARAM) and variant.has(GRAD)
    states = dict(zip(table.rows("state"), rule.states, strict=True))
    rows, columns = ([k for k in variant.factored if table[k].extent == per] for per in ("row", "column"))
    summed = [k for k in (PARAM, *table.states) if sums and table[k].name in sums.reads]
    mean_of = next((k for k, state in states.items() if state.with_mean), 0)
    arguments = [k for k in table.states if not (states[k].only_summed or (rule.transform and k in table.factored))]
    earlier = rule.sums if variant.stage == "AfterTransform" else None
    return f"""  static constexpr unsigned kArguments = {_bits(arguments)};
  static constexpr unsigned kSummed = {_bits(summed)}, kRowStates = {_bits(rows)}, kColumnStates = {_bits(columns)};
  static constexpr int kMeanOf = {mean_of}, kTerms = {sums.number if sums else 0}, kGlobals = {len(rule.global_states)};
  static constexpr bool kRowMean = kMeanOf > 0, kHasMatrices = {rule.takes_matrices and weighted:d};
  static constexpr bool kTrial = {rule.trial and weighted:d}, kNorms = {bool(sums and sums.norms):d};
  static constexpr bool kOverAll = {bool(sums and sums.over == "all"):d};
  static constexpr int kEarlierTerms = {earlier.number if earlier else 0}, kTallied = {rule.tallied};
  static constexpr bool kEarlierOverAll = {bool(earlier and earlier.over == "all"):d};
  static constexpr bool kSetsWeights = {rule.sets_weights:d}, kFollows = {rule.follows_weights:d};
  static constexpr bool kStopsAtBounds = {rule.stops_at_bounds:d};
  static constexpr og::Part kStage = og::k{variant.stage};
"""


def _cases(column: Mapping[int, int]) -> str:
    """Write a lookup as a chain of conditionals. A GPU would keep an array in local memory."""
    return "".join(f"k == {k} ? {value} : " for k, value in column.items())


def _bits(rows: Iterable[int]) -> str:
    return f"{sum(1 << k for k in rows):#b}u"


@cache
def inlined(*names: str) -> str:
    """Expand includes, because CuPy's cache would not notice an edit to an included file."""
    seen: set[Path] = set()

    def expand(path: Path) -> str:
        if path in seen:
            return ""
        seen.add(path)
        name = f"kernels/{path.relative_to(KERNELS).as_posix()}"
        lines = [f'#line 1 "{name}"']
        for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1):
            if included := re.fullmatch(r'#include "(.+)"', line):
                line = f'{expand(Path(os.path.normpath(path.parent / included[1])))}#line {number + 1} "{name}"'
            lines.append("" if line == "#pragma once" else line)
        return "\n".join(lines) + "\n"

    return "".join(expand(KERNELS / name) for name in names)
