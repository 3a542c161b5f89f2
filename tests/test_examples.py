import re
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parents[1]


def test_the_demo_learns_digits(xp, capsys):
    pytest.importorskip("sklearn")
    from digits import train

    assert train(xp, epochs=15) > 0.95
    assert capsys.readouterr().out.count("held-out accuracy") == 15


def test_bounds_improve_a_reconstruction(xp, tmp_path):
    pytest.importorskip("sklearn"), pytest.importorskip("matplotlib")
    from deblur import run

    errors = run(xp, picture := tmp_path / "deblur.png")
    assert errors["with bounds"] < 0.7 * min(errors["without bounds"], errors["blurred"])
    assert picture.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("page", ["README.md", "docs/usage.md", "docs/training.md"])
def test_the_code_in_the_manual_runs(xp, page):
    """Its own assertions check the results."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    code = re.sub(r"import (numpy|cupy) as xp", f"import {xp.__name__} as xp", "\n".join(blocks))
    code = code.partition("# GPU only")[0] if xp is np else code
    assert "assert " in code
    exec(code, {})
