"""The checkpoint of a `Combined`: each optimizer's own, and that of the one which has their shared options."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from ..engine.engine import Engine
from ..engine.turns import Turns
from ..errors import errors_naming, shown
from ..options.table import Key
from . import restore as single
from .snapshot import COMBINED, VERSION, check_version, field
from .snapshot import snapshot as snapshot_of


def snapshot(lead: Engine, engines: Sequence[Engine], copy: bool) -> dict[str, Any]:
    parts = {"joint": snapshot_of(lead, copy), "optimizers": [snapshot_of(engine, copy) for engine in engines]}
    return {"format_version": VERSION, "type": COMBINED, **parts}


def restore(
    lead: Engine, engines: Sequence[Engine], saved: Mapping[str, Any], source: str, options: bool, strict: bool
) -> list[list[Key] | None]:
    """All parts are checked before any is written. Return what `restore` gave for each optimizer."""
    with errors_naming(source):
        check_version(field(saved, "format_version", int))
        if saved.get("type") != COMBINED:
            raise ValueError(f"expected a checkpoint of {COMBINED}, found one of {shown(saved.get('type'))}")
        if len(listed := field(saved, "optimizers", list)) != len(engines):
            raise ValueError(f"expected {len(engines)} optimizers, as in this one; found {len(listed)}")
        parts = {source: (lead, field(saved, "joint", dict))}  # It is written last, so its loss scale stands.
    parts |= {f"{source}: optimizers[{n}]": pair for n, pair in enumerate(zip(engines, listed, strict=True))}
    turns, lacking = Turns(), dict[str, list[Key] | None].fromkeys(parts)

    def take(name: str) -> None:
        lacking[name] = single.restore(*parts[name], name, options, turns.go_on, strict)

    turns.run([partial(take, name) for name in parts])
    return list(lacking.values())[1:]
