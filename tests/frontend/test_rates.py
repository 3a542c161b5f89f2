"""`schedules.table` as a learning rate, in ordinary steps and in CUDA graphs, and `release_graphs`."""

import json
import pickle

import numpy as np
import pytest

import optim_gpu as og
from optim_gpu.schedules import cosine, linear, table, warmup

from ..support import host

CURVE = warmup(cosine(0.1, 20), 3)
COUNTING = linear(0, 100, 100)  #: Its value is the position.


def counting(xp, lr=None, **options):
    """SGD with a gradient of -1, whose weight is the sum of its rates."""
    weight = xp.zeros(1)
    return weight, og.SGD(weight, lr or table(COUNTING, 50), grads=-xp.ones(1), **options)


def next_rate(weight, step):
    before = weight.item()
    step()
    return pytest.approx(weight.item() - before)


def test_it_has_the_first_values_and_keeps_the_last():
    asked = []
    held = table(lambda step: asked.append(step) or np.array(step / 2), 3)
    assert [held(step) for step in range(5)] == [0, 0.5, 1, 1, 1]
    assert asked == [0, 1, 2]


@pytest.mark.parametrize(
    ("schedule", "steps", "name"),
    [
        (CURVE, 0, "steps"),
        (CURVE, 2.5, "steps"),
        (0.1, 3, "schedule"),
        (lambda step: 1 - step, 3, "schedule at 2"),
        (lambda step: np.nan, 3, "schedule at 0"),
        (lambda step: np.inf if step else 1, 3, "schedule at 1"),
        (lambda step: None, 3, "schedule at 0"),
    ],
)
def test_bad_values_are_refused_at_once(schedule, steps, name):
    with pytest.raises((TypeError, ValueError), match=f"{name}: expected"):
        table(schedule, steps)


def test_a_configuration_has_it_if_it_could_have_the_schedule():
    config = json.loads(json.dumps(og.SGD(np.ones(1), table(CURVE, 9)).config()))
    assert og.from_config(config, np.ones(1)).param_groups[0]["lr"] == table(CURVE, 9)
    with pytest.raises(TypeError, match=r"one of og\.schedules"):
        og.SGD(np.ones(1), table(lambda step: 1, 9)).config()


@pytest.mark.parametrize("bound", [False, True])
def test_ordinary_steps_follow_it_as_any_schedule(xp, bound):
    def run(held):
        params, grads = [xp.zeros(1) for _ in range(3)], [xp.ones(1) for _ in range(3)]
        groups = [{"params": params[:1]}, {"params": params[1:2], "lr": held(COUNTING, 3)}, {"params": params[2:]}]
        options = {"skip_nonfinite": True, "weight_decay": held(CURVE, 5), "grads": grads if bound else None}
        opt, trail = og.SGD(groups, held(CURVE, 6), **options), []
        for step in range(9):
            grads[0].fill(np.inf if step == 2 else 1)
            with pytest.raises(ValueError, match="shape"):
                opt.step([xp.ones(2), None, None])
            opt.step([None] * 3 if step == 4 else None if bound else grads)
            trail.append([opt.lr, *(param.item() for param in params)])
        return trail

    assert run(table) == run(lambda schedule, steps: lambda step: schedule(min(step, steps - 1)))


def test_it_can_take_turns_with_other_rates(xp):
    weight, opt = counting(xp)
    opt.lr = 0.5  # before the table was ever used
    assert next_rate(weight, opt.step) == 0.5
    rates = table(COUNTING, 50), COUNTING, table(COUNTING, 50), table(COUNTING, 3), xp.array(7.0), table(COUNTING, 50)
    for lr, expected in zip((*rates, 0.25), (1, 2, 3, 2, 7, 6, 0.25), strict=True):
        opt.lr = lr
        assert next_rate(weight, opt.step) == expected


def test_a_later_group_starts_at_the_optimizers_position(xp):
    weight, opt = counting(xp)
    opt.step(), opt.step()
    opt.add_param_group({"params": (added := xp.zeros(1)), "lr": table(linear(0, 10, 1), 9)}, grads=-xp.ones(1))
    opt.step()
    assert (weight.item(), added.item()) == pytest.approx((3, 10))


class Fit:
    """A least-squares fit, whose iteration takes no memory."""

    def __init__(self, xp, lr):
        self.xp, self.target = xp, xp.linspace(1, 2, 300, dtype="float32")
        self.x, self.grad = xp.zeros(300, "float32"), xp.zeros(300, "float32")
        self.opt = og.Adam(self.x, lr, grads=self.grad, skip_nonfinite=True)

    def iterate(self):
        self.xp.subtract(self.x, self.target, out=self.grad)
        self.opt.step()


def test_replays_of_a_whole_iteration_equal_ordinary_ones(cupy, capture):
    plain, fit = Fit(cupy, lambda step: CURVE(min(step, 11))), Fit(cupy, table(CURVE, 12))
    plain.iterate(), fit.iterate()
    graph = capture(fit.iterate)
    for step in range(15):
        for each in (plain, fit):
            each.target[0] = np.inf if step == 4 else 1
        plain.iterate()
        fit.iterate() if step % 4 == 3 else graph.launch()
        assert (host(fit.x).tobytes(), fit.opt.lr) == (host(plain.x).tobytes(), plain.opt.lr)
    assert fit.opt.state[0]["step"] == 15
    assert fit.opt.state_dict()["calls"] == 16


def test_it_costs_one_launch_and_no_wait(cupy, capture, trace):
    def work(lr):
        (fit := Fit(cupy, lr)).iterate()
        with trace() as before:
            fit.iterate()
        graph = capture(fit.iterate)
        with trace() as replay:
            graph.launch()
        with trace() as after:
            fit.iterate()
        return [(len(x.launches), x.syncs, x.uploads, x.downloads, x.allocated_bytes) for x in (before, replay, after)]

    assert work(0.1) == [(4, 0, 0, 0, 0)] * 3
    assert work(table(CURVE, 12)) == [(5, 0, 0, 0, 0)] * 3


@pytest.mark.parametrize("how", ["state_dict", "file", "pickle"])
def test_a_run_that_was_saved_after_replays_resumes(cupy, capture, tmp_path, how):
    weight, opt = counting(cupy)
    opt.step()
    graph = capture(opt.step)
    graph.launch(), opt.step(), graph.launch()
    if how == "pickle":
        weight, resumed = pickle.loads(pickle.dumps((weight, opt)))
    elif how == "file":
        weight, resumed = counting(np, COUNTING)
        opt.save(tmp_path / "file"), resumed.load(tmp_path / "file")
    else:
        weight, resumed = counting(cupy)
        resumed.step(), resumed.load_state_dict(opt.state_dict())
    assert (resumed.lr, next_rate(weight, resumed.step)) == (pytest.approx(4), 4)


@pytest.mark.parametrize("options", [True, False])
def test_a_graph_follows_a_load(cupy, capture, options):
    weight, opt = counting(cupy)
    opt.step(), opt.step()
    saved, graph = opt.state_dict(), capture(opt.step)
    for step in (graph.launch, opt.step, lambda: capture(opt.step).launch()):
        graph.launch(), graph.launch()
        opt.load_state_dict(saved, options=options)
        assert [next_rate(weight, step), next_rate(weight, graph.launch)] == [2, 3]
    with pytest.raises(RuntimeError, match="release_graphs"):
        opt.load_state_dict(counting(cupy, weight_decay=1)[1].state_dict())
    opt.release_graphs()
    assert next_rate(weight, opt.step) == 4


def test_rows_that_were_reset_wait_for_a_rate_above_zero(xp):
    weight = xp.zeros(2)
    opt = og.SGD(weight, table(lambda step: float(step != 1), 3), grads=xp.zeros(2), ema_decay=0.5)
    opt.step()
    opt.reset(0, [0])
    opt.step()
    weight[0] = 8
    opt.step()
    assert opt.state[0]["ema"].tolist() == [8, 0]


def test_what_a_graph_cannot_follow_is_refused(cupy, capture):
    for options, name in (({"lr": COUNTING}, "lr"), ({"weight_decay": table(CURVE, 3)}, "weight_decay")):
        weight, opt = counting(cupy, **options)
        opt.step()
        with pytest.raises(RuntimeError, match=rf"for {name} cannot.*schedules\.table"):
            capture(opt.step)
    weight, opt = counting(cupy, 1)
    opt.step()
    opt.lr = table(COUNTING, 9)
    opt.config()  # It applies the edit, but takes no step.
    with pytest.raises(RuntimeError, match="straight after an ordinary one"):
        capture(opt.step)
    assert next_rate(weight, opt.step) == 1
    with pytest.raises(RuntimeError, match="CUDA graph"):
        capture(opt.release_graphs)


@pytest.mark.parametrize(("name", "rate"), [("lr_mult", 4), ("grad_scale", 1 / 4), ("lr", 4)])
def test_a_number_that_no_step_has_uploaded_is_refused_and_locks_nothing(cupy, capture, name, rate):
    weight, opt = counting(cupy, 1, grad_scale=1.0)
    opt.step()
    setattr(opt, name, 2.0)
    opt.config()  # It applies an edit of lr.
    with pytest.raises(RuntimeError, match="straight after an ordinary one, with the same options"):
        capture(opt.step)
    setattr(opt, name, 4.0)
    opt.step()
    assert next_rate(weight, capture(opt.step).launch) == rate


@pytest.mark.parametrize("clip_norm", [None, 100])
def test_a_combined_counts_replays_for_all_its_optimizers(cupy, capture, clip_norm):
    (a, first), (b, second) = counting(cupy), counting(cupy, 1)
    opt = og.Combined(first, second, clip_norm=clip_norm)
    opt.step()
    graph = capture(opt.step)
    graph.launch(), opt.step()
    saved = opt.state_dict()
    assert [part["calls"] for part in (saved["joint"], *saved["optimizers"])] == [3] * 3
    graph.launch()
    opt.load_state_dict(saved)
    assert next_rate(a, graph.launch) == 3
    assert pickle.loads(pickle.dumps(opt)).lr == pytest.approx(4)
    opt.release_graphs()
    second.lr, opt.grad_scale = COUNTING, lambda step: 2 * step or 1
    assert next_rate(b, opt.step) == 4 / 8


def test_a_combined_that_was_not_stepped_as_one_locks_none(cupy, capture):
    opt = og.Combined(counting(cupy)[1], counting(cupy, 1)[1])
    for each in opt.optimizers:
        each.step()
    with pytest.raises(RuntimeError, match="straight after an ordinary one"):
        capture(opt.step)
    opt.optimizers[0].lr = 0.5
    assert opt.lr == 0.5


def test_a_release_allows_edits_and_another_graph(cupy, capture):
    weight, opt = counting(cupy)
    opt.step()
    capture(opt.step).launch()
    new, grad = cupy.zeros(2), -cupy.ones(2)
    for edit in (lambda: opt.replace(0, new, grad=grad), lambda: setattr(opt, "lr_mult", 2)):
        with pytest.raises(RuntimeError, match=r"opt\.release_graphs\(\)"):
            edit()
    opt.release_graphs()
    opt.replace(0, new, grad=grad)
    opt.lr_mult = 2
    opt.step()
    capture(opt.step).launch()
    assert (weight.item(), new.tolist(), opt.lr) == (1, pytest.approx([10, 10]), pytest.approx(4))


@pytest.mark.parametrize("combined", [False, True])
def test_a_capture_is_no_step(cupy, capture, combined):
    weight, opt = counting(cupy, 1)
    opt = og.Combined(opt) if combined else opt
    opt.step()
    capture(opt.step), capture(opt.step)
    opt.release_graphs()
    opt.lr = COUNTING
    assert next_rate(weight, opt.step) == 1


def test_repeated_captures_and_releases_take_no_more_memory(cupy, capture):
    _, opt = counting(cupy, table(COUNTING, 10_000))
    used = []
    for _ in range(4):
        opt.step()
        capture(opt.step).launch()
        held = cupy.get_default_memory_pool().used_bytes()
        opt.release_graphs()
        used.append(cupy.get_default_memory_pool().used_bytes())
        assert held - used[-1] > 80_000
    assert used[-1] <= used[0]
