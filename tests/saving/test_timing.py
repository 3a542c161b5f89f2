"""Checkpoints at awkward moments: as Python ends, during another thread's steps, and inside `averaged()`."""

import copy
import pickle
import subprocess
import sys
import threading
from contextlib import contextmanager

import numpy as np
import pytest

import optim_gpu as og

pytest.importorskip("safetensors")

ENDINGS = {
    "atexit": "atexit.register(opt.save, path)",
    "atexit, after a save": "opt.save(path + '.first'); atexit.register(opt.save, path)",
    "thread": "threading.Thread(target=lambda: (threading.main_thread().join(), opt.save(path))).start()",
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_save_after_the_main_thread_has_ended_writes_its_file(tmp_path, ending):
    start = "import atexit, sys, threading, numpy as np, optim_gpu as og; path = sys.argv[1]"
    run = "opt = og.Adam(np.ones(2), backend='numpy'); opt.step(np.ones(2))"
    command = [sys.executable, "-c", f"{start}; {run}; {ENDINGS[ending]}", tmp_path / "opt"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stderr == ""
    (opt := og.Adam(np.ones(2))).load(tmp_path / "opt")
    assert opt.state[0]["exp_avg"] == pytest.approx([0.1, 0.1])


def counting(combined):
    """With gradients of 1, every element of its state equals the number of steps."""
    members = [og.Adagrad({name: np.zeros(100_000)}, grads=np.ones(100_000), backend="numpy") for name in "ab"]
    return og.Combined(*members) if combined else members[0]


@contextmanager
def stepping(opt):
    opt.step()
    done = threading.Event()

    def run():
        while not done.wait(1e-4):
            opt.step()

    (thread := threading.Thread(target=run)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def numbers_in(opt):
    return {x for state in opt.state.values() for x in (state["step"], state["sum"].min(), state["sum"].max())}


@pytest.mark.parametrize("combined", [False, True])
def test_a_checkpoint_during_another_threads_steps_is_of_one_moment(tmp_path, combined):
    opt, loaded = counting(combined), counting(combined)
    with stepping(opt):
        for _ in range(10):
            opt.save(tmp_path / "opt")
            loaded.load(tmp_path / "opt")
            assert len(numbers_in(loaded)) == 1
            loaded.load_state_dict(opt.state_dict())
            assert len(numbers_in(loaded)) == 1
            if not combined:
                assert len(numbers_in(pickle.loads(pickle.dumps(opt)))) == 1


@pytest.mark.parametrize("combined", [False, True])
def test_a_load_during_another_threads_steps_comes_between_two(combined):
    opt = counting(combined)
    with stepping(opt):
        saved = opt.state_dict()
        for _ in range(20):
            opt.load_state_dict(saved)
            (loaded := counting(combined)).load_state_dict(opt.state_dict())
            assert len(numbers_in(loaded)) == 1


@pytest.mark.parametrize("combined", [False, True])
@pytest.mark.parametrize(
    ("rule", "options"), [(og.SGD, {"ema_decay": 0.5}), (og.ASGD, {}), (og.ScheduleFreeAdamW, {})], ids=str
)
def test_no_checkpoint_is_taken_while_the_weights_are_their_average(tmp_path, combined, rule, options):
    opt = rule(np.ones(1), 1, grads=np.ones(1), **options)
    opt = og.Combined(opt) if combined else opt
    opt.step(), opt.step()
    opt.save(path := tmp_path / "opt")
    written = path.read_bytes()
    with opt.averaged():
        for take in (lambda opt: opt.save(path), type(opt).state_dict, pickle.dumps, copy.deepcopy):
            with pytest.raises(RuntimeError, match=r"outside `with opt.averaged\(\)`"):
                take(opt)
    assert path.read_bytes() == written
    assert copy.deepcopy(opt).state[0]["step"] == 2
