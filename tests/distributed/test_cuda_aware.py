"""Which MPI libraries are given GPU memory."""

from types import SimpleNamespace

import pytest

from ..mpi import skip_without_mpi

skip_without_mpi()

from optim_gpu.distributed import ranks  # noqa: E402


@pytest.mark.parametrize(
    ("library", "answer", "variable", "aware"),
    [
        ("Open MPI v4.1.6, package: Open MPI", 1, "1", False),
        ("Open MPI v5.0.7, package: Open MPI", 1, "0", True),
        ("Open MPI v5.0.7, package: Open MPI", 0, "1", False),
        ("MPICH Version:      4.2.3", 1, "0", True),
        ("MPICH Version:      3.4.3", None, "1", False),
        ("MPI VERSION    : CRAY MPICH version 8.1.28.29", None, "1", True),
        ("MPI VERSION    : CRAY MPICH version 8.1.28.29", None, "0", False),
        ("Intel(R) MPI Library 2021.11 for Linux* OS", 1, "1", False),
    ],
)
def test_only_an_answer_from_run_time_counts(library, answer, variable, aware, monkeypatch):
    functions = {} if answer is None else {"MPIX_Query_cuda_support": lambda: answer}
    monkeypatch.setattr(ranks.MPI, "Get_library_version", lambda: library)
    monkeypatch.setattr(ranks, "ctypes", SimpleNamespace(CDLL=lambda _: SimpleNamespace(**functions)))
    monkeypatch.setenv("MPICH_GPU_SUPPORT_ENABLED", variable)
    assert ranks.is_cuda_aware() is aware
