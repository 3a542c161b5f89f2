"""Options as attributes."""

import copy
import dataclasses
import functools
import inspect
import pickle

import numpy as np
import pytest

import optim_gpu as og

from ..support import everything, host, ones
from ..table import AROUND, every_case


@pytest.mark.parametrize("made_with", [{}, {"clip_norm": 100, "grad_scale": 1}])
@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("weight_decay", 0.5, 0.55),
        ("clip_norm", 2, 0.8),
        ("grad_scale", 8, 0.95),
        ("maximize", True, 1.4),
        ("clip_value", 1, 0.9),
        ("bounds", (0.7, None), 0.7),
        ("lr_mult", {0: 2}, 0.2),
    ],
)
def test_an_assignment_changes_the_next_step(xp, made_with, name, value, expected):
    opt = og.SGD(param := ones(xp, 1), 0.1, grads=4 * ones(xp, 1), **made_with)
    opt.step(), opt.step(), param.fill(1)
    setattr(opt, name, value)
    opt.step()
    assert getattr(opt, name) == value
    assert host(param) == pytest.approx(expected, abs=1e-6)


@every_case
def test_every_option_reads_as_it_was_given_and_can_be_set_again(case):
    opt = case.optimizer(np.ones(1), **AROUND)
    config = opt.config()
    for name in config.keys() - {"type", "zero_grad", "convention", "rounding", "state_dtype", "seed", "complex_mode"}:
        assert getattr(opt, name) == opt.param_groups[0].get(name, config[name])
        assert name in dir(opt)
        setattr(opt, name, getattr(opt, name))
    assert opt.config() == config


def test_it_reads_the_first_group_sets_all_and_reaches_checkpoints():
    groups = [{"params": {"a": np.ones(1)}, "eps": 0.5}, {"params": {"b": np.ones(1)}, "eps": 0.5}]
    opt = og.Adam(groups)
    assert opt.eps == 0.5
    opt.eps, opt.lr_mult, opt.clip_norm, opt.skip_nonfinite = 0.25, {"b": 2}, 3, True
    opt.add_param_group({"params": {"c": np.ones(1)}})
    found = [(group["eps"], group["lr_mult"], group["clip_norm"]) for group in opt.param_groups]
    assert found == [(0.25, {}, 3), (0.25, {"b": 2}, 3), (1e-8, 1, 3)]
    opt.step({"a": np.full(1, np.inf)})
    assert opt.skipped
    assert everything(copy.deepcopy(opt)) == everything(opt)
    opt.clip_norm, opt.skip_nonfinite = None, False
    opt.step({"a": np.ones(1)})
    assert opt.grad_norm is None


def test_the_scope_of_clipping_can_change():
    opt = og.SGD([{"params": (params := [np.zeros(1), np.zeros(1)]), "clip_norm": 1, "clip_scope": "array"}], 1)
    for scope, expected in (("global", [-0.6, -0.8]), ("array", [-1.6, -1.8])):
        opt.clip_scope = scope
        opt.step([np.full(1, 3.0), np.full(1, 4.0)])
        assert np.ravel(params) == pytest.approx(expected)


def test_a_schedule_reads_as_its_next_value_and_an_array_is_written_in_place(xp):
    opt = og.SGD(param := ones(xp), 1, grad_scale=(scale := xp.array(2.0)))
    opt.weight_decay = og.schedules.linear(0, 1, 4)
    opt.grad_scale *= 2
    opt.step(ones(xp))
    assert (opt.weight_decay, host(param)[0], opt.grad_scale is scale) == (0.25, 0.75, True)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("eps", -1, "eps: expected"),
        ("clip_norm", 0, "clip_norm: expected"),
        ("grad_scale", 0, "grad_scale: expected"),
        ("skip_nonfinite", "yes", "expected True or False"),
        ("bounds", (0, 1), r"param_groups\[1\]: bounds: expected real parameters"),
        ("lr_mult", {"a": 1}, "have no names"),
        ("grad_scale", og.LossScaler(), "fixed at construction"),
        *(
            (name, None, f"{name}: it is fixed")
            for name in ("convention", "rounding", "state_dtype", "seed", "complex_mode")
        ),
        ("backend", "numpy", "no setter"),
        ("zero_grad", True, "that is a method"),
    ],
)
def test_a_refused_assignment_changes_nothing(name, value, cause):
    opt = og.Adam([{"params": np.ones(1)}, {"params": np.ones(1, complex)}])
    before = everything(opt)
    with pytest.raises((TypeError, ValueError, AttributeError), match=cause):
        setattr(opt, name, value)
    assert everything(opt) == before


def test_a_scalers_options_read_but_are_fixed():
    opt = og.SGD(np.ones(1), grad_scale=og.LossScaler(interval=7))
    assert opt.grad_scale.interval == 7
    for owner, name in ((opt.grad_scale, "interval"), (opt, "grad_scale"), (opt, "skip_nonfinite")):
        with pytest.raises(ValueError, match=r"fixed at construction|beside a LossScaler"):
            setattr(owner, name, 0)


def test_other_attributes_stay_plain_unless_an_option_was_meant():
    opt = og.SGD(np.ones(1))
    opt.epoch = 3
    for name, meant in (("learning_rate", "lr"), ("weight_decy", "weight_decay")):
        with pytest.raises(AttributeError, match=f"no effect.*did you mean '{meant}'"):
            setattr(opt, name, 0.5)
    assert (opt.epoch, opt.lr, hasattr(opt, "betas"), hasattr(opt, "learning_rate")) == (3, 1e-3, False, False)
    with pytest.raises(AttributeError, match="did you mean 'lr'"):
        og.Combined(opt).learning_rate = 0.5


def test_an_attribute_that_comes_and_goes_in_every_step_is_spell_checked_once(monkeypatch):
    asked, opt = [], og.SGD(np.ones(1))
    monkeypatch.setattr("optim_gpu.interface.hint", lambda name, options: asked.append(name) or "")
    for _ in range(3):
        opt.comes_and_goes = 1  # as GradScaler's found_inf
        del opt.comes_and_goes
    assert asked == ["comes_and_goes"]


class Before(og.SGD):
    def __init__(self, params, lr):
        self.weight_decay = "mine"
        super().__init__(params, lr)


class After(og.SGD):
    def __init__(self, params, lr):
        super().__init__(params, lr)
        self.set_up()

    def set_up(self):
        self.weight_decay, self.seed = "mine", 5


class Declares:
    weight_decay = "mine"


class Mixed(og.SGD, Declares):
    pass


@dataclasses.dataclass
class Generated(og.SGD):
    params: object
    rate: float

    def __post_init__(self):
        super().__init__(self.params, self.rate)
        self.weight_decay = "mine"


@pytest.mark.parametrize("kind", [Before, After, Mixed, Generated])
def test_a_subclass_keeps_a_name_that_it_uses_for_itself(kind):
    opt = pickle.loads(pickle.dumps(kind(np.ones(1), 0.25)))
    assert opt.weight_decay == "mine"
    opt.weight_decay, opt.maximize = 100.0, True
    opt.step(np.ones(1))
    assert (opt.weight_decay, opt.param_groups[0]["params"][0]) == (100, 1.25)


def test_a_new_value_compiles_and_plans_nothing_and_a_captured_step_refuses_it(cupy, trace):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        opt = og.SGD(ones(cupy), grads=ones(cupy), clip_norm=1, grad_scale=1)
        opt.step()
        with trace() as counts:
            opt.weight_decay, opt.clip_norm, opt.grad_scale = 0.5, 2, 4
            opt.step()
        assert (counts.modules_loaded, counts.allocated_bytes, counts.syncs) == (0, 0, 0)
        stream.begin_capture(), opt.step(), stream.end_capture()
    for name in ("weight_decay", "clip_norm", "grad_scale"):
        with pytest.raises(RuntimeError, match="CUDA graph"):
            setattr(opt, name, 3)
    assert (opt.weight_decay, opt.clip_norm, opt.grad_scale) == (0.5, 2, 4)


def test_a_function_that_only_resembles_a_method_is_refused_like_any_caller():
    def step(opt):
        opt.weight_decay = -1.0

    with pytest.raises(ValueError, match="weight_decay: expected"):
        step(og.SGD(np.ones(1)))


@pytest.mark.parametrize("combined", [False, True])
@pytest.mark.parametrize(
    ("name", "own"),
    [
        ("lr", 1),
        ("lr", og.schedules.constant(1)),
        ("lr", np.array(1e-3)),
        ("weight_decay", 0.5),
        ("betas", (0.5, 0.999)),
        ("lr_mult", {"b": 2}),
        ("bounds", (np.zeros(1), None)),
    ],
)
def test_an_option_in_which_the_groups_differ_cannot_be_assigned(combined, name, own):
    a, b = {"params": {"a": np.ones(1)}}, {"params": {"b": np.ones(1)}, name: own}
    opt = og.Combined(og.Adam([a]), og.Adam([b])) if combined else og.Adam([a, b])
    before = [dict(group) for group in opt.param_groups]
    with pytest.raises(ValueError, match=f"{name}: expected the same value in all groups.*param_groups"):
        setattr(opt, name, getattr(opt, name))
    assert all(group[name] is old[name] for group, old in zip(opt.param_groups, before, strict=True))
    opt.eps *= 2
    assert [group["eps"] for group in opt.param_groups] == [2e-8, 2e-8]


def test_a_bad_value_is_refused_in_a_subclasss_method_too():
    class Mine(og.SGD):
        def decay(self, value):
            self.weight_decay = value

    opt = Mine(np.ones(1))
    opt.decay(0.5)
    with pytest.raises(ValueError, match="weight_decay: expected"):
        opt.decay(-1)
    assert opt.weight_decay == opt.param_groups[0]["weight_decay"] == 0.5


@pytest.mark.parametrize("kind", ["alone", "combined", "scheduled", "by array"])
def test_a_new_clip_norm_is_only_written_into_the_table(xp, work, kind):
    groups = [{"params": xp.zeros(1)}, {"params": xp.zeros(1)}]
    limit = (lambda i: i + 1.0) if kind == "scheduled" else 1.0
    if kind in ("combined", "scheduled"):
        opt = og.Combined(*(og.SGD([group], 1) for group in groups), clip_norm=limit)
    else:
        opt = og.SGD(groups, 1, clip_norm=limit, clip_scope="array" if kind == "by array" else "global")
    opt.step(grads := [xp.full(1, 30.0), xp.full(1, 40.0)])
    work.clear()
    for limit in (2.0, 3.0):
        opt.lr = 1.0
        if kind != "scheduled":
            opt.clip_norm = limit
        opt.step(grads)
    assert not work
    expected = [-6, -6] if kind == "by array" else [-3.6, -4.8]
    assert [host(group["params"]).item() for group in groups] == pytest.approx(expected, rel=1e-6)


def test_a_new_clip_norm_reaches_later_groups_edits_and_checkpoints():
    opt = og.SGD(np.zeros(1), 1, clip_norm=1)
    opt.step(np.ones(1))
    opt.clip_norm = 2
    opt.add_param_group({"params": np.zeros(1)})
    opt.param_groups[0]["momentum"] = 0.5
    assert [group["clip_norm"] for group in copy.deepcopy(opt).param_groups] == [2, 2]
    assert opt.config()["clip_norm"] == opt.state_dict()["defaults"]["clip_norm"] == 2


def test_marking_a_constructors_end_leaves_the_class_as_it_was_written():
    class Counted:
        def __new__(cls, params, **options):
            made = super().__new__(cls)
            vars(made)["count"] = len(params)
            return made

    class Preset(og.Adam, Counted):
        __init__ = functools.partialmethod(og.Adam.__init__, lr=0.25)

    class Own(og.SGD):
        def __init__(self, params, rate=0.5):
            super().__init__(params, rate)
            self.twin = copy.deepcopy(self)

    opt, own = Preset([np.ones(1)]), Own(np.ones(1))
    own.twin.momentum = 0.5
    assert (opt.lr, opt.count, own.twin.param_groups[0]["momentum"]) == (0.25, 1, 0.5)
    assert inspect.getfullargspec(Own.__init__)[:4] == (["self", "params", "rate"], None, None, (0.5,))
    assert str(inspect.signature(Own)) == "(params, rate=0.5)"
