"""Writes the stubs from which type checkers, editors and the site read the signatures that the rules give at run time.

They are named typed.pyi, and the packages import them under `TYPE_CHECKING`. A stub with a module's own name would
hide that module's source from mypy.
"""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Iterable, Iterator
from importlib import import_module
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import optim_gpu
from optim_gpu.engine.arguments import Arrays
from optim_gpu.frontend.keys import Grads, Params
from optim_gpu.options import Schedule

ROOT = Path(__file__).resolve().parents[1]
#: Types that a stub imports by these names.
ALIASES: dict[str, Any] = {"Params": Params, "Grads": Grads, "Arrays": Arrays}
HEADER = "# Written by `make stubs` from the rules. Do not edit it.\n# ruff: noqa\n"


def spelled(kind: Any) -> str:
    """A type as source text."""
    if isinstance(kind, str):
        return kind
    origin, parts = get_origin(kind), [*get_args(kind)]
    if origin in (Union, UnionType):
        names = []
        for name, alias in ALIASES.items():
            if {*get_args(alias)} <= {*parts}:
                names, parts = [name], [part for part in parts if part not in get_args(alias)]
        parts.sort(key=lambda part: part is NoneType)
        return " | ".join([*names, *map(spelled, parts)])
    if kind == Schedule:
        return "Schedule"
    if origin:
        return f"{origin.__name__}[{', '.join(map(repr if origin is Literal else spelled, parts))}]"
    if kind in (None, NoneType, ...):
        return "..." if kind is ... else "None"
    if kind.__module__.startswith("torch.nn."):
        return f"torch.nn.{kind.__name__}"
    return f"torch.{kind.__name__}" if kind.__module__ == "torch" else str(kind.__name__)


def docstring(thing: Any, indent: str) -> Iterator[str]:
    if thing.__doc__:
        text = inspect.cleandoc(thing.__doc__).replace("\\", "\\\\")
        yield textwrap.indent(f'"""{text}\n"""' if "\n" in text else f'"""{text}"""', indent)


def definition(function: Any, indent: str = "") -> Iterator[str]:
    signature, arguments = inspect.signature(function), list[str]()
    for each in signature.parameters.values():
        if each.kind is each.KEYWORD_ONLY and not any(argument.startswith("*") for argument in arguments):
            arguments.append("*")
        text = str(each.replace(annotation=each.empty, default=each.empty))
        if each.annotation is not each.empty:
            text += f": {spelled(each.annotation)}"
        if each.default is not each.empty:
            text += " = ..." if repr(each.default).startswith("<") else f" = {each.default!r}"
        arguments.append(text)
    # Lines break only between arguments.
    unbroken = " ".join(f"{argument},".replace(" ", "\0") for argument in arguments)
    lines = textwrap.fill(unbroken, 116 - len(indent), break_long_words=False, break_on_hyphens=False)
    yield f"{indent}def {function.__name__}("
    yield textwrap.indent(lines.replace("\0", " "), f"{indent}    ")
    yield f"{indent}) -> {spelled(signature.return_annotation)}:{'' if function.__doc__ else ' ...'}"
    yield from docstring(function, f"{indent}    ")


def class_definition(cls: type) -> Iterator[str]:
    yield f"class {cls.__name__}({', '.join(base.__name__ for base in cls.__bases__)}):"
    yield from docstring(cls, "    ")
    # torch puts a wrapper of the inherited `step` into each class that is used.
    own = {name: x for name, x in vars(cls).items() if inspect.isfunction(x) and x.__module__ == cls.__module__}
    added = [name for name in own if not inspect.isfunction(getattr(cls.__base__, name, None))]
    for name in ["__init__", *(name for name in added if not name.startswith("_"))]:
        yield ""
        yield from definition(getattr(cls, name), "    ")


def stub(imports: Iterable[str], names: Iterable[str], things: Iterable[Any]) -> str:
    listed = textwrap.fill(f"__all__: list[str] = {sorted(names)}", 120, subsequent_indent="    ")
    common = [
        "from collections.abc import Iterable, Mapping, Sequence",
        "from math import inf",
        "from typing import Any, Literal",
        "",
        "from numpy import dtype",
    ]
    parts = ["\n".join([HEADER, *common, *imports]), listed]
    parts += ["\n".join(class_definition(each) if inspect.isclass(each) else definition(each)) for each in things]
    return "\n\n".join(parts) + "\n"


def for_arrays() -> str:
    public = {name: getattr(optim_gpu, name) for name in sorted(optim_gpu._HOMES)}
    derived = {name: x for name, x in public.items() if x.__module__.startswith("optim_gpu.rules.")}
    derived["MuonAdamW"] = optim_gpu.MuonAdamW
    imports = [
        "",
        "from . import schedules as schedules",
        "from .engine.arguments import Arrays",
        "from .frontend.keys import Grads, Params",
        "from .options import Schedule",
        *(f"from .{optim_gpu._HOMES[name]} import {name} as {name}" for name in public if name not in derived),
    ]
    return stub(imports, optim_gpu.__all__, derived.values())


def for_torch() -> str:
    rules = import_module("optim_gpu.torch.rules")
    imports = ["import torch", "", "from .combined import Combined", "from .optimizer import FusedOptimizer"]
    classes = [getattr(rules, name) for name in rules.__all__]
    classes.append(import_module("optim_gpu.torch").MuonAdamW)
    return stub(imports, [each.__name__ for each in classes], classes)


STUBS = {"optim_gpu/typed.pyi": for_arrays, "optim_gpu/torch/typed.pyi": for_torch}

if __name__ == "__main__":
    for path, make in STUBS.items():
        (ROOT / path).write_text(make(), encoding="utf-8")
