"""Keeps built libraries on disk. Loading one runs it, so only folders that nobody else can change are used."""

from __future__ import annotations

import ctypes
import hashlib
import os
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path


def fetch(key: str, build: Callable[[], bytes]) -> ctypes.CDLL:
    """Load the library of this key, which `build` makes if need be. Raises OSError if no folder will do."""
    problems = []
    with ExitStack() as cleanup:
        for folder in _folders(cleanup):
            try:
                folder = _private(folder)
                return _cached(folder, key) or _landed(folder, key, build())
            except OSError as error:  # such as a read-only or full disk, or one mounted noexec
                problems.append(str(error))
    raise OSError(f"no folder can hold a library: {'; '.join(problems)}")


def _folders(cleanup: ExitStack) -> Iterator[Path]:
    cache = os.environ.get("XDG_CACHE_HOME", "")
    if os.path.isabs(cache := cache if os.path.isabs(cache) else os.path.expanduser("~/.cache")):
        yield Path(cache, "optim_gpu")
    yield Path(tempfile.gettempdir(), f"optim_gpu-{os.geteuid()}")
    yield Path(cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))


def _private(folder: Path) -> Path:
    """The folder without links, made if it is missing. Raises if another user could replace it or its files."""
    folder = Path(os.path.realpath(folder))
    for each in (*reversed(folder.parents), folder):  # From the top, so that nothing is made in another's home.
        if not each.is_dir():
            each.mkdir(0o700, exist_ok=True)
        found = each.lstat()
        # Where the sticky bit is set, as in /tmp, others cannot move what is ours.
        guarded = each != folder and bool(found.st_mode & stat.S_ISVTX)
        if not stat.S_ISDIR(found.st_mode) or _others_can_write(found, guarded):
            raise PermissionError(f"other users can write to {each}")
    return folder


def _others_can_write(found: os.stat_result, guarded: bool = False) -> bool:
    if found.st_uid not in (0, os.geteuid()):
        return True
    by_group = found.st_mode & stat.S_IWGRP and not _is_own_group(found.st_gid)
    return not guarded and bool(by_group or found.st_mode & stat.S_IWOTH)


def _is_own_group(gid: int) -> bool:
    """Many systems give each user a group of the same name, and a umask that lets it write."""
    import grp
    import pwd

    with suppress(KeyError):
        user, group = pwd.getpwuid(os.geteuid()), grp.getgrgid(gid)
        # In containers, other users are often given root's group.
        return 0 != gid == user.pw_gid and group.gr_name == user.pw_name and {*group.gr_mem} <= {user.pw_name}
    return False


def _name(key: str, library: bytes) -> str:
    """A library's file name, with a digest of its contents: loading a truncated library can kill the process."""
    return f"{key}-{hashlib.sha256(library).hexdigest()[:16]}.so"


def _cached(folder: Path, key: str) -> ctypes.CDLL | None:
    for path in [folder / name for name in os.listdir(folder) if name.startswith(key)]:
        with suppress(OSError):
            if not _others_can_write(path.lstat()) and path.name == _name(key, path.read_bytes()):
                return ctypes.CDLL(str(path))
    return None


def _landed(folder: Path, key: str, library: bytes) -> ctypes.CDLL:
    """Processes that start at once each build their own, and a rename lands it whole."""
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=folder) as workshop:
        (draft := Path(workshop, "library.so")).write_bytes(library)
        draft.chmod(0o700)
        return ctypes.CDLL(str(draft.replace(folder / _name(key, library))))
