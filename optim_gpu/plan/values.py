"""The numbers that a step runs with. They may change while its plan stays, and a change is a write into a table."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np

from ..arrays.descriptors import Array
from ..options.checks import NUMBER_TYPES, Rate
from ..rule import Options, Rule
from .settings import LATER_STEP, StepValues, needs_subnormals, numbers_of

#: The start of Group in kernels/tables.cuh: the rate, the scale and the step, each as its kind and its value.
_START = struct.Struct("qd" * 3)
_LR, _SCALE, _OPTIONS = 1, 3, _START.size // 8


class Values:
    """Each group's options with its `lr`: as Python's objects for NumPy, and as the rows that kernels read."""

    def __init__(
        self,
        rule: Rule,
        groups: Sequence[Options],
        grad_scale: float | Array = 1.0,
        step: int | Array = LATER_STEP,
        by_key: Sequence[float] = (),
    ) -> None:
        self._rule, self.groups, self.grad_scale, self.step = rule, list(groups), grad_scale, step
        self.rows = bytearray().join(map(self._row, groups))
        self._table = np.frombuffer(self.rows).reshape(len(groups), -1)
        #: Each parameter's own factor and two bounds, as doubles. A function may have none.
        self.by_key = bytearray(np.array(by_key, np.float64).data) or None
        #: The rates that are arrays, by group.
        self.arrays: dict[int, Array] = {n: x.lr for n, x in enumerate(groups) if not isinstance(x.lr, float)}
        #: The groups whose steps must keep subnormal numbers.
        self.exact = {number for number, options in enumerate(groups) if needs_subnormals(options)}
        #: Each is another object after every write to its table.
        self.rows_stamp, self.by_key_stamp = object(), object()

    @classmethod
    def of(cls, call: StepValues) -> Values:
        settings, lr, scale, step = call
        return cls(settings.rule, [with_rate(settings.options, lr)], scale, step)

    def put(self, number: int, options: Options) -> None:
        """Replace a group's row."""
        self.groups[number], self._table[number] = options, np.frombuffer(self._row(options))
        self.arrays.pop(number, None)
        if not isinstance(options.lr, float):
            self.arrays[number] = options.lr
        (self.exact.add if needs_subnormals(options) else self.exact.discard)(number)
        self.rows_stamp = object()

    def write(self, name: str, numbers: Sequence[int], values: Sequence[Any]) -> None:
        """Bring the rows up to date with some groups' new `lr`, or another of the rule's `columns`."""
        column = _LR if name == "lr" else _OPTIONS + self._rule.columns[name]
        flat: Iterable[float] = chain.from_iterable(values) if isinstance(values[0], tuple) else values
        words = np.fromiter(flat, np.float64).reshape(len(numbers), -1)
        self._table[np.fromiter(numbers, np.intp), column : column + words.shape[1]] = words
        self.rows_stamp = object()

    def put_scale(self, scale: float | Array) -> None:
        self.grad_scale = scale
        self._table.view(np.int64)[:, _SCALE - 1 : _SCALE + 1] = np.frombuffer(_number(scale), np.int64)
        self.rows_stamp = object()

    def put_by_key(self, first: int, numbers: Sequence[float]) -> None:
        """From the row of the parameter at position `first` on."""
        assert self.by_key
        struct.pack_into(f"{len(numbers)}d", self.by_key, 24 * first, *numbers)
        self.by_key_stamp = object()

    def read_host_arrays(self) -> None:
        """A kernel reads a GPU's one-element arrays itself. NumPy's could be resized, so their values are copied."""
        for number, lr in self.arrays.items():
            self._table[number, _LR] = lr.item()
        if isinstance(self.grad_scale, np.ndarray):
            self._table[:, _SCALE] = self.grad_scale.item()

    def _row(self, options: Options) -> bytes:
        return row(options.lr, self.grad_scale, self.step, numbers_of(self._rule, options))


def with_rate(options: Options, lr: Rate) -> Options:
    """A copy, which its owner may edit."""
    return Options(**vars(options), lr=lr)


def row(lr: Rate, scale: float | Array, step: int | Array, numbers: bytes) -> bytes:
    if type(lr) is float and type(scale) is float and type(step) is int:
        return _START.pack(0, lr, 0, scale, 0, step) + numbers
    return b"".join(map(_number, (lr, scale, step))) + numbers


def _number(number: float | Array) -> bytes:
    """A host array is read now, and a GPU's when the step runs."""
    if isinstance(number, float | int | np.ndarray):
        return struct.pack("qd", 0, number.item() if isinstance(number, np.ndarray) else number)
    return struct.pack("qq", 1 + NUMBER_TYPES.index(number.dtype), number.data.ptr)
