"""Between a rank's checkpoint of its pieces and that of a plain optimizer, which knows no ranks."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..arrays.descriptors import Array
from ..arrays.dtypes import PER_SCALE
from ..options import Key
from ..plan.operands import operands_of
from ..rule import Rule
from ..saving import Unread, field
from .ranks import Ranks


class Divided(NamedTuple):
    """A parameter's whole shape, and the ends of each rank's piece."""

    shape: tuple[int, ...]
    runs: Sequence[tuple[int, int]]

    def of_state(self, rule: Rule, name: str) -> Divided | None:
        """None for a scalar, which every rank has."""
        extent = getattr(operands_of(rule).kept.get(name), "extent", "element")
        if extent == "scale":
            runs = [(start // PER_SCALE, -(-stop // PER_SCALE)) for start, stop in self.runs]
            return Divided((-(-math.prod(self.shape) // PER_SCALE),), runs)
        return self if extent == "element" else None


def joined(ranks: Ranks, own: Array, divided: Divided, root: int | None) -> Array | None:
    whole = np.empty(math.prod(divided.shape), own.dtype) if root in (None, ranks.own) else None
    ranks.agree()
    ranks.collect(own, divided.runs, whole, root)
    return None if whole is None else whole.reshape(divided.shape)


def join(saved: dict[str, Any], rule: Rule, params: Mapping[Key, Divided], ranks: Ranks, root: int | None) -> None:
    """Replace a checkpoint's pieces by whole arrays, at `root` or else on every rank."""
    ranks.agree([(f"state of parameter {key!r}", ([*state], state["step"])) for key, state in saved["state"].items()])
    for key, param in params.items():
        saved["params"][key]["shape"], state = list(param.shape), saved["state"][key]
        for name in [name for name in state if name != "step"]:
            divided = param.of_state(rule, name)
            state[name] = joined(ranks, state[name], divided, root) if divided else state[name].copy()


def own_pieces(saved: Mapping[str, Any], rule: Rule, params: Mapping[Key, Divided], rank: int) -> dict[str, Any]:
    """This rank's part of a whole checkpoint. Only the whole shapes are checked here, and the rest by `Restoring`."""
    described, state = dict(field(saved, "params", dict)), dict(field(saved, "state", dict))
    for key in [key for key in params if key in described and isinstance(state.get(key), Mapping)]:
        param, label = params[key], f"parameter {key!r}"
        _check_shape(label, tuple(field(described[key], "shape", list)), param)
        described[key] = described[key] | {"shape": [param.runs[rank][1] - param.runs[rank][0]]}
        state[key] = dict(state[key])
        for name, array in state[key].items():
            if type(array) in (np.ndarray, np.memmap, Unread) and (divided := param.of_state(rule, name)):
                _check_shape(f"{name} of {label}", array.shape, divided)
                state[key][name] = _cut(array, *divided.runs[rank])
    return {**saved, "params": described, "state": state}


def _check_shape(label: str, shape: tuple[int, ...], expected: Divided) -> None:
    if shape != expected.shape:
        raise ValueError(f"{label}: expected shape {expected.shape}, found {shape}")


def _cut(array: Array | Unread, start: int, stop: int) -> Unread:
    """A rank reads only the arrays of which it has a piece, one at a time."""

    def read() -> Array:
        if start == stop:
            return np.empty(0, array.dtype)
        return (array.read() if isinstance(array, Unread) else array).reshape(-1)[start:stop]

    verify = array.verify if isinstance(array, Unread) and start < stop else None
    return Unread((stop - start,), str(array.dtype), read, verify)
