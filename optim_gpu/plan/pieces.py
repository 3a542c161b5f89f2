"""Cuts parameters into the matrices that a rule's transform takes. A *piece* is what this rank holds of one matrix."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise, product
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..arrays.descriptors import Array
from ..arrays.dtypes import PER_SCALE
from ..arrays.layouts import Layout, spread
from ..formats import state_format
from ..options import Switches
from ..rule import Rule
from .operands import Operand


class Ranks(Protocol):
    """Processes that each hold a shard or a replica of some matrices. It takes the caller's own kind of arrays."""

    @property
    def size(self) -> int: ...

    @property
    def rank(self) -> int: ...

    def add_up(self, tables: Sequence[Any]) -> None:
        """Sum each table over the ranks, in place."""

    def divide(self, work: Callable[[Any], None], stack: Any, cut: Cut, counts: Sequence[int]) -> None:
        """Give each rank its count of a stack's matrices, whole, for `work` to overwrite. Bring the results back."""


class Cut(NamedTuple):
    """How some ranks divide an array."""

    ranks: Ranks
    axis: int | None  #: None if each has all of it
    edges: tuple[int, ...] = ()  #: where each rank's part begins along that axis, and where the last one ends


class Shard(NamedTuple):
    """The place of this rank's array in its parameter."""

    shape: tuple[int, ...]  #: the parameter's
    cuts: tuple[Cut, ...] = ()  #: the finest first


class Matrix(NamedTuple):
    """What the pieces in one stack have in common."""

    shape: tuple[int, ...]  #: of the whole matrix, whose columns may take several axes
    cuts: tuple[Cut, ...]  #: along its own axes
    #: Where it lies among its parameter's rows, and their number, if ranks divide those. Pieces that lie alike on one
    #: rank then do so on all.
    place: tuple[int, ...]

    @property
    def extents(self) -> tuple[int, int]:
        return self.shape[0], math.prod(self.shape[1:])


class Piece(NamedTuple):
    owner: int  #: its parameter's position
    matrix: Matrix
    start: tuple[int, ...]  #: its first element's index in the array, up to the axis of the rows
    shape: tuple[int, ...]
    first: int  #: the same as an index in C order

    def within(self, operand: Operand, layout: Layout, weights: Layout) -> tuple[Layout, int]:
        """Return the layout of its part of an operand, and the offset of that in bytes."""
        if operand.extent == "array":
            return layout, 0
        if operand.extent == "scale":
            length = -(-math.prod(self.shape) // PER_SCALE)
            return layout._replace(shape=(length,)), self.first // PER_SCALE * layout.dtype.itemsize
        if operand.role == "option":
            layout = spread(layout, weights.shape)
        axes = len(self.start)
        part = layout._replace(shape=(self.shape[0], *layout.shape[axes:]), strides=layout.strides[axes - 1 :])
        return part, sum(index * stride for index, stride in zip(self.start, layout.strides, strict=False))

    def view(self, operand: Operand, array: Array, weights: Layout) -> Array:
        """Return the same part of a NumPy array."""
        if operand.extent == "array":
            return array
        if operand.extent == "scale":
            return array[self.first // PER_SCALE : -(-(self.first + math.prod(self.shape)) // PER_SCALE)]
        if operand.role == "option":
            array = np.broadcast_to(array, weights.shape)
        *matrix, row = self.start
        return array[*matrix, row : row + self.shape[0]]


def check_matrices(rule: Rule, switches: Switches, shape: Sequence[int], label: str) -> None:
    """Check that `flatten` and `split` make matrices of a parameter, if its rule has a transform."""
    if not rule.transform:
        return
    shape = tuple(shape)
    if len(shape) < 2:
        raise ValueError(
            f"{label}: expected a matrix, since {rule.name} only supports 2D parameters and more axes; found shape "
            f"{shape}. Give the others to another rule, as MuonAdamW and Combined do"
        )
    if len(shape) == 3 and switches.flatten is None:
        raise ValueError(
            f"{label}: {rule.name} only supports 2D parameters, or others with flatten; found shape {shape}. Pass "
            "flatten=True for one matrix, as for a convolution, or flatten=False for a stack of them, as for experts"
        )
    axis, split = _row_axis(switches, shape), switches.split or 1
    if shape[axis] % split if isinstance(split, int) else shape[axis] != sum(split):
        raise ValueError(f"split: expected parts of the {shape[axis]} rows of {label}, found {split}")
    if split == 1 and axis == 0:
        return
    if any(each.scalar for each in rule.states):
        raise ValueError(f"{label}: expected one matrix, since {rule.name} has state for each array; found several")
    starts = (each.first for each in pieces_of(0, shape, switches, Shard(shape)))
    if state_format(switches.state_dtype).scaled and any(first % PER_SCALE for first in starts):
        raise ValueError(
            f"state_dtype: expected no {switches.state_dtype!r} for {label}, whose scales would span its matrices "
            f"unless each has a multiple of {PER_SCALE} elements"
        )


def _row_axis(switches: Switches, shape: tuple[int, ...]) -> int:
    return len(shape) - 2 if switches.flatten is False else 0


def pieces_of(owner: int, shape: tuple[int, ...], switches: Switches, shard: Shard) -> list[Piece]:
    """Cut an array of this shape. It has a piece, which may be empty, for each matrix that ranks must put together."""
    axis, split = _row_axis(switches, shape), switches.split or 1
    height, width = shard.shape[axis], math.prod(shape[axis + 1 :])
    sizes = [height // split] * split if isinstance(split, int) else split
    row_cuts = [cut for cut in shard.cuts if cut.axis == axis]
    top = row_cuts[0].edges[row_cuts[0].ranks.rank] if row_cuts else 0
    pieces = []
    for begin, end in pairwise(accumulate(sizes, initial=0)):
        cuts = [_in_matrix(cut, axis, begin, end) for cut in shard.cuts if cut.axis is None or cut.axis >= axis]
        matrix = Matrix((end - begin, *shard.shape[axis + 1 :]), tuple(cuts), (begin, height) if row_cuts else ())
        low, high = (min(max(row - top, 0), shape[axis]) for row in (begin, end))
        for number, index in enumerate(product(*map(range, shape[:axis]))):
            first = (number * shape[axis] + low) * width
            pieces.append(Piece(owner, matrix, (*index, low), (high - low, *shape[axis + 1 :]), first))
    return pieces


def _in_matrix(cut: Cut, row_axis: int, begin: int, end: int) -> Cut:
    """Return a parameter's cut as that of the matrix which has these of its rows."""
    if cut.axis is None:
        return cut
    edges = tuple(min(max(edge, begin), end) - begin for edge in cut.edges) if cut.axis == row_axis else cut.edges
    return Cut(cut.ranks, cut.axis - row_axis, edges)
