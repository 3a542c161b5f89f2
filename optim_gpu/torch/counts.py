"""Step counts on their way to the host, and into a `state_dict` and back."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from . import shards
from .tensors import is_plain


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
        """Anything but a tensor of one element is returned as it is."""
        if id(count) in self._numbers:
            return self._numbers[id(count)]
        return shards.local(count).item() if isinstance(count, Tensor) and count.numel() == 1 else count


@dataclass
class _Copy:
    given: Tensor  #: what a `state_dict` holds
    kept: Tensor  #: what steps write, on the count's device. `given` shares its memory, unless it is lent to the host
    count_version: int = 0  #: when the two last agreed
    moment: weakref.ref[Tensor] | None = None  #: state that a checkpoint loads together with the count
    moment_version: int = 0


class CountCopies:
    """The floats that stand for integer counts in a `state_dict`, since torch's optimizers need floats.

    They are as live as torch's counts: steps advance them, and what is written into them reaches the counts. Those of a
    GPU's counts are lent to the host until the next step, since torch's optimizers would leave them on the GPU.
    """

    def __init__(self) -> None:
        self._by_count: Any = WeakIdKeyDictionary()
        with torch.inference_mode(False):
            #: All the copies share its version counter, so that one look tells whether any was written.
            self._counter = torch.empty(0, device="cpu")
        self._seen, self._on_host = 0, False
        self._groups: list[tuple[Mapping[str, Any], object]] = []
        self._unloaded: Any = WeakIdKeyDictionary()  #: by a moment that a checkpoint lacked: its version then
        self.has_new = False

    def copy_of(self, count: Tensor, number: int, moment: Tensor | None, on_host: bool) -> Tensor:
        copy, dtype = self._by_count.get(count), float_for(number)
        with torch.inference_mode(False):
            if copy is None or not is_plain(copy.kept) or (copy.kept.dtype, copy.kept.device) != (dtype, count.device):
                copy = self._by_count[count] = _Copy(self._counter.detach(), torch.empty_like(count, dtype=dtype))
                self.has_new = True
            copy.given.data = copy.kept.fill_(number)
            if on_host and count.is_cuda:
                copy.given.data, self._on_host = torch.full(count.shape, number, dtype=dtype, device="cpu"), True
        copy.count_version = version(count)
        if moment is not None and shards.local(moment).numel():
            copy.moment, copy.moment_version = weakref.ref(moment), version(moment)
        return copy.given

    def note_groups(self, saved: Sequence[Mapping[str, Any]]) -> None:
        """torch.distributed.checkpoint replaces their lists of parameters, which tells its writes from other edits."""
        self._groups = [(group, group["params"]) for group in saved]

    def kept_beside(self, count: Tensor) -> Tensor | None:
        """The tensor that steps must keep equal to a count."""
        copy = self._by_count.get(count)
        return copy.kept if copy and is_plain(copy.kept) and copy.kept.device == count.device else None

    def is_copy(self, value: Any, count: Any) -> bool:
        return isinstance(count, Tensor) and count in self._by_count and self._by_count[count].given is value

    def hand_over(self, count: Tensor, successor: Tensor) -> None:
        self._by_count[successor] = copy = self._by_count[count]
        copy.count_version = version(successor)

    def write(self, count: Tensor, number: float) -> None:
        """Set a count and its copy."""
        count.fill_(number)
        if copy := self._by_count.get(count):
            copy.count_version = version(count)
            for tensor in filter(is_plain, (copy.kept, copy.given.data)):
                tensor.fill_(number)

    def take_edits(self) -> bool:
        """Give the counts what was written into their copies. Return whether anything was."""
        if self._counter._version == self._seen:
            return False
        pairs = [(count, copy) for count, copy in self._by_count.items() if self._is_current(count, copy)]
        numbers = HostCounts(tensor for count, copy in pairs for tensor in (count, copy.given))
        edited = [(count, copy) for count, copy in pairs if numbers[count] != numbers[copy.given]]
        if any(group.get("params") is not listed for group, listed in self._groups):
            self._note_unloaded([copy for _, copy in pairs], [copy for _, copy in edited])
        for count, copy in edited:
            self.write(count, numbers[copy.given])
        self._seen = self._counter._version
        return True

    def _is_current(self, count: Tensor, copy: _Copy) -> bool:
        """An edit to the count itself wins. A copy that the caller has moved elsewhere no longer follows the steps."""
        if version(count) != copy.count_version or not (is_plain(count) and is_plain(copy.given)):
            return False
        return self._on_host or copy.given.data_ptr() == copy.kept.data_ptr()

    def _note_unloaded(self, copies: list[_Copy], edited: list[_Copy]) -> None:
        """A loaded count may equal the one before. Then it only shows where no moment at all was written."""
        if not any(map(_moment_was_written, copies)):
            edited = copies
        for copy in edited:
            if copy.moment and (moment := copy.moment()) is not None and not _moment_was_written(copy):
                self._unloaded[moment] = copy.moment_version

    def check_loaded(self, moment: Tensor, label: str) -> None:
        if self._unloaded.get(moment) == version(moment):
            raise ValueError(
                f"{label}: expected torch.distributed.checkpoint to load it with the step count, but the checkpoint "
                "lacks it or has it in another format, which allow_partial_load passes over. Load into an optimizer "
                "with the checkpoint's state_dtype, and assign the new one afterwards"
            )

    def return_to_devices(self) -> None:
        """Before a step, so that a `state_dict` that is still held follows it. It launches nothing."""
        if self._on_host:
            for copy in self._by_count.values():
                copy.given.data = copy.kept
            self._on_host = False


def float_for(count: int) -> torch.dtype:
    return torch.float32 if count <= 2**24 else torch.float64


def _moment_was_written(copy: _Copy) -> bool:
    moment = copy.moment() if copy.moment else None
    return moment is not None and version(moment) != copy.moment_version


def version(tensor: Tensor) -> int:
    """It rises when torch writes into the tensor or its shard, and not when a step does."""
    return sum(each._version for each in (tensor, shards.local(tensor)) if not each.is_inference())
