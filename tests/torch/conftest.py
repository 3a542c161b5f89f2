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
def put(cuda, cupy):
    """Copies a tensor to the GPU of that number, or to the host for -1."""

    def copy(tensor, device):
        if device >= cupy.cuda.runtime.getDeviceCount():
            pytest.skip("needs two GPUs")
        return tensor.detach().to("cpu" if device < 0 else f"cuda:{device}", copy=True)

    return copy
