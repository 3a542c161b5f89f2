"""What a user's rule may declare beyond a formula for one element: sums, row and column state, transforms and more."""

import math

import numpy as np
import pytest

import optim_gpu as og

from .support import host, ones

PREPARE = "template <class Options> INLINE void prepare(const Options& options, Tick tick%s)"


def make(members=None, **declared):
    cuda = members and f"template <class T> struct Mine {{ {members} }};"

    class Mine(og.Optimizer, rule=og.Rule("Mine", lr=1, cuda=cuda, **declared)):
        pass

    return Mine


def descend(options, tick):
    return lambda grad, *state: tick.lr * grad


def test_a_rule_without_a_struct_runs_in_numpy():
    mine = make(formula=descend)
    mine(param := np.ones(2), lr=0.25, clip_value=1).step(np.full(2, 3.0))
    og.step_function(mine._rule)(param, np.ones(2), step=1, lr=0.25)
    assert (param == 0.5).all()
    with pytest.raises(ValueError, match="Mine was declared with cuda=None"):
        mine(param, backend="native")


def test_a_rule_without_a_struct_refuses_a_gpu(cupy):
    with pytest.raises(ValueError, match="Mine was declared with cuda=None"):
        make(formula=descend)(param := ones(cupy)).step(ones(cupy))
    assert (host(param) == 1).all()


def test_state_may_start_as_the_weights(xp):
    members = (
        PREPARE % "" + " {} INLINE T operator()(T grad, T weight, T& anchor) const { return grad + weight - anchor; }"
    )
    mine = make(
        members,
        formula=lambda options, tick: lambda grad, weight, anchor: grad + weight - anchor,
        states=[og.State("anchor", start="param")],
        reads_weights=True,
    )
    opt = mine(param := xp.array([3.0, 4.0]))
    for grad in (5, 1):
        opt.step(xp.full(2, float(grad)))
    assert (host(param).tolist(), host(opt.state[0]["anchor"]).tolist()) == ([2, 3], [3, 4])


@pytest.mark.parametrize(
    ("given", "expected"), [({}, 7), ({"gain": 3}, 3), ({"gain": 3, "limit": 2}, 2), ({"mode": "double"}, 14)]
)
def test_an_option_may_be_none_infinite_or_a_word(xp, given, expected):
    members = f"""T size; INLINE T operator()(T) const {{ return size; }} {PREPARE % ""} {{
      const double gain = options.gain == options.gain ? options.gain : 7;
      size = minimum(gain, options.limit) * (options.mode == 1 ? 2 : 1); }}"""

    def formula(options, tick):
        size = min(7 if options.gain is None else options.gain, options.limit) * (2 if options.mode == "double" else 1)
        return lambda grad: np.full_like(grad, size)

    options = {"gain": None, "limit": math.inf, "mode": ("single", "double")}
    opt = make(members, formula=formula, options=options)(param := 0 * ones(xp), **given)
    opt.step(ones(xp))
    assert (host(param) == -expected).all()
    assert og.from_config(opt.config(), param).config() == opt.config()
    for name, bad in (("gain", "high"), ("limit", None), ("limit", math.nan), ("mode", "triple")):
        with pytest.raises((TypeError, ValueError), match=name):
            setattr(opt, name, bad)


class Centred:
    """Takes the rows' and the columns' means out of the gradient."""

    members = f"""{PREPARE % ""} {{}}
      INLINE T margin_term(T grad) const {{ return grad; }}
      INLINE void update_row(T mean, T& row) const {{ row = mean; }}
      INLINE void update_column(T mean, T& column) const {{ column = mean; }}
      INLINE T operator()(T grad, T row, T column, T whole) const {{ return grad - row - column + whole; }}"""
    states = (og.State("row", per="row", with_mean=True), og.State("column", per="column"))

    def __init__(self, options, tick):
        pass

    def margin_term(self, grad):
        return grad

    def update_row(self, mean, state):
        state[...] = mean

    update_column = update_row

    def __call__(self, grad, row, column, whole):
        return grad - row - column + whole


@pytest.mark.parametrize(
    ("row_axis", "matrices", "shapes"),
    [(0, (1, 3, 20), [(3, 1, 1), (1, 4, 5)]), (-2, (3, 4, 5), [(3, 4, 1), (3, 1, 5)])],
)
def test_state_for_each_row_and_column(xp, row_axis, matrices, shapes):
    grad = np.random.default_rng(0).standard_normal((3, 4, 5))
    opt = make(Centred.members, formula=Centred, states=Centred.states, row_axis=row_axis)(
        param := xp.zeros(grad.shape)
    )
    opt.step(xp.array(grad))
    expected = grad.reshape(matrices) - grad.reshape(matrices).mean(1, keepdims=True)
    assert -host(param).reshape(matrices) == pytest.approx(expected - expected.mean(2, keepdims=True))
    assert [opt.state[0][name].shape for name in ("row", "column")] == shapes


class Signed:
    """Steps by the gradient's sign times its mean size."""

    members = f"""T size; {PREPARE % ""} {{ size = 0; }}
      INLINE Terms<T, 2> terms(T grad) const {{ return {{abs(grad), 1}}; }}
      INLINE void adapt(double total, double count) {{ size = total / count; }}
      INLINE T operator()(T grad) const {{ return size * sign(grad); }}"""

    def __init__(self, options, tick):
        pass

    def terms(self, grad):
        return abs(grad), np.ones_like(grad)

    def adapt(self, total, count):
        self.size = total / count

    def __call__(self, grad):
        return self.size * np.sign(grad)


def test_sums_over_each_array(xp):
    opt = make(Signed.members, formula=Signed, sums=og.Sums(2))(params := [xp.zeros(2), xp.zeros(1)])
    opt.step([xp.array([1.0, -3.0]), xp.array([5.0])])
    assert [host(param).tolist() for param in params] == [[-2, 2], [-5]]


class Normalised:
    """AdaGrad-Norm: one accumulator for the whole model."""

    members = f"""T rate; {PREPARE % ", double"} {{ rate = tick.lr; }}
      INLINE Terms<T, 1> terms(T grad) const {{ return {{grad * grad}}; }}
      template <class Options>
      INLINE void adapt(const Options&, double squares, double& total) {{ rate /= sqrt(total += squares); }}
      INLINE T operator()(T grad) const {{ return rate * grad; }}"""

    def __init__(self, options, tick, total):
        self.rate = tick.lr

    def terms(self, grad):
        return (grad * grad,)

    def adapt(self, options, squares, total):
        total += squares
        self.rate /= math.sqrt(total)

    def __call__(self, grad):
        return self.rate * grad


def test_sums_over_all_arrays_advance_the_optimizers_state_once(xp):
    states = [og.State("total", start=11, per="optimizer")]
    mine = make(Normalised.members, formula=Normalised, states=states, sums=og.Sums(1, over="all"))
    opt = mine(params := [xp.zeros(1), xp.zeros(1, "float32")])
    opt.step([xp.array([3.0]), xp.array([4.0], "float32")])
    (resumed := mine(params)).load_state_dict(opt.state_dict())
    resumed.step([xp.array([8.0]), None])
    assert [param.item() for param in params] == pytest.approx([-3 / 6 - 8 / 10, -4 / 6])


class Flipped:
    members = f"""T lr; {PREPARE % ""} {{ lr = tick.lr; }}
      INLINE T operator()(T grad) const {{ return 2 * grad; }}
      INLINE T finish(T transformed) const {{ return lr * transformed; }}"""

    def __init__(self, options, tick):
        self.lr = tick.lr

    def __call__(self, grad):
        return 2 * grad

    def finish(self, transformed):
        return self.lr * transformed


def test_a_transform_gets_a_stack_for_each_shape(xp):
    def flip(stack, shift):
        seen.append(stack.shape)
        return stack[:, ::-1] + shift

    mine = make(Flipped.members, formula=Flipped, options={"shift": 1.0}, transform=og.Transform(flip, ["shift"]))
    seen, grads = [], [np.arange(6.0).reshape(shape) + at for at, shape in enumerate([(2, 3), (3, 2), (2, 3)])]
    mine(params := [xp.zeros(grad.shape) for grad in grads], lr=0.5).step([xp.array(grad) for grad in grads])
    assert [host(param).tolist() for param in params] == [(-grad[::-1] - 0.5).tolist() for grad in grads]
    assert sorted(seen[-2:]) == [(1, 3, 2), (2, 2, 3)]  # A first step also tries it out, before it writes.


class Grafted:
    """Its `finish` reads what `adapt` has set from all arrays, an array's own number, and the optimizer's."""

    members = f"""T factor; {PREPARE % ", double& calls, double seen"} {{ factor = (calls += 1) + seen; }}
      INLINE Terms<T, 1> terms(T grad) const {{ return {{grad}}; }}
      template <class Options> INLINE void adapt(const Options&, double sum, double& seen) {{
        factor *= sum, seen += 10; }}
      INLINE T operator()(T grad) const {{ return grad; }}
      INLINE T finish(T transformed) const {{ return factor * transformed; }}"""
    states = (og.State("calls", per="array"), og.State("seen", per="optimizer"))

    def __init__(self, options, tick, calls, seen):
        calls += 1
        self.factor = float(calls + seen)

    def terms(self, grad):
        return (grad,)

    def adapt(self, options, total, seen):
        self.factor *= total
        seen += 10

    def __call__(self, grad):
        return grad

    def finish(self, transformed):
        return self.factor * transformed


def test_what_comes_before_a_transform_reaches_finish_in_every_batch(xp):
    declared = {"states": Grafted.states, "sums": og.Sums(1, over="all"), "transform": og.Transform(abs)}
    mine = make(Grafted.members, formula=Grafted, **declared)
    opt = mine(params := [xp.zeros((1, 2)), xp.zeros((3, 1))])
    for _ in range(2):
        opt.step([-xp.ones((1, 2)), xp.ones((3, 1)) * 2])
    assert [host(param).max() for param in params] == [-4 * (1 + 12), -8 * (1 + 12)]
    assert [float(opt.state[1][name]) for name in ("calls", "seen")] == [2, 20]
    with pytest.raises(ValueError, match="expected one matrix, since Mine has state for each array"):
        mine(xp.zeros((2, 2)), split=2)


def test_a_users_transform_takes_flatten_and_split_unless_it_has_those_names():
    def centre(stack):
        return stack - og.batched_product(np.ones((len(stack), 2, 2)), stack, alpha=0.5)

    grad = np.arange(8.0).reshape(4, 1, 2) ** 2
    make(formula=Flipped, transform=og.Transform(centre))(param := 0 * grad, flatten=True, split=2).step(grad)
    assert param.ravel().tolist() == [4, 8, -4, -8, 20, 24, -20, -24]
    own = {"split": 0.5, "flatten": True, "cautious_weight_decay": 2.0}
    make(formula=Flipped, options=own, transform=og.Transform(np.multiply, ["split"]))(param := np.zeros((1, 1))).step(
        np.ones((1, 1))
    )
    assert param.item() == -1


@pytest.mark.parametrize(
    ("members", "declared", "message"),
    [
        (Signed.members.replace("Terms<T, 2>", "Terms<T, 3>"), {"sums": og.Sums(2)}, "count of its Sums"),
        (Signed.members.replace("adapt", "adjust"), {"sums": og.Sums(2)}, "adapt"),
        (Centred.members.replace("update_row", "row"), {"states": Centred.states}, "update_row"),
        (Flipped.members.replace("finish", "end"), {"transform": og.Transform(abs)}, "finish"),
        (Flipped.members, {"follows_weights": True}, "follow"),
    ],
    ids=["terms", "adapt", "update_row", "finish", "follow"],
)
def test_a_missing_method_is_named_before_anything_is_written(xp, backend, members, declared, message):
    if backend == "numpy":
        pytest.skip("compiles nothing")
    opt = make(members, **declared)(param := ones(xp, (2, 2)))
    with pytest.raises(og.BuildError, match=message):
        opt.step(ones(xp, (2, 2)))
    assert (host(param) == 1).all()
    assert opt.state[0]["step"] == 0


@pytest.mark.parametrize(
    ("declared", "missing"),
    [
        ({"sums": og.Sums(2)}, "terms"),
        ({"states": Centred.states}, "margin_term"),
        ({"transform": og.Transform(abs)}, "finish"),
        ({"follows_weights": True}, "follow"),
    ],
)
def test_so_is_one_that_the_numpy_formula_lacks(declared, missing):
    opt = make(formula=descend, **declared)(param := np.ones((2, 2)))
    with pytest.raises(TypeError, match=f"formula: .*{missing}"):
        opt.step(np.ones((2, 2)))
    assert (param == 1).all()
    assert opt.state[0]["step"] == 0


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"states": [og.State("m", per="block")]}, "per of m: expected 'element'"),
        ({"states": [og.State("m", per="row", scalar=True)]}, "scalar=False"),
        ({"states": [og.State("m", per="row", start="param")]}, "start='param' only with"),
        ({"states": [og.State("m", per="column", with_mean=True)]}, "with_mean only with"),
        ({"states": [og.State("m", kept_for=bool)]}, "kept_for only with"),
        ({"states": [og.State("m", per="optimizer")]}, "over='all'"),
        ({"sums": 2}, "an og.Sums"),
        ({"sums": og.Sums(9)}, "at most 8"),
        ({"sums": og.Sums(1, over="rows")}, "over of sums"),
        ({"sums": og.Sums(1, ["m", "param"]), "states": ["m"]}, "in that order"),
        ({"sums": og.Sums(1), "trial": True}, "trial: expected False"),
        ({"row_axis": 1}, "0 or -2"),
        ({"transform": og.Transform(None)}, "expected a function"),
        ({"transform": og.Transform(abs, ["steps"])}, "name of an option, found 'steps'"),
        ({"transform": og.Transform(abs, dtype="kind"), "options": {"kind": 1.0}}, "to take words"),
        ({"transform": og.Transform(abs, dtype="kind"), "options": {"kind": ("float32", "int8")}}, "to take words"),
        ({"transform": og.Transform(abs), "sets_weights": True}, "beside sets_weights"),
        ({"transform": og.Transform(abs), "states": [og.State("m", per="column")]}, "beside column state"),
        ({"transform": og.Transform(abs, sums=og.Sums(1, over="all"))}, "Sums over each array"),
        ({"transform": og.Transform(abs, sums=og.Sums(1, ["m"])), "states": ["m"]}, "reads of sums"),
    ],
)
def test_parts_that_do_not_go_together_are_refused(declared, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make(formula=descend, **declared)


def test_a_transform_is_tried_on_a_matrix_of_full_rank_before_anything_is_written():
    def whiten(stack):
        return np.linalg.solve(np.linalg.cholesky(stack @ stack.swapaxes(1, 2)), stack)

    make(formula=Flipped, transform=og.Transform(whiten))(param := np.zeros((2, 4))).step(np.eye(2, 4))
    assert (param == -np.eye(2, 4)).all()
    opt = make(formula=Flipped, transform=og.Transform(lambda stack: stack.swapaxes(1, 2)))(param)
    with pytest.raises(ValueError, match="keep the shape"):
        opt.step(np.eye(2, 4))
    assert opt.state[0]["step"] == 0


def test_adapt_cannot_lose_a_write_to_an_arrays_own_number():
    class Writing(Signed):
        def __init__(self, options, tick, kept):
            self.kept = kept

        def adapt(self, total, count):
            self.kept[...] = total

    with pytest.raises(ValueError, match="read-only"):
        make(formula=Writing, sums=og.Sums(2), states=[og.State("kept", per="array")])(np.ones(1)).step(np.ones(1))


def test_int8_state_is_refused_beside_row_state():
    mine = make(formula=Centred, states=["moment", *Centred.states])
    with pytest.raises(ValueError, match="no 'int8' beside the row or column state"):
        mine(np.ones((2, 16), "float32"), state_dtype="int8")
