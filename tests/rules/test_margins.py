"""Row and column state, on shapes and layouts that each take another path through the kernels."""

import numpy as np
import pytest

import optim_gpu as og

from ..model import Model
from ..support import Placed, assert_close, host, normal, ones
from ..table import PAIRED_CASES

each_rule = pytest.mark.parametrize("name", ["adafactor", "rowwiseadagrad"])
#: Filters, rows of one element, matrices of several patches each way, rows and columns whose sums take teams of every
#: size, and stacks of matrices that fall unevenly into parts.
SHAPES = [(), (1,), (9000,), (70, 50, 1, 1), (41, 50, 3, 3), (8, 3, 7, 7), (300, 1), (1, 300), (133, 260), (2, 17_000)]
SHAPES += [(33_000, 4), (2, 140_000), (3, 1100, 12), (37, 20, 31), (5, 100, 3), (3, 70, 131), (0, 3), (4, 0)]
SHAPES += [(7,), (127, 1), (300, 1, 127), (130, 11, 11), (2000, 2, 1)]


def follow(xp, case, shapes, dtype="float32", weights={}, grads={}):  # noqa: B006
    rng = np.random.default_rng(0)
    starts = [normal(rng, shape, dtype) for shape in shapes]
    params, models = [Placed(xp, start, **weights) for start in starts], [Model(case, start) for start in starts]
    opt = case.optimizer([param.array for param in params])
    for _ in range(2):
        # Each row and column has its own size, so that no other's state would do.
        sizes = [np.prod(np.meshgrid(*(rng.uniform(0.5, 2, n) for n in shape), indexing="ij"), 0) for shape in shapes]
        given = [np.asarray(normal(rng, shape) * size, dtype) for shape, size in zip(shapes, sizes, strict=True)]
        opt.step([Placed(xp, grad, **grads).array for grad in given])
        for model, grad in zip(models, given, strict=True):
            if grad.size:
                model.step(grad)
    for key, model in [(key, model) for key, model in enumerate(models) if model.t]:
        assert_close(params[key].read(), model.param, 2)
        assert {*opt.state[key]} == {"step", *model.state}
        for name, expected in model.state.items():
            assert_close(opt.state[key][name], expected, 2)
    return [param.read().tobytes() for param in params]


@each_rule
@pytest.mark.kernel_family
def test_every_kind_of_shape(xp, name):
    follow(xp, PAIRED_CASES[name].but(weight_decay=0.1), SHAPES)


@each_rule
def test_the_bits_depend_on_neither_alignment_nor_the_gradients_strides(xp, name):
    shapes, case = [(3, 70, 136), (1205, 3, 3), (9001, 1, 1), (2, 2, 9000)], PAIRED_CASES[name]
    layouts = [{}, {"grads": {"offset": 1}}, {"weights": {"offset": 4}}, {"grads": {"order": (2, 0, 1)}}]
    layouts.append({"grads": {"steps": (2, -1, 1)}, "weights": {"steps": (1, 2, 1)}})
    first, *others = (follow(xp, case, shapes, **layout) for layout in layouts)
    assert others == [first] * len(others)


@each_rule
def test_channels_last_weights(xp, name):
    last = {"order": (0, 2, 3, 1)}
    follow(xp, PAIRED_CASES[name], [(9, 8, 3, 3), (40, 12, 1, 1), (2, 4, 33, 40)], weights=last, grads=last)


@pytest.mark.parametrize("name", ["adafactor", "rowwiseadagrad", "prodigy"])
def test_the_bits_do_not_depend_on_the_threads(native, name):
    results = []
    for threads in (1, 3):
        rng = np.random.default_rng(0)
        opt = PAIRED_CASES[name].optimizer(params := [normal(rng, shape) for shape in ((900, 1000), (3, 20_000))])
        og.set_num_threads(threads)
        for _ in range(2):
            opt.step([normal(rng, param.shape) for param in params])
        results.append([param.tobytes() for param in params])
    assert results[0] == results[1]


@pytest.mark.parametrize("row", [(), (3,), (64,), (2, 6), (9000,)])
def test_sparse_rows_of_any_width_beside_invalid_and_hidden_ones(xp, row):
    case, rng = PAIRED_CASES["rowwiseadagrad"], np.random.default_rng(0)
    params = [xp.array(start := normal(rng, (11, *row))), xp.array(start)]
    opt, model = case.optimizer(params, zero_grad=True), Model(case, start)
    for indices in ([7, 2, 10], [2], [0, 3, 5, 7, 9]):
        dense = normal(rng, start.shape)
        rows = og.Rows(xp.array([*indices, 11, -1]), xp.array(dense[[*indices, 0, 0]]), unique=True)
        opt.step([rows, masked := og.Masked(xp.array(dense), xp.array(np.isin(np.arange(11), indices)))])
        model.step_rows(indices, dense[indices])
        assert not host(masked.grad).any()
    for key, param in enumerate(params):
        assert_close(param, model.param, 3)
        assert_close(opt.state[key]["sum"], model.state["sum"], 3)


def test_adafactors_default_eps_is_that_of_the_type_it_computes_in(xp):
    for dtype, eps in (("float16", 2.0**-23), ("float32", 2.0**-23), ("float64", 2.0**-52)):
        opt = og.Adafactor(xp.zeros(1, dtype), lr=1, relative_step=False)
        opt.step(xp.full(1, eps / 4, "float64" if dtype == "float64" else "float32"))
        assert float(opt.full_precision(0)[0]) == pytest.approx(-0.25)


def test_a_zero_gradient_gives_no_nan_with_the_smallest_eps(xp):
    og.Adafactor(param := ones(xp, (2, 3)), eps=(1e-30, 1e-3)).step(0 * param)
    assert (host(param) == 1).all()


def test_reset_of_rows_keeps_the_columns_and_replace_may_change_the_axes(xp):
    opt = og.Adafactor(param := ones(xp, (3, 2)))
    opt.step(2 * param)
    opt.reset(0, [1])
    assert [host(opt.state[0][name]).tolist() for name in ("row_var", "col_var")] == [[[4], [0], [4]], [[4, 4]]]
    opt.replace(0, ones(xp, 5))
    assert {name: np.shape(x) for name, x in opt.state[0].items()} == {"step": (), "variance": (5,)}


def test_what_a_function_refuses(xp):
    p, g, row, column = (ones(xp, shape) for shape in ((3, 2), (3, 2), (3, 1), (1, 2)))
    for message, state in [
        (r"row_var: expected shape \(3, 1\)", (row.ravel(), column)),
        ("col_var: expected an array of shape", (row,)),
        ("variance: expected None", (row, column, p.copy())),
        ("row_var: expected a C-contiguous", (ones(xp, (3, 2))[:, :1], column)),
        ("row_var: expected dtype float32", (row.astype("float64"), column)),
        ("row_var: expected an array that is aligned", (Placed(xp, host(row), offset=1).array, column)),
        ("overlaps", (row, row[:2].reshape(1, 2))),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            og.adafactor_step(p, g, *state, step=1)
    with pytest.raises(ValueError, match="mask of whole rows"):
        og.rowwiseadagrad_step(p, og.Masked(g, g > 0), row)
    assert (host(p) == 1).all()
