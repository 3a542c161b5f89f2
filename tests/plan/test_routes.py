"""Arrays large enough for tiles and shared memory give the bits that plain ones do, and touch nothing beside them."""

import numpy as np
import pytest

import optim_gpu as og

from ..support import Placed, everything, normal

bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
FORMATS = {
    "float32": ("float32", {}),
    "float64": ("float64", {}),
    "compensated": ("float16", {}),
    "stochastic": (bfloat16, {"rounding": "stochastic", "state_dtype": "bfloat16"}),
    "int8": (bfloat16, {"state_dtype": "int8"}),
    "float32-int8": ("float32", {"state_dtype": "int8", "ema_decay": 0.5}),
}
every_format = pytest.mark.parametrize(("dtype", "options"), FORMATS.values(), ids=FORMATS.keys())
TURNED, LAST = {"order": (1, 0)}, {"order": (0, 2, 3, 1)}
#: A shape, and how the weights and the gradient lie. `shift` is in elements, and `offset` in bytes.
PLACES = [
    *(((size,), {"shift": a}, {"shift": b}) for size in (5, 256, 4099, 6144) for a, b in ((0, 1), (3, 0), (5, 5))),
    ((4099,), {}, {"offset": 1}),
    *((shape, {}, TURNED) for shape in [(16, 64), (70, 192), (33, 201), (501, 9), (300, 72), (17, 127), (3, 999)]),
    ((70, 200), TURNED, {}),
    ((70, 200), {"steps": (2, 1)}, TURNED | {"shift": 1}),
    ((70, 200), {}, TURNED | {"offset": 1}),
    ((70, 200), {"steps": (-2, 1)}, {"steps": (3, 1)}),
    ((70, 200), {}, {"steps": (1, 2)}),
    ((3, 21, 130), {}, {"order": (0, 2, 1)}),
    *((shape, *pair) for shape in [(9, 64, 3, 3), (21, 3, 7, 7)] for pair in ((LAST, LAST), (LAST, {}), ({}, LAST))),
]


def placed(xp, values, shift=0, offset=0, **others):
    return Placed(xp, values, offset=offset + shift * values.itemsize, **others)


def two_steps(xp, dtype, options, places, sparse=lambda values: values):
    rng = np.random.default_rng(0)
    params = [placed(xp, normal(rng, shape, dtype), **where) for shape, where, _ in places]
    opt = og.Adam([each.array for each in params], 0.1, zero_grad=True, **options)
    for _ in range(2):
        grads = [placed(xp, normal(rng, shape, dtype), **where) for shape, _, where in places]
        opt.step([sparse(each.array) for each in grads])
    return [each.read().tobytes() for each in params], everything(opt)[1], [each.read() for each in grads]


@pytest.mark.kernel_family
@every_format
@pytest.mark.sampled("cuda-(float32|stochastic|int8)$")
def test_the_bits_do_not_depend_on_where_the_arrays_lie(xp, dtype, options):
    *found, grads = two_steps(xp, dtype, options, PLACES)
    *expected, _ = two_steps(xp, dtype, options, [(shape, {}, {}) for shape, _, _ in PLACES])
    assert [place for place, a, b in zip(PLACES, found[0], expected[0], strict=True) if a != b] == []
    assert found == expected
    assert not any(grad.any() for grad in grads)


@every_format
@pytest.mark.sampled("cuda-(float32|int8)$")
def test_nor_do_those_of_rows(xp, dtype, options):
    """Each gradient has all the rows, backwards, and one of them is passed over."""
    places = [((90, 48), {}, {}), ((90, 48), {"shift": 1}, {}), ((90, 48), {"steps": (2, 1)}, {"shift": 3})]
    places += [((3, 4112), {}, {"steps": (-1, 1)}), ((90, 48), TURNED, {}), ((9, 16, 3, 3), LAST, LAST)]

    def sparse(values):
        return og.Rows(xp.arange(len(values), 0, -1), values, unique=True)

    *found, _ = two_steps(xp, dtype, options, places, sparse)
    *expected, _ = two_steps(xp, dtype, options, [(shape, {"offset": 1}, {}) for shape, _, _ in places], sparse)
    assert found == expected


@pytest.mark.kernel_family
@pytest.mark.parametrize("given", ["options", "mask", "both"])
@pytest.mark.parametrize("name", ["float32", "float64", "compensated", "stochastic"])
@pytest.mark.sampled("cuda-float32-both", ci="float32-options|stochastic-both|float64-mask")
def test_nor_do_those_of_runs_that_span_rows(xp, name, given):
    """Shifted arrays are stepped one element at a time. A hidden row's NaN stays out of the weights and the state."""
    (dtype, options), shapes = FORMATS[name], [(4099, 1), (1367, 3), (101, 45), (3, 2051), (1, 7), (1, 3), (70, 5, 3)]

    def stepped(shift):
        rng = np.random.default_rng(0)
        params = [placed(xp, normal(rng, shape, dtype), shift) for shape in shapes]
        arrays = {}
        if given != "mask":
            rows = [rng.random((shape[0], *[1] * (len(shape) - 1))) for shape in shapes]
            arrays["lr_mult"] = {key: xp.array(each, "float32") for key, each in enumerate(rows)}
            lows = [-rng.random(shape[key % 2 :]) for key, shape in enumerate(shapes)]  # by element or by column
            arrays["bounds"] = {key: xp.array(each, "float32") for key, each in enumerate(lows)}, None
        opt = og.Adam([each.array for each in params], 0.1, zero_grad=True, **options, **arrays)
        for share in (0.5, 0.1):
            masks = [(rng.random(shape[0]) < share) | (given == "options") for shape in shapes]
            values = [normal(rng, shape, dtype) for shape in shapes]
            for each, mask in zip(values, masks, strict=True):
                each[~mask] = np.nan
            grads = [placed(xp, each, shift) for each in values]
            pairs = [(grad.array, xp.array(mask)) for grad, mask in zip(grads, masks, strict=True)]
            opt.step([grad if given == "options" else og.Masked(grad, mask) for grad, mask in pairs])
            assert not any(grad.read().any() for grad in grads)
        assert not any(np.isnan(each.read()).any() for each in params)
        return [each.read().tobytes() for each in params], everything(opt)[1]

    assert stepped(0) == stepped(1)


@pytest.mark.parametrize("masked", [False, True])
def test_a_skipped_first_step_follows_no_route_that_its_memory_held_before(cupy, monkeypatch, masked):
    monkeypatch.setattr(cupy, "empty", lambda shape, dtype: cupy.full(shape, 0x3FFFFFFF3FFFFFFF, "int64").astype(dtype))
    param, grad = cupy.ones((8, 3), "float32"), cupy.full((8, 3), np.inf, "float32")
    opt = og.SGD(param, lr_mult=1 if masked else cupy.ones((8, 1), "float32"), skip_nonfinite=True)
    opt.step(og.Masked(grad, cupy.ones(8, bool)) if masked else grad)
    assert opt.skipped
    assert (param == 1).all()


@pytest.mark.parametrize(("rule", "dtype"), [("Adam", "float32"), ("SGD", bfloat16), ("LAMB", "float16")])
def test_a_float64_gradient_beside_int8_gives_the_bits_of_a_float32_one(xp, rule, dtype):
    """On a GPU, a run then has two elements, and a word of codes two bytes."""

    def stepped(grad_dtype):
        rng, places = np.random.default_rng(0), [((2,), {}), ((4099,), {}), ((70, 200), TURNED)]
        params = [placed(xp, normal(rng, shape, dtype)) for shape, _ in places]
        opt = getattr(og, rule)([each.array for each in params], 0.1, state_dtype="int8")
        opt.step([placed(xp, normal(rng, shape).astype(grad_dtype), **where).array for shape, where in places])
        return [each.read().tobytes() for each in params], everything(opt)[1]

    assert stepped("float64") == stepped("float32")
