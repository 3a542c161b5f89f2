"""A process that takes a stage's cases one by one, until none is left or one brings it down."""

from __future__ import annotations

import faulthandler
import os
import pickle
import signal
import sys
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from ..harness.machine import Machine, find_gpu
from ..harness.measure import Measurement, Results, attempt
from ..scenarios.catalogue import measurements
from .board import FAILED, PASSED, SKIPPED, Board, Outcome
from .cases import work
from .parts import Stage, path_of

#: Between them, these rules have each kind of contender.
_TINY_RULES = ("AdamW", "LAMB", "Adafactor", "Muon", "ASGD")


def chosen_measurements(machine: Machine, tiny: bool) -> Iterator[Measurement]:
    return measurements(machine, tiny, _TINY_RULES if tiny else ())


def _measure(measurement: Measurement, machine: Machine, case: Outcome) -> Outcome:
    attempt(measurement, machine, results := Results({}, on_gpu=True))
    status = FAILED if results.failures else SKIPPED if results.notes else PASSED
    detail = "\n".join(results.failures) or "".join(results.notes).removeprefix(f"Left out: {case.case} ").rstrip(".")
    return case._replace(status=status, detail=detail, figures=vars(results))


def _take_measurements(board: Board, machine: Machine, stage: Stage, tiny: bool) -> None:
    cases = [
        (Outcome(each.name, [path.name]), partial(_measure, each, machine))
        for each in chosen_measurements(machine, tiny)
        if (path := path_of(each.name, timed=True)) in stage.paths
    ]
    work(board, machine, cases)


def main(folder: Path, name: str) -> None:
    # A crash, or the signal that ends a hang, shows where it happened. pytest redirects descriptor 2 itself.
    faulthandler.enable(log := os.dup(2))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    faulthandler.register(signal.SIGINT, log, chain=True)

    board, (stage, tiny) = Board(folder, name), pickle.loads((folder / "job").read_bytes())
    if (machine := find_gpu()) is None:
        sys.exit("CuPy no longer finds a GPU.")
    if stage.timed:
        _take_measurements(board, machine, stage, tiny)
    elif find_spec("pytest"):
        from .testing import run_tests

        sys.exit(run_tests(board, machine, stage, tiny))
    else:
        board.post(Outcome("the tests", [path.name for path in stage.paths], SKIPPED, "needs pytest"))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
