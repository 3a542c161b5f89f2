import pytest


@pytest.fixture(params=["numpy", "native", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.card])])
def backend(request):
    """torch reaches only real GPUs. test_simulated.py runs the CUDA backend without one."""
    if request.param != "numpy":
        request.getfixturevalue("cupy" if request.param == "cuda" else "native")
    return request.param


@pytest.fixture
def device(backend):
    torch = pytest.importorskip("torch")
    if backend == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of torch")
    torch.manual_seed(0)
    torch.set_num_threads(1)  # Its threads spin, and other test processes share the cores.
    return "cuda" if backend == "cuda" else "cpu"


@pytest.fixture
def put(cupy, trace, monkeypatch):
    """Copies a tensor to a simulated GPU, or to the host for -1."""
    from . import stand_ins

    yield stand_ins.install(cupy, monkeypatch)
    stand_ins.BLOCKS.clear()
