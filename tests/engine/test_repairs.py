"""Each kind of change between steps costs only its own repair. These tests count the work, and bench/ times it."""

import numpy as np
import pytest

import optim_gpu as og

from ..support import everything, host, ones

COUNT = 30


def arrays(xp, shape=(4, 16)):
    return [ones(xp, shape) for _ in range(COUNT)]


def first_values(params):
    return [host(param).flat[0] for param in params]


@pytest.mark.parametrize("kind", [float, np.float64, np.float32, int])
def test_a_number_in_each_group_is_only_written(xp, work, kind):
    params, grads = arrays(xp), arrays(xp)
    opt = og.SGD([{"params": each} for each in params], 0)
    opt.step(grads)
    work.clear()
    for number, group in enumerate(opt.param_groups):
        group["lr"] = kind(number)
        group.update(weight_decay=kind(2))
    opt.step(grads)
    assert first_values(params) == [1 - 3 * number for number in range(COUNT)]
    assert {type(group[name]) for group in opt.param_groups for name in ("lr", "weight_decay")} == {float}
    assert not work


def test_attributes_pairs_and_schedules_are_only_written(xp, work):
    def make():
        return og.Adam([{"params": each} for each in arrays(xp)], lambda step: 1 / (1 + step), ema_decay=0.5)

    opt, checked, grads = make(), make(), arrays(xp)
    for step in range(3):
        checked.param_groups[0].pop("eps")
        for group in checked.param_groups:
            group |= {"betas": (0.5, 0.1 * step), "ema_decay": 0.2 * step}
        checked.step(grads)
        work.clear()
        opt.betas, opt.ema_decay = [0.5, 0.1 * step], 0.2 * step
        opt.step(grads)
        assert not work or step == 0
    assert everything(opt) == everything(checked)


def test_a_number_that_the_rules_check_refuses_leaves_the_last_one(xp):
    opt = og.SGD([{"params": (param := ones(xp))}, {"params": ones(xp)}], 1, momentum=0.5, nesterov=True)
    with pytest.raises(ValueError, match=r"param_groups\[0\]: dampening"):
        opt.dampening = 0.5
    opt.step([ones(xp), None])
    opt.param_groups[1]["dampening"] = 0.5
    with pytest.raises(ValueError, match=r"param_groups\[1\]: dampening"):
        opt.step([ones(xp), None])
    opt.param_groups[1]["dampening"] = 0.0
    opt.step([ones(xp), None])
    assert host(param)[0] == 1 - 1.5 - 1.75


def test_a_number_replaces_a_schedule_an_array_or_a_dict(xp):
    groups = [{"lr": lambda step: 1}, {"lr": ones(xp, 1)}, {"lr_mult": {2: 1.0}}]
    opt = og.SGD([group | {"params": xp.zeros(1)} for group in groups], 1)
    opt.step([xp.ones(1)] * 3)
    for group, name in zip(opt.param_groups, ("lr", "lr", "lr_mult"), strict=True):
        group[name] = 2.0
    opt.step([xp.ones(1)] * 3)
    assert first_values(group["params"][0] for group in opt.param_groups) == [-3] * 3


def test_an_entry_of_lr_mult_is_only_written(xp, work):
    params, grads = arrays(xp), arrays(xp)
    opt = og.SGD([{"params": params[:2]}, {"params": params[2:]}], 1, lr_mult={5: 2})
    opt.step(grads)
    work.clear()
    opt.param_groups[1]["lr_mult"].update({5: 0, 7: 3})
    opt.step(grads)
    assert not work
    del opt.param_groups[1]["lr_mult"][7]
    opt.step(grads)
    assert first_values(params[5:8]) == [-1, -2, -4]
    assert work == {"groups checked": 1}


@pytest.mark.parametrize(("key", "value"), [(0, 1.0), ("w", 1.0), (1, -1.0), (1, "2")])
def test_a_bad_entry_of_lr_mult_is_refused(key, value):
    opt = og.SGD([{"params": np.ones(1)}, {"params": np.ones(1)}], lr_mult={})
    opt.step([np.ones(1)] * 2)
    opt.param_groups[1]["lr_mult"][key] = value
    with pytest.raises((TypeError, ValueError), match=r"param_groups\[1\]: lr_mult"):
        opt.step([np.ones(1)] * 2)


OTHER_FORMS = {
    "order": lambda xp, grad: grad.copy("F"),
    "dtype": lambda xp, grad: grad.astype("float16"),
    "rows": lambda xp, grad: og.Rows(xp.arange(4), grad.copy(), unique=True),
}


@pytest.mark.parametrize("other", OTHER_FORMS.values(), ids=OTHER_FORMS.keys())
def test_a_new_layout_moves_one_array_and_going_back_none(xp, work, other):
    opt, grads = og.SGD(params := arrays(xp), 1), arrays(xp)
    opt.step(grads)
    work.clear()
    for step in range(6):
        opt.step([grad if step % 2 or at != 3 else other(xp, grad) for at, grad in enumerate(grads)])
    assert work == {"plans": 1, "arrays planned": 1}
    assert first_values(params) == [-6] * COUNT


def test_a_moved_gradient_is_checked_like_a_new_one(xp):
    opt, grads = og.SGD(params := arrays(xp), 1), arrays(xp)
    opt.step(grads)
    shared = params[0].reshape(16, 4).T
    for bad, message in (
        (grads[3].T, "expected shape"),
        (grads[3].astype("int32"), "found int32"),
        (shared, "overlaps"),
    ):
        for _ in range(2):
            with pytest.raises((TypeError, ValueError), match=message):
                opt.step([*grads[:3], bad, *grads[4:]])
    opt.step(grads)
    assert first_values(params) == [-1] * COUNT


def test_an_overlap_is_seen_when_only_the_layout_differs(xp):
    memory = xp.zeros(64 * 3, "float32")
    params, others = [memory[64:128], *arrays(xp, 64)], arrays(xp, 64)
    opt = og.SGD(params, 1)
    opt.step([memory[:64], *others])
    with pytest.raises(ValueError, match="overlaps"):
        opt.step([memory[:128:2], *others])


def test_absent_gradients_need_no_plan_in_a_step_in_zero_grad_or_in_a_function(xp, work):
    opt, weights = og.SGD(params := arrays(xp), 1), arrays(xp)
    for step in range(6):
        grads = [None if step and at % 5 == step - 1 else grad for at, grad in enumerate(arrays(xp))]
        opt.step(grads)
        og.sgd_step(weights, grads, lr=1)
        opt.zero_grad(grads)
        assert not any(host(grad).any() for grad in grads if grad is not None)
        assert not work or step == 0
        work.clear()
    assert first_values(params) == first_values(weights) == [-4] * COUNT


@pytest.mark.parametrize("bound", [False, True])
def test_adding_a_group_looks_at_no_other(xp, work, bound):
    params, grads = arrays(xp), arrays(xp)
    opt = og.SGD(params[0], 1, grads=grads[0] if bound else None)
    work.clear()
    for param, grad in zip(params[1:], grads[1:], strict=True):
        opt.add_param_group({"params": param}, grads=grad if bound else None)
    assert work == {"groups checked": COUNT - 1}
    opt.step(None if bound else grads)
    assert first_values(params) == [0] * COUNT


def test_an_added_group_may_interleave_with_others_but_not_overlap_them(xp):
    matrix, grads = xp.zeros((4, 3), "float32"), [ones(xp, 4) for _ in range(3)]
    opt = og.SGD({"a": matrix[:, 0]}, 1, momentum=0.5, grads=grads[0])
    opt.step()
    opt.add_param_group({"params": {"b": matrix[:, 1]}}, grads=grads[1])
    taken = (matrix[:, 1], grads[0], opt.state["a"]["momentum_buffer"])
    for param, grad in [*((each, grads[2]) for each in taken), (matrix[:, 2], matrix[:, 0]), (grads[2], grads[2])]:
        with pytest.raises(ValueError, match="overlaps"):
            opt.add_param_group({"params": {"c": param}}, grads=grad)
    assert (list(opt.state), len(opt.param_groups)) == (["a", "b"], 2)
    opt.add_param_group({"params": {"c": matrix[:, 2]}}, grads=grads[2])
    opt.step()
    assert host(matrix)[0].tolist() == [-2.5, -1, -1]


def test_interleaved_weights_are_told_apart_once(xp, work):
    opt = og.SGD(list(xp.zeros((4, COUNT), "float32").T))
    for grads in [arrays(xp, 4) for _ in range(3)]:
        work.clear()
        opt.step(grads)
    assert not work


def test_all_those_changes_together_are_one_upload(cupy, trace):
    opt, grads = og.Adam([{"params": each} for each in arrays(cupy)], lr_mult={}), arrays(cupy)
    odd = [grads[0].copy("F"), None, *arrays(cupy)[2:]]
    for each in (grads, odd, grads):
        opt.step(each)
    with trace() as counts:
        opt.lr, opt.param_groups[3]["lr_mult"][3], opt.param_groups[4]["weight_decay"] = 0.5, 2, 0.1
        opt.step(odd)
    assert (counts.uploads, counts.syncs, counts.allocated_bytes, counts.modules_loaded) == (1, 0, 0, 0)


@pytest.mark.parametrize("before", ["load", "add"])
@pytest.mark.parametrize("edit", [lambda x: x.resize(2, refcheck=False), lambda x: setattr(x, "dtype", "float64")])
def test_state_that_is_edited_in_place_is_refused_also_before_it_was_described_anew(before, edit):
    opt = og.Adam([np.ones((4, 4), "float32")])
    opt.step({0: np.ones((4, 4))})
    opt.load_state_dict(opt.state_dict()) if before == "load" else opt.add_param_group({"params": np.ones(1)})
    edit(opt.state[0]["exp_avg"])
    with pytest.raises(ValueError, match=r"exp_avg of parameter 0: expected it to stay .* shape \(4, 4\)"):
        opt.step({0: np.ones((4, 4))})


def test_zero_grad_takes_no_dense_gradient_for_the_values_of_earlier_rows(xp):
    opt, values = og.SGD(ones(xp, (4, 4))), ones(xp, (2, 4))
    opt.zero_grad(og.Rows(xp.arange(2), values))
    with pytest.raises(ValueError, match="expected shape"):
        opt.zero_grad(values)


def test_a_new_scale_and_a_needless_setdefault_check_no_group(xp, work):
    opt = og.SGD([{"params": (param := ones(xp))}], 1, grad_scale=2)
    opt.step(ones(xp))
    work.clear()
    for scale in (4, xp.array([8.0]), 16.0):
        opt.grad_scale = scale
        opt.param_groups[0].setdefault("lr", 5)
        opt.step(ones(xp))
    assert (host(param)[0], work) == (1 / 16, {})
