"""A parameter as a stack of matrices, for rules with row or column state or with a transform."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..rule import Rule


class Stack(NamedTuple):
    matrices: int
    rows: int
    columns: int


def _axes(rule: Rule, ndim: int) -> tuple[range, range]:
    """The axes that count rows, and columns. Any before them count matrices."""
    first = min(1, ndim) if rule.row_axis == 0 else max(ndim - 1, 0)
    return range(max(first - 1, 0), first), range(first, ndim)


def stack_of(rule: Rule, shape: tuple[int, ...]) -> Stack:
    rows, columns = _axes(rule, len(shape))
    return Stack(*map(math.prod, (shape[: rows.start], shape[rows.start : rows.stop], shape[columns.start :])))


def averaged_axes(rule: Rule, per: str, ndim: int) -> range:
    """The axes along which a row's or a column's state has only one number."""
    return _axes(rule, ndim)[per == "row"]


def margin_shape(rule: Rule, per: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of row or column state, which broadcasts to the parameter's."""
    return tuple(1 if axis in averaged_axes(rule, per, len(shape)) else n for axis, n in enumerate(shape))
