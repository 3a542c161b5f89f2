"""`og.Rows`."""

import numpy as np
import pytest

import optim_gpu as og
from bench.harness.measure import peak_bytes

from ..model import Model, reals
from ..support import Placed, assert_close, assert_follows, host, normal, ones
from ..table import AROUND, CASES

ELEMENTWISE = {name: case for name, case in CASES.items() if case.elementwise}


def rows(xp, indices, values, dtype="int64", unique=False):
    return og.Rows(xp.array(indices, dtype), xp.array(values, getattr(values, "dtype", "float32")), unique=unique)


def draws(dtype, row_shape=(3, 2)):
    """Steps with repeats and without, and with very different numbers of rows."""
    rng = np.random.default_rng(0)
    for step, count in enumerate([5, 1, 200, 7, 700, 3]):
        unique = step % 2 == 1
        indices = rng.choice(40, count, replace=not unique) + 10
        yield indices, normal(rng, (count, *row_shape), dtype), ("int32", "int64")[step % 3 == 0], unique


@pytest.mark.parametrize("case", ELEMENTWISE.values(), ids=ELEMENTWISE.keys())
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.sampled("sgd-all|float32-n?adam-all|yogi", ci="-all")
def test_a_class_steps_only_the_given_rows(xp, case, dtype):
    param = xp.array(start := normal(np.random.default_rng(1), (60, 3, 2), dtype))
    opt, model = case.optimizer(param), Model(case, start)
    for indices, values, *how in draws(dtype):
        opt.step(rows(xp, indices, values, *how))
        model.step_rows(indices, values)
    assert_follows(model, param, opt.state[0])
    assert (host(param)[:10] == start[:10]).all()


@pytest.mark.parametrize("case", [case for case in ELEMENTWISE.values() if not case.options], ids=lambda c: c.rule)
@pytest.mark.sampled("SGD|NAdam")
def test_so_does_a_function(xp, case):
    param = xp.array(start := normal(np.random.default_rng(1), (60, 3, 2)))
    state, model = case.new_state(xp, param), Model(case, start)
    for step, (indices, values, *how) in enumerate(draws("float32"), 1):
        case.function(param, rows(xp, indices, values, *how), state, step=step)
        model.step_rows(indices, values)
    assert_follows(model, param, state)


@pytest.mark.kernel_family
@pytest.mark.parametrize("scope", ["global", "array"])
def test_rows_share_a_step_and_its_norm_with_dense_gradients(xp, scope):
    case, rng = CASES["adam-l2"].but(**AROUND, clip_scope=scope), np.random.default_rng(1)
    starts = [normal(rng, (60, 3, 2)), normal(rng, 50), normal(rng, (60, 3, 2), "float64")]
    params, models = [xp.array(start) for start in starts], [Model(case, start) for start in starts]
    opt = case.optimizer(params, zero_grad=True, skip_nonfinite=True)
    for (indices, values, *how), (_, wide, *_) in zip(draws("float32"), draws("float64"), strict=True):
        dense = 8 * normal(rng, 50)
        grads = [rows(xp, indices, 8 * values, *how), xp.array(dense), rows(xp, indices, wide, *how)]
        opt.step(grads)
        sums = np.zeros((2, 60, 3, 2))
        np.add.at(sums[0], indices, 8 * values), np.add.at(sums[1], indices, wide)
        norm = np.sqrt((sums**2).sum() + (reals(dense) ** 2).sum()) / 8
        assert_close(opt.grad_norm, norm, dtype="float32")
        assert not any(host(array).any() for array in (grads[0].values, grads[1], grads[2].values))
        models[0].step_rows(indices, 8 * values, norm), models[1].step(dense, norm)
        models[2].step_rows(indices, wide, norm)
    for key, (model, param) in enumerate(zip(models, params, strict=True)):
        assert_close(param, model.param, model.t, "float32")  # The norm has float32 terms.
        assert_close(opt.state[key]["ema"], model.state["ema"], model.t, "float32")


def test_repeated_rows_make_one_step_with_their_sum(xp):
    opt = og.Adam(param := ones(xp, (2, 1)), 0.1)
    opt.step(rows(xp, [0, 0], [[1], [2]]))
    assert host(param).ravel() == pytest.approx([0.9, 1])
    assert host(opt.state[0]["exp_avg_sq"]).ravel() == pytest.approx([0.009, 0])


def test_sums_have_the_parameters_precision(xp):
    values = np.array([1, 2**-40, 3e38, 3e38], "float32")
    og.sgd_step(param := xp.zeros(2), rows(xp, [0, 0, 1, 1], values), lr=1)
    assert host(param).tolist() == [-1 - 2**-40, -2 * float(values[2])]


@pytest.mark.parametrize(("count", "width"), [(33, 1), (1025, 5), (5000, 1), (40_000, 3)])
def test_repeats_are_summed_in_float64_and_in_a_fixed_order(xp, count, width):
    """Some indices repeat thousands of times, and others not at all. On a GPU, each count adds a level of sums."""
    rng = np.random.default_rng(0)
    indices, found = rng.zipf(1.3, count) % 900, []
    # Sums of these are exact in float64 in any order, and in float32 in none.
    exact, expected = np.float32(rng.integers(-(2**24), 2**24, (count, width))), np.zeros((900, width))
    og.sgd_step(param := xp.zeros((900, width), "float32"), rows(xp, indices, exact), lr=1)
    np.add.at(expected, indices, exact)
    assert (host(param) == -expected.astype("float32")).all()

    values = normal(rng, exact.shape, "float64") * 10 ** rng.uniform(-9, 9, exact.shape)
    for _ in range(3):
        og.sgd_step(param := xp.zeros((900, width)), rows(xp, indices, values), lr=1)
        found.append(host(param).tobytes())
    assert found[0] == found[1] == found[2]


@pytest.mark.parametrize("unique", [False, True])
def test_an_empty_set_changes_nothing(xp, unique):
    opt = og.AdamW(param := ones(xp, (4, 2)), 0.1, clip_norm=1)
    empty = rows(xp, [], np.zeros((0, 2), "float32"), unique=unique)
    opt.step(empty)
    assert dict(opt.state[0]) == {"step": 0}
    opt.step(rows(xp, [1], [[1, 1]]))
    before = host(param)
    opt.step(empty)
    og.sgd_step(param, empty, weight_decay=1)
    assert (opt.state[0]["step"], float(opt.grad_norm), host(param).tolist()) == (1, 0, before.tolist())


def test_a_parameter_may_alternate_between_rows_and_dense_gradients(xp):
    opt = og.SGD(param := xp.zeros((64, 1), "float32"), 1)
    for grad in (rows(xp, [3], [[1]]), ones(xp, (64, 1)), rows(xp, range(63, -1, -1), np.eye(64, 1, dtype="f")), None):
        opt.step([grad])
    assert host(param).ravel().tolist() == [-1] * 3 + [-2] + [-1] * 59 + [-2]


@pytest.mark.parametrize("unique", [False, True])
def test_bound_rows_are_read_at_each_step(xp, unique):
    param, grad = xp.zeros((3, 1), "float32"), rows(xp, [0], [[1]], unique=unique)
    opt = og.SGD(param, 1, grads=grad)
    opt.step()
    grad.indices[0], grad.values[0] = 2, 5
    opt.step()
    opt.zero_grad()
    assert (host(param).ravel().tolist(), host(grad.values)[0, 0], host(grad.indices)[0]) == ([-1, 0, -5], 0, 2)


def test_a_nan_in_rows_skips_the_step_and_is_zeroed(xp):
    params, grads = [ones(xp), ones(xp)], [ones(xp), rows(xp, [1, 1], [1, np.nan])]
    opt = og.SGD(params, skip_nonfinite=True, zero_grad=True)
    opt.step(grads)
    assert opt.skipped
    assert [host(array).sum() for array in (*params, grads[0], grads[1].values)] == [3, 3, 0, 0]


@pytest.mark.parametrize("index", [-1, 4, 2**32, -(2**63)])
def test_an_index_out_of_range_raises_before_any_write(xp, index):
    params, grads = {"b": ones(xp), "table": ones(xp, 4)}, [ones(xp), rows(xp, [0, index, 3], [1, 1, 1])]
    opt = og.Adam(params, zero_grad=True)
    with pytest.raises(IndexError, match=f"'table': expected indices from 0 to 3, found {index}"):
        opt.step(grads)
    with pytest.raises(IndexError, match=r"grad\[1\]"):
        og.sgd_step(list(params.values()), grads, zero_grad=True)
    assert all((host(array) == 1).all() for array in (*params.values(), grads[0], grads[1].values))
    assert dict(opt.state["b"]) == {"step": 0}


def test_a_broken_promise_writes_nothing_out_of_bounds(xp):
    table = Placed(xp, np.zeros((4, 2), "float32"))
    opt = og.SGD(table.array, 1, clip_norm=9)
    opt.step(rows(xp, [-1, 4, 2, 2**32, 2**62], np.ones((5, 2), "float32"), unique=True))
    assert table.read()[:, 0].tolist() == [0, 0, -1, 0]
    assert float(opt.grad_norm) == pytest.approx(2**0.5)


@pytest.mark.parametrize(
    ("grad", "message"),
    [
        (lambda xp, p: rows(xp, [0], [[1, 1]], "float32"), "indices of integers, found float32"),
        (lambda xp, p: rows(xp, [0], [[1, 1]], "bool"), "indices of integers, found bool"),
        (lambda xp, p: rows(xp, [[0]], [[1, 1]]), r"expected shape \(1, 1, 2\), found \(1, 2\)"),
        (lambda xp, p: rows(xp, [0, 1], [[1, 1]]), r"expected shape \(2, 2\), found \(1, 2\)"),
        (lambda xp, p: rows(xp, [0], [[1]]), r"expected shape \(1, 2\), found \(1, 1\)"),
        (lambda xp, p: rows(xp, [0], np.ones((1, 2), "int32")), "found int32"),
        (lambda xp, p: og.Rows([0], ones(xp, (1, 2))), "indices of Rows to be an array, found list"),
        (lambda xp, p: rows(xp, [0], [[1, 1]], unique="yes"), "unique"),
        (lambda xp, p: og.Rows(xp.array([0]), p[3:]), "overlaps"),
        (lambda xp, p: og.Rows(p[0].view("int32")[:1], ones(xp, (1, 2)), unique=True), "overlaps indices of"),
    ],
)
def test_bad_rows_are_refused(xp, grad, message):
    param = xp.zeros((4, 2), "float32")
    warm = og.SGD(param, 0)
    warm.step(rows(xp, [0], [[1, 1]], unique=True))
    for step in (warm.step, og.SGD(param).step, lambda each: og.sgd_step(param, each)):
        with pytest.raises((TypeError, ValueError), match=message):
            step(grad(xp, param))
    assert not host(param).any()


def test_rows_need_weights_with_rows_and_no_update_out(xp):
    grad = rows(xp, [0], [1])
    for call in (lambda: og.sgd_step(ones(xp, ()), grad), lambda: og.sgd_step(ones(xp), grad, update_out=ones(xp))):
        with pytest.raises(ValueError, match=r"grad: expected .*Rows"):
            call()


def test_indices_on_the_host_are_refused_for_a_gpu(cupy):
    with pytest.raises(ValueError, match="expected indices on GPU 0, found them on the host"):
        og.sgd_step(ones(cupy), og.Rows(np.array([0]), ones(cupy, 1)))


def test_temporaries_do_not_grow_with_the_table():
    opt = og.Adam(np.zeros((10**6, 16), "float32"), clip_norm=1)
    opt.step(grad := rows(np, np.arange(1000) % 900 * 1000, np.ones((1000, 16), "float32")))
    peak = peak_bytes(lambda: opt.step(grad))
    assert peak < 20 * grad.values.nbytes


@pytest.mark.slow
def test_a_row_beyond_32_bits_of_elements(xp):
    table = xp.zeros((2**20 + 1, 2**12), "float32")
    og.sgd_step(table, rows(xp, [2**20], np.ones((1, 2**12), "float32"), "int32"), lr=1)
    assert (float(table[-1].sum()), float(table[0].sum())) == (-(2**12), 0)
    del table
    if xp is not np:
        xp.get_default_memory_pool().free_all_blocks()


def test_repeats_are_summed_in_float64(xp):
    og.sgd_step(param := xp.zeros(1, "float32"), rows(xp, [0] * 4, np.float32([2**24, 1, 1, -(2**24)])), lr=1)
    assert host(param).tolist() == [-2]


def test_a_later_gradient_may_have_many_more_rows(xp):
    opt = og.SGD(param := xp.zeros(40_000, "float32"), 1)
    for count in (1, len(param)):
        opt.step(og.Rows(xp.arange(count), ones(xp, count), unique=True))
    assert (host(param)[1:] == -1).all()


@pytest.mark.parametrize("habit", ["given", "bound", "dense at first", "reloaded", "averaged later"])
def test_the_average_starts_from_the_weights_of_the_first_step_that_is_taken(xp, habit):
    weights, values = xp.full((2, 1), 8.0), xp.full((1, 1), np.inf)
    rows = og.Rows(xp.array([0]), values, unique=True)
    options = {"lr": 1, "ema_decay": None if habit == "averaged later" else 0.5, "skip_nonfinite": True}
    opt = og.SGD(weights, grads=rows if habit == "bound" else None, **options)
    if habit == "averaged later":
        opt.step(xp.zeros((2, 1)))
        opt.ema_decay = 0.5
    for _ in range(2):
        opt.step({"bound": None, "dense at first": xp.full((2, 1), np.inf)}.get(habit, rows))
    if habit == "reloaded":
        saved, opt = opt.state_dict(), og.SGD(weights, **options)
        opt.load_state_dict(saved)
    weights[...], values[...] = 3, 1
    opt.step(None if habit == "bound" else rows)
    assert host(opt.state[0]["ema"]).ravel().tolist() == [2, 3]
    weights[1] = 5
    opt.step(None if habit == "bound" else rows)
    assert host(opt.state[0]["ema"]).ravel().tolist() == [1.5, 4]


def test_rows_with_an_average_wait_no_more_once_a_step_was_taken(cupy, trace):
    rows = og.Rows(cupy.array([0]), cupy.ones((1, 1)), unique=True)
    opt = og.SGD(cupy.ones((2, 1)), ema_decay=0.5, skip_nonfinite=True, grads=rows)
    opt.step()
    with trace() as counts:
        opt.step()
    assert (counts.syncs, len(counts.launches)) == (0, 5)
