"""Describes the caller's arrays for the other layers: each one's dtype, layout and address."""

from __future__ import annotations

import struct
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from . import scan
from .dtypes import is_float
from .layouts import HOST, Layout

#: A NumPy or CuPy array, or another library's GPU array.
Array: TypeAlias = Any
#: Where some arrays lie: as numbers, or packed as int64.
Addresses: TypeAlias = Sequence[int] | bytes
#: Gives the name by which an error calls the array at a position.
Label: TypeAlias = Callable[[int], str]

ABSENT = -1  #: The address of an array that is not there. 0 is an empty array's.


@dataclass(frozen=True, eq=False)
class Rows:
    """A gradient for some rows of a parameter. Only those rows of the weights and state are stepped.

    Parameters
    ----------
    indices
        An array of integers, of any shape. Repeated indices are summed first, in float64 and in a fixed order.
    values
        A row for each index, on the same device: its shape is that of the indices, and then that of a row.
    unique
        Promises valid and distinct indices, which saves a sort and a GPU synchronization. If the
        promise is broken, invalid rows are ignored and repeated ones get an unspecified result.

    Notes
    -----
    Both arrays are on the parameter's device, and on a GPU are aligned to their dtype. A negative or too large index
    raises IndexError. Indices with several axes are sorted despite `unique`, unless they and the values are
    C-contiguous.

    Clipping uses the norm of the summed rows, and `zero_grad` zeroes `values`. `Rows` without any row is like None, and
    `update_out` is refused. SGD's `dampening` applies to a row's first gradient if that comes after the parameter's
    first step.

    An EMA takes two more launches, and steps then synchronize until one could move the weights.

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> table = np.zeros((3, 2))
    >>> og.SGD(table, lr=1).step(og.Rows(np.array([2, 2]), np.ones((2, 2))))
    >>> table[:, 0]
    array([ 0.,  0., -2.])
    """

    indices: Array
    values: Array
    unique: bool = False


@dataclass(frozen=True, eq=False)
class Masked:
    """A gradient of which only a part counts. The rest of the weights and state stays, apart from averages.

    Parameters
    ----------
    grad
        A gradient of the parameter's shape. What is hidden counts for neither the norm nor the check for inf and NaN.
    mask
        A boolean array over the leading axes, on the same device, which is True where the parameter is stepped.

    Notes
    -----
    Without an EMA, the step takes no more launches than a dense one, and never synchronizes. A mask with an element for
    each weight is slower than a dense step. The step count advances even if nothing is visible.

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> points = np.zeros((3, 2))
    >>> og.SGD(points, lr=1).step(og.Masked(np.ones((3, 2)), np.array([True, False, True])))
    >>> points[:, 0]
    array([-1.,  0., -1.])
    """

    grad: Array
    mask: Array


class Selection(NamedTuple):
    """A sparse gradient's indices, or a mask, with their layout and address."""

    indices: Array
    layout: Layout
    address: int
    unique: bool
    masks: bool = False


class Descriptors(NamedTuple):
    """Some arrays with their layouts and addresses. An absent one has the owner None and the layout None."""

    owners: Sequence[Array]
    layouts: list[Layout | None]
    addresses: Sequence[int]
    #: By position, the indices of those arrays that are the values of `Rows`, and the masks of `Masked` ones.
    selections: Mapping[int, Selection] = {}

    def split(self, at: int) -> tuple[Descriptors, Descriptors]:
        """Split a step's arrays into the first `at`, which are the gradients, and the rest."""
        owners, layouts, addresses, selections = self
        return Descriptors(owners[:at], layouts[:at], addresses[:at], selections), self.after(at)

    def after(self, at: int) -> Descriptors:
        return Descriptors(self.owners[at:], self.layouts[at:], self.addresses[at:])

    def indices(self) -> Descriptors:
        each = self.selections.values()
        return Descriptors([s.indices for s in each], [s.layout for s in each], [s.address for s in each])

    def followed_by(self, other: Descriptors) -> Descriptors:
        owners, addresses = [*self.owners, *other.owners], packed(self.addresses) + packed(other.addresses)
        return Descriptors(owners, self.layouts + other.layouts, unpacked(addresses), self.selections)


# The types that need no adopting. CuPy's joins when the first one is seen, to keep it unimported.
_plain_gpu_types: set[type] = {type(None)}
_scanned_layouts: dict[bytes, tuple[list[Layout | None], list[int]]] = {}


def describe(
    arrays: Sequence[Array], label: Label, written: Callable[[int], bool], beside: Sequence[Array] = (), grads: int = 0
) -> Descriptors:
    """Describe arrays without copying them. Refuse what is no array, or is written but read-only.

    A NumPy scalar becomes a 0-d array on the device of the other arrays, or of those `beside` them.
    The first `grads` arrays may be `Rows` or `Masked`.
    """
    if _plain_gpu_types.issuperset(map(type, arrays)):
        return _describe_cupy(arrays)
    if scan.compiled and (scanned := scan.compiled.scan(owners := tuple(arrays))):
        layouts, read_only = _scanned_layouts.get(scanned[1]) or _read_layouts(owners, scanned[1], scan.compiled)
        if not read_only or not any(map(written, read_only)):
            return Descriptors(owners, layouts, unpacked(scanned[0]))
    return _describe_others(arrays, label, written, beside, grads)


def _describe_cupy(arrays: Sequence[Array]) -> Descriptors:
    """Describe plain CuPy arrays. Layouts are reused, since comparing them is quicker than making them."""
    fields: list[Any] = []
    addresses = []
    for array in arrays:
        if array is None:
            fields.append(None)
            addresses.append(ABSENT)
        else:
            memory = array.data
            fields.append((array.shape, array.strides, array.dtype, memory.device_id))
            addresses.append(memory.ptr)
    last = _last_layouts(len(arrays))
    layouts = last.copy()
    if fields != layouts:
        for at, new in enumerate(fields):
            if new != layouts[at]:
                layouts[at] = new and Layout(*new)
        last[:] = layouts
    return Descriptors(arrays, layouts, addresses)


@lru_cache(maxsize=64)
def _last_layouts(count: int) -> list[Layout | None]:
    """Where `_describe_cupy` keeps its last result for so many arrays."""
    return [None] * count


def _read_layouts(arrays: tuple[Array, ...], key: bytes, scans: scan.Scans) -> tuple[list[Layout | None], list[int]]:
    """Return plain NumPy arrays' layouts and the positions of the read-only ones, reading equal layouts once."""
    marks = scans.marks(arrays)
    samples = {mark: array for mark, array in dict(zip(marks, arrays, strict=True)).items() if mark}
    by_mark: dict[Any, Layout] = {mark: Layout(x.shape, x.strides, x.dtype, HOST) for mark, x in samples.items()}
    read_only = {mark for mark, array in samples.items() if not array.flags.writeable}
    positions = [at for at, mark in enumerate(marks) if mark in read_only] if read_only else []
    found = list(map(by_mark.get, marks)), positions
    if len(_scanned_layouts) >= 4096:
        _scanned_layouts.clear()
    # A function call reads a few again and again. The key tells only numeric dtypes apart.
    if len(arrays) <= 16 and all(each.dtype.kind == "i" or is_float(each.dtype) for each in by_mark.values()):
        _scanned_layouts[key] = found
    return found


def _describe_others(
    arrays: Sequence[Array], label: Label, written: Callable[[int], bool], beside: Sequence[Array], grads: int
) -> Descriptors:
    if sparse := {at: rows for at, rows in enumerate(arrays[:grads]) if isinstance(rows, Rows | Masked)}:
        selections = {at: _select(rows, label(at)) for at, rows in sparse.items()}
        values = list(arrays)
        for at, grad in sparse.items():
            values[at] = grad.values if isinstance(grad, Rows) else grad.grad
        found = describe(values, label, written, beside)
        for at, rows in selections.items():
            if not rows.masks and len(rows.layout.shape) > 1 and rows.unique:  # Only views can be stepped as they are.
                can_flatten = rows.indices.flags.c_contiguous and found.owners[at].flags.c_contiguous
                selections[at] = rows._replace(unique=can_flatten)
        return found._replace(owners=list(found.owners), selections=selections)
    owners, scalars = list(arrays), []
    for at, given in enumerate(arrays):
        is_number = isinstance(given, np.generic) and (isinstance(given, np.number) or is_float(given.dtype))
        if is_number and not written(at):
            scalars.append(at)
        elif given is not None:
            try:
                owners[at] = _adopt(given, written(at))
            except (TypeError, ValueError) as error:
                kind = TypeError if isinstance(error, TypeError) else ValueError
                raise kind(f"{label(at)}: {error}") from error.__cause__
    if scalars:
        neighbour = next(filter(is_array, (*beside, *owners)), None)
        for at in scalars:
            owners[at] = copy_beside(neighbour, owners[at])
    return Descriptors(
        owners,
        [None if a is None else Layout(a.shape, a.strides, a.dtype, _device_of(a)) for a in owners],
        [ABSENT if a is None else address_of(a) for a in owners],
    )


def _select(rows: Rows | Masked, name: str) -> Selection:
    for part in ("indices", "values") if isinstance(rows, Rows) else ("grad", "mask"):
        if not is_array(found := getattr(rows, part)):
            whole = type(rows).__name__
            raise TypeError(f"{name}: expected the {part} of {whole} to be an array, found {type(found).__name__}")
    if isinstance(rows, Masked):
        return Selection(*describe_one(rows.mask, f"mask of {name}"), unique=True, masks=True)
    if not isinstance(rows.unique, bool | np.bool_):
        raise TypeError(f"{name}: expected unique to be True or False, found {rows.unique!r}")
    return Selection(*describe_one(rows.indices, f"indices of {name}"), bool(rows.unique))


def describe_one(given: Array, name: str) -> tuple[Array, Layout, int]:
    """Return the owner, layout and address of an array that is only read."""
    (array,), (layout,), (address,), _ = describe([given], lambda _: name, lambda _: False)
    if layout is None:
        raise TypeError(f"{name}: expected an array, found None")
    return array, layout, address


def _adopt(given: object, written: bool) -> Array:
    """Return a NumPy or CuPy array over the same memory."""
    cupy = sys.modules.get("cupy")
    array: Array
    if isinstance(given, np.ndarray):
        if type(given) is not np.ndarray and isinstance(given, np.ma.MaskedArray):
            raise TypeError("expected a plain array, found a masked one; pass its .data to ignore the mask")
        array, read_only = np.asarray(given), not given.flags.writeable
    elif cupy is not None and isinstance(given, cupy.ndarray):
        _plain_gpu_types.add(cupy.ndarray)
        array, read_only = given, False
    elif scan.is_foreign(given):
        array, read_only = scan.to_cupy(given)
    else:
        raise TypeError(f"expected a NumPy or CuPy array, found {type(given).__name__}")
    if written and read_only:
        raise ValueError("expected a writable array, found a read-only one")
    return array


def copy_beside(neighbour: Array | None, values: Any) -> Array:
    """Copy host values to a new array on the same device as `neighbour`."""
    if neighbour is None or isinstance(neighbour, np.ndarray):
        return np.array(values)
    with neighbour.device:
        return sys.modules["cupy"].asarray(values)


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or scan.is_foreign(value)


def _device_of(array: Array) -> int:
    return HOST if isinstance(array, np.ndarray) else int(array.data.device_id)


def address_of(array: Array) -> int:
    return int(array.__array_interface__["data"][0] if isinstance(array, np.ndarray) else array.data.ptr)


def host_view(address: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Return a NumPy array over memory that it does not keep alive."""
    interface = {"version": 3, "shape": shape, "strides": strides, "typestr": f"V{dtype.itemsize}"}
    memory = SimpleNamespace(__array_interface__=interface | {"data": (address, False)})
    return np.asarray(memory).view(dtype)


def packed(words: Addresses) -> bytes:
    """Return integers as the bytes of int64s. It is three times as fast as `np.array`."""
    if type(words) is bytes:
        return words
    return words.tobytes() if type(words) is memoryview else _int64s(len(words)).pack(*words)


def unpacked(data: bytes) -> Sequence[int]:
    return memoryview(data).cast("q")


@lru_cache(maxsize=256)
def _int64s(count: int) -> struct.Struct:
    return struct.Struct(f"{count}q")
