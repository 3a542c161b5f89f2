"""The engine for the parameters on one device. It is thrown away when it no longer fits them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from .. import backends
from ..arrays.changes import Change
from ..arrays.descriptors import HOST
from ..engine.engine import Engine
from ..engine.groups import Edits
from ..engine.parameters import Keyed, Parameters
from ..options.table import SAME_IN_ALL_GROUPS
from ..plan.settings import Settings, StepValues
from . import shards
from .changes import StateTracker, TensorTracker
from .entries import ParamInfo, Records
from .gradients import Gradients
from .options import ON_GPU
from .state import TensorStore, cupy_memory
from .tensors import device_number, on_stream, view


class DeviceEngine:
    def __init__(
        self,
        infos: Sequence[ParamInfo],
        common: Settings,
        values: Sequence[StepValues],
        backend: str | None,
        records: Records,
    ) -> None:
        self.infos, self._params, self._common, self._values = infos, [each.param for each in infos], common, values
        self._local = shards.locals_of if any(map(shards.is_distributed, self._params)) else _as_they_are
        self._device, rule = device_number(shards.local(self._params[0])), common.rule
        self._gradients = Gradients(rule, infos)
        with on_stream(self._device, cupy_memory) as stream:
            self._streams = {stream and stream.cuda_stream}
            self.store = store = TensorStore(backends.choose(backend, self._device, rule), infos, values, records)
            # The engine reads numbers at fixed addresses, so each step copies torch's there.
            self._rates = {n: store.new((), "float64") for n, each in enumerate(values) if each.lr is ON_GPU}
            if common.switches.scaled:
                self._scale, self._found_inf = store.new((), "float64").fill_(1), store.new((), "float32")
                store.grad_scale, store.found_inf = view(self._scale), view(self._found_inf)
            groups = [self._options(n, each) | {"params": Keyed()} for n, each in enumerate(values)]
            for each in infos:
                groups[each.group]["params"][each.key] = view(shards.local(each.param))
            defaults = {name: getattr(common.options, name) for name in ("clip_norm", *SAME_IN_ALL_GROUPS)}
            parameters = Parameters.of(common, groups, defaults, Edits())
            store.positions = parameters.positions
            self._engine = Engine(parameters, store, None)
        self.take_note()

    def _options(self, number: int, values: StepValues) -> dict[str, Any]:
        """A group's, as the engine takes them."""
        lr = view(self._rates[number].zero_()) if number in self._rates else values.lr
        own = {name: x for name, x in vars(values.settings.options).items() if name not in SAME_IN_ALL_GROUPS}
        if own["clip_scope"] == "global":
            del own["clip_norm"]
        if isinstance(factors := own["lr_mult"], Mapping):
            keys = {each.key for each in self.infos if each.group == number}
            own["lr_mult"] = {key: factor for key, factor in factors.items() if key in keys}
        return own | {"lr": lr}

    def edit(self, values: Sequence[StepValues]) -> None:
        for number, (old, new) in enumerate(zip(self._values, values, strict=True)):
            group = self._engine.params.groups[number].view
            if old.settings is not new.settings and old.settings.options != new.settings.options:
                group.update(self._options(number, new))
            elif old.lr != new.lr:
                group.update(lr=new.lr)
        self._values = values
        self._engine.refresh()

    def take_note(self, new_copies: bool = False) -> None:
        """Of where the weights and the state lie."""
        store, self.store.entered = self.store, False
        if new_copies:
            store.place_counts()
        self._weights = TensorTracker(self._local(self._params))
        # The caller has these too, and could move them, as `share_memory_` does.
        lent = [*[store.grad_norm, store.skipped] * self._common.switches.measured, *store.count_copies]
        self._state = StateTracker([each.entry for each in self.infos], {"step", *store.arrays}, self._local, lent)

    def change(self) -> Change:
        """In where the engine would write."""
        return self._weights.change(self._weights.recognise(self._local(self._params))) or self._state.change()

    def step(self, grads: list[Any], groups: Sequence[Mapping[str, Any]], scale: Any, found_inf: Tensor | None) -> None:
        """`groups` is torch's. `scale` is a number or a tensor."""
        with on_stream(self._device, cupy_memory) as stream:
            if stream and stream.cuda_stream not in self._streams:
                # torch would reuse these, once they are freed, without waiting for a stream that did not make them.
                for tensor in self.store.own:
                    tensor.record_stream(stream)
                self._streams.add(stream.cuda_stream)
            for number, rate in self._rates.items():
                _put(rate, groups[number]["lr"])
            if self._common.switches.scaled:
                _put(self._found_inf, 0 if found_inf is None else found_inf)
                # The host checks a scale, and GradScaler's may have fallen to 0 in steps that it skips.
                _put(self._scale, 1 if self._device == HOST and self._found_inf else scale)
            gradients = self._gradients.take(grads, [each.settings.options for each in self._values])
            gradients.mark()
            self._engine.step(gradients.arrays)
            for grad in gradients.unreached:
                grad.zero_()


def _as_they_are(tensors: list[Any]) -> list[Any]:
    return tensors


def _put(target: Tensor, number: Any) -> None:
    """Without a wait, where the target is on a GPU."""
    if isinstance(number, Tensor) and not number.is_cpu:
        target.copy_(number.reshape(()))
    else:
        target.fill_(float(number))
