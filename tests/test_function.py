import numpy as np
import pytest

import optim_gpu as og
from optim_gpu import function
from optim_gpu.arrays.dtypes import named

from .model import Model
from .support import assert_close, host, normal, ones
from .table import CASES, every_rule


def adam_arrays(xp, size=3):
    return ones(xp, size), ones(xp, size), xp.zeros(size, "float32"), xp.zeros(size, "float32")


def test_it_returns_none_and_leaves_the_gradient(xp):
    p, g, m, v = adam_arrays(xp)
    assert og.adam_step(p, g, m, v, step=1, lr=0.1) is None
    assert host(p) == pytest.approx(0.9)
    assert (host(g) == 1).all()


@every_rule
@pytest.mark.sampled("RMSprop", ci=None)
def test_update_out_gets_the_rules_step_without_decoupled_decay(xp, case):
    rng, decay = np.random.default_rng(0), {"weight_decay": 0.5, "decoupled_weight_decay": case.rule != "LAMB"}
    start, grad = normal(rng, 21), normal(rng, 21)
    param, out, model = xp.array(start), xp.array(np.full(21, np.nan, "float32")), Model(case, start)
    case.function(param, xp.array(grad), case.new_state(xp, param), step=1, update_out=out, **decay)
    assert_close(out, model.step(grad, **decay))
    assert_close(param, model.param)


@pytest.mark.parametrize("stride", [1, 2])
def test_caffe2s_operator_has_no_weight_and_overwrites_its_gradient(xp, stride):
    case, rng = CASES["rmsprop-momentum"]._replace(options={"momentum": 0.5}), np.random.default_rng(0)
    options = {"eps_in_sqrt": True, "lr_in_momentum": True}
    model, state = Model(case, np.zeros(9)), case.new_state(xp, ones(xp, 9))
    for _ in range(3):
        grad = xp.array(normal(rng, 9 * stride))[::stride]
        expected = model.step(grad, lr=0.25, **options)
        case.function(None, grad, state, lr=xp.array([0.25], "float32"), update_out=grad, **options)
        assert_close(grad, expected, 3)
        assert (host(grad) == host(state["momentum_buffer"])).all()


def test_update_out_may_have_another_precision(xp):
    out = xp.zeros(9, "float64")
    og.sgd_step(ones(xp, 9), ones(xp, 9), lr=0.5, update_out=out)
    assert (host(out) == 0.5).all()


def test_zero_grad_zeroes_after_the_step(xp):
    p, g, m, v = adam_arrays(xp, 11)
    og.adam_step(p, g, m, v, step=1, lr=0.1, zero_grad=True)
    assert host(p) == pytest.approx(0.9)
    assert not host(g).any()


@pytest.mark.parametrize("dtype", ["int32", "int64", "float32", "float64"])
def test_step_and_lr_may_be_arrays(xp, dtype):
    expected, found = adam_arrays(xp), adam_arrays(xp)
    og.adam_step(*expected, step=7, lr=0.25)
    og.adam_step(*found, step=(step := xp.array([7], dtype)), lr=xp.array(0.25, "float32"))
    assert_close(found[0], expected[0])
    assert host(step) == 7


def test_numpy_scalars_and_integers_are_numbers(xp):
    p, g, m, v = adam_arrays(xp)
    og.adam_step(p, g, m, v, step=np.int64(1), lr=np.float32(0.5), betas=[np.float64(0.9), 0], lr_mult=2, eps=0)
    assert host(p) == pytest.approx(0, abs=1e-6)


def test_a_rate_beyond_float32_overflows_alike_everywhere(xp):
    og.sgd_step(param := ones(xp), ones(xp), lr=1e39)
    assert (host(param) == -np.inf).all()


def test_none_in_a_list_of_gradients_skips_that_array(xp):
    params = [ones(xp), ones(xp)]
    og.sgd_step(params, [None, ones(xp)], lr=1)
    assert [host(param).tolist() for param in params] == [[1] * 3, [0] * 3]


def test_empty_lists_are_accepted():
    assert og.adam_step([], [], [], [], step=1) is None


def test_state_that_no_option_needs_is_left_alone(xp):
    og.adam_step(*adam_arrays(xp), peak := xp.zeros(3, "float32"), step=1)
    og.sgd_step(ones(xp), ones(xp), buffer := xp.zeros(3, "float32"))
    assert not host(peak).any()
    assert not host(buffer).any()


def test_rmsprop_updates_a_passed_buffer_at_momentum_zero(xp):
    og.rmsprop_step(ones(xp), ones(xp), xp.zeros(3, "float32"), buffer := ones(xp))
    assert host(buffer) == pytest.approx(10)


@pytest.mark.parametrize(("step", "expected"), [(1, 1), (2, 1.5), (None, 1.5)])
def test_sgd_overwrites_its_buffer_only_at_step_one(xp, step, expected):
    og.sgd_step(ones(xp), ones(xp), buffer := ones(xp), momentum=0.5, step=step)
    assert (host(buffer) == expected).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p, g, m, v: og.adam_step(p, g, m, v), "step: expected"),
        (lambda p, g, m, v: og.sgd_step(p, g, m, momentum=0.9, dampening=0.1), "step: expected"),
        (lambda p, g, m, v: og.adagrad_step(p, g, m, lr_decay=0.1), "step: expected"),
        (lambda p, g, m, v: og.adam_step(p, g, m, v, step=0), "step: expected.*found 0"),
        (lambda p, g, m, v: og.adam_step(p, g, m, v, step=1.5), "step: expected.*1.5"),
        (lambda p, g, m, v: og.adam_step(p, g, m, v, step=True), "step: expected.*True"),
        (lambda p, g, m, v: og.adam_step(p, g, m, v, step=1, amsgrad=True), "max_exp_avg_sq: .*amsgrad"),
        (lambda p, g, m, v: og.sgd_step(p, g, momentum=0.9), "momentum_buffer: .*momentum"),
        (lambda p, g, m, v: og.rmsprop_step(p, g, v, centered=True), "grad_avg: .*centered"),
        (lambda p, g, m, v: og.adam_step(p, g, None, v, step=1), "exp_avg: "),
        (lambda p, g, m, v: og.sgd_step(None, g), "param: .*update_out"),
        (lambda p, g, m, v: og.sgd_step(p, None), "grad: "),
        (lambda p, g, m, v: og.sgd_step(None, g, update_out=m, weight_decay=0.1), "param: .*weight_decay"),
        (lambda p, g, m, v: og.sgd_step([p, m], [g]), "param: expected 1 arrays.*found 2"),
        (lambda p, g, m, v: og.sgd_step(p, [g]), "param: expected a list"),
        (lambda p, g, m, v: og.sgd_step([p], g), "param: expected a NumPy or CuPy array, found list"),
        (lambda p, g, m, v: og.sgd_step([p, None], [g, g]), r"param\[1\]"),
        (lambda p, g, m, v: og.sgd_step([p, m], [g, g[:2]]), r"grad\[1\]: expected shape \(3,\), found \(2,\)"),
        (lambda p, g, m, v: og.sgd_step(p, g, update_out=g, zero_grad=True), "overlaps"),
        (lambda p, g, m, v: og.sgd_step(p, g, update_out=g[::-1]), "update_out.*overlaps grad"),
        (lambda p, g, m, v: og.sgd_step(p, g, update_out=p), "overlaps"),
        (lambda p, g, m, v: og.sgd_step([p, m], [g, g], update_out=[g, v]), r"update_out\[0\].*overlaps grad\[1\]"),
        (lambda p, g, m, v: og.sgd_step(p, g, lr_mult={"w": 2}), "lr_mult: expected"),
        (lambda p, g, m, v: og.adam_step(p, g, m, m, step=1), "exp_avg.*overlaps exp_avg_sq"),
        (lambda p, g, m, v: og.adam_step(p, g, m, v.astype("float64"), step=1), "exp_avg_sq: .*float32.*float64"),
    ],
)
def test_a_bad_call_is_refused_before_any_write(xp, call, message):
    arrays = adam_arrays(xp)
    with pytest.raises((TypeError, ValueError), match=message):
        call(*arrays)
    assert [host(array).tolist() for array in arrays] == [[1] * 3, [1] * 3, [0] * 3, [0] * 3]


def test_a_repeated_call_takes_each_new_value_without_a_full_check(xp, backend, monkeypatch):
    def run():
        p, g, b, ema = (ones(xp) for _ in range(4))
        for step in range(1, 7):
            yield
            og.sgd_step(p, g, b, ema=ema, step=step, lr=1 / step, momentum=0.5, ema_decay=1 / step, maximize=step > 4)
        yield [host(each).tolist() for each in (p, b, ema)]

    *_, expected = (function._shortcuts.clear() or each for each in run())
    steps = run()
    for _ in range(3):
        next(steps)
    if backend != "numpy":  # which has no quick way to read arrays
        monkeypatch.setattr(function, "check_and_step", None)
    assert [*steps][-1] == expected


def test_a_repeated_call_is_refused_like_a_first_one(xp):
    memory = ones(xp, 12)
    p, g, m, v = memory[:3], memory[3:6], memory[6:9], memory[9:]
    usual = {"step": 1, "lr": 0.0, "betas": [0.9, 0.999], "weight_decay": 0.0, "maximize": False, "amsgrad": False}
    for arrays, bad, message in (
        ((p, g, m, memory[8:11]), {}, "overlaps"),
        ((p, memory[2:5], m, v), {}, "overlaps"),
        *(
            ((p, g, m, v), {name: value}, name)
            for name, value in (("step", 0), ("step", None), ("lr", -1.0), ("weight_decay", np.nan), ("maximize", 0))
        ),
        ((p, g, m, v), {"amsgrad": True}, "max_exp_avg_sq"),
    ):
        for _ in range(2):
            og.adam_step(p, g, m, v, **usual)
        before = host(memory)
        with pytest.raises((TypeError, ValueError), match=message):
            og.adam_step(*arrays, **usual | bad)
        assert (host(memory) == before).all()
    usual["betas"][0] = 1.5
    with pytest.raises(ValueError, match=r"betas\[0\]"):
        og.adam_step(p, g, m, v, **usual)


def test_a_repeated_call_without_weights_refuses_a_decay(xp):
    grad = ones(xp)
    for _ in range(2):
        og.sgd_step(None, grad, update_out=grad, lr=0.5, weight_decay=0.0)
    with pytest.raises(ValueError, match="weight_decay needs"):
        og.sgd_step(None, grad, update_out=grad, lr=0.5, weight_decay=0.1)
    assert (host(grad) == 0.25).all()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("rule", ["sgd", "adam"])
def test_small_updates_reach_16_bit_weights_by_default(xp, rule, dtype):
    pytest.importorskip("ml_dtypes")
    param, grad, lr = ones(xp, 4096, named(dtype)), ones(xp, 4096), 1e-3 if dtype == "bfloat16" else 1e-4
    state = [xp.zeros(4096, "float32") for _ in range(2 * (rule == "adam"))]
    for step in range(1, 101):
        getattr(og, f"{rule}_step")(param, grad, *state, step=step, lr=lr)
    # A weight's error has a deviation of 17 lr at most, so that of their mean is 0.27 lr.
    assert host(param).astype(float).mean() == pytest.approx(1 - 100 * lr, abs=lr)


def test_16_bit_weights_need_the_step_or_nearest_rounding(xp):
    param = ones(xp, 1, "float16")
    with pytest.raises(TypeError, match=r"step: expected.*rounding='nearest'"):
        og.sgd_step(param, ones(xp, 1), lr=0.5)
    og.sgd_step(param, ones(xp, 1), lr=0.5, rounding="nearest")
    assert host(param) == 0.5


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize(
    ("rule", "options", "shapes"),
    [
        ("Adagrad", {"initial_accumulator_value": 3}, [(2, 3)]),
        ("Adagrad", {"convention": "keras"}, [(2, 3)]),
        ("RMSprop", {"convention": "tensorflow"}, [(2, 3)]),
        ("RowwiseAdagrad", {"initial_accumulator_value": 3}, [(2, 1)]),
        ("FTRL", {"convention": "keras"}, [(2, 3), (2, 3)]),
        ("NAdam", {}, [(2, 3), (2, 3), ()]),
        ("ScheduleFreeAdamW", {}, [(2, 3), (2, 3), (), ()]),
    ],
)
def test_zero_state_starts_as_in_the_class(xp, rule, options, shapes, listed):
    function, grad = getattr(og, f"{rule.lower()}_step"), xp.full((2, 3), 0.5)
    for first in (1, 1, xp.array(1) if xp is np else 1):  # The later ones find the first one's shortcut.
        opt = getattr(og, rule)(expected := xp.full((2, 3), 2.0), 0.25, **options)
        arrays = [xp.full((2, 3), 2.0), grad, *map(xp.zeros, shapes)]
        for step in (first, 2):
            opt.step(grad)
            function(*([x] if listed else x for x in arrays), step=step, lr=0.25, **options)
        assert_close(arrays[0], host(expected), 2)


def test_only_zeros_are_started_and_only_at_the_first_step(xp):
    param, total, ema = xp.ones(2), xp.array([0.0, 15.0]), xp.array([0.0, 3.0])
    og.adagrad_step(param, xp.ones(2), total, step=1, lr=1, initial_accumulator_value=3, ema=ema, ema_decay=0.5)
    assert [*host(param), *host(ema)] == pytest.approx([0.5, 0.75, 0.75, 1.875])
    og.adagrad_step(param, xp.ones(2), total := xp.zeros(2), step=2, initial_accumulator_value=3)
    assert host(total).tolist() == [1, 1]


def test_a_skipped_position_with_state_of_another_shape_stays_skipped_at_the_first_step(xp):
    params, emas = [ones(xp), ones(xp)], [xp.zeros(3, "float32"), xp.zeros(2, "float32")]
    og.sgd_step(params, [ones(xp), None], step=1, lr=1, ema=emas, ema_decay=0.5)
    assert [host(each).tolist() for each in emas] == [[0.5] * 3, [0] * 2]


def test_a_start_that_could_not_apply_is_refused_and_a_refused_call_starts_nothing(xp):
    param, total = xp.ones(2), xp.zeros(2)
    for step in [None] if xp is np else [None, xp.array(1)]:
        with pytest.raises(TypeError, match="initial_accumulator_value applies at step 1"):
            og.adagrad_step(param, xp.ones(2), total, step=step, initial_accumulator_value=3)
    with pytest.raises(ValueError, match="lr_mult"):
        og.adagrad_step(param, xp.ones(2), total, step=1, initial_accumulator_value=3, lr_mult=xp.ones(3))
    assert not total.any()
