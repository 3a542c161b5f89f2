"""`og.Rows` in any layout."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import optim_gpu as og

from ..support import Placed, normal


@given(
    st.data(),
    st.lists(st.integers(0, 4), max_size=2),
    st.lists(st.integers(0, 5), min_size=1, max_size=30),
    st.sampled_from([("float32", "float32"), ("float32", "float64"), ("complex64", "complex64")]),
)
def test_any_layout_of_the_table_the_values_and_the_indices(xp, data, row_shape, indices, dtypes):
    def placed(values):
        steps = data.draw(st.lists(st.sampled_from([1, 2, -1]), min_size=values.ndim, max_size=values.ndim))
        return Placed(xp, values, data.draw(st.permutations(range(values.ndim))), steps)

    unique = data.draw(st.booleans())
    indices = np.array(list(dict.fromkeys(indices)) if unique else indices, data.draw(st.sampled_from(["i4", "i8"])))
    values = np.round(9 * normal(np.random.default_rng(0), (len(indices), *row_shape), dtypes[1]))  # Sums are exact.
    table, expected = placed(np.zeros((6, *row_shape), dtypes[0])), np.zeros((6, *row_shape), dtypes[1])
    grad = og.Rows(placed(indices).array, placed(values).array, unique=unique)
    og.SGD(table.array, 1).step(grad)
    og.sgd_step([table.array], [grad], lr=1)
    np.add.at(expected, indices, -2 * values)
    assert (table.read() == expected).all()
