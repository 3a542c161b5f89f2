import re
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parents[1]


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL))


PAGES = [page for page in ("README.md", *sorted(f"docs/{x.name}" for x in ROOT.glob("docs/*.md"))) if code_of(page)]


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


def test_embeddings_learn_and_resume_to_the_same_bits(xp, tmp_path):
    pytest.importorskip("safetensors")
    from embeddings import CONFIG, train

    table, losses = train(xp, CONFIG, tmp_path / "unbroken", stop=60)
    assert np.mean(losses[-5:]) < 0.95 * losses[0]
    train(xp, CONFIG, tmp_path / "broken", stop=25)
    resumed, later = train(xp, CONFIG, tmp_path / "broken", stop=60)
    assert (resumed == table).all()
    assert later == losses[25:]


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page not in ("docs/torch.md", "docs/distributed.md")],
)
def test_the_code_in_the_manual_runs(xp, page, tmp_path, monkeypatch):
    """Its own assertions check the results."""
    if "checkpoints" in page:
        pytest.importorskip("safetensors")
    monkeypatch.chdir(tmp_path)
    code = re.sub(r"import (numpy|cupy) as xp", f"import {xp.__name__} as xp", code_of(page))
    code = code.partition("# GPU only")[0] if xp is np else code
    assert "assert " in code
    exec(code, {})


def test_the_code_on_the_torch_page_runs():
    pytest.importorskip("torch")
    code = code_of("docs/torch.md")
    assert "assert " in code
    exec(code, {})


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_the_manuals_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
