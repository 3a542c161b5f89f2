"""The options that may differ from parameter to parameter, and from element to element: `lr_mult`, `bounds`, `l1`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from operator import is_
from typing import Any, ClassVar, NamedTuple, Self

from ..arrays.descriptors import Array, describe_one, is_array
from ..arrays.dtypes import real_type
from ..arrays.layouts import Layout
from ..errors import shown
from ..options import Key
from ..options.checks import bound, check_pair_of_bounds, inward, non_negative
from ..options.names import key_hint
from ..plan.checks import check_bounds, check_rates_by_element, check_spread, check_spread_values
from ..rule import Rule

#: How errors name the operand of each part.
LABELS = {"lr_mult": "lr_mult", "low": "bounds[0]", "high": "bounds[1]", "l1": "l1"}
_UNBOUNDED = (-math.inf, math.inf)


class PerParameter:
    """The value of such an option. Each of its *parts* is a number, an array, or a dict of those by key."""

    name: ClassVar[str]
    operands: ClassVar[tuple[str, ...]]  #: one for each part
    neutral: ClassVar[float | None]  #: the part that has no effect

    def __init__(self, parts: Iterable[Any]) -> None:
        self.parts = tuple(parts)

    @staticmethod
    def among(options: Mapping[str, Any], rule: Rule | None = None) -> list[PerParameter]:
        """Find them in some options. Bounds that are no pair are left to their own check.

        Options that have not passed a `rule`'s checks need that rule, for which `l1` may be something else.
        """
        found: list[PerParameter] = [_Factor([options["lr_mult"]])] if "lr_mult" in options else []
        bounds = options.get("bounds")
        if isinstance(bounds, Sequence) and not isinstance(bounds, str) and len(bounds) == 2:
            found.append(_Bounds(bounds))
        if "l1" in options and (rule is None or rule.proximal):
            found.append(_Penalty([options["l1"]]))
        return found

    @property
    def value(self) -> Any:
        """The option as a caller writes it."""
        return self.parts if len(self.parts) > 1 else self.parts[0]

    @property
    def dicts(self) -> list[Mapping[Any, Any]]:
        return [part for part in self.parts if isinstance(part, Mapping)]

    @property
    def items(self) -> list[Any]:
        """Every number and array, in a dict or not."""
        return [item for part in self.parts for item in (part.values() if isinstance(part, Mapping) else [part])]

    @property
    def has_arrays(self) -> bool:
        return any(map(self.is_elementwise, self.items))

    @property
    def common(self) -> Any:
        """The value without its dicts and arrays, which is what a group's row of numbers holds."""
        return type(self)(self.neutral if self._varies(part) else part for part in self.parts).value

    def is_elementwise(self, item: Any) -> bool:
        """Whether an item is an array that is read at each step."""
        return is_array(item)

    def _varies(self, part: Any) -> bool:
        return isinstance(part, Mapping) or self.is_elementwise(part)

    def with_dicts(self, change: Callable[[Mapping[Any, Any]], Any]) -> Self:
        return type(self)(change(part) if isinstance(part, Mapping) else part for part in self.parts)

    def with_items(self, change: Callable[[Any], Any]) -> Self:
        return type(self)(
            {key: change(item) for key, item in part.items()} if isinstance(part, Mapping) else change(part)
            for part in self.parts
        )

    def only(self, keys: Iterable[Key]) -> Self:
        return self.with_dicts(lambda by_key: {key: by_key[key] for key in keys if key in by_key})

    def checked(self, keys: Collection[Key], whose: str) -> Self:
        """Check the dicts' keys and numbers. Return a copy with their plain forms, in which np.int64(1) is 1."""

        def check(by_key: Mapping[Any, Any]) -> dict[Key, Any]:
            known, plain = {key: key for key in keys} if by_key else {}, {}
            for key, item in by_key.items():
                if key not in known:
                    found = f"{shown(key)}{key_hint(key, known)}"
                    raise ValueError(f"{self.name}: expected a parameter of {whose}, found {found}")
                plain[known[key]] = item if self.is_elementwise(item) else self._checked_number(key, item)
            return plain

        return self.with_dicts(check)

    def after_rows(
        self, spellings: Sequence[Any], keys: Iterable[Any], shape: Sequence[int], rows: Any, read: Callable[[Any], Any]
    ) -> dict[str, Any]:
        """The edit that makes a parameter's arrays follow its rows, when `replace` takes these `rows` of `shape`.

        `spellings` are the keys that may stand for that parameter, and `keys` those of its group. `read` gives an
        array as one that `rows` can index.
        """
        parts = list(self.parts)
        for side, part in enumerate(self.parts):
            by_key = part if isinstance(part, Mapping) else dict.fromkeys(keys, part)
            key = next((key for key in spellings if key in by_key), None)
            array = read(by_key[key]) if is_array(by_key.get(key)) else None
            if array is None or array.ndim < len(shape) or len(array) == 1 or len(array) != shape[0]:
                continue
            if not (rows < 0).any():
                parts[side] = {**by_key, key: array[rows]}
            elif len(array) == len(rows):  # The next step refuses any other length, unless the caller replaces it.
                raise ValueError(
                    f"{self.name}: its array for parameter {spellings[-1]!r} has no values for the new rows. Take it "
                    "out of the option before replace, and assign the new one afterwards"
                )
        return {} if all(map(is_, parts, self.parts)) else {self.name: type(self)(parts).value}

    def _checked_number(self, key: Key, item: Any) -> float | None:
        raise NotImplementedError

    def _enter_numbers(self, table: ByKey, key: Key, items: Sequence[Any], param: Layout, modulus: bool) -> None:
        """Check one parameter's numbers, and put them into the table."""
        raise NotImplementedError


class _Factor(PerParameter):
    name, operands, neutral = "lr_mult", ("lr_mult",), 1.0

    def _checked_number(self, key: Key, item: Any) -> float:
        return non_negative(f"{self.name}[{shown(key)}]", item)

    def _enter_numbers(self, table: ByKey, key: Key, items: Sequence[Any], param: Layout, modulus: bool) -> None:
        if items[0] is not None and not self.is_elementwise(items[0]):
            self._column(table)[key] = items[0]

    def _column(self, table: ByKey) -> dict[Key, float]:
        return table.factors


class _Penalty(_Factor):
    name, operands, neutral = "l1", ("l1",), 0.0

    def _column(self, table: ByKey) -> dict[Key, float]:
        return table.penalties


class _Bounds(PerParameter):
    name, operands, neutral = "bounds", ("low", "high"), None

    def is_elementwise(self, item: Any) -> bool:
        """A 0-d bound is taken as its number."""
        return is_array(item) and getattr(item, "ndim", 1) > 0

    def _checked_number(self, key: Key, item: Any) -> float | None:
        return None if item is None else bound(f"bounds for {shown(key)}", item.item() if is_array(item) else item)

    def _enter_numbers(self, table: ByKey, key: Key, items: Sequence[Any], param: Layout, modulus: bool) -> None:
        if any(item is not None for item in items):
            label = f"parameter {shown(key)}"
            pair = check_pair_of_bounds(f"bounds of {label}", _Bounds(items).common)
            check_bounds(pair, [param], [label].__getitem__, modulus=modulus)
            table.limits[key] = inward(pair, real_type(param.dtype).name)


#: The names of these options.
PER_PARAMETER = (_Factor.name, _Bounds.name, _Penalty.name)


def check_rule_takes(rule: Rule, options: Iterable[PerParameter]) -> None:
    """Refuse an `lr_mult` with arrays for a rule that cannot take a rate for each element."""
    if any(each.name == _Factor.name and each.has_arrays for each in options):
        check_rates_by_element(rule)


def varying(options: Mapping[str, Any], rule: Rule | None = None) -> list[PerParameter]:
    """The options that have a dict or an array, and so are more than numbers for a whole group."""
    return [each for each in PerParameter.among(options, rule) if any(map(each._varies, each.parts))]


def for_keys(options: Mapping[str, Any], keys: Iterable[Key]) -> dict[str, Any]:
    """The options for a group that has only these keys."""
    return {**options, **{each.name: each.only(keys).value for each in varying(options)}}


class ByKey(NamedTuple):
    """The `lr_mult`, `bounds` and `l1` of each of a group's parameters."""

    factors: dict[Key, float]
    limits: dict[Key, tuple[float, float]]  #: rounded inward to the parameter's dtype
    penalties: dict[Key, float]
    #: By operand and key: an array as it was given, and as the engine's own kind of array.
    arrays: dict[tuple[str, Key], tuple[Any, Array]]

    @classmethod
    def of(
        cls,
        options: Iterable[PerParameter],
        params: Mapping[Key, Layout],
        modulus: bool,
        accepted: ByKey | None = None,
        read: bool = True,
    ) -> ByKey:
        """Check options against each parameter. Arrays' values are checked if `read`, unless they were `accepted`."""
        table, accepted, seen = cls({}, {}, {}, {}), accepted or cls({}, {}, {}, {}), set()
        known = accepted.identities()
        for option, (key, param) in itertools.product(options, params.items()):
            items = [part.get(key) if isinstance(part, Mapping) else part for part in option.parts]
            option._enter_numbers(table, key, items, param, modulus)
            if not any(map(option.is_elementwise, items)):
                continue
            label, values = f"parameter {shown(key)}", list(items)
            is_new = isinstance(option, _Bounds) and accepted.limits.get(key) != table.limits.get(key)
            for side, (operand, given) in enumerate(zip(option.operands, items, strict=True)):
                if option.is_elementwise(given):
                    values[side] = describe_one(given, LABELS[operand])[0]
                    table.arrays[operand, key] = given, values[side]
                    if known.get((operand, key)) != id(given):
                        check_spread(values[side], param, f"{LABELS[operand]} of {label}")
                        is_new = True
            alike = (*map(id, items), param.dtype.kind)  # Parameters that share their arrays need one look at them.
            if read and is_new and alike not in seen:
                check_spread_values(f"{option.name} of {label}", values, modulus and param.dtype.kind == "c")
                seen.add(alike)
        return table

    def numbers(self, keys: Sequence[Key]) -> list[float]:
        """Rows of ByKey in kernels/tables.cuh."""
        factors, limits, penalties, _ = self
        if not (factors or limits or penalties):
            return [1.0, *_UNBOUNDED, 0.0] * len(keys)
        rows = ((factors.get(key, 1.0), *limits.get(key, _UNBOUNDED), penalties.get(key, 0.0)) for key in keys)
        return [*itertools.chain.from_iterable(rows)]

    def identities(self) -> dict[tuple[str, Key], int]:
        return {place: id(given) for place, (given, _) in self.arrays.items()}
