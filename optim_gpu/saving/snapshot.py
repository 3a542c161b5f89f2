"""Takes a checkpoint of an optimizer. docs/checkpoints.md describes the format."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

from ..arrays.descriptors import Array
from ..backends.base import MOVED, STEPS, USED
from ..engine.by_key import has_arrays
from ..engine.engine import Engine
from ..engine.scheduling import is_scheduled
from ..engine.state import used_bit
from ..errors import AveragedError, shown
from .config import plain, plain_options

VERSION = 1
COMBINED = "Combined"  #: the type of a checkpoint that holds several
#: These stand for a schedule, and for an `lr_mult` or `bounds` with arrays. Like the weights, those are the caller's.
SCHEDULE, ARRAYS = MARKERS = "schedule", "arrays"
T = TypeVar("T")
#: NumPy takes microseconds to spell a dtype.
dtype_name: Callable[[Any], str] = lru_cache(maxsize=32, typed=True)(str)


class Unread(NamedTuple):
    """An array in a file. It takes no memory until its shape and dtype have been accepted."""

    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], Array]
    verify: Callable[[], None] | None = None  #: raises ValueError if its bytes are not those that were saved


def snapshot(engine: Engine, copy: bool) -> dict[str, Any]:
    """Without `copy`, the arrays may be the live ones, and the caller holds the state's lock while it reads them."""
    store, backend = engine.state, engine.backend
    with store.lock, backend.active():
        if engine.averaging:  # The weights that are saved beside it would be their average.
            raise AveragedError.of("save, state_dict or pickle")
        engine.refresh()
        params = engine.params
        backend.wait()
        engine.settle_copies()
        counts = [] if store.counts is None else backend.download(store.counts).tolist()
        saved = {"format_version": VERSION, "type": store.rule.type, "calls": store.calls, **_options(engine)}
        if views := store.global_views():
            saved["global_state"] = {name: plain(name, float(view)) for name, view in views.items()}
        saved |= {"params": {}, "state": {}}
        for at, (key, param) in enumerate(zip(params.keys, params.arrays.owners, strict=True)):
            count = counts[at] if at < len(counts) else (0, 0)
            live = {name: arrays[at] for name, arrays in store.arrays.items() if at in arrays}
            live = {name: array for name, array in live.items() if (name, at) not in store.reset}
            unused = [name for name in live if used_bit(name) & ~count[USED]]
            saved["params"][key] = {"shape": list(param.shape), "dtype": dtype_name(param.dtype), "unused": unused}
            if not count[USED] & MOVED and not store.rule.copies.isdisjoint(live):
                saved["params"][key]["unmoved"] = True
            saved["state"][key] = state = {"step": count[STEPS]}
            for name, array in live.items():
                values = backend.download(array)
                state[name] = values.copy() if copy and values is array else values
    return saved


def _options(engine: Engine) -> dict[str, Any]:
    params, store = engine.params, engine.state
    return {
        "skip_nonfinite": engine.skip_nonfinite,
        "grad_scale": carried({"grad_scale": engine.grad_scale})["grad_scale"],
        "streak": int(store.scaling.streak) if store.scaling else 0,
        "defaults": carried(params.defaults),
        "param_groups": [{"params": list(group.keys), **carried(group.remaking())} for group in params.groups],
    }


def carried(options: Mapping[str, Any]) -> dict[str, Any]:
    return plain_options({name: marker(name, value) or value for name, value in options.items()})


def marker(name: str, value: Any) -> str | None:
    """What stands for an option that a checkpoint does not carry."""
    return SCHEDULE if is_scheduled(value) else ARRAYS if has_arrays(name, value) else None


def check_version(version: object) -> None:
    if type(version) is not int or not 1 <= version <= VERSION:
        newer = type(version) is int and version > VERSION
        raise ValueError(
            f"expected format version {VERSION}, found {shown(version)}" + newer * ", from a newer optim_gpu"
        )


def field(record: object, name: str, kind: type[T]) -> T:
    value = record.get(name) if isinstance(record, Mapping) else None
    if not isinstance(value, kind):
        raise ValueError(f"expected a checkpoint of optim_gpu, found {type(value).__name__} under {name!r}")
    return value
