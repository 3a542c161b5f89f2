"""How the GPU check's parts add up, and that the manual says no more than the committed reports."""

import re
import sys

import pytest

from bench.gpu_check import __main__ as check
from bench.gpu_check import summary
from bench.gpu_check.board import Outcome
from bench.gpu_check.parts import PARTS, path_of, paths_of
from bench.gpu_check.record import RESULTS, Record, read_records
from bench.gpu_check.worker import chosen_measurements
from bench.harness.machine import ROOT, Machine, source_hash

README, PAGE = ((ROOT / name).read_text(encoding="utf-8") for name in ("README.md", "docs/gpu-check.md"))
GRAPHS, FORMATS, SECOND_GPU, START = "CUDA graphs", "speed of the other formats", "a second GPU", "speed of start-up"


def record(part, source, outcomes, day=1, tiny=False, simulated=False):
    made = Record(part, {"device": "Some GPU", "source hash": source}, [], tiny, simulated, f"2000-01-0{day}")
    made.fill([Outcome(f"case {number}", [path], *rest) for number, (path, *rest) in enumerate(outcomes)])
    return made


def row(text, path):
    return [cell.strip() for cell in re.search(rf"^\| {path} +\|(.*)\|$", text, re.MULTILINE)[1].split("|")]


@pytest.fixture
def add_up(tmp_path, monkeypatch):
    """Puts records into the committed folder and into --out, and returns each report in the latter."""
    monkeypatch.setattr(check, "RESULTS", tmp_path / "results")
    monkeypatch.setattr(sys, "argv", ["gpu_check", "--report", "--out", str(tmp_path / "out")])

    def add_up(committed, new):
        for folder, records in (("results", committed), ("out", new)):
            for each in records:
                each.write(tmp_path / folder)
        check.main()
        return {file.name: file.read_text(encoding="utf-8") for file in (tmp_path / "out").glob("*.md")}

    return add_up


def test_parts_add_up_across_folders(add_up):
    figures = {"rows": [["formats", "AdamW", "nearest", 1, 0, 1, 1234.5, 1]], "host_seconds": {}, "start_seconds": {}}
    first = record(1, "aaa", [(GRAPHS, "failed", "a wrong sum"), (FORMATS, "passed", "", figures)])
    (text,) = add_up([first], [record(2, "aaa", [(SECOND_GPU, "skipped", "needs two GPUs")])]).values()
    assert row(text, GRAPHS) == ["1", "FAILED", "aaa", "1 failed", ""]
    assert row(text, FORMATS) == ["1", "passed", "aaa", "1 passed", ""]
    assert row(text, SECOND_GPU) == ["2", "skipped", "–", "1 skipped", ""]
    assert row(text, START) == ["3", "not run", "–", "", ""]
    assert all(each in text for each in ("a wrong sum", "needs two GPUs", "1234.5"))


def test_another_source_or_a_trial_is_not_passed_off_as_this_one(add_up):
    others = [record(1, "aaa", [(GRAPHS, "passed")]), record(3, "bbb", [(START, "passed")], tiny=True)]
    reports = add_up([], [*others, record(2, "bbb", [(SECOND_GPU, "passed")], day=2)])
    assert reports.keys() == {"some-gpu-aaa.md", "some-gpu-bbb.md", "some-gpu-bbb-tiny.md"}
    assert row(reports["some-gpu-bbb.md"], GRAPHS) == ["1", "not run", "–", "", "source aaa: passed"]
    assert row(reports["some-gpu-bbb.md"], START) == ["3", "not run", "–", "", ""]


def test_the_later_run_of_a_part_counts(add_up):
    (text,) = add_up([record(1, "aaa", [(GRAPHS, "failed")], day=2)], [record(1, "aaa", [(GRAPHS, "passed")])]).values()
    assert row(text, GRAPHS)[1] == "FAILED"


@pytest.mark.parametrize(
    ("statuses", "verdict", "good"),
    [
        (["passed"], "passed", True),
        (["passed", "skipped"], "passed in part", True),
        (["passed", "not run"], "passed in part", False),
        (["passed", "failed"], "FAILED", False),
        (["skipped"], "skipped", True),
        ([], "not run", False),
    ],
)
def test_a_path_has_passed_only_if_all_its_cases_have(statuses, verdict, good):
    made = record(1, "aaa", [(GRAPHS, status) for status in statuses])
    assert (made.verdict(GRAPHS), made.is_good(GRAPHS)) == (verdict, good)


def test_only_a_full_run_on_a_real_gpu_reaches_the_manual():
    simulated = record(1, "aaa", [(GRAPHS, "passed")], tiny=True, simulated=True)
    assert simulated.verdict(GRAPHS) == "passed on the simulator"
    table = summary.where_each_path_has_run
    assert table([simulated, record(1, "aaa", [(GRAPHS, "passed")], tiny=True)]) == table([])
    expected = "| CUDA graphs | 1 | Some GPU, source `aaa`: [passed](../bench/results/some-gpu-aaa.md) |"
    assert expected in table([record(1, "aaa", [(GRAPHS, "passed")])])


@pytest.mark.parametrize("tiny", [False, True])
def test_each_measurement_has_a_path_and_each_timed_path_a_measurement(tiny):
    found = {path_of(each.name, timed=True) for each in chosen_measurements(Machine(None, None, "GPU", 2**36), tiny)}
    assert found == {path for stages in PARTS.values() for stage in stages if stage.timed for path in stage.paths}


def test_the_least_known_is_timed_first():
    first = next(stage for stage in PARTS[1] if stage.timed)
    names = [each.name for each in chosen_measurements(Machine(None, None, "GPU", 2**36), tiny=False)]
    assert {name for name in names if path_of(name, timed=True) in first.paths} >= {
        "formats float32",
        "formats compensated, int8 state",
        "formats, large stochastic, bfloat16 state",
        *(f"torch resnet50 AdamW{more}" for more in ("", ", int8 state", ", clipped", ", in a graph")),
        "muon, gpt2 × 12 Muon",
        "muon, llama × 1 Muon",
        "references, resnet50 Adafactor",
    }
    assert path_of("large Adam", timed=True) not in first.paths


def test_an_interrupted_part_prints_its_targets_and_none_is_met_without_its_reference(tmp_path, monkeypatch, capsys):
    seconds = {"optim_gpu": 1, "optim_gpu.torch": 1.6, "torch.optim.Muon": 2}
    rows = [["muon, gpt2", "Muon", name, each, 0, 1, 1, 1] for name, each in seconds.items()]
    rows.append(["references, gpt2", "Adafactor", "optim_gpu", 1, 0, 1, 1, 1])

    def run_stage(stage, tiny, workers, deadline, save):
        save([Outcome("case", [FORMATS], "passed", "", {"rows": rows, "host_seconds": {}, "start_seconds": {}})])
        raise KeyboardInterrupt

    monkeypatch.setattr(check, "run_stage", run_stage)
    monkeypatch.setattr(Machine, "facts", lambda _: {"device": "Some GPU", "source hash": "aaa"})
    with pytest.raises(KeyboardInterrupt):
        check.run_part(1, Machine(None, None, "Some GPU", 2**36), False, tmp_path, 0)
    printed = capsys.readouterr().out
    assert row(printed, "muon, gpt2 Muon, optim_gpu: .* torch.optim.Muon") == ["≥ 1.5", "2.00", "yes"]
    assert row(printed, "muon, gpt2 Muon, optim_gpu.torch: .* torch.optim.Muon") == ["≥ 1.5", "1.25", "**no**"]
    assert row(printed, "references, gpt2 Adafactor.* its reference") == ["≥ 3", "no reference", "**no**"]


def test_each_part_ends_within_8_minutes():
    assert max(stage.end for stages in PARTS.values() for stage in stages) <= 8 * 60 - 30


def test_the_manual_says_where_each_path_has_run():
    """`make gpu-check ARGS=--report` prints the table."""
    records = [each for each in read_records([RESULTS]) if not each.tiny]
    assert summary.where_each_path_has_run(records) in PAGE
    has_run = any(each.source == source_hash() and any(map(each.ran, each.counts)) for each in records)
    for text in (README, PAGE):
        assert ("The current source has not run on a real GPU" in text) != has_run


def test_the_committed_reports_agree_with_their_parts():
    records = read_records([RESULTS])
    assert not any(each.tiny or each.simulated for each in records)
    for each in records:
        text = (RESULTS / each.report_name).read_text(encoding="utf-8")
        for path in [path.name for path in paths_of(each.part) if each.ran(path.name)]:
            assert row(text, re.escape(path))[1:3] == [each.verdict(path), each.source]


def test_the_manual_gives_the_source_of_each_report_that_its_table_cites():
    cited = re.findall(r"source `(\w+)`: \[[^]]*\]\(\.\./(.*?)\)", PAGE)
    assert cited
    for source, report in cited:
        assert row((ROOT / report).read_text(encoding="utf-8"), "source hash") == [source]
