"""Which rank steps which elements. A rank's piece of an array is one run of it in C order."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from ..arrays.descriptors import PER_SCALE, Array


class Piece(NamedTuple):
    param: int
    start: int
    stop: int


def divide(sizes: dict[int, int], kinds: Sequence[Hashable], ranks: int, first: int = 0) -> list[list[Piece]]:
    """Each rank's pieces of the parameters at these positions.

    Arrays of one kind, which have equally much state for each element, are laid end to end and cut evenly. So there
    are few more pieces than arrays. Cuts fall between the blocks of int8 state, which also keeps pieces aligned.
    """
    pools: dict[Hashable, list[int]] = {}
    for param, kind in zip(sizes, kinds, strict=True):
        pools.setdefault(kind, []).append(param)
    pieces: list[list[Piece]] = [[] for _ in range(ranks)]
    for turn, pool in enumerate(pools.values(), first):
        total, before, rank = sum(sizes[param] for param in pool), 0, 0
        for param in pool:
            start = 0
            while start < sizes[param]:
                end = total * (rank + 1) // ranks - before
                stop = min(max(-(-end // PER_SCALE) * PER_SCALE, start), sizes[param])
                if start < stop:  # Ranks take turns at being first, or many tiny pools would all go to one.
                    pieces[(rank + turn) % ranks].append(Piece(param, start, stop))
                rank, start = rank + (stop < sizes[param]), stop
            before += sizes[param]
    return pieces


def paired(array: Array, start: int, run: Array) -> Iterator[tuple[Array, Array]]:
    """Views of an array's elements from `start` on, in C order, each with a like view of a 1-d run."""
    if array.flags.c_contiguous:
        yield array.reshape(-1)[start : start + len(run)], run
        return
    done = 0
    for index in _boxes(array.shape, start, start + len(run)):
        box = array[index]
        yield box, run[done : (done := done + box.size)].reshape(box.shape)


def _boxes(shape: tuple[int, ...], start: int, stop: int) -> Iterator[tuple[Any, ...]]:
    row = math.prod(shape[1:])
    while start < stop:
        first, offset = divmod(start, row)
        if offset or stop - start < row:
            length = min(stop - start, row - offset)
            yield from ((first, *index) for index in _boxes(shape[1:], offset, offset + length))
        else:
            length = (stop - start) // row * row
            yield (slice(first, first + length // row),)
        start += length
