"""Brings `.grad` tensors into the forms that the engine steps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..arrays.descriptors import Array, Descriptors, Rows
from ..rule import Options, Rule
from . import shards
from .changes import TensorTracker
from .entries import ParamInfo
from .tensors import check_readable, check_steppable, view


class StepGradients(NamedTuple):
    """One step's gradients. It keeps their temporary forms alive."""

    arrays: Sequence[Array] | Descriptors
    tensors: Sequence[Tensor | None]
    stepped: Sequence[Tensor]  #: the parameters that have one
    zeroed: Sequence[Tensor]  #: in the step
    unreached: Sequence[Tensor]  #: those of them that the step sees only as copies, or whose indices would stay

    def mark(self) -> None:
        """Tell autograd what the step writes."""
        torch.autograd.graph.increment_version([*self.stepped, *self.zeroed])


class Gradients:
    def __init__(self, rule: Rule, infos: Sequence[ParamInfo]) -> None:
        self._rule, self._infos, self._params = rule, infos, [each.param for each in infos]
        self._distributed = any(map(shards.is_distributed, self._params))
        self._tracker: TensorTracker | None = None
        self._present: list[int] = []

    def take(self, given: list[Any], groups: Sequence[Options]) -> StepGradients:
        grads, stepped, zeroed = given, self._params, []
        if any(options.zero_grad for options in groups):
            zeroed = [
                at for at, each in enumerate(self._infos) if given[at] is not None and groups[each.group].zero_grad
            ]
        if self._distributed:
            placed = [
                g if g is None else shards.placed_like(g, h.param, h.label)
                for g, h in zip(given, self._infos, strict=True)
            ]
            grads = list(map(shards.local, placed))
        arrays: Sequence[Array] | Descriptors | None = self._tracker.recognise(grads) if self._tracker else None
        if arrays is None:
            grads, arrays = self._read(grads, groups)
        if len(self._present) < len(stepped):
            stepped = [stepped[at] for at in self._present]
        if self._distributed:
            stepped = [*stepped, *map(shards.local, stepped)]
        unreached = [given[at] for at in zeroed if given[at].is_sparse or grads[at] is not shards.local(given[at])]
        return StepGradients(arrays, grads, stepped, [given[at] for at in zeroed], unreached)

    def _read(self, given: list[Any], groups: Sequence[Options]) -> tuple[list[Any], list[Array] | Descriptors]:
        self._tracker, self._present = None, [at for at, grad in enumerate(given) if grad is not None]
        grads, arrays = list(given), [None] * len(given)
        for at in self._present:
            info = self._infos[at]
            grads[at], arrays[at] = self._as_array(given[at], groups[info.group], f"gradient of {info.label}")
        if all(grads[at] is given[at] and not given[at].is_sparse for at in self._present):
            self._tracker = TensorTracker(grads)
        return grads, (self._tracker and self._tracker.recognise(grads)) or arrays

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
