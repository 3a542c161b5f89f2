"""`Combined` against one optimizer whose groups do the same."""

import copy
import json
import pickle
import weakref

import numpy as np
import pytest

import optim_gpu as og

from .support import assert_close, everything, host, normal, ones

SHAPES = {"a/w": (5, 4), "a/b": (4,), "c": (3,)}


def arrays(xp, seed):
    rng = np.random.default_rng(seed)
    return {name: xp.array(normal(rng, shape)) for name, shape in SHAPES.items()}


def halves(params):
    return {"a/w": params["a/w"]}, {name: params[name] for name in ("a/b", "c")}


def combined(params, grads=None, **options):
    """With so large an eps, the step shows the gradient's size."""
    (first, second), bound = halves(params), halves(grads) if grads else (None, None)
    return og.Combined(
        og.Adam(first, 0.1, eps=1, grads=bound[0]), og.Adam(second, 0.3, eps=1, grads=bound[1]), **options
    )


def single(params, **options):
    first, second = halves(params)
    return og.Adam([{"params": first, "lr": 0.1}, {"params": second, "lr": 0.3}], eps=1, **options)


def run(xp, opt, steps):
    for step in steps:
        grads = arrays(xp, 10 + step)
        grads["c"][0] *= np.inf if step == 1 and opt.skip_nonfinite else 1
        opt.step({} if step == 2 else {name: x for name, x in grads.items() if (step, name) != (3, "a/w")})
        yield step


OPTIONS = {
    "none": dict,
    "clip": lambda: {"clip_norm": 1},
    "scaler": lambda: {"clip_norm": 0.5, "grad_scale": og.LossScaler(4, interval=2)},
    "schedules": lambda: {"clip_norm": lambda step: 1 + step, "grad_scale": lambda step: 2.0**step},
    "scale alone": lambda: {"grad_scale": lambda step: 2.0**step},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS.keys())
def test_it_has_one_norm_one_skip_and_one_scale(xp, options):
    opt, plain = combined(params := arrays(xp, 0), **options()), single(twins := arrays(xp, 0), **options())
    for _ in zip(run(xp, opt, range(7)), run(xp, plain, range(7)), strict=True):
        if plain.grad_norm is None:
            assert opt.grad_norm is opt.skipped is None
        else:
            assert (float(opt.grad_norm), bool(opt.skipped)) == (
                pytest.approx(float(plain.grad_norm)),
                bool(plain.skipped),
            )
        assert float(getattr(opt.grad_scale, "scale", 0)) == float(getattr(plain.grad_scale, "scale", 0))
    for name in SHAPES:
        assert_close(params[name], twins[name], 7)
        assert opt.state[name]["step"] == plain.state[name]["step"]


@pytest.mark.usefixtures("two_gpus")
def test_optimizers_on_two_gpus_and_the_host(cupy):
    def put(values):
        return {"a/w": _on(cupy, 1, values["a/w"]), "a/b": values["a/b"], "c": _on(cupy, 0, values["c"])}

    params, scaler = put(arrays(np, 0)), og.LossScaler(4, interval=1)
    opt = og.Combined(*(og.SGD({name: x}, 0.1) for name, x in params.items()), clip_norm=1, grad_scale=scaler)
    plain = og.SGD(twins := arrays(np, 0), 0.1, clip_norm=1, grad_scale=og.LossScaler(4, interval=1))
    for step in range(4):
        grads = arrays(np, 10 + step)
        grads["a/b"][0] *= np.inf if step == 1 else 1
        opt.step(put(grads)), plain.step(grads)
        assert (bool(opt.skipped), float(scaler.scale)) == (step == 1, float(plain.grad_scale.scale))
    for name in SHAPES:
        assert_close(params[name], twins[name], 3)


def _on(cupy, device, values):
    with cupy.cuda.Device(device):
        return cupy.array(values)


def test_gradients_may_be_nested_listed_or_bound(xp):
    grads, results = arrays(xp, 1), []
    for given in ({"a": {"w": grads["a/w"], "b": grads["a/b"]}, "c": grads["c"]}, [*grads.values()], None):
        combined(params := arrays(xp, 0), None if given else grads, clip_norm=1).step(given)
        results.append([host(param).tolist() for param in params.values()])
    assert results[0] == results[1] == results[2]
    combined(params, grads).zero_grad()
    assert not any(host(grad).any() for grad in grads.values())


def test_positions_count_through_all_and_a_later_group_joins(xp):
    opt = og.Combined(first := og.SGD(ones(xp), 1), late := og.SGD([], 1), og.SGD(last := ones(xp), 2), clip_norm=100)
    opt.step({1: ones(xp)})
    late.add_param_group({"params": ones(xp, 1)})
    opt.step([None, 4 * ones(xp, 1), xp.array([3, 0, 0], "float32")])
    assert (float(opt.grad_norm), host(last).tolist(), [*opt.state]) == (5, [-7, -1, -1], [0, 1, 2])
    with pytest.raises(RuntimeError, match="step that instead"):
        first.step(ones(xp))


@pytest.mark.parametrize("options", [{}, {"clip_norm": 1}])
def test_a_gradient_that_the_last_optimizer_refuses_changes_none(xp, options):
    (opt := combined(arrays(xp, 0), **options)).step(grads := arrays(xp, 1))
    before = list(map(everything, opt.optimizers))
    with pytest.raises(ValueError, match="'c': expected shape"):
        opt.step(grads | {"c": ones(xp, 4)})
    assert list(map(everything, opt.optimizers)) == before


def mixed(params):
    first, second = halves(params)
    return og.Combined(og.Muon(first), og.Prodigy(second, d0=0.1), clip_norm=1, grad_scale=og.LossScaler(4, interval=2))


@pytest.mark.parametrize("way", ["file", "dict", "pickle", "copy"])
def test_it_resumes_to_the_bit(xp, way, tmp_path):
    list(run(xp, opt := mixed(params := arrays(xp, 0)), range(4)))
    other = mixed({name: x.copy() for name, x in params.items()})
    if way == "file":
        pytest.importorskip("safetensors")
        opt.save(tmp_path / "both"), other.load(tmp_path / "both")
        with pytest.raises(ValueError, match="of Muon, found one of 'Combined'"):
            other.optimizers[0].load(tmp_path / "both")
    elif way == "dict":
        other.load_state_dict(opt.state_dict())
    else:
        other = copy.deepcopy(opt) if way == "copy" else pickle.loads(pickle.dumps(opt))
    for each in (opt, other):
        list(run(xp, each, range(4, 8)))
    assert list(map(everything, other.optimizers)) == list(map(everything, opt.optimizers))
    assert float(other.grad_scale.scale) == float(opt.grad_scale.scale) != 4


def test_a_checkpoint_that_does_not_fit_changes_nothing_unless_it_may_fit_in_part(xp):
    list(run(xp, saved := mixed(arrays(xp, 0)), range(2)))
    opt = mixed(arrays(xp, 0) | {"c": ones(xp, 7)})
    for checkpoint, message in [(saved, r"optimizers\[1\]: parameter 'c'"), (saved.optimizers[0], "of Combined")]:
        with pytest.raises(ValueError, match=message):
            opt.load_state_dict(checkpoint.state_dict())
    assert (opt.state["a/w"]["step"], float(opt.grad_scale.scale)) == (0, 4)
    assert opt.load_state_dict(saved.state_dict(), strict=False) == ["c"]
    assert (opt.state["a/w"]["step"], float(opt.grad_scale.scale)) == (1, 2)


def test_options_are_attributes_and_a_refused_value_is_taken_back(xp):
    opt = og.Combined(og.SGD(param := ones(xp)), og.Adam(ones(xp)), og.Adafactor(ones(xp, 2), 1e-3))
    opt.lr, opt.clip_norm = 0.5, 1
    with pytest.raises(ValueError, match="lr_mult"):
        opt.lr_mult = ones(xp)  # which does not fit the last parameter
    assert [(group["lr"], group["lr_mult"]) for group in opt.param_groups] == [(0.5, 1)] * 3
    opt.step([xp.array([4, 0, 0], "float32"), None, None])
    assert host(param) == pytest.approx([0.5, 1, 1])


def test_the_average_replace_and_reset_reach_the_right_optimizer(xp):
    opt = og.Combined(og.SGD({"x": (x := ones(xp))}, 1), og.ASGD({"y": (y := ones(xp))}, 1, lambd=0, t0=0))
    for _ in range(3):
        opt.step([ones(xp), ones(xp)])
    with opt.averaged():
        assert (host(x)[0], host(y)[0]) == (-2, -1.5)
        with pytest.raises(RuntimeError, match="averaged"):
            opt.step([ones(xp), ones(xp)])
    opt.replace("y", y[:2].copy(), rows=[0, -1])
    opt.reset("x")
    assert (host(opt.full_precision("y", "ax")).tolist(), opt.state["x"]["step"]) == ([-1.5, -2], 0)


def test_what_it_refuses(xp):
    p, q = ones(xp), ones(xp)
    for message, optimizers, options in [
        ("each an argument; found list", [[og.SGD(p)]], {}),
        ("each once", [og.SGD(p)] * 2, {}),
        ("'w' in two", [og.SGD({"w": p}), og.SGD({"w": q})], {}),
        (r"optimizers\[\d\].*overlaps", [og.SGD(p), og.SGD(p[1:])], {}),
        (r"clip_norm: .* found it in optimizers\[1\]", [og.SGD(p), og.SGD(q, clip_norm=2)], {"clip_norm": 1}),
        ("grad_scale: expected it as an option of Combined", [og.SGD(p, grad_scale=2)], {}),
        ("clip_scope='array'", [og.SGD(p, clip_norm=1, clip_scope="array")], {"clip_norm": 1}),
        ("clip_norm: expected a number > 0", [og.SGD(p)], {"clip_norm": 0}),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            og.Combined(*optimizers, **options)


def test_a_graph_replays_it(cupy, capture):
    def weights(replayed):
        grads = arrays(cupy, 1)
        opt = combined(params := arrays(cupy, 0), grads, clip_norm=1, grad_scale=og.LossScaler(4, interval=1))
        opt.step()
        step = capture(opt.step).launch if replayed else opt.step
        for factor in (2, 1, np.inf):
            grads["c"] *= factor
            step()
        return [host(param).tolist() for param in params.values()], float(opt.grad_scale.scale)

    assert weights(replayed=True) == weights(replayed=False)


def test_on_one_gpu_a_step_neither_waits_nor_allocates(cupy, trace):
    (opt := combined(arrays(cupy, 0), arrays(cupy, 1), clip_norm=1, grad_scale=og.LossScaler())).step()
    with trace() as counts:
        opt.step()
    assert (counts.syncs, counts.uploads, counts.allocated_bytes) == (0, 0, 0)


def two_sgds(xp, **options):
    a, b = xp.ones(2), xp.ones(2)
    return a, b, [og.SGD({name: x}, lr=0.5, **options) for name, x in (("a", a), ("b", b))]


@pytest.mark.parametrize(("name", "value"), [("clip_norm", 0.5), ("grad_scale", 4.0), ("skip_nonfinite", True)])
def test_a_shared_option_that_one_optimizer_gets_later_is_not_dropped(xp, name, value):
    a, b, members = two_sgds(xp)
    opt = og.Combined(*members)
    setattr(members[1], name, value)
    with pytest.raises(ValueError, match=rf"{name}: expected it as an option of Combined, found it in optimizers\[1\]"):
        opt.step([xp.ones(2), xp.ones(2)])
    assert a.tolist() == b.tolist() == [1, 1]
    setattr(opt, name, value)
    opt.step([xp.ones(2), xp.ones(2)])
    assert a.tolist() == b.tolist() != [1, 1]


@pytest.mark.parametrize("shared", [{}, {"clip_norm": 9}])
@pytest.mark.parametrize("zero_grad", [False, True])
def test_gradients_may_not_overlap_what_another_optimizer_writes(xp, shared, zero_grad):
    a, b, members = two_sgds(xp, zero_grad=zero_grad)
    opt, x, y = og.Combined(*members, **shared), xp.zeros(2), xp.zeros(2)
    opt.step([x, y])
    for grads in [[b, y], [x, a], *[[x, x], [y, y]] * zero_grad]:
        with pytest.raises(ValueError, match="expected memory of its own"):
            opt.step(grads)
    x += 1
    opt.step([x, x + 0 if zero_grad else x])
    assert a.tolist() == b.tolist() == [0.5, 0.5]


def test_a_replacement_may_not_overlap_another_optimizers_weights(xp):
    a, b, members = two_sgds(xp)
    opt = og.Combined(*members)
    with pytest.raises(ValueError, match=r"parameter 'a' of optimizers\[0\]: expected memory of its own"):
        opt.replace("b", a[:1])
    opt.replace("b", b[:1])
    opt.step([xp.ones(2), xp.ones(1)])
    assert b.tolist() == [0.5, 1]


def test_an_error_says_whose_position_it_gives():
    with pytest.raises(ValueError, match=r"(?s)parameter 0: expected shape.*optimizers\[1\]"):
        og.Combined(og.SGD(np.ones(1)), og.SGD(np.ones(1))).step([np.ones(1), np.ones(2)])


def test_it_takes_any_number_of_optimizers():
    (opt := og.Combined(*(og.SGD(np.ones(1)) for _ in range(1024)), clip_norm=1)).step([np.ones(1)] * 1024)
    assert opt.grad_norm == 32


def test_a_checkpoint_of_more_optimizers_is_refused():
    *_, members = two_sgds(np)
    saved = og.Combined(*members).state_dict()
    with pytest.raises(ValueError, match="expected 1 optimizers, as in this one; found 2"):
        og.Combined(two_sgds(np)[2][0]).load_state_dict(saved)


def test_a_scheduled_norm_goes_on_after_a_load_into_a_run_that_stands_elsewhere():
    first, second = (og.Combined(*two_sgds(np)[2], clip_norm=og.schedules.linear(1, 9, 8)) for _ in range(2))
    for _ in range(3):
        first.step([np.ones(2)] * 2)
    saved = first.state_dict()
    saved["joint"]["calls"] = 5
    with pytest.warns(UserWarning, match="clip_norm"):
        second.load_state_dict(saved)
    assert [group["clip_norm"] for group in second.param_groups] == [6, 6]


def test_a_gradient_that_was_cleared_is_checked_again_beside_a_new_one(xp):
    opt, x, y = og.Combined(*two_sgds(xp, zero_grad=True)[2]), xp.zeros(2), xp.zeros(2)
    opt.step([x, y])
    with pytest.raises(ValueError, match="expected memory of its own"):
        opt.step([y, y])


@pytest.mark.parametrize("shared", [{}, {"clip_norm": 1.0}])
def test_a_refused_step_advances_no_schedule(xp, shared):
    members = [og.SGD({name: xp.ones(1)}, og.schedules.linear(1, 0, 4)) for name in "abc"]
    opt = og.Combined(*members, **shared)
    with pytest.raises(ValueError, match="shape"):
        opt.step({"b": xp.ones(1), "c": xp.ones(2)})
    assert [each.lr for each in members] == [1, 1, 1]
    opt.step({"b": xp.ones(1)})
    assert [each.lr for each in members] == [0.75, 0.75, 0.75]


@pytest.mark.parametrize("named", [False, True])
def test_its_config_makes_it_again(named):
    def made(make):
        arrays = [np.ones((2, 2)), np.ones(2), np.ones(3)]
        return make(dict(zip("wbc", arrays, strict=True)) if named else arrays), arrays

    def by_hand(params):
        parts = [[pair] for pair in params.items()] if named else [[each] for each in params]
        adam = og.AdamW([{"params": parts[1]}, {"params": parts[2], "lr": 0.5}], lr_mult={"c" if named else 1: 2})
        return og.Combined(og.Muon(parts[0]), adam, clip_norm=og.schedules.linear(1, 2, 4), grad_scale=og.LossScaler(4))

    opt, arrays = made(by_hand)
    twin, others = made(lambda params: og.from_config(json.loads(json.dumps(opt.config())), params))
    for each in (opt, twin):
        each.step([np.full_like(x, 3) for x in arrays])
    assert twin.config() == opt.config()
    assert all((x == other).all() for x, other in zip(arrays, others, strict=True))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ([["a"], ["a"]], "no other optimizer has"),
        ([["a"], []], "parameter 'b' under the 'keys'"),
        ([["a"], None], "None"),
    ],
)
def test_a_config_must_give_each_parameter_to_one_optimizer(keys, cause):
    config = {"type": "combined", "optimizers": [{"type": "sgd", "keys": own} for own in keys]}
    with pytest.raises(ValueError, match=cause):
        og.from_config(config, {"a": np.ones(1), "b": np.ones(1)})


def test_a_config_that_reorders_the_parameters_takes_gradients_only_by_name():
    config = {"Type": "Combined", "clip norm": "5", "optimizers": [{"type": "sgd", "Keys ": x, "lr": 1} for x in "ba"]}
    opt = og.from_config(config, params := {"a": np.zeros(1), "b": np.zeros(1)})
    with pytest.raises(TypeError, match="a dict by name"):
        opt.step([np.ones(1), np.ones(1)])
    opt.step({"a": np.full(1, 30.0), "b": np.full(1, 40.0)})
    assert [each.item() for each in params.values()] == pytest.approx([-3, -4])


def test_a_config_may_have_names_and_positions_in_one_optimizer():
    a, b, c = (np.zeros(1) for _ in range(3))
    groups = [{"params": {"b": b}}, {"params": [c], "lr": 2}]
    config = og.Combined(og.SGD([a], 1), og.SGD(groups, 1)).config()
    grads = [np.ones(1) for _ in range(3)]
    og.from_config(config, [{"params": [a]}, {"params": {"b": b}}, {"params": [c]}], grads=grads).step()
    assert (a, b, c) == (-1, -1, -2)


def test_its_backend_is_that_of_the_first_optimizer_with_parameters(xp, backend):
    assert og.Combined(og.SGD([]), og.SGD(xp.ones(1))).backend == backend


def test_replace_lets_go_of_the_old_weights():
    opt = og.Combined(og.SGD(old := np.ones(2)))
    gone = weakref.ref(old)
    del old
    opt.replace(0, np.ones(3))
    assert gone() is None


def test_a_capture_that_one_optimizer_refuses_locks_none(cupy, capture):
    rates = 1, og.schedules.constant(1)
    opt = og.Combined(*(og.SGD(cupy.ones(1), lr, grads=cupy.ones(1)) for lr in rates))
    opt.step()
    with pytest.raises(RuntimeError, match="schedule"):
        capture(opt.step)
    opt.optimizers[0].lr = 0.5
    assert opt.param_groups[0]["lr"] == 0.5
