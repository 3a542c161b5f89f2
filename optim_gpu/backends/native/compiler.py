"""Turns C++ source into a loaded library, with the system's compiler."""

from __future__ import annotations

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import sys
import tempfile
from functools import cache, partial
from pathlib import Path

from ...errors import BuildError
from .disk_cache import fetch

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
    """Raises BuildError with the cause. A failure is remembered too, so the compiler is not tried at every step."""
    found = _library(source, os.environ.get("CXX", ""))
    if isinstance(found, str):
        raise BuildError(f"the native backend cannot be built: {found}")
    return found


@cache
def _library(source: str, cxx: str) -> ctypes.CDLL | str:
    try:
        command = [*compiler(cxx), *flags(), "-shared"]
        command += ["-undefined", "dynamic_lookup"] * (sys.platform == "darwin")  # for Python's own functions
        # Files stand for the compiler's version, which it would take a run to ask.
        tools = [os.stat(path) for word in command if not word.startswith("-") and (path := shutil.which(word))]
        identity = (
            source,
            command,
            [(each.st_size, each.st_mtime) for each in tools],
            platform.machine(),
            platform.libc_ver(),
        )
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
    """The compiler's flags. Unlike -march=native they name the CPU's features, so machines can share a cache."""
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
