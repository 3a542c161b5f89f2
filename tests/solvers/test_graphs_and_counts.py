"""L-BFGS in CUDA graphs, on streams and devices, and its counted work."""

import numpy as np
import pytest

import optim_gpu as og
from bench.solvers.bowl import Bowl
from bench.solvers.counts import loop_over_pairs
from optim_gpu.errors import CaptureError

from .support import chain, host, points, rosenbrock, solved


@pytest.mark.parametrize("pitch", [1, 2])
def test_replays_of_a_graph_are_steps_also_after_a_reset_a_load_and_other_gradients(cupy, capture, pitch):
    x, grad, loss = cupy.zeros(50 * pitch)[::pitch], cupy.zeros(50), cupy.zeros(())
    expected = points(cupy, og.LBFGS(y := cupy.zeros(50), bounds=(-0.5, 0.5)), y, chain(50), 12)
    opt = og.LBFGS(x, grads=grad, bounds=(-0.5, 0.5))
    graph, fresh = capture(lambda: opt.step(loss=loss)), opt.state_dict()
    for start_again in (opt.reset, lambda: opt.load_state_dict(fresh)):
        for number, point in enumerate(expected):
            if number == 5:
                points(cupy, opt, x, chain(50), 1)
            else:
                loss[...], grad[...] = map(cupy.asarray, chain(50)(host(x)))
                graph.launch()
            assert np.array_equal(host(x), point)
        x[...] = 0
        start_again()


def test_what_a_graph_could_not_replay_is_refused(cupy, capture):
    grad, loss = cupy.zeros(2), cupy.zeros(())
    opt = og.LBFGS(cupy.zeros(2), grads=grad)
    for call in (lambda: opt.step(loss=1.0), lambda: opt.step(grad, loss=loss), opt.reset, opt.finish, opt.state_dict):
        with pytest.raises(CaptureError):
            capture(call)


def test_finish_waits_for_steps_on_other_streams(cupy):
    simulator, stream = pytest.importorskip("cudasim"), cupy.cuda.Stream(non_blocking=True)
    opt = og.LBFGS(x := cupy.zeros(1), grads=cupy.ones(1))
    with simulator.checking_streams():
        with stream:
            opt.step(loss=1)
        opt.finish()
    assert x.tolist() == [0]


def test_it_steps_on_the_arrays_device(cupy, two_gpus):
    with cupy.cuda.Device(1):
        x, grad = cupy.zeros(1), cupy.ones(1)
    opt = og.LBFGS(x)
    opt.step(grad, loss=1)
    assert (x.tolist(), opt.done.device.id, cupy.cuda.Device().id) == ([-1], 1, 0)
    with pytest.raises(ValueError, match="loss: expected a number or an array on GPU 1"):
        opt.step(grad, loss=cupy.ones(()))


def test_minimize_looks_at_done_after_every_tenth_evaluation(cupy):
    calls, steps = solved(cupy, "cuda", rosenbrock, [-1.2, 1])[0].evaluations, []
    solved(cupy, "cuda", rosenbrock, [-1.2, 1], callback=lambda opt: steps.append(opt.state[0]["step"]))
    assert calls % 10 == 0
    assert calls - 10 < steps[-1] <= calls


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_step_with_ten_pairs_takes_four_launches_and_fifty_vectors(cupy, trace, dtype):
    bowl, x, grad = Bowl(np, 2**14, dtype), cupy.zeros(2**14, dtype), cupy.zeros(2**14, dtype)
    opt = og.LBFGS(x, grads=grad)
    points(cupy, opt, x, bowl.evaluate, 15)
    loss, grad[...] = map(cupy.asarray, bowl.evaluate(host(x)))
    with trace() as accepted:
        opt.step(loss=loss)
    assert float(opt.loss) == float(loss)
    other = grad.copy()
    with trace() as rejected:
        opt.step(other, loss=np.inf)
    assert (len(accepted.launches), accepted.syncs, accepted.allocated_bytes, accepted.uploads) == (4, 0, 0, 0)
    assert (len(rejected.launches), rejected.syncs, rejected.allocated_bytes) == (4, 0, 0)
    assert 49 < accepted.bytes_moved / x.nbytes <= 50
    assert rejected.bytes_moved / x.nbytes < 10
    assert not any(launch.spilled_bytes for launch in accepted.launches)
    assert all(launch.main_loop.load <= 0.6 for launch in accepted.launches)
    assert all(loop_over_pairs(launch).load <= 0.6 for launch in accepted.launches[::3])
