"""What holds after threads and Ctrl-C."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

import optim_gpu.torch as ours

from ..interrupts import interrupted
from .support import (
    bits,
    give_gradients,
    parameters,
    run,
)


@pytest.mark.usefixtures("native")
def test_ctrl_c_anywhere_in_a_first_step_leaves_whole_state():
    run(unbroken := ours.Adam(parameters("cpu", shapes=[(3,), (2,)])), steps=[0, 0])
    for line in itertools.count():
        give_gradients(opt := ours.Adam(params := parameters("cpu", shapes=[(3,), (2,)])), 0)
        if not interrupted(opt.step, line):
            break
        for _ in range(2 - int(opt.state[params[0]].get("step", 0))):
            opt.step()
        assert bits(opt) == bits(unbroken), line
    assert line > 50


def test_threads_take_turns_from_the_first_step(device):
    opt, alone = (ours.Adam(parameters(device, shapes=[(50,)] * 200)) for _ in range(2))
    give_gradients(opt, 0)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: opt.step(), range(8)))
    run(alone, steps=[0] * 8)
    assert bits(opt) == bits(alone)
