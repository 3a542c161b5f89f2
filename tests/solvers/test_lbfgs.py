"""What L-BFGS computes, and how it ends."""

import numpy as np
import pytest

import optim_gpu as og

from .support import chain, host, on_host, points, rosenbrock, solved

START = [-1.2, 1.0]


def test_it_finds_rosenbrocks_minimum_with_and_without_a_bound(xp, backend):
    result, x = solved(xp, backend, rosenbrock, START)
    assert result.converged
    assert result.evaluations <= 50
    assert x == pytest.approx([1, 1], abs=1e-4)
    assert (result.loss, result.residual) == (rosenbrock(x)[0], abs(rosenbrock(x)[1]).max())
    result, x = solved(xp, backend, rosenbrock, START, bounds=(None, xp.array([0.5, np.inf])))
    assert result.converged
    assert x[0] == 0.5
    assert x[1] == pytest.approx(0.25, abs=1e-5)


@pytest.mark.parametrize(("history", "limit"), [(1, np.inf), (3, np.inf), (4, 0.5), (40, 0.5)])
def test_each_direction_minimizes_the_bfgs_model_over_the_free_elements(xp, backend, history, limit):
    """The model is built here as a dense matrix, by the textbook's update."""
    function, x, accepted, checked, held_sets = chain(60), xp.asarray(np.linspace(-1, 1, 60)), [], 0, set()
    opt = og.LBFGS(x, history_size=history, bounds=(-limit, limit), backend=backend)
    for _ in range(14):
        here = host(x)
        (loss, grad), (after,) = function(here), points(xp, opt, x, function, 1)
        if float(opt.loss) != loss:
            continue
        accepted.append((here, grad))
        if len(accepted) == 1:
            gamma = 1 / np.linalg.norm(grad[(abs(here) < limit) | (here * grad > 0)])
            assert after == pytest.approx((here - gamma * grad).clip(-limit, limit))
            continue
        steps, changes = np.diff(accepted, axis=0).transpose(1, 0, 2)
        changes[(steps == 0) & (abs(np.array(accepted)[1:, 0]) == limit)] = 0
        reach, gamma = gamma / 16, steps[-1] @ changes[-1] / (changes[-1] @ changes[-1])
        model = np.eye(60) / gamma
        for s, y in zip(steps[-history:], changes[-history:], strict=True):
            model += np.outer(y, y) / (s @ y) - np.outer(model @ s, model @ s) / (s @ model @ s)
        free, expected = abs(here - reach * grad) < limit, here - 2 * reach * grad
        expected[free] = here[free] - np.linalg.solve(model[np.ix_(free, free)], grad[free])
        assert after == pytest.approx(expected.clip(-limit, limit), abs=1e-11)
        checked += 1
        held_sets.add(free.tobytes())
    assert checked >= 10
    assert limit == np.inf or len(held_sets) >= 4


@pytest.mark.parametrize("backend", ["native", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize(
    ("dtype", "error"), [pytest.param("float32", 1e-4, marks=pytest.mark.kernel_family), ("float64", 1e-12)]
)
def test_the_compiled_backends_follow_numpy(xp, backend, dtype, error):
    for size in (3, 17, 2048, 4099):
        runs = []
        for module, name in ((xp, backend), (np, "numpy")):
            x, high = module.zeros(size, dtype), module.asarray(np.linspace(0.1, 0.9, size))
            opt = og.LBFGS(x, history_size=3, bounds=(-0.5, high), backend=name)
            runs.append(points(module, opt, x, chain(size, dtype), 8))
        assert abs(runs[0] - runs[1]).max() < error


def test_a_row_of_sums_may_have_several_tiles(xp, backend, monkeypatch):
    monkeypatch.setattr("optim_gpu.solvers.compiled._MOST_ROWS", 2)
    runs = []
    for module, name in ((xp, backend), (np, "numpy")):
        x = module.zeros(17000 if backend == "numpy" else 5000)
        runs.append(points(module, og.LBFGS(x, bounds=(-0.5, 0.5), backend=name), x, chain(x.size), 8))
    assert abs(runs[0] - runs[1]).max() < 1e-12
    assert chain(x.size)(runs[0][-1])[0] < chain(x.size)(runs[0][2])[0]


def test_threads_do_not_change_a_bit(native):
    runs = []
    for threads in (1, 3):
        og.set_num_threads(threads)
        x = np.zeros(100_000, "float32")
        runs.append(points(np, og.LBFGS(x, bounds=(-0.5, 0.5)), x, chain(x.size, "float32"), 8))
    assert np.array_equal(*runs)


@pytest.mark.parametrize(("dtype", "exponent"), [("float32", 90), ("float64", 900)])
def test_the_losss_units_change_no_bit(xp, backend, dtype, exponent):
    def run(unit):
        x = xp.array([-1.2, 1, 0.3], dtype)
        opt = og.LBFGS(x, bounds=(-2, 1.1), backend=backend)
        return points(xp, opt, x, lambda x: [unit * each for each in rosenbrock(x)], 25)

    usual = run(1.0)
    assert np.array_equal(run(2.0**exponent), usual)
    assert np.array_equal(run(2.0**-exponent), usual)


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_weights_may_be_far_smaller_or_larger_than_the_first_trial(xp, backend, scale):
    def function(x):
        loss, grad = rosenbrock(x.astype(float) / scale)
        return loss, (grad / scale).astype("float32")

    result, x = solved(xp, backend, function, np.float32(START) * np.float32(scale))
    assert result.evaluations <= 100
    assert x / scale == pytest.approx([1, 1], abs=1e-3)


def test_float32_converges_after_its_loss_has_stopped_changing(xp, backend):
    def function(x):
        loss, grad = chain(50, "float32")(x)
        return loss + np.float32(1000), grad

    assert solved(xp, backend, function, np.zeros(50, "float32"), tol=1e-4)[0].converged


@pytest.mark.parametrize("bad", [(np.nan, 1), (np.inf, 1), (-np.inf, 1), (-1e9, np.nan), (-1e9, np.inf)], ids=str)
def test_a_loss_or_gradient_that_is_not_finite_shortens_the_step(xp, backend, bad):
    def function(x):
        return ((x - 0.01 * np.log(x)).sum(), 1 - 0.01 / x) if x.min() > 0 else (bad[0], np.full(2, bad[1], float))

    result, x = solved(xp, backend, function, [0.1, 0.3])
    assert result.converged
    assert x == pytest.approx([0.01, 0.01], rel=1e-4)


HOPELESS = {
    "NaN at the start": lambda x: (np.nan, x),
    "an infinite first gradient": lambda x: (1.0, x / 0),
    "NaN after the start": lambda x: (1.0 if (x == 1).all() else np.nan, x),
    "a negated gradient": lambda x: (x @ x, -2 * x),
    "a gradient at right angles": lambda x: (x @ x, x[::-1] * np.array([1, -1], x.dtype)),
    "flat": lambda x: (1.0, 0 * x),
    "flat, with a gradient": lambda x: (1.0, x),
    "zero, with a gradient": lambda x: (0.0, x),
    "a slope": lambda x: (x.sum(), np.ones_like(x)),
    "a dome": lambda x: (-x @ x, -2 * x),
    "a cliff": lambda x: (-np.exp(x).sum(), -np.exp(x)),
    "a gutter": lambda x: (x[0] ** 2 - x[1], np.array([2 * x[0], -1], x.dtype)),
    "a slope into NaN": lambda x: (x.sum() if x.min() > 0 else np.nan, np.ones_like(x)),
}


@pytest.mark.parametrize(
    ("case", "dtype"),
    [*((case, "float32") for case in HOPELESS), *((case, "float64") for case in HOPELESS if case != "a gutter")],
)
def test_a_hopeless_run_ends_unconverged_with_finite_weights(xp, backend, case, dtype):
    result, x = solved(xp, backend, HOPELESS[case], np.ones(2, dtype), history_size=3, max_evaluations=1000)
    assert result.evaluations < 1000
    assert not result.converged
    assert np.isfinite(x).all()
    assert not result.loss > on_host(np, HOPELESS[case])(np.ones(2, dtype))[0]


def test_a_gutter_in_float64_ends_before_it_overflows(native):
    result, x = solved(np, "native", HOPELESS["a gutter"], np.ones(2), max_evaluations=2000)
    assert (result.evaluations < 2000, result.converged) == (True, False)
    assert np.isfinite(x).all()


def test_arrays_without_elements_are_done_at_once(xp, backend):
    opt = og.LBFGS(xp.zeros((0, 2)), backend=backend)
    opt.step(xp.zeros((0, 2)), loss=0)
    assert opt.done


def test_a_slope_ends_at_its_bounds(xp, backend):
    result, x = solved(xp, backend, HOPELESS["a slope"], [1.0, 5e5], bounds=(-3, None))
    assert result.converged
    assert result.evaluations <= 20
    assert x.tolist() == [-3, -3]
    assert solved(xp, backend, HOPELESS["a slope"], x, bounds=(-3, None))[0].converged


def test_a_start_outside_the_bounds_is_projected_also_if_it_is_written_later(xp, backend):
    x = xp.array([5.0, -5.0], "float32")
    opt = og.LBFGS(x, bounds=(xp.array([-0.1, -0.1]), 0.1), backend=backend)
    inner = float(np.nextafter(np.float32(0.1), np.float32(0)))
    assert x.tolist() == [inner, -inner]
    x[...] = xp.array([-5.0, 5.0], "float32")
    assert points(xp, opt, x, rosenbrock, 1).tolist() == [[-inner, inner]]
    assert np.isnan(float(opt.loss))
    assert not opt.done


def test_finish_restores_the_accepted_point_and_the_run_can_go_on(xp, backend):
    x = xp.array(START)
    opt = og.LBFGS(x, backend=backend)
    trial = points(xp, opt, x, rosenbrock, 6)[-1]
    opt.finish()
    assert rosenbrock(host(x))[0] == float(opt.loss) != rosenbrock(trial)[0]
    assert points(xp, opt, x, rosenbrock, 1)[0] == pytest.approx(trial, rel=1e-14)
    solution = points(xp, opt, x, rosenbrock, 50)[-1]
    assert opt.done
    assert opt.converged
    opt.step(xp.ones(2), loss=-1.0), opt.finish()
    assert host(x).tolist() == solution.tolist()
    assert float(opt.loss) == rosenbrock(solution)[0]


def test_reset_starts_a_run_like_a_new_optimizers_and_reads_the_bounds(xp, backend):
    x, high = xp.array(START), xp.array([2.0, 2.0])
    opt = og.LBFGS(x, bounds=(None, high), backend=backend)
    points(xp, opt, x, rosenbrock, 60)
    high[...] = xp.array([0.5, 2.0])
    opt.reset()
    assert not opt.done
    assert float(x[0]) == 0.5
    twin = og.LBFGS(y := x.copy(), bounds=(None, high), backend=backend)
    assert np.array_equal(points(xp, opt, x, rosenbrock, 8), points(xp, twin, y, rosenbrock, 8))


def test_minimize_limits_its_evaluations_calls_back_and_finishes_after_an_error(xp, backend):
    seen = []
    result, x = solved(xp, backend, rosenbrock, START, max_evaluations=7, callback=seen.append)
    assert (result.evaluations, len(seen), result.converged, result.loss) == (7, 7, False, rosenbrock(x)[0])
    assert solved(xp, backend, rosenbrock, START, callback=lambda opt: True)[0].evaluations == 1
    with pytest.raises(ZeroDivisionError):
        og.minimize(on_host(xp, rosenbrock), x := xp.array(START), backend=backend, callback=lambda opt: 1 / 0)
    assert x.tolist() == START


def test_minimize_takes_a_solver_that_needs_no_loss():
    class Descent(og.SGD):
        residual, done, converged = np.inf, False, False

        def step(self, grads):
            super().step(grads)
            self.residual = abs(grads[0]).max()
            self.done = self.converged = self.residual < 1e-3

        def finish(self):
            self.param_groups[0]["params"][0].round(1, out=x)

    for most, expected in ((100, (0, 12, True)), (3, (0.02, 3, False))):
        x = np.ones(1)
        result = og.minimize(lambda p: (p[0] @ p[0] / 2, [p[0] + 0]), iter([x]), Descent, lr=0.5, max_evaluations=most)
        assert (result.loss, result.evaluations, result.converged) == pytest.approx(expected)
