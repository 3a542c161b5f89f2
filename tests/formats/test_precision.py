"""16-bit weights and compact state in whole steps."""

import copy

import numpy as np
import pytest

import optim_gpu as og
from bench.harness.measure import peak_bytes

from ..support import LAYOUTS, Placed, everything, host, normal
from ..table import AROUND, CASES, every_rule

pytestmark = pytest.mark.filterwarnings("ignore:.*the saved options replace")  # test_load_options.py tests it.

bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
FORMATS = {
    "compensated": (bfloat16, {}),
    "int8": (bfloat16, {"state_dtype": "int8"}),
    "stochastic": ("float16", {"rounding": "stochastic", "state_dtype": "bfloat16"}),
}
every_format = pytest.mark.parametrize(("dtype", "options"), FORMATS.values(), ids=FORMATS.keys())


def full(xp, shape, value, dtype=bfloat16):
    return xp.asarray(np.full(shape, value, dtype))


def wide(array):
    return host(array).astype("float32")


def train(xp, case, dtype, layouts=("c",), steps=12, grad_dtype=bfloat16):
    """With every shared option, and a skipped step. The values are exact in both 16-bit types."""
    rng = np.random.default_rng(0)

    def draw(dtype, layout, scale):
        values = normal(rng, (3, 9, 11)).astype(bfloat16).astype("float32") * scale
        return Placed(xp, np.where(abs(values) < 1e-3, 1, values).astype(dtype), **LAYOUTS[layout])

    params = [draw(dtype, layout, 1) for layout in layouts]
    opt = case.but(**AROUND | case.options).optimizer(
        [each.array for each in params], zero_grad=True, skip_nonfinite=True
    )
    for step in range(steps):
        grads = [draw(grad_dtype, layout, np.inf if step == 1 else 8) for layout in layouts]
        opt.step([grad.array for grad in grads])
        assert not any(grad.read().any() for grad in grads)
    assert all(np.isfinite(param.read()).all() for param in params)
    return opt


@every_rule
@pytest.mark.sampled("LAMB", ci=None)
def test_compensated_weights_follow_the_float32_run_exactly(xp, case):
    exact, narrow = train(xp, case, "float32", grad_dtype="float32"), train(xp, case, bfloat16)
    assert host(narrow.full_precision(0)).tobytes() == host(exact.full_precision(0)).tobytes()
    for name in (*case.states, "ema"):
        assert host(narrow.state[0][name]).tobytes() == host(exact.state[0][name]).tobytes()


@every_rule
@pytest.mark.sampled("Adagrad", ci=None)
def test_int8_state_stays_near_the_float32_run(xp, case):
    start = wide(train(np, case, "float32", steps=0).full_precision(0)).clip(*AROUND["bounds"])
    exact = train(np, case.but(lr=0.01), "float32").full_precision(0)
    found = host(train(xp, case.but(lr=0.01, state_dtype="int8"), bfloat16).full_precision(0))
    # A level is at most 1/8 wide here, and the remainder's 2^-15. Lion turns a small error into a whole step.
    share = 1 / 4 if case.rule == "Lion" else 1 / 16
    assert np.linalg.norm(found - exact) < share * np.linalg.norm(exact - start) + 2.0**-15 * np.linalg.norm(exact)


@every_format
@pytest.mark.parametrize("name", ["adam-all", "lamb-all"])
@pytest.mark.sampled("adam-all-stochastic", ci="adam-all-int8")
def test_the_bits_do_not_depend_on_the_layout(xp, name, dtype, options):
    """No norm is clipped, which would follow the memory order. LAMB's does so too, unless its state is int8."""
    case = CASES[name].but(**options, clip_norm=None)
    layouts = ["c", "gaps", "offset", "misaligned", *["permuted"] * (case.elementwise or "int8" in options.values())]
    results = [everything(train(xp, case, dtype, [each], 4)) for each in layouts]
    assert all(result == results[0] for result in results)


@every_format
@pytest.mark.sampled("int8")
def test_a_resumed_run_has_the_same_bits_in_any_order_of_names(xp, dtype, options, tmp_path):
    pytest.importorskip("safetensors")
    grads = normal(np.random.default_rng(0), (5, 2, 37, 3))

    def run(stop):
        params = {"a": full(xp, (37, 3), 1, dtype), "b": full(xp, (3, 37), 1, dtype).T}
        opt = og.AdamW(params, 0.01, seed=3, **options)
        for step, (a, b) in enumerate(grads):
            if step == stop:
                opt.save(tmp_path / "opt")
                # The options, formats included, come from the file.
                other = og.AdamW({name: array.copy() for name, array in reversed(params.items())}, rounding="nearest")
                other.step({name: full(xp, (37, 3), 0) for name in "ab"})
                for array, saved in zip(other.param_groups[0]["params"], reversed(params.values()), strict=True):
                    array[...] = saved
                other.load(tmp_path / "opt")
                opt = copy.deepcopy(other)
            opt.step({"a": xp.asarray(a), "b": xp.asarray(b)})
        return [host(opt.full_precision(key, name)).tobytes() for key in "ab" for name in (None, "exp_avg_sq")]

    assert run(None) == run(0) == run(3)


@every_format
@pytest.mark.sampled("int8")
def test_rows_step_as_a_dense_gradient_would(xp, dtype, options):
    rng, indices = np.random.default_rng(0), np.array([7, 2, 7, 9])
    values, start = normal(rng, (4, 2, 24)).astype(dtype), normal(rng, (10, 2, 24)).astype(dtype)
    dense = np.zeros(start.shape, "float32")
    np.add.at(dense, indices, values.astype("float32"))
    sparse, whole = (og.Adam(xp.array(start), 0.1, **options) for _ in range(2))
    for _ in range(3):
        sparse.step(og.Rows(xp.asarray(indices), xp.asarray(values)))
        whole.step(xp.asarray(dense))
    assert everything(sparse) == everything(whole)


@pytest.mark.usefixtures("native")
@every_format
def test_the_bits_do_not_depend_on_the_threads(dtype, options):
    grad, results = normal(np.random.default_rng(0), 1_000_003), []
    for threads in (1, 3, None):
        og.set_num_threads(threads)
        (opt := og.Adam(np.ones(len(grad), dtype), **options)).step(grad)
        results.append(everything(opt))
    assert results[0] == results[1] == results[2]


def test_a_function_rounds_as_a_class_does(xp):
    options, rng = {"lr": 0.5, "momentum": 0.5, "rounding": "stochastic", "seed": 9}, np.random.default_rng(0)
    opt = og.SGD([full(xp, 5000, 1), full(xp, 7, 1)], state_dtype=bfloat16, **options)
    params, buffers, alone = ([full(xp, size, 1) for size in sizes] for sizes in [(5000, 7), (5000, 7), (5000, 5000)])
    for step in (1, 2, 3):
        opt.step(grads := [xp.asarray(normal(rng, size)) for size in (5000, 7)])
        og.sgd_step(params, grads, buffers, step=step, **options)
        og.sgd_step(alone[0], grads[0], alone[1], step=step, **options)
    expected = [*opt.param_groups[0]["params"], *(opt.state[key]["momentum_buffer"] for key in (0, 1))]
    for found, each in zip([*params, *buffers, *alone], [*expected, *expected[::2]], strict=True):
        assert host(found).tobytes() == host(each).tobytes()


@every_rule
def test_eps_does_not_underflow_in_float16(case):
    case.optimizer(param := full(np, 3, 1, "float16"), weight_decay=0).step(np.zeros(3, "float16"))
    assert (param == 1).all()


def test_state_has_float32s_range(xp):
    grad = np.float16([300, 1e-3])
    (opt := og.Adam(full(xp, 2, 1, "float16"))).step(xp.asarray(grad))
    assert host(opt.state[0]["exp_avg_sq"]) == pytest.approx(1e-3 * grad.astype(float) ** 2, rel=3e-7)
    (other := og.Adam(full(xp, 2, 1, "float16"))).load_state_dict(opt.state_dict())
    assert everything(other)[1] == everything(opt)[1]


def long_run(xp, opt, steps):
    """Steps are many and the arrays small, so a GPU replays one."""
    opt.step()
    if xp is np:
        step = opt.step
    else:
        with xp.cuda.Stream(non_blocking=True) as stream:
            xp.cuda.Device().synchronize()
            stream.begin_capture()
            opt.step()
            step = stream.end_capture().launch
    for _ in range(steps - 1):
        step()


@pytest.mark.parametrize(
    ("options", "size", "spread"),
    [({}, 16, 0), ({"state_dtype": "int8"}, 1024, 2.5e-4), ({"rounding": "stochastic"}, 4096, 6.3e-3)],
    ids=["compensated", "int8", "stochastic"],
)
def test_weight_decay_is_not_lost(xp, options, size, spread):
    """`spread` is one weight's deviation: the root of the distance that it falls, times its grid's width."""
    opt = og.AdamW(full(xp, size, 1), 1e-3, grads=full(xp, size, 0), **options)
    long_run(xp, opt, 1000)
    assert host(opt.full_precision(0)).mean(dtype=float) == pytest.approx(0.99005, abs=3e-5 + 4 * spread / size**0.5)


@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
@pytest.mark.parametrize("neighbour", [0, 1])
@pytest.mark.sampled("1-int8")
def test_second_moments_decay(xp, state_dtype, neighbour):
    grad = np.tile(np.float32([neighbour] + [0] * 15), 16)
    opt = og.RMSprop(
        full(xp, 256, 1), 0, rho=0.999, initial_accumulator_value=1, state_dtype=state_dtype, grads=xp.array(grad)
    )
    long_run(xp, opt, 5000)
    assert host(opt.full_precision(0, "square_avg"))[grad == 0].mean() == pytest.approx(0.0067, rel=0.15)


@pytest.mark.parametrize("outlier", [1, 1e15, 1e30, np.inf, np.nan, pytest.param(-np.nan, id="-nan")])
def test_no_neighbour_makes_a_step_much_larger(xp, outlier):
    rng, scales = np.random.default_rng(0), np.tile(np.geomspace(1e-6, 1, 16), 20)
    compact, exact = (og.Adam(xp.zeros(320, "float32"), 1, state_dtype=kind) for kind in ("int8", None))
    others, largest = np.arange(320) % 16 != 15, []
    for opt in (compact, exact):
        rng, (param,), steps = np.random.default_rng(0), opt.param_groups[0]["params"], []
        for step in range(60):
            param.fill(0)
            opt.step(xp.asarray(np.float32(rng.standard_normal(320) * np.where(others | (step != 9), scales, outlier))))
            steps.append(abs(host(param))[others].max())
        largest.append(np.array(steps))
    assert (largest[0] < np.maximum(1.5 * largest[1], 1)).all()


@pytest.mark.parametrize("outlier", [1e21, 1e30, -np.nan])
def test_neither_does_one_among_steady_gradients(xp, outlier):
    """Their first moments have no sign, like second ones."""
    grad, opt = np.geomspace(1e-6, 1, 16, dtype="float32"), og.Adam(xp.zeros(16, "float32"), 1, state_dtype="int8")
    opt.step(xp.asarray(np.float32([*grad[:-1], outlier])))
    opt.step(xp.asarray(grad))
    assert host(opt.full_precision(0))[:-1] == pytest.approx(-2, abs=1)


@pytest.mark.parametrize("options", [{}, {"state_dtype": "int8"}])
@pytest.mark.parametrize("dtype", [bfloat16, "float16"])
@pytest.mark.sampled("float16-options0")
def test_the_run_goes_on_from_edited_weights(xp, dtype, options):
    opt = og.SGD(param := full(xp, 4, 1, dtype), lr=1, **options)
    opt.step(full(xp, 4, 2.0**-13, "float32"))
    assert host(opt.state[0]["remainder"]).all()
    param[...] = xp.asarray(np.array([0, -0.0, 3, np.inf], dtype))
    opt.step(xp.zeros(4, "float32"))
    assert wide(param).tolist() == [0, 0, 3, np.inf]
    assert host(opt.full_precision(0)) == pytest.approx([0, 0, 3, np.inf], abs=2.0**-10)


@pytest.mark.parametrize("rounding", ["compensated", "stochastic", "nearest"])
@pytest.mark.parametrize(
    ("dtype", "low", "high"), [(bfloat16, -0.099609375, 0.69921875), ("float16", -0.0999755859375, 0.69970703125)]
)
@pytest.mark.sampled("float16.*stochastic")
def test_bounds_are_rounded_inward(xp, rounding, dtype, low, high):
    og.SGD(param := full(xp, 200, 0, dtype), 1, bounds=(-0.1, 0.7), rounding=rounding).step(
        xp.asarray([9.0, -9.0] * 100)
    )
    assert {*wide(param).tolist()} == {low, high}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.sampled("float64", ci=None)
def test_wide_weights_take_narrow_gradients(xp, dtype):
    opt = og.SGD([xp.zeros(41, dtype), xp.zeros((), dtype)], 1, clip_norm=100, rounding="stochastic")
    opt.step([full(xp, 41, 0.5, "float16"), bfloat16(2)])
    assert [host(opt.full_precision(key)).min() for key in (0, 1)] == [-0.5, -2]
    assert (list(opt.state[0]), opt.full_precision(0).dtype) == (["step"], dtype)


def test_assigning_floats_to_int8_state_encodes_them(xp):
    (opt := og.Adam(full(xp, (5, 7), 1), state_dtype="int8")).step(full(xp, (5, 7), 1))
    opt.state[0]["exp_avg"] = values = xp.asarray(np.linspace(-4, 4, 35).reshape(5, 7))
    assert host(opt.full_precision(0, "exp_avg")) == pytest.approx(host(values), rel=1 / 32)
    with pytest.raises(TypeError, match="expected dtype int8"):
        opt.state[0]["remainder"] = values


def test_a_remainder_does_not_count_as_the_buffers_first_use(xp):
    opt = og.SGD(param := full(xp, 3, 0), 1, momentum=lambda step: 0.9 * step, dampening=0.5)
    for _ in range(2):
        opt.step(full(xp, 3, 1))
    assert (wide(param) == -2).all()


@pytest.mark.parametrize(("rounding", "most"), [("compensated", 7.3), ("stochastic", 6.3)])
def test_the_bytes_that_a_parameter_takes(rounding, most):
    (opt := og.AdamW(param := full(np, 4096, 1), rounding=rounding, state_dtype="int8")).step(param.copy())
    assert 2 * param.nbytes + sum(np.asarray(x).nbytes for x in opt.state[0].values()) <= most * param.size


def test_configurations_spell_the_formats():
    opt = og.create("adam", full(np, 2, 1), "State Dtype = INT8 | rounding=Stochastic | seed=18446744073709551615")
    assert [opt.config()[name] for name in ("state_dtype", "rounding", "seed")] == ["int8", "stochastic", 2**64 - 1]
    assert og.from_config(opt.config(), full(np, 2, 1)).config() == opt.config()


def test_refusals():
    p, g, m, v, wide_m = (*(full(np, (4, 3), 1) for _ in range(4)), np.ones((4, 3), "float32"))
    edited = og.Adam(p)
    edited.param_groups[0]["state_dtype"] = "int8"
    for message, call in [
        ("rounding: expected 'compensated', ", lambda: og.Adam(p, rounding="up")),
        ("state_dtype: expected 'float32', ", lambda: og.Adam(p, state_dtype=np.float16)),
        ("state_dtype: .*parameter 0, which is float64", lambda: og.Adam(np.ones(1), state_dtype="int8")),
        ("state_dtype: .*complex64", lambda: og.Adam(np.ones(1, "complex64"), state_dtype="bfloat16")),
        ("state_dtype: expected it to stay None", lambda: edited.step(g)),
        ("seed: expected an integer", lambda: og.Adam(p, seed=-1)),
        ("seed: .*whole optimizer", lambda: og.Adam([{"params": p, "seed": 0}])),
        ("multiple of 16 .* found 3", lambda: og.Adam(p, state_dtype="int8").step(og.Rows(np.arange(4), g))),
        ("rounding: .*in a class", lambda: og.sgd_step(p, g, rounding="compensated")),
        ("state_dtype: .*in a class", lambda: og.sgd_step(p, g, state_dtype="int8")),
        ("step: .*stochastic", lambda: og.sgd_step(p, g, rounding="stochastic")),
        ("step: .*stochastic", lambda: og.adadelta_step(p, g, m, v)),
        ("square_avg: expected dtype bfloat16", lambda: og.adadelta_step(p, g, wide_m, v, step=1)),
        ("sum: expected dtype bfloat16", lambda: og.adagrad_step(p, g, wide_m, step=1, state_dtype="bfloat16")),
        ("sum: expected dtype float32", lambda: og.adagrad_step(p, g, m.astype("float16"))),
        ("ema: expected dtype float32", lambda: og.sgd_step(p, g, ema=m, ema_decay=0.5)),
        ("bounds: .*finite bfloat16", lambda: og.SGD(p, bounds=(1.001, 1.002))),
        ("key: .*found 1", lambda: edited.full_precision(1)),
        ("name: .*found 'exp_avg'", lambda: edited.full_precision(0, "exp_avg")),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    assert (p == 1).all()


def test_rows_of_an_empty_table_are_passed_over(xp):
    opt = og.Adam(full(xp, (0, 16), 1), state_dtype="int8")
    opt.step(og.Rows(xp.array([1]), full(xp, (1, 16), 1), unique=True))
    assert opt.state[0]["step"] == 1


def test_a_checkpoint_whose_codes_lack_their_scales_is_refused():
    (opt := og.Adam(full(np, 3, 1), state_dtype="int8")).step(full(np, 3, 1))
    del (saved := opt.state_dict())["state"][0]["exp_avg_scale"]
    with pytest.raises(ValueError, match="expected a whole state"):
        opt.load_state_dict(saved)


def test_converting_int8_state_takes_little_memory():
    size = 1 << 20
    opt = og.SGD(np.ones(size, "float32"), momentum=0.9, state_dtype="int8")
    opt.step(values := np.linspace(1, 2, size, dtype="float32"))
    assert peak_bytes(lambda: opt.state[0].__setitem__("momentum_buffer", values)) < 10 * size
    assert peak_bytes(lambda: opt.full_precision(0, "momentum_buffer")) < 12 * size
    assert np.allclose(opt.full_precision(0, "momentum_buffer"), values, rtol=2**-8, atol=0)


def test_optimizers_with_one_array_each_need_names_or_seeds_for_their_own_noise():
    def stepped(key="w", **options):
        weights = np.ones(256, bfloat16)
        og.SGD({key: weights}, 2**-9, rounding="stochastic", **options).step(np.ones_like(weights))
        return weights.tobytes()

    assert stepped() == stepped()
    assert len({stepped(), stepped("v"), stepped(seed=1)}) == 3
