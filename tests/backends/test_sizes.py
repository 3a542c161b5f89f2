"""The compiled backends against NumPy's, on both sides of each size at which a loop takes another path.

Those sizes are powers of two: from the 16 elements of a scale, through the parts, strips and bands, to a thread's share
of a step. So each power is tried as the number of rows, of columns and of elements.
"""

import math

import numpy as np
import pytest

import optim_gpu as og

from ..support import assert_close, everything, host
from ..table import CASES, PAIRED_CASES

RULES = {name: case for name, case in (CASES | PAIRED_CASES).items() if "-" not in name}
#: The greatest power of two. A GPU has no threshold above 1024 bands of 32 rows.
GREATEST = {"native": 17, "cuda": 15}
THREADS = [1, 2, 5]  #: for each step

pytestmark = pytest.mark.parametrize("backend", ["native", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)


def near_a_power(rng, most):
    return int(np.clip(2 ** rng.integers(most.bit_length()) + rng.integers(-1, 2), 1, most))


def draw_shapes(rng, greatest):
    """Each power is the most that one path takes, or the least that the next one does."""
    for power in range(1, greatest + 1):
        for size in (2**power - int(rng.integers(2)), 2**power + 1):
            other = near_a_power(rng, max(2 ** (greatest - 1) // size, 3))
            columns = near_a_power(rng, size)
            rows = size // columns if size <= 2**power else -(-size // columns)
            yield from [(size, other), (other, size), (rows, columns)]


def quarters(rng, shape):
    """Sums of these are exact in any order."""
    return rng.integers(-8, 9, shape, np.int8).astype(np.float32) / 4


def dense(rng, shape):
    values = quarters(rng, shape)
    return lambda xp: xp.array(values)


def transposed(rng, shape):
    values = quarters(rng, shape[::-1])
    return lambda xp: xp.array(values).T


def rows(rng, shape):
    """From one row to more than the table has."""
    count = near_a_power(rng, shape[0] + 1)
    unique = bool(count <= shape[0] and rng.integers(2))
    indices, values = rng.choice(shape[0], count, replace=not unique), quarters(rng, (count, *shape[1:]))
    return lambda xp: og.Rows(xp.array(indices), xp.array(values), unique=unique)


def masked(rng, shape):
    values, mask = quarters(rng, shape), rng.random(shape[0]) < rng.choice([0.02, 0.5, 0.98])
    return lambda xp: og.Masked(xp.array(values), xp.array(mask))


def masked_elements(rng, shape):
    values, mask = quarters(rng, shape), rng.random(shape) < 0.5
    return lambda xp: og.Masked(xp.array(values), xp.array(mask))


def step_both(xp, backend, case, gradient, reshape=tuple, dtype="float32", **options):
    """The backend's optimizer and NumPy's, after the same steps."""
    rng = np.random.default_rng(list(f"{case.rule} {gradient.__name__}".encode()))
    shapes = [reshape(shape) for shape in draw_shapes(rng, GREATEST[backend])]
    start = [rng.standard_normal(shape, np.float32).astype(dtype) for shape in shapes]
    opt = case.optimizer([xp.array(each) for each in start], **options)
    reference = case.optimizer(start, backend="numpy", **options)
    for threads in rng.permutation(THREADS).tolist():
        og.set_num_threads(threads)
        grads = [gradient(rng, shape) for shape in shapes]
        opt.step([grad(xp) for grad in grads])
        reference.step([grad(np) for grad in grads])
    return opt, reference


def assert_agree(optimizers):
    """One array may have a single small number, so the largest of all sets the tolerance."""
    assert_close(*(joined(opt.param_groups[0]["params"]) for opt in optimizers), len(THREADS))
    for name in {name for state in optimizers[1].state.values() for name in state}:
        states = ([state[name] for state in opt.state.values() if name in state] for opt in optimizers)
        assert_close(*map(joined, states), len(THREADS), "float32")


def joined(arrays):
    return np.concatenate([host(each).ravel() for each in arrays])


@pytest.mark.parametrize("name", RULES)
def test_dense_gradients(xp, backend, name):
    options = {"ns_dtype": "float32"} if name.endswith("muon") else {}
    assert_agree(step_both(xp, backend, RULES[name], dense, **options))


@pytest.mark.parametrize("gradient", [rows, masked])
@pytest.mark.parametrize(
    "name", [name for name, case in RULES.items() if case.optimizer(np.ones((1, 1)))._rule.steps_rows_apart]
)
@pytest.mark.sampled("^(adam|rowwiseadagrad)-", ci="^(lamb|prodigy)-")
def test_sparse_gradients(xp, backend, name, gradient):
    assert_agree(step_both(xp, backend, RULES[name], gradient))


@pytest.mark.parametrize(
    ("name", "gradient"),
    [
        *(("adam", gradient) for gradient in (transposed, rows, masked_elements)),
        ("rowwiseadagrad", masked),
        ("adafactor", transposed),
    ],
)
@pytest.mark.sampled("adam-rows")
def test_a_norm_and_other_layouts(xp, backend, name, gradient):
    assert_agree(step_both(xp, backend, RULES[name], gradient, clip_norm=100, zero_grad=True))


def test_narrow_formats_have_the_same_bits(xp, backend):
    """Products with powers of two are exact, so only the formats round."""
    options = {"lr": 0.125, "momentum": 0.5, "rounding": "stochastic", "state_dtype": "int8"}
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    found, expected = map(everything, step_both(xp, backend, RULES["sgd"], dense, dtype=bfloat16, **options))
    assert found[0] == expected[0]
    assert found[1]["state"] == expected[1]["state"]


@pytest.mark.parametrize("filter_shape", [(1, 1), (3, 3), (2, 5), (17, 31)])
def test_stacks_of_small_matrices(xp, backend, filter_shape):
    def stack(shape):
        return math.ceil(math.prod(shape) / math.prod(filter_shape)), *filter_shape

    assert_agree(step_both(xp, backend, RULES["adafactor"], dense, stack))


@pytest.mark.parametrize("shape", [(1000, 16), (8193,)])
def test_one_row_of_a_large_table(xp, shape):
    opt = og.RowwiseAdagrad(table := xp.zeros(shape, "float32"))
    opt.step(og.Rows(xp.array([3]), xp.ones((1, *shape[1:]), "float32")))
    expected = np.zeros(shape)
    expected[3] = -0.01
    assert_close(table, expected)
    assert host(opt.state[0]["sum"]).ravel().tolist() == [row == 3 for row in range(shape[0])]
