"""Each conversion by itself. SGD at the rate 1 from zero weights passes its gradient on without arithmetic."""

import numpy as np
import pytest

import optim_gpu as og

from ..support import LAYOUTS, Placed, host, normal

bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
every_narrow = pytest.mark.parametrize("narrow", [np.dtype("float16"), np.dtype(bfloat16)], ids=str)
TINY = np.finfo("float32").tiny


@pytest.fixture(autouse=True)
def _quiet_casts():
    with np.errstate(all="ignore"):
        yield


def every_value(narrow):
    """All 65,536, as float32. Its own subnormals are made 0, since kernels flush them."""
    wide = np.arange(2**16, dtype="uint16").view(narrow).astype("float32")
    return np.where(abs(wide) < TINY, 0, wide)


def between(narrow):
    """Every value, the midpoints, and their float32 neighbours."""
    values = np.unique(every_value(narrow).astype("float64"))
    values = values[np.isfinite(values)]
    beyond = 2 * values[-1] - values[-2]
    values = np.r_[-beyond, values, beyond]
    middles = ((values[1:] + values[:-1]) / 2).astype("float32")
    nearby = np.concatenate([middles, *(np.nextafter(middles, np.float32(end)) for end in (np.inf, -np.inf))])
    return np.concatenate([every_value(narrow), nearby[abs(nearby) >= TINY], np.float32([3.4028235e38, -1e-30])])


def same(found, expected):
    return np.array_equal(host(found).astype("float32"), host(expected).astype("float32"), equal_nan=True)


def stochastic(xp, values, narrow, **options):
    param = xp.asarray(np.zeros(values.shape, narrow))
    og.sgd_step(param, xp.asarray(-values), lr=1, rounding="stochastic", **{"step": 1} | options)
    return host(param).astype("float32")


@every_narrow
def test_every_value_is_read_as_ml_dtypes_has_it(xp, narrow):
    out = xp.zeros(2**16, "float32")
    og.sgd_step(None, xp.asarray(every_value(narrow).astype(narrow)), lr=1, update_out=out)
    assert same(out, every_value(narrow))


@pytest.mark.kernel_family
@every_narrow
def test_nearest_rounds_as_ml_dtypes_does(xp, narrow):
    values = between(narrow)
    param, out = (xp.asarray(np.zeros(len(values), narrow)) for _ in range(2))
    og.sgd_step(param, xp.asarray(values), lr=1, update_out=out, rounding="nearest")
    assert same(out, values.astype(narrow))
    assert same(param, (-values).astype(narrow))


@every_narrow
def test_stochastic_rounding_keeps_exact_values_and_saturates(xp, narrow):
    exact, most = every_value(narrow), every_value(narrow)[np.isfinite(every_value(narrow))].max()
    assert same(stochastic(xp, exact, narrow), exact)
    beyond = np.repeat(np.float32([np.nextafter(most, np.float32(np.inf)), 3.4028235e38, -3.4028235e38]), 1000)
    assert same(stochastic(xp, beyond, narrow), np.copysign(most, beyond))


@every_narrow
def test_stochastic_rounding_is_unbiased_and_takes_a_neighbour(xp, narrow):
    count = 20_000
    values = np.float32([1.0001, -3.14159, 0.99999, 1e-8, -2.5e-7, 6.1e-5, 65000])
    for value, row in zip(values, stochastic(xp, np.repeat(values, count), narrow).reshape(-1, count), strict=True):
        low, high = np.unique(row)
        assert low < value < high == np.nextafter(narrow.type(low), narrow.type(np.inf))
        assert abs(row.mean(dtype=float) - value) < 4 * np.sqrt(float(value - low) * float(high - value) / count)


@every_narrow
def test_the_noise_is_the_same_on_every_backend(xp, narrow):
    values, options = between(narrow), {"seed": 2**63 + 5, "step": 2**40 + 1}
    assert same(stochastic(xp, values, narrow, **options), stochastic(np, values, narrow, backend="numpy", **options))


def test_seeds_steps_elements_parameters_and_operands_get_independent_noise():
    """The value lies midway, so each rounding is a fair coin."""
    count, middle = 40_000, 1 + 2.0**-8

    def coins(step=1, **options):
        params, buffers = ([np.zeros(count, bfloat16) for _ in range(2)] for _ in range(2))
        grads = [np.full(count, middle, "float32")] * 2
        og.sgd_step(params, grads, buffers, lr=1, momentum=0.5, rounding="stochastic", step=step, **options)
        return [abs(each.astype("float32")) > 1 for each in (*params, *buffers)]

    first = coins()
    rows = [*first, *coins(step=2), *coins(seed=1), *(np.roll(first[0], shift) for shift in (1, 2, 3, 16, 256, 1024))]
    assert abs(np.corrcoef(rows) - np.eye(len(rows))).max() < 4.5 / np.sqrt(count)


@every_narrow
def test_a_remainder_holds_all_that_rounding_lost(xp, narrow):
    values = np.concatenate([between(narrow), normal(np.random.default_rng(0), 10_000)])
    (opt := og.SGD(param := xp.asarray(np.zeros(len(values), narrow)), lr=1)).step(xp.asarray(-values))
    assert opt.state[0]["remainder"].dtype == "int16"
    # The next float32 away from zero breaks a tie as compensated weights do.
    away = (values.view("uint32") | np.isfinite(values) & (values != 0)).view("float32").astype(narrow)
    in_range = np.isfinite(away) & (abs(values) >= (2.0**-14 if narrow == "float16" else TINY))
    assert same(host(param)[in_range], away[in_range])
    assert same(host(opt.full_precision(0))[in_range], values[in_range])
    assert same(host(opt.full_precision(0))[~np.isfinite(away)], away[~np.isfinite(away)])
    assert (abs(host(opt.full_precision(0)) - values)[abs(values) < 2.0**-14] <= 2.0**-24).all()


@every_narrow
def test_remainders_are_the_same_on_every_backend(xp, narrow):
    def remainders(xp, **options):
        (opt := og.SGD(xp.asarray(np.zeros(len(values), narrow)), lr=1, **options)).step(xp.asarray(values))
        return host(opt.state[0]["remainder"])

    values = between(narrow)
    assert (remainders(xp) == remainders(np, backend="numpy")).all()


def coded(xp, values, layout="c", **options):
    param, grad = (Placed(xp, each, **LAYOUTS[layout]).array for each in (np.zeros(values.shape, bfloat16), values))
    (opt := og.SGD(param, lr=1, momentum=0.5, state_dtype="int8", **options)).step(grad)
    return opt


def wide_ranges():
    """Blocks of 16 that span up to 100 binades, with and without signs, and with every special value."""
    rng = np.random.default_rng(0)
    sizes = 2.0 ** (
        rng.uniform(-0.5, 0.5, (2000, 16)) * rng.uniform(0, 10, (2000, 1)) ** 2 + rng.uniform(-70, 70, (2000, 1))
    )
    values = np.float32(sizes * np.where(rng.random((2000, 1)) < 0.5, rng.choice([-1, 1], (2000, 16)), 1))
    values.flat[rng.choice(values.size, 600)] = [0, np.inf, -np.inf, -np.nan, 3.4028235e38, 1.2e-38] * 100
    return values.reshape(-1)[:-5].reshape(5, 79, 81)


@pytest.mark.kernel_family
@pytest.mark.parametrize("layout", ["c", "fortran", "gaps", "misaligned"])
def test_int8_has_the_same_bits_on_every_backend_and_in_every_layout(xp, layout):
    found, expected = coded(xp, wide_ranges(), layout), coded(np, wide_ranges(), backend="numpy")
    assert same(found.full_precision(0), expected.full_precision(0))
    assert same(found.full_precision(0, "momentum_buffer"), expected.full_precision(0, "momentum_buffer"))
    assert same(found.state[0]["momentum_buffer_scale"], expected.state[0]["momentum_buffer_scale"])


def test_int8_is_as_near_as_its_blocks_range_allows():
    values = wide_ranges().ravel()[: 1999 * 16].reshape(-1, 16)
    found = coded(np, values).full_precision(0, "momentum_buffer")
    normal_ = np.isfinite(values) & (values != 0)
    assert same(found[~normal_], values[~normal_])
    most, least = (
        np.where(normal_, abs(values), 0).max(1)[:, None],
        np.where(normal_, abs(values), np.inf).min(1)[:, None],
    )
    error, signed = abs(found / values - 1), (values < 0).any(1)[:, None]
    within = normal_ & np.where(signed, abs(values) > most * 2.0**-30, least > most * 2.0**-62)
    assert error[within].max() <= 1 / 4
    assert error[normal_ & (most < 1.5 * least)].max() <= 1 / 64
    assert (abs(found[normal_ & ~within & signed]) <= 1.25 * abs(values[normal_ & ~within & signed])).all()
    assert (abs(np.log2(found / values))[normal_ & ~signed & (values > 1e-36)] < 1).all()


def test_int8_is_unbiased_and_leaves_its_own_values_alone(xp):
    block = np.float32(np.geomspace(1e-3, 7, 16))
    opt = coded(xp, np.tile(block, (4000, 1)))
    first = host(opt.full_precision(0, "momentum_buffer"))
    assert (abs(first.mean(0, dtype=float) - block) <= 4 * first.std(0, dtype=float) / np.sqrt(4000)).all()
    opt.step(xp.zeros((4000, 16), "float32"))  # Halving moves the window, and no value off the grid.
    assert (host(opt.full_precision(0, "momentum_buffer")) == first / 2).mean() > 0.99


def test_an_8_bit_remainder_keeps_its_sign_beside_a_subnormal_float16(xp):
    opt = og.SGD(xp.zeros(16, "float16"), lr=1, state_dtype="int8")
    opt.step(xp.full(16, -1.25 * 2.0**-24, "float32"))
    assert (host(opt.full_precision(0)) > 2.0**-24).all()
