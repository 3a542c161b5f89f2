"""Adds up the parts' records: to a report for one device and source, and to the table in docs/gpu-check.md."""

from __future__ import annotations

from .. import report
from ..harness.measure import Results, Row
from .parts import PARTS, paths_of
from .record import Record

_FAILURES_SHOWN = 20


def markdown(latest: Record, records: list[Record]) -> str:
    """The report for `latest`'s device and source. Of a part that ran twice, the later run counts."""
    parts = _parts(latest, records)
    results = results_of(parts)
    for item in latest.facts:
        values = {f"part {each.part}": each.facts.get(item, "") for each in parts}
        listed = "; ".join(f"{part}: {value}" for part, value in values.items())
        results.facts[item] = latest.facts[item] if set(values.values()) == {latest.facts[item]} else listed
    for each in parts:
        results.facts[f"part {each.part}"] = f"began {each.began[:19]} UTC, and ran for {each.seconds:.0f} s"
    title = f"{'Trial of the ' * latest.tiny}GPU check on {latest.device}"
    return report.markdown(results, title, "\n\n".join(filter(None, [status(latest, records), _failures(parts)])))


def results_of(parts: list[Record]) -> Results:
    results = Results({}, on_gpu=True, notes=list(dict.fromkeys(note for each in parts for note in each.notes)))
    for figures in (figures for each in parts for figures in each.figures):
        results.rows += [Row(*row) for row in figures["rows"]]
        results.host_seconds |= figures["host_seconds"]
        results.start_seconds |= figures["start_seconds"]
        results.peaks |= figures.get("peaks", {})
    return results


def status(latest: Record, records: list[Record]) -> str:
    """Whether each path ran, and why cases were skipped. Another source's result is only ever a remark."""
    parts = {each.part: each for each in _parts(latest, records)}
    others = [
        each
        for each in records
        if (each.device, each.tiny) == (latest.device, latest.tiny) and each.source != latest.source
    ]
    rows, skips = [], []
    for part in PARTS:
        own = parts.get(part)
        for path in [path.name for path in paths_of(part)]:
            counts = ", ".join(f"{count} {kind}" for kind, count in own.counts.get(path, {}).items()) if own else ""
            remarks = [f"source {each.source}: {each.verdict(path)}" for each in others if each.ran(path)]
            source, remark = (latest.source, "") if own and own.ran(path) else ("–", remarks[-1] if remarks else "")
            rows.append((path, str(part), own.verdict(path) if own else "not run", source, counts, remark))
            skips += [(path, str(n), reason) for reason, n in own.skips.get(path, {}).items()] if own else []
    tables = [
        report.table("Paths", ("path", "part", "result", "source", "cases", "last run of another source"), rows),
        report.table("Skipped", ("path", "cases or files", "reason"), skips),
    ]
    return "\n\n".join(filter(None, tables))


def where_each_path_has_run(records: list[Record]) -> str:
    """The manual's table, with a row for each path: its last full run on each real GPU, or else where it has run."""
    on_gpus = [each for each in records if not each.tiny and not each.simulated]
    lines = ["| what | part | where it has run |", "| --- | --- | --- |"]
    for part in PARTS:
        for path in paths_of(part):
            last = {each.device: each for each in on_gpus if each.ran(path.name)}
            runs = [_cited(each, path.name) for each in last.values()]
            lines.append(f"| {path.name} | {part} | {'; '.join(runs) or path.without_card} |")
    return "\n".join(lines)


def _cited(record: Record, path: str) -> str:
    link = f"[{record.verdict(path)}](../bench/results/{record.report_name})"
    return f"{record.device}, source `{record.source}`: {link}"


def _parts(latest: Record, records: list[Record]) -> list[Record]:
    parts = {each.part: each for each in records if each.report_name == latest.report_name}
    return [parts[part] for part in sorted(parts)]


def _failures(parts: list[Record]) -> str:
    failures = [f"`{case}`\n\n```\n{detail}\n```" for each in parts for case, detail in each.failures.items()]
    if (more := len(failures) - _FAILURES_SHOWN) > 0:
        failures[_FAILURES_SHOWN:] = [f"The parts' JSON files have {more} more."]
    return "\n\n".join(["## Failures", *failures]) if failures else ""
