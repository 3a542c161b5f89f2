"""The folder through which workers share out a stage's cases, and which outlives a worker's crash."""

from __future__ import annotations

import hashlib
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

#: Of two outcomes of one case, the later in this list counts.
STATUSES = NOT_RUN, PASSED, SKIPPED, FAILED = "not run", "passed", "skipped", "failed"


class Outcome(NamedTuple):
    case: str  #: a test, a test file that does not import, or a measurement
    paths: list[str]
    status: str = NOT_RUN
    detail: str = ""
    figures: dict[str, Any] | None = None  #: a measurement's results


class Board:
    """One worker's place in the folder."""

    def __init__(self, folder: Path, worker: str) -> None:
        self.folder = folder
        self.log, self._posts, self._busy = (folder / f"{worker}.{kind}" for kind in ("log", "posts", "busy"))
        self._busy.touch()

    def claim(self, case: str) -> bool:
        """Only the first worker to ask gets the case."""
        try:
            (self.folder / hashlib.sha256(case.encode()).hexdigest()).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def post(self, *outcomes: Outcome) -> None:
        with self._posts.open("a") as file:
            file.writelines(json.dumps(outcome) + "\n" for outcome in outcomes)

    @contextmanager
    def busy(self, case: Outcome) -> Iterator[None]:
        """If the block is not left normally, the case stays unfinished, with its own output in the log."""
        self.log.write_text("")
        self._busy.write_text(json.dumps(case))
        yield
        self._busy.write_text("")

    def unfinished(self) -> Outcome | None:
        return Outcome(*json.loads(text)) if (text := self._busy.read_text()) else None

    def seconds_on_case(self) -> float:
        return time.time() - self._busy.stat().st_mtime


def read_outcomes(folder: Path) -> list[Outcome]:
    """Each case's outcome so far, from all workers."""
    found: dict[str, Outcome] = {}
    for posts in sorted(folder.glob("*.posts")):
        for line in posts.read_text().split("\n")[:-1]:  # The last line may be half written.
            new = Outcome(*json.loads(line))
            found[new.case] = max(found.get(new.case, new), new, key=lambda each: STATUSES.index(each.status))
    return list(found.values())
