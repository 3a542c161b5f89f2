"""Keeps the engine's state in the tensors of torch's `optimizer.state`, which stays the truth about it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import compress, count
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..arrays.descriptors import Array, Descriptors, Layout, c_order, computed, named
from ..backends.base import MOVED, STEPS, USED, Backend, in_every_part
from ..engine.state import StateStore, used_bit
from ..engine.storage import needed_names
from ..formats import Compensated, decoded, stored_as
from ..plan.settings import Settings
from ..rule import REMAINDER, SCALES
from . import shards, tensors
from .counts import HostCounts
from .entries import ParamInfo, Records, as_entered, check_loaded, conformed, entered_layouts, follow_resizing, paired
from .graphs import CountTables
from .options import GroupValues
from .tensors import empty, numpy_dtype, state_view, torch_dtype, view


class TensorStore(StateStore):
    """A store whose arrays are views of the tensors in `optimizer.state`, where it also puts new state."""

    exposed = False

    def __init__(
        self, backend: Backend, infos: Sequence[ParamInfo], values: Sequence[GroupValues], records: Records
    ) -> None:
        super().__init__(rule := values[0].settings.rule, backend, None)
        self._infos, self._records, self._made = infos, records, dict[tuple[str, int], Tensor]()
        self.entered = True  #: since its owner last looked
        self.own: list[Tensor] = []  #: what `new` has made
        _conform_all(infos, values, records)
        counts, numbers = np.zeros((len(infos), 2), np.int64), HostCounts.of(each.entry for each in infos)
        unmoved = records.copies.unmoved([each.entry for each in infos], numbers)
        for at, (*_, entry) in enumerate(infos):
            begun = bool(numbers[entry.get("step", 0)])
            for name in entry.keys() & self.arrays.keys():
                self.arrays[name][at] = state_view(name, shards.local(entry[name]))
                counts[at, USED] |= used_bit(name) * begun
            counts[at, STEPS] = numbers[entry.get("step", 0)]
            counts[at, USED] |= MOVED * (not unmoved[at] if records.copies.of(entry) else begun)
            if (rows := records.copies.note_of(entry).fresh_rows) is not None and not records.graphs:
                self.fresh_rows[at] = view(rows, keep=True)
        params = [id(each.param) for each in infos]
        self._tables = tables = records.graphs.tables_for(params, backend.device) or CountTables(
            params, self.new(counts.shape, "int64"), self.new((len(infos), 2, 2), "int64")
        )
        self.counts = view(tables.counts.copy_(torch.from_numpy(counts), non_blocking=True))
        self.count_places = view(tables.places)
        for at in compress(count(), unmoved):
            records.copies.note(infos[at].entry, counts=(tables.counts, at))
        self.place_counts()
        if backend.device not in records.outcomes:
            records.outcomes[backend.device] = self.new((), "float64").zero_(), self.new((), "bool").zero_()
        grad_norm, skipped = records.outcomes[backend.device]
        self.outcome = view(grad_norm), view(skipped)
        self.first_indices = {at: shards.first_index(each.param) for at, each in enumerate(infos)}
        if rule.global_states and records.global_state.tensor is not None:
            self.own.append(records.global_state.tensor)
            self.global_state = view(records.global_state.tensor)

    @staticmethod
    def convert(array: Array) -> Tensor:
        """By its bits, since not every library hands over bfloat16."""
        with torch.inference_mode(False):  # The stack outlives the mode of the step that made it.
            return tensors.tensor_over(array.view(f"int{8 * array.itemsize}")).view(torch_dtype(array.dtype))

    def new(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        self.own.append(empty(c_order(shape, named(dtype), self.backend.device)))
        return self.own[-1]

    def place_counts(self) -> None:
        """Tell the steps where each count lies, and the copy of it that a `state_dict` holds."""
        self.count_copies = self._tables.place([each.entry for each in self._infos], self._records.count_copies)

    def keep_for_a_graph(self, program: object) -> None:
        counts = [each.entry["step"] for each in self._infos if "step" in each.entry]
        self.fresh_rows.clear()  # Replays move them unseen.
        for each in self._infos:
            self._records.copies.note(each.entry, fresh_rows=None)
        self._records.graphs.keep(program, self._tables, self.own, counts)

    def allocate(self, name: str, layouts: Mapping[int, Layout], value: float, params: Descriptors) -> dict[int, Array]:
        made = {}
        for at, layout in layouts.items():
            self._made[name, at] = empty(paired(layout))
            made[at] = state_view(name, self._made[name, at])
            made[at].fill(in_every_part(value, layout[2]))
        return made

    def provide(self, params: Descriptors, stepped: Mapping[int, Settings]) -> Descriptors:
        used = super().provide(params, stepped)
        uncounted = {at for at in stepped if "step" not in self._infos[at].entry}
        for at in stepped:
            *_, param, entry = self._infos[at]
            new = {"step": empty(c_order((), named("int64"), self.backend.device)).zero_()} if at in uncounted else {}
            for name in [name for name in self.arrays if (name, at) in self._made]:
                new[name] = as_entered(name, self._made.pop((name, at)), param, self.rule)
            had_copies = self._records.copies.of(entry)
            entry.update(new)  # at once, so that Ctrl-C leaves no half of a state
            if not had_copies:
                self._records.copies.note(entry, whole=True, counts=(self._tables.counts, at))
            if new:
                self._records.resizing.note(self.rule, param, entry)
        if uncounted:
            self.place_counts()
        self.entered = True
        return used


def _conform_all(infos: Sequence[ParamInfo], values: Sequence[GroupValues], records: Records) -> None:
    """Bring the entries into the formats that a step takes, in place."""
    numbers, steps = HostCounts.of(each.entry for each in infos), set[int]()
    for each in infos:
        settings = values[each.group].settings
        follow_resizing(settings.rule, each, records)
        check_loaded(settings, each, each.entry, records)
        entry = conformed(settings, each, each.entry, records, numbers)
        if "step" in entry:
            if entry["step"].data_ptr() in steps:  # Each parameter advances its own.
                entry["step"] = entry["step"].clone()
            steps.add(entry["step"].data_ptr())
        each.entry.update(entry)
        for name in each.entry.keys() - entry.keys():
            del each.entry[name]
        records.copies.start_average(each.param, each.entry)


def full_precision(param: Tensor, remainder: Tensor | None) -> Tensor:
    """A copy of the weights in the precision of their steps, with the remainder added if it still fits them."""
    weights, remainder = shards.local(param.detach()), shards.local(remainder)
    tensors.check_readable(weights, "param")
    if remainder is None or weights.element_size() != 2 or remainder.shape[: weights.ndim] != weights.shape:
        return param.detach().to(torch_dtype(computed(numpy_dtype(param.dtype))), copy=True)
    tensors.check_readable(remainder, "the parameter's remainder")
    joined = decoded(Compensated(), tensors.on_host("weights", weights), tensors.on_host(REMAINDER, remainder))
    return shards.shard_of(torch.from_numpy(joined).to(weights.device), param)


def decoded_state(name: str, entry: Mapping[str, Any]) -> Tensor:
    tensors.check_readable(shards.local(stored := entry[name]), name)
    if stored.dtype != torch.int8:
        return stored.to(torch_dtype(computed(numpy_dtype(stored.dtype))), copy=True)
    codes, scales = (tensors.on_host(each, shards.local(entry[each])) for each in (name, name + SCALES))
    return shards.shard_of(torch.from_numpy(decoded(stored_as("int8"), codes, scales)).to(stored.device), stored)


def cupy_memory(device: int, size: int) -> Any:
    """An allocator for CuPy, so that the engine's tables and temporaries are torch's memory too."""
    import cupy

    tensor = empty(c_order((size,), named("uint8"), device))
    return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(tensor.data_ptr(), size, tensor, device), 0)


def step_on_meta(settings: Settings, info: ParamInfo) -> None:
    """A meta tensor has no values, so a step only makes its state and counts, as torch's does."""
    rule, needed = settings.rule, needed_names(settings.rule, settings.switches.states)
    for name, (shape, _, dtype, _) in entered_layouts(settings, info.param).items():
        if name in needed and name not in info.entry:
            tensor = torch.empty(shape, dtype=torch_dtype(dtype), device="meta")
            info.entry[name] = as_entered(name, tensor, info.param, rule)
    info.entry["step"] = info.entry.get("step", torch.tensor(0, device="cpu")) + 1
