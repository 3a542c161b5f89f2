"""Assembles a variant's C++ source: the files in kernels/, and the types that they are given."""

from __future__ import annotations

import json
import os
import re
from functools import cache
from pathlib import Path

from ..arrays.dtypes import REALS
from ..plan.planner import Variant
from ..rule import GRAD, PARAM, STATE, UPDATE
from ..source import KERNELS

C_TYPES = {"float32": "float", "float64": "double", "float16": "og::Float16", "bfloat16": "og::BFloat16"}
C_TYPES |= {"int8": "signed char", "int16": "short"}

# <math.h> takes the host longer than all the rest, so built-in rules do without. The pragmas catch a missing return.
_BEFORE_USERS_RULE = """#ifdef __CUDACC__
#pragma nv_diag_error implicit_return_from_non_void_function
#else
#include <math.h>
#pragma GCC diagnostic error "-Wreturn-type"
#endif
"""
_AFTER_USERS_RULE = (
    "INLINE void og_check(og::Step<V>& step, const V::Options& options) { check_contract(step, options); }\n"
)


def assemble(variant: Variant, driver: str) -> str:
    """A driver from kernels/, the variant's rule, and the struct `V` that joins them."""
    text, file, line, built_in = variant.rule.source
    rule = f"namespace og::rules {{\n#line {line} {json.dumps(file, ensure_ascii=False)}\n{text}\n}}\n"
    declared = f'#line 1 "the declaration of {variant.rule.name}"\n{_declare(variant)}'
    if built_in:
        return inlined(driver) + rule + declared
    return _BEFORE_USERS_RULE + inlined(driver, "contract.cuh") + rule + declared + _AFTER_USERS_RULE


def _declare(variant: Variant) -> str:
    rule, stored = variant.rule, variant.stored
    optional = [kind for state, kind in zip(rule.states, stored[STATE : rule.average], strict=True) if state.needed_by]
    switches = "".join(", true" if kind else ", false" for kind in optional)
    values = {name: each.encode(each.default) for name, each in rule.all_options.items()}
    arrays = {name for name, each in rule.all_options.items() if isinstance(each.default, tuple) or values[name][1:]}
    options = ", ".join(f"{name}[{len(each)}]" if name in arrays else name for name, each in values.items() if each)
    present = sum(1 << k for k, kind in enumerate(variant.walked) if kind)
    singles, doubles = (sum(1 << k for k in rule.scalars if stored[k] == kind) for kind in ("float32", "float64"))
    coded = variant.state == "int8"
    return f"""struct V {{
  using T = {C_TYPES[variant.real]};
  using Grad = {C_TYPES[stored[GRAD] or variant.real]};
  using Param = {C_TYPES[stored[PARAM] or variant.real]};
  using State = {"og::Code" if coded else C_TYPES[variant.state]};
  using Remainder = {C_TYPES[variant.remainder or "int16"]};
  using Update = {C_TYPES[stored[UPDATE] or variant.real]};
  using Rule = og::rules::{rule.struct}<T{switches}>;
  struct Options {{ double {options}; }};
  static constexpr int kOperands = {len(stored) + variant.noisy}, kIndex = {len(stored) if variant.noisy else -1};
  static constexpr int kScalars = {rule.scalars.start}, kAverage = {rule.average};
  static constexpr int kParamType = {REALS.index(stored[PARAM] or variant.real)};
  static constexpr unsigned kSingles = {singles:#b}, kDoubles = {doubles:#b};
  static constexpr bool kReadsWeights = {rule.reads_weights:d}, kOwnsDecay = {rule.owns_weight_decay:d};
  static constexpr bool kTrial = {variant.trial:d}, kStochastic = {variant.stochastic:d}, kCoded = {coded:d};
  static constexpr bool kZeroGrad = {variant.zero_grad:d}, kConditioned = {variant.conditioned:d};
  static constexpr og::Addressing kAddressing = og::k{variant.addressing.title()};
  static INLINE constexpr bool has(int operand) {{ return {present:#b} >> operand & 1; }}
}};
"""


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
