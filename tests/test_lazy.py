"""Public names are imported at their first use. Each case needs a new process."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    "code",
    [
        "assert not {'numpy', 'optim_gpu.optimizer'} & {*sys.modules}",
        "og.AdamW; assert 'optim_gpu.rules.adam' in sys.modules and 'optim_gpu.rules.sgd' not in sys.modules",
        "assert {*og.__all__} <= {*dir(og)} and 'numpy' not in sys.modules and og.Lion is og.rules.Lion",
        "import numpy; assert type(og.create('ftrl', numpy.ones(1))) is og.FTRL",
        "assert og.rules.sgd.SGD is og.SGD and og.schedules.constant(1)(0) == 1",
        "assert not any(hasattr(og, name) for name in ('Adm', 'torch', '__main__', 'a.b', 'typed'))",
    ],
)
def test_after_a_bare_import(code):
    subprocess.run(
        [sys.executable, "-c", f"import sys, optim_gpu as og; {code}"], check=True, cwd=Path(__file__).parents[1]
    )
