"""complex_mode="modulus"."""

import copy

import numpy as np
import pytest

import optim_gpu as og
import yogi

from ..model import Model, reals
from ..support import LAYOUTS, Placed, assert_close, everything, host, normal, ones
from ..table import CASES

HAVING = ("RMSprop", "Adam", "AdamW", "Adagrad", "Adadelta")
SQUARES = ("square_avg", "exp_avg_sq", "max_exp_avg_sq", "sum", "acc_delta")
MODULUS = {"complex_mode": "modulus"}


def assert_turns_with_the_phase(xp, case, shape, dtype, place=None, **more):
    """If an element and all its gradients have one phase, it is stepped as a real number would be."""
    place, rng = place or (lambda role, values: xp.asarray(values)), np.random.default_rng(0)
    phase, start = np.exp(7j * rng.random(shape)), normal(rng, shape, "float64")
    model, param = Model(case, start), place("weights", (start * phase).astype(dtype))
    opt = case.optimizer(param, **MODULUS | more)
    for _ in range(3):
        opt.step(place("grad", ((grad := normal(rng, shape, "float64")) * phase).astype(dtype)))
        model.step(grad)
    assert_close(host(param), model.param * phase, 4)
    for name in model.state:
        real = name in SQUARES
        assert opt.state[0][name].dtype == (param.real.dtype if real else param.dtype)
        assert_close(host(opt.state[0][name]), model.state[name] * (1 if real else phase), 4)


@pytest.mark.sampled("rmsprop-all|adam-all|adadelta-all|adagrad-decayed")
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.rule in HAVING and "-" in name])
def test_a_step_turns_with_the_gradients_phase(xp, name):
    assert_turns_with_the_phase(xp, CASES[name], (3, 1001), "complex64")


@pytest.mark.kernel_family
@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_so_do_clipping_bounds_a_rate_and_the_average(xp, dtype):
    rate = np.random.default_rng(1).random(2500).astype("float32")
    case = CASES["adamw"].but(
        lr=0.3,
        clip_norm=40,
        clip_value=0.5,
        ema_decay=0.75,
        zero_grad=True,
        bounds=(-1.25, 1.25),
        lr_mult=rate.astype(float),
    )
    assert_turns_with_the_phase(xp, case, 2500, dtype, lr_mult=xp.asarray(rate), bounds=(None, xp.full(2500, 1.25)))


@pytest.mark.parametrize("layout", [*LAYOUTS, "half an element"])
@pytest.mark.parametrize("role", ["weights", "grad"])
def test_any_layout(xp, layout, role):
    def place(own, values):
        placed.append(Placed(xp, values, **LAYOUTS.get(layout, {"offset": 4}) if own == role else {}))
        return placed[-1].array

    placed = []
    assert_turns_with_the_phase(xp, CASES["adam-l2"], (7, 5, 12), "complex64", place)
    for each in placed:
        each.read()


def test_known_values_where_the_phase_changes(xp):
    """With betas of 1/2, the corrected moments after 3 + 4i and 5i are 1 + 14i/3 and 25."""
    opt = og.Adam(param := xp.zeros(1, complex), 1, betas=(0.5, 0.5), eps=0, **MODULUS)
    opt.step(xp.array([3 + 4j]))
    opt.step(xp.array([5j]))
    assert host(param)[0] == pytest.approx(-(0.6 + 0.8j) - (1 + 14j / 3) / 5, rel=1e-14)


def test_bounds_keep_the_phase_of_any_modulus_and_real_parameters_are_as_ever(xp):
    field, real = xp.array([0, 0.3j, 3e200 - 4e200j, 1.5]), xp.array([-3.0, 3.0])
    og.Adagrad([field, real], 0, bounds=(1, 2), **MODULUS).step([xp.ones(4, complex), xp.ones(2)])
    assert host(field).tolist() == pytest.approx([1, 1j, 1.2 - 1.6j, 1.5], rel=1e-15)
    assert host(real).tolist() == [1, 2]


def test_rows_and_functions_agree_with_the_class(xp):
    grad, (a, b, c, m), v = (
        xp.asarray(normal(np.random.default_rng(0), (3, 5), "complex64")),
        xp.zeros((4, 3, 5), "complex64"),
        xp.zeros((3, 5), "float32"),
    )
    og.Adam(a, **MODULUS).step(grad)
    og.Adam(b, **MODULUS).step(og.Rows(xp.arange(3), grad))
    og.adam_step(c, grad, m, v, step=1, **MODULUS)
    assert (host(a) == host(b)).all()
    assert_close(host(c), host(a))
    with pytest.raises(TypeError, match="exp_avg_sq: expected a real dtype"):
        og.adam_step(c, grad, m, m.copy(), step=1, **MODULUS)


def test_a_checkpoint_brings_its_mode_and_none_is_converted(xp, tmp_path):
    pytest.importorskip("safetensors")
    (opt := og.Adam(ones(xp, 3, "complex64"), **MODULUS)).step(1j * ones(xp, 3, "complex64"))
    opt.save(path := tmp_path / "saved")
    other = og.Adam(opt.param_groups[0]["params"][0].copy())
    with pytest.raises(ValueError, match="complex_mode: expected the saved 'modulus'"):
        other.load(path, options=False)
    other.load(path)
    assert everything(other) == everything(opt) == everything(copy.deepcopy(opt))


@pytest.mark.parametrize("name", ["sgd-nesterov", "yogi"])
@pytest.mark.sampled("sgd")
def test_sgd_and_a_users_rule_step_each_part_and_limit_the_modulus(xp, name):
    def limited(z, most):
        return z * np.minimum(1, most / abs(z))

    case, rng = CASES[name].but(lr=0.3), np.random.default_rng(0)
    start, high = normal(rng, (9, 37), "complex128"), rng.uniform(0.5, 1.5, 37)
    params, model = [xp.array(start), xp.array(start.T).copy().T], Model(case, start)
    opt = case.optimizer(params, bounds=(None, xp.array(high)), clip_value=0.75, **MODULUS)
    for _ in range(4):
        grad = normal(rng, start.shape, "complex128")
        opt.step([xp.array(grad), og.Rows(xp.arange(9), xp.array(grad))])
        model.step(limited(grad, 0.75))
        model.param = reals(limited(model.param @ [1, 1j], high))
    for param in params:
        assert_close(reals(param), model.param, 4)


def test_sgds_function_and_a_rule_that_sets_the_weights_have_it(xp):
    og.sgd_step(x := xp.zeros(1, complex), grad := xp.array([3 + 4j]), lr=1, bounds=(None, 1), **MODULUS)
    assert host(x) == pytest.approx([-0.6 - 0.8j])
    rule = og.Rule(
        "Squared",
        lr=1,
        reads_weights=True,
        sets_weights=True,
        formula=lambda options, tick: lambda grad, weight: weight * grad * grad,
        cuda="""template <class T> struct Squared {
          template <class Options> INLINE void prepare(const Options&, Tick) {}
          INLINE T operator()(T grad, T weight) const { return weight * grad * grad; }
        };""",
    )
    og.step_function(rule)(y := xp.array([1 / 3 + 0.25j]), grad, step=1, bounds=(None, 1), **MODULUS)
    assert host(y) == pytest.approx([0.6 + 0.8j])


@pytest.mark.parametrize(
    "part", [{"sums": og.Sums(1)}, {"trial": True}, {"stops_at_bounds": True}, {"follows_weights": True}], ids=str
)
def test_a_users_rule_that_needs_more_than_each_part_is_refused(part):
    rule = og.Rule("Own", lr=1, cuda=None, formula=yogi.Yogi._rule.formula, **part)
    with pytest.raises(ValueError, match=f"complex_mode: expected 'pairs' for Own, .*{next(iter(part))}"):
        og.step_function(rule)(np.ones(1, complex), np.ones(1, complex), step=1, **MODULUS)


def test_what_has_no_meaning_is_refused_by_name():
    field = np.ones(2, complex)
    with pytest.raises(ValueError, match="complex_mode: expected 'pairs' for Lion"):
        og.Lion(field, **MODULUS)
    with pytest.raises(ValueError, match="complex_mode: it is fixed"):
        og.Adam(field).complex_mode = "modulus"
    with pytest.raises(TypeError, match="complex_mode='modulus'"):
        og.Adam(field, bounds=({0: 0}, None))
    for high in (-1, -np.ones(2)):
        with pytest.raises(ValueError, match="bounds"):
            og.Adam(field, bounds=(None, high), **MODULUS)


def test_it_moves_the_least_bytes_in_words(cupy, trace):
    opt = og.Adam(ones(cupy, 1 << 17, "complex64"), grads=ones(cupy, 1 << 17, "complex64"), **MODULUS)
    opt.step()
    with trace() as counts:
        opt.step()
    assert (len(counts.launches), counts.launches[1].spilled_bytes, counts.launches[1].local_accesses) == (2, 0, 0)
    assert 48 << 17 <= counts.bytes_moved <= 1.03 * (48 << 17)
    assert counts.launches[1].bytes_in_16_byte_accesses >= 40 << 17  # The real moment's words have 8 bytes.
