"""State that compact formats would ruin is kept wider."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import optim_gpu as og

from ..support import everything, host

compact = pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])


@compact
def test_centered_rmsprop_takes_the_steps_of_float32_state(xp, state_dtype):
    rng, params = np.random.default_rng(0), [xp.zeros(64, "float32") for _ in range(2)]
    opts = [
        og.RMSprop(x, 1e-3, rho=0.9, centered=True, state_dtype=y)
        for x, y in zip(params, (None, state_dtype), strict=True)
    ]
    for _ in range(100):
        grad = xp.array(1 + 0.1 * rng.standard_normal(64), "float32")
        for opt in opts:
            opt.step(grad)
    assert host(params[1]) == pytest.approx(host(params[0]), rel=1e-5)


@compact
def test_the_other_states_stay_compact(state_dtype):
    for rule, options, expected in [
        (og.RMSprop, {"centered": True, "momentum": 0.5}, ["float32", state_dtype, "float32"]),
        (og.RMSprop, {}, [state_dtype]),
        (og.FTRL, {}, [state_dtype, "float32"]),
        (og.AdEMAMix, {}, [state_dtype, state_dtype, "bfloat16"]),
    ]:
        opt = rule(param := np.ones(32, "float32"), state_dtype=state_dtype, backend="numpy", **options)
        opt.step(param.copy())
        assert [x.dtype.name for name, x in opt.state[0].items() if not name.endswith(("step", "_scale"))] == expected
        twin = rule(param.copy(), backend="numpy")
        twin.load_state_dict(opt.state_dict())
        assert everything(twin) == everything(opt)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("rule", "options", "state_dtype"),
    [
        (og.FTRL, {"lr": 0.5}, "bfloat16"),
        (og.FTRL, {"lr": 0.5, "convention": "keras"}, "int8"),
        (og.AdEMAMix, {"lr": 1e-3}, "int8"),
    ],
)
def test_a_long_memory_does_not_gather_rounding_noise(native, rule, options, state_dtype):
    distances = []
    for each in (None, state_dtype):
        rng, param = np.random.default_rng(0), np.zeros(1024, "float32")
        opt, target = rule(param, state_dtype=each, **options), rng.standard_normal(1024, "float32")
        for _ in range(20_000):
            opt.step(param - target + rng.standard_normal(1024, "float32"))
        distances.append(np.linalg.norm(param - target))
    assert distances[1] < 1.3 * distances[0]


def test_what_would_need_narrow_state_there_is_refused():
    param, narrow = np.ones(2, "float32"), lambda: np.zeros(2, bfloat16)
    with pytest.raises(TypeError, match="square_avg: expected dtype float32, found bfloat16"):
        og.rmsprop_step(param, param.copy(), narrow(), grad_avg=narrow(), centered=True, step=1)
    opt = og.RMSprop(param, state_dtype="bfloat16", backend="numpy")
    with pytest.raises(ValueError, match="state_dtype: expected None for an edit that needs other formats"):
        opt.centered = True
    assert (param == 1).all()
