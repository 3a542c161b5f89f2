"""`lr_mult` and `bounds`, which may differ from parameter to parameter, and from element to element.

`lr_mult`, and each side of `bounds`, is a *part*: a number, an array, or a dict of those by key.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ..arrays.descriptors import Array, Layout, describe_one, is_array, real_type
from ..errors import shown
from ..options.checks import bound, check_pair_of_bounds, inward, key_hint, non_negative
from ..options.table import Key
from ..plan.checks import check_bounds, check_spread, check_spread_values

#: By option: its parts, under the names of their operands.
PARTS = {"lr_mult": ("lr_mult",), "bounds": ("low", "high")}
LABELS = {"lr_mult": "lr_mult", "low": "bounds[0]", "high": "bounds[1]"}
_OPEN = (-math.inf, math.inf)


def parts_of(name: str, value: Any) -> Sequence[Any]:
    """None for any other option, or for bounds that their own check has to refuse or to read as two numbers."""
    if name != "bounds":
        return [value] * (name in PARTS)
    return value if isinstance(value, Sequence) and not isinstance(value, str) and len(value) == 2 else []


def mapped(name: str, value: Any, change: Callable[[Any], Any]) -> Any:
    parts = list(map(change, parts_of(name, value)))
    return value if not parts else tuple(parts) if name == "bounds" else parts[0]


def is_spread(name: str, part: Any) -> bool:
    """Whether it is an array that is read at each step. A 0-d bound is taken as its number."""
    return is_array(part) and (name == "lr_mult" or getattr(part, "ndim", 1) > 0)


def goes_by_key(name: str, value: Any) -> bool:
    return any(isinstance(part, Mapping) or is_spread(name, part) for part in parts_of(name, value))


def has_arrays(name: str, value: Any) -> bool:
    items = (x for part in parts_of(name, value) for x in (part.values() if isinstance(part, Mapping) else [part]))
    return any(is_spread(name, item) for item in items)


def for_all(name: str, value: Any) -> Any:
    """What is left for the table of a group's numbers."""
    usual = 1.0 if name == "lr_mult" else None
    return mapped(name, value, lambda part: usual if isinstance(part, Mapping) or is_spread(name, part) else part)


def narrowed(name: str, value: Any, keys: Iterable[Key]) -> Any:
    """The value for a group that has only these keys."""
    if not goes_by_key(name, value):
        return value
    return mapped(name, value, lambda x: {key: x[key] for key in keys if key in x} if isinstance(x, Mapping) else x)


def with_known_keys(name: str, value: Any, keys: Collection[Key], whose: str) -> Any:
    """A copy whose dicts have only these keys, in their plain form: np.int64(1) becomes 1. Their numbers are floats."""

    def checked(part: Any) -> Any:
        if not isinstance(part, Mapping):
            return part
        known = {key: key for key in keys} if part else {}
        for key in part:
            if key not in known:
                raise ValueError(f"{name}: expected a parameter of {whose}, found {shown(key)}{key_hint(key, known)}")
        return {known[key]: _checked_item(name, key, item) for key, item in part.items()}

    return mapped(name, value, checked) if goes_by_key(name, value) else value


def _checked_item(name: str, key: Key, item: Any) -> Any:
    if is_spread(name, item):
        return item
    if name == "lr_mult":
        return non_negative(f"lr_mult[{shown(key)}]", item)
    return None if item is None else bound(f"bounds for {shown(key)}", item.item() if is_array(item) else item)


class ByKey(NamedTuple):
    """The `lr_mult` and `bounds` of each of a group's parameters."""

    factors: dict[Key, float]
    limits: dict[Key, tuple[float, float]]  #: rounded inward to the parameter's dtype
    #: By operand and key: an array as it was given, and as the engine's own kind of array.
    arrays: dict[tuple[str, Key], tuple[Any, Array]]

    def numbers(self, keys: Sequence[Key]) -> list[float]:
        """Rows of ByKey in kernels/tables.cuh."""
        if not (self.factors or self.limits):
            return [1.0, *_OPEN] * len(keys)
        return [x for key in keys for x in (self.factors.get(key, 1.0), *self.limits.get(key, _OPEN))]

    def identities(self) -> dict[tuple[str, Key], int]:
        return {place: id(given) for place, (given, _) in self.arrays.items()}


def resolved(
    options: Mapping[str, Any], params: Mapping[Key, Layout], modulus: bool, accepted: ByKey | None, read: bool = True
) -> ByKey:
    """Check options whose keys are known against each parameter. What was `accepted` before is not read again."""
    found, seen = ByKey({}, {}, {}), set()
    known, limits = (accepted.identities(), accepted.limits) if accepted else ({}, {})
    for name, value in options.items():
        for key, layout in params.items():
            items = [part.get(key) if isinstance(part, Mapping) else part for part in parts_of(name, value)]
            own, label = dict(zip(PARTS[name], items, strict=True)), f"parameter {shown(key)}"
            spread = [row for row, item in own.items() if is_spread(name, item)]
            if name == "lr_mult" and not spread and items[0] is not None:
                found.factors[key] = items[0]
            if name == "bounds" and any(item is not None for item in items):
                pair = check_pair_of_bounds(f"bounds of {label}", for_all(name, items))
                check_bounds(pair, [layout], [label].__getitem__, modulus=modulus)
                found.limits[key] = inward(pair, real_type(layout[2]).name)
            is_new = any(known.get((row, key)) != id(own[row]) for row in spread)
            for row in spread:
                found.arrays[row, key] = given, own[row] = own[row], describe_one(own[row], LABELS[row])[0]
                if known.get((row, key)) != id(given):
                    check_spread(own[row], layout, f"{LABELS[row]} of {label}")
            is_new = is_new or (name == "bounds" and limits.get(key) != found.limits.get(key))
            if read and spread and is_new and (ids := (*map(id, items), layout[2].kind)) not in seen:
                check_spread_values(f"{name} of {label}", [*own.values()], modulus and layout[2].kind == "c")
                seen.add(ids)
    return found
