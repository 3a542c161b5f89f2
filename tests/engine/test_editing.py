"""A model that changes: replace, reset, state before the first step, an empty optimizer, and the average."""

import copy
import pickle
import tracemalloc

import numpy as np
import pytest

import optim_gpu as og
from optim_gpu.arrays.dtypes import named
from optim_gpu.engine.entry import Memory

from ..model import Model
from ..support import Placed, assert_follows, everything, host, normal, ones
from ..table import CASES, every_rule

ROWS = [4, -1, 0, 4, 2, -1, 1]


def stepped(xp, make, shape=(5, 3), dtype="float32", steps=2):
    rng = np.random.default_rng(0)
    opt = make({"w": (param := xp.asarray(normal(rng, shape, named(dtype))))})
    for _ in range(steps):
        opt.step(xp.asarray(normal(rng, shape, named(dtype))))
    return opt, param


def state_of(opt, key="w"):
    return {name: x if name == "step" else host(x) for name, x in opt.state[key].items()}


@pytest.mark.sampled("nadam", ci=None)
@pytest.mark.parametrize("name", [name for name in CASES if name.endswith(("all", "decayed"))])
def test_rows_take_their_state_along_and_the_run_goes_on(xp, name):
    rng, case = np.random.default_rng(0), CASES[name].but(ema_decay=0.5)
    model = Model(case, start := normal(rng, (5, 3)))
    opt = case.optimizer({"w": (param := xp.array(start))})
    for step in range(4):
        if step == 2:
            param, is_new = xp.asarray(normal(rng, (7, 3)), order="F"), np.array(ROWS)[:, None] < 0
            opt.replace("w", param, xp.array(ROWS, "int16"))
            model.param, first = host(param).astype(float), case.options.get("initial_accumulator_value", 0)
            starts = {"ema": model.param, "square_avg": first, "sum": first}
            for key in (*case.arrays, "ema"):
                model.state[key] = np.where(is_new, starts.get(key, 0), model.state[key][ROWS])
        opt.step(xp.asarray(grad := normal(rng, param.shape)))
        model.step(grad)
    assert_follows(model, param, opt.state["w"])
    assert (opt.state["w"]["step"], opt.param_groups[0]["params"][0] is param) == (4, True)


@pytest.mark.parametrize("width", [32, 5])
def test_remainders_and_int8_state_follow(xp, width):
    pytest.importorskip("ml_dtypes")
    opt, param = stepped(
        xp, lambda x: og.Adagrad(x, 0.1, initial_accumulator_value=0.5, state_dtype="int8"), (5, width), "bfloat16"
    )
    before = [host(opt.full_precision("w", name)) for name in (None, "sum")]
    opt.replace("w", new := param[xp.array(ROWS)], ROWS)
    weights, sums = (host(opt.full_precision("w", name)) for name in (None, "sum"))
    is_new = np.array(ROWS)[:, None] < 0
    assert (weights == np.where(is_new, host(new).astype("float32"), before[0][ROWS])).all()
    # Scales that span rows are made anew, which rounds again to one of at least 8 levels for each factor of 2.
    np.testing.assert_allclose(sums, np.where(is_new, 0.5, before[1][ROWS]), rtol=0 if width == 32 else 1 / 16)
    opt.reset("w", [0, 6])
    after = host(opt.full_precision("w", "sum"))
    np.testing.assert_allclose(after[[0, 6]], 0.5, rtol=0 if width == 32 else 1 / 16)
    assert (after[4:6, :2] == sums[4:6, :2]).all()
    assert (host(opt.full_precision("w"))[0] == host(new)[0].astype("float32")).all()
    opt.load_state_dict(opt.state_dict())


def test_without_rows_the_state_is_kept_for_the_same_shape_and_starts_afresh_for_another(xp):
    opt, param = stepped(xp, lambda x: og.SGD(x, 1, momentum=0.5, dampening=0.5, ema_decay=0.5), dtype="float16")
    before, live = state_of(opt), opt.state["w"]["momentum_buffer"]
    opt.replace("w", param.copy())
    assert opt.state["w"]["momentum_buffer"] is live
    opt.replace("w", param.astype("float64", order="F"))
    after = state_of(opt)
    assert (after["momentum_buffer"].dtype, "remainder" in after) == ("float64", False)
    assert (after["momentum_buffer"] == before["momentum_buffer"]).all()
    opt.replace("w", new := xp.zeros(2))
    opt.step(xp.ones(2))
    assert [host(new)[0], *(np.ravel(x)[0] for x in state_of(opt).values())] == [-1, 3, 1, -1]


def test_a_replacement_brings_its_bound_gradient_and_needs_its_own_rates(xp):
    opt = og.SGD([old := xp.zeros(2), other := xp.zeros(1)], 1, grads=[xp.ones(2), xp.ones(1)], lr_mult={0: xp.ones(2)})
    opt.step()
    with pytest.raises(ValueError, match="given with grad="):
        opt.replace(0, xp.zeros(3), [0, 1, -1])
    opt.replace(0, new := xp.zeros(3), [0, 1, -1], grad=xp.ones(3))
    opt.replace(1, other)
    with pytest.raises(ValueError, match="lr_mult of parameter 0: expected a shape"):
        opt.step()
    opt.lr_mult = {0: xp.arange(3.0)}
    opt.step()
    assert [host(x).tolist() for x in (old, new, other)] == [[-1, -1], [0, -1, -2], [-2]]


def test_all_rows_may_go_and_come_back(xp):
    opt, param = stepped(xp, og.Adam)
    opt.replace("w", param[:0], [])
    opt.step(ones(xp, (0, 3)))
    opt.replace("w", param[:2], [-1, -1])
    assert not state_of(opt)["exp_avg"].any()


BAD = {
    "key": (lambda opt, p, xp: opt.replace("x", p), "key: expected a parameter's"),
    "high": (lambda opt, p, xp: opt.replace("w", p[:1], [5]), "rows: expected numbers from -1 to 4, found 5"),
    "low": (lambda opt, p, xp: opt.replace("w", p[:1], xp.array([-2])), "found -2"),
    "count": (lambda opt, p, xp: opt.replace("w", p[:1], [0, 1]), "one for each new row"),
    "width": (lambda opt, p, xp: opt.replace("w", p[:1, :2], [0]), r"rows of shape \(3,\)"),
    "floats": (lambda opt, p, xp: opt.replace("w", p[:1], [0.0]), "expected integers"),
    "mask": (lambda opt, p, xp: opt.replace("w", p, xp.ones(4, bool)), r"expected a mask of shape \(5,\)"),
    "complex": (lambda opt, p, xp: opt.replace("w", p * 1j), "expected a real dtype"),
    "state": (lambda opt, p, xp: opt.replace("w", opt.state["w"]["exp_avg"]), "overlaps"),
    "format": (lambda opt, p, xp: opt.replace("w", xp.ones(p.shape, "float16")), "bounds"),
    "unbound": (lambda opt, p, xp: opt.replace("w", p, grad=p.copy()), "grad: expected None"),
    "reset": (lambda opt, p, xp: opt.reset("w", [-1]), "from 0 to 4"),
    "reset without a key": (lambda opt, p, xp: opt.reset(rows=[0]), "key: expected the parameter"),
}


@pytest.mark.parametrize(("call", "message"), BAD.values(), ids=BAD.keys())
def test_a_refused_change_changes_nothing(xp, call, message):
    (opt, param), (twin, _) = (stepped(xp, lambda x: og.Adam(x, bounds=(1e5, None))) for _ in range(2))
    with pytest.raises((TypeError, ValueError), match=message):
        call(opt, param, xp)
    for each in (opt, twin):
        each.step(ones(xp, (5, 3)))
    assert everything(opt) == everything(twin)


@pytest.mark.parametrize("enough_for", [0, 1])
def test_a_lack_of_memory_changes_nothing(monkeypatch, enough_for):
    opt, param = stepped(np, og.Adam)
    before, allocate, calls = everything(opt), Memory.allocate, iter(range(enough_for))
    monkeypatch.setattr(
        Memory, "allocate", lambda *x: allocate(*x) if next(calls, None) == 0 else np.empty(2**60, bool)
    )
    with pytest.raises(MemoryError):
        opt.replace("w", param[:2], [0, 1])
    monkeypatch.undo()
    assert everything(opt) == before
    opt.step(np.ones((5, 3)))
    assert opt.state["w"]["step"] == 3


@pytest.mark.parametrize(("rule", "option"), [(og.Prodigy, "d0"), (og.Adagrad, "initial_accumulator_value")])
def test_after_a_reset_state_starts_from_an_options_new_value(xp, rule, option):
    params = [ones(xp), ones(xp)]
    opt, fresh = rule(params[0]), rule(params[1], **{option: 0.25})
    opt.step(ones(xp))
    opt.reset()
    params[0][...] = 1
    setattr(opt, option, 0.25)
    opt.step(ones(xp)), fresh.step(ones(xp))
    assert host(params[0]).tolist() == host(params[1]).tolist() != [1] * 3


def test_a_mask_keeps_its_rows(xp):
    opt = og.SGD({"w": (param := xp.zeros(3))}, momentum=0.5)
    opt.step(xp.array([1.0, 2, 3]))
    opt.replace("w", param[keep := xp.array([True, False, True])], keep)
    assert host(opt.state["w"]["momentum_buffer"]).tolist() == [1, 3]


@pytest.mark.parametrize("by_key", [False, True])
def test_arrays_among_the_options_follow_their_rows(xp, by_key):
    params, high, rate = {key: xp.array([1.0, 10]) for key in "wx"}, xp.array([2.0, 20]), xp.array([1.0, 0.5])
    given = (lambda array: dict.fromkeys("wx", array)) if by_key else (lambda array: array)
    opt = og.SGD(params, lr=1, bounds=(None, given(high)), lr_mult=given(rate))
    opt.replace("w", new := params["w"][xp.array([1, 1, 0])], [1, 1, 0])
    opt.step([xp.full(3, -4.0), xp.full(2, -4.0)])
    assert (host(new).tolist(), host(params["x"]).tolist()) == ([12, 12, 2], [2, 12])
    assert host(high).tolist() == [2, 20]


def test_a_dict_by_key_may_be_assigned_over_groups_that_differ():
    params = {"w": np.zeros(1), "x": np.zeros(1)}
    opt = og.SGD([{"params": {key: x}} for key, x in params.items()], lr=1, lr_mult={"w": 2})
    opt.lr_mult = {"w": 3, "x": 4}
    opt.step([np.ones(1)] * 2)
    assert [*params.values()] == [-3, -4]


def test_an_array_among_the_options_is_not_taken_for_new_rows():
    opt = og.SGD({"w": np.zeros(2)}, lr=1, lr_mult=np.array([1.0, 2]))
    before = everything(opt)
    with pytest.raises(ValueError, match="lr_mult: its array for parameter 'w' has no values for the new rows"):
        opt.replace("w", np.zeros(2), [1, -1])
    assert everything(opt) == before
    opt.replace("w", new := np.zeros(3), [1, -1, 0])
    with pytest.raises(ValueError, match=r"lr_mult of parameter 'w': expected a shape that broadcasts to \(3,\)"):
        opt.step(np.ones(3))
    opt.lr_mult = np.array([2.0, 3, 1])
    opt.step(np.ones(3))
    assert new.tolist() == [-2, -3, -1]


def test_a_million_rows_take_only_the_memory_of_their_new_state(xp, backend, request):
    def peak(call):
        if backend != "cuda":
            tracemalloc.reset_peak()
            usual = tracemalloc.get_traced_memory()[0]
            call()
            return tracemalloc.get_traced_memory()[1] - usual
        pool, seen = xp.get_default_memory_pool(), []
        usual = pool.used_bytes()

        def allocate(size):
            memory = pool.malloc(size)
            seen.append(pool.used_bytes())
            return memory

        with xp.cuda.using_allocator(allocate), request.getfixturevalue("trace")() as counts:
            call()
        assert counts.downloads <= 2  # the least and the greatest row
        return max(seen) - usual

    tracemalloc.start()
    try:
        opt = og.Adam({"w": xp.zeros((10**6, 4), "float32"), "x": xp.zeros((10**6, 4), "float32")})
        opt.step({key: og.Rows(xp.arange(1), ones(xp, (1, 4))) for key in "wx"})
        new, rows = xp.zeros((10**6, 4), "float32"), xp.arange(10**6)[::-1].copy()
        assert peak(lambda: opt.replace("w", new, rows)) < 1.1 * (2 * new.nbytes)
    finally:
        tracemalloc.stop()
    assert host(opt.state["w"]["exp_avg"][-1]).all()


@every_rule
@pytest.mark.sampled("NAdam")
def test_after_a_reset_it_steps_as_a_new_optimizer(xp, case):
    for key in (None, "w"):
        opt, param = stepped(xp, lambda x: case.optimizer(x, ema_decay=0.5))
        opt.reset(key)
        param *= 2
        new = case.optimizer({"w": param.copy()}, ema_decay=0.5)
        for each in (opt, new):
            each.step(ones(xp, (5, 3)))
        assert everything(opt)[1]["state"] == everything(new)[1]["state"]


@pytest.mark.parametrize("rows", [[3, 1], np.arange(5) % 2 == 1, np.array([[1], [3]], "uint8")])
def test_resetting_rows_keeps_the_others_and_the_count(xp, rows):
    opt, param = stepped(xp, lambda x: og.RMSprop(x, initial_accumulator_value=2, ema_decay=0.5))
    expected = state_of(opt)
    expected["square_avg"][1::2], expected["ema"][1::2] = 2, host(param)[1::2]
    opt.reset("w", rows)
    np.testing.assert_equal(state_of(opt), expected)


def test_assigning_state_before_the_first_gradient_makes_it(xp):
    opt = og.SGD([param := xp.zeros(2), xp.zeros(1)], 1, momentum=0.5, ema_decay=0.5)
    opt.step({1: xp.ones(1)})
    for name, value in (("momentum_buffer", xp.ones(3)), ("exp_avg", xp.ones(2))):
        with pytest.raises(ValueError, match="expected"):
            opt.state[0][name] = value
    assert list(opt.state[0]) == ["step"]
    opt.state[0]["momentum_buffer"] = xp.full(2, 4.0)
    opt.step({0: xp.ones(2)})
    assert (host(param)[0], host(opt.state[0]["ema"])[0]) == (-3, -3)


@pytest.mark.parametrize("bound", [False, True])
def test_an_empty_optimizer_gets_its_device_and_its_groups_later(xp, backend, bound):
    opt = og.SGD([], 9, grads=[] if bound else None, grad_scale=(scaler := og.LossScaler(2)))
    opt.lr, opt.momentum = 1, 0.5
    opt.step([])
    opt.zero_grad([])
    opt.load_state_dict(pickle.loads(pickle.dumps(opt)).state_dict())
    assert (opt.param_groups, opt.lr, og.from_config(opt.config(), {}).momentum) == ((), 1, 0.5)
    grads = xp.ones(2) if bound else None
    with pytest.raises(TypeError, match="parameter 'w'"):
        opt.add_param_group({"params": {"w": xp.zeros(2, int)}}, grads=grads)
    opt.add_param_group({"params": {"w": (param := xp.zeros(2))}}, grads=grads)
    for _ in range(2):
        opt.step(None if bound else xp.ones(2))
    assert (host(param)[0], opt.backend, type(scaler.scale)) == (-1.25, backend, xp.ndarray)


def test_an_empty_optimizer_takes_a_rate_on_the_gpu_but_no_used_up_iterator(xp):
    opt = og.SGD([], xp.array(2.0))
    opt.add_param_group({"params": (param := xp.zeros(1))})
    opt.step(xp.ones(1))
    assert host(param) == -2
    with pytest.raises(ValueError, match="used up"):
        og.SGD(iter([]))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("offset", [0, 1])
def test_the_average_stands_in_the_weights_and_leaves_no_trace(xp, dtype, offset):
    placed, idle = Placed(xp, normal(np.random.default_rng(0), (5, 3), dtype), steps=(-1, 1), offset=offset), ones(xp)
    opt = og.SGD({"w": placed.array, "idle": idle}, 0.1, ema_decay=0.5)
    for _ in range(2):
        opt.step({"w": ones(xp, (5, 3))})
    before = placed.read().tobytes(), copy.deepcopy(opt.state_dict())

    def inside():
        assert (placed.read() == host(opt.state["w"]["ema"]).astype(dtype)).all()
        assert (host(idle) == 1).all()
        for call in (lambda: opt.step({}), opt.reset, opt.averaged().__enter__, lambda: opt.load_state_dict(before[1])):
            with pytest.raises(RuntimeError, match="averaged"):
                call()
        raise KeyError

    with pytest.raises(KeyError), opt.averaged():
        inside()
    np.testing.assert_equal((placed.read().tobytes(), opt.state_dict()), before)
    opt.step({})
    with pytest.raises(ValueError, match="without ema_decay"), og.SGD(idle).averaged():
        pass


def test_an_optimizer_without_parameters_can_be_reset_after_a_load():
    (opt := og.Adam([])).load_state_dict(saved := og.Adam([]).state_dict())
    opt.reset()
    assert opt.state_dict() == saved
