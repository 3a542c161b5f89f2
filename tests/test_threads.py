import os

import pytest

import optim_gpu as og
from optim_gpu import threads


def test_the_number_can_be_set_and_restored():
    default = og.get_num_threads()
    og.set_num_threads(default + 5)
    assert og.get_num_threads() == default + 5
    og.set_num_threads(None)
    assert og.get_num_threads() == default


@pytest.mark.parametrize("bad", [0, -1, 1.5, True, "2"])
def test_a_bad_number_is_refused(bad):
    with pytest.raises((TypeError, ValueError), match="n: expected an integer"):
        og.set_num_threads(bad)


@pytest.mark.parametrize(("cpus", "quota", "expected"), [(3, 8, 3), (8, 2, 2)])
def test_the_default_is_the_tighter_of_affinity_and_quota(monkeypatch, cpus, quota, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(cpus)), raising=False)
    monkeypatch.setattr(threads, "cpu_quota", lambda: quota)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert og.get_num_threads() == expected


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "400000 100000", "cpu.max": "800000 100000"}, 4),
        ("0::/not/mounted", {"cpu.max": "1000 100000"}, 1),
        (
            "3:memory:/m\n2:cpu,cpuacct:/j",
            {"cpu,cpuacct/j/cpu.cfs_quota_us": "200", "cpu,cpuacct/j/cpu.cfs_period_us": "100"},
            2,
        ),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 4096),
        ("", {}, 4096),
    ],
)
def test_the_tightest_cgroup_sets_the_quota(tmp_path, membership, files, expected):
    for name, text in {"proc/self/cgroup": membership, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert threads.cpu_quota(tmp_path) == expected


@pytest.mark.parametrize(("text", "expected"), [("1", 1), (" 3,1 ", 3), ("64", 8), ("", 8), ("0", 8), ("many", 8)])
def test_omp_num_threads_limits_the_default_but_not_a_choice(monkeypatch, text, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    monkeypatch.setattr(threads, "cpu_quota", lambda: 16)
    monkeypatch.setenv("OMP_NUM_THREADS", text)
    assert og.get_num_threads() == expected
    monkeypatch.setattr(threads, "_chosen", 5)
    assert og.get_num_threads() == 5
