"""The engine for the parameters on one device. It is thrown away when it no longer fits them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from itertools import compress, count
from operator import ne
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from .. import backends
from ..arrays.descriptors import ABSENT, HOST, Descriptors, Rows, Selection, c_order, describe, named
from ..arrays.tracking import Tracker
from ..backends.base import MOVED, STEPS, USED, Backend
from ..engine import Engine
from ..engine.entry import Entry
from ..engine.parameters import Group, Parameters
from ..engine.stages import RecordedStep, Step
from ..engine.state import StateStore, used_bit
from ..errors import CaptureError, errors_naming
from ..plan.operands import operands_of
from ..plan.settings import Settings
from ..rule import Options, Rule
from . import shards
from .counts import CountTables, HostCounts
from .entries import ParamInfo, TensorMemory, conform_all
from .options import ON_GPU, GroupValues
from .records import Records
from .tensors import (
    check_readable,
    check_steppable,
    device_number,
    empty,
    has_memory,
    is_plain,
    is_steppable,
    layout_of,
    on_stream,
    view,
)
from .tracking import StateTracker, TensorTracker, Views, scans_for


class StepInputs(NamedTuple):
    """What a step takes beside the gradients."""

    groups: Sequence[Mapping[str, Any]]  #: torch's
    scale: Any  #: a number or a tensor
    found_inf: Tensor | None
    masks: Mapping[Tensor, Tensor] | None


class DeviceEngine:
    """Makes an engine of torch's tensors, and hands it their gradients."""

    def __init__(
        self,
        infos: Sequence[ParamInfo],
        common: Settings,
        values: Sequence[GroupValues],
        backend: str | None,
        records: Records,
    ) -> None:
        self.infos, self._params, self._common, self._records = infos, [x.param for x in infos], common, records
        self._local = shards.locals_of if any(map(shards.is_distributed, self._params)) else _as_they_are
        weights, rule = self._local(self._params), common.rule
        self.device, self._scans = device_number(weights[0]), scans_for(weights, backend != "numpy")
        self._gradients = Gradients(rule, infos, TensorTracker(len(infos), self._scans))
        self._gradients.follow([each.settings.options for each in values])
        self._tensors: list[Tensor] = []  #: what the engine reads beside weights, gradients and state
        with on_stream(self.device) as stream:
            self._streams = {stream and stream.cuda_stream}
            conform_all(infos, [each.settings for each in values], records)
            memory = TensorMemory(rule, backends.choose(backend, self.device, rule))
            memory.backend.get_ready_to_record()
            params, sizes = Parameters(rule, self.device), Counter(each.group for each in infos)
            params.add_arrays([(each.key, view(tensor)) for each, tensor in zip(infos, weights, strict=True)])
            for number, each in enumerate(values):
                first = len(params.group_of)
                params.add_group(self._group(params, number, range(first, first + sizes[number]), each))
            self.engine = Engine(params, StateStore(memory, [Entry(memory, x.param, x.entry) for x in infos]))
            self._share_counts()
            self._share_numbers(values)
        if self.device != HOST or rule.transform:
            self.engine.active = partial(_active, memory.backend, bool(rule.transform))
        self._weights = TensorTracker(len(infos), self._scans)
        _, self._layouts, self._addresses, _ = self._weights.describe(weights, _describe_weights)
        self.watch_state(new_copies=True)

    def _group(self, params: Parameters, number: int, positions: range, values: GroupValues) -> Group:
        """Check a group's options against its parameters. A learning rate on a GPU is left to `check`."""
        earlier = params.groups[number] if number < len(params.groups) else None
        lr = (earlier.options.lr if earlier else 0.0) if values.lr is ON_GPU else values.lr
        with errors_naming(f"param_groups[{number}]"):
            return Group(params, positions, values.settings, lr, self._common.switches, values.per_parameter, earlier)

    def _new(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        self._tensors.append(empty(c_order(shape, named(dtype), self.device)))
        return self._tensors[-1]

    def _share_counts(self) -> None:
        """Give the engine its table of counts, from those in the entries."""
        records, store, entries = self._records, self.engine.state, [each.entry for each in self.infos]
        counts, numbers = np.zeros((len(entries), 2), np.int64), HostCounts.of(entries)
        unmoved = records.copies.unmoved(entries, numbers)
        for at, entry in enumerate(entries):
            counts[at, STEPS] = steps = numbers[entry.get("step", 0)]
            if steps:
                counts[at, USED] = sum({used_bit(name) for name in store.entries[at].names})
            has_moved = not unmoved[at] if records.copies.of(entry) else steps
            counts[at, USED] |= MOVED if has_moved else 0
            if (rows := records.copies.note_of(entry).fresh_rows) is not None and not records.graphs:
                store.fresh_rows[at] = view(rows, keep=True)
        ids = [*map(id, self._params)]
        self._tables = tables = records.graphs.tables_for(ids, self.device) or CountTables(
            ids, self._new(counts.shape, "int64"), self._new((len(ids), 2, 2), "int64")
        )
        store.counts = view(tables.counts.copy_(torch.from_numpy(counts), non_blocking=True))
        store.count_places = view(tables.places)
        for at in compress(count(), unmoved):
            records.copies.note(entries[at], counts=(tables.counts, at))

    def _share_numbers(self, values: Sequence[GroupValues]) -> None:
        """Give the engine views of the tensors that hold its outcome, its scale and the rule's global state."""
        records, store = self._records, self.engine.state
        store.first_indices = {at: shards.first_index(param) for at, param in enumerate(self._params)}
        if self.device not in records.outcomes:
            records.outcomes[self.device] = self._new((), "float64").zero_(), self._new((), "bool").zero_()
        grad_norm, skipped = records.outcomes[self.device]
        store.outcome = view(grad_norm), view(skipped)
        if store.rule.global_states and records.global_state.tensor is not None:
            self._tensors.append(records.global_state.tensor)
            store.global_state = view(records.global_state.tensor)
        #: For each group whose rate is a GPU tensor: room for a copy, and where the engine reads it.
        self._rates = {n: self._new((), "float64") for n, each in enumerate(values) if each.lr is ON_GPU}
        self._rate_places: dict[int, object] = {}
        if self._common.switches.scaled:  # GradScaler's are other tensors in each step, and are copied here.
            self._scale, self._found_inf = self._new((), "float64").fill_(1), self._new((), "float32")
            self.engine.params.put_scale(view(self._scale))
            store.found_inf = view(self._found_inf)

    def overwrite(self, name: str, written: Mapping[int, Any]) -> bool:
        """Give some groups a new number for an option. False, with nothing changed, if it takes more than that."""
        was_on_gpu = name == "lr" and not self._rates.keys().isdisjoint(written)
        return not was_on_gpu and self.engine.params.overwrite(name, written) is not None

    def edit(self, values: Sequence[GroupValues], edited: Iterable[int]) -> None:
        """Take some groups' new options."""
        self._gradients.follow([each.settings.options for each in values])
        params = self.engine.params
        with on_stream(self.device):  # It reads tensors that are new among the options.
            for number in edited:
                self.engine.put_group(
                    number, self._group(params, number, params.groups[number].positions, values[number])
                )

    def watch_state(self, new_copies: bool = False) -> None:
        """Record where the state's tensors lie, to notice when they move."""
        entries = [each.entry for each in self.infos]
        if (
            new_copies
        ):  # The caller has the memory of the counts' copies too, and could move it, as `share_memory_` does.
            self._count_copies = self._tables.place(entries, self._records.count_copies)
        names = {"step", *operands_of(self._common.rule).kept}
        self._state = StateTracker(entries, names, self._local, self._count_copies, self._scans)

    def follow(self) -> bool:
        """Follow weights that have only moved. False if anything else has changed about where the engine writes."""
        weights, layouts, addresses, _ = self._weights.describe(self._local(self._params), _describe_weights)
        if (layouts is not self._layouts and layouts != self._layouts) or not self._state.finds_unchanged():
            return False
        if addresses != self._addresses and (moved := list(compress(count(), map(ne, addresses, self._addresses)))):
            if not all(has_memory(weights[at]) for at in moved):
                return False
            self.engine.rebind({at: (view(weights[at], layout=layouts[at]), addresses[at]) for at in moved})
        self._layouts, self._addresses = layouts, addresses
        return True

    def check(self, grads: list[Any], given: StepInputs, stream: Any) -> Step:
        """Take a step's first stage, within `engine.active()`, which gives torch's `stream`."""
        groups, scale, found_inf, masks = given
        if stream and stream.cuda_stream not in self._streams:
            # torch would reuse these, once they are freed, without waiting for a stream that did not make them.
            for tensor in self._tensors:
                tensor.record_stream(stream)
            self._streams.add(stream.cuda_stream)
        if capturing := self.engine.backend.capturing():
            _check_capturable(groups)
        for number in self._rates:
            self._take_rate(number, groups[number]["lr"])
        if self._common.switches.scaled:
            _put(self._found_inf, 0 if found_inf is None else found_inf)
            # The host checks a scale, and GradScaler's may have fallen to 0 in steps that it skips.
            _put(self._scale, 1 if self.device == HOST and self._found_inf else scale)
        arrays, written, self._unreached, self._temporaries = self._gradients.take(grads, masks)
        torch.autograd.graph.increment_version(written)
        try:
            return self.engine.check_for_recording(arrays) if capturing else self.engine.check(arrays)
        finally:
            if self.engine.state.made:
                self._note_new_state()

    def _note_new_state(self) -> None:
        records, store = self._records, self.engine.state
        for at, names in store.made.items():
            *_, param, entry = self.infos[at]
            if store.rule.copies & entry.keys() <= {*names}:  # It had no copy of its weights before.
                records.copies.note(entry, whole=True, counts=(self._tables.counts, at))
            records.resizing.note(store.rule, param, entry)
        store.made = {}
        self.watch_state(new_copies=True)

    def finish(self, step: Step) -> None:
        """Do what is left after a step was written."""
        for grad in self._unreached:
            grad.zero_()
        self._unreached = self._temporaries = ()
        if type(step) is RecordedStep:
            self.engine.state.fresh_rows.clear()  # Replays move them unseen.
            for each in self.infos:
                self._records.copies.note(each.entry, fresh_rows=None)
            counts = [each.entry["step"] for each in self.infos if "step" in each.entry]
            self._records.graphs.keep(step.program, self._tables, self._tensors, counts)

    def _take_rate(self, number: int, lr: Tensor) -> None:
        """A kernel reads the caller's own tensor where it can, which saves a launch for each group."""
        if (lr.data_ptr(), lr.dtype, lr.is_neg()) == self._rate_places.get(number):
            return
        if not (lr.dtype in (torch.float32, torch.float64) and device_number(lr) == self.device and is_plain(lr)):
            _put(self._rates[number], lr)
            lr = self._rates[number]
        if (place := (lr.data_ptr(), lr.dtype, False)) != self._rate_places.get(number):
            params, self._rate_places[number] = self.engine.params, place
            params.put_group(number, params.groups[number].with_values({"lr": view(lr)}, params))


@contextmanager
def _active(backend: Backend, has_products: bool) -> Iterator[Any]:
    """The context of an engine's stages: torch's current stream, and for a transform no autocast."""
    kind = "cpu" if backend.device == HOST else "cuda"
    with (
        backend.active() if backend.device == HOST else on_stream(backend.device) as stream,
        torch.autocast(kind, enabled=False) if has_products else nullcontext(),
    ):
        yield stream


def _check_capturable(groups: Sequence[Mapping[str, Any]]) -> None:
    for name in ("lr", "grad_scale"):
        if any(isinstance(group.get(name), Tensor) and group[name].is_cpu for group in groups):
            raise CaptureError(f"{name}: expected a number or a GPU tensor, since a CUDA graph cannot read the CPU's")


def _describe_weights(tensors: list[Tensor], positions: list[int]) -> Descriptors:
    """Describe weights. A tensor that a step cannot take counts as absent."""
    owners = [each if is_steppable(each) else None for each in tensors]
    layouts = [None if each is None else layout_of(each) for each in owners]
    return Descriptors(owners, layouts, [ABSENT if each is None else each.data_ptr() for each in owners])


def _as_they_are(tensors: list[Any]) -> list[Any]:
    return tensors


def _put(target: Tensor, number: Any) -> None:
    """Write a number into a 0-d tensor, without a wait where that is on a GPU."""
    if isinstance(number, Tensor) and not number.is_cpu:
        target.copy_(number.reshape(()))
    else:
        target.fill_(float(number))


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
