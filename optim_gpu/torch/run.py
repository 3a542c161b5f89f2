"""Steps an optimizer's parts, one for each device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from operator import is_
from typing import Any

import torch
from torch import Tensor

from . import shards
from .choices import Choices
from .combine import Meeting, Seat
from .entries import Held, Records
from .part import Part
from .state import step_on_meta
from .tensors import check_steppable, device_number, is_plain


class Run:
    """It covers the parameters that have state or a gradient. The others may be of any kind."""

    def __init__(
        self,
        held: Sequence[Held],
        state: dict[Tensor, Any],
        choices: Choices,
        backend: str | None,
        process_group: Any,
        records: Records,
    ) -> None:
        self.choices, self.keys, self._state = choices, [each.key for each in held], state
        self._params, self._idle, self._on_meta = [each.param for each in held], [], dict[int, Held]()
        self._process_group, self._records = process_group, records
        self._check_flattened(choices)
        by_device: dict[int, list[int]] = {}
        for at, each in enumerate(held):
            if each.param.grad is None and (not each.entry or _is_offloaded(each)):
                self._idle.append(at)
                continue
            if each.param.is_meta:
                self._on_meta[at] = each._replace(entry=state.setdefault(each.param, {}))
                continue
            if shards.is_distributed(each.param):
                shards.check_distributed(each.param, process_group, choices.settled[each.group].state_dtype, each.label)
            check_steppable(tensor := shards.local(each.param), each.label)
            by_device.setdefault(device_number(tensor), []).append(at)
        self._places = list(by_device.values())
        entered = [
            [held[at]._replace(entry=state.setdefault(held[at].param, {})) for at in ats] for ats in self._places
        ]
        self._parts = [Part(each, choices, backend, records) for each in entered]
        self._meeting = Meeting(process_group)
        for part in self._parts:
            sharded = [shards.sharded_over(each.param) for each in part.held]
            if any(sharded) or (choices.whole.measured and (process_group is not None or len(self._parts) > 1)):
                part.store.combine = Seat(self._meeting, sharded)
        #: Takes part in the others' sum where this rank has no gradient.
        self._stand_in = None
        if choices.whole.measured and process_group is not None:
            self._stand_in = Part([Held(0, 0, torch.empty(0, device="cpu"), {})], choices, None, records)
            self._stand_in.store.combine = Seat(self._meeting, [()])
        self.reporting: Part | None = None  #: a part that took the last step, if that measured the gradients
        self._note_entries()

    def _check_flattened(self, choices: Choices) -> None:
        by_array = any(each.clip_norm and each.clip_scope == "array" for each in choices.settled)
        by_array |= choices.whole.rule.trial
        shards.check_flattened(self._params, self._process_group, choices.whole.measured, by_array)

    def _note_entries(self) -> None:
        self._known = [*self._state, *self._state.values()]
        self._entries = [entry for entry in self._state.values() if isinstance(entry, dict)]
        self._names = sum(map(len, self._entries))

    def fits(self, params: list[Tensor], grads: list[Any], state: Mapping[Tensor, Any]) -> bool:
        return (
            state is self._state
            and _same(params, self._params)
            and _same([*state, *state.values()], self._known)
            and sum(map(len, self._entries)) == self._names
            and all(grads[at] is None for at in self._idle)
            and all(each.param.is_meta for each in self._on_meta.values())
            and all(part.fits() for part in self._parts)
        )

    def edit(self, choices: Choices) -> None:
        for part in self._parts:
            part.edit(choices)
        self.choices = choices

    def step(self, grads: list[Any], groups: Sequence[Mapping[str, Any]], scale: Any, veto: Tensor | None) -> None:
        """The arguments are those of `Part.step`."""
        if self._records.has_new_copies:
            for part in self._parts:
                part.take_new_copies()
            self._records.has_new_copies = False
        if veto is not None:
            veto = self._meeting.over_ranks(torch.as_tensor(veto, dtype=torch.float32))

        def take(part: Part, own: list[Any]) -> None:
            if any(grad is not None for grad in own):
                self.reporting = part if self.choices.whole.measured else None
                part.step(own, groups, scale, veto)

        self.reporting = None
        shares = [grads if len(places) == len(grads) else [grads[at] for at in places] for places in self._places]
        self._meeting.hold([partial(take, *each) for each in zip(self._parts, shares, strict=True)])
        if self._stand_in and self._meeting.total is None:
            self._meeting.hold([partial(take, self._stand_in, [self._stand_in.held[0].param])])
        for at, each in self._on_meta.items():
            if grads[at] is not None:
                step_on_meta(self.choices.whole.rule, self.choices.settled[each.group], each)
        for part in self._parts:
            if part.store.entered:
                part.take_note()
                self._note_entries()


def _is_offloaded(held: Held) -> bool:
    """Offloading takes the memory of a parameter or of its state away for a while, and leaves the entry."""
    tensors = [shards.local(each) for each in (held.param, *held.entry.values()) if isinstance(each, Tensor)]
    return not (held.param.numel() and all(map(is_plain, tensors)))


def _same(new: list[Any], old: list[Any]) -> bool:
    return len(new) == len(old) and all(map(is_, new, old))
