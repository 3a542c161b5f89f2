"""Unscaling, skipping, clipping, bounds, the average and zeroing, around every rule."""

import numpy as np
import pytest

import optim_gpu as og

from ..model import Model, reals
from ..support import LAYOUTS, Placed, assert_close, assert_follows, budget, host, normal, ones, ulps
from ..table import AROUND, CASES, every_case, every_rule, halves

STEPS = 12


def norm_of(grads):
    return np.sqrt(sum((reals(grad) ** 2).sum() for grad in grads if grad is not None))


def follow(xp, case, arrays):
    """Step arrays of these dtypes and layouts, with a skipped step and absent gradients, beside the model."""
    rng = np.random.default_rng(0)
    starts = [normal(rng, (3, 5, 7), dtype) for dtype, _ in arrays]
    params = [Placed(xp, start, **LAYOUTS[layout]) for start, (_, layout) in zip(starts, arrays, strict=True)]
    opt = case.optimizer([each.array for each in params], skip_nonfinite=True, zero_grad=True)
    models = [Model(case, start) for start in starts]
    for step in range(STEPS):
        values = [None if (step + at) % 5 == 4 else 8 * normal(rng, (3, 5, 7), d) for at, (d, _) in enumerate(arrays)]
        if skipped := step in (0, 6):
            values[0][1, 2, 3] = np.inf if step else np.nan
        grads = [
            v if v is None else Placed(xp, v, **LAYOUTS[name]) for v, (_, name) in zip(values, arrays, strict=True)
        ]
        opt.step([grad and grad.array for grad in grads])
        assert bool(opt.skipped) == skipped
        assert not any(grad.read().any() for grad in grads if grad)
        if not skipped:
            norm = norm_of(values) / 8
            assert_close(opt.grad_norm, norm)
            for model, grad in zip(models, values, strict=True):
                if grad is not None:
                    model.step(grad, norm)
    for key, (model, param) in enumerate(zip(models, params, strict=True)):
        assert opt.state[key]["step"] == model.t
        assert_follows(model, param.read(), {name: host(x) for name, x in opt.state[key].items()})


@every_case
@pytest.mark.parametrize("scope", ["global", "array"])
@pytest.mark.sampled("sgd-dampened|adam-all|lamb-all")
def test_every_option_at_once(xp, case, scope):
    follow(
        xp, case.but(**AROUND, clip_scope=scope), [("float32", "c"), ("float32", "offset"), ("float32", "misaligned")]
    )


@pytest.mark.kernel_family
@pytest.mark.parametrize("scope", ["global", "array"])
def test_one_norm_spans_dtypes_and_layouts(xp, scope):
    case = CASES["sgd-dampened"].but(**AROUND | {"bounds": None}, clip_scope=scope)
    follow(xp, case, [("float32", "gaps"), ("float64", "fortran"), ("complex128", "reversed"), ("complex64", "c")])


@every_rule
@pytest.mark.parametrize("form", ["direct", "clipped", "list"])
@pytest.mark.sampled("SGD|Adam", ci=None)
def test_functions_take_the_same_options(xp, case, form):
    case = case.but(**AROUND | {"clip_norm": None if form == "direct" else 3})
    rng = np.random.default_rng(0)
    param = xp.array(start := normal(rng, 50))
    model, state = Model(case, start), case.new_state(xp, param) | {"ema": xp.zeros_like(param)}
    model.state["ema"] = start.astype(float)  # A function starts it as the weights, and goes by the formula.
    for step in range(1, STEPS + 1):
        model.step(grad := xp.array(8 * normal(rng, 50)))
        if form == "list" and case.elementwise:
            scale = xp.array([8], "float32")
            case.function([param[:20], param[20:]], [grad[:20], grad[20:]], halves(state), step=step, grad_scale=scale)
        else:
            case.function(param, grad, state, step=step)
    assert_follows(model, param, state)


@pytest.mark.parametrize("option", [name for name in AROUND if name != "ema_decay"])
def test_each_option_changes_the_result_by_far_more_than_the_tolerance(option):
    case, rng = CASES["sgd-dampened"].but(**AROUND), np.random.default_rng(0)
    if option == "grad_scale":  # A norm limit that is reached hides the scale.
        case = case.but(clip_norm=None)
    models = Model(case, start := normal(rng, 105)), Model(case.but(**{option: None}), start)
    for _ in range(STEPS):
        grad = 8 * normal(rng, 105)
        for model in models:
            model.step(grad)
    assert ulps(models[0].param, models[1].param, "float32") > 100 * budget(STEPS)


def test_it_matches_torchs_separate_passes(xp):
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    starts = [normal(rng, size, "float64") for size in (30, 70)]
    params, tensors = [xp.array(start) for start in starts], [torch.tensor(start) for start in starts]
    ours, theirs = og.AdamW(params, 0.1, **AROUND), torch.optim.AdamW(tensors, 0.1)
    for _ in range(STEPS):
        grads = [8 * normal(rng, len(start), "float64") for start in starts]
        ours.step([xp.array(grad) for grad in grads])
        for tensor, grad in zip(tensors, grads, strict=True):
            tensor.grad = torch.tensor(grad) / 8
        assert_close(ours.grad_norm, torch.nn.utils.clip_grad_norm_(tensors, 6).numpy())
        torch.nn.utils.clip_grad_value_(tensors, 0.5)
        theirs.step()
        for tensor in tensors:
            tensor.clamp_(-1.25, 1.5)
    for param, tensor in zip(params, tensors, strict=True):
        assert_close(param, tensor.numpy(), STEPS)


def test_unscaling_comes_before_clipping_and_the_gradient_is_not_written(xp):
    param, grad = xp.zeros(2, "float32"), xp.array([3072, 4096], "float32")
    opt = og.SGD(param, 1, grad_scale=1024, clip_norm=1)
    opt.step(grad)
    assert host(param) == pytest.approx([-0.6, -0.8])
    assert (float(opt.grad_norm), host(grad).tolist()) == (5, [3072, 4096])


def test_a_scale_on_the_device_is_read_at_each_step(xp):
    param, scale = xp.zeros(3, "float32"), xp.array(2, "float64")
    opt = og.SGD(param, 1, grad_scale=scale, grads=ones(xp))
    opt.step()
    scale[...] = 4
    opt.step()
    assert (host(param) == -0.75).all()


@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
def test_a_skipped_step_changes_nothing_but_makes_the_state(xp, bad):
    param, grad = ones(xp), xp.array([1, bad, 1], "float32")
    opt = og.Adam(param, 0.1, skip_nonfinite=True, ema_decay=0.5)
    opt.step(grad)
    found = {name: host(value).tolist() for name, value in opt.state[0].items()}
    assert found == {"step": 0, "exp_avg": [0] * 3, "exp_avg_sq": [0] * 3, "ema": [1] * 3}
    assert (bool(opt.skipped), np.isfinite(host(opt.grad_norm)), host(grad)[0]) == (True, False, 1)
    opt.step(ones(xp))
    assert not opt.skipped
    assert host(param) == pytest.approx(0.9)
    assert (host(opt.state[0]["ema"]) == host(param)).all()


def test_a_gradient_that_overflows_its_parameters_precision_is_skipped(xp):
    opt = og.SGD(param := ones(xp), skip_nonfinite=True)
    opt.step(xp.array([1, 1e300, 1]))
    assert (bool(opt.skipped), host(param).tolist()) == (True, [1] * 3)


@pytest.mark.parametrize("options", [{"clip_norm": 1}, {"clip_value": 1}, {"bounds": (0, 2)}])
def test_without_skipping_a_nan_propagates(xp, options):
    og.SGD(param := ones(xp), **options).step(xp.array([np.nan, 1, 1], "float32"))
    assert np.isnan(host(param)).tolist() == [True, "clip_norm" in options, "clip_norm" in options]


def test_the_outcome_exists_only_while_the_gradients_are_measured(xp):
    opt = og.SGD([ones(xp), ones(xp, 0)], clip_value=1)
    opt.step([ones(xp), None])
    assert (opt.grad_norm, opt.skipped) == (None, None)
    opt.param_groups[0].update(clip_norm=1, clip_scope="array")
    for absent in ([None, None], [None, ones(xp, 0)]):
        opt.step([2 * ones(xp), None])
        assert (type(opt.grad_norm), opt.grad_norm.shape, opt.skipped.dtype) == (xp.ndarray, (), bool)
        assert float(opt.grad_norm) == pytest.approx(12**0.5)
        opt.step(absent)
        assert float(opt.grad_norm) == 0


def test_a_group_may_clip_its_own_arrays_instead(xp):
    a, b = xp.zeros(1, "float32"), xp.zeros(1, "float32")
    opt = og.SGD([{"params": a}, {"params": b, "clip_scope": "array", "clip_norm": 2}], 1, clip_norm=1)
    opt.step([xp.array([3], "float32"), xp.array([4], "float32")])
    assert [float(a[0]), float(b[0]), float(opt.grad_norm)] == pytest.approx([-0.6, -2, 5])


@pytest.mark.parametrize("own", [{"clip_norm": 2}, {"clip_norm": None}, {"grad_scale": 2}, {"skip_nonfinite": True}])
def test_options_of_the_whole_optimizer_are_refused_in_a_group(own):
    message = rf"param_groups\[0\]: {next(iter(own))}: .*whole optimizer"
    with pytest.raises(ValueError, match=message):
        og.SGD([{"params": np.ones(1), **own}], clip_norm=1)
    opt = og.SGD(np.ones(1), clip_norm=1)
    opt.param_groups[0].update(own)
    with pytest.raises(ValueError, match=message):
        opt.step(np.ones(1))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("low", "high"), [(0.7, 1.1), (-0.1, 0.1), (1e-50, 1e50), (-3, -1e-42), (0, None), (None, 0.3)]
)
def test_bounds_are_rounded_inward(xp, dtype, low, high):
    for step in (lambda *arrays, **more: og.SGD(arrays[0], **more).step(arrays[1]), og.sgd_step):
        step(param := xp.zeros(2, dtype), xp.array([np.inf, -np.inf], dtype), lr=1, bounds=(low, high))
        for sign, found, bound in zip((1, -1), host(param), (low, high), strict=True):
            if bound is None:
                assert found == -sign * np.inf
            else:
                with np.errstate(over="ignore"):
                    outside = np.nextafter(found, -sign * np.inf, dtype=dtype)
                outside = 0 if abs(found) == np.finfo(dtype).tiny else outside  # Subnormals are stepped over.
                assert sign * float(outside) < sign * bound <= sign * float(found)


@pytest.mark.parametrize(
    ("dtype", "bounds"), [("complex64", (0, 1)), ("float32", (0.1, 0.1)), ("float32", (1e39, None))]
)
def test_bounds_that_a_parameter_cannot_keep_are_refused(xp, dtype, bounds):
    param = ones(xp, 3, dtype)
    for call in (lambda: og.SGD(param, bounds=bounds), lambda: og.sgd_step(param, param.copy(), bounds=bounds)):
        with pytest.raises((TypeError, ValueError), match=r"bounds: expected .*param"):
            call()


def test_update_out_is_the_step_before_the_bounds(xp):
    og.sgd_step(param := ones(xp), ones(xp), lr=2, bounds=(0, None), update_out=(out := ones(xp)))
    assert (host(param)[0], host(out)[0]) == (0, 2)


@pytest.mark.parametrize(("decay", "expected"), [(0, -2), (0.5, -1.5), (1, -1)])
def test_an_average_that_is_turned_on_later_starts_at_the_weights(xp, decay, expected):
    opt = og.SGD(ones(xp), 1, grads=ones(xp))
    opt.step()
    opt.param_groups[0]["ema_decay"] = decay
    opt.step()
    assert (host(opt.state[0]["ema"]) == -1).all()
    opt.step()
    assert (host(opt.state[0]["ema"]) == expected).all()


def test_an_average_does_not_use_up_sgds_first_step(xp):
    opt = og.SGD(param := xp.zeros(3, "float32"), 1, dampening=0.5, ema_decay=0.5, grads=ones(xp))
    opt.step()
    opt.param_groups[0]["momentum"] = 0.9
    opt.step()
    assert (host(param) == -2).all()


@pytest.mark.parametrize(
    ("weights", "options", "message"),
    [
        (True, {"ema_decay": 0}, "ema: expected an array, which ema_decay needs"),
        (True, {"ema": np.ones(1)}, "ema_decay: expected a number"),
        (True, {"skip_nonfinite": True}, "skip_nonfinite: expected it in a class"),
        (True, {"grad_scale": og.LossScaler()}, "grad_scale: expected"),
        (True, {"lr": og.schedules.constant(1)}, "lr: expected"),
        (False, {"bounds": (0, 1)}, "param: .*bounds"),
        (False, {"ema_decay": 0.5, "ema": np.ones(1)}, "param: .*ema_decay"),
    ],
)
def test_what_a_function_cannot_do_is_refused(weights, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        og.sgd_step(np.ones(1) if weights else None, np.ones(1), update_out=np.ones(1), **options)


def test_the_average_of_steady_weights_does_not_drift(xp):
    opt = og.SGD(param := xp.array([255, 0.1, 7], "float32"), 0, ema_decay=0.999, grads=ones(xp))
    for _ in range(200):
        opt.step()
    assert (host(opt.state[0]["ema"]) == host(param)).all()


@pytest.mark.parametrize(("dtype", "size"), [("float32", 3e35), ("float64", 1.5e305)])
def test_a_gradient_that_overflows_when_it_is_unscaled_is_skipped(xp, dtype, size):
    opt = og.SGD(param := ones(xp, 9, dtype), 1e-30, grad_scale=2**-10, skip_nonfinite=True)
    opt.step(xp.full(9, -2 * size, dtype))
    assert (bool(opt.skipped), host(param)[0]) == (True, 1)
    opt.step(xp.full(9, size, dtype))  # Its norm overflows, but no element does.
    assert not opt.skipped
    assert np.isfinite(host(param)).all()


@pytest.mark.parametrize("scale", [0, np.nan])
def test_a_device_scale_that_has_gone_bad_skips_the_step(cupy, scale):
    opt = og.SGD(param := ones(cupy), grad_scale=cupy.array(scale, "float32"), skip_nonfinite=True)
    opt.step(cupy.zeros(3, "float32"))
    assert (bool(opt.skipped), host(param)[0]) == (True, 1)


def test_a_scale_whose_inverse_float32_cannot_hold(xp):
    og.sgd_step(param := xp.zeros(3, "float32"), xp.full(3, 1e-30, "float32"), lr=1, grad_scale=1e-40)
    assert host(param) == pytest.approx(-1e10)


def test_the_first_average_is_the_weights_however_far_they_move(xp):
    opt = og.SGD(param := xp.full(3, 1e9, "float32"), bounds=(0, 1), ema_decay=0.5)
    opt.step(ones(xp))
    assert host(opt.state[0]["ema"]).tolist() == host(param).tolist() == [1] * 3
