"""`lr_mult` and `bounds` as arrays and by key."""

import copy
import json

import numpy as np
import pytest

import optim_gpu as og
from optim_gpu.arrays.dtypes import named

from ..model import Model
from ..support import LAYOUTS, Placed, assert_follows, everything, host, normal, ones
from ..table import CASES, DECOUPLED, every_rule

SHAPE = (6, 5, 8)


def follow(xp, case, place, shapes, dtype="float32", param_layout="c"):
    """Three steps with a rate and two bounds of these shapes, beside the model."""
    rng = np.random.default_rng(0)
    values = normal(rng, SHAPE, dtype)
    rate, low, high = (sign * rng.random(shape).astype(dtype) for sign, shape in zip((2, -1, 1), shapes, strict=True))
    placed, model = (
        Placed(xp, values, **LAYOUTS[param_layout]),
        Model(case.but(lr_mult=rate, bounds=(low, high)), values),
    )
    opt = case.optimizer(placed.array, lr_mult=place(rate), bounds=(place(low), place(high)))
    for _ in range(3):
        opt.step(xp.asarray(grad := normal(rng, SHAPE, dtype)))
        model.step(grad)
    assert_follows(model, placed.read(), {name: host(x) for name, x in opt.state[0].items()})


@every_rule
@pytest.mark.sampled("AdamW|LAMB", ci=None)
def test_every_rule_takes_a_rate_and_bounds_for_each_element(xp, case):
    follow(xp, case.but(lr=0.1, **DECOUPLED if case.elementwise else {}), xp.asarray, [SHAPE] * 3)


@pytest.mark.kernel_family
@pytest.mark.parametrize("shapes", [[(8,), (6, 1, 1), (5, 1)], [(1,), (1, 1, 1), (6, 1, 8)]])
def test_they_broadcast(xp, shapes):
    follow(xp, CASES["adamw"].but(lr=0.1), xp.asarray, shapes)


@pytest.mark.parametrize("layout", [x for x in LAYOUTS if x != "misaligned"])
def test_they_have_any_layout_beside_any_weights(xp, layout):
    case = CASES["adamw"].but(lr=0.1)
    follow(xp, case, lambda values: Placed(xp, values, **LAYOUTS[layout]).array, [SHAPE] * 3)
    follow(xp, case, xp.asarray, [SHAPE] * 3, param_layout=layout)


@pytest.mark.sampled("int8")
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("bfloat16", {"state_dtype": "int8"}),
        ("float16", {"rounding": "stochastic"}),
        ("float32", {}),
        ("complex64", {}),
    ],
    ids=["int8", "stochastic", "float32", "complex"],
)
def test_equal_elements_give_the_bits_of_a_number_in_every_format(xp, dtype, options):
    """Wider bounds are rounded inward, as numbers are. A power of two as the rate rounds nothing."""
    if dtype == "bfloat16":
        pytest.importorskip("ml_dtypes")
    bounds, results = (None, None) if dtype == "complex64" else (-0.3, 0.7), []
    for spread in (lambda x: x, lambda x: x and xp.full((9, 32), x)):
        rng = np.random.default_rng(0)
        param = xp.asarray(normal(rng, (9, 32), named(dtype)))
        own = {"bounds": tuple(map(spread, bounds))} if any(bounds) else {}
        opt = og.AdamW(param, 0.25, lr_mult=spread(0.5), **own, **options)
        for _ in range(3):
            opt.step(xp.asarray(normal(rng, (9, 32), named(dtype))))
        results.append((host(param).tobytes(), everything(opt)[1]["state"]))
    assert results[0] == results[1]


def test_they_go_with_rows_and_masks(xp):
    rate, high = xp.arange(4.0)[:, None], xp.array([2.5, 9])
    for grad in (og.Rows(xp.array([3, 1]), -xp.ones((2, 2))), og.Masked(-xp.ones((4, 2)), xp.arange(4) % 2 == 1)):
        og.SGD(param := xp.zeros((4, 2)), 1, lr_mult=rate, bounds=(None, high)).step(grad)
        assert host(param).tolist() == [[0, 0], [1, 1], [0, 0], [2.5, 3]]


def test_dicts_span_groups_mix_numbers_and_arrays_and_may_be_edited(xp):
    params = {name: xp.zeros(2) for name in "abc"}
    rate, groups = xp.array([1.0, 2.0]), [{"params": {name: params[name] for name in names}} for names in ("ab", "c")]
    opt = og.SGD(groups, 1, lr_mult={"a": rate, "c": 3}, bounds=({"b": -0.5, "c": xp.array([-9.0, -1])}, None))

    def step():
        opt.step([xp.ones(2)] * 3)
        return [host(each).tolist() for each in params.values()]

    assert step() == [[-1, -2], [-0.5, -0.5], [-3, -1]]
    rate *= 2
    opt.param_groups[0]["bounds"][0].update(a=-5, b=None)
    assert step() == [[-3, -5], [-1.5, -1.5], [-6, -1]]
    opt.param_groups[0]["lr_mult"].update(a=0, b=rate)
    for group in opt.param_groups:
        group["bounds"] = None
    assert step() == [[-3, -5], [-3.5, -5.5], [-9, -4]]


def test_a_function_takes_arrays_also_after_calls_with_numbers(xp):
    params = [xp.zeros(2), xp.zeros((1, 2))]
    for lr_mult in (1.0, 1.0, xp.array([1.0, 2.0])):
        og.sgd_step(params[0], xp.ones(2), lr=1, lr_mult=lr_mult)
    og.sgd_step(params, [xp.ones(2), xp.ones((1, 2))], lr=1, bounds=(xp.array([-9, -0.5]), None))
    assert [host(each).tolist() for each in params] == [[-4, -0.5], [[-1, -0.5]]]
    with pytest.raises(ValueError, match="overlaps lr_mult"):
        og.sgd_step(weights := xp.ones(2), xp.ones(2), lr_mult=weights)


BAD = {
    "shape": (
        lambda xp: {"lr_mult": xp.ones(4)},
        r"lr_mult of parameter 'w': expected a shape that broadcasts to \(4, 3\)",
    ),
    "rank": (lambda xp: {"bounds": (xp.ones((1, 4, 3)), None)}, r"bounds\[0\] of parameter 'w': expected a shape"),
    "integers": (lambda xp: {"lr_mult": xp.ones(3, int)}, "found int64"),
    "complex": (lambda xp: {"lr_mult": xp.ones(3, complex)}, "expected a real dtype"),
    "negative": (lambda xp: {"lr_mult": {"w": xp.array([1, -1.0, 1])}}, "finite numbers >= 0; found 1 that"),
    "nan": (lambda xp: {"bounds": (None, xp.array([1, np.nan, 1]))}, "low <= high"),
    "crossed": (lambda xp: {"bounds": (xp.arange(3.0), xp.ones((4, 1)))}, "low <= high .* found 4 that"),
    "above a number": (lambda xp: {"bounds": ({"w": xp.arange(3.0)}, 1)}, "low <= high"),
    "crossed numbers": (lambda xp: {"bounds": ({"w": 2}, {"w": 1})}, "bounds of parameter 'w': expected low <= high"),
    "key": (lambda xp: {"bounds": ({"x": 0}, None)}, "bounds: expected a parameter of this optimizer, found 'x'"),
    "outside": (lambda xp: {"bounds": {"w": (0, 1)}}, "Dicts go inside the pair"),
}


@pytest.mark.parametrize(("options", "message"), BAD.values(), ids=BAD.keys())
def test_a_bad_one_is_refused_where_it_is_given(xp, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        og.SGD({"w": ones(xp, (4, 3))}, **options(xp))
    before = everything(opt := og.SGD({"w": ones(xp, (4, 3))}))
    with pytest.raises((TypeError, ValueError), match=message):
        setattr(opt, *options(xp).popitem())
    assert everything(opt) == before


def test_an_array_that_is_written_or_resized_is_refused_at_the_step():
    opt = og.SGD(param := np.ones(3), lr_mult=(rate := np.ones(3)))
    opt.step(np.ones(3))
    opt.lr_mult = param
    with pytest.raises(ValueError, match="overlaps lr_mult of parameter 0"):
        opt.step(np.ones(3))
    opt.lr_mult = rate
    opt.step(np.ones(3))
    rate.resize(2, refcheck=False)
    with pytest.raises(ValueError, match="broadcast"):
        opt.step(np.ones(3))


def test_arrays_stay_the_callers_through_checkpoints_and_numbers_are_saved(xp, tmp_path):
    pytest.importorskip("safetensors")

    def make(**options):
        return og.SGD([xp.zeros(2), xp.zeros(2)], 1, **options)

    saved = make(lr_mult=xp.array([1.0, 2.0]), bounds=({0: -0.5}, {1: np.inf}))
    saved.save(path := tmp_path / "saved")
    (opt := make(lr_mult=xp.array([2.0, 4.0]))).load(path)
    for each, expected in ((opt, [-2, -4]), (copy.deepcopy(saved), [-1, -2])):
        each.step([xp.ones(2)] * 2)
        assert [host(param).tolist() for param in each.param_groups[0]["params"]] == [[-0.5, -0.5], expected]
    with pytest.warns(UserWarning, match="arrays for lr_mult"):
        (plain := make()).load(path)
    with pytest.raises(TypeError, match="lr_mult: expected numbers, which can be written down"):
        saved.config()
    again = og.from_config(json.loads(json.dumps(plain.config())), [xp.zeros(2), xp.zeros(2)])
    assert again.bounds == ({0: -0.5}, {1: np.inf})


def test_a_rate_for_each_element_moves_the_least_bytes_in_words(cupy, trace):
    opt = og.Adam(ones(cupy, 1 << 18), grads=ones(cupy, 1 << 18), lr_mult=ones(cupy, 1 << 18))
    opt.step()
    with trace() as counts:
        opt.step()
    assert (len(counts.launches), counts.syncs, counts.launches[1].spilled_bytes) == (2, 0, 0)
    assert (
        32 << 18 <= sum(x.bytes_in_16_byte_accesses for x in counts.launches) <= counts.bytes_moved <= 1.03 * (32 << 18)
    )


@pytest.mark.parametrize(("size", "shape"), [(4, ()), (4, (1,)), (1, (1,))])
def test_one_rate_serves_both_parts_of_all_complex_weights(xp, size, shape):
    rate = xp.array([2.0, 7, 7, 7, 7, 7, 7, 7], "float32")[:1].reshape(shape)
    og.SGD(param := xp.zeros(size, "complex64"), 1, lr_mult=rate).step(xp.full(size, 1 + 1j, "complex64"))
    assert (host(param) == -2 - 2j).all()
