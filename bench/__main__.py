"""Times every rule beside torch, hand-written steps and a copy, on the GPU if there is one."""

from __future__ import annotations

import argparse
import sys
import time
from pathlib import Path

from . import report
from .counts import counts
from .harness import timing
from .harness.machine import ROOT, find_cpu, find_gpu, optional
from .harness.measure import Results, attempt
from .harness.workloads import DENSE, NAMES
from .scenarios.by_hand import CASES
from .scenarios.catalogue import caveats, measurements
from .scenarios.references import REFERENCES


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="time the CPU even if there is a GPU")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy CPU: ignore other processes")
    parser.add_argument("--rules", nargs="+", choices=[*CASES, *REFERENCES, "Muon"], default=())
    parser.add_argument("--workloads", nargs="+", choices=NAMES, default=())
    parser.add_argument("--tiny", action="store_true", help="only try the path, on tiny arrays")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "bench", help="the folder for the results")
    arguments = parser.parse_args()

    machine = (None if arguments.cpu or arguments.cpu_time else find_gpu()) or find_cpu()
    if machine.simulated:
        print("The GPU is simulated, so its work is counted and not timed. --cpu times the CPU.", file=sys.stderr)
        print(text := counts(machine, arguments.tiny))
        return report.write(arguments.out / "counts.md", text + "\n")
    results = Results(machine.facts(), machine.on_gpu, caveats(machine, arguments.tiny))
    if arguments.cpu_time:
        timing.clock = time.process_time
        results.notes.append("Steps are timed by the process's CPU time.")
    for measurement in measurements(machine, arguments.tiny, arguments.rules, arguments.workloads):
        print(f"measuring {measurement.name}", file=sys.stderr)
        attempt(measurement, machine, results)

    text = report.markdown(results, f"Benchmark on {machine.name}")
    print(text)
    report.write(arguments.out / "bench.md", text)
    report.write(arguments.out / "bench.json", report.as_json(results))
    if any(row.workload in DENSE for row in results.rows) and optional("matplotlib"):
        report.draw(results, arguments.out / "bench.png")
    else:
        print("There is no chart, which needs a dense workload and matplotlib.", file=sys.stderr)
    print(f"Wrote to {arguments.out}", file=sys.stderr)
    sys.exit(1 if results.failures else 0)


if __name__ == "__main__":
    main()
