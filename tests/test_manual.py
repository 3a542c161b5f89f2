"""The manual's code and links."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL))


def run_recipe(title, **given):
    """Run a section of the recipes with the names that it leaves to the reader, and return all its names."""
    sections = (ROOT / "docs/recipes.md").read_text(encoding="utf-8").split("\n## ")
    (section,) = [each for each in sections if each.startswith(f"{title}\n")]
    names = {"__name__": "recipe", **given}
    exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], names)
    return names


PAGES = [page for page in ("README.md", *sorted(f"docs/{x.name}" for x in ROOT.glob("docs/*.md"))) if code_of(page)]
TORCH_PAGES = ["docs/torch.md", "docs/libraries.md", "docs/muon.md", "docs/memory.md"]
RUN_ELSEWHERE = ["docs/distributed.md", "docs/recipes.md"]


@pytest.mark.parametrize("page", [page for page in PAGES if page not in TORCH_PAGES + RUN_ELSEWHERE])
def test_the_code_in_the_manual_runs(xp, page, tmp_path, monkeypatch):
    """Its own assertions check the results."""
    if ".safetensors" in code_of(page):
        pytest.importorskip("safetensors")
    if "ml_dtypes" in code_of(page):
        pytest.importorskip("ml_dtypes")
    monkeypatch.chdir(tmp_path)
    code = re.sub(r"import (numpy|cupy) as xp", f"import {xp.__name__} as xp", code_of(page))
    assert "assert " in code
    exec(code, {})


@pytest.mark.parametrize("page", TORCH_PAGES)
def test_the_code_on_the_torch_pages_runs(page):
    pytest.importorskip("torch")
    code = code_of(page)
    assert "assert " in code
    exec(code, {})


def test_the_recipe_for_a_cuda_graph_follows_its_schedule(cupy):
    recipe = run_recipe("A whole iteration in a CUDA graph")
    assert recipe["opt"].state[0]["step"] == 40
    assert recipe["opt"].lr == recipe["lr"](40)


def test_a_test_runs_each_recipe():
    titles = re.findall(r"^## (.*)", (ROOT / "docs/recipes.md").read_text(encoding="utf-8"), re.MULTILINE)
    tests = "".join(file.read_text(encoding="utf-8") for file in ROOT.glob("tests/**/*.py"))
    assert {*titles} == {*re.findall(r'run_recipe\("([^"]+)"[,)]', tests)}


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))], ids=lambda page: page.name)
def test_the_manuals_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


@pytest.mark.parametrize("module", ["optim_gpu", "optim_gpu.torch"])
def test_the_reference_lists_every_public_name(module):
    listed = {line[4:] for page in ROOT.glob("docs/api/*.md") for line in page.read_text(encoding="utf-8").splitlines()}
    found = pytest.importorskip(module)
    ours = [name for name in found.__all__ if getattr(getattr(found, name), "__module__", "").startswith("optim_gpu")]
    assert {f"{module}.{name}" for name in ours} - listed <= {"optim_gpu.OptimizerType"}
