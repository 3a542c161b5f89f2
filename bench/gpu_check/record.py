"""What one run of one part found, as a JSON file. Its name keeps devices, sources and trials apart."""

from __future__ import annotations

import json
import os
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from .. import report
from ..harness.machine import ROOT
from .board import FAILED, NOT_RUN, PASSED, SKIPPED, Outcome

RESULTS = ROOT / "bench" / "results"


@dataclass
class Record:
    part: int
    facts: dict[str, str]
    notes: list[str]
    tiny: bool
    simulated: bool
    began: str  #: in UTC
    seconds: float = 0
    counts: dict[str, dict[str, int]] = field(default_factory=dict)  #: by path, then by status
    skips: dict[str, dict[str, int]] = field(default_factory=dict)  #: by path, then by reason
    failures: dict[str, str] = field(default_factory=dict)  #: by case
    figures: list[dict[str, Any]] = field(default_factory=list)

    @property
    def device(self) -> str:
        return self.facts["device"]

    @property
    def source(self) -> str:
        return self.facts["source hash"]

    @property
    def report_name(self) -> str:
        """Records add up only if they agree in this."""
        return "-".join([*re.findall("[a-z0-9]+", self.device.lower()), self.source, *["tiny"] * self.tiny]) + ".md"

    def fill(self, outcomes: list[Outcome]) -> None:
        outcomes = [each._replace(detail=_shortened(each.detail)) for each in outcomes if each.paths]
        for path in dict.fromkeys(path for each in outcomes for path in each.paths):
            own = [each for each in outcomes if path in each.paths]
            self.counts[path] = dict(Counter(each.status for each in own))
            self.skips[path] = dict(Counter(each.detail for each in own if each.status == SKIPPED))
        self.failures = {each.case: each.detail for each in outcomes if each.status == FAILED}
        self.figures = [each.figures for each in outcomes if each.figures]

    def ran(self, path: str) -> bool:
        return bool(self.counts.get(path, {}).keys() & {PASSED, FAILED})

    def verdict(self, path: str) -> str:
        found = self.counts.get(path, {}).keys()
        if not self.ran(path):
            return SKIPPED if found == {SKIPPED} else NOT_RUN
        verdict = "FAILED" if FAILED in found else PASSED if found == {PASSED} else "passed in part"
        return verdict + (" on the simulator" if self.simulated else " in a trial" if self.tiny else "")

    def is_good(self, path: str) -> bool:
        """A skip is no fault. A path without any case is one, since its pattern must be out of date."""
        return path in self.counts and not self.counts[path].keys() & {FAILED, NOT_RUN}

    def write(self, folder: Path) -> None:
        name = f"{self.report_name.removesuffix('.md')}.part-{self.part}.json"
        report.write(folder / name, json.dumps(asdict(self), indent=1) + "\n")


def read_records(folders: Iterable[Path]) -> list[Record]:
    """The oldest first."""
    files = [file for folder in folders for file in folder.glob("*.part-*.json")]
    return sorted((Record(**json.loads(file.read_text())) for file in files), key=lambda record: record.began)


def _shortened(text: str) -> str:
    """A crash says the most at its start, and a failed test at its end."""
    text = text.replace(f"{ROOT}{os.sep}", "")
    return text if len(text) < 3000 else f"{text[:1500]}\n...\n{text[-1500:]}"
