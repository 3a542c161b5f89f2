"""What only the native backend promises: threads, the floating-point mode, and other compilers."""

import ctypes
import ctypes.util
import multiprocessing
import os
import platform
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest

import optim_gpu as og
from bench.harness.measure import peak_bytes
from optim_gpu.arrays.layouts import Layout
from optim_gpu.backends.assembly import assemble, inlined
from optim_gpu.backends.native import compiler as native_compiler
from optim_gpu.options import Switches
from optim_gpu.plan import RowsLayout, make_plan

from ..support import everything, normal
from ..table import AROUND, CASES

pytestmark = pytest.mark.usefixtures("native")

#: Enough for seven threads.
MANY = 2_000_003


def trained(dtype="float32"):
    """Dense, strided and sparse arrays, through every phase."""
    rng = np.random.default_rng(0)
    params = [normal(rng, shape, dtype) for shape in (MANY, 0, 5, (700, 1001), (3000, 400))]
    opt = CASES["adam-l2"].optimizer(params, **AROUND, backend="native")
    for _ in range(2):
        grads = [normal(rng, param.shape, dtype) for param in params]
        opt.step([*grads[:3], np.asfortranarray(grads[3]), og.Rows(rng.integers(0, 3000, 3000), grads[4])])
    return everything(opt), opt.grad_norm.tobytes()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_bits_do_not_depend_on_the_threads(dtype):
    results = []
    for threads in (1, 2, 3, 7, 100):
        og.set_num_threads(threads)
        results.append(trained(dtype))
    assert all(result == results[0] for result in results)


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="needs /proc")
@pytest.mark.parametrize("threads", [1, 3])
def test_python_runs_during_a_step_and_sees_its_threads(threads):
    """With so long an interval, this thread runs only while the other one has let go of the GIL."""
    og.set_num_threads(threads)
    param = np.zeros(10 * MANY, "float32")
    opt = og.SGD(param, lr=1, grads=np.broadcast_to(np.float32(1), param.shape))
    opt.step()
    before, interval, midway, seen = set(os.listdir("/proc/self/task")), sys.getswitchinterval(), False, {0}
    stepper = threading.Thread(target=lambda: [opt.step() for _ in range(30)])
    sys.setswitchinterval(100)
    try:
        stepper.start()
        while stepper.is_alive():
            midway |= bool(param[0] != param[-1])
            seen.add(len({*os.listdir("/proc/self/task")} - before))
    finally:
        sys.setswitchinterval(interval)
    assert midway
    assert (max(seen) > 1) == (threads > 1)
    assert param.min() == param.max() == -31


def test_threads_may_call_a_function_at_once():
    params = [np.zeros(50_000, "float32") for _ in range(4)]

    def work(param, grad):
        for _ in range(200):
            og.sgd_step(param, np.full_like(param, grad), lr=1, clip_norm=1e9)

    threads = [threading.Thread(target=work, args=(param, grad)) for grad, param in enumerate(params)]
    for method in ("start", "join"):
        for thread in threads:
            getattr(thread, method)()
    assert [{*param.tolist()} for param in params] == [{0}, {-200}, {-400}, {-600}]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_steps_after_its_parent():
    og.set_num_threads(3)
    expected = trained()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(trained).get(timeout=60) == expected


def test_the_callers_rounding_mode_neither_changes_nor_matters():
    libm, upward = ctypes.CDLL(ctypes.util.find_library("m")), 0x800 if platform.machine() == "x86_64" else 0x400000
    og.set_num_threads(3)
    grad, one, speck = normal(np.random.default_rng(0), MANY), np.float32(1), np.float32(1e-20)
    params = [np.ones_like(grad), np.ones_like(grad)]
    usual, disturbed = (og.Adam(param, clip_norm=1) for param in params)
    usual.step(grad)
    assert libm.fesetround(upward) == 0
    try:
        disturbed.step(grad)
        still_upward = one + speck > one
    finally:
        libm.fesetround(0)
    assert still_upward
    assert params[0].tobytes() == params[1].tobytes()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_decayed_moments_become_zero_on_every_thread(dtype):
    """Subnormal ones would be slow, and would never get there."""
    og.set_num_threads(3)
    tiny = np.finfo(dtype).tiny
    param, grad, m, v = (np.full(MANY, value, dtype) for value in (1, 0, tiny, tiny))
    og.adam_step(param, grad, m, v, step=1)
    assert not m.any()
    assert not v.any()
    assert tiny / 8 > 0


@pytest.mark.parametrize("order", "CF")
def test_a_step_takes_no_memory_beyond_the_state(order):
    param, grad = np.ones((2000, 1000), "float32"), np.ones((2000, 1000), order=order)
    (opt := CASES["adam-l2"].optimizer(param, **AROUND)).step(grad)
    peak = peak_bytes(lambda: opt.step(grad))
    assert peak < 20_000


def test_weights_that_have_moved_are_followed():
    (opt := og.SGD(param := np.zeros(4), lr=1, momentum=1)).step(np.ones(4))
    address, blockers = param.ctypes.data, []
    while param.ctypes.data == address:
        param.resize(10**6, refcheck=False)
        blockers.append(np.ones(4))
        param.resize(4, refcheck=False)
    opt.step(np.ones(4))
    assert param.tolist() == [-3] * 4


@pytest.mark.parametrize(("eps", "grad"), [(1e-25, 3e-18), (1e-30, 1e-19), (0, 1e-19)])
def test_a_tiny_eps_keeps_the_subnormals_that_it_cannot_replace(eps, grad):
    param, grad, m, v = (np.full(1, value, "float32") for value in (1, grad, 0, 0))
    og.Adam(param, lr=0.1, eps=eps).step(grad)
    og.adam_step(param, grad, m, v, step=1, lr=0.1, eps=eps)
    assert param == pytest.approx(0.8, rel=1e-4)


@pytest.mark.parametrize("shape", [(20011, 3), (7, 1500, 5), (3, 40, 200, 2)])
def test_short_axes_that_parts_divide(shape):
    param, grad = np.zeros(shape, "float32"), np.asfortranarray(normal(np.random.default_rng(0), shape))
    og.sgd_step(param, grad, lr=1)
    assert (param == -grad).all()


def test_a_gradient_that_changes_in_place_is_read_anew():
    param, grad = np.zeros((2, 2)), np.arange(4.0).reshape(2, 2)
    opt = og.SGD(param, lr=1, zero_grad=True)
    for step in (opt.step, lambda grad: og.sgd_step(param, grad, lr=1, zero_grad=True)):
        for _ in range(2):
            step(grad)
        grad.flags.writeable = False
        with pytest.raises(ValueError, match="read-only"):
            step(grad)
        grad.flags.writeable = True
        with pytest.raises(TypeError, match="byte order"):
            step(grad.view(">f8"))
        with pytest.raises(TypeError, match="int64"):
            step(grad.view("int64"))
    assert param.tolist() == [[0, -1], [-2, -3]]


@pytest.mark.parametrize("cxx", ["g++", "clang++", "aarch64-linux-gnu-g++"])
@pytest.mark.parametrize("sparse", [False, True])
def test_each_installed_compiler_takes_the_source_without_a_warning(cxx, sparse):
    if not shutil.which(cxx):
        pytest.skip(f"needs {cxx}")
    flags = [flag for flag in native_compiler.flags() if not flag.startswith("-m")]
    grad, array = (Layout((3,), (16,), np.dtype(dtype), -1) for dtype in ("float64", "float32"))
    switches = Switches(zero_grad=True, conditioned=True)
    rule, grad = (og.Adam._rule, RowsLayout(grad)) if sparse else (og.LAMB._rule, grad)
    (variant,) = make_plan(rule, [grad], [array] * (5 + sparse), [switches]).batches
    source = f"#define OG_OBJECT_SIZE 16\n{assemble(variant, 'host/loops.cuh')}og::Loops loops = og::loops<V>();"
    for each in (source, "#define OG_OBJECT_SIZE 16\n" + inlined("host/passes.cuh", "host/scan.cuh")):
        command = [cxx, *flags, "-Werror", "-fsyntax-only", "-xc++", "-"]
        done = subprocess.run(command, input=each, text=True, capture_output=True)
        assert (done.returncode, done.stderr) == (0, "")
