"""Arrays as they are loaded, and those that cannot be stepped."""

import numpy as np
import pytest

import optim_gpu as og

from ..support import host, ones


def test_a_memory_mapped_weight_changes_its_file(tmp_path):
    np.ones(5, "float32").tofile(path := tmp_path / "weights")
    og.Adam(param := np.memmap(path, "float32"), lr=0.1).step(np.ones(5, "float32"))
    param.flush()
    assert np.fromfile(path, "float32") == pytest.approx(0.9)


@pytest.mark.parametrize(
    ("param", "message"),
    [
        (np.ones(3, ">f4"), "non-native byte order"),
        (np.ma.array([1.0, 1.0, 1.0], mask=[0, 1, 0]), "masked"),
        ([1.0, 1.0, 1.0], "expected a NumPy or CuPy array"),
        (np.float64(1), "expected a NumPy or CuPy array"),
        (np.frombuffer(bytes(24)), "read-only"),
    ],
)
def test_a_weight_that_cannot_be_stepped_in_place_is_refused(param, message):
    for call in (lambda: og.SGD({"w": param}), lambda: og.sgd_step(param, np.ones(3))):
        with pytest.raises((TypeError, ValueError), match=message):
            call()


@pytest.mark.parametrize("dtype", ["int16", "int32", "bool"])
def test_other_dtypes_are_refused(xp, dtype):
    bad = ones(xp, 3, dtype)
    for call in (lambda: og.SGD(bad), lambda: og.sgd_step(bad, bad.copy()), lambda: og.sgd_step(ones(xp), bad)):
        with pytest.raises(TypeError, match=f"expected float16, .*found {dtype}"):
            call()


def test_a_read_only_gradient_is_accepted_unless_it_is_zeroed():
    param, grad = np.ones(2), np.frombuffer(np.ones(2).tobytes())
    og.sgd_step(param, grad, lr=1)
    with pytest.raises(ValueError, match=r"gradient of parameter 0: .*read-only"):
        og.SGD(param, zero_grad=True).step(grad)
    assert (param == 0).all()


def test_a_weight_that_is_locked_later_stops_the_whole_step():
    a, b = np.ones(2), np.ones(2)
    opt = og.SGD([a, b], 1)
    b.flags.writeable = False
    with pytest.raises(ValueError, match=r"parameter 1: .*read-only"):
        opt.step([np.ones(2), np.ones(2)])
    assert (a == 1).all()


def test_host_and_device_arrays_do_not_mix(cupy):
    param = ones(cupy)
    for call in (
        lambda: og.SGD([param, ones(np)]),
        lambda: og.SGD(param).step(ones(np)),
        lambda: og.SGD(param, ones(np, 1)),
        lambda: og.sgd_step(param, ones(np)),
        lambda: og.sgd_step(ones(np), param),
    ):
        with pytest.raises(ValueError, match=r"expected .*on (GPU 0|the host).*found one on"):
            call()
    assert (host(param) == 1).all()
