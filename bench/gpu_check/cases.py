"""How a worker goes through its cases, be they tests or measurements."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Sequence
from typing import TypeAlias

from ..harness.machine import Machine
from .board import Board, Outcome

#: A case that has not run yet, and what runs it.
Case: TypeAlias = tuple[Outcome, Callable[[Outcome], Outcome]]


def work(board: Board, machine: Machine, cases: Sequence[Case]) -> None:
    """The paths take turns, so that one which hangs again and again cannot use up the others' time."""
    board.post(*(case for case, _ in cases))
    turns = {case.paths[0]: itertools.count() for case, _ in cases}
    for case, run in sorted(cases, key=lambda each: next(turns[each[0].paths[0]])):
        if board.claim(case.case):
            with board.busy(case):
                board.post(run(case))
                _leave_a_broken_gpu(machine)


def _leave_a_broken_gpu(machine: Machine) -> None:
    """After some errors, CUDA fails every later call of the process."""
    try:
        machine.wait()
    except Exception as error:
        print(f"The GPU is unusable after this case: {error}", flush=True)
        os._exit(1)
