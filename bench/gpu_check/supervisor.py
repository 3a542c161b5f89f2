"""Runs a stage in worker processes, and replaces each one that crashes, hangs or loses the GPU."""

from __future__ import annotations

import itertools
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from ..harness.machine import ROOT
from .board import FAILED, Board, Outcome, read_outcomes
from .parts import Stage

#: Seconds between saves, and those that a worker gets to stop the processes that it started.
_SAVE_EVERY, _GRACE = 10, 5


class _Worker:
    def __init__(self, folder: Path, number: int) -> None:
        self.board = Board(folder, name := f"{number:04}")
        command = [sys.executable, "-m", "bench.gpu_check.worker", str(folder), name]
        with self.board.log.open("a") as log:
            self.process = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def blame(self, case: Outcome, reason: str) -> None:
        output = self.board.log.read_text(errors="replace").strip()
        self.board.post(case._replace(status=FAILED, detail=f"{reason}\n{output}"))


def run_stage(stage: Stage, tiny: bool, count: int, deadline: float, save: Callable[[list[Outcome]], None]) -> None:
    """`save` gets all outcomes so far: now and then, and at any kind of end."""
    with TemporaryDirectory(ignore_cleanup_errors=True) as name:
        folder, numbers, saved = Path(name), itertools.count(), time.monotonic()
        (folder / "job").write_bytes(pickle.dumps((stage, tiny)))
        workers = [_Worker(folder, next(numbers)) for _ in range(count)]
        try:
            while workers and time.monotonic() < deadline:
                time.sleep(0.1)
                workers += [_Worker(folder, next(numbers)) for _ in range(_retire(workers, stage))]
                if time.monotonic() > saved + _SAVE_EVERY:
                    save(read_outcomes(folder))
                    saved = time.monotonic()
        finally:
            _stop(workers)
            save(read_outcomes(folder))


def _retire(workers: list[_Worker], stage: Stage) -> int:
    """Remove those that have ended or hang, and return how many of them a case brought down."""
    ended = [worker for worker in workers if worker.process.poll() is not None]
    hung = [worker for worker in workers if worker not in ended and worker.board.seconds_on_case() > stage.patience]
    cases = {worker: worker.board.unfinished() for worker in ended + hung}
    _stop(hung)
    for worker, case in cases.items():
        workers.remove(worker)
        code = worker.process.returncode
        reason = f"Stopped after {stage.patience:g} s." if worker in hung else f"The process ended with status {code}."
        if case or code != 0:  # Without a case to blame, another worker would fare no better.
            worker.blame(case or Outcome("the worker itself", [path.name for path in stage.paths]), reason)
    return sum(case is not None for case in cases.values())


def _stop(workers: list[_Worker]) -> None:
    for how in (signal.SIGINT, signal.SIGKILL):
        for worker in workers:
            worker.process.send_signal(how)
        end = time.monotonic() + _GRACE
        for worker in workers:
            with suppress(subprocess.TimeoutExpired):
                worker.process.wait(max(end - time.monotonic(), 0))
