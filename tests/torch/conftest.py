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
    return "cuda" if backend == "cuda" else "cpu"
