"""How many threads the native backend may use."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cache
from itertools import chain
from pathlib import Path
from typing import TypeVar

from .options.checks import check_count

T = TypeVar("T")
R = TypeVar("R")
_MOST = 4096
_chosen: int | None = None


def set_num_threads(n: int | None) -> None:
    """Set the most threads that a step on NumPy arrays uses. The result does not depend on it.

    None restores the default: as many as the process's CPU affinity, its cgroup quota and OMP_NUM_THREADS allow.

    A step takes at most one thread for each 262,144 elements, where a sparse row counts as 16 more. It needs about 40
    KB of the calling thread's stack with a large transposed gradient, and about 200 KB with row or column state.
    """
    global _chosen
    _chosen = None if n is None else min(check_count("n", n, 1), _MOST)


def get_num_threads() -> int:
    """The most threads that a step on NumPy arrays uses. A small step uses fewer."""
    if _chosen:
        return _chosen
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()  # It may list nested levels.
    return min(usable or 1, cpu_quota(), (outermost.isdecimal() and int(outermost)) or _MOST)


def in_threads(work: Callable[[T], R], items: Collection[T]) -> list[R]:
    """For repeatable work that releases the GIL. There are at most four threads, since each may hold an array."""
    threads, listed = min(get_num_threads(), 4), list(items)
    size = 1 + len(listed) // (16 * threads)  # A task of the pool costs more than the work on a small array.
    batches = [map(work, listed[first : first + size]) for first in range(0, len(listed), size)]
    try:
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(threads) as pool:
            return list(chain.from_iterable(pool.map(list, batches)))
    except RuntimeError:  # Once the main thread has ended, as in `atexit`, Python refuses both the import and the pool.
        return list(map(work, items))


@cache
def cpu_quota(root: Path = Path("/")) -> int:
    """The CPUs' worth of time that the tightest of the process's cgroups grants, rounded up."""
    quota = _MOST
    for line in _read(root / "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        # A container sees its own cgroup as the top one, so the deeper folders may not exist.
        for group in (own := Path(path.lstrip("/")), *own.parents):
            folder = root / "sys/fs/cgroup" / controllers / group
            with suppress(ValueError):  # no such file, or no limit
                time, period = map(int, " ".join(_read(folder / name) for name in files).split())
                quota = min(quota, math.ceil(time / period)) if time > 0 else quota
    return quota


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
