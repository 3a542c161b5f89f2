"""Tests and times a GPU with what is installed. Each part ends within 8 minutes, and the parts add up to one report."""

from __future__ import annotations

import argparse
import datetime
import os
import signal
import sys
import time
from collections import Counter
from functools import partial
from pathlib import Path

from .. import report
from ..harness.machine import ROOT, Machine, find_gpu
from ..scenarios.catalogue import caveats
from . import summary
from .board import Outcome
from .parts import PARTS, paths_of
from .record import RESULTS, Record, read_records
from .supervisor import run_stage

#: Bytes of the GPU's memory for each worker's context and arrays.
_WORKER_MEMORY = 2**31


def run_part(part: int, machine: Machine, tiny: bool, folder: Path, start: float) -> Record:
    began = datetime.datetime.now(datetime.UTC).replace(tzinfo=None).isoformat(" ", "microseconds")
    record = Record(part, machine.facts(), caveats(machine, tiny), tiny, machine.simulated, began)
    by_stage: dict[int, list[Outcome]] = {}

    def save(stage: int, outcomes: list[Outcome]) -> None:
        by_stage[stage] = outcomes
        record.fill(so_far := [outcome for each in by_stage.values() for outcome in each if outcome.paths])
        record.seconds = round(time.monotonic() - start)
        record.write(folder)
        write_report(record, folder)
        counts = ", ".join(f"{n} {status}" for status, n in Counter(each.status for each in so_far).items())
        print(f"part {part}, {record.seconds:3.0f} s: {counts or 'starting'}", flush=True)

    save(0, [])
    try:
        for number, stage in enumerate(PARTS[part]):
            workers = 1 if tiny else max(min(stage.workers, os.cpu_count() or 1, machine.memory // _WORKER_MEMORY), 1)
            run_stage(stage, tiny, workers, start + stage.end, partial(save, number))
    finally:  # A borrowed machine's files may be lost, and its output is then all that is left.
        print(f"\n{report.table_of_targets(summary.results_of([record]))}\n", flush=True)
    return record


def write_report(record: Record, folder: Path) -> None:
    report.write(folder / record.report_name, summary.markdown(record, read_records([RESULTS, folder])))


def add_up(folder: Path) -> None:
    for record in {each.report_name: each for each in read_records([folder])}.values():
        write_report(record, folder)
        print(f"Wrote {folder / record.report_name}")
    print("The table for docs/gpu-check.md, from bench/results:")
    print(summary.where_each_path_has_run(read_records([RESULTS])))


def main() -> None:
    start = time.monotonic()
    parser = argparse.ArgumentParser("python -m bench.gpu_check", description=__doc__)
    parts = "1 settles the most, 2 has the other tests, and 3 the other timings (default: all, one after another)"
    parser.add_argument("--part", type=int, nargs="+", choices=PARTS, default=list(PARTS), help=parts)
    parser.add_argument("--tiny", action="store_true", help="only try the check: a few tests, and tiny arrays")
    parser.add_argument("--out", type=Path, help="the report's folder (default: bench/results, or build with --tiny)")
    parser.add_argument("--report", action="store_true", help="run nothing, but add up the parts that the folder has")
    arguments = parser.parse_args()
    folder = arguments.out or (ROOT / "build" if arguments.tiny else RESULTS)
    if arguments.report:
        return add_up(folder)

    machine = find_gpu()
    if machine is None:
        sys.exit("CuPy finds no GPU. `python -m optim_gpu` says why.")
    if machine.simulated and not arguments.tiny:
        sys.exit("The GPU is simulated, so it has no timings. --tiny tries the check without them.")
    records = []
    for part in arguments.part:
        records.append(run_part(part, machine, arguments.tiny, folder, start))
        start = time.monotonic()
    for case, detail in [failure for record in records for failure in record.failures.items()]:
        print(f"\nFAILED {case}\n{detail}")
    print(f"\n{summary.status(records[-1], read_records([RESULTS, folder]))}")
    print(f"\nThe report is in {folder / records[-1].report_name}")
    sys.exit(0 if all(each.is_good(path.name) for each in records for path in paths_of(each.part)) else 1)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # It then stops its workers and saves, as after Ctrl-C.
    main()
