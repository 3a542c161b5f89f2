"""One table of checks for the methods that every kind of optimizer has, or refuses by name.

Each check gets a `Subject`: SGD with momentum 0.5, lr 1 and an EMA of 0.5, for weights "a" and "b" that start as 0.
`MuonAdamW` takes other steps, so test_muon_adamw.py compares its methods with those of a `Combined`.
"""

import copy
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest

import optim_gpu as og
from optim_gpu.interface import OptimizerBase

OPTIONS = {"lr": 1.0, "momentum": 0.5, "ema_decay": 0.5}
SIZE = 40


@dataclass
class Subject:
    opt: Any
    weights: dict[str, Any]
    refuses: set[str]
    new: Callable[[Any], Any] = np.array  #: makes an array or a tensor of host values

    def key(self, name):
        return name

    def step(self):
        self.opt.step({name: self.new(np.ones(x.shape, "float32")) for name, x in self.weights.items()})

    def values(self, name="a"):
        return set(self.weights[name].tolist())


def step(subject, _):
    subject.step(), subject.step()
    assert subject.values("a") == subject.values("b") == {-2.5}


def zero_grad(subject, _):
    grads = {name: subject.new(np.ones(SIZE, "float32")) for name in subject.weights}
    if subject.key("a") is subject.weights["a"]:
        subject.weights["a"].grad = grads["a"]
        subject.opt.zero_grad(set_to_none=False)
    else:
        subject.opt.zero_grad(grads)
    assert not grads["a"].any()


def add_param_group(subject, _):
    subject.weights["c"] = added = subject.new(np.zeros(SIZE, "float32"))
    subject.opt.add_param_group({"params": [("c", added)], "lr": 2})
    subject.step()
    assert subject.values("c") == {-2}


def replace(subject, _):
    subject.step()
    subject.opt.replace(subject.key("b"), new := subject.new(np.zeros(2, "float32")), [0, -1])
    subject.weights["b"] = new
    subject.step()
    assert new.tolist() == [-1.5, -1]


def reset(subject, _):
    subject.step()
    subject.opt.reset(subject.key("b"))
    subject.step()
    assert (subject.values("a"), subject.values("b")) == ({-2.5}, {-2})
    subject.opt.reset()
    subject.step()
    assert (subject.values("a"), subject.values("b")) == ({-3.5}, {-3})


def release_graphs(subject, _):
    subject.step()
    subject.opt.release_graphs()
    subject.step()
    assert subject.values("a") == subject.values("b") == {-2.5}


def averaged(subject, _):
    subject.step(), subject.step()
    with subject.opt.averaged():
        assert subject.values("a") == subject.values("b") == {-1.75}
        with pytest.raises(RuntimeError, match="averaged"):
            subject.step()
    assert subject.values("a") == subject.values("b") == {-2.5}


def full_precision(subject, _):
    subject.step()
    assert subject.opt.full_precision(subject.key("b")).tolist() == [-1] * SIZE
    assert subject.opt.full_precision(subject.key("b"), "momentum_buffer").tolist() == [1] * SIZE


def config(subject, _):
    written = json.loads(json.dumps(subject.opt.config()))
    twin = og.from_config(written, weights := {name: np.zeros(SIZE, "float32") for name in "ab"})
    twin.step({name: np.full(SIZE, 1000, "float32") for name in "ab"})
    assert (twin.config(), twin.momentum) == (written, 0.5)
    assert np.linalg.norm([*weights.values()]) == pytest.approx(100)


def _goes_back(subject, save, load):
    subject.step()
    saved = save()
    subject.step()
    load(saved)
    subject.step()
    assert subject.values("a") == subject.values("b") == {-4}


def state_dict(subject, _):
    _goes_back(subject, lambda: copy.deepcopy(subject.opt.state_dict()), subject.opt.load_state_dict)


def save(subject, path):
    _goes_back(subject, lambda: subject.opt.save(path), lambda _: subject.opt.load(path, options=False, strict=False))


def load(subject, path):
    with pytest.raises(FileNotFoundError):
        subject.opt.load(path.with_name("missing"))


def attributes(subject, _):
    opt = subject.opt
    opt.lr *= 2
    subject.step()
    assert (opt.lr, opt.momentum, subject.values("b")) == (2, 0.5, {-2})
    assert {group["lr"] for group in opt.param_groups} == {2}
    assert (float(opt.grad_norm), bool(opt.skipped)) == (pytest.approx((2 * SIZE) ** 0.5), False)
    assert opt.state[subject.key("b")]["step"] == 1
    assert opt.backend in ("cuda", "native", "numpy", None)
    assert {"lr", "momentum", "clip_norm"} <= {*dir(opt)}


CHECKS = [step, zero_grad, add_param_group, replace, reset, averaged, full_precision, config, state_dict, save, load]
CHECKS += [release_graphs]
every_check = pytest.mark.parametrize("check", [*CHECKS, attributes], ids=lambda check: check.__name__)


def run_check(check, subject, path):
    assert isinstance(subject.opt, OptimizerBase)
    if check.__name__ not in subject.refuses:
        return check(subject, path)
    with pytest.raises(TypeError, match=f"{check.__name__}: {type(subject.opt).__name__} refuses it, since"):
        check(subject, path)
