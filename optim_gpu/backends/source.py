"""Assembles a variant's C++ source: the files in kernels/, and the types that they are given."""

from __future__ import annotations

import os
import re
from functools import cache
from pathlib import Path

from ..plan import Variant
from ..rule import GRAD, STATE, UPDATE

_PACKAGE = Path(__file__).resolve().parents[1]
#: Inside the package once it is installed, and beside it in a checkout.
KERNELS = _PACKAGE / "kernels" if (_PACKAGE / "kernels").is_dir() else _PACKAGE.parent / "kernels"

C_TYPES = {"float32": "float", "float64": "double"}


def assemble(variant: Variant, driver: str) -> str:
    """A driver from kernels/, the variant's rule, and the struct `V` that joins them."""
    return f'{inlined(driver, f"rules/{variant.rule.struct.lower()}.cuh")}#line 1 "variant"\n{_declare(variant)}'


def _declare(variant: Variant) -> str:
    rule, stored = variant.rule, variant.stored
    optional = [kind for state, kind in zip(rule.states, stored[STATE:-1], strict=True) if state.needed_by]
    switches = "".join(", true" if kind else ", false" for kind in optional)
    lengths = {name: len(option.encode(option.default)) for name, option in rule.all_options.items()}
    options = ", ".join(f"{name}[{length}]" if length > 1 else name for name, length in lengths.items() if length)
    present = sum(1 << k for k, kind in enumerate(stored) if kind)
    return f"""struct V {{
  using T = {C_TYPES[variant.real]};
  using Grad = {C_TYPES[stored[GRAD] or variant.real]};
  using Update = {C_TYPES[stored[UPDATE] or variant.real]};
  using Rule = og::{rule.struct}<T{switches}>;
  struct Options {{ double {options}; }};
  static constexpr int kOperands = {len(stored)};
  static constexpr bool kZeroGrad = {str(variant.zero_grad).lower()};
  static constexpr bool kConditioned = {str(variant.conditioned).lower()};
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
