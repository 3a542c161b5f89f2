"""The arrays that L-BFGS takes, what it refuses, and its checkpoints."""

import copy
import pickle

import numpy as np
import pytest

import optim_gpu as og
from optim_gpu.interface import OptimizerBase
from optim_gpu.options import SHARED

from .support import chain, host, points, rosenbrock


def test_a_collection_of_any_layouts_is_solved_as_one_vector(xp, backend):
    base, function = xp.zeros(60), chain(47)
    params = {
        "field": xp.zeros((2, 3), complex),
        "layers": [xp.zeros((4, 3)).T, base[:20:2], base[21:33], xp.zeros(0), xp.zeros(())],
    }
    arrays = [params["field"], *params["layers"]]
    opt = og.LBFGS(params, bounds=({"layers/0": xp.full(4, -0.1)}, {"layers/2": 0.1}), backend=backend)
    low, high = np.full(47, -np.inf), np.full(47, np.inf)
    low[12:24], high[34:46] = -0.1, 0.1
    flat = np.zeros(47)
    for expected in points(np, og.LBFGS(flat, bounds=(low, high), backend="numpy"), flat, function, 10):
        loss, grad = function(np.concatenate([host(x).ravel().view(float) for x in arrays]))
        parts = np.split(grad, [12, 24, 34, 46, 46])
        field, *layers = (xp.asarray(g.view(x.dtype).reshape(x.shape)) for g, x in zip(parts, arrays, strict=True))
        opt.step({"layers": layers, "field": field}, loss=xp.asarray(loss))
        assert np.concatenate([host(x).ravel().view(float) for x in arrays]) == pytest.approx(expected, abs=1e-12)
    assert not host(base)[1:21:2].any()
    assert not host(base)[33:].any()


def test_groups_may_mix_precisions_and_have_their_own_bounds(xp, backend):
    a, b = xp.zeros(3, "complex64"), xp.zeros(2)

    def function(_):
        offsets = host(a).astype(complex) - (1 + 2j), host(b) - 3
        return sum(np.vdot(x, x).real for x in offsets), [xp.asarray(2 * x) for x in offsets]

    result = og.minimize(function, [{"params": a}, {"params": b, "bounds": (None, 0.7)}], backend=backend)
    assert result.converged
    assert b.tolist() == [0.7, 0.7]
    assert host(a) == pytest.approx([1 + 2j] * 3, rel=1e-5)


def test_bounds_by_key_reach_every_group_and_their_numbers_are_fixed():
    a, b, low = np.zeros(1), np.zeros(1), {"a": np.float32(1), "b": np.array(2.0)}
    opt = og.LBFGS([{"params": {"a": a}}, {"params": {"b": b}}], bounds=(low, None))
    assert (a[0], b[0]) == (1, 2)
    assert pickle.loads(pickle.dumps(opt)).state_dict()["bounds"] == [[1, "inf"], [2, "inf"]]
    low["a"] = 3
    with pytest.raises(ValueError, match="bounds: it is fixed"):
        opt.reset()


@pytest.mark.parametrize("name", sorted({"lr", *SHARED} - {"bounds", "backend"}))
def test_other_rules_options_are_refused_by_name(name):
    x = np.zeros(2)
    for make in (lambda: og.LBFGS(x, **{name: 1}), lambda: og.LBFGS([{"params": x, name: 1}])):
        with pytest.raises(TypeError, match=f"{name}: LBFGS refuses it"):
            make()
    with pytest.raises(AttributeError, match=f"{name}: LBFGS refuses it"):
        setattr(og.LBFGS(x, backend="numpy"), name, 1)


def test_each_method_of_an_optimizer_is_there_or_refused_by_name():
    opt = og.LBFGS({"x": (x := np.zeros(2))}, grads=(grad := np.ones(2)), tol=0.5, backend="numpy")
    refused = {"add_param_group", "replace", "release_graphs", "averaged", "full_precision", "config"}
    present = {"step", "zero_grad", "reset", "state_dict", "load_state_dict", "save", "load"}
    assert refused | present == {name for name in vars(OptimizerBase) if not name.startswith("_")}
    for name in refused:
        with pytest.raises(TypeError, match=f"{name}: LBFGS refuses it, since"):
            getattr(opt, name)()
    opt.step(loss=1), opt.zero_grad()
    assert x.any()
    assert not grad.any()
    assert (opt.state["x"]["step"], opt.grad_norm, opt.skipped, opt.tol, opt.history_size) == (1, None, None, 0.5, 10)
    assert opt.param_groups[0]["params"]["x"] is x
    assert opt.done.shape == ()
    with pytest.raises(AttributeError, match="tol: it is fixed"):
        opt.tol = 0
    with pytest.raises(TypeError, match="optimizers"):
        og.Combined(opt)


X = np.full(2, 9.0)


@pytest.mark.parametrize(
    ("params", "options", "message"),
    [
        ([], {}, "at least one array"),
        ([X, X[:1]], {}, "overlaps"),
        ([X, np.zeros(2, "float16")], {}, "parameter 1: expected 32 or 64 bits"),
        ([X, np.zeros(2, int)], {}, "parameter 1"),
        ([X, np.zeros(2, complex)], {}, "only for real parameters, but 1 is complex"),
        (X, {"history_size": 0}, "history_size"),
        (X, {"history_size": 101}, "history_size"),
        (X, {"tol": -1}, "tol"),
        (X, {"histroy_size": 3}, "did you mean 'history_size'"),
        (X, {"backend": "cuda"}, "backend"),
        (X, {"grads": np.zeros(3)}, "expected shape"),
        (X, {"bounds": 3}, "bounds"),
        (X, {"bounds": (1, 0)}, "low <= high"),
        (X, {"bounds": (np.array([0, np.nan]), 1)}, "low <= high"),
        (X, {"bounds": ({"y": 0}, 1)}, "expected a parameter"),
        (np.ones(1, "float32"), {"bounds": (np.array([0.1]),) * 2}, "a float32 between them"),
    ],
)
def test_a_refused_constructor_writes_nothing(params, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        og.LBFGS(params, **{"bounds": (0, 1), **options})
    assert X.tolist() == [9, 9]


def test_a_refused_step_writes_nothing(xp, backend):
    x, y, one = xp.zeros(2), xp.zeros(2), xp.ones(2)
    opt = og.LBFGS({"x": x, "y": y}, backend=backend)
    for grads, loss, message in [
        (None, 1, "none were bound"),
        ({"x": one}, 1, "gradient of parameter 'y': expected an array"),
        ([one, xp.ones(3)], 1, "expected shape"),
        ([one, xp.zeros(2, complex)], 1, "expected a real dtype"),
        ([one, x], 1, "overlaps"),
        ([one, og.Masked(one, one)], 1, "Masked"),
        ([one, one], None, "loss"),
        ([one, one], 1j, "loss"),
        ([one, one], one, "loss: expected an array of one element"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            opt.step(grads, loss=loss)
    assert x.tolist() == y.tolist() == [0, 0]
    assert opt.state["x"]["step"] == 0


def test_weights_that_were_reshaped_in_place_are_refused():
    opt = og.LBFGS(x := np.zeros(4))
    x.resize((2, 2), refcheck=False)
    with pytest.raises(ValueError, match="parameter 0: expected shape"):
        opt.step(np.ones(4), loss=1)


def test_without_a_compiler_it_warns_and_uses_numpy(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.warns(RuntimeWarning, match="Steps run on NumPy"):
        assert og.LBFGS(np.zeros(2)).backend == "numpy"
    with pytest.raises(og.BuildError):
        og.LBFGS(np.zeros(2), backend="native")


@pytest.mark.parametrize("way", ["state_dict", "file", "pickle", "deepcopy"])
def test_a_checkpoint_resumes_to_the_bit_after_any_step(xp, backend, way, tmp_path):
    def made(x):
        return og.LBFGS({"x": x}, history_size=3, bounds=(-2, 1.05), backend=backend)

    start = np.array([-1.2, 1, -0.5])
    unbroken = points(xp, made(x := xp.array(start)), x, rosenbrock, 24)
    opt, rejections = made(x := xp.array(start)), 0
    for expected in unbroken:
        if way == "state_dict":
            saved = opt.state_dict()
            (opt := made(x := x.copy())).load_state_dict(saved)
        elif way == "file":
            pytest.importorskip("safetensors")
            opt.save(tmp_path / "file")
            (opt := made(x := x.copy())).load(tmp_path / "file")
        else:
            opt, x = copy.deepcopy((opt, x)) if way == "deepcopy" else pickle.loads(pickle.dumps((opt, x)))
        loss = rosenbrock(host(x))[0]
        assert np.array_equal(points(xp, opt, x, rosenbrock, 1)[0], expected)
        rejections += float(opt.loss) != loss
    assert rejections


def test_a_checkpoint_moves_between_backends(xp, backend):
    x, function = np.zeros(40), chain(40)
    points(np, source := og.LBFGS(x, bounds=(-0.5, 0.5), backend="numpy"), x, function, 5)
    opt = og.LBFGS(y := xp.array(x), bounds=(-0.5, 0.5), backend=backend)
    opt.load_state_dict(source.state_dict())
    assert points(xp, opt, y, function, 5) == pytest.approx(points(np, source, x, function, 5), abs=1e-12)


def test_a_converged_run_goes_on_under_a_smaller_tol(xp, backend):
    def solved(x, tol, saved=None):
        opt = og.LBFGS(x, tol=tol, backend=backend)
        if saved:
            opt.load_state_dict(saved, options=False)
        while not opt.done:
            points(xp, opt, x, chain(9), 1)
        assert opt.converged
        return opt.state_dict()

    x, unbroken = xp.zeros(9), xp.zeros(9)
    saved = solved(x, 0.3)
    assert solved(x, 0.5, saved)["search"] == saved["search"]
    solved(x, 1e-3, saved), solved(unbroken, 1e-3)
    assert host(x) == pytest.approx(host(unbroken), abs=1e-12)


def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path):
    def made(size=2, **options):
        return og.LBFGS(np.zeros(size), backend="numpy", **options)

    opt = made()
    opt.step(np.ones(2), loss=1)
    before, fresh = pickle.dumps(opt.state_dict()), made().state_dict()
    for saved, message in [
        (og.SGD(np.zeros(2)).state_dict(), "checkpoint of LBFGS"),
        (made(3).state_dict(), "params"),
        (made(history_size=2).state_dict(), "history_size"),
        (made(tol=0).state_dict(), "tol"),
        (made(bounds=(0, 1)).state_dict(), "bounds"),
        (fresh | {"search": [1e9] * len(fresh["search"])}, "search"),
        (fresh | {"state": {0: {"vectors": np.zeros(3)}}}, "vectors"),
    ]:
        with pytest.raises(ValueError, match=message):
            opt.load_state_dict(saved)
    with pytest.raises(ValueError, match="bounds"):
        opt.load_state_dict(made(bounds=(0, 1)).state_dict(), options=False)
    with pytest.raises(ValueError, match="strict"):
        opt.load_state_dict(fresh, strict=False)
    pytest.importorskip("safetensors")
    made().save(path := tmp_path / "file")
    path.write_bytes(path.read_bytes()[:-1] + b"\1")
    with pytest.raises(ValueError, match="checksum"):
        opt.load(path)
    assert pickle.dumps(opt.state_dict()) == before
    opt.load_state_dict(made(tol=0).state_dict(), options=False)
    assert (opt.state[0]["step"], opt.tol) == (0, 1e-6)


def test_minimize_takes_fista_and_ends_at_its_solution(xp):
    target, x = xp.array([4, -0.5]), xp.ones(2)
    result = og.minimize(lambda x: (((x - target) ** 2).sum() / 2, x - target), x, og.FISTA, lr=0.5, l1=1)
    assert x.tolist() == [pytest.approx(3, abs=1e-4), 0]
    assert (result.converged, result.loss) == (True, pytest.approx(0.625, abs=1e-4))


@pytest.mark.parametrize("loss", [0.5, np.nan, np.inf])
def test_minimize_with_fista_converges_only_at_a_finite_loss_and_takes_it_as_an_array(xp, loss):
    result = og.minimize(lambda x: (xp.array([loss]), x - 3), xp.ones(2), og.FISTA, lr=0.5)
    assert (result.loss, result.converged) == (pytest.approx(loss, nan_ok=True), loss == 0.5)


def test_minimize_refuses_an_ordinary_rule_before_it_steps():
    with pytest.raises(TypeError, match=r"solver: expected .* found Adam"):
        og.minimize(lambda x: (0, x - 3), start := np.zeros(2), og.Adam)
    assert not start.any()


def test_minimize_refuses_a_penalty_that_changes():
    with pytest.raises(TypeError, match="l1: expected no schedule"):
        og.minimize(lambda x: (0, x - 3), np.zeros(2), og.FISTA, lr=0.5, l1=og.schedules.linear(9, 1, 20))
