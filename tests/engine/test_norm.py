import math

import numpy as np
import pytest

import optim_gpu as og

from ..support import Placed, assert_close, host, normal


def measured(xp, grads, **options):
    opt = og.SGD(params := [xp.zeros(grad.shape, grad.dtype) for grad in grads], 1, **{"clip_norm": 1} | options)
    opt.step(grads)
    return opt, params


@pytest.mark.parametrize("scope", ["global", "array"])
@pytest.mark.parametrize(
    ("dtype", "size"),
    [("float32", size) for size in (1e-37, 1e-25, 1e25, 8e37)]
    + [("float64", size) for size in (1e-307, 1e-170, 1.1e-121, 7.4e119, 1e170, 3e307)],
)
def test_it_is_right_where_squares_overflow_or_underflow(xp, scope, dtype, size):
    grad = np.array([3 * size, 4 * size], dtype)
    opt, (param,) = measured(xp, [xp.array(grad)], skip_nonfinite=True, clip_scope=scope)
    assert not opt.skipped
    assert_close(opt.grad_norm, math.hypot(*grad.tolist()))
    assert_close(param, [-0.6, -0.8] if size > 1 else -grad)


def test_it_counts_subnormal_gradients(xp):
    opt, _ = measured(xp, [xp.array(np.array([3, 4] * 4, "float32") * np.float32(2.0**-140))])
    assert float(opt.grad_norm) == 10 * 2.0**-140


@pytest.mark.parametrize("order", [1, -1], ids=["rising", "falling"])
@pytest.mark.parametrize(("least", "most"), [(0, 0), (-1, 1), (-44, -36), (-44, 37), (35, 37)])
def test_float32_gradients_of_any_sizes_give_12_digits(xp, least, most, order):
    rng = np.random.default_rng(0)
    for size in (2, 7, 40_000):
        grad = (normal(rng, size) * np.logspace(least, most, size)[::order]).astype("float32")
        opt, _ = measured(xp, [xp.array(grad)])
        assert float(opt.grad_norm) == pytest.approx(math.hypot(*grad.tolist()), rel=1e-12, abs=0)


@pytest.mark.parametrize(("bad", "norm"), [([np.inf], np.inf), ([np.inf, np.nan], np.nan), ([np.nan, -np.inf], np.nan)])
def test_it_is_infinite_or_nan_as_the_gradient_is(xp, bad, norm):
    opt, _ = measured(xp, [xp.array([1, *bad, 3e38, 0, 2], "float32")], skip_nonfinite=True)
    np.testing.assert_equal(float(opt.grad_norm), norm)


def test_a_norm_beyond_float64_still_clips_and_is_not_skipped(xp):
    opt, (param,) = measured(xp, [xp.full(4, 1.5e308)], skip_nonfinite=True)
    assert (bool(opt.skipped), float(opt.grad_norm)) == (False, math.inf)
    assert_close(param, [-0.5] * 4)


SIZES = [1, 0, 3, 511, 513, 16383, 16384, 16385, 70001, *range(4, 300)]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_element_counts_once(xp, dtype):
    """Sums of small integers are exact."""
    values = [np.arange(size, dtype=dtype) % 7 + 1 for size in SIZES]
    opt, _ = measured(xp, [xp.array(each) for each in values])
    assert float(opt.grad_norm) == math.sqrt(sum(float((each**2).sum()) for each in values))
    _, params = measured(xp, [xp.array(each) for each in values], clip_scope="array")
    for param, each in zip(params, values, strict=True):
        assert_close(param, -each / (math.sqrt((each**2).sum()) + 1e-6))


def test_an_array_of_more_parts_than_a_block_has_threads(xp):
    opt, _ = measured(xp, [xp.full(1500**2, 2, "float32")])
    assert float(opt.grad_norm) == 3000


@pytest.mark.parametrize("at", [0, 16383, 16384, 70000])
def test_one_bad_element_anywhere_skips_every_array(xp, at):
    grads = [xp.full(size, 1, dtype) for size, dtype in ((5, "float64"), (70001, "float32"), (5, "float32"))]
    grads[1][at] = np.nan
    opt, params = measured(xp, grads, skip_nonfinite=True)
    assert opt.skipped
    assert not any(host(param).any() for param in params)


def test_it_has_the_same_bits_on_every_run_and_at_any_alignment(xp):
    rng = np.random.default_rng(0)
    values = [normal(rng, size) * 10 ** rng.uniform(-3, 3) for size in SIZES[:40]]
    opt, norms = og.SGD([xp.zeros(each.size, "float32") for each in values], clip_norm=1), set()
    for offset in (0, 0, 0, 4, 8):
        opt.step([Placed(xp, each, offset=offset).array for each in values])
        norms.add(float(opt.grad_norm))
    assert len(norms) == 1


@pytest.mark.card
def test_blocks_that_really_run_at_once_agree_on_it(cupy):
    """The gradients change at each step, so a partial sum that was read too early would show."""
    rng = np.random.default_rng(0)
    grads = [cupy.array(normal(rng, size)) for size in [2**24 + 5, *rng.integers(1, 200_000, 300)]]
    opt, _ = measured(cupy, grads)
    sets, norms = [grads, [2 * grad for grad in grads]], []
    for step in range(2000):
        opt.step(sets[step % 2])
        norms.append(opt.grad_norm / (1 + step % 2))
    (norm,) = set(host(cupy.stack(norms)))
    assert_close(norm, math.sqrt(sum((host(grad).astype("float64") ** 2).sum() for grad in grads)))
