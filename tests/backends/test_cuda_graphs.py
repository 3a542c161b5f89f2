import gc

import numpy as np
import pytest

import optim_gpu as og

from ..support import host, normal, ones
from ..table import AROUND, every_rule


def test_a_replay_reads_the_device_rate_and_advances_the_count(cupy, capture):
    param, lr = ones(cupy), cupy.array([0.1], "float32")
    opt = og.Adam(param, lr, grads=(grad := ones(cupy)))
    opt.step(grad)
    graph = capture(opt.step)
    assert (host(param)[0], opt.state[0]["step"]) == (pytest.approx(0.9), 1)
    graph.launch()
    opt.lr *= 0.1  # This writes to the array, so it is no edit.
    graph.launch()
    opt.param_groups[0]["lr"] *= 2
    graph.launch()
    assert (host(param)[0], opt.state[0]["step"]) == (pytest.approx(0.77), 4)


@every_rule
@pytest.mark.sampled("NAdam|LAMB", ci="SGD|Yogi")
def test_replays_of_the_whole_step_equal_ordinary_steps(cupy, capture, case):
    def run(replayed):
        rng, scaler = np.random.default_rng(0), og.LossScaler(8, interval=2)
        params = [cupy.array(normal(rng, shape)) for shape in (20_000, (9, 2))]
        rows = og.Rows(cupy.array([0, 5]), ones(cupy, (2, 2)), unique=True)
        grads = [ones(cupy, 20_000), rows if case.elementwise else ones(cupy, (2, 9)).T]
        options = AROUND | {"grad_scale": scaler, "zero_grad": True, "lr": cupy.array(0.1)}
        opt, trail = case.optimizer(params, grads=grads, **options), []
        opt.step()
        step = capture(opt.step).launch if replayed else opt.step
        for number in range(6):
            grads[0][...] = cupy.array(normal(rng, 20_000)) * (np.inf if number == 2 else scaler.scale)
            rows.indices[0], rows.values[...] = number % 5, number
            step()
            trail += [host(array).tobytes() for array in (*params, opt.grad_norm, opt.skipped, scaler.scale)]
        return trail, opt.state[0]["step"]

    assert run(replayed=True) == run(replayed=False)


def test_other_steps_after_a_capture_do_not_disturb_the_replay(cupy, capture):
    a, b = cupy.zeros((2, 3), "float32"), cupy.zeros(3, "float32")
    opt = og.SGD([a, b], 1, grads=[ones(cupy, (2, 3)), None])
    opt.step()
    graph = capture(opt.step)
    opt.step([10 * ones(cupy, (3, 2)).T, ones(cupy)])
    opt.zero_grad([ones(cupy, (2, 3)), None])
    gc.collect()
    cupy.get_default_memory_pool().free_all_blocks()
    graph.launch()
    opt.step()
    capture(opt.step).launch()
    assert (host(a)[0, 0], host(b)[0], opt.state[0]["step"]) == (-14, -1, 5)


def test_it_may_be_captured_on_another_stream_than_it_warmed_up_on(cupy, capture):
    with cupy.cuda.Stream.null:
        opt = og.SGD(param := ones(cupy), 1, grads=ones(cupy))
        opt.step()
        cupy.cuda.Device().synchronize()
    capture(opt.step).launch()
    og.SGD(ones(cupy)).step(ones(cupy))  # An event that was recorded in the capture would fail here.
    assert (host(param) == -1).all()


def test_edits_that_a_replay_would_ignore_are_refused(cupy, capture):
    opt = og.SGD({"w": (param := ones(cupy))}, 1, lr_mult={"w": 1}, grads=[ones(cupy)])
    opt.step()
    capture(opt.step)
    for edit in (
        lambda: setattr(opt, "lr", 2),
        lambda: opt.param_groups[0].update(weight_decay=1),
        lambda: opt.param_groups[0]["lr_mult"].update(w=2),
        lambda: opt.add_param_group({"params": ones(cupy)}, grads=ones(cupy)),
    ):
        with pytest.raises(RuntimeError, match="captured"):
            edit()
    opt.step()
    assert (host(param) == -1).all()


def test_any_other_call_is_refused_during_capture(cupy, capture):
    param, grad, index = cupy.zeros(3, "float32"), cupy.zeros(3, "float32"), cupy.arange(3)
    bound = {"cold": {}, "warm": {}, "edited": {}, "detoured": {}, "scheduled": {"lr": lambda step: 1}}
    opts = {name: og.SGD(param, grads=grad, **options) for name, options in bound.items()}
    opts["repeats"] = og.SGD(param, grads=og.Rows(index, grad))
    for name in opts.keys() - {"cold"}:
        opts[name].step()
    opts["edited"].lr = 0.5
    opts["detoured"].step(grad.copy())
    warm, extra = opts.pop("warm"), cupy.zeros(3, "float32")
    grad += 1
    for call in (
        *(opt.step for opt in opts.values()),
        lambda: warm.step(grad),
        warm.zero_grad,
        lambda: warm.state[0]["step"],
        lambda: warm.add_param_group({"params": extra}, grads=grad),
        lambda: og.SGD(param),
        lambda: og.sgd_step(param, grad),
        lambda: og.sgd_step([param], [grad]),
        lambda: og.sgd_step(param, og.Rows(index, grad)),
    ):
        with pytest.raises(RuntimeError, match="CUDA graph"):
            capture(call)
    assert not host(param).any()
    opts["cold"].lr = 1  # A refused capture fixes nothing.


def test_a_step_can_be_captured_again_after_a_load(cupy, capture):
    opt = og.SGD(param := cupy.zeros(1), 1, momentum=0.5, grads=cupy.ones(1))
    opt.step()
    saved = opt.state_dict()
    capture(opt.step).launch()
    opt.load_state_dict(saved)
    capture(opt.step).launch()
    assert param.item() == -4
