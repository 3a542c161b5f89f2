"""Masked gradients. The oracle is a dense step with a zeroed gradient, whose hidden part is then put back."""

import numpy as np
import pytest

import optim_gpu as og
from optim_gpu.arrays.dtypes import named

from ..support import LAYOUTS, Placed, assert_close, everything, host, normal, ones
from ..table import AROUND, CASES, every_rule


def snapshot(opt, param):
    state = {name: host(x) for name, x in opt.state[0].items() if name != "step" and x.ndim == param.ndim}
    return {"weights": host(param)} | state


def assert_like_a_dense_step(xp, make, values, masks, place=None):
    """Each mask takes one step, after a dense one that makes the state. Hidden gradients are NaN."""
    place = place or (lambda role, values: xp.array(values))
    rng, param, twin = np.random.default_rng(1), place("weights", values), xp.array(values)
    opt, dense = make(param), make(twin)
    for each in (opt, dense):
        each.step(xp.asarray(normal(np.random.default_rng(2), values.shape, values.dtype)))
    for mask in masks:
        shown = np.broadcast_to(mask.reshape(mask.shape + (1,) * (values.ndim - mask.ndim)), values.shape)
        grad, before = normal(rng, values.shape, values.dtype), snapshot(opt, param)
        given = place("grad", np.where(shown, grad, np.nan).astype(values.dtype))
        opt.step(og.Masked(given, place("mask", mask)))
        dense.step(xp.asarray(np.where(shown, grad, 0).astype(values.dtype)))
        assert opt.param_groups[0]["zero_grad"] <= (not host(given).any())
        for name, expected in snapshot(dense, twin).items():
            found = snapshot(opt, param)[name]
            if name == "ema":  # It follows the hidden weights too.
                decay = opt.ema_decay
                assert_close(found, decay * before[name] + (1 - decay) * host(param))
                continue
            assert (found[~shown] == before[name][~shown]).all(), name
            if opt.grad_norm is None:
                assert (found[shown] == expected[shown]).all(), name
            elif shown.any():
                assert_close(found[shown], expected[shown], 2)
        for name, x in opt.state[0].items():
            dense.state[0][name] = x
        twin[...] = xp.asarray(host(param))
        assert opt.state[0]["step"] == dense.state[0]["step"]


def masks_of(shape):
    rng = np.random.default_rng(0)
    return [rng.random(shape) < share for share in (0.5, 0.1, 0, 1)]


@every_rule
@pytest.mark.sampled("NAdam")
def test_only_what_is_visible_is_stepped(xp, case):
    values = normal(np.random.default_rng(0), (70, 45))
    if case.elementwise:
        assert_like_a_dense_step(xp, case.optimizer, values, masks_of(70))
    else:
        with pytest.raises(ValueError, match=r"LAMB takes whole arrays; found Masked"):
            case.optimizer(xp.array(values)).step(og.Masked(xp.array(values), xp.ones(70, bool)))


def with_everything(param):
    return CASES["adam-l2"].optimizer(param, skip_nonfinite=True, zero_grad=True, **AROUND)


@pytest.mark.kernel_family
@pytest.mark.parametrize("shape", [(5000,), (900, 3), (700, 32), (3, 9000), (0, 4), (4, 0)])
def test_rows_of_any_width_with_every_option(xp, shape):
    assert_like_a_dense_step(xp, with_everything, normal(np.random.default_rng(0), shape), masks_of(shape[0])[:2])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("role", ["weights", "grad", "mask"])
def test_masks_of_any_rank_on_any_layout(xp, layout, role):
    def place(own, values):
        if own != role or values.ndim != 3:
            return xp.array(values, order="F" if own == role else "C")
        placed.append(Placed(xp, values, **LAYOUTS[layout]))
        return placed[-1].array

    placed, values = [], normal(np.random.default_rng(0), (6, 5, 8))
    masks = [np.array(True), np.array(False), *(masks_of(values.shape[:rank])[0] for rank in (1, 2, 3))]
    assert_like_a_dense_step(xp, with_everything, values, masks, place)
    for each in placed:
        each.read()


@pytest.mark.sampled("int8")
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("bfloat16", {"state_dtype": "int8"}),
        ("float16", {"rounding": "stochastic", "state_dtype": "bfloat16"}),
        ("complex64", {}),
        ("complex128", {"complex_mode": "modulus"}),
    ],
    ids=["int8", "stochastic", "pairs", "modulus"],
)
def test_every_format_has_the_bits_of_a_dense_step(xp, dtype, options):
    if "state_dtype" in options:
        pytest.importorskip("ml_dtypes")
    values = normal(np.random.default_rng(0), (40, 3, 16), named(dtype))
    masks = [*masks_of(40)[:1], *masks_of((40, 3))[:1]]
    assert_like_a_dense_step(xp, lambda param: og.Adam(param, 0.1, **options), values, masks)


def test_a_bound_mask_is_read_at_each_step_and_a_first_average_starts_everywhere(xp):
    param, mask = ones(xp, (4, 2)), xp.array([True, False, False, False])
    opt = og.SGD(param, 1, grads=og.Masked(ones(xp, (4, 2)), mask), ema_decay=0.5, skip_nonfinite=True)
    for _ in range(3):
        opt.step()
        mask[...] = xp.roll(mask, 1) | mask
    assert (host(param)[:, 0].tolist(), host(opt.state[0]["ema"])[3, 0]) == ([-2, -1, 0, 1], 1)
    opt.zero_grad(og.Masked(grad := ones(xp, (4, 2)), mask))
    assert not host(grad).any()


def test_a_function_takes_a_mask_beside_dense_gradients(xp):
    params, mask = [ones(xp), ones(xp)], xp.broadcast_to(xp.array(True), 3)
    og.sgd_step(params, [og.Masked(ones(xp), xp.array([False, True, False])), og.Masked(ones(xp), mask)], lr=1)
    assert [host(each).tolist() for each in params] == [[1, 0, 1], [0, 0, 0]]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda xp, p: (ones(xp, (4, 3)), xp.ones(3, bool)), r"mask over the leading axes of \(4, 3\)"),
        (lambda xp, p: (ones(xp, (4, 3)), xp.ones((4, 3, 1), bool)), "mask over the leading axes"),
        (lambda xp, p: (ones(xp, (4, 3)), xp.ones(4, "uint8")), "mask of bool, found uint8"),
        (lambda xp, p: (ones(xp, (2, 3)), xp.ones(4, bool)), "expected shape"),
        (lambda xp, p: (ones(xp, (4, 3)), [True] * 4), "mask of Masked to be an array"),
        (lambda xp, p: (ones(xp, (4, 3)), p.view(bool)[0, :4]), "overlaps mask of"),
    ],
)
def test_a_bad_mask_changes_nothing(xp, make, message):
    opt = og.SGD(param := ones(xp, (4, 3)), 1)
    opt.step(og.Masked(ones(xp, (4, 3)), xp.ones(4, bool)))
    before = everything(opt)
    with pytest.raises((TypeError, ValueError), match=message):
        opt.step(og.Masked(*make(xp, param)))
    assert everything(opt) == before


def test_int8_state_needs_rows_of_whole_scales():
    with pytest.raises(ValueError, match="masked rows of a multiple of 16 elements with int8 state, found 45"):
        og.Adam(np.ones((2, 45), "float32"), state_dtype="int8").step(og.Masked(np.ones((2, 45)), np.ones(2, bool)))


def test_a_bound_masked_step_is_two_launches_and_moves_what_is_visible(cupy, trace):
    def work(grad):
        opt = og.Adam(ones(cupy, (20_000, 45)), grads=grad)
        opt.step()
        with trace() as counts:
            opt.step()
        return counts

    grad = ones(cupy, (20_000, 45))
    dense, masked = work(grad), work(og.Masked(grad, cupy.asarray(masks_of(20_000)[1])))
    assert (len(masked.launches), masked.syncs, masked.uploads, masked.allocated_bytes) == (2, 0, 0, 0)
    assert masked.bytes_moved < 0.2 * dense.bytes_moved


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "uint32", "uint64"])
@pytest.mark.parametrize("unique", [False, True])
def test_rows_take_indices_of_any_integer_dtype_and_shape(xp, dtype, unique):
    top = 127 if dtype == "int8" else 255
    for indices in (
        np.array([[top, 3, 0], [7, 9, 100]], dtype),
        np.array([[top, 3, 0], [7, 9, 100]], dtype).T,
        np.array(top, dtype),
    ):
        table, values = xp.zeros((256, 2), "float32"), normal(np.random.default_rng(0), (*indices.shape, 2))
        og.SGD(table, 1, zero_grad=True).step(rows := og.Rows(xp.asarray(indices), xp.array(values), unique))
        assert (host(table)[indices] == -values).all()
        assert (np.count_nonzero(host(table)), host(rows.values).any()) == (values.size, False)


def test_a_negative_narrow_index_is_no_large_one(xp):
    opt, grad = og.SGD(table := xp.zeros((256, 1)), 1), (xp.array([-1], "int8"), xp.ones((1, 1)))
    opt.step(og.Rows(*grad, unique=True))
    with pytest.raises(IndexError, match="found -1"):
        opt.step(og.Rows(*grad))
    assert not host(table).any()
