"""Rules of the user's own. The example is also a row of the table, and so takes every shared test."""

import inspect
import operator
import pickle
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import optim_gpu as og
import yogi
from optim_gpu.rules import lion

from .support import everything, host, ones

TEMPLATE = """template <class T> struct Mine {
  T lr;
  template <class Options> INLINE void prepare(const Options& options, Tick tick) { lr = tick.lr; }
  INLINE T operator()(T grad) const { return %s; }
};"""


def make(cuda=TEMPLATE % "lr * grad", name="Mine", **more):
    class Mine(og.Optimizer, rule=og.Rule(name, **{"lr": 1, "cuda": cuda} | more)):
        pass

    return Mine


@pytest.fixture
def compiled(xp, backend):
    if backend == "numpy":
        pytest.skip("compiles nothing")
    return xp


def test_the_example_finds_the_minimum():
    root = Path(__file__).parents[1]
    code = "import runpy; runpy.run_path('examples/yogi.py', run_name='__main__')"
    assert "[1. 2. 3.]" in subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True)


def test_two_rules_of_one_name_share_no_kernel(compiled):
    for factor in (2, 3, 2):
        mine = make(TEMPLATE % f"{factor} * lr * grad")
        mine(param := ones(compiled)).step(ones(compiled))
        og.step_function(mine._rule)(param, ones(compiled), step=1)
        assert (host(param) == 1 - 2 * factor).all()


def test_it_may_use_the_c_math_library_and_the_names_of_our_own_structs(compiled):
    source = (
        TEMPLATE % "lr * copysign(maximum(log(T(1)), T(1)), grad) * tanhf(fabs(grad)) * pow(grad, T(2)) /* β */"
    ).replace("Mine", "Step")
    make(source, "Step")(param := ones(compiled)).step(-2 * ones(compiled))
    assert host(param) == pytest.approx(1 + 4 * np.tanh(2))


@pytest.mark.parametrize("where", ["text", "file"])
def test_a_compile_error_points_at_the_users_line(compiled, where, tmp_path):
    source = """
    template <class T> struct Mine {
      template <class Options> INLINE void prepare(const Options& options, Tick tick) {}
      INLINE T operator()(T grad) const { return grad * misspelt; }
    };"""
    file, line = Path(__file__), inspect.currentframe().f_lineno - 2
    if where == "file":
        (file := tmp_path / "mine.cuh").write_text(source)
        source, line = file, 4
    opt = make(source, formula=lambda options, tick: np.positive)(param := ones(compiled))
    with pytest.raises(og.BuildError, match=rf"{file.name}[:(]{line}\b.*misspelt"):
        opt.step(ones(compiled))
    assert (host(param) == 1).all()


@pytest.mark.parametrize(
    ("source", "more", "message"),
    [
        (TEMPLATE % "maximum(grad, 0.0)", {}, "maximum"),  # It compiles for the first array, and not for the second.
        ((TEMPLATE % "grad").replace("return", "grad *="), {}, "return"),
        ((TEMPLATE % "grad").replace("T grad", "T grad, T& m, T v"), {"states": ["m", "v"]}, "new value is lost"),
        (TEMPLATE % "grad", {"states": ["m"]}, "a T& for each state"),
        (TEMPLATE % "grad", {"trial": True}, "trial needs adapt"),
        ((TEMPLATE % "grad").replace("T lr;", "T lr, large[99];"), {}, "256 bytes"),
        (
            (TEMPLATE % "lr * grad + unset").replace("T lr;", "T lr, unset;"),
            {},
            "a field .* that prepare.. has not set",
        ),
    ],
    ids=["one type", "no return", "by value", "no state", "no adapt", "large", "unset"],
)
def test_a_slip_is_refused_before_anything_is_written(compiled, source, more, message):
    opt = make(source, **more)(params := [ones(compiled, 2, "float64"), ones(compiled, 2)])
    with pytest.raises(og.BuildError, match=message):
        opt.step([param.copy() for param in params])
    assert [(host(param).tolist(), opt.state[at]["step"]) for at, param in enumerate(params)] == [([1, 1], 0)] * 2


@pytest.mark.parametrize("fields", ["bool padded; T lr, unread;", "T lr, one = 1, zero = 0;"])
def test_padding_unread_fields_and_initialisers_count_as_set(compiled, fields):
    step = "lr * grad * one + zero" if "one" in fields else "lr * grad"
    make((TEMPLATE % step).replace("T lr;", fields))(param := ones(compiled)).step(ones(compiled))
    assert (host(param) == 0).all()


def assigning(options, tick):
    def step(grad, m):
        m = 0.5 * m + grad
        return m

    return step


def assigning_at_first(options, tick):
    def step(grad, m):
        if tick.first:
            m = grad
        else:
            m += grad
        return m

    return step


def assigning_a_scalar(options, tick, m):
    m = m * 0.5
    return lambda grad: m * grad


class AssigningRows:
    def __init__(self, options, tick):
        self.margin_term = abs

    def update_row(self, mean, m):
        m = m + mean

    def __call__(self, grad, m):
        return grad


@pytest.mark.parametrize(
    ("formula", "per"),
    [
        (assigning, "element"),
        (lambda *given: np.errstate(all="ignore")(assigning(*given)), "element"),
        (lambda *given: partial(assigning(*given)), "element"),
        (assigning_at_first, "element"),
        (assigning_a_scalar, "array"),
        (AssigningRows, "row"),
    ],
)
def test_a_formula_that_loses_its_state_is_refused(formula, per):
    opt = make(None, formula=formula, states=[og.State("m", per=per)])(param := np.ones((2, 2)))
    with pytest.raises(TypeError, match="found `m = `, which leaves the state as it was"):
        opt.step(np.ones((2, 2)))
    assert (param.tolist(), opt.state[0]["step"]) == ([[1, 1]] * 2, 0)


def by_a_call(grad, m):
    np.add(m, grad, out=m)
    m = m / 2
    return m


def by_its_own_result(grad, m):
    m = np.maximum(m, grad, out=m)
    return m / 2


def now_and_then(grad, m):
    if grad[0] == 3:
        m[...] = grad
    m = m / 2
    return m


def by_a_helper(grad, m):
    m = operator.iadd(m, grad)
    return m / 2


@pytest.mark.parametrize("step", [by_a_call, by_its_own_result, now_and_then, by_a_helper])
def test_a_formula_may_reuse_the_name_of_a_state_that_it_writes(step):
    ticks = []
    mine = make(None, formula=lambda options, tick: ticks.append(tick) or step, states=["m"])
    mine(param := np.ones(2)).step(np.full(2, 3.0))
    assert (param.tolist(), len(ticks)) == ([-0.5, -0.5], 1)


def test_a_twin_is_open_to_users_too(xp):
    mine = og.Rule(
        "Lion", lr=0.5, cuda=lion.RULE.source.text, options={"betas": (0, 0)}, states=["m"], formula=lion.Formula
    )
    og.step_function(mine)(param := ones(xp), 3 * ones(xp), ones(xp), step=1)
    assert (host(param) == 0.5).all()


def test_a_configuration_finds_the_rule_of_exactly_its_name():
    classes = [make(name=name, struct="Mine", formula=lambda options, tick: np.positive) for name in ("A_b", "AB")]
    assert [type(og.from_config(each(np.ones(1)).config(), np.ones(1))) for each in classes] == classes


def test_without_a_formula_numpy_is_refused():
    with pytest.raises(ValueError, match="Mine has no NumPy formula"):
        make()(np.ones(1), backend="numpy")


def test_a_formula_cannot_write_the_gradient():
    mine = make(formula=lambda options, tick: lambda grad: np.negative(grad, out=grad))
    with pytest.raises(ValueError, match="read-only"):
        mine(np.ones(2), backend="numpy").step(np.ones(2))


EVERYTHING = """
template <class T, bool kAveraged> struct Everything {
  T rate, pull;
  template <class Options> INLINE void prepare(const Options& options, Tick tick, double& total) {
    total += tick.lr * options.gains[0];
    rate = total, pull = options.weight_decay;
  }
  INLINE void adapt(double weights_norm, double step_norm) { rate *= weights_norm / step_norm; }
  INLINE T operator()(T grad, T weight, T& start, T& mean) const {
    if (kAveraged) grad = mean = (mean + grad) / 2;
    return rate * (grad + pull * weight) + 0 * start;
  }
};"""


class Everything:
    def __init__(self, options, tick, total):
        total += tick.lr * options.gains[0]
        self.rate, self.pull = float(total), options.weight_decay

    def adapt(self, weights_norm, step_norm):
        self.rate *= weights_norm / step_norm

    def __call__(self, grad, weight, start, mean):
        if mean is not None:
            grad = mean[...] = (mean + grad) / 2
        return self.rate * (grad + self.pull * weight)


def test_scalars_optional_state_weights_and_a_trial(xp):
    states = [og.State("start", start=7), og.State("mean", "averaged"), og.State("total", start="origin", scalar=True)]
    options = {"gains": (2.0,), "origin": -1, "averaged": False, "weight_decay": 0.5}
    flags = dict.fromkeys(("reads_weights", "owns_weight_decay", "trial"), True)
    mine = make(EVERYTHING, "Everything", options=options, states=states, formula=Everything, **flags)
    opt = mine(param := xp.array([3.0, 4.0]), averaged=True)
    opt.step(xp.array([-3.0, 2.0]))  # The direction is (0, 3), and its norm becomes that of the weights.
    assert host(param) == pytest.approx([3, -1])
    assert {name: host(x).tolist() for name, x in opt.state[0].items()} == {
        "step": 1,
        "start": [7, 7],
        "mean": [-1.5, 1],
        "total": 1,
    }


def test_configurations_checkpoints_and_pickles_know_it():
    opt = og.create("yogi", np.ones(2), "beta1 = 0.5 | epsilon=1E-2")
    opt.step(np.ones(2))
    assert (type(opt), opt.config()["type"], opt.config()["betas"]) == (yogi.Yogi, "user.Yogi", [0.5, 0.999])
    assert og.from_config(opt.config(), np.ones(2)).config() == opt.config()
    assert everything(pickle.loads(pickle.dumps(opt))) == everything(opt)


def test_it_never_stands_in_for_a_built_in_rule():
    mine = make(name="Adam", struct="Mine", formula=lambda options, tick: np.positive, options={"decay": 0.5})
    assert type(og.create("adam", np.ones(1))) is og.Adam
    assert type(og.from_config(mine(np.ones(1)).config(), np.ones(1))) is mine
    with pytest.raises(ValueError, match=r"expected a checkpoint of Adam, found one of 'user\.Adam'"):
        og.Adam(np.ones(1)).load_state_dict(mine(np.ones(1)).state_dict())


def test_options_are_checked_by_their_defaults():
    def check(options):
        if options.shift > options.size:
            raise ValueError("shift: too large")

    options = {"on": False, "size": 1, "shift": -1.0, "range": (0, -1, 2), "betas": (0.1,)}
    mine = make(options=options, check=check, formula=lambda options, tick: np.positive)
    assert mine(np.ones(1), shift=-5, range=[1, -2, 3]).param_groups[0]["range"] == (1, -2, 3)
    bad = [("on", 1), ("size", -1), ("shift", np.inf), ("shift", 2), ("range", (1, 2)), ("range", (-1, 0, 0))]
    for name, value in [*bad, ("betas", (1,)), ("siez", 1)]:
        with pytest.raises((TypeError, ValueError), match=name):
            mine(np.ones(1), **{name: value})


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"name": "my rule"}, "name: expected an identifier"),
        ({"lr": -1}, "lr: expected"),
        ({"cuda": None}, "cuda: expected source text"),
        ({"options": {"lr": 1}}, "does not use itself, found 'lr'"),
        ({"options": {"mode": "fast"}}, "a flag, a number, None, or a tuple"),
        ({"options": {"eps": np.nan}}, "eps: expected a finite"),
        ({"options": {"weight_decay": -1}}, "weight_decay: expected"),
        ({"states": "mv"}, "states: expected a list"),
        ({"states": ["m", "m"]}, "no other state"),
        ({"states": ["step"]}, "does not use itself"),
        ({"states": [og.State("m", "momentum")]}, "name of an option, found 'momentum'"),
        ({"states": [og.State("n", scalar=True), "m"]}, "scalars last"),
        ({"cuda": "mine.cuh"}, "or a pathlib.Path"),
        ({"options": {"LR": 1}}, "more than case"),
        ({"conventions": {"torch": {"esp": 1}}}, "name of an option, found 'esp'"),
        ({"conventions": {"timm": {}}}, "conventions: expected 'torch', .*found 'timm'"),
        ({"aliases": {"a": "b"}}, "aliases: expected"),
        ({"formula": 3}, "formula: expected a function"),
    ],
)
def test_a_bad_declaration_is_refused(bad, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make(**bad)


def test_its_function_refuses_missing_and_surplus_state():
    p, g, m, v = (np.ones(2) for _ in range(4))
    for state, named, message in [
        ((m,), {}, "missing the required argument 'v'"),
        ((m, v, p), {}, "param, grad, m, v, but 5 were given"),
        ((m, v), {"m": m}, "multiple values for argument 'm'"),
    ]:
        with pytest.raises(TypeError, match=message):
            yogi.yogi_step(p, g, *state, **named)


def test_the_base_class_has_no_rule():
    with pytest.raises(TypeError, match="has no rule"):
        og.Optimizer(np.ones(1))


@pytest.mark.parametrize("name", ["complex_mode", "complexMode", "fused", "wd", "state"])
def test_its_own_option_wins_over_complex_mode_and_other_libraries_names(name):
    def formula(options, tick):
        return lambda grad: getattr(options, name) * grad

    make(name="Own", options={name: 2.0}, formula=formula)
    og.from_config({"type": "Own", name: "3", "backend": "numpy"}, param := np.ones(1)).step(np.ones(1))
    assert param == -2


@pytest.mark.parametrize(("given", "expected"), [({}, 2), ({"complex_mode": 3}, 3)])
def test_kernels_read_its_own_complex_mode_under_that_name(compiled, given, expected):
    mine = make((TEMPLATE % "lr * grad").replace("tick.lr", "options.complex_mode"), options={"complex_mode": 2.0})
    mine(param := 0 * ones(compiled), **given).step(-ones(compiled))
    assert (host(param) == expected).all()
