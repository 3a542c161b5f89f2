"""Brings `.grad` tensors into the forms that the engine steps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from itertools import compress
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ..arrays.descriptors import Descriptors, Rows, Selection, describe
from ..arrays.tracking import Tracker
from ..rule import Options, Rule
from . import shards
from .changes import Views
from .entries import ParamInfo
from .tensors import check_readable, check_steppable, layout_of, view

#: One step's gradients: their descriptors; the parameters that have one, with the gradients that the step zeroes; those
#: to be zeroed that it sees only as copies, or whose indices would stay; and the temporaries that must stay alive.
StepGradients: TypeAlias = tuple[Descriptors, Sequence[Tensor], Sequence[Tensor], Sequence[Tensor]]


class Gradients:
    def __init__(self, rule: Rule, infos: Sequence[ParamInfo], tracker: Tracker) -> None:
        self._rule, self._infos, self._params, self._tracker = rule, infos, [each.param for each in infos], tracker
        self._distributed = any(map(shards.is_distributed, self._params))

    @cached_property
    def _positions(self) -> dict[int, int]:
        return {id(param): at for at, param in enumerate(self._params)}

    def follow(self, groups: Sequence[Options]) -> None:
        """Take note of the options that bear on gradients."""
        self._zeroed = [at for at, each in enumerate(self._infos) if groups[each.group].zero_grad]
        # In torch, momentum goes on moving the other rows. Some rules need whole arrays.
        self._by_rows = [self._rule.steps_rows_apart and not getattr(options, "momentum", 0) for options in groups]

    def take(self, given: list[Any], masks: Mapping[Tensor, Tensor] | None) -> StepGradients:
        temporaries: list[Tensor] = []
        grads = given
        if self._distributed:
            pairs = zip(given, self._infos, strict=True)
            grads = [g if g is None else shards.local(shards.placed_like(g, h.param, h.label)) for g, h in pairs]
        owners, layouts, addresses, rows = self._tracker.describe(grads, partial(self._describe, temporaries))
        if masks:
            places = ((self._positions.get(id(param)), mask) for param, mask in masks.items())
            rows = {**rows, **{at: _selection(mask) for at, mask in places if at is not None and layouts[at]}}
        written = self._params if all(layouts) else list(compress(self._params, layouts))
        if self._distributed:
            written = written + shards.locals_of(written)
        unreached = []
        if self._zeroed:
            zeroed = [at for at in self._zeroed if layouts[at]]
            written = written + [given[at] for at in zeroed]
            copied = [at for at in zeroed if owners[at] is not given[at]]
            unreached = [given[at] for at in copied if owners[at] is not shards.local(given[at])]
        return Descriptors(Views(owners), layouts, addresses, rows), written, unreached, temporaries

    def _describe(self, temporaries: list[Tensor], grads: list[Tensor], positions: list[int]) -> Descriptors:
        """A dense gradient's owner is its tensor."""
        described, selections = [], {}
        for number, (grad, at) in enumerate(zip(grads, positions, strict=True)):
            grad, label = shards.waited_for(grad), f"gradient of {self._infos[at].label}"
            if grad.is_sparse and grad.sparse_dim() == 1 and self._by_rows[self._infos[at].group]:
                temporaries.append(grad := _with_a_row(grad))
                check_steppable(values := grad._values(), label)
                rows = Rows(view(grad._indices()[0]), view(values), grad.is_coalesced())
                (owner,), (layout,), (address,), found = describe([rows], [label].__getitem__, bool, grads=1)
                described.append((owner, layout, address))
                selections[number] = found[0]
            else:
                check_readable(grad, label)
                grad = (grad if grad.layout == torch.strided else grad.to_dense()).resolve_conj().resolve_neg()
                check_steppable(grad, label)
                described.append((grad, layout_of(grad), grad.data_ptr()))
        owners, layouts, addresses = map(list, zip(*described, strict=True))
        return Descriptors(owners, layouts, addresses, selections)


def _selection(mask: Tensor) -> Selection:
    return Selection(view(mask), layout_of(mask), mask.data_ptr(), unique=True, masks=True)


def _with_a_row(grad: Tensor) -> Tensor:
    """torch counts a step with an empty sparse gradient, and the engine does for a row that it passes over."""
    if grad._nnz():
        return grad
    nowhere, zeros = grad._indices().new_full((1, 1), -1), grad._values().new_zeros(1, *grad.shape[1:])
    return torch.sparse_coo_tensor(nowhere, zeros, grad.shape, is_coalesced=True, check_invariants=False)
