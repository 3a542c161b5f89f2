"""Has pytest collect the GPU tests, and runs those of one stage as a worker's cases."""

from __future__ import annotations

import re
from collections.abc import Generator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from ..harness.machine import ROOT, Machine
from .board import FAILED, PASSED, SKIPPED, Board, Outcome, read_outcomes
from .cases import Case, work
from .parts import CodePath, Stage, path_of

_ARGUMENTS = [
    *("tests", "--ignore=tests/fixtures", "--ignore=tests/integration", "--require-gpu"),
    *("-m", "(gpu or card) and not simulator and not thorough"),
    *("-o", "addopts=", "-qq", "--tb=short", "-p", "no:cacheprovider", "-p", "no:faulthandler"),
]


def run_tests(board: Board, machine: Machine, stage: Stage, tiny: bool) -> int:
    """Return 0 if pytest itself worked. The tests' outcomes go to the board."""
    failed = {outcome.case for outcome in read_outcomes(board.folder) if outcome.status == FAILED}
    plugin = _Plugin(board, machine, stage, tiny, failed)
    code = pytest.main(_ARGUMENTS, [plugin])
    return 0 if plugin.done else int(code)


@dataclass(eq=False)
class _Plugin:
    board: Board
    machine: Machine
    stage: Stage
    tiny: bool
    failed: set[str]  #: before this worker began. Importing such a file again might end this one too
    reports: list[pytest.TestReport] = field(default_factory=list)
    done: bool = False

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        return collection_path.relative_to(ROOT).as_posix() in self.failed or None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        case = Outcome(collector.nodeid, self._paths_in(collector.path))
        with self.board.busy(case):
            report = yield
        if not report.passed:
            self.board.post(_judged(case, [report]))
        return report

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        cases: list[Case] = []
        for path in self.stage.paths:
            own = {item: Outcome(item.nodeid, [path.name]) for item in session.items if _path_of(item) == path}
            for item in list(own):
                if reason := self._why_not(item):
                    self.board.post(own.pop(item)._replace(status=SKIPPED, detail=reason))
            chosen = sorted(own, key=lambda item: path.quick not in item.name)[:1] if self.tiny else own
            cases += [(own[item], partial(self._run, item)) for item in chosen]
        work(self.board, self.machine, cases)
        self.done = True
        return True

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.reports.append(report)

    def _run(self, item: pytest.Item, case: Outcome) -> Outcome:
        self.reports.clear()
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        return _judged(case, self.reports)

    def _why_not(self, item: pytest.Item) -> str:
        if self.machine.simulated and item.get_closest_marker("card"):
            return "needs a real GPU"
        return "too large for --tiny" if self.tiny and item.get_closest_marker("slow") else ""

    def _paths_in(self, file: Path) -> list[str]:
        """A file that does not import shows only in its text whether it has GPU tests, and their markers."""
        if file.is_dir():
            return [path.name for path in self.stage.paths]
        if not re.search(
            r"\b(xp|cupy|cuda|put|device|backend)\b[,)]|mark\.(gpu|card)", text := file.read_text("utf-8")
        ):
            return []
        name, markers = file.relative_to(ROOT).as_posix(), ["", *re.findall(r"mark\.(\w+)", text)]
        found = {path_of(name, timed=False, labels=[marker]) for marker in markers}
        return [path.name for path in self.stage.paths if path in found]


def _path_of(item: Any) -> CodePath:
    labels = [*(marker.name for marker in item.iter_markers()), *item.fixturenames]
    return path_of(item.nodeid.partition("::")[0], timed=False, labels=labels)


def _judged(case: Outcome, reports: list[Any]) -> Outcome:
    if failures := [report.longreprtext for report in reports if report.failed]:
        return case._replace(status=FAILED, detail="\n".join(failures))
    for report in reports:
        if report.skipped:
            reason = "fails, as expected" if hasattr(report, "wasxfail") else report.longrepr[2]
            return case._replace(status=SKIPPED, detail=reason.removeprefix("Skipped: "))
    return case._replace(status=PASSED)
