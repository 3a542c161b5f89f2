"""Shapes, strides, offsets, sizes and dtypes, on every backend."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import optim_gpu as og

from ..model import Model
from ..support import DTYPES, Placed, assert_close, assert_follows, host, normal, ones
from ..table import CASES, every_rule

shapes = st.lists(st.sampled_from([0, 1, 1, 2, 2, 3, 3, 4, 5, 7, 9]), max_size=4).map(tuple)


def placements(rank):
    return st.fixed_dictionaries(
        {},
        optional={
            "order": st.permutations(range(rank)),
            "steps": st.lists(st.sampled_from([1, 1, -1, 2, -3]), min_size=rank, max_size=rank),
            "offset": st.sampled_from([1, 2, 4, 8, 12]),
        },
    )


@given(st.data(), st.lists(st.tuples(shapes, st.sampled_from(DTYPES)), min_size=1, max_size=4), st.booleans())
def test_a_function_takes_each_operand_in_its_own_layout(xp, data, arrays, zero_grad):
    case, rng = CASES["adam-l2"], np.random.default_rng(0)
    rows, models = [], []
    for shape, dtype in arrays:
        values = [normal(rng, shape, dtype), normal(rng, shape, dtype), np.zeros(shape, dtype), np.zeros(shape, dtype)]
        rows.append([Placed(xp, each, **data.draw(placements(len(shape)))) for each in values])
        models.append((Model(case, values[0]), values[1]))
    p, g, m, v = ([row[k].array for row in rows] if len(rows) > 1 else rows[0][k].array for k in range(4))
    case.function(p, g, {"exp_avg": m, "exp_avg_sq": v}, step=1, zero_grad=zero_grad)
    for (model, grad), (p, g, m, v) in zip(models, rows, strict=True):
        scale = np.ones(1, grad.dtype)  # A lone element may cancel to nothing, so the terms' size joins it.
        model.step(grad)
        for found, expected in ((p, model.param), (m, model.state["exp_avg"]), (v, model.state["exp_avg_sq"])):
            assert_close(np.append(found.read(), scale), _with_one(expected, grad))
        assert (g.read() == (0 if zero_grad else grad)).all()


def _with_one(expected, like):
    return np.append(expected[..., 0] + 1j * expected[..., 1] if like.dtype.kind == "c" else expected, 1)


@given(st.data(), st.lists(st.tuples(shapes, st.sampled_from(DTYPES)), min_size=1, max_size=5))
def test_gradients_may_change_layout_or_be_absent_from_step_to_step(xp, data, arrays):
    case, rng = CASES["sgd-dampened"], np.random.default_rng(0)
    starts = [normal(rng, shape, dtype) for shape, dtype in arrays]
    placed = [Placed(xp, start, **data.draw(placements(start.ndim))) for start in starts]
    opt, models = case.optimizer([each.array for each in placed]), [Model(case, start) for start in starts]
    for _ in range(4):
        grads = [None] * len(starts)
        for at, start in enumerate(starts):
            if (where := data.draw(st.none() | placements(start.ndim))) is not None:
                models[at].step(values := normal(rng, start.shape, start.dtype))
                grads[at] = Placed(xp, values, **where).array
        opt.step(grads)
    for at, (model, each, start) in enumerate(zip(models, placed, starts, strict=True)):
        assert opt.state[at]["step"] == model.t
        assert_close(np.append(each.read(), np.ones(1, start.dtype)), _with_one(model.param, start), 4)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("step", [1, 2], ids=["dense", "strided"])
def test_sizes_around_every_boundary_of_the_loops(xp, dtype, step):
    sizes = sorted(
        {max(2**power + more, 0) for power in (0, 2, 7, 9, 10, 11, 12, 13, 15, 16) for more in (-1, 0, 1, 6)}
    )
    params = [Placed(xp, np.zeros(size, dtype), steps=[step]) for size in sizes]
    grads = [xp.array(np.arange(1, size + 1, dtype=dtype)) for size in sizes]
    og.SGD([each.array for each in params], lr=1).step(grads)
    for param, grad in zip(params, grads, strict=True):
        og.sgd_step(param.array, grad, lr=1)
        assert (param.read() == -2 * host(grad)).all()


@pytest.mark.parametrize(
    "sizes", [[1, 0], [0, 1, 0, 1, 0], [0], *([0 if i == empty else 5 for i in range(40)] for empty in range(40))]
)
def test_empty_arrays_do_not_disturb_the_others(xp, sizes):
    params = [ones(xp, size) for size in sizes]
    opt = og.Adam(params, lr=0.1)
    opt.step([ones(xp, size) for size in sizes])
    assert np.concatenate([host(param) for param in params]) == pytest.approx([0.9] * sum(sizes))
    assert [state["step"] for state in opt.state.values()] == [1] * len(sizes)


def test_a_fortran_gradient_and_a_strided_weight(xp):
    base, grad = xp.zeros((3, 8), "float32"), np.arange(12, dtype="float32").reshape(4, 3).T
    og.sgd_step(base[:, ::2], xp.array(grad.T).T, lr=1)
    assert (host(base)[:, ::2] == -grad).all()
    assert not host(base)[:, 1::2].any()


@pytest.mark.parametrize("shape", [(16, 64), (37, 1100), (2, 17, 2100)])
@pytest.mark.parametrize(("dtype", "options"), [("float64", {}), ("float16", {"rounding": "stochastic"})])
def test_large_transposed_gradients_give_the_bits_of_plain_ones(xp, shape, dtype, options):
    """A CPU steps them in tiles."""
    rng, order = np.random.default_rng(0), [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
    start, values = normal(rng, shape, dtype), normal(rng, shape, dtype)
    param, grad = Placed(xp, start, steps=[-1] * len(shape)), Placed(xp, values, order, offset=2)
    og.SGD(param.array, 0.1, zero_grad=True, **options).step(grad.array)
    og.SGD(plain := xp.array(start), 0.1, zero_grad=True, **options).step(xp.array(values))
    assert (param.read() == host(plain)).all()
    assert not grad.read().any()


def test_a_broadcast_gradient_is_accepted(xp):
    param = ones(xp, (3, 4))
    og.Adam(param, lr=0.1).step(xp.broadcast_to(ones(xp, ()), (3, 4)))
    assert host(param) == pytest.approx(0.9)


def test_operands_at_different_offsets(xp):
    p, g, m, v = (Placed(xp, np.full(999, x, "float32"), offset=4 * at) for x, at in ((1, 1), (1, 2), (0, 3), (0, 0)))
    og.adam_step(p.array, g.array, m.array, v.array, step=1, lr=0.1)
    for placed, expected in ((p, 0.9), (g, 1), (m, 0.1), (v, 0.001)):
        assert placed.read() == pytest.approx(expected)


@pytest.mark.parametrize(("dtype", "grad_dtype"), [("f4", "f4"), ("f8", "f8"), ("f4", "f8")])
@pytest.mark.parametrize("shift", [1, 2, 3])
def test_operands_that_are_all_equally_far_from_alignment(xp, dtype, grad_dtype, shift):
    for size in (1, 2, 3, 4, 5, 7, 8, 2047, 2048, 2049, 2051, 4100):
        values = np.arange(1, size + 1, dtype=grad_dtype)
        param = Placed(xp, np.zeros(size, dtype), offset=shift * np.dtype(dtype).itemsize)
        grad = Placed(xp, values, offset=shift * values.itemsize).array
        og.SGD(param.array, 1, momentum=0.5).step(grad)
        og.sgd_step(param.array, grad, lr=1)
        assert (param.read() == -2 * values).all()


def test_a_gradient_that_differs_only_in_strides_or_dtype_is_not_mistaken_for_the_last(xp):
    values = np.arange(9, dtype="float32").reshape(3, 3)
    opt = og.SGD(param := xp.zeros((3, 3), "float32"), 1)
    for name in ("c", "c", "f", "f", "gaps", "c"):
        where = {"c": {}, "f": {"order": (1, 0)}, "gaps": {"steps": (2, 2)}}[name]
        opt.step(Placed(xp, values, **where).array)
    opt.step(xp.array(values, "float64"))
    assert (host(param) == -7 * values).all()


def test_a_gradient_may_lose_its_alignment_while_its_layout_stays(xp):
    param = xp.zeros(999, "float32")
    opt = og.SGD(param, lr=1)
    for offset in (0, 4, 1, 0):
        opt.step(Placed(xp, np.ones(999, "float32"), offset=offset).array)
    assert (host(param) == -4).all()


@pytest.mark.parametrize(("dtype", "grad_dtype"), [("float32", "float64"), ("complex128", "complex64")])
def test_a_gradient_of_another_precision_is_converted(xp, dtype, grad_dtype):
    case, rng = CASES["adam"], np.random.default_rng(0)
    start, grad = normal(rng, 1003, dtype), normal(rng, 1003, grad_dtype)
    opt, model = case.optimizer(param := xp.array(start)), Model(case, start)
    opt.step(xp.array(grad))
    model.step(grad)
    assert_follows(model, param, opt.state[0])


@every_rule
def test_a_zero_dimensional_weight_takes_a_numpy_scalar(xp, case):
    param, model = ones(xp, ()), Model(case, 1.0)
    opt = case.optimizer(param)
    opt.step(np.float32(2))
    opt.step([np.float32(-1)])
    model.step(2), model.step(-1)
    assert_follows(model, param, opt.state[0])


def test_state_takes_the_weights_axis_order_without_their_gaps(xp):
    param = xp.zeros((6, 4), "float32")[::2].T
    opt = og.Adagrad(param)
    opt.step(ones(xp, (4, 3)))
    assert opt.state[0]["sum"].strides == (4, 16)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "step"), [(2**31 + 8, 1), (2**32 + 8, 1), (2**32 + 8, -1)])
def test_sizes_beyond_32_bits(xp, size, step):
    dense = step == 1 and xp is not np  # Elsewhere a broadcast gradient halves the memory.
    if xp is not np:
        xp.get_default_memory_pool().free_all_blocks()
        if xp.cuda.Device().mem_info[1] < 18 * size:  # Other workers may hold as much again.
            pytest.skip("too little memory on the device")
    base, small = xp.zeros(size, "float32"), xp.zeros(3, "float32")
    grad = xp.full(size, 1, "float32") if dense else xp.broadcast_to(ones(xp, ()), (size,))
    og.SGD([small, base[::step]], lr=1).step([ones(xp), grad])
    assert [float(base[at]) for at in (0, 2**31 - 1, 2**31, -9, -8, -1)] == [-1] * 6
    assert (float(base.min()), float(base.max()), float(small.sum())) == (-1, -1, -3)
    del base, grad
    if xp is not np:
        xp.get_default_memory_pool().free_all_blocks()
