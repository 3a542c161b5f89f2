"""The table of surface.py, for all kinds of optimizer but `Sharded`, which distributed/on_mpi.py tries."""

import numpy as np
import pytest

import optim_gpu as og
from optim_gpu.interface import OptimizerBase

from .surface import CHECKS, OPTIONS, SIZE, Subject, every_check, run_check


def test_the_table_has_every_method_of_the_base():
    methods = {name for name in vars(OptimizerBase) if not name.startswith("_")}
    assert methods == {check.__name__ for check in CHECKS} | {"load_state_dict"}


def made(module, params, combined):
    if combined:
        return module.Combined(*(module.SGD([pair], **OPTIONS) for pair in params.items()), clip_norm=100)
    return module.SGD(list(params.items()), **OPTIONS, clip_norm=100)


@every_check
@pytest.mark.parametrize("combined", [False, True])
def test_arrays(xp, combined, check, tmp_path):
    pytest.importorskip("safetensors")
    weights = {name: xp.zeros(SIZE, "float32") for name in "ab"}
    refuses = {"add_param_group"} if combined else set()
    run_check(check, Subject(made(og, weights, combined), weights, refuses, xp.array), tmp_path / "file")


class TorchSubject(Subject):
    def key(self, name):
        return self.weights[name]

    def step(self):
        for param in self.weights.values():
            param.grad = self.new(np.ones(param.shape, "float32"))
        self.opt.step()


@every_check
@pytest.mark.parametrize("combined", [False, True])
def test_torch(combined, check, tmp_path):
    torch, ours = pytest.importorskip("torch"), pytest.importorskip("optim_gpu.torch")
    weights = {name: torch.zeros(SIZE) for name in "ab"}
    refuses = {"config", "save", "load"} | ({"add_param_group"} if combined else set())
    run_check(check, TorchSubject(made(ours, weights, combined), weights, refuses, torch.tensor), tmp_path / "file")
