"""What NAdam and LAMB ask of the engine: a number for each array, and each array's norms."""

import numpy as np
import pytest

import optim_gpu as og

from ..model import Model
from ..support import assert_close, assert_follows, host, normal, ones
from ..table import CASES


def test_the_product_stays_on_a_skipped_step_and_without_a_gradient(xp):
    opt = og.NAdam([ones(xp), ones(xp, 0)], skip_nonfinite=True, momentum_decay=0)
    for grads in ([ones(xp) * np.inf, ones(xp, 0)], [ones(xp), None], [ones(xp), ones(xp, 0)]):
        opt.step(grads)
    opt.zero_grad([ones(xp), ones(xp, 0)])
    assert [float(opt.state[key]["mu_product"]) for key in (0, 1)] == pytest.approx([0.45**2, 0.45], rel=1e-15)


@pytest.mark.parametrize(("shape", "dtype"), [((), "float32"), ((1, 1), "float64")])
def test_a_function_takes_the_product_in_either_precision(xp, shape, dtype):
    state, product = xp.zeros((2, 3), "complex64"), ones(xp, shape, dtype)
    update = ones(xp, 3, "complex64")
    og.nadam_step(None, update, *state, product, step=1, lr=1, momentum_decay=0, update_out=update)
    assert product.item() == pytest.approx(0.45)
    assert host(update) == pytest.approx(1 + 0.045 / (1 - 0.45**2))


def test_a_bad_product_is_refused(xp):
    p, g, m, v = (ones(xp) for _ in range(4))
    for product, message in [(ones(xp), "one element"), (ones(xp, 1, "complex64"), "float32 or"), (v[:1], "overlaps")]:
        with pytest.raises((TypeError, ValueError), match=message):
            og.nadam_step(p, g, m, v, product, step=1)
    with pytest.raises(ValueError, match="overlaps"):
        og.nadam_step([p[:1], p[1:]], [g[:1], g[1:]], [m[:1], m[1:]], [v[:1], v[1:]], [ones(xp, 1)] * 2, step=1)
    assert (host(p) == 1).all()


def test_lambs_known_value(xp):
    og.LAMB(param := xp.array([3.0, 4.0]), lr=0.1, weight_decay=0.1).step(xp.array([1.0, -1.0]))
    assert host(param) == pytest.approx([2.546020, 4.209529], abs=1e-6)


def test_the_ratio_is_one_for_zero_weights(xp):
    og.LAMB(param := xp.zeros(3, "float32"), lr=0.1).step(ones(xp))
    assert host(param) == pytest.approx(-0.1, rel=1e-5)


@pytest.mark.kernel_family
def test_each_array_has_its_own_norms_over_many_parts(xp):
    case, rng = CASES["lamb-all"].but(clip_norm=50), np.random.default_rng(0)
    starts = [normal(rng, size) * scale for size, scale in [(70_001, 1), (0, 1), (5, 100), (40_000, 0.01), (16_385, 1)]]
    params, models = [xp.array(start) for start in starts], [Model(case, start) for start in starts]
    opt = case.optimizer(params)
    for step in range(3):
        grads = [None if at == step else normal(rng, len(start)) for at, start in enumerate(starts)]
        given = [grad if grad is None else xp.array(grad) for grad in grads]
        given[3] = xp.array(grads[3][::-1])[::-1]
        opt.step(given)
        norm = np.linalg.norm(np.concatenate([grad for grad in grads if grad is not None]).astype(float))
        for model, grad in zip(models, grads, strict=True):
            if grad is not None:
                model.step(grad, norm)
    for key in (0, 2, 3, 4):
        assert_follows(models[key], params[key], opt.state[key])


@pytest.mark.parametrize(
    ("weight", "grad", "dtype"), [(1e25, 1, "f"), (1e-25, 1, "f"), (1e9, 1e-36, "f"), (1e200, 1, "d")]
)
def test_norms_whose_squares_or_ratio_are_out_of_range(xp, weight, grad, dtype):
    og.LAMB(param := xp.full(3, weight, dtype), lr=0.5).step(xp.full(3, grad, dtype))
    assert_close(param, np.full(3, weight / 2))


def test_the_trial_writes_nothing_so_the_step_may_replace_the_gradient(xp):
    param, grad = 2 * ones(xp), ones(xp, 6, "float64")[::2]
    og.lamb_step(param, grad, *xp.zeros((2, 3), "float32"), step=1, lr=0.25, update_out=grad)
    assert (host(param), host(grad)) == (pytest.approx(1.5), pytest.approx(0.5))


def test_what_lamb_refuses(xp):
    p, g, m, v = (ones(xp, (3, 2)) for _ in range(4))
    rows = og.Rows(xp.arange(3), g)
    for message, call in [
        ("decoupled_weight_decay: .*its own", lambda: og.LAMB(p, decoupled_weight_decay=True)),
        ("param: expected the weights", lambda: og.lamb_step(None, g, m, v, step=1, update_out=g)),
        ("dense gradient, since LAMB", lambda: og.lamb_step(p, rows, m, v, step=1)),
        ("dense gradient, since LAMB", lambda: og.LAMB(p).step(rows)),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert (host(p) == 1).all()
