"""Writes down a run of L-BFGS as a checkpoint, and restores one. Everything is checked before anything is changed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..errors import shown
from ..saving import VERSION, Unread, check_type, field, plain, values_of
from ..signals import Uninterrupted
from .passes import Passes


def _described(passes: Passes) -> dict[str, Any]:
    """Return the part that follows from the constructor's arguments. Like weights, arrays of bounds are left out."""
    layouts = zip(passes.space.keys, passes.space.layouts, strict=True)
    params = {key: {"shape": [*layout.shape], "dtype": layout.dtype.name} for key, layout in layouts}
    options = {"history_size": passes.history, "tol": passes.tol, "bounds": plain("bounds", passes.limits.tolist())}
    return {"format_version": VERSION, "type": "LBFGS", **options, "params": params}


def snapshot(passes: Passes) -> dict[str, Any]:
    space = passes.space
    record, vectors = space.memory.download(passes.record), space.memory.download(passes.vectors)
    steps = int(record.view(passes.layout)[0].steps)
    state = {key: {"step": steps, "vectors": vectors[:, part].flatten()} for key, part in space.parts.items()}
    return _described(passes) | {"search": plain("search", record.tolist()), "state": state}


def restore(passes: Passes, saved: Mapping[str, Any], with_options: bool) -> None:
    check_type(saved, "LBFGS")
    space, own, found = passes.space, _described(passes), {**saved, "params": {}}
    for key, param in field(saved, "params", dict).items():
        found["params"][key] = {name: field(param, name, object) for name in ("shape", "dtype")}
    for name in ("params", "history_size", "bounds", *["tol"] * with_options):
        if found.get(name) != own[name]:
            raise ValueError(f"{name}: expected this LBFGS's {shown(own[name])}, found {shown(found.get(name))}")
    record = np.array([float(number) for number in field(saved, "search", list)])
    if record.shape != passes.record.shape or record.view(passes.layout)[0].slot not in range(passes.history):
        raise ValueError("search: expected the numbers that LBFGS saved, found others")
    run = record.view(passes.layout)[0]
    if run.converged and run.residual > passes.tol * run.first_residual:  # It goes on to a smaller `tol`.
        run.converged, run.done, run.paused = False, False, True
    vectors = np.zeros(passes.vectors.shape, space.real)
    for key, part in space.parts.items():
        array, place = field(field(saved, "state", dict), key, dict).get("vectors"), vectors[:, part]
        if not isinstance(array, np.ndarray | Unread) or (array.shape, array.dtype) != ((place.size,), space.real):
            raise ValueError(f"vectors of parameter {key!r}: expected {place.size} numbers of {space.real}")
        if isinstance(array, Unread) and array.verify:
            array.verify()
        place[...] = values_of(array).reshape(place.shape)
    with Uninterrupted():
        space.memory.upload(passes.vectors, vectors)
        space.memory.upload(passes.record, record)
