"""Takes the caller's arrays in, and reduces them to descriptors for the rest of the engine."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from . import foreign

#: A NumPy or CuPy array, or another library's GPU array.
Array: TypeAlias = Any
#: Shape, strides in bytes, dtype and device. A plain tuple, since a step reads one per gradient.
Layout: TypeAlias = tuple[tuple[int, ...], tuple[int, ...], np.dtype[Any], int]
#: Gives the name by which an error calls the array at a position.
Label: TypeAlias = Callable[[int], str]

HOST = -1  #: The device of a NumPy array. GPUs count from 0.
ABSENT = -1  #: The address of an array that is not there. 0 is an empty array's.


class Descriptors(NamedTuple):
    """Where some arrays lie. An absent one has the owner None and the layout None."""

    owners: Sequence[Array]
    layouts: list[Layout | None]
    addresses: list[int]

    def part(self, positions: slice) -> Descriptors:
        return Descriptors(self.owners[positions], self.layouts[positions], self.addresses[positions])

    def followed_by(self, other: Descriptors) -> Descriptors:
        return Descriptors(
            [*self.owners, *other.owners], self.layouts + other.layouts, self.addresses + other.addresses
        )


# The types that need no adopting. CuPy's joins when the first one is seen, to keep it unimported.
_plain_gpu_types: set[type] = {type(None)}


def describe(
    arrays: Sequence[Array], label: Label, written: Callable[[int], bool], beside: Sequence[Array] = ()
) -> Descriptors:
    """Describe arrays without copying them. Refuse what is no array, or is written but read-only.

    A NumPy scalar becomes a 0-d array on the device of the other arrays, or of those `beside` them.
    """
    if _plain_gpu_types.issuperset(map(type, arrays)):
        layouts: list[Layout | None] = []
        addresses = []
        for array in arrays:
            if array is None:
                layouts.append(None)
                addresses.append(ABSENT)
            else:
                memory = array.data
                layouts.append((array.shape, array.strides, array.dtype, memory.device_id))
                addresses.append(memory.ptr)
        return Descriptors(arrays, layouts, addresses)
    owners, scalars = list(arrays), []
    for at, given in enumerate(arrays):
        if isinstance(given, np.number) and not written(at):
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
        [None if a is None else (a.shape, a.strides, a.dtype, _device_of(a)) for a in owners],
        [ABSENT if a is None else _address_of(a) for a in owners],
    )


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
    elif foreign.is_array(given):
        array, read_only = foreign.to_cupy(given)
    else:
        raise TypeError(f"expected a NumPy or CuPy array, found {type(given).__name__}")
    if written and read_only:
        raise ValueError("expected a writable array, found a read-only one")
    return array


def copy_beside(neighbour: Array | None, values: Any) -> Array:
    """Host values as an array on the device of a NumPy or CuPy array."""
    if neighbour is None or isinstance(neighbour, np.ndarray):
        return np.array(values)
    with neighbour.device:
        return sys.modules["cupy"].asarray(values)


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or foreign.is_array(value)


def _device_of(array: Array) -> int:
    return HOST if isinstance(array, np.ndarray) else int(array.data.device_id)


def _address_of(array: Array) -> int:
    return int(array.__array_interface__["data"][0] if isinstance(array, np.ndarray) else array.data.ptr)


def device_name(device: int) -> str:
    return "the host (NumPy)" if device == HOST else f"GPU {device}"
