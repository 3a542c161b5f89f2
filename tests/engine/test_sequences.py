"""Random sequences of what a training program does, on every backend, beside the plain model."""

import copy
import itertools

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import optim_gpu as og

from ..model import Model
from ..support import assert_follows, host, normal
from ..table import CASES

pytestmark = pytest.mark.filterwarnings("ignore:.*the saved options replace")  # test_load_options.py tests it.

SHAPES = st.sampled_from([(5, 3), (7,), (2, 3, 2)])
EDITS = [
    ("lr", 0.02),
    ("lr", og.schedules.linear(0.1, 0.01, 10)),
    ("lr", 0.005),
    ("weight_decay", 0),
    ("weight_decay", 0.3),
    ("maximize", True),
    ("clip_value", 0.5),
    ("weight_decay", 0.1),
    ("lr_mult", 2),
    ("ema_decay", 0.5),
    ("ema_decay", 0.75),
    ("zero_grad", True),
]
#: By parameter: the gradients of a step that are not dense float64 in C order.
FORMS = st.dictionaries(st.integers(0, 3), st.sampled_from(["F", "float32", "rows"]), max_size=2)
CLIP_NORM, GROWTH_INTERVAL = 4, 3


class Training(RuleBasedStateMachine):
    """Each group has one parameter, which a Model follows."""

    def __init__(self, xp, case, path):
        super().__init__()
        self.xp, self.case, self.path, self.rng = xp, case, path, np.random.default_rng(0)
        self.params, self.models, self.saved = [], [], None
        self.calls, self.scale, self.streak = 0, 8.0, 0

    def new_group(self, shape):
        self.params.append(self.xp.asarray(normal(self.rng, shape, "float64")))
        self.models.append(Model(self.case.but(clip_norm=CLIP_NORM), self.params[-1]))
        return {"params": [self.params[-1]]}

    def make(self, groups):
        self.scaler = og.LossScaler(8, interval=GROWTH_INTERVAL)
        self.opt = self.case.optimizer(groups, clip_norm=CLIP_NORM, grad_scale=self.scaler)

    @initialize(shape=SHAPES)
    def start(self, shape):
        self.make([self.new_group(shape)])

    @precondition(lambda self: len(self.params) < 4)
    @rule(shape=SHAPES)
    def add_a_group(self, shape):
        self.opt.add_param_group(self.new_group(shape))

    @rule(group=st.integers(0, 3), edit=st.sampled_from(EDITS))
    def edit(self, group, edit):
        for options in (self.opt.param_groups, [model.options for model in self.models]):
            options[group % len(options)].update([edit])

    @rule(edit=st.sampled_from([("lr", 0.01), ("weight_decay", 0.2)]))
    def edit_every_group(self, edit):
        for number, both in enumerate(zip(self.opt.param_groups, self.models, strict=True), 1):
            both[0][edit[0]] = both[1].options[edit[0]] = edit[1] / number

    @rule(at=st.integers(0, 3), factor=st.sampled_from([0.5, 3.0]))
    def edit_a_factor(self, at, factor):
        group = self.opt.param_groups[at := at % len(self.params)]
        if not isinstance(group["lr_mult"], dict):
            group["lr_mult"] = {}
        group["lr_mult"][at] = self.models[at].options["lr_mult"] = factor

    @rule(absent=st.sets(st.integers(0, 3)), transposed=st.booleans())
    def zero_gradients(self, absent, transposed):
        present = [at for at in range(len(self.params)) if at not in absent]
        grads = {at: self.xp.ones(self.params[at].shape, order="F" if transposed else "C") for at in present}
        self.opt.zero_grad(grads)
        assert not any(host(grad).any() for grad in grads.values())

    @rule(steps=st.lists(st.tuples(st.sets(st.integers(1, 3)), FORMS, st.integers(0, 3)), min_size=1, max_size=3))
    def step_or_skip(self, steps):
        for absent, forms, luck in steps:
            values = {
                at: normal(self.rng, x.shape).astype(float) for at, x in enumerate(self.params) if at not in absent
            }
            rows = {at: np.array([1, 0]) for at in values if forms.get(at) == "rows"}
            values |= {at: values[at][:2] for at in rows}
            if skipped := luck == 3:
                values[max(values)].flat[-1] = np.inf
            arrays = {
                at: self.xp.array(
                    x * self.scale,
                    "float32" if forms.get(at) == "float32" else "float64",
                    order="F" if forms.get(at) == "F" else "C",
                )
                for at, x in values.items()
            }
            self.opt.step(arrays | {at: og.Rows(self.xp.array(rows[at]), arrays[at], unique=True) for at in rows})
            assert bool(self.opt.skipped) == skipped
            for at, grad in arrays.items():
                assert (host(grad) == (0 if self.models[at].options["zero_grad"] else values[at] * self.scale)).all()
            self.follow({} if skipped else values, rows)

    def follow(self, values, rows):
        norm = np.sqrt(sum((each**2).sum() for each in values.values()))
        for at, grad in values.items():
            options = self.models[at].options
            lr = options["lr"]
            options["lr"] = lr(self.calls) if callable(lr) else lr
            self.models[at].step_rows(rows[at], grad, norm) if at in rows else self.models[at].step(grad, norm)
            options["lr"] = lr
        self.calls, self.streak = self.calls + 1, (self.streak + 1) % GROWTH_INTERVAL if values else 0
        self.scale *= 0.5 if not values else 1 if self.streak else 2

    @rule()
    def save(self):
        self.opt.save(self.path)
        self.saved = copy.deepcopy((self.models, self.calls, self.scale, self.streak)), list(map(host, self.params))

    @precondition(lambda self: self.saved)
    @rule(anew=st.booleans())
    def load(self, anew):
        """A schedule is not saved, and a live one stays."""
        (models, *counts), weights = copy.deepcopy(self.saved)
        if anew:
            del self.params[len(models) :]
            self.make([{"params": [param]} for param in self.params])
        elif len(models) < len(self.params):
            with pytest.raises(ValueError, match="expected"):
                self.opt.load(self.path)
            return
        for group, model in zip(self.opt.param_groups, models, strict=True):
            group["lr"] = model.options["lr"] if callable(model.options["lr"]) else 1.0
        self.opt.load(self.path)
        self.models, (self.calls, self.scale, self.streak) = models, counts
        for param, values in zip(self.params, weights, strict=True):
            param[...] = self.xp.asarray(values)

    @invariant()
    def it_follows_the_model(self):
        assert float(self.scaler.scale) == self.scale
        for at, (param, model) in enumerate(zip(self.params, self.models, strict=True)):
            assert self.opt.state[at]["step"] == model.t
            # A skipped step makes state too, and a load resets what the file lacks.
            assert_follows(model, param, {name: self.opt.state[at][name] for name in model.state})


@pytest.mark.sampled("sgd", ci="nadam")
@pytest.mark.parametrize("name", ["sgd-dampened", "adam-all", "nadam-all", "adagrad-decayed", "rmsprop-all"])
def test_any_sequence_follows_the_model(xp, backend, name, tmp_path):
    pytest.importorskip("safetensors")
    paths = (tmp_path / f"{number}.safetensors" for number in itertools.count())
    effort = settings(max_examples=10 if backend == "cuda" else 30, stateful_step_count=25)
    run_state_machine_as_test(lambda: Training(xp, CASES[name], next(paths)), settings=effort)
