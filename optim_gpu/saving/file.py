"""Writes and reads checkpoints as safetensors. Tensors are named by position, so a parameter may have any name."""

from __future__ import annotations

import errno
import json
import os
import re
import stat
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from io import BufferedReader
from typing import Any

import numpy as np

from ..arrays.descriptors import Array
from ..arrays.dtypes import named
from ..errors import shown
from ..threads import in_threads
from . import COMBINED, Unread, check_version, field

#: The dtypes that tensors have, by safetensors' names. It lacks complex128, so complex numbers are pairs.
_REAL = {"F32": "float32", "F64": "float64", "BF16": "bfloat16", "I8": "int8", "I16": "int16", "U16": "uint16"}
_REAL |= {"F16": "float16", "U8": "uint8"}
_COMPLEX = {"F32": "complex64", "F64": "complex128"}
_PIECE = 1 << 18  #: bytes that stay in the cache between being read and being summed


def write(path: str | os.PathLike[str], saved: dict[str, Any]) -> None:
    """Write a checkpoint atomically. `saved` is used up."""
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    metadata = {name: str(saved.pop(name)) for name in ("format_version", "type")}
    tensors: dict[str, Array] = {}
    for prefix, part in _parts(saved, metadata["type"]).items():
        tensors |= _take_arrays(part, prefix)
    metadata["optimizer"] = json.dumps(saved, allow_nan=False, separators=(",", ":"))
    checksums = dict(zip(tensors, in_threads(_checksum, tensors.values()), strict=True))
    metadata["crc32"] = json.dumps(checksums | {"optimizer": zlib.crc32(metadata["optimizer"].encode())})
    with _replacing(path) as draft:
        try:
            save_file(tensors, draft, metadata)
        except SafetensorError as error:
            code = re.search(r"os error (\d+)", str(error))
            raise (OSError(int(code[1]), os.strerror(int(code[1]))) if code else OSError(str(error))) from error


def _parts(saved: dict[str, Any], kind: str | None) -> dict[str, dict[str, Any]]:
    """Return each optimizer's checkpoint, by the prefix of its tensors' names."""
    if kind != COMBINED:
        return {"": saved}
    members = {f"{number}/": each for number, each in enumerate(field(saved, "optimizers", list))}
    return members | {"joint/": field(saved, "joint", dict)}


def _take_arrays(saved: dict[str, Any], prefix: str) -> dict[str, Array]:
    """Remove and return the arrays of one optimizer's checkpoint, which leaves the JSON that a file has."""
    records, saved["params"], tensors = saved["params"], [], {}
    for at, (key, arrays) in enumerate(saved.pop("state").items()):
        step = arrays.pop("step")
        saved["params"].append({"key": key, **records[key], "step": step, "state": list(arrays)})
        for name, x in arrays.items():
            tensors[f"{prefix}{at}.{name}"] = x[..., None].view(x.real.dtype) if x.dtype.kind == "c" else x
    return tensors


def _checksum(array: Array) -> int:
    return zlib.crc32(_bytes_of(array))


def _bytes_of(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


@contextmanager
def _replacing(path: str | os.PathLike[str]) -> Iterator[str]:
    """Yield the path of a draft, which takes the file's place and permissions once it is whole on the disk."""
    target = os.path.realpath(os.fsdecode(path))
    if os.path.exists(target) and not os.path.isfile(target):
        code = errno.EISDIR if os.path.isdir(target) else errno.EINVAL
        raise OSError(code, "expected a regular file or a new name", os.fspath(path))
    draft = os.path.join(os.path.dirname(target), f".{os.urandom(6).hex()}.part")
    try:
        open(draft, "xb").close()
        mode = stat.S_IMODE(os.stat(target if os.path.exists(target) else draft).st_mode)
        yield draft
        _sync(draft, os.O_RDWR)
        os.chmod(draft, mode)  # safetensors leaves it readable by its owner alone.
        os.replace(draft, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) if error.errno else error from None
    finally:
        with suppress(OSError):
            os.remove(draft)
    with suppress(OSError):  # Not every system can sync a folder.
        _sync(os.path.dirname(target), os.O_RDONLY)


def _sync(path: str, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[dict[str, Any]]:
    """Open a file, and yield it as a `state_dict` whose arrays are still unread."""
    from safetensors import SafetensorError, safe_open

    with open(os.fspath(path), "rb") as stream:  # first, for the usual errors, which safetensors garbles
        try:
            with safe_open(os.fsdecode(path), framework="np", backend="pread"):
                pass  # It has checked the header, and that the tensors fill the rest of the file.
        except SafetensorError as error:
            found = f"a truncated or other one ({error})"
            raise ValueError(f"{os.fspath(path)}: expected a whole safetensors file, found {found}") from None
        try:
            saved = _read_header(_File(stream))
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"{os.fspath(path)}: {error}") from None
        yield saved


class _File:
    """Reads a safetensors file in pieces, and into arrays that exist. The library can do neither.

    It is not mapped: the pages would count as a copy, and a file that shrank under them would kill the process.
    """

    def __init__(self, stream: BufferedReader) -> None:
        self._stream, self._seeking = stream, threading.Lock()
        length = int.from_bytes(stream.read(8), "little")
        self.tensors: dict[str, Any] = json.loads(stream.read(length))
        self.metadata: dict[str, str] = self.tensors.pop("__metadata__", None) or {}
        self._start = 8 + length

    def read(self, name: str, shape: tuple[int, ...], dtype: str) -> Array:
        array = np.empty(shape, named(dtype))
        self.read_into(name, array)
        return array

    def read_into(self, name: str, array: Array) -> None:
        self._fill(_bytes_of(array), self.tensors[name]["data_offsets"][0])

    def checksum(self, name: str) -> int:
        begin, end = self.tensors[name]["data_offsets"]
        room, checksum = np.empty(min(end - begin, _PIECE), np.uint8), 0
        for offset in range(begin, end, _PIECE):
            piece = room[: end - offset]
            self._fill(piece, offset)
            checksum = zlib.crc32(piece.data, checksum)
        return checksum

    def _fill(self, room: Array, offset: int) -> None:
        try:
            with self._seeking:
                self._stream.seek(self._start + offset)
                if self._stream.readinto(room) < len(room):
                    raise EOFError
        except (OSError, EOFError) as error:
            raise OSError(f"{self._stream.name}: reading failed halfway; state may be partly replaced") from error


def _read_header(file: _File) -> dict[str, Any]:
    """Check a file's metadata against its list of tensors, and return its checkpoint."""
    metadata = file.metadata
    if "format_version" not in metadata:
        raise ValueError("expected a checkpoint of optim_gpu, found a safetensors file without 'format_version'")
    text = metadata["format_version"]
    version = int(text) if text.isdecimal() else text
    check_version(version)
    saved = _parsed(metadata, "optimizer")
    checksums = _parsed(metadata, "crc32") if "crc32" in metadata else None  # The first release wrote none.
    parts = _parts(saved, metadata.get("type"))
    names = {
        f"{prefix}{at}.{name}"
        for prefix, part in parts.items()
        for at, param in enumerate(field(part, "params", list))
        for name in field(param, "state", list)
    }
    for name in names ^ file.tensors.keys():
        raise ValueError(f"expected the listed tensors, found {'no' if name in names else 'also'} {shown(name)}")
    _verify("optimizer", checksums, lambda: zlib.crc32(metadata["optimizer"].encode()))
    for prefix, part in parts.items():
        listed, part["params"], part["state"] = part["params"], {}, {}
        for at, param in enumerate(listed):
            key = param.get("key")
            arrays = {name: _unread(file, f"{prefix}{at}.{name}", param, checksums) for name in param["state"]}
            part["params"][key], part["state"][key] = param, {"step": param.get("step"), **arrays}
    return {**saved, "format_version": version, "type": metadata.get("type")}


def _parsed(metadata: Mapping[str, str], key: str) -> Any:
    try:
        return json.loads(field(metadata, key, str))
    except json.JSONDecodeError as error:
        raise ValueError(f"expected JSON under {shown(key)}, found damaged text ({error})") from None


def _verify(name: str, checksums: object, compute: Callable[[], int]) -> None:
    if checksums is not None and field(checksums, name, int) != compute():
        raise ValueError(
            f"expected {shown(name)} to match its checksum, found it damaged. "
            "If you edited the file, remove 'crc32' from its metadata"
        )


def _unread(file: _File, name: str, param: Mapping[str, Any], checksums: object) -> Unread:
    shape, code = tuple(file.tensors[name]["shape"]), file.tensors[name]["dtype"]
    dtype = _REAL.get(code, code)
    if code in _COMPLEX and param.get("dtype") == _COMPLEX[code] and shape[-1:] == (2,):
        shape, dtype = shape[:-1], _COMPLEX[code]
    verify = partial(_verify, name, checksums, partial(file.checksum, name))
    return Unread(shape, dtype, partial(file.read, name, shape, dtype), verify, partial(file.read_into, name))
