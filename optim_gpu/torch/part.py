"""The engine for the parameters on one device. It is thrown away when it no longer fits them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from .. import backends
from ..arrays.descriptors import HOST
from ..engine.engine import Engine
from ..engine.groups import Edits
from ..engine.parameters import Keyed, Parameters
from . import shards
from .choices import ON_GPU, Choices
from .entries import Held, Records
from .gradients import Gradients
from .state import TensorStore, cupy_memory
from .tensors import device_number, on_stream, view
from .watch import Kept, Watch


class Part:
    def __init__(self, held: Sequence[Held], choices: Choices, backend: str | None, records: Records) -> None:
        self.held, self._params = held, [each.param for each in held]
        self._local = shards.locals_of if any(map(shards.is_distributed, self._params)) else _as_they_are
        self._device, rule = device_number(shards.local(self._params[0])), choices.whole.rule
        self._gradients = Gradients(rule, held)
        with on_stream(self._device, cupy_memory) as stream:
            self._streams = {stream and stream.cuda_stream}
            chosen = backends.choose(backend, self._device, rule)
            self.store = store = TensorStore(rule, chosen, held, choices.settled, records)
            # The engine reads numbers at fixed addresses, so each step copies torch's there.
            self._rates = {n: store.new((), "float64") for n, x in enumerate(choices.groups) if x.get("lr") is ON_GPU}
            if choices.whole.scaled:
                self._scale, self._veto = store.new((), "float64").fill_(1), store.new((), "float32")
                store.grad_scale, store.veto = view(self._scale), view(self._veto)
            groups = [self._own(n, options) | {"params": Keyed()} for n, options in enumerate(choices.groups)]
            for each in held:
                groups[each.group]["params"][each.key] = view(shards.local(each.param))
            parameters = Parameters.of(choices.whole, groups, choices.defaults, Edits())
            store.positions = parameters.positions
            self._engine, self._choices = Engine(parameters, store, None), choices
        self.take_note()

    def _own(self, number: int, options: Mapping[str, Any]) -> dict[str, Any]:
        own = dict(options)
        if number in self._rates:
            own["lr"] = view(self._rates[number].zero_())
        if isinstance(factors := own.get("lr_mult"), Mapping):
            keys = {each.key for each in self.held if each.group == number}
            own["lr_mult"] = {key: factor for key, factor in factors.items() if key in keys}
        return own

    def edit(self, choices: Choices) -> None:
        for number, (old, new) in enumerate(zip(self._choices.groups, choices.groups, strict=True)):
            if old != new:
                self._engine.params.groups[number].view.update(self._own(number, new))
        self._choices = choices
        self._engine.refresh()

    def take_note(self) -> None:
        """Of where the weights and the state lie."""
        self._watch = Watch(params := self._local(self._params))
        self._addresses, self.store.entered = self._watch.addresses(params), False
        self._kept = Kept([each.entry for each in self.held], {"step", *self.store.arrays}, self._local)
        self._note_lent()

    def take_new_copies(self) -> None:
        self.store.place_counts()
        self._note_lent()

    def _note_lent(self) -> None:
        """Tensors of ours that a step writes, and that the caller could move, as `share_memory_` does."""
        outcome = [self.store.grad_norm, self.store.skipped] * self._choices.whole.measured
        self._lent = [*outcome, *self.store.count_copies]
        self._lent_at = list(map(Tensor.data_ptr, self._lent))

    def fits(self) -> bool:
        """Whether they still lie where the engine will write."""
        return (
            self._watch.addresses(self._local(self._params)) == self._addresses
            and self._kept.in_place()
            and list(map(Tensor.data_ptr, self._lent)) == self._lent_at
        )

    def step(self, grads: list[Any], groups: Sequence[Mapping[str, Any]], scale: Any, veto: Tensor | None) -> None:
        """`groups` is torch's. `scale` is a number or a tensor."""
        with on_stream(self._device, cupy_memory) as stream:
            if stream and stream.cuda_stream not in self._streams:
                # torch would reuse these, once they are freed, without waiting for a stream that did not make them.
                for tensor in self.store.own:
                    tensor.record_stream(stream)
                self._streams.add(stream.cuda_stream)
            for number, rate in self._rates.items():
                _put(rate, groups[number]["lr"])
            if self._choices.whole.scaled:
                _put(self._veto, 0 if veto is None else veto)
                # The host checks a scale, and GradScaler's may have fallen to 0 in steps that it skips.
                _put(self._scale, 1 if self._device == HOST and self._veto else scale)
            taken = self._gradients.take(grads, self._choices.settled)
            taken.mark()
            self._engine.step(taken.arrays)
            for grad in taken.unreached:
                grad.zero_()


def _as_they_are(tensors: list[Any]) -> list[Any]:
    return tensors


def _put(target: Tensor, number: Any) -> None:
    """Without a wait, where the target is on a GPU."""
    if isinstance(number, Tensor) and not number.is_cpu:
        target.copy_(number.reshape(()))
    else:
        target.fill_(float(number))
