"""Pins the public names and signatures. A line of the fixture may be added, and never changed or removed."""

import enum
import inspect
import re
import typing
from pathlib import Path

import pytest

import optim_gpu as og

from .mpi import skip_without_mpi

PINNED = Path(__file__).with_name("fixtures") / "interface.txt"


def _parameters(label, function):
    """One line for the positional arguments, and one for each keyword, so that a new keyword changes no line."""
    positional = []
    for each in inspect.signature(function).parameters.values():
        shown = re.sub("<function .*>", "<function>", str(each.replace(annotation=each.empty)))
        if each.kind == each.KEYWORD_ONLY:
            yield f"{label}(*, {shown})"
        elif each.kind != each.VAR_KEYWORD:
            positional += [shown] * (each.name not in ("self", "_cls"))
        elif "Unpack" in str(each.annotation):
            (keywords,) = typing.get_args(typing.get_type_hints(function)[each.name])
            yield from (f"{label}(*, {name})" for name in keywords.__annotations__)
        else:
            yield f"{label}(**)"
    yield f"{label}({', '.join(positional)})"


def _lines(label, thing):
    if not inspect.isclass(thing):
        yield from _parameters(label, thing)
        return
    yield f"{label}: {', '.join(base.__name__ for base in thing.__bases__)}"
    if issubclass(thing, enum.Enum):
        yield from (f"{label}.{each.name} = {each.value!r}" for each in thing)
    elif not issubclass(thing, Exception):
        yield from _parameters(label, thing.__new__ if issubclass(thing, tuple) else thing.__init__)
    for name, member in vars(thing).items() if thing not in (og.Rule, og.State, og.Sums, og.Transform) else ():
        if name == "step" and thing.__module__ == "optim_gpu.torch.rules":
            continue  # torch puts its hooks on each class that is used.
        if not name.startswith("_") and inspect.isfunction(member):
            yield from _parameters(f"{label}.{name}", member)
        elif not name.startswith("_") and isinstance(member, property):
            yield f"{label}.{name}{' =' if member.fset else ''}"


@pytest.mark.parametrize("name", ["optim_gpu", "optim_gpu.schedules", "optim_gpu.torch", "optim_gpu.distributed"])
def test_the_interface_is_the_pinned_one(name):
    if name.endswith("distributed"):
        skip_without_mpi()
    module = pytest.importorskip(name, exc_type=ImportError)
    public = {key: getattr(module, key) for key in module.__all__ if key != "schedules"}
    public = {key: x for key, x in public.items() if getattr(x, "__module__", "").startswith("optim_gpu")}
    found = {line for key, thing in public.items() for line in _lines(f"{name} {key}", thing)}
    assert found == {line for line in PINNED.read_text().splitlines() if line.startswith(f"{name} ")}
