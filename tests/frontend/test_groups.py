import pytest

import optim_gpu as og

from ..support import host, ones


@pytest.fixture
def trio(xp):
    """Three weights, two groups, and a call that steps and returns how far each weight fell."""
    params = {name: xp.zeros(3, "float32") for name in "abc"}

    def make(first=(), second=(), **options):
        groups = [{"params": {"a": params["a"], "b": params["b"]}, **dict(first)}]
        opt = og.SGD([*groups, {"params": {"c": params["c"]}, **dict(second)}], grads=[ones(xp)] * 3, **options)

        def falls():
            before = [host(param)[0] for param in params.values()]
            opt.step()
            return [start - host(param)[0] for start, param in zip(before, params.values(), strict=True)]

        return opt, falls

    return make


def test_a_group_overrides_the_constructor(trio):
    opt, falls = trio(second={"lr": 4, "maximize": True}, lr=1)
    assert falls() == [1, 1, -4]
    assert [(group["lr"], group["momentum"]) for group in opt.param_groups] == [(1, 0), (4, 0)]


def test_edits_apply_from_the_next_step(trio):
    opt, falls = trio(lr=1)
    assert falls() == [1, 1, 1]
    opt.param_groups[1]["lr"] *= 2
    assert falls() == [1, 1, 2]
    opt.param_groups[0].update(momentum=0.5)
    assert (falls(), falls()) == ([1, 1, 2], [1.5, 1.5, 2])


def test_lr_reads_the_first_group_and_sets_them_all(trio):
    opt, falls = trio({"lr": 2}, {"lr": 2, "lr_mult": 3})
    assert opt.lr == 2
    opt.lr = 0.5
    assert falls() == [0.5, 0.5, 1.5]
    with pytest.raises(ValueError, match="lr: expected"):
        opt.lr = -1
    assert opt.lr == 0.5


def test_lr_mult_by_name_spans_groups_and_may_be_edited_in_place(trio):
    opt, falls = trio(lr=1, lr_mult={"b": 2, "c": 0})
    assert falls() == [1, 2, 0]
    opt.param_groups[0]["lr_mult"]["a"] = 4
    assert falls() == [4, 2, 0]
    opt.param_groups[0]["lr_mult"] = 3
    assert falls() == [3, 3, 0]


@pytest.mark.parametrize("where", [{"lr_mult": {"z": 1}}, {"second": {"lr_mult": {"a": 1}}}, {"lr_mult": {"a": -1}}])
def test_a_bad_lr_mult_is_refused(trio, where):
    with pytest.raises(ValueError, match="lr_mult"):
        trio(**where)


@pytest.mark.parametrize(("key", "value"), [("lr", float("nan")), ("nesterov", "yes"), ("momentun", 1), ("params", [])])
def test_a_bad_edit_stops_every_step_until_it_is_mended(trio, key, value):
    opt, falls = trio(lr=1)
    before = dict(opt.param_groups[1])
    opt.param_groups[0]["lr"] = 2
    opt.param_groups[1][key] = value
    for _ in range(2):
        with pytest.raises((TypeError, ValueError), match=rf"param_groups\[1\]: .*{key}"):
            opt.step()
    assert opt.state["a"]["step"] == 0
    opt.param_groups[1].clear()
    opt.param_groups[1].update(before)
    assert falls() == [2, 2, 1]


def test_the_callers_group_is_not_changed(xp):
    group = {"params": [ones(xp)], "lr": 0.5}
    og.Adam([group]).lr = 1
    assert (list(group), group["lr"]) == (["params", "lr"], 0.5)
