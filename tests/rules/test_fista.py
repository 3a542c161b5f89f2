"""FISTA: its iterates, its penalty and bounds, and what it says of its progress."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest

import optim_gpu as og

from ..fixtures.record_sigpy import RUNS, problem
from ..model import Model
from ..support import LAYOUTS, Placed, assert_close, everything, host, normal
from ..table import Case

SIGPY = json.loads((Path(__file__).parents[1] / "fixtures/sigpy.json").read_text())
#: Bounds choose other kernels. Most tests have some, so that they share theirs.
WIDE = {"bounds": (None, np.inf)}
MODULUS = {"complex_mode": "modulus"}


def solve(opt, gradient, most=3000):
    """Step until it is done, and return the number of steps."""
    for steps in range(1, most + 1):
        opt.step(gradient())
        if opt.done:
            opt.finish()
            return steps
    raise AssertionError("it never ends")


def test_three_steps_by_hand(xp):
    opt = og.FISTA(z := xp.array([1.0, -2.0]), 0.5, l1=1, restart=False, **WIDE)
    for _ in range(3):
        opt.step((z - xp.array([4, -0.5])) / 2)
    assert host(z) == pytest.approx([1.695981, 0.203458], abs=1e-6)
    opt.finish()
    assert host(z).tolist() == [pytest.approx(1.617747, abs=1e-6), 0]


@pytest.mark.parametrize("name", RUNS)
def test_without_restart_it_has_sigpys_iterates_and_zeros(xp, name):
    (dtype, options), recorded = RUNS[name], {each["step"]: each for each in SIGPY[name]}
    start, gradient, lr = problem(dtype)
    opt = og.FISTA(z := xp.array(start), lr, restart=False, **WIDE | options)
    for step in range(1, max(recorded) + 1):
        opt.step(xp.array(gradient(host(z))))
        if step in recorded:
            x, expected = host(opt.state[0]["x"]).view(float), np.array(recorded[step]["x"])
            assert_close(host(z).view(float), np.array(recorded[step]["z"]), step)
            assert_close(x, expected, step)
            assert ((x == 0) == (expected == 0)).all()
    assert (x == 0).any() or name == "box"


def test_the_restart_is_one_decision_for_all_arrays_and_acts_a_step_late(xp):
    curvature, ts = np.geomspace(0.1, 1, 5000), []
    model = Model(Case("FISTA", {"lr": 1, "l1": 1e-3}, ()), np.ones(5000))
    parts = [xp.ones(4400), xp.ones(0), xp.ones(1200)[::2]]
    opt = og.FISTA([{"params": parts[:1]}, {"params": parts[1:]}], 1, l1=1e-3, **WIDE)
    for _ in range(20):
        grad = curvature * (model.param - 2)
        before = model.param
        model.step(grad)
        opt.step([xp.array(each) for each in np.split(grad, [4400, 4400])])
        ts.append(float(opt.state[2]["t"]))
        assert ts[-1] == pytest.approx(model.state["t"])
        assert float(opt.residual) == pytest.approx(abs(before - model.state["x"]).max())
    assert 1 in ts
    assert_close(np.concatenate([host(each) for each in parts]), model.param, 20)


def test_the_restart_saves_steps():
    def steps(restart):
        opt = og.FISTA(x := np.ones(20), 1, restart=restart, tol=1e-8, backend="numpy")
        return solve(opt, lambda: np.geomspace(0.01, 1, 20) * x)

    assert steps(restart=True) < steps(restart=False) / 2


@pytest.mark.parametrize("layout", ["c", "offset", "misaligned", "transposed"])
def test_the_residual_sees_every_element(xp, layout):
    how = {"order": (1, 0)} if layout == "transposed" else LAYOUTS[layout]
    opt = og.FISTA(xp.zeros((131, 259)), 0.5, **WIDE)
    for size, place in enumerate([(0, 0), (130, 258), (64, 1), (63, 258), (130, 0)], 2):
        (values := np.ones((131, 259)))[place] = -size
        opt.step(Placed(xp, values, **how).array)
        assert float(opt.residual) == size


def test_l1_and_bounds_go_by_key_and_by_element(xp):
    params = {name: xp.zeros(3) for name in "abcd"}
    l1, low = {"a": 1, "b": xp.array([0.0, 2, 9]), "d": 0.5}, {"d": -1}
    opt, target = og.FISTA(params, 0.5, l1=l1, bounds=(low, 3.5), tol=1e-12), xp.array([4.0, -3, 0.25])

    def solution():
        solve(opt, lambda: {name: x - target for name, x in params.items()})
        assert opt.converged
        return np.array([host(x) for x in params.values()])

    expected = np.array([[3, -2, 0], [3.5, -1, 0], [3.5, -3, 0.25], [3.5, -1, 0]])
    assert (found := solution()) == pytest.approx(expected)
    assert ((found == 0) == (expected == 0)).all()
    opt.param_groups[0]["l1"]["a"] = 3
    opt.reset()
    assert solution()[0] == pytest.approx([1, 0, 0])


def test_the_bounds_hold_for_the_solution_and_not_between_steps(xp):
    opt, seen = og.FISTA(x := xp.zeros(1), 0.1, bounds=(None, 1)), []
    while not opt.done:
        opt.step(x - 2)
        seen.append(float(x[0]))
        assert opt.state[0]["x"] <= 1
        with opt.averaged():
            assert x == opt.state[0]["x"]
    opt.finish()
    assert (max(seen) > 1, float(x[0]), bool(opt.converged)) == (True, 1, True)


def test_by_modulus_it_shrinks_and_bounds_along_the_phase(xp):
    target = xp.array([3 + 4j, 0.3j, -2, 0])
    opt = og.FISTA([x := xp.zeros(4, complex), real := xp.zeros(1)], 0.5, l1=1, bounds=(None, 3), tol=1e-12, **MODULUS)
    solve(opt, lambda: [x - target, real + 9])
    assert host(x).tolist() == [pytest.approx(1.8 + 2.4j), 0, pytest.approx(-1), 0]
    assert (float(real[0]), bool(opt.converged)) == (pytest.approx(-8), True)
    opt.bounds = (2, 3)
    opt.reset()
    solve(opt, lambda: [x - target, real + 9])
    assert host(x)[[0, 2]] == pytest.approx([1.8 + 2.4j, -2])
    assert abs(host(x)[[1, 3]]) == pytest.approx([2, 2])


def test_in_pairs_it_shrinks_each_part():
    opt = og.FISTA(x := np.zeros(2, complex), 1, l1=np.array([1.0, 2.0]), backend="numpy")
    solve(opt, lambda: x - [3 + 0.5j, 1 - 4j])
    assert x.tolist() == [2, -2j]


@pytest.mark.parametrize("unit", [2.0**-300, 2.0**300])
def test_the_losss_unit_changes_nothing(xp, unit):
    def run(unit):
        start, gradient, lr = problem("float64")
        opt = og.FISTA(x := xp.array(start), lr / unit, l1=0.75 * unit, **WIDE)
        return solve(opt, lambda: xp.array(gradient(host(x)) * unit)), host(x).tolist(), float(opt.residual) / unit

    assert run(unit) == run(1)


@pytest.mark.parametrize(
    ("lr", "gradient"),
    [
        pytest.param(0.5, lambda x: x * np.array([1, np.nan]), id="NaN"),
        pytest.param(0.5, lambda x: x * np.array([1, np.inf]), id="inf"),
        pytest.param(0.5, lambda x: 0 * x, id="flat"),
        pytest.param(1e-30, lambda x: x, id="too short to move"),
        pytest.param(1e30, lambda x: x, id="diverging"),
        pytest.param(0.5, lambda x: -x, id="wrong sign"),
        pytest.param(0.5, np.ones_like, id="unbounded"),
    ],
)
def test_a_run_that_cannot_converge_ends_with_finite_weights(xp, lr, gradient):
    opt = og.FISTA(x := xp.ones(2), lr, **WIDE)
    solve(opt, lambda: xp.array(gradient(host(x))))
    assert not opt.converged
    assert np.isfinite(host(x)).all()


def test_a_start_at_the_solution_has_converged(xp):
    opt = og.FISTA(xp.zeros(2), 0.5, l1=1, **WIDE)
    assert (np.isnan(float(opt.residual)), bool(opt.done), bool(opt.converged)) == (True, False, False)
    opt.step(xp.array([0.5, -1]))
    assert (float(opt.residual), bool(opt.done), bool(opt.converged)) == (0, True, True)
    assert all(isinstance(each, xp.ndarray) and each.ndim == 0 for each in (opt.done, opt.converged, opt.residual))
    opt.reset()
    assert (np.isnan(float(opt.residual)), bool(opt.done)) == (True, False)


def test_a_jump_onto_the_bounds_is_not_the_first_residual(xp):
    opt = og.FISTA(x := xp.full(1, -1e9), 0.5, bounds=(0, None))
    solve(opt, lambda: xp.tanh(x - 3))
    assert float(x[0]) == pytest.approx(3, abs=1e-5)


def test_a_frozen_array_stays_and_has_no_say(xp):
    params = [xp.ones(1), xp.ones(1)]
    opt = og.FISTA(params, 0.5, lr_mult={1: 0}, l1=0.5, **WIDE)
    solve(opt, lambda: [params[0] - 3, xp.full(1, 1e9)])
    assert ([float(x[0]) for x in params], bool(opt.converged)) == ([pytest.approx(2.5), 1], True)


def test_a_step_that_is_skipped_or_has_no_rate_leaves_the_progress(xp):
    opt = og.FISTA(xp.ones(2), 0.5, skip_nonfinite=True)
    opt.step(xp.ones(2))
    before = opt.state_dict()["global_state"]
    opt.step(xp.array([9, np.inf]))
    opt.lr = 0.0
    opt.step(xp.zeros(2))
    assert opt.state_dict()["global_state"] == before


def test_finish_keeps_weights_that_no_step_has_moved_and_drops_a_remainder():
    opt = og.FISTA(x := np.ones(2, "float16"), 0.0, l1=3, backend="numpy")
    opt.finish()
    opt.step(np.ones_like(x))
    x[...] = 0.7
    opt.finish()
    assert (x == np.float16(0.7)).all()
    opt.lr = 0.1
    for _ in range(2):
        opt.step(np.array([1, -9], "float16"))
    assert opt.state[0]["remainder"].any()
    opt.finish()
    assert opt.full_precision(0).tolist() == x.tolist() == opt.state[0]["x"].astype("float16").tolist()
    assert x[0] == 0


def test_a_checkpoint_keeps_l1_by_key_and_the_progress(tmp_path):
    pytest.importorskip("safetensors")
    opt = og.FISTA(params := [np.ones(2), np.ones(2)], 0.5, l1={1: 0.25}, tol=0.5, backend="numpy")
    opt.save(tmp_path / "before any step")
    opt.step([np.ones(2)] * 2)
    opt.save(path := tmp_path / "saved")
    (resumed := og.FISTA(copy.deepcopy(params), backend="numpy")).load(path)
    assert og.from_config(opt.config(), params).l1 == resumed.l1 == {1: 0.25}
    assert float(resumed.residual) == float(opt.residual) == 1.25
    for each in (opt, resumed, copied := copy.deepcopy(opt)):
        each.step([np.full(2, 0.25)] * 2)
    assert everything(opt) == everything(resumed) == everything(copied)
    assert resumed.converged
    resumed.load(tmp_path / "before any step")
    assert not resumed.done


def test_it_steps_in_a_combined():
    x, y = np.zeros(1), np.zeros(1)
    both = og.Combined(fista := og.FISTA({"x": x}, 1, l1=1), og.SGD({"y": y}, 1), clip_norm=5)
    both.step({"x": np.array([-6.0]), "y": np.array([8.0])})
    assert [x[0], y[0], float(fista.residual)] == pytest.approx([2, -4, 2])


@pytest.mark.parametrize(
    "options",
    [
        {"l1": -1},
        {"l1": {0: -1}},
        {"l1": {"other": 1}},
        {"l1": -np.ones(2)},
        {"l1": np.ones(3)},
        {"tol": 1},
        {"decoupled_weight_decay": True},
        {"cautious_weight_decay": True},
    ],
)
def test_bad_options_are_refused_by_name(options):
    with pytest.raises(ValueError, match=f"^(.*: )?{next(iter(options))}"):
        og.FISTA(np.ones(2), **options)


def test_another_rules_l1_stays_its_own():
    for l1 in ({0: 1.0}, np.ones(2)):
        with pytest.raises(TypeError, match="l1: expected a finite number"):
            og.FTRL(np.ones(2), l1=l1)
    with pytest.raises(TypeError, match="l1: expected a finite number"):
        og.ftrl_step(*np.ones((4, 2)), l1=np.ones(2))
    options = {"l1": (0.0, 0.0), "tol": 5.0}
    rule = og.Rule("Own", lr=1, cuda=None, options=options, formula=lambda o, _: lambda g: g * o.l1[1] * o.tol)
    type("Own", (og.Optimizer,), {}, rule=rule)(x := np.zeros(2), l1=np.array([1.0, 2.0])).step(np.ones(2))
    assert x.tolist() == [-10, -10]


def test_replays_of_a_graph_restart_and_converge(cupy, capture):
    def run(replayed):
        x, grad, curvature = cupy.ones(40), cupy.zeros(40), cupy.linspace(0.1, 1, 40)
        opt = og.FISTA(x, 1, grads=grad, l1=0.01, **WIDE)

        def iterate():
            cupy.multiply(cupy.subtract(x, 0.1, out=grad), curvature, out=grad)
            opt.step()

        iterate()
        step = capture(iterate).launch if replayed else iterate
        for _ in range(90):
            step()
        opt.finish()
        assert opt.converged
        return host(x).tolist(), opt.state_dict()["global_state"]

    assert run(replayed=True) == run(replayed=False)


def test_a_step_is_one_pass_without_a_wait(cupy, trace):
    size = 2**21 + 2**12  # The tallies of so many blocks are joined by two.
    grad = cupy.array(normal(np.random.default_rng(0), size))
    grad[-1] = 9
    (opt := og.FISTA(cupy.zeros(size, "float32"), 0.5, grads=grad, l1=0.5)).step()
    with trace() as counts:
        opt.step()
    assert (len(counts.launches), counts.syncs, counts.uploads, counts.allocated_bytes) == (3, 0, 0, 0)
    assert counts.bytes_moved < 1.02 * 20 * size
    assert not any(each.spilled_bytes or each.local_accesses for each in counts.launches)
    with trace() as counts:
        reports = opt.done, opt.converged, opt.residual
    assert (counts.syncs, [float(each) for each in reports]) == (0, [0, 0, 8.5])


def test_arrays_without_elements_take_a_step(xp):
    (opt := og.FISTA(xp.ones(0), **WIDE)).step(xp.ones(0))
    opt.finish()
    assert (opt.state[0]["step"], bool(opt.converged)) == (1, False)
