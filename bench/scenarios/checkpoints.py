"""Saving and loading Adam's state, beside safetensors alone on the same arrays."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np

import optim_gpu as og

from ..harness.timing import Step

SAVE, LOAD, LOAD_FRESH = "save", "load", "load into a new optimizer"
PLAIN_SAVE, SYNCED_SAVE, PLAIN_LOAD = "safetensors save", "safetensors save, synced", "safetensors load"
YARDSTICKS = {SAVE: PLAIN_SAVE, LOAD: PLAIN_LOAD, LOAD_FRESH: PLAIN_LOAD}


def checked_contenders(xp: Any, params: list[Any], grads: list[Any], folder: Path) -> dict[str, Step]:
    from safetensors.numpy import load_file, save_file

    ours, plain = folder / "ours", folder / "plain"
    opt, other = og.Adam(params), og.Adam(params)
    opt.step(grads)
    arrays = {f"{key}.{name}": state[name] for key, state in opt.state.items() for name in state if name != "step"}

    def plain_save(synced: bool = False) -> None:
        save_file(arrays if xp is np else {name: array.get() for name, array in arrays.items()}, plain)
        if synced:
            with plain.open("rb+") as file:
                os.fsync(file.fileno())

    opt.save(ours)
    other.load(ours)
    if not all((other.state[key]["exp_avg_sq"] == state["exp_avg_sq"]).all() for key, state in opt.state.items()):
        raise AssertionError("the loaded state is not the saved one")
    return {
        SAVE: lambda: opt.save(ours),
        PLAIN_SAVE: plain_save,
        SYNCED_SAVE: lambda: plain_save(synced=True),
        LOAD: lambda: other.load(ours),
        LOAD_FRESH: lambda: og.Adam(params).load(ours),
        PLAIN_LOAD: lambda: [xp.asarray(array) for array in load_file(plain).values()],
    }
