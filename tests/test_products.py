"""`og.batched_product`."""

import numpy as np
import pytest

import optim_gpu as og

from .support import host

LAYOUTS = {
    "rows": lambda x: x,
    "columns": lambda x: x.swapaxes(1, 2).copy().swapaxes(1, 2),
    "reversed": lambda x: x[::-1].copy()[::-1],
}


@pytest.mark.kernel_family
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_it_multiplies_stacks_of_any_layout_and_extents(xp, dtype):
    if dtype == "bfloat16":
        pytest.importorskip("ml_dtypes")
    rng = np.random.default_rng(0)
    for count, rows, inner, columns in [(2, 3, 4, 5), (1, 1, 3, 1), (2, 3, 1, 2), (2, 2, 0, 2), (0, 2, 2, 2)]:
        shapes = (count, rows, inner), (count, inner, columns), (count, rows, columns)
        left, right, added = (rng.integers(-3, 4, shape).astype(float) for shape in shapes)  # Every sum is exact.
        for first, second in zip(LAYOUTS.values(), reversed(LAYOUTS.values()), strict=True):
            stacks = [lay(xp.array(x.astype(dtype))) for lay, x in ((first, left), (second, right), (first, added))]
            assert (host(og.batched_product(*stacks[:2])) == left @ right).all()
            assert (host(og.batched_product(*stacks[:2], 0.5, stacks[2], -2)) == 0.5 * left @ right - 2 * added).all()


@pytest.mark.parametrize(
    ("right", "added", "message"),
    [
        (np.ones((1, 3, 2), "float32"), None, "one real dtype, found ndarray of float64, ndarray of float32"),
        ([[[1.0]]], None, "list of no dtype"),
        (np.ones((3, 2)), None, "expected stacks of shapes"),
        (np.ones((2, 3, 2)), None, "expected stacks of shapes"),
        (np.ones((1, 3, 2)), np.ones((1, 2, 1)), "expected stacks of shapes"),
    ],
)
def test_it_refuses_stacks_that_do_not_match(right, added, message):
    with pytest.raises((TypeError, ValueError), match=message):
        og.batched_product(np.ones((1, 2, 3)), right, added=added)
