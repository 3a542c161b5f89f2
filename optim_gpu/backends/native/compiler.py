"""Turns C++ source into a loaded library with the system's compiler, and caches libraries on disk.

Loading a library runs it, so the cache uses only folders that nobody else can change.
"""

from __future__ import annotations

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import cache, partial
from pathlib import Path

from ...errors import BuildError

_USUAL_NAMES = ("c++", "g++", "clang++")
_SECONDS = 120
# Without errno and traps the loops vectorise. Contraction is off, as on the GPU, and nothing is reassociated.
_FLAGS = (
    "-std=c++17 -O3 -fno-fast-math -fno-math-errno -fno-trapping-math -ffp-contract=off "
    "-fno-exceptions -fvisibility=default -fPIC -pthread -pipe"
)
#: The instruction sets that pay, by NumPy's names, each needing those before it. Arm's own baseline suffices.
_INSTRUCTION_SETS = {
    ("AVX2", "FMA3", "F16C"): "-mavx2 -mfma -mf16c",
    ("AVX512_SKX",): "-mavx512f -mavx512vl -mavx512bw -mavx512dq",
}


def library(source: str) -> ctypes.CDLL:
    """Compile and load source, or raise BuildError. A failure is cached too, so that no later step tries again."""
    found = _library(source, os.environ.get("CXX", ""))
    if isinstance(found, str):
        raise BuildError(f"the native backend cannot be built: {found}")
    return found


@cache
def _library(source: str, cxx: str) -> ctypes.CDLL | str:
    try:
        command = [*compiler(cxx), *flags(), "-shared"]
        if sys.platform == "darwin":
            command += ["-undefined", "dynamic_lookup"]  # for Python's own functions
        # Files stand for the compiler's version, which it would take a run to ask.
        tools = [os.stat(path) for word in command if not word.startswith("-") and (path := shutil.which(word))]
        versions = [(each.st_size, each.st_mtime) for each in tools]
        identity = source, command, versions, platform.machine(), platform.libc_ver()
        return fetch(hashlib.sha256(repr(identity).encode()).hexdigest()[:32], partial(_compile, command, source))
    except (BuildError, OSError, ValueError) as error:
        return str(error)


def compiler(cxx: str) -> list[str]:
    if os.name != "posix":
        raise BuildError("it needs a POSIX system, such as Linux")
    name, *arguments = [cxx] if shutil.which(cxx) else shlex.split(cxx) or [""]
    for each in [name] if name else _USUAL_NAMES:
        if path := shutil.which(each):
            return [path, *arguments]
    if name:
        raise BuildError(f"CXX names the compiler {name!r}, which was not found")
    raise BuildError(f"no C++ compiler was found as {', '.join(_USUAL_NAMES)}; install GCC or Clang, or set CXX")


def flags() -> list[str]:
    """Return the compiler's flags. Unlike -march=native they name the CPU's features, so machines can share a cache."""
    chosen, features = _FLAGS.split(), getattr(sys.modules.get("numpy._core._multiarray_umath"), "__cpu_features__", {})
    for needed, more in _INSTRUCTION_SETS.items():
        if not all(map(features.get, needed)):
            break
        chosen += more.split()
    return chosen


def _compile(command: list[str], source: str) -> bytes:
    import subprocess

    with tempfile.TemporaryDirectory() as workshop:
        code, target = Path(workshop, "library.cpp"), Path(workshop, "library.so")
        code.write_text(source, encoding="utf-8")
        try:
            done = subprocess.run(
                [*command, str(code), "-o", str(target)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                timeout=_SECONDS,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            reason = error if isinstance(error, OSError) else f"it took more than {_SECONDS} s"
            raise BuildError(f"the compiler {command[0]} did not run: {reason}") from None
        if done.returncode or not target.exists():
            output = done.stdout.strip()[:4000] or "no message and no library"
            raise BuildError(f"the compiler {command[0]} ended with status {done.returncode}: {output}")
        return target.read_bytes()


def fetch(key: str, build: Callable[[], bytes]) -> ctypes.CDLL:
    """Load the library of this key, which `build` makes if need be. Raises OSError if no folder will do."""
    problems = []
    with ExitStack() as cleanup:
        for folder in _folders(cleanup):
            try:
                folder = _private(folder)
                return _cached(folder, key) or _stored(folder, key, build())
            except OSError as error:  # such as a read-only or full disk, or one mounted noexec
                problems.append(str(error))
    raise OSError(f"no folder can hold a library: {'; '.join(problems)}")


def _folders(cleanup: ExitStack) -> Iterator[Path]:
    cache = os.environ.get("XDG_CACHE_HOME", "")
    cache = cache if os.path.isabs(cache) else os.path.expanduser("~/.cache")
    if os.path.isabs(cache):
        yield Path(cache, "optim_gpu")
    yield Path(tempfile.gettempdir(), f"optim_gpu-{os.geteuid()}")
    yield Path(cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))


def _private(folder: Path) -> Path:
    """Resolve a folder's links, and make it if it is missing. Raise if another user could replace it or its files."""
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
    """Whether this is the user's private group. Many systems give each user one, and a umask that lets it write."""
    import grp
    import pwd

    with suppress(KeyError):
        user, group = pwd.getpwuid(os.geteuid()), grp.getgrgid(gid)
        # In containers, other users are often given root's group.
        return 0 != gid == user.pw_gid and group.gr_name == user.pw_name and {*group.gr_mem} <= {user.pw_name}
    return False


def _name(key: str, library: bytes) -> str:
    """Name a library's file, with a digest of its contents: loading a truncated library can kill the process."""
    return f"{key}-{hashlib.sha256(library).hexdigest()[:16]}.so"


def _cached(folder: Path, key: str) -> ctypes.CDLL | None:
    for path in [folder / name for name in os.listdir(folder) if name.startswith(key)]:
        with suppress(OSError):
            if not _others_can_write(path.lstat()) and path.name == _name(key, path.read_bytes()):
                return ctypes.CDLL(str(path))
    return None


def _stored(folder: Path, key: str, library: bytes) -> ctypes.CDLL:
    """Write a library into the cache and load it. The rename is atomic, since other processes may build it too."""
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=folder) as workshop:
        draft = Path(workshop, "library.so")
        draft.write_bytes(library)
        draft.chmod(0o700)
        return ctypes.CDLL(str(draft.replace(folder / _name(key, library))))
