"""Other libraries' GPU arrays."""

from types import SimpleNamespace

import numpy as np
import pytest

import optim_gpu as og

from ..support import host, ones


def through_dlpack(array):
    return SimpleNamespace(__dlpack__=array.__dlpack__, __dlpack_device__=array.__dlpack_device__)


def through_interface(array, **changes):
    return SimpleNamespace(__cuda_array_interface__=array.__cuda_array_interface__ | changes, owner=array)


@pytest.mark.parametrize("wrap", [through_dlpack, through_interface])
def test_they_are_stepped_in_place(cupy, wrap):
    base = ones(cupy, 6)
    og.Adam(wrap(base[::2]), lr=0.1).step(wrap(ones(cupy)))
    og.sgd_step(wrap(base[::2]), wrap(ones(cupy)), lr=wrap(cupy.array([0.4], "float32")))
    assert host(base) == pytest.approx([0.5, 1] * 3)


def test_a_read_only_one_is_a_gradient_but_no_weight(cupy):
    array, param = ones(cupy), ones(cupy)
    locked = through_interface(array, data=(array.data.ptr, True))
    og.sgd_step(param, locked, lr=1)
    with pytest.raises(ValueError, match=r"param: .*read-only"):
        og.sgd_step(locked, param)
    assert (host(param)[0], host(array)[0]) == (0, 1)


def test_a_named_stream_is_awaited_on_the_device_and_not_the_host(cupy, trace):
    param, stream = ones(cupy), cupy.cuda.Stream(non_blocking=True)
    grad = through_interface(ones(cupy), stream=stream.ptr)
    with trace() as counts:
        og.sgd_step(param, grad, lr=1)
    assert (counts.syncs, host(param)[0]) == (0, 0)


def test_a_producers_refusal_is_passed_on_with_the_parameters_name(cupy):
    class Tracked:
        def __dlpack_device__(self):
            return 2, 0

        def __dlpack__(self, **request):
            raise BufferError("use detach()")

        @property
        def __cuda_array_interface__(self):
            raise RuntimeError("use detach()")

    with pytest.raises(ValueError, match=r"parameter 'w': .*use detach"):
        og.SGD({"w": Tracked()})


class OldProducer:
    """Its capsules are older than DLPack's read-only flag."""

    def __init__(self, array):
        self.__dlpack_device__, self._array = array.__dlpack_device__, array

    def __dlpack__(self, stream=None, **request):
        return self._array.__dlpack__(stream=stream)


class WithheldInterface(OldProducer):
    @property
    def __cuda_array_interface__(self):
        raise AttributeError("there is none for bfloat16")


@pytest.mark.parametrize("kind", [WithheldInterface, "jaxlib._jax", "tensorflow.python.framework.ops"])
def test_an_immutable_array_that_does_not_say_so_is_a_gradient_but_no_weight(cupy, kind):
    kind = type("Array", (OldProducer,), {"__module__": kind}) if isinstance(kind, str) else kind
    og.sgd_step(OldProducer(param := ones(cupy)), kind(array := ones(cupy)), lr=1)
    for write in (og.SGD, lambda locked: og.sgd_step(param, locked, zero_grad=True)):
        with pytest.raises(ValueError, match="read-only"):
            write(kind(array))
    assert (host(param)[0], host(array)[0]) == (0, 1)


def test_an_array_on_an_amd_gpu_is_refused_by_name():
    with pytest.raises(TypeError, match="ROCm"):
        og.SGD(SimpleNamespace(__dlpack_device__=lambda: (10, 0)))


def test_a_host_array_of_another_library_is_refused():
    with pytest.raises(TypeError, match="not on a CUDA device"):
        og.SGD(through_dlpack(np.ones(3)))


@pytest.mark.card
def test_torch_tensors(cupy):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("torch has no CUDA")
    param = torch.ones(2, 3, 4, 5, device="cuda").to(memory_format=torch.channels_last)
    og.Adam(param, lr=0.1).step(torch.ones(2, 3, 4, 5, device="cuda"))
    assert param.cpu().numpy() == pytest.approx(0.9)
    tracked = torch.nn.Parameter(param)
    with pytest.raises(ValueError, match=r"parameter 0: .*detach"):
        og.Adam(tracked)
