"""The engine for the parameters on one device. It is thrown away when it no longer fits them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import compress, count
from operator import ne
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import backends
from ..arrays.descriptors import ABSENT, HOST, Descriptors
from ..engine.by_key import PARTS, narrowed
from ..engine.edits import Edits
from ..engine.engine import Engine
from ..engine.parameters import Keyed, Parameters
from ..errors import CaptureError
from ..options.table import SAME_IN_ALL_GROUPS, Key
from ..plan.settings import Settings
from . import shards
from .changes import StateTracker, TensorTracker, scans_for
from .entries import ParamInfo, Records
from .gradients import Gradients
from .options import ON_GPU, GroupValues
from .state import TensorStore, cupy_memory
from .tensors import device_number, has_memory, is_plain, is_steppable, layout_of, on_stream, view


class StepInputs(NamedTuple):
    """What a step takes beside the gradients."""

    groups: Sequence[Mapping[str, Any]]  #: torch's
    scale: Any  #: a number or a tensor
    found_inf: Tensor | None
    masks: Mapping[Tensor, Tensor] | None


class DeviceEngine:
    def __init__(
        self,
        infos: Sequence[ParamInfo],
        common: Settings,
        values: Sequence[GroupValues],
        backend: str | None,
        records: Records,
    ) -> None:
        self.infos, self._params, self._common = infos, [each.param for each in infos], common
        self._keys: list[list[Key]] = [[] for _ in values]  #: by group
        for each in infos:
            self._keys[each.group].append(each.key)
        self._local = shards.locals_of if any(map(shards.is_distributed, self._params)) else _as_they_are
        weights, rule = self._local(self._params), common.rule
        self.device, self._scans = device_number(weights[0]), scans_for(weights, backend != "numpy")
        self._gradients = Gradients(rule, infos, TensorTracker(len(infos), self._scans))
        self._gradients.follow([each.settings.options for each in values])
        with on_stream(self.device, cupy_memory) as stream:
            self._streams = {stream and stream.cuda_stream}
            self.store = store = TensorStore(backends.choose(backend, self.device, rule), infos, values, records)
            store.backend.get_ready_to_record()
            #: For each group whose rate is a GPU tensor: room for a copy, and where the engine reads it.
            self._rates = {n: store.new((), "float64") for n, each in enumerate(values) if each.lr is ON_GPU}
            self._rate_places: dict[int, object] = {}
            if common.switches.scaled:  # GradScaler's are other tensors in each step, and are copied here.
                self._scale, self._found_inf = store.new((), "float64").fill_(1), store.new((), "float32")
                store.grad_scale, store.found_inf = view(self._scale), view(self._found_inf)
            groups: list[dict[str, Any]]
            groups = [{"lr": 0.0} | self._options(n, each) | {"params": Keyed()} for n, each in enumerate(values)]
            for each, tensor in zip(infos, weights, strict=True):
                groups[each.group]["params"][each.key] = view(tensor)
            defaults = {name: getattr(common.options, name) for name in ("clip_norm", *SAME_IN_ALL_GROUPS)}
            self._engine = Engine(Parameters(common, groups, defaults, Edits()), store, None)
        self._weights = TensorTracker(len(infos), self._scans)
        _, self._layouts, self._addresses, _ = self._weights.describe(weights, _describe_weights)
        self.take_note()

    def _options(self, number: int, values: GroupValues) -> dict[str, Any]:
        """A group's options as the engine takes them. A learning rate on a GPU is left to `step`."""
        own = {name: x for name, x in vars(values.settings.options).items() if name not in SAME_IN_ALL_GROUPS}
        if own["clip_scope"] == "global":
            del own["clip_norm"]
        own |= {name: narrowed(name, own[name], self._keys[number]) for name in PARTS}
        return own if values.lr is ON_GPU else own | {"lr": values.lr}

    def overwrite(self, name: str, written: Mapping[int, Any]) -> bool:
        """As `Updates.overwrite`."""
        was_on_gpu = name == "lr" and not self._rates.keys().isdisjoint(written)
        return not was_on_gpu and self._engine.updates.overwrite(name, written)

    def edit(self, values: Sequence[GroupValues], edited: Iterable[int]) -> None:
        for number in edited:
            self._engine.params.groups[number].view.update(self._options(number, values[number]))
        self._gradients.follow([each.settings.options for each in values])
        with on_stream(self.device, cupy_memory):  # It reads tensors that are new among the options.
            self._engine.refresh()

    def take_note(self, new_copies: bool = False) -> None:
        """Record where the state tensors lie, to notice when they move."""
        store, self.store.entered = self.store, False
        if new_copies:
            store.place_counts()
        lent = store.count_copies  # The caller has their memory too, and could move it, as `share_memory_` does.
        entries = [each.entry for each in self.infos]
        self._state = StateTracker(entries, {"step", *store.arrays}, self._local, lent, self._scans)

    def follow(self) -> bool:
        """Take up weights that have only moved. False if anything else has changed about where the engine writes."""
        weights, layouts, addresses, _ = self._weights.describe(self._local(self._params), _describe_weights)
        if (layouts is not self._layouts and layouts != self._layouts) or not self._state.finds_unchanged():
            return False
        if addresses != self._addresses and (moved := list(compress(count(), map(ne, addresses, self._addresses)))):
            if not all(has_memory(weights[at]) for at in moved):
                return False
            self._engine.rebind({at: (view(weights[at], layout=layouts[at]), addresses[at]) for at in moved})
        self._layouts, self._addresses = layouts, addresses
        return True

    def step(self, grads: list[Any], given: StepInputs) -> object:
        """Take a step. During a capture, return what the graph reads, which must stay alive."""
        if self.device == HOST:
            return self._step(grads, given, self._engine.step)
        with on_stream(self.device, cupy_memory) as stream:
            if stream.cuda_stream not in self._streams:
                # torch would reuse these, once they are freed, without waiting for a stream that did not make them.
                for tensor in self.store.own:
                    tensor.record_stream(stream)
                self._streams.add(stream.cuda_stream)
            if not self.store.backend.capturing():
                return self._step(grads, given, self._engine.step)
            for name in ("lr", "grad_scale"):
                if any(isinstance(group.get(name), Tensor) and group[name].is_cpu for group in given.groups):
                    raise CaptureError(
                        f"{name}: expected a number or a GPU tensor, since a CUDA graph cannot read the CPU's"
                    )
            return self._step(grads, given, self._engine.record)

    def _step(self, grads: list[Any], given: StepInputs, take: Callable[[Descriptors], object]) -> object:
        groups, scale, found_inf, masks = given
        for number in self._rates:
            self._take_rate(number, groups[number]["lr"])
        if self._common.switches.scaled:
            _put(self._found_inf, 0 if found_inf is None else found_inf)
            # The host checks a scale, and GradScaler's may have fallen to 0 in steps that it skips.
            _put(self._scale, 1 if self.device == HOST and self._found_inf else scale)
        arrays, written, unreached, _temporaries = self._gradients.take(grads, masks)
        torch.autograd.graph.increment_version(written)
        if self._common.rule.transform:  # Its products keep their dtype.
            take = torch.autocast("cpu" if self.device == HOST else "cuda", enabled=False)(take)
        program = take(arrays)
        for grad in unreached:
            grad.zero_()
        return program

    def _take_rate(self, number: int, lr: Tensor) -> None:
        """A kernel reads the caller's own tensor where it can, which saves a launch for each group."""
        if (lr.data_ptr(), lr.dtype, lr.is_neg()) == self._rate_places.get(number):
            return
        if not (lr.dtype in (torch.float32, torch.float64) and device_number(lr) == self.device and is_plain(lr)):
            _put(self._rates[number], lr)
            lr = self._rates[number]
        if (place := (lr.data_ptr(), lr.dtype, False)) != self._rate_places.get(number):
            self._engine.params.groups[number].view["lr"], self._rate_places[number] = view(lr), place


def _describe_weights(tensors: list[Tensor], positions: list[int]) -> Descriptors:
    """Describe weights. A tensor that a step cannot take counts as absent."""
    owners = [each if is_steppable(each) else None for each in tensors]
    layouts = [None if each is None else layout_of(each) for each in owners]
    return Descriptors(owners, layouts, [ABSENT if each is None else each.data_ptr() for each in owners])


def _as_they_are(tensors: list[Any]) -> list[Any]:
    return tensors


def _put(target: Tensor, number: Any) -> None:
    """Without a wait, where the target is on a GPU."""
    if isinstance(number, Tensor) and not number.is_cpu:
        target.copy_(number.reshape(()))
    else:
        target.fill_(float(number))
