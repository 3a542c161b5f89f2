"""What holds after threads, Ctrl-C, a lack of memory and a very long run."""

import faulthandler
import gc
import itertools
import os
import signal
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import optim_gpu as og

from ..interrupts import interrupted
from ..support import everything, host, normal, ones


def test_threads_that_share_an_optimizer_take_turns(xp):
    def run(each_step):
        opt = og.Adam([ones(xp, 5000), ones(xp, (3, 4), "float64")], og.schedules.linear(0.1, 0, 100), clip_norm=1)
        grads = [ones(xp, 5000), ones(xp, (3, 4), "float64")]
        list(each_step(lambda _: opt.step([grad.copy() for grad in grads]), range(60)))
        return everything(opt)

    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert run(pool.map) == run(map)
    finally:
        sys.setswitchinterval(usual)


def test_ctrl_c_anywhere_in_a_step_leaves_an_optimizer_that_works(xp, backend):
    """The step takes up an edit, makes state and plans anew. It is whole or not taken."""
    grads = [ones(xp, 3), ones(xp, 2, "float64")]

    def edited():
        opt = og.SGD([ones(xp, 3), ones(xp, 2, "float64")], 0.125)
        opt.step(grads)
        opt.param_groups[0].update(momentum=0.5, lr=0.25, clip_value=0.5)
        return opt

    def weights(opt):
        return [host(param).tolist() for param in opt.param_groups[0]["params"]]

    unbroken = edited()
    stages = [weights(unbroken)]
    for _ in range(2):
        unbroken.step(grads)
        stages.append(weights(unbroken))

    for line in itertools.count(0, 7 if backend == "cuda" else 1):
        opt = edited()
        if not interrupted(lambda opt=opt: opt.step(grads), line):
            break
        taken = stages.index(weights(opt))
        assert [opt.state[key]["step"] for key in (0, 1)] == [1 + taken] * 2
        for _ in range(2 - taken):
            opt.step(grads)
        assert weights(opt) == stages[2], line
    assert line > 50


@pytest.mark.parametrize("kind", ["function", "rows", "combined"])
def test_ctrl_c_leaves_no_half_of_any_other_step(xp, backend, kind):
    for line in itertools.count(0, 7 if backend == "cuda" else 3):
        params, grads = [ones(xp, (2, 1)), ones(xp, (2, 1), "float64")], [ones(xp, (2, 1))] * 2
        grads[1] = og.Rows(xp.arange(2), grads[1], unique=True) if kind == "rows" else grads[1]
        step = partial(og.sgd_step, params, grads, lr=1)
        if kind == "combined":
            step = partial(og.Combined(*(og.SGD(param, 1) for param in params)).step, grads)
        stopped = interrupted(step, line)
        assert len({value for param in params for value in host(param).ravel().tolist()}) == 1, line
        if not stopped:
            break
    assert line > 3


def test_a_handler_that_saves_sees_a_whole_step_and_a_second_signal_is_let_through():
    def formula(options, tick):
        def step(grad):
            for _ in range(presses):
                signal.raise_signal(signal.SIGTERM)
            return grad

        return step

    class Signalling(og.Optimizer, rule=og.Rule("Signalling", lr=1, cuda=None, formula=formula)):
        pass

    opt, seen = Signalling(param := np.ones(1)), []
    usual = signal.signal(signal.SIGTERM, lambda *_: seen.append(float(param[0])))
    try:
        for presses in (1, 2):  # noqa: B007
            opt.step(np.ones(1))
    finally:
        signal.signal(signal.SIGTERM, usual)
    assert seen == [0, 0]  # after the first step, and before the second has written


def test_a_step_keeps_a_handler_that_c_code_has_put_before_pythons(tmp_path):
    usual = signal.signal(signal.SIGUSR1, lambda *_: None)
    with open(tmp_path / "dump", "w") as dump:
        faulthandler.register(signal.SIGUSR1, dump, chain=True)
        og.SGD(np.ones(1), backend="numpy").step(np.ones(1))
        signal.raise_signal(signal.SIGUSR1)
        faulthandler.unregister(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, usual)
    assert "most recent call first" in (tmp_path / "dump").read_text()


def test_ctrl_c_leaves_no_average_without_its_first_values():
    for line in itertools.count():
        opt, grad = og.SGD(np.ones(2), ema_decay=0.5), og.Rows(np.array([0]), np.ones(1))
        if not interrupted(lambda opt=opt, grad=grad: opt.step(grad), line):
            break
        opt.step(grad)
        assert opt.state[0]["ema"][1] == 1
    assert line > 50


@pytest.mark.usefixtures("native")
def test_a_signal_waits_for_the_end_of_a_long_native_step():
    param = np.zeros(1 << 23, "float32")
    opt = og.SGD(param, lambda step: 1, grads=np.ones_like(param))
    opt.step()

    def run():
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
        while True:
            opt.step()

    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            run()
    finally:
        signal.signal(signal.SIGINT, usual)
    assert (param == -opt.state[0]["step"]).all()


@pytest.mark.parametrize("enough_for", range(4))
def test_a_lack_of_memory_for_state_changes_nothing_and_the_step_can_be_repeated(xp, monkeypatch, enough_for):
    rng = np.random.default_rng(0)
    start, grad = normal(rng, 40, "float16"), xp.asarray(normal(rng, 40, "float16"))
    opt, unbroken = (og.Adam(xp.array(start), 0.1, state_dtype="int8") for _ in range(2))
    before, kind, calls = everything(opt), type(opt._controller.engine.backend), itertools.count()
    allocate = kind.allocate

    def scarce(*arguments):
        if next(calls) == enough_for:
            raise MemoryError
        return allocate(*arguments)

    monkeypatch.setattr(kind, "allocate", scarce)
    with pytest.raises(MemoryError):
        opt.step(grad)
    monkeypatch.undo()
    assert everything(opt) == before
    opt.step(grad), unbroken.step(grad)
    assert everything(opt) == everything(unbroken)


def test_a_full_pool_on_the_gpu_is_left_as_it_was(cupy):
    pool, param, grad = cupy.get_default_memory_pool(), ones(cupy, 1 << 16), ones(cupy, 1 << 16)
    opt = og.Adam(param, 0.5)
    gc.collect()
    pool.free_all_blocks()
    with cupy.cuda.using_allocator((small := cupy.cuda.MemoryPool()).malloc):
        small.set_limit(size=param.nbytes * 3 // 2)
        with pytest.raises(MemoryError):
            opt.step(grad)
    gc.collect()
    assert small.used_bytes() == 0
    opt.step(grad)
    assert np.allclose(host(param), 0.5)


THOROUGH = pytest.mark.thorough


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    "steps",
    [1000, pytest.param(20_000, marks=THOROUGH), pytest.param(100_000, marks=[THOROUGH, pytest.mark.exhaustive])],
)
def test_a_long_run_takes_no_more_memory(xp, backend, steps):
    """With new gradients, a schedule, edits, and a new plan now and then."""
    params, values = [ones(xp, (4, 3)), ones(xp, 3)], ones(xp, (4, 3))
    opt = og.AdamW(params, og.schedules.cosine(0.01, steps), clip_norm=1, ema_decay=0.9)

    def run(count):
        for step in range(count):
            if step % 50 == 0:
                opt.param_groups[0]["eps"] = 1e-8 * (1 + step % 100)
            opt.step([values.copy("F" if step % 100 == 0 else "C"), None if step % 3 == 0 else values[0].copy()])
        gc.collect()
        on_device = xp.get_default_memory_pool().used_bytes() if backend == "cuda" else 0
        return np.array([sys.getallocatedblocks(), on_device, resident_bytes()])

    before = run(300)
    blocks, on_device, resident = run(steps) - before
    assert (blocks < 200, on_device, resident < 2 << 20) == (True, 0, True), (blocks, resident)
    assert opt.state[0]["step"] == 300 + steps
    assert np.isfinite(host(params[0])).all()


def test_an_optimizer_that_is_dropped_frees_its_state(xp):
    opt = og.Adam(ones(xp), clip_norm=1)
    opt.step(ones(xp))
    moment = weakref.ref(opt.state[0]["exp_avg"])
    del opt
    assert moment() is None
