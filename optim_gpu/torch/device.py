"""The engine for the parameters on one device. It is thrown away when it no longer fits them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import compress, count, repeat
from operator import is_, ne
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import backends
from ..arrays.descriptors import ABSENT, Descriptors, Rows, Selection, describe
from ..arrays.dtypes import named
from ..arrays.layouts import HOST, c_order
from ..backends.base import MOVED, STEPS, USED, Backend
from ..engine import Engine
from ..engine.entry import Entry
from ..engine.parameters import Group, Parameters
from ..engine.stages import RecordedStep, Step
from ..engine.state import StateStore, used_bit
from ..errors import CaptureError, errors_naming
from ..options import Switches
from ..plan.operands import operands_of
from . import shards
from .counts import CountTables, HostCounts
from .entries import Param, conform_all
from .exchange import shard_of_matrices
from .memory import TensorMemory
from .options import ON_GPU, GroupValues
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
        params: Sequence[Param],
        values: Sequence[GroupValues],
        common: Switches,
        backend: str | None,
        shares_norm: bool,
        ns_group: Any = None,
    ) -> None:
        """`common` is on in all groups. With `shares_norm`, steps pause for other engines' sums of squares."""
        self._params, self._common, self._records = params, common, params[0].records
        self._tensors, rule = [each.tensor for each in params], params[0].settings.rule
        self._is_distributed = any(map(shards.is_distributed, self._tensors))
        weights = self._local(self._tensors)
        self.device, self._scans = device_number(weights[0]), scans_for(weights, backend != "numpy")
        self._buffers: list[Tensor] = []  #: what the engine reads beside weights, gradients and state
        self.checked_step: Step | None = None  #: between `check` and `finish`, if there are gradients
        with on_stream(self.device) as stream:
            self._streams = {stream and stream.cuda_stream}
            conform_all(params)
            memory = TensorMemory(rule, backends.choose(backend, self.device, rule))
            memory.backend.get_ready_to_record()
            arrays, sizes = Parameters(rule, self.device), Counter(each.group for each in params)
            arrays.add_arrays([(each.key, view(tensor)) for each, tensor in zip(params, weights, strict=True)])
            if rule.transform:
                found = (shard_of_matrices(each.tensor, ns_group, each.label) for each in params)
                arrays.shards = {at: shard for at, shard in enumerate(found) if shard.cuts}
            for number, each in enumerate(values):
                first = len(arrays.group_of)
                arrays.add_group(self._group(arrays, number, range(first, first + sizes[number]), each))
            self.engine = Engine(arrays, StateStore(memory, [Entry(memory, x.tensor, x.entry) for x in params]))
            self._share_counts()
            self._share_numbers(values)
        self.engine.join_shards = shards.joining_sums(self._tensors)
        self.engine.combined = shares_norm or self.engine.join_shards is not None
        if self.device != HOST or rule.transform:
            self.engine.stage_context = partial(_active, memory.backend, bool(rule.transform))
        self._weights, self._grads = TensorTracker(len(params), self._scans), TensorTracker(len(params), self._scans)
        _, self._layouts, self._addresses, _ = self._weights.describe(weights, _describe_weights)
        self.watch_state()

    def _local(self, tensors: list[Any]) -> list[Any]:
        return shards.locals_of(tensors) if self._is_distributed else tensors

    def _group(self, arrays: Parameters, number: int, positions: range, values: GroupValues) -> Group:
        """Check a group's options against its parameters. A learning rate on a GPU is left to `check`."""
        earlier = arrays.groups[number] if number < len(arrays.groups) else None
        lr = values.lr
        if lr is ON_GPU:
            lr = earlier.options.lr if earlier else 0.0
        with errors_naming(f"param_groups[{number}]"):
            return Group(arrays, positions, values.settings, lr, self._common, values.per_parameter, earlier)

    def _new(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        self._buffers.append(empty(c_order(shape, named(dtype), self.device)))
        return self._buffers[-1]

    def _share_counts(self) -> None:
        """Give the engine its table of counts, from those in the entries."""
        records, store, entries = self._records, self.engine.state, [each.entry for each in self._params]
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
        ids = [*map(id, self._tensors)]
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
        store.first_indices = dict(enumerate(map(shards.first_index, self._tensors)))
        if self.device not in records.outcomes:
            grad_norm, skipped = self._new((), "float64").zero_(), self._new((), "bool").zero_()
            records.outcomes[self.device] = {"grad_norm": grad_norm, "skipped": skipped}
        self._outcome = records.outcomes[self.device]
        store.outcome = view(self._outcome["grad_norm"]), view(self._outcome["skipped"])
        if records.global_state.tensor is not None:
            self._buffers.append(records.global_state.tensor)
            store.global_state = view(records.global_state.tensor)
        #: For each group whose rate is a GPU tensor: room for a copy, and where the engine reads it.
        self._rates = {n: self._new((), "float64") for n, each in enumerate(values) if each.lr is ON_GPU}
        self._rate_places: dict[int, object] = {}
        if self._common.scaled:  # GradScaler's are other tensors in each step, and are copied here.
            self._scale, self._found_inf = self._new((), "float64").fill_(1), self._new((), "float32")
            self.engine.params.put_scale(view(self._scale))
            store.found_inf = view(self._found_inf)

    def overwrite(self, name: str, written: Mapping[int, Any]) -> bool:
        """Give some groups a new number for an option. Return False, with nothing changed, if it takes more."""
        was_on_gpu = name == "lr" and not self._rates.keys().isdisjoint(written)
        return not was_on_gpu and self.engine.params.overwrite(name, written) is not None

    def put_groups(self, edited: Mapping[int, GroupValues]) -> None:
        """Take the new options of the groups with these numbers."""
        arrays = self.engine.params
        with on_stream(self.device):  # It reads tensors that are new among the options.
            for number, values in edited.items():
                self.engine.put_group(number, self._group(arrays, number, arrays.groups[number].positions, values))

    def watch_state(self) -> None:
        """Record where the state's tensors lie, to notice when they move."""
        entries, names = [each.entry for each in self._params], {"step", *operands_of(self.engine.rule).kept}
        # The caller has the memory of the counts' copies too, and could move it, as `share_memory_` does.
        count_copies = self._tables.place(entries, self._records.count_copies)
        self._state = StateTracker(entries, names, self._is_distributed, count_copies, self._scans)

    def still_fits(self) -> bool:
        """Follow weights that have only moved. Return False after any other change to where the engine writes."""
        if not self._state.finds_unchanged():  # first, so that the weights are still in the cache for `check`
            return False
        weights, layouts, addresses, _ = self._weights.describe(self._local(self._tensors), _describe_weights)
        if layouts is not self._layouts and layouts != self._layouts:
            return False
        if addresses != self._addresses and (moved := list(compress(count(), map(ne, addresses, self._addresses)))):
            if not all(has_memory(weights[at]) for at in moved):
                return False
            self.engine.rebind({at: (view(weights[at], layout=layouts[at]), addresses[at]) for at in moved})
        self._layouts, self._addresses = layouts, addresses
        return True

    def check(self, given: StepInputs, stream: Any, grads: list[Any] | None = None) -> None:
        """Take a step's first stage, within `engine.stage_context()`, which gives torch's `stream`.

        It sets `checked_step`. By default the gradients are the parameters' own.
        """
        grads = grads or [tensor.grad for tensor in self._tensors]
        if all(map(is_, grads, repeat(None))):
            return
        if self._common.measured:
            self._records.outcome = self._outcome
        if stream and stream.cuda_stream not in self._streams:
            # torch would reuse these, once they are freed, without waiting for a stream that did not make them.
            for tensor in self._buffers:
                tensor.record_stream(stream)
            self._streams.add(stream.cuda_stream)
        if capturing := self.engine.backend.capturing():
            _check_capturable(given.groups)
        for number in self._rates:
            self._take_rate(number, given.groups[number]["lr"])
        if self._common.scaled:
            _put(self._found_inf, 0 if given.found_inf is None else given.found_inf)
            # The host checks a scale, and GradScaler's may have fallen to 0 in steps that it skips.
            _put(self._scale, 1 if self.device == HOST and self._found_inf else given.scale)
        arrays = self._take_gradients(grads, given.masks)
        try:
            self.checked_step = self.engine.check_for_recording(arrays) if capturing else self.engine.check(arrays)
        finally:
            if self.engine.state.made:
                self._note_new_state()

    def _take_rate(self, number: int, lr: Tensor) -> None:
        """Have the kernel read a group's rate: from the caller's own tensor where it can, which saves a launch."""
        if (lr.data_ptr(), lr.dtype, lr.is_neg()) == self._rate_places.get(number):
            return
        if not (lr.dtype in (torch.float32, torch.float64) and device_number(lr) == self.device and is_plain(lr)):
            _put(self._rates[number], lr)
            lr = self._rates[number]
        if (place := (lr.data_ptr(), lr.dtype, False)) != self._rate_places.get(number):
            arrays, self._rate_places[number] = self.engine.params, place
            arrays.put_group(number, arrays.groups[number].with_values({"lr": view(lr)}, arrays))

    def _take_gradients(self, given: list[Any], masks: Mapping[Tensor, Tensor] | None) -> Descriptors:
        """Describe the gradients, and raise the version counters of the tensors that the step will write."""
        self._temporaries: list[Tensor] = []  #: what must stay alive until the step is written
        self._unreached: list[Tensor] = []  #: gradients to zero, which the engine sees only as copies or as values
        grads = given
        if self._is_distributed:
            pairs = zip(given, self._params, strict=True)
            grads = [g if g is None else shards.local(shards.placed_like(g, p.tensor, p.label)) for g, p in pairs]
        owners, layouts, addresses, rows = self._grads.describe(grads, self._describe_gradients)
        if masks:
            by_id = {id(tensor): mask for tensor, mask in masks.items()}
            places = compress(enumerate(map(id, self._tensors)), layouts)
            rows = {**rows, **{at: _selection(by_id[key]) for at, key in places if key in by_id}}
        written = self._tensors if all(layouts) else list(compress(self._tensors, layouts))
        if self._is_distributed:
            written = written + shards.locals_of(written)
        if zeroes := self.engine.cache.zeroed_if_any:
            zeroed = [at for at in compress(count(), zeroes) if layouts[at]]
            written = written + [given[at] for at in zeroed]
            copied = [at for at in zeroed if owners[at] is not given[at]]
            self._unreached = [given[at] for at in copied if owners[at] is not shards.local(given[at])]
        torch.autograd.graph.increment_version(written)
        return Descriptors(Views(owners), layouts, addresses, rows)

    def _describe_gradients(self, grads: list[Tensor], positions: list[int]) -> Descriptors:
        """Check and describe the gradients whose layouts are new. A dense one's owner is its tensor."""
        described, selections = [], {}
        for number, (grad, at) in enumerate(zip(grads, positions, strict=True)):
            grad, label = shards.waited_for(grad), f"gradient of {self._params[at].label}"
            # In torch, momentum goes on moving the other rows. Some rules need whole arrays.
            momentum = getattr(self.engine.params.group_at(at).options, "momentum", 0)
            if grad.is_sparse and grad.sparse_dim() == 1 and self.engine.rule.steps_rows_apart and not momentum:
                self._temporaries.append(grad := _with_a_row(grad))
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

    def _note_new_state(self) -> None:
        records, store = self._records, self.engine.state
        for at, names in store.made.items():
            param = self._params[at]
            if store.rule.copies & param.entry.keys() <= {*names}:  # It had no copy of its weights before.
                records.copies.note(param.entry, whole=True, counts=(self._tables.counts, at))
            records.resizing.note(param.tensor, param.entry)
        store.made = {}
        self.watch_state()

    def finish(self) -> None:
        """Do what is left after the step was written, and let go of its gradients."""
        for grad in self._unreached:
            grad.zero_()
        if type(self.checked_step) is RecordedStep:
            self.engine.state.fresh_rows.clear()  # Replays move them unseen.
            for each in self._params:
                self._records.copies.note(each.entry, fresh_rows=None)
            counts = [each.entry["step"] for each in self._params if "step" in each.entry]
            self._records.graphs.keep(self.checked_step.program, self._tables, self._buffers, counts)
        self.checked_step, self._unreached, self._temporaries = None, [], []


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


def _put(target: Tensor, number: Any) -> None:
    """Write a number into a 0-d tensor, without a wait where that is on a GPU."""
    if isinstance(number, Tensor) and not number.is_cpu:
        target.copy_(number.reshape(()))
    else:
        target.fill_(float(number))


def check_masks(masks: object, params: Sequence[Tensor]) -> None:
    if not isinstance(masks, Mapping):
        raise TypeError(f"masks: expected a dict by parameter, found {type(masks).__name__}")
    known = {*map(id, params)} if masks else ()
    for param, mask in masks.items():
        if id(param) not in known:
            raise ValueError(f"masks: expected this optimizer's tensors as keys, found another {type(param).__name__}")
        if not (isinstance(mask, Tensor) and mask.dtype == torch.bool and is_plain(mask)):
            found = getattr(mask, "dtype", type(mask).__name__)
            raise TypeError(f"masks: expected strided tensors of bool, found {found}")
        as_rows = getattr(param.grad, "is_sparse", False) and param.grad.sparse_dim() == 1
        if shards.is_distributed(param) or shards.is_flattened(param) or as_rows:
            raise ValueError("masks: expected them for whole parameters with dense gradients, found one for another")


def _selection(mask: Tensor) -> Selection:
    return Selection(view(mask), layout_of(mask), mask.data_ptr(), unique=True, masks=True)


def _with_a_row(grad: Tensor) -> Tensor:
    """Give an empty sparse gradient one row that the engine passes over, so that its step counts, as in torch."""
    if grad._nnz():
        return grad
    nowhere, zeros = grad._indices().new_full((1, 1), -1), grad._values().new_zeros(1, *grad.shape[1:])
    return torch.sparse_coo_tensor(nowhere, zeros, grad.shape, is_coalesced=True, check_invariants=False)
