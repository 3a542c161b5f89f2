"""Divides the weights among the ranks, and moves gradients to the rank that steps them and weights back.

A rank's *piece* of an array is one run of it in C order, and its pieces lie end to end in its *stream*. Each collective
carries the next window of every rank's stream through one bounded buffer, so their number follows from the bytes alone.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..arrays.descriptors import Array
from ..arrays.dtypes import PER_SCALE, DType, computed, real_type
from ..arrays.layouts import Layout, c_order
from ..backends.base import Backend
from .ranks import Ranks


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


BUFFER_BYTES = 1 << 24
_ALIGNMENT = 16


class _Part(NamedTuple):
    """As much of a piece as one window holds."""

    rank: int
    param: int
    start: int
    slot: Array  #: in the buffer


class _Round(NamedTuple):
    start: int  #: in the streams, in bytes
    blocks: Array  #: the buffer's bytes that it uses
    parts: list[_Part]


def _places(pieces: Sequence[Piece], dtypes: Mapping[int, DType]) -> tuple[dict[Piece, int], int]:
    """Where each piece of these parameters begins in a stream, and where that ends."""
    places, end = {}, 0
    for piece in pieces:
        if piece.param in dtypes:
            places[piece] = end
            end += -(-(piece.stop - piece.start) * dtypes[piece.param].itemsize // _ALIGNMENT) * _ALIGNMENT
    return places, end


class Exchange:
    def __init__(
        self, ranks: Ranks, backend: Backend, pieces: Sequence[Sequence[Piece]], params: Sequence[Layout]
    ) -> None:
        self._ranks, self._backend, self._pieces = ranks, backend, pieces
        own = {at: layout.dtype for at, layout in enumerate(params)}
        wide = {at: computed(dtype) for at, dtype in own.items()}
        longest = max(_places(each, wide)[1] for each in pieces)
        self._window = max(min(longest, BUFFER_BYTES // ranks.count) // _ALIGNMENT, 1) * _ALIGNMENT
        self._buffer = self._bytes(self._window * ranks.count)
        self._gathers = self._rounds(own)
        #: For each parameter, this rank's piece of the averaged gradient.
        self.averaged: list[Array] = [self._buffer[:0].view(dtype) for dtype in wide.values()]
        self._reductions = []
        for real in sorted({*map(real_type, wide.values())}, key=str):
            dtypes = {at: dtype for at, dtype in wide.items() if real_type(dtype) == real}
            stream = self._bytes(max(_places(each, dtypes)[1] for each in pieces))
            self._reductions.append((real, stream, self._rounds(dtypes)))
            for (at, start, stop), place in _places(pieces[ranks.own], dtypes)[0].items():
                self.averaged[at] = stream[place:][: (stop - start) * dtypes[at].itemsize].view(dtypes[at])

    def _bytes(self, size: int) -> Array:
        return self._backend.allocate([c_order((size,), np.dtype(np.uint8), self._backend.device)], 0)[0]

    def _rounds(self, dtypes: Mapping[int, DType]) -> list[_Round]:
        window, streams = self._window, [_places(each, dtypes) for each in self._pieces]
        longest = max(end for _, end in streams)
        widths = {start: min(window, longest - start) for start in range(0, longest, window)}
        rounds = [_Round(start, self._buffer[: width * len(streams)], []) for start, width in widths.items()]
        for rank, (places, _) in enumerate(streams):
            for (at, start, stop), place in places.items():
                size = dtypes[at].itemsize
                while start < stop:
                    first, blocks, parts = rounds[place // window]
                    length = min((stop - start) * size, first + window - place)
                    slot = blocks[rank * widths[first] + place - first :][:length].view(dtypes[at])
                    parts.append(_Part(rank, at, start, slot))
                    start, place = start + length // size, place + length
        return rounds

    def average(self, grads: Sequence[Array | None]) -> None:
        """Into `averaged`. The place of an absent gradient gets no value of any meaning."""
        # The sum of these shares cannot overflow where the mean would not, and a power of two changes no other result.
        share = 0.5 ** (self._ranks.count - 1).bit_length()
        for real, stream, rounds in self._reductions:
            for start, blocks, parts in rounds:
                for _, at, first, slot in parts:
                    for source, target in () if grads[at] is None else paired(grads[at], first, slot):
                        self._backend.copy(target, source)
                own = stream[start:][: len(blocks) // self._ranks.count].view(real)
                terms = blocks.view(real)
                terms *= share
                self._ranks.reduce_scatter(terms, own)
                if self._ranks.count * share != 1:
                    own /= self._ranks.count * share

    def gather(self, weights: Sequence[Array]) -> None:
        """Each rank's pieces of the weights reach all others."""
        for _, blocks, parts in self._gathers:
            for _, at, first, slot in (part for part in parts if part.rank == self._ranks.own):
                for source, target in paired(weights[at], first, slot):
                    target[...] = source
            self._ranks.all_gather(blocks)
            for _, at, first, slot in (part for part in parts if part.rank != self._ranks.own):
                for target, source in paired(weights[at], first, slot):
                    target[...] = source
