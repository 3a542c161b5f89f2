"""Runs the GPU tests and the benchmark on a card, with what is installed, and writes one report."""

from __future__ import annotations

import argparse
import os
import re
import signal
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

from . import report
from .machine import ROOT, find_gpu
from .measure import Results, measure

#: Seconds from the start by which the tests must end, and after which no measurement begins.
TESTS_END, BENCH_END = 240, 440
#: What --tiny tries. The rules have each kind of contender between them.
TINY_TESTS, TINY_RULES = ["-k", "each_family_of_kernels"], ("AdamW", "LAMB")


def run_tests(tiny: bool, seconds: float) -> tuple[bool, str]:
    """Return whether they passed, and the end of pytest's output."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "--require-gpu", "tests"]
    command += TINY_TESTS if tiny else ["-m", "gpu and not simulator and not thorough"]
    if find_spec("xdist") and not tiny:  # Most of the time goes into compiling.
        command += ["-n", "auto", "--maxprocesses", "12"]
    with subprocess.Popen(command, cwd=ROOT, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as pytest:
        try:
            output = pytest.communicate(timeout=seconds)[0]
        except subprocess.TimeoutExpired:
            pytest.send_signal(signal.SIGINT)  # pytest then prints what it has
            try:
                output = pytest.communicate(timeout=15)[0]
            except subprocess.TimeoutExpired:
                pytest.kill()
                output = ""
            output += f"\nStopped after {seconds:.0f} s."
    print(output, flush=True)
    lines = [line for line in output.replace(f"{ROOT}{os.sep}", "").splitlines() if not line.endswith("%]")]
    passed = pytest.returncode == 0
    if passed:
        lines = [line for line in lines[:-1] if line.startswith("SKIPPED")] + lines[-1:]
    return passed, "\n".join(lines[-80:])


def main() -> None:
    start = time.monotonic()
    parser = argparse.ArgumentParser("python -m bench.gpu_check", description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only try the path: a few tests, and tiny arrays")
    parser.add_argument("--out", type=Path, help="the report's folder (default: bench/results, or build with --tiny)")
    arguments = parser.parse_args()

    machine = find_gpu()
    if machine is None:
        sys.exit("CuPy finds no GPU. `python -m optim_gpu` says why.")
    if machine.simulated and not arguments.tiny:
        sys.exit("The GPU is simulated, so it has no timings. --tiny tries the path without them.")
    folder = arguments.out or ROOT / ("build" if arguments.tiny else "bench/results")
    path = folder / f"{'-'.join(re.findall('[a-z0-9]+', machine.name.lower()))}.md"
    results, tests = Results(machine.facts(), on_gpu=True), ""

    def save(status: str) -> None:
        report.write(path, report.markdown(results, f"GPU check on {machine.name}", f"## Status\n\n{status}{tests}"))
        print(f"{time.monotonic() - start:4.0f} s  {status}", flush=True)

    save("Incomplete: the tests have not ended.")
    passed, output = run_tests(arguments.tiny, TESTS_END - (time.monotonic() - start))
    verdict = "The tests passed." if passed else "THE TESTS FAILED."
    tests = f"\n\n```\n{output}\n```"
    save(f"Incomplete: nothing is measured yet. {verdict}")
    for done in measure(machine, results, arguments.tiny, TINY_RULES * arguments.tiny):
        save(f"Incomplete: measured as far as {done}. {verdict}")
        if time.monotonic() - start > BENCH_END:
            sys.exit(f"Out of time. The report so far is in {path}")
    save(f"Complete in {time.monotonic() - start:.0f} s. {verdict}")
    print(f"The report is in {path}")
    sys.exit(0 if passed and not results.failures else 1)


if __name__ == "__main__":
    main()
