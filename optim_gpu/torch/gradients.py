"""Brings `.grad` tensors into the forms that the engine steps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..arrays.descriptors import ABSENT, Array, Descriptors, Layout, Rows
from ..rule import Options, Rule
from . import shards
from .entries import Held
from .tensors import check_readable, check_steppable, layout_of, view
from .watch import Watch


class Taken(NamedTuple):
    """One step's gradients. It keeps their temporary forms alive."""

    arrays: Sequence[Array] | Descriptors
    tensors: Sequence[Tensor | None]
    stepped: Sequence[Tensor]  #: the parameters that have one
    zeroed: Sequence[Tensor]  #: in the step
    unreached: Sequence[Tensor]  #: those of them that the step sees only as copies, or whose indices would stay

    def mark(self) -> None:
        """Tell autograd what the step writes."""
        torch.autograd.graph.increment_version([*self.stepped, *self.zeroed])


class _Views(Sequence[Array]):
    """Most steps need only the addresses."""

    def __init__(self, tensors: Sequence[Tensor | None]) -> None:
        self._tensors = tensors

    def __len__(self) -> int:
        return len(self._tensors)

    def __getitem__(self, at: Any) -> Array:
        return None if (tensor := self._tensors[at]) is None else view(tensor)


class Gradients:
    def __init__(self, rule: Rule, held: Sequence[Held]) -> None:
        self._rule, self._held, self._params = rule, held, [each.param for each in held]
        self._distributed = any(map(shards.is_distributed, self._params))
        self._watch: Watch | None = None
        self._layouts: list[Layout | None] = []
        self._present: list[int] = []
        self._empty = 0

    def take(self, given: list[Any], groups: Sequence[Options]) -> Taken:
        grads, stepped, zeroed = given, self._params, []
        if any(options.zero_grad for options in groups):
            zeroed = [
                at for at, each in enumerate(self._held) if given[at] is not None and groups[each.group].zero_grad
            ]
        if self._distributed:
            placed = [
                g if g is None else shards.placed_like(g, h.param, h.label)
                for g, h in zip(given, self._held, strict=True)
            ]
            grads = list(map(shards.local, placed))
        arrays: Sequence[Array] | Descriptors | None = self._recognise(grads)
        if arrays is None:
            grads, arrays = self._read(grads, groups)
        if len(self._present) < len(stepped):
            stepped = [stepped[at] for at in self._present]
        if self._distributed:
            stepped = [*stepped, *map(shards.local, stepped)]
        unreached = [given[at] for at in zeroed if given[at].is_sparse or grads[at] is not shards.local(given[at])]
        return Taken(arrays, grads, stepped, [given[at] for at in zeroed], unreached)

    def _recognise(self, grads: list[Any]) -> Descriptors | None:
        if self._watch is None:
            return None
        if len(self._present) == len(grads):
            addresses = self._watch.addresses(grads)
        elif [at for at, grad in enumerate(grads) if grad is not None] != self._present:
            return None
        elif addresses := self._watch.addresses([grads[at] for at in self._present]):
            by_position = dict(zip(self._present, addresses, strict=True))
            addresses = [by_position.get(at, ABSENT) for at in range(len(grads))]
        if not addresses or addresses.count(0) != self._empty:  # A tensor's memory may have been freed.
            return None
        return Descriptors(_Views(grads), self._layouts, addresses)

    def _read(self, given: list[Any], groups: Sequence[Options]) -> tuple[list[Any], list[Array] | Descriptors]:
        self._watch, self._present = None, [at for at, grad in enumerate(given) if grad is not None]
        grads, arrays = list(given), [None] * len(given)
        for at in self._present:
            held = self._held[at]
            grads[at], arrays[at] = self._as_array(given[at], groups[held.group], f"gradient of {held.label}")
        if all(grads[at] is given[at] and not given[at].is_sparse for at in self._present):
            self._watch = Watch([grads[at] for at in self._present])
            self._layouts = [None if grad is None else layout_of(grad) for grad in grads]
            self._empty = sum(not grads[at].data_ptr() for at in self._present)
        return grads, self._recognise(grads) or arrays

    def _as_array(self, grad: Tensor, options: Options, label: str) -> tuple[Tensor, Array]:
        grad = shards.waited_for(grad)
        # In torch, momentum goes on moving the other rows. A trial needs whole arrays.
        by_rows = not self._rule.trial and not getattr(options, "momentum", 0)
        if grad.is_sparse and grad.sparse_dim() == 1 and by_rows:
            if not grad._nnz():  # torch counts the step, and the engine does for a row that it passes over.
                nowhere, zeros = grad._indices().new_full((1, 1), -1), grad._values().new_zeros(1, *grad.shape[1:])
                grad = torch.sparse_coo_tensor(nowhere, zeros, grad.shape, is_coalesced=True, check_invariants=False)
            check_steppable(values := grad._values(), label)
            return grad, Rows(view(grad._indices()[0]), view(values), grad.is_coalesced())
        check_readable(grad, label)
        grad = (grad if grad.layout == torch.strided else grad.to_dense()).resolve_conj().resolve_neg()
        check_steppable(grad, label)
        return grad, view(grad)
