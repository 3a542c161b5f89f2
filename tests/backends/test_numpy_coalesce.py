"""How both CPU backends sum repeated rows: in a table if the indices are small, and else after a sort."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import optim_gpu as og
from bench.harness.measure import peak_bytes
from optim_gpu.arrays.layouts import HOST
from optim_gpu.backends.numpy import NumpyBackend

from ..support import normal

#: Indices that are multiplied by these are summed in a table, and after a sort.
either_way = pytest.mark.parametrize("spread", [1, 10**6])

coalesce = NumpyBackend(HOST).coalesce


@either_way
@pytest.mark.parametrize("row_shape", [(), (0,), (3,), (2, 5)])
@pytest.mark.parametrize(("dtype", "wide"), [("f4", "f8"), (bfloat16, "f8"), ("f8", "f8"), ("c8", "c16")])
def test_rows_are_summed_in_float64_in_the_order_given(spread, row_shape, dtype, wide):
    rng, count = np.random.default_rng(0), 70_001  # more than one chunk
    indices = rng.choice(np.int32([2, 3, 9]), count)[::-1]
    values = (normal(rng, (*row_shape[::-1], count), wide) * 10 ** rng.uniform(-9, 9, count)).astype(dtype).T
    distinct, sums, extremes = coalesce(indices * spread, values, np.dtype(wide))
    assert (distinct.tolist(), distinct.dtype) == ([2 * spread, 3 * spread, 9 * spread], np.int32)
    assert extremes == (2 * spread, 9 * spread)
    assert np.array_equal(sums, [np.cumsum(values[indices == row].astype(wide), 0)[-1] for row in (2, 3, 9)])


@either_way
def test_rows_that_sum_to_zero_stay_and_keep_their_sign(spread):
    distinct, sums, _ = coalesce(np.array([4, 1, 4, 3, 3]) * spread, np.array([-0.0, 0, -0.0, 1, -1]), np.dtype("f4"))
    assert (distinct // spread).tolist() == [1, 3, 4]
    assert sums.tobytes() == np.float32([0, 0, -0.0]).tobytes()


@either_way
def test_rows_without_repeats_are_not_copied(spread):
    indices, values = np.array([4, 0, 2]) * spread, np.ones((3, 2), "float32")
    distinct, sums, extremes = coalesce(indices, values, values.dtype)
    assert (distinct is indices, sums is values, extremes) == (True, True, (0, 4 * spread))


@pytest.mark.parametrize("index", [-1, 4, 2**63 - 1, -(2**63)])
def test_an_index_out_of_range_among_repeats_raises_before_any_write(index):
    indices = np.array([0, 1, 2, 3] * 50 + [index] * 2)
    with pytest.raises(IndexError, match=f"from 0 to 3, found {index}"):
        og.sgd_step(param := np.zeros(4), og.Rows(indices, np.ones(202)), backend="numpy")
    assert not param.any()


@pytest.mark.parametrize("highest", [15_000, 10**7])
@pytest.mark.parametrize("width", [1, 64])
def test_temporaries_grow_with_the_rows_and_not_with_the_indices(highest, width):
    indices, values = np.arange(1000) % 2 * highest, np.ones((1000, width))
    assert peak_bytes(lambda: coalesce(indices, values, values.dtype)) < 200 * len(indices) + 5 * values.nbytes
