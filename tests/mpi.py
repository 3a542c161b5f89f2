import pytest


def skip_without_mpi():
    """mpi4py installs without an MPI library, and then raises RuntimeError as it looks for one."""
    pytest.importorskip("mpi4py").rc.initialize = False  # A process inside MPI may not start mpiexec.
    try:
        import mpi4py.MPI  # noqa: F401
    except (ImportError, RuntimeError):
        pytest.skip("needs an MPI library that mpi4py can load", allow_module_level=True)
