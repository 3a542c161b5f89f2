"""State that starts as the weights is taken at the first step that can move them, and averages cover all rows."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import optim_gpu as og

from ..support import LAYOUTS, Placed, assert_close, host, normal

#: Each rule that keeps a copy, with its name.
COPIES = {
    "z": lambda param, lr, **more: og.ScheduleFreeAdamW(param, lr, **more),
    "p0": lambda param, lr, **more: og.Prodigy(param, lr, d0=0.1, **more),
    "ema": lambda param, lr, **more: og.Adam(param, lr, ema_decay=0.9, **more),
}
every_copy = pytest.mark.parametrize("name", COPIES)


def start(xp, value=-3.0, dtype="float32"):
    return xp.asarray(np.full((3, 37), value, dtype))


def goes_on_alike(xp, opt, param, twin, other, name):
    for _ in range(3):
        opt.step(-xp.ones_like(param)), twin.step(-xp.ones_like(param))
    assert (host(param) == host(other)).all()
    assert (host(opt.state[0][name]) == host(twin.state[0][name])).all()


@every_copy
@pytest.mark.parametrize("habit", ["number", "array", "skipped", "reloaded"])
def test_weights_that_come_after_steps_without_effect_count_as_the_first(xp, name, habit):
    """The twin has its last weights from the beginning."""
    params, opts = [start(xp), start(xp, 5)], []
    for param in params:
        lr = xp.array(0.0) if habit == "array" else 0.0 if habit != "skipped" else 0.1
        opts.append(opt := COPIES[name](param, lr, skip_nonfinite=habit == "skipped"))
        for _ in range(3):
            opt.step(xp.full_like(param, np.inf if habit == "skipped" else 0))
        if habit == "reloaded":
            opts[-1] = COPIES[name](param, 0.0)
            opts[-1].load_state_dict(opt.state_dict())
        param[...] = 5
        if name != "p0":
            with opts[-1].averaged():
                assert (host(param) == 5).all()
        opts[-1].lr = xp.array(0.1) if habit == "array" else 0.1
    goes_on_alike(xp, opts[0], params[0], opts[1], params[1], name)
    assert abs(host(params[0]) - 5).max() < 1


@every_copy
@pytest.mark.sampled("p0")
def test_int8_state_and_16_bit_weights_take_them_too(xp, name):
    opt = COPIES[name](param := start(xp, -3, bfloat16), 0.0, state_dtype="int8")
    opt.step(start(xp, 0, bfloat16))
    param[...], opt.lr = start(xp, 5, bfloat16), 0.1
    opt.step(start(xp, 0, bfloat16))
    assert (host(opt.state[0][name]) == 5).all()


@every_copy
@pytest.mark.parametrize(
    "how",
    ["all", "rows", "new rows", "rows, then saved", "rows, then replaced", "rows, then skipped", "rows, then lr 0"],
)
def test_weights_that_are_written_after_a_reset_count_as_the_first(xp, name, how):
    opt = COPIES[name](param := start(xp), lr := xp.array(0.1), skip_nonfinite="skipped" in how)
    opt.step(xp.ones_like(param))
    if how == "new rows":
        opt.replace(0, param := param.copy(), [0, -1, 2])
    else:
        opt.reset() if how == "all" else opt.reset(0, [1])
    if how == "rows, then replaced":
        opt.replace(0, param := param[xp.array([2, 1])], [2, 1])
    if how == "rows, then skipped":
        opt.step(xp.full_like(param, np.nan))
    if how == "rows, then lr 0":
        lr[...] = 0
        opt.step(xp.zeros_like(param))
        lr[...] = 0.1
    param[1] = 5
    if how == "rows, then saved":
        saved, opt = opt.state_dict(), COPIES[name](param, 0.1)
        opt.load_state_dict(saved)
    opt.step(xp.zeros_like(param))
    assert (host(param)[1] == 5).all()
    assert (host(opt.state[0][name])[1] == 5).all()
    assert (host(opt.state[0][name])[0] < 0).all()


@every_copy
def test_a_copy_that_the_caller_assigned_stays(xp, name):
    opt = COPIES[name](param := start(xp), 0.1)
    opt.state[0][name] = start(xp, 7)
    opt.step(xp.zeros_like(param))
    assert (host(opt.state[0][name]) > 5).all()


def test_a_rule_that_needs_no_learning_rate_keeps_its_first_weights():
    def formula(options, tick):
        return lambda grad, first: grad

    class Free(
        og.Optimizer, rule=og.Rule("Free", lr=0, cuda=None, formula=formula, states=[og.State("first", start="param")])
    ):
        pass

    opt = Free(param := np.ones(1))
    for _ in range(3):
        opt.step(np.ones(1))
    assert (param, opt.state[0]["first"]) == (-2, 1)


@pytest.mark.parametrize("how", ["reset", "reset rows", "pruned", "loaded in part"])
@pytest.mark.parametrize("state_dtype", [None, pytest.param("int8", marks=pytest.mark.thorough)])
def test_prodigys_estimate_does_not_jump_when_state_is_dropped(xp, how, state_dtype):
    params = {"w": xp.ones((4, 16), "float32"), "small": xp.ones((1, 16), "float32")}
    opt = og.Prodigy(params, state_dtype=state_dtype)
    for _ in range(10):
        opt.step({"w": xp.ones_like(params["w"]), "small": xp.full_like(params["small"], 1e-3)})
    before = float(opt.state["small"]["d"])
    if how == "pruned":
        params["w"] = params["w"][:0]
        opt.replace("w", params["w"], [])
    elif how == "loaded in part":
        del params["w"]
        saved, opt = opt.state_dict(), og.Prodigy(params, state_dtype=state_dtype)
        opt.load_state_dict(saved, strict=False)
    else:
        opt.reset("w", None if how == "reset" else [0, 1, 2, 3])
    opt.step({key: xp.full_like(param, 1e-3) for key, param in params.items()})
    assert before <= float(opt.state["small"]["d"]) < 3 * before


AVERAGES = {
    "SGD": ({"ema_decay": 0.99}, [0.98219, 0.98026]),
    "ASGD": ({"t0": 0, "lambd": 0}, [0.77867, 0.75457]),
}


@pytest.mark.parametrize("rule", AVERAGES)
@pytest.mark.parametrize("kind", [og.Rows, og.Masked])
def test_rows_that_take_turns_are_averaged_at_every_step(rule, kind):
    options, expected = AVERAGES[rule]
    opt = getattr(og, rule)(table := np.zeros((50, 1)), 0.1, **options)
    for step in range(2000):
        row = np.array([step % 50])
        opt.step(og.Rows(row, table[row] - 1) if kind is og.Rows else og.Masked(table - 1, np.arange(50) == row))
    with opt.averaged():
        assert table[[0, -1], 0] == pytest.approx(expected, abs=1e-5)


@pytest.mark.kernel_family
@pytest.mark.parametrize("layout", LAYOUTS)
def test_averages_under_rows_are_those_of_dense_steps(xp, layout):
    """Both rules leave a weight alone where its gradient is 0. The rate starts at 0, and one step is skipped."""
    rng, shape = np.random.default_rng(0), (40, 5, 130)
    values, options = normal(rng, shape), {"ema_decay": 0.7, "t0": 1, "lambd": 0, "skip_nonfinite": True}
    placed, rate = Placed(xp, values, **LAYOUTS[layout]), og.schedules.warmup(0.5, 2)
    opt, twin = og.ASGD([placed.array, xp.array(values)], rate, **options), og.ASGD(xp.array(values), rate, **options)
    for step in range(7):
        mask = rng.random(40) < 0.3
        grad = np.where(mask[:, None, None], normal(rng, shape) + (np.inf if step == 4 else 0), 0).astype("float32")
        opt.step(
            [og.Rows(xp.array(mask.nonzero()[0]), xp.array(grad[mask])), og.Masked(xp.array(grad), xp.array(mask))]
        )
        twin.step(xp.array(grad))
    assert_close(placed.read(), twin.param_groups[0]["params"][0], 7)
    for state in opt.state.values():
        for name, expected in twin.state[0].items():
            assert state[name] == 6 if name == "step" else (host(state[name]) == host(expected)).all(), name


def test_a_function_starts_the_state_of_a_parameter_whose_gradient_comes_later():
    params, grad = [np.full(1, 5.0), np.full(1, 5.0)], np.zeros(1)
    z, *state, ema = ([np.zeros(1), np.zeros(1)] for _ in range(5))
    for step, grads in enumerate([[grad, None], [grad, grad]], 1):
        og.schedulefreeadamw_step(params, grads, z, *state, step=step, ema=ema, ema_decay=0.5, backend="numpy")
    assert [*params, *ema] == [5] * 4


def test_a_function_averages_all_rows(xp):
    param, ema = xp.ones((3, 2)), xp.zeros((3, 2))
    og.sgd_step(param, og.Rows(xp.array([1]), xp.ones((1, 2))), lr=1, ema=ema, ema_decay=0.75)
    assert host(ema)[:, 0].tolist() == [0.25, 0, 0.25]


def test_a_graph_averages_all_rows(cupy, capture):
    rows = og.Rows(cupy.array([0]), cupy.ones((1, 1)), unique=True)
    opt = og.SGD(param := cupy.zeros((2, 1)), 1, ema_decay=0.5, grads=rows)
    opt.step()
    graph = capture(opt.step)
    rows.indices[...] = 1
    graph.launch()
    rows.indices[...] = 0
    graph.launch()
    assert (host(param).ravel().tolist(), host(opt.state[0]["ema"]).ravel().tolist()) == ([-2, -1], [-1.5, -0.75])
