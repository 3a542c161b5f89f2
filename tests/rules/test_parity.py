"""Every rule and option set against the float64 model, and the backends against each other."""

import numpy as np
import pytest

from ..model import Model
from ..support import DTYPES, LAYOUTS, Placed, assert_close, assert_follows, budget, host, normal, ulps
from ..table import CASES, every_case, every_rule, halves

STEPS = 30


def rate(case, step):
    """A changing rate tells `lr_in_momentum` from its absence."""
    return {"lr": case.options["lr"] / (1 + step % 3)} if "lr" in case.options else {}


def train(xp, case, dtype, layouts):
    """Step one array for each pair of layouts. Return each one's model, weights and state."""
    rng = np.random.default_rng(0)
    starts = [normal(rng, (3, 5, 7), dtype) for _ in layouts]
    placed = [Placed(xp, start, **LAYOUTS[name]) for start, (name, _) in zip(starts, layouts, strict=True)]
    opt, models = case.optimizer([each.array for each in placed]), [Model(case, start) for start in starts]
    for step in range(STEPS):
        values = [normal(rng, (3, 5, 7), dtype) for _ in layouts]
        grads = [Placed(xp, each, **LAYOUTS[name]) for each, (_, name) in zip(values, layouts, strict=True)]
        opt.param_groups[0].update(rate(case, step))
        opt.step([grad.array for grad in grads])
        for model, grad, given in zip(models, grads, values, strict=True):
            assert (grad.read() == given).all()
            model.step(given, **rate(case, step))
    states = [{name: host(opt.state[key][name]) for name in opt.state[key] if name != "step"} for key in opt.state]
    return list(zip(models, [each.read() for each in placed], states, strict=True))


PAIRS = [(name, name) for name in LAYOUTS] + [("c", "fortran"), ("gaps", "c"), ("fortran", "misaligned")]


@every_case
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.sampled("float32|complex128-.*-all", ci="-all")
def test_a_backend_follows_the_model_and_numpy_in_every_layout(xp, case, dtype):
    runs = zip(train(xp, case, dtype, PAIRS), train(np, case.but(backend="numpy"), dtype, PAIRS), strict=True)
    for (model, param, state), (_, cpu_param, cpu_state) in runs:
        assert_follows(model, param, state)
        assert_close(param, cpu_param, STEPS)
        for name in case.states:
            assert_close(state[name], cpu_state[name], STEPS)


@every_case
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("listed", [False, True], ids=["array", "list"])
@pytest.mark.sampled("float32", ci="-all")
def test_function_follows_the_model(xp, case, dtype, listed):
    rng = np.random.default_rng(1)
    start = normal(rng, 37, dtype)
    param, model = xp.array(start), Model(case, start)
    state = case.new_state(xp, param)
    for step in range(STEPS):
        grad = xp.array(normal(rng, 37, dtype))
        if listed and not case.elementwise:
            case.function([param], [grad], {k: [x] for k, x in state.items()}, step=step + 1, **rate(case, step))
        elif listed:
            case.function(
                [param[:20], param[20:]], [grad[:20], grad[20:]], halves(state), step=step + 1, **rate(case, step)
            )
        else:
            case.function(param, grad, state, step=step + 1, **rate(case, step))
        model.step(grad, **rate(case, step))
    assert_follows(model, param, state)


@every_case
@pytest.mark.sampled("adam-all|lamb-all|sgd-all", ci="-all")
def test_the_bits_do_not_depend_on_the_layout(xp, case):
    results = [train(xp, case, "float32", [(name, name)])[0][1] for name in ("c", "gaps", "misaligned")]
    assert results[0].tobytes() == results[1].tobytes() == results[2].tobytes()


@pytest.mark.parametrize(("name", "option"), [(name, option) for name in CASES for option in CASES[name].options])
def test_each_option_changes_the_result_by_far_more_than_the_tolerance(name, option):
    """Otherwise a backend could ignore it, and pass the tests above."""
    case, rng = CASES[name], np.random.default_rng(2)
    without = case._replace(options={key: value for key, value in case.options.items() if key != option})
    models = Model(case, start := normal(rng, 50)), Model(without, start)
    for step in range(STEPS):
        grad = normal(rng, 50)
        for each, model in zip((case, without), models, strict=True):
            model.step(grad, **rate(each, step))
    assert ulps(models[0].param, models[1].param, "float32") > 100 * budget(STEPS)


@every_rule
def test_inf_and_nan_propagate_and_stay_in_their_element(xp, case):
    param = xp.array([1, 1, 1, 1, 1], "float32")
    case.optimizer(param).step(xp.array([np.nan, 1, np.inf, 1, -np.inf], "float32"))
    # The sign of inf is finite, and a norm carries NaN to its whole array.
    assert np.isfinite(host(param)).tolist() == [False, *[case.elementwise, case.rule == "Lion"] * 2]
    assert np.isnan(host(param)[0])


@every_rule
def test_a_zero_gradient_leaves_the_weights_alone(xp, case):
    start = np.array([1, -3, 0, np.inf], "float32")
    case.optimizer(param := xp.array(start), weight_decay=0).step(xp.zeros(4, "float32"))
    assert (host(param) == start).all()
