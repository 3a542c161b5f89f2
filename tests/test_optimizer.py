import weakref

import numpy as np
import pytest

import optim_gpu as og

from .support import host, ones, without_collector
from .table import every_rule


def firsts(*arrays):
    return pytest.approx([float(host(array).flat[0]) for array in arrays], abs=1e-6)


@pytest.mark.parametrize(
    ("form", "keys"),
    [
        (lambda a, b: [a, b], [0, 1]),
        (lambda a, b: iter((a, b)), [0, 1]),
        (lambda a, b: {"a": a, "b": b}, ["a", "b"]),
        (lambda a, b: [{"params": a}, {"params": [b]}], [0, 1]),
        (lambda a, b: [{"params": {"a": a}}, {"params": []}, {"params": b}], ["a", 1]),
    ],
)
def test_the_forms_of_params_and_their_keys(xp, form, keys):
    a, b = ones(xp), ones(xp)
    opt = og.SGD(form(a, b), 0.25)
    opt.step((ones(xp), ones(xp)))
    opt.step({keys[1]: ones(xp)})
    assert list(opt.state) == keys
    assert firsts(a, b) == [0.75, 0.5]


def test_a_matrix_is_one_parameter_and_not_a_list_of_rows(xp):
    assert len(og.SGD(ones(xp, (4, 3))).state) == 1


def test_gradients_by_name_may_come_in_any_order(xp):
    a, b = ones(xp), ones(xp)
    og.SGD({"a": a, "b": b}, 1).step({"b": xp.zeros(3, "float32"), "a": ones(xp)})
    assert firsts(a, b) == [0, 1]


def test_each_parameter_has_its_own_count(xp):
    a, b, g = ones(xp), ones(xp), ones(xp)
    opt = og.Adam([a, b], lr=0.1)
    for grads in ([g, None], [None, None], [g, g]):
        opt.step(grads)
    assert firsts(a, b) == [0.8, 0.9]
    assert [opt.state[key]["step"] for key in (0, 1)] == [2, 1]


def test_a_gradient_may_be_dropped_straight_after_the_call(xp):
    opt = og.Adam(param := ones(xp, 5000), lr=0.1)
    for _ in range(2):
        grad = ones(xp, 5000)
        alive = weakref.ref(grad)
        opt.step(grad)
        del grad
        assert alive() is None
        xp.full(5000, np.nan, "float32")
    assert host(param) == pytest.approx(0.8)


def test_bound_gradients_are_read_at_each_step_and_may_be_overridden_once(xp):
    param, buffer = ones(xp), ones(xp)
    opt = og.SGD(param, 1, grads=buffer)
    opt.step()
    buffer[...] = 2
    opt.step()
    opt.step(xp.array([10] * 3, "float32"))
    opt.step()
    assert firsts(param) == [-14]


def test_zero_grad_as_an_option_holds_for_its_group(xp):
    grads = [ones(xp), ones(xp)]
    params = [ones(xp), ones(xp)]
    og.SGD([{"params": params[0], "zero_grad": True}, {"params": params[1]}], 1, grads=grads).step()
    assert firsts(*params, *grads) == [0, 0, 0, 1]


@every_rule
@pytest.mark.sampled("SGD|NAdam|LAMB", ci=None)
def test_zero_grad_as_a_method_touches_nothing_else(xp, case):
    params, bound, other = [ones(xp), ones(xp)], [ones(xp), ones(xp)], ones(xp, 6)
    opt = case.optimizer(params, grads=bound)
    for _ in range(2):
        bound[1][...] = np.nan
        opt.zero_grad()
        assert not any(host(grad).any() for grad in bound)
    opt.zero_grad([None, other[::2]])
    assert host(other).tolist() == [0, 1] * 3
    assert firsts(*params) == [1, 1]
    assert dict(opt.state[0]) == {"step": 0}


def test_a_rate_on_the_device_is_read_at_each_step(xp):
    param, lr = ones(xp), xp.array([0.1], "float32")
    opt = og.Adam(param, lr=lr, lr_mult=2, grads=ones(xp))
    opt.step()
    lr[...] = 0.01
    opt.step()
    assert opt.lr is lr
    assert firsts(param) == [0.78]


def test_an_added_group_starts_its_own_count_and_keeps_the_others(xp):
    a, b, g = ones(xp), ones(xp), ones(xp)
    opt = og.Adam({"a": a}, lr=0.1)
    opt.step([g])
    moment = opt.state["a"]["exp_avg"]
    opt.add_param_group({"params": {"b": b}, "lr_mult": 3})
    opt.step([g, g])
    assert firsts(a, b) == [0.8, 0.7]
    assert [state["step"] for state in opt.state.values()] == [2, 1]
    assert opt.state["a"]["exp_avg"] is moment


def test_a_bound_optimizer_takes_the_added_groups_buffers(xp):
    a, b = ones(xp), ones(xp)
    opt = og.SGD(a, 1, grads=ones(xp))
    with pytest.raises(ValueError, match="grads: expected the new group's buffers"):
        opt.add_param_group({"params": b})
    opt.add_param_group({"params": b, "lr": 0.5}, grads=ones(xp))
    opt.step()
    assert firsts(a, b) == [0, 0.5]


@pytest.mark.parametrize("group", [lambda a, b: {"params": a}, lambda a, b: {"params": b, "lr": -1}, lambda a, b: b])
def test_a_refused_group_changes_nothing(xp, group):
    opt = og.SGD(a := ones(xp), 1)
    with pytest.raises((TypeError, ValueError), match="expected"):
        opt.add_param_group(group(a, ones(xp)))
    opt.step(ones(xp))
    assert (len(opt.param_groups), len(opt.state), firsts(a)) == (1, 1, [0])


@pytest.mark.parametrize(
    ("grads", "message"),
    [
        (lambda g: None, "grads: expected gradients"),
        (lambda g: [g], "expected 2.*found 1"),
        (lambda g: g, "expected 2.*found 1"),
        (lambda g: {"weight": g, "bais": g}, "'bais'; did you mean 'bias'"),
        (lambda g: [g, g[:1]], r"gradient of parameter 'bias': expected shape \(3,\), found \(1,\)"),
        (lambda g: [g, 1.0], "gradient of parameter 'bias': .*found float"),
        (lambda g: [g, g.astype("int32")], "'bias'.*found int32"),
        (lambda g: [g, g.astype("complex64")], "'bias': expected a real dtype"),
    ],
)
@pytest.mark.parametrize("earlier", [0, 1])
def test_a_bad_gradient_is_refused_before_any_write(xp, grads, message, earlier):
    params, g = {"weight": ones(xp), "bias": ones(xp)}, ones(xp)
    opt = og.Adam(params, lr=0.1)
    for _ in range(earlier):
        opt.step([g, g])
    with pytest.raises((TypeError, ValueError), match=message):
        opt.step(grads(g))
    assert opt.state["weight"]["step"] == earlier
    opt.step([g, g])
    assert firsts(*params.values()) == [0.9 - 0.1 * earlier] * 2


@pytest.mark.parametrize(
    ("params", "message"),
    [
        (iter([]), "at least one array"),
        (None, "found NoneType"),
        ("weights", "found str"),
        ([1.0, 2.0], "parameter 0: .*found float"),
        ([np.ones(1), None], "parameter 1: .*found None"),
        ({1: np.ones(1)}, "names that are strings"),
        ([{"lr": 0.1}], "the key 'params'"),
        ([{"params": {"w": np.ones(1)}}, {"params": {"w": np.ones(1)}}], "'w' again"),
        ([{"params": np.ones(1)}, {"params": np.ones(1), "lr": -1}], r"param_groups\[1\]: lr"),
        ([{"params": np.ones(1), "backend": "numpy"}], "backend: .*whole optimizer"),
    ],
)
def test_bad_params_are_refused(params, message):
    with pytest.raises((TypeError, ValueError), match=message):
        og.Adam(params)


def test_the_backend_follows_the_arrays(xp, backend):
    assert og.SGD(ones(xp)).backend == og.SGD(ones(xp), backend=backend).backend == backend
    for wrong in ["cuda"] if xp is np else ["native", "numpy"]:
        with pytest.raises(ValueError, match=f"backend: expected .*'{backend}'"):
            og.SGD(ones(xp), backend=wrong)
        with pytest.raises(ValueError, match=f"backend: expected .*'{backend}'"):
            og.sgd_step(ones(xp), ones(xp), backend=wrong)


def test_state_is_freed_with_its_optimizer_without_the_collector(xp):
    opt = og.Adam(ones(xp))
    opt.step(ones(xp))
    state = weakref.ref(opt.state[0]["exp_avg"])
    with without_collector():
        del opt
        assert state() is None


@pytest.mark.parametrize("combined", [False, True])
def test_logged_norms_and_skips_keep_their_values(xp, combined):
    opt = og.SGD(xp.ones(1), skip_nonfinite=not combined)
    opt = og.Combined(opt, skip_nonfinite=True) if combined else opt
    log = []
    for value in (3.0, np.inf, 4.0):
        opt.step(xp.full(1, value))
        log.append((opt.grad_norm, opt.skipped))
    assert [bool(skipped) for _, skipped in log] == [False, True, False]
    assert [float(log[0][0]), float(log[2][0])] == [3, 4]


def test_a_logged_estimate_of_prodigy_keeps_its_value(xp):
    opt, log, values = og.Prodigy(xp.ones(1)), [], []
    for _ in range(4):
        opt.step(xp.ones(1))
        log.append(opt.state[0]["d"]), values.append(float(opt.state[0]["d"]))
    assert list(map(float, log)) == values
    assert values[-1] > values[0]
    opt.state[0]["d"] *= 2
    assert float(opt.state[0]["d"]) == 2 * values[-1]


def test_reading_the_norm_does_not_wait_and_a_graph_reads_each_replays(cupy, trace, capture):
    opt, seen = og.SGD(cupy.ones(1), grads=(grad := cupy.ones(1)), clip_norm=1), cupy.zeros(())
    opt.step()
    with trace() as counts:
        first = opt.grad_norm, opt.skipped
    assert counts.syncs == 0
    graph = capture(lambda: (opt.step(), cupy.copyto(seen, opt.grad_norm)))
    grad.fill(5)
    graph.launch()
    assert (float(first[0]), float(seen), float(opt.grad_norm)) == (1, 5, 5)
