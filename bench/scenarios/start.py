"""What a new process waits for: the import, a first step with an empty cache and with a filled one, and many arrays."""

from __future__ import annotations

import json
import math
import os
import statistics
import subprocess
import sys
from tempfile import TemporaryDirectory

from ..harness.machine import ROOT, Machine

IMPORT = "import, beyond NumPy's"
_PROGRAM = """
import sys, time, numpy
marks = [time.perf_counter()]
import optim_gpu as og
marks += [time.perf_counter()]
og.Adam
marks += [time.perf_counter()]
xp = __import__(sys.argv[1])
weights, grads = (list(xp.ones((int(sys.argv[2]), 4), "float32")) for _ in range(2))
marks += [time.perf_counter()]
opt = og.Adam(weights)
for _ in range(3):
    marks += [time.perf_counter()]
    opt.step(grads)
    float(weights[0][0])
print(numpy.diff([*marks, time.perf_counter()]).tolist())
"""


def seconds(machine: Machine, tiny: bool) -> dict[str, float]:
    many, rounds = (10, 1) if tiny else (100_000, 3)
    with TemporaryDirectory() as folder:

        def run(arrays: int, cache: int) -> list[float]:
            """An installed package has its bytecode."""
            caches = dict.fromkeys(("XDG_CACHE_HOME", "CUPY_CACHE_DIR"), f"{folder}/{cache}")
            variables = os.environ | caches | {"PYTHONPYCACHEPREFIX": f"{folder}/code", "PYTHONDONTWRITEBYTECODE": ""}
            command = [sys.executable, "-c", _PROGRAM, machine.xp.__name__, str(arrays)]
            return list(json.loads(subprocess.check_output(command, cwd=ROOT, env=variables)))

        cold, warm, large = ([run(arrays, cache) for cache in range(rounds)] for arrays in (1, 1, many))
    found = {
        IMPORT: [each[0] for each in warm + large],
        "the first use of og.Adam, which imports the engine": [each[1] for each in warm + large],
        "making an Adam and its first step, with an empty cache": [each[3] + each[4] for each in cold],
        "the same with a filled cache": [each[3] + each[4] for each in warm],
        f"making an Adam over {many:,} arrays": [each[3] for each in large],
        "its first step": [each[4] for each in large],
        "its third step": [each[6] for each in large],
    }
    return {name: math.nan if machine.simulated else statistics.median(each) for name, each in found.items()}
