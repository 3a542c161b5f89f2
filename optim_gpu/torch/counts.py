"""The step counts: read on the host, as floats in a `state_dict`, and in the tables that kernels advance."""

from __future__ import annotations

import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..backends.base import USED
from ..errors import CaptureError
from ..options.checks import NUMBER_TYPES
from . import shards
from .tensors import is_capturing, is_plain, numpy_dtype


class HostCounts:
    """The values of some counts, which cost one synchronization for all those on a GPU."""

    def __init__(self, counts: Iterable[Any]) -> None:
        self._on_gpu = [x for x in counts if type(x) is Tensor and x.is_cuda and x.numel() == 1 and is_plain(x)]
        self._numbers: dict[int, Any] = {}
        alike = defaultdict(list)
        for count in self._on_gpu:
            alike[count.device, count.dtype].append(count)
        for tensors in alike.values():
            numbers = torch.stack([each.reshape(()) for each in tensors]).tolist()
            self._numbers.update(zip(map(id, tensors), numbers, strict=True))

    @classmethod
    def of(cls, entries: Iterable[Any]) -> HostCounts:
        return cls(entry.get("step") for entry in entries if isinstance(entry, Mapping))

    def __getitem__(self, count: Any) -> Any:
        """A count as a number. Anything but a tensor of one element is returned as it is."""
        if id(count) in self._numbers:
            return self._numbers[id(count)]
        return shards.local(count).item() if isinstance(count, Tensor) and count.numel() == 1 else count


@dataclass
class _Copy:
    given: Tensor  #: what a `state_dict` holds
    kept: Tensor  #: what steps write, on the count's device. `given` shares its memory
    count_version: int = 0  #: when the two last agreed
    lent: Tensor | None = None  #: what stands for `given` on the host
    entry: weakref.ref[OrderedDict[str, Any]] | None = None  #: the entry of a `state_dict` that has `lent`

    @property
    def shown(self) -> Tensor:
        return self.given if self.lent is None else self.lent


class CountAndCopy(NamedTuple):
    tensor: Tensor
    number: int
    copied: float


class CountCopies:
    """The floats that stand for integer counts in a `state_dict`, since torch's optimizers need floats.

    They are as live as torch's counts: steps advance them, and what is written into them can reach the counts.
    torch's optimizers would leave a GPU's on the GPU. So until the next step, the dict is lent a tensor on the host
    instead. That tensor then keeps its value, since `.cpu()` has put it into snapshots without copying it.
    """

    def __init__(self) -> None:
        self._by_count: Any = WeakIdKeyDictionary()
        #: All the copies share its version counter, so that one look tells whether any was written.
        self._counter = _new_counter()
        self._loan: Tensor | None = None  #: the same for the lent ones
        self._seen = 0
        self.has_new = False

    def with_copy(self, entry: dict[str, Any], number: int, on_host: bool) -> dict[str, Any]:
        """An entry for a `state_dict`, with a copy in place of its count."""
        count, dtype = entry["step"], float_for(number)
        copy = self._by_count.get(count)
        with torch.inference_mode(False):
            if copy is None or not is_plain(copy.kept) or (copy.kept.dtype, copy.kept.device) != (dtype, count.device):
                copy = self._by_count[count] = _Copy(self._counter.detach(), torch.empty_like(count, dtype=dtype))
                self.has_new = True
            copy.given.data, copy.count_version = copy.kept.fill_(number), version(count)
            if not (on_host and count.is_cuda):
                return entry | {"step": copy.given}
            if self._loan is None:
                self._loan = _new_counter()
            copy.lent = self._loan.detach()
            copy.lent.data = torch.full(count.shape, number, dtype=dtype, device="cpu")
        saved = OrderedDict(entry, step=copy.lent)  # A plain dict takes no weak reference.
        copy.entry = weakref.ref(saved)
        return saved

    def end_loan(self) -> None:
        """Put the live copies into a `state_dict` that is still held, before the counts change. It launches nothing."""
        if self._loan is None:
            return
        for copy in self._by_count.values():
            if copy.entry and (entry := copy.entry()) and entry.get("step") is copy.lent:
                entry["step"] = copy.given
            copy.lent = copy.entry = None
        self._loan, self._seen = None, self._counter._version

    def kept_beside(self, count: Tensor) -> Tensor | None:
        """The tensor that steps must keep equal to a count."""
        copy = self._by_count.get(count)
        return copy.kept if copy and is_plain(copy.kept) and copy.kept.device == count.device else None

    def is_copy(self, value: Any, count: Any) -> bool:
        return isinstance(count, Tensor) and count in self._by_count and self._by_count[count].shown is value

    def hand_over(self, count: Tensor, successor: Tensor) -> None:
        self._by_count[successor] = copy = self._by_count[count]
        copy.count_version = version(successor)

    def write(self, count: Tensor, number: float) -> None:
        """Set a count and its copy."""
        count.fill_(number)
        if copy := self._by_count.get(count):
            copy.count_version = version(count)
            for tensor in filter(is_plain, (copy.kept, copy.shown.data)):
                tensor.fill_(number)

    def new_writes(self) -> int:
        """The number of writes into any copy since the last call."""
        before, self._seen = self._seen, self._counter._version + (0 if self._loan is None else self._loan._version)
        return self._seen - before

    def with_their_copies(self) -> list[CountAndCopy]:
        """Read each count and its copy."""
        pairs = [(count, copy.shown) for count, copy in self._by_count.items() if _is_current(count, copy)]
        numbers = HostCounts(tensor for pair in pairs for tensor in pair)
        return [CountAndCopy(count, numbers[count], numbers[shown]) for count, shown in pairs]

    def give_away(self, counts: Iterable[Tensor]) -> None:
        """Leave these counts' copies to whoever holds them. Later dicts get others."""
        for count in counts:
            copy = self._by_count[count]
            with torch.inference_mode(False):
                if copy.lent is None:
                    copy.given.data, copy.given = copy.kept.clone(), self._counter.detach()
                copy.given.data, copy.lent, copy.entry = copy.kept.copy_(count), None, None


def _new_counter() -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(0, device="cpu")


def _is_current(count: Tensor, copy: _Copy) -> bool:
    """Whether a copy still stands for its count: that was not edited, and the caller has not moved the copy."""
    if version(count) != copy.count_version or not (is_plain(count) and is_plain(copy.shown)):
        return False
    return copy.lent is not None or copy.given.data_ptr() == copy.kept.data_ptr()


def float_for(count: int) -> torch.dtype:
    return torch.float32 if count <= 2**24 else torch.float64


def version(tensor: Tensor) -> int:
    """A number that rises when torch writes into the tensor or its shard, and not when a step does."""
    return sum(each._version for each in (tensor, shards.local(tensor)) if not each.is_inference())


class CountTables(NamedTuple):
    """Tables with a row for each of an engine's parameters."""

    params: list[int]  #: their ids
    counts: Tensor  #: also says which state a step has used
    places: Tensor  #: the addresses of each count and its copy

    def place(self, entries: Sequence[Mapping[str, Any]], copies: CountCopies) -> list[Tensor]:
        """Write the addresses for the parameters' entries, and return the copies among them."""
        places, placed = np.zeros(self.places.shape, np.int64), []
        for at, entry in enumerate(entries):
            counts = [entry["step"]] if "step" in entry else []
            if counts and (copy := copies.kept_beside(counts[0])) is not None:
                counts.append(copy)
                placed.append(copy)
            for column, tensor in enumerate(counts):
                places[at, column] = 1 + NUMBER_TYPES.index(numpy_dtype(tensor.dtype)), tensor.data_ptr()
        self.places.copy_(torch.from_numpy(places), non_blocking=True)
        return placed


class _Captured(NamedTuple):
    tables: CountTables
    tensors: Sequence[Tensor]  #: whatever else it reads
    state: list[weakref.ref[Tensor]]


class Graphs:
    """An optimizer's captured steps. It is true if there are any."""

    def __init__(self) -> None:
        self._by_program: dict[object, _Captured] = {}

    def __bool__(self) -> bool:
        return bool(self._by_program)

    def keep(self, program: object, tables: CountTables, tensors: Sequence[Tensor], state: Sequence[Tensor]) -> None:
        self._by_program[program] = _Captured(tables, tensors, [*map(weakref.ref, state)])

    def forget_stale(self) -> None:
        """Forget the graphs whose state is gone, as after a load, since they cannot be replayed."""
        captured = self._by_program.items()
        self._by_program = {key: each for key, each in captured if any(ref() is not None for ref in each.state)}

    def wait(self) -> None:
        """Return when all replays have ended, on whichever stream."""
        for device in {each.tables.counts.get_device() for each in self._by_program.values()}:
            if is_capturing(device):
                raise CaptureError("release_graphs: expected it outside the capture of a CUDA graph")
            torch.cuda.synchronize(device)

    def clear(self) -> None:
        self._by_program.clear()

    def tables_for(self, params: list[int], device: int) -> CountTables | None:
        """Find a graph's tables for a new engine to share, so that each sees the other's steps."""
        tables = (each.tables for each in self._by_program.values())
        return next((each for each in tables if each.params == params and each.counts.get_device() == device), None)

    def place_counts(self, state: Mapping[Tensor, Any], copies: CountCopies) -> None:
        """Have replays keep up new copies of their counts, also while no engine shares their tables."""
        by_id = {id(param): entry for param, entry in state.items()}
        for each in self._by_program.values():
            entries = [by_id.get(param, {}) for param in each.tables.params]
            counts = [entry["step"] for entry in entries if "step" in entry]
            if [*map(id, counts)] == [id(ref()) for ref in each.state]:
                each.tables.place(entries, copies)

    def restart(self, params: Collection[int]) -> None:
        """Make the next replay the first step of the parameters with these ids."""
        for tables in (each.tables for each in self._by_program.values()):
            for row in [row for row, param in enumerate(tables.params) if param in params]:
                tables.counts[row, USED].zero_()
