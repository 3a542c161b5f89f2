"""Notices what has changed since the last step in tensors, `param_groups` and `state`. That is most of a small step."""

from __future__ import annotations

import ctypes
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial, wraps
from itertools import compress, count
from operator import getitem, is_not
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from ..arrays import scan
from ..arrays.descriptors import ABSENT, Array, unpacked
from ..arrays.layouts import Layout
from ..arrays.tracking import Comparison, Tracker
from ..backends.native import runtime
from ..errors import BuildError
from ..options.checks import is_immutable
from ..rule import Rule
from . import shards
from .entries import UnsteppedEntry
from .options import frozen, read
from .tensors import view

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def scans_for(tensors: Sequence[Tensor], may_compile: bool) -> scan.Scans | None:
    """The compiled scans, if they can read these. That takes a compiler, and torch's DLPack exchange API."""
    exchange = getattr(Tensor, "__dlpack_c_exchange_api__", None)
    if not (may_compile and exchange and {*map(type, tensors)} <= {*_PLAIN_TYPES}):
        return None
    with suppress(BuildError):
        runtime()
    return scan.compiled if scan.compiled and scan.compiled.know_tensors(*_PLAIN_TYPES, exchange) else None


@cache
def _offset_word() -> int | None:
    """Find the word of a TensorImpl with its storage offset. None unless the structs suit scan.cuh's `Footprint`."""

    def words(address: int, length: int) -> list[int]:
        return list((ctypes.c_int64 * length).from_address(address))

    offset = 12347  # No other field has this value.
    probe = torch.empty(offset + 1, dtype=torch.uint8, device="cpu")[offset:]
    storage = probe.untyped_storage()
    tensor_impl, storage_impl = getattr(probe, "_cdata", 0), getattr(storage, "_cdata", 0)
    if not (tensor_impl and storage_impl) or words(id(probe) + object.__basicsize__, 1) != [tensor_impl]:
        return None
    fields = words(tensor_impl, 20)
    is_known = fields[2] == storage_impl and words(storage_impl, 3)[2] == storage.data_ptr()
    return fields.index(offset) if is_known and fields.count(offset) == 1 else None


class _WholeTest(NamedTuple):
    marks: list[Any]  #: those that it stands for
    passes: Callable[..., bool]
    empty: int  #: the number of tensors without elements


class TensorTracker(Tracker):
    """Tracks tensors' layouts by the compiled scans. Without those, one test covers all until one has changed."""

    def __init__(self, length: int, scans: scan.Scans | None) -> None:
        super().__init__(length)
        self._scans, self._any_complex = scans, False
        self._whole: _WholeTest | None = None

    def _marks_of(self, arrays: tuple[Any, ...]) -> list[Any]:
        self._any_complex |= any(each is not None and each.is_complex() for each in arrays)
        return self._scans.marks(arrays) if self._scans else [None if x is None else _test_of(x) for x in arrays]

    def _compare(self, arrays: tuple[Any, ...], marks: list[Any], layouts: list[Layout | None]) -> Comparison:
        if self._scans:
            return self._scan(self._scans, arrays, marks, layouts)
        whole = self._whole if self._whole and self._whole.marks is marks else None
        if whole and whole.passes(*arrays):
            addresses = list(map(Tensor.data_ptr, arrays))
            if addresses.count(0) == whole.empty:  # A tensor whose memory was freed has the address 0.
                return addresses, layouts, []
        found_addresses, found_layouts, _ = found = _test_each(arrays, marks, layouts)
        if not whole and all(found_layouts):
            self._whole = _WholeTest(marks, _test_of(*arrays), list(found_addresses).count(0))
        return found

    def _scan(self, scans: scan.Scans, arrays: tuple[Any, ...], marks: list[Any], layouts: list[Any]) -> Comparison:
        """Compare through DLPack, unless a tensor is lazily negated or conjugated, which that does not show."""
        addresses, present, others = scans.compare(arrays, marks, layouts)
        lazy = any(map(Tensor.is_neg, compress(arrays, present)))
        if lazy or (self._any_complex and any(map(Tensor.is_conj, compress(arrays, present)))):
            return super()._compare(arrays, marks, layouts)
        return unpacked(addresses), present, others


def _test_each(tensors: tuple[Any, ...], tests: list[Any], layouts: list[Layout | None]) -> Comparison:
    addresses, present, others = [ABSENT] * len(tensors), layouts.copy(), list[int]()
    for at, (tensor, test) in enumerate(zip(tensors, tests, strict=True)):
        if test and tensor is not None and test(tensor) and ((address := tensor.data_ptr()) or not tensor.numel()):
            addresses[at] = address
        else:
            present[at] = None
            others += [at] * (tensor is not None)
    return addresses, present, others


def _test_of(*tensors: Tensor) -> Callable[..., bool]:
    """Make a test for tensors laid out as these are. torch.compile's is ten times as quick as ours, but private."""
    try:
        guards = torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        check: Callable[..., bool] = guards.check
    except (AttributeError, TypeError):
        looks = list(map(_look, tensors))
        return lambda *others: list(map(_look, others)) == looks
    return check


def _look(tensor: object) -> object:
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
        return None
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.is_conj(), tensor.is_neg()


class Views(Sequence[Array]):
    """A list that turns its tensors into arrays only when they are read, since most steps need only addresses."""

    def __init__(self, items: Any) -> None:
        self._items = items

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, at: Any) -> Array:
        return view(item) if isinstance(item := self._items[at], Tensor) else item

    def __setitem__(self, at: int, array: Array) -> None:
        self._items[at] = array

    def __copy__(self) -> Views:
        return Views(list(self._items))


class StateTracker:
    """A cheaper tracker for the tensors in entries of `optimizer.state`, and for some `others`.

    The same tensor at the same address is taken to have its layout still. Holding the tensors or their storages would
    keep state on a device that its owner has moved it from.
    """

    def __init__(
        self,
        entries: Sequence[dict[str, Any]],
        names: Collection[str],
        distributed: bool,
        others: list[Tensor],
        scans: scan.Scans | None,
    ) -> None:
        places = [(entry, name) for entry in entries for name in entry if name in names]
        places += [({"": tensor}, "") for tensor in others]
        self._entries, self._names = tuple(entry for entry, _ in places), tuple(name for _, name in places)
        self._local, self._freed = shards.locals_of if distributed else list, list[object]()
        self._scan = None
        if scans and (word := _offset_word()) and scans.entries(self._entries, self._names, word):
            self._scan = partial(scans.entries, self._entries, self._names, word)
        self._places, tensors = self._where(), [entry[name] for entry, name in places]
        watched = [*tensors, *(each.untyped_storage() for each in self._local(tensors))]
        self._alive = [weakref.ref(each, self._freed.append) for each in watched]

    def _where(self) -> object:
        if self._scan:
            return self._scan()
        tensors = list(map(getitem, self._entries, self._names))
        return list(map(id, tensors)), list(map(Tensor.data_ptr, self._local(tensors)))

    def finds_unchanged(self) -> bool:
        try:
            return not self._freed and self._where() == self._places
        except (KeyError, TypeError, RuntimeError):  # It is gone, or no strided tensor.
            return False


class GroupTracker:
    """Finds edited options. It reads a value again only if it is another object, or could have changed in place."""

    def __init__(self, rule: Rule, names: Mapping[str, str], groups: Sequence[Mapping[str, Any]]) -> None:
        self._rule = rule
        self.given = [read(rule, group, names) for group in groups]  #: each group's options, under our names
        self._outline, self._objects = _flattened(groups)
        #: For each of those: its group's number, its key, and our name for it, if it is an option.
        self._places = [(number, key, names.get(key)) for number, group in enumerate(groups) for key in group]
        self._mutable = {at for at, x in enumerate(self._objects) if self._places[at][2] and not is_immutable(x)}

    def edits(self, groups: Sequence[Mapping[str, Any]]) -> dict[str, dict[int, Any]] | None:
        """The new values by option and group, which `given` takes too. None if the groups have other keys."""
        outline, objects = _flattened(groups)
        if outline != self._outline:
            return None
        found: dict[str, dict[int, Any]] = {}
        for at in [*self._mutable, *compress(count(), map(is_not, objects, self._objects))]:
            (number, key, name), value = self._places[at], objects[at]
            if name is None:
                continue
            (self._mutable.discard if is_immutable(value) else self._mutable.add)(at)
            if (value := frozen(self._rule, key, value)) != self.given[number][name]:
                self.given[number][name] = found.setdefault(name, {})[number] = value
        self._objects = objects
        return found


def _flattened(groups: Sequence[Mapping[str, Any]]) -> tuple[list[Any], list[Any]]:
    """The groups' keys, with None after each group's, and their values."""
    keys: list[Any] = []
    values: list[Any] = []
    for group in groups:
        keys += group
        keys.append(None)
        values += group.values()
    return keys, values


class WatchedState(defaultdict[Tensor, Any]):
    """`optimizer.state`. It reports when an entry may go, so that the engines let go of its memory at once."""

    _listener: weakref.WeakMethod[Callable[[], None]] | None = None

    @classmethod
    def of(cls, entries: Mapping[Tensor, Any], listener: Callable[[], None]) -> Self:
        """Make one that reports to a method, whose object it does not keep alive."""
        state = cls(UnsteppedEntry, entries)
        state._listener = weakref.WeakMethod(listener)
        return state

    def report(self) -> None:
        if self._listener and (listener := self._listener()):
            listener()

    def __setitem__(self, param: Tensor, entry: Any) -> None:
        if self.get(param, entry) is not entry:
            self.report()
        super().__setitem__(param, entry)

    def __reduce__(self) -> tuple[Any, ...]:
        return defaultdict, (dict,), None, None, iter(self.items())


def _reporting(method: Callable[..., Any]) -> Any:
    @wraps(method)
    def edit(self: WatchedState, /, *args: Any, **kwargs: Any) -> Any:
        self.report()
        return method(self, *args, **kwargs)

    return edit


for _name in ("__delitem__", "__ior__", "clear", "pop", "popitem", "update"):
    setattr(WatchedState, _name, _reporting(getattr(dict, _name)))
