import pytest


@pytest.fixture
def cuda(cupy):
    """The device for CUDA tensors. A test that takes it is marked `cuda_torch`."""
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of torch")
    torch.manual_seed(0)
    torch.set_num_threads(1)
    return "cuda"


@pytest.fixture(params=["numpy", "native", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.cuda_torch])])
def backend(request):
    if request.param != "numpy":
        request.getfixturevalue(request.param)
    return request.param


@pytest.fixture
def device(backend):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    torch.set_num_threads(1)  # Its threads spin, and other test processes share the cores.
    return "cuda" if backend == "cuda" else "cpu"


@pytest.fixture
def put(cupy, trace, monkeypatch):
    """Copies a tensor to a simulated GPU, or to the host for -1."""
    from . import stand_ins

    yield stand_ins.install(cupy, monkeypatch)
    stand_ins.BLOCKS.clear()
