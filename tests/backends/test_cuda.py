"""Streams, devices and the kinds of kernel."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import optim_gpu as og

from ..model import Model
from ..support import assert_follows, host, normal, ones
from ..table import CASES


@pytest.mark.kernel_family
@pytest.mark.parametrize(
    ("family", "name", "dtype"),
    [
        ("dense", "adam-all", "float32"),
        ("dense", "sgd-dampened", "float64"),
        ("strided", "rmsprop-all", "complex64"),
        ("direct", "adadelta-all", "float32"),
        ("direct", "adagrad-decayed", "float64"),
    ],
)
def test_each_family_of_kernels(cupy, family, name, dtype):
    case, rng = CASES[name], np.random.default_rng(0)
    start, grad = normal(rng, 5003, dtype), cupy.array(normal(rng, 5003, dtype))
    param, model = cupy.array(start), Model(case, start)
    grad = grad[::-1] if family == "strided" else grad
    if family == "direct":
        case.function(param, grad, state := case.new_state(cupy, param), step=1)
    else:
        (opt := case.optimizer(param)).step(grad)
        state = opt.state[0]
    model.step(grad)
    assert_follows(model, param, state)


def three_steps(param, grad):
    """One through each path, with lr 0.1."""
    og.Adam(param, lr=0.1).step(grad)
    og.sgd_step(param, grad, lr=0.1)
    og.sgd_step([param[:1], param[1:]], [grad[:1], grad[1:]], lr=0.1)


def test_every_launch_goes_to_the_current_stream(cupy, trace):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        param, grad = ones(cupy), ones(cupy)
        with trace() as counts:
            three_steps(param, grad)
    assert {launch.stream for launch in counts.launches} == {stream.ptr}
    assert counts.syncs == 0


@pytest.mark.card
def test_steps_queue_behind_a_busy_stream_without_the_host_waiting(cupy):
    """Each step's rate and addresses must survive until the device gets to it."""
    spin = cupy.ElementwiseKernel(
        "int64 cycles", "float32 y", "const auto end = clock64() + cycles; while (clock64() < end); y = 1", "spin"
    )
    with cupy.cuda.Stream(non_blocking=True) as stream:
        param, grads = cupy.zeros(64, "float32"), cupy.zeros((50, 64), "float32")
        opt = og.SGD(param, 0)
        for _ in range(2):  # The first round compiles, and fills CuPy's pools.
            param[...] = grads[...] = 0
            spin(2 * 10**9, grads)
            for step, grad in enumerate(grads):
                opt.lr = step
                opt.step(grad)
            busy = not stream.done
            stream.synchronize()
        assert busy
        assert (host(param) == -sum(range(50))).all()


def test_one_optimizer_may_move_between_streams(cupy):
    opt = og.Adam(param := ones(cupy), lr=0.1, grads=ones(cupy))
    cupy.cuda.Device().synchronize()
    for _ in range(3):
        with cupy.cuda.Stream(non_blocking=True) as stream:
            opt.step()
        stream.synchronize()
    assert host(param) == pytest.approx(0.7)


def test_threads_may_step_their_own_arrays(cupy):
    params, grad = [ones(cupy) for _ in range(4)], ones(cupy)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda param: three_steps(param, grad), params))
    assert np.stack([host(param) for param in params]) == pytest.approx(0.7)


@pytest.mark.usefixtures("two_gpus")
def test_arrays_on_another_gpu_than_the_current_one(cupy):
    with cupy.cuda.Device(1):
        param, grad, scalar = ones(cupy), ones(cupy), ones(cupy, ())
        rows = og.Rows(cupy.array([0, 0]), cupy.zeros(2, "float32"))
    three_steps(param, grad)
    og.SGD(param, grad_scale=(scaler := og.LossScaler()), ema_decay=0.5).step(rows)
    scaler.scale = 2
    assert (scaler.scale.device.id, float(scaler.scale)) == (1, 2)
    opt = og.Adam(scalar, lr=0.1)
    opt.step(np.float32(1))
    assert cupy.cuda.runtime.getDevice() == 0
    assert (opt.state[0]["step"], opt.state[0]["exp_avg"].device.id) == (1, 1)
    assert (host(param), host(scalar)) == (pytest.approx(0.7), pytest.approx(0.9))
    with pytest.raises(ValueError, match="grad: expected an array on GPU 1, found one on GPU 0"):
        og.sgd_step(param, ones(cupy))
