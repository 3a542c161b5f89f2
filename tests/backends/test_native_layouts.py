"""The edges of the native backend's tiles, and of its ways through sparse rows."""

import numpy as np
import pytest

import optim_gpu as og

from ..support import Placed, everything, normal

pytestmark = pytest.mark.usefixtures("native")

#: The weights' dtype and the gradient's, with each size of element, and with noise.
FORMATS = [("float32", "float32", {}), ("float32", "float64", {}), ("float16", "float16", {"rounding": "stochastic"})]
every_format = pytest.mark.parametrize(("dtype", "grad_dtype", "options"), FORMATS)
#: Rows that are gathered, stepped one by one, and cut into runs.
ROW_SHAPES = [(), (1,), (2,), (3,), (15,), (16,), (45,), (256,), (257,), (3, 2)]


def stepped(param, grad, options):
    (opt := og.Adam(param, 0.1, zero_grad=True, backend="native", **options)).step(grad)
    return opt


@every_format
@pytest.mark.parametrize("shape", [(16, 64), (17, 65), (64, 128), (129, 129), (131, 263), (3, 67, 135), (130, 4300)])
def test_whole_and_ragged_tiles_give_the_bits_of_a_plain_gradient(dtype, grad_dtype, options, shape):
    og.set_num_threads(3)
    rng, order = np.random.default_rng(0), [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
    start, values = normal(rng, shape, dtype), normal(rng, shape, grad_dtype)
    param, grad = Placed(np, start), Placed(np, values, order, offset=1)
    assert everything(stepped(param.array, grad.array, options)) == everything(stepped(start, values, options))
    assert (param.read() == start).all()
    assert not grad.read().any()


@every_format
@pytest.mark.parametrize("row_shape", ROW_SHAPES)
@pytest.mark.parametrize("gapped", [False, True])
def test_rows_give_the_bits_of_a_dense_step_and_invalid_ones_are_passed_over(
    dtype, grad_dtype, options, row_shape, gapped
):
    """There are rows for several parts and threads."""
    og.set_num_threads(3)
    rng, height = np.random.default_rng(0), 900_000 // (16 + int(np.prod(row_shape)))
    start, dense = normal(rng, (height, *row_shape), dtype), normal(rng, (height, *row_shape), grad_dtype)
    indices = rng.permutation(height)[: height * 3 // 4]
    values, steps = dense[indices], [-2 if gapped else 1] * start.ndim
    indices[::7], indices[-200:] = -1, height
    valid = (indices >= 0) & (indices < height)
    table, grad = Placed(np, start, steps=steps), Placed(np, values, steps=steps)
    sparse = stepped(table.array, og.Rows(indices, grad.array, unique=True), options)
    whole, reached = stepped(moved := start.copy(), dense, options), indices[valid]
    start[reached] = moved[reached]
    assert table.read().tobytes() == start.tobytes()
    for name in ("exp_avg", "exp_avg_sq"):
        expected = np.zeros_like(whole.state[0][name])
        expected[reached] = whole.state[0][name][reached]
        assert sparse.state[0][name].tobytes() == expected.tobytes()
    values[valid] = 0
    assert (grad.read() == values).all()


@pytest.mark.parametrize("width", [1, 3, 45])
def test_a_skipped_step_only_zeroes_the_rows_gradient(width):
    table, values = np.ones((500, width), "float32"), np.full((300, width), np.inf, "float32")
    assert stepped(table, og.Rows(np.arange(300), values, unique=True), {"skip_nonfinite": True}).skipped
    assert (table == 1).all()
    assert not values.any()
